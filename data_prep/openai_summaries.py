"""The comparisons of "Learning to summarize from human feedback" (OpenAI) to pairs without strengths.

`choice` counts from 0. The prompt asks for a summary of the post or article, and the source's own splits are kept.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "summarize_from_feedback"  # a folder of the `comparisons` files of openai/summarize_from_feedback


def transform(row: dict[str, Any]) -> dict[str, Any]:
    info, (first, second) = row["info"], (summary["text"].strip() for summary in row["summaries"])
    prompt = "\n\n".join(filter(None, ["Summarise this text.", info.get("title"), info.get("post") or info["article"]]))
    winner = {0: "first", 1: "second"}[row["choice"]]
    return {"prompt": prompt, "response_1": first, "response_2": second, "winner": winner, "split": row.get("split")}


OPTIONS = Options(kind="pairs", transform=transform, skip_invalid=True)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/openai_summaries", OPTIONS)
