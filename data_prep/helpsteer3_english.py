"""HelpSteer3's general, STEM and code preferences (NVIDIA, CC-BY-4.0), without any prompt of the four benchmarks.

It leaves out the multilingual domain, as NVIDIA's English reward model does. Each domain becomes a subset.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "nvidia/HelpSteer3@f6d145777bcbde96137596340fab89793acd1031"
BENCHMARKS = ["rewardbench", "rewardbench2", "rmbench", "judgebench"]


def english(row: dict[str, Any]) -> dict[str, Any] | None:
    return row | {"subset": row["domain"]} if row["domain"].lower() in ("general", "stem", "code") else None


OPTIONS = Options(
    kind="pairs",
    transform=english,
    skip_invalid=True,
    drop=["duplicates", "shared-prompts", "benchmark"],
    benchmarks=BENCHMARKS,
)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/helpsteer3_english", OPTIONS)
