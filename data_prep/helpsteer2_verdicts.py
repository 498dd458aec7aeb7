"""HelpSteer2's ratings (NVIDIA and Scale AI, CC-BY-4.0), or those of `sample`, to binary labels on three principles.

A rating of 3 or 4 is a yes, and one of 0 or 1 a no. A 2 gives no label. Copy this for ratings of your own.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "nvidia/HelpSteer2@990b2711a36180dd19d9c94b8627844866f8982a"
PRINCIPLES = ["helpfulness", "correctness", "coherence"]


def transform(row: dict[str, Any]) -> list[dict[str, Any]]:
    exchange = {"prompt": row["prompt"], "response": row["response"]}
    return [exchange | {"principle": name, "label": row[name] > 2} for name in PRINCIPLES if row[name] != 2]


OPTIONS = Options(kind="binary", transform=transform, skip_invalid=True)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/helpsteer2/binary", OPTIONS)
