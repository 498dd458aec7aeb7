"""Label Studio's JSON export of a pairwise project to pairs. Several people's votes on a task are combined.

Set PROMPT, LEFT and RIGHT to the names that your labelling config shows in those places. Skipped tasks are left out.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "label_studio.json"
PROMPT, LEFT, RIGHT = "prompt", "answer1", "answer2"


def transform(row: dict[str, Any]) -> dict[str, Any] | None:
    results = [result for done in row["annotations"] if not done.get("was_cancelled") for result in done["result"]]
    votes = [result["value"]["selected"] for result in results if result["type"] == "pairwise"]
    task = row["data"]
    pair = {"id": row["id"], "prompt": task[PROMPT], "response_1": task[LEFT], "response_2": task[RIGHT]}
    return pair | {"votes": votes} if votes else None


OPTIONS = Options(kind="pairs", transform=transform, skip_invalid=True)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/label_studio", OPTIONS)
