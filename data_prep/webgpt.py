"""WebGPT's comparisons (OpenAI) to pairs. The strength is the gap between the two scores, from 0 to 2.

The answers cite quotations by number. Those differ between the two sides, and are left out.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "webgpt_comparisons.jsonl"  # the rows of openai/webgpt_comparisons


def transform(row: dict[str, Any]) -> dict[str, Any]:
    sides = {name: row[name] for name in ("answer_0", "answer_1", "score_0", "score_1")}
    return {"id": row["question"]["id"], "prompt": row["question"]["full_text"], **sides}


OPTIONS = Options(kind="pairs", transform=transform, skip_invalid=True, drop=["empty"])

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/webgpt", OPTIONS)
