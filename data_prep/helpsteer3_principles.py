"""HelpSteer3's principles (NVIDIA, CC-BY-4.0) to binary labels: whether a response fulfils a given principle.

A model drew the principles and the labels from people's written feedback (RLBFF, arXiv 2509.21319). The splits are
those of the source. Each domain becomes a subset, and any prompt of the four benchmarks is dropped.
"""

from typing import Any

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "nvidia/HelpSteer3"  # The manifest records the commit; append @COMMIT to pin it.
BENCHMARKS = ["rewardbench", "rewardbench2", "rmbench", "judgebench"]


def transform(row: dict[str, Any]) -> dict[str, Any]:
    labelled = {"response": row["response"], "principle": row["principle"], "label": row["fulfilment"]}
    return {"prompt": row["context"], **labelled, "subset": row.get("domain"), "provenance": "model-labelled"}


OPTIONS = Options(
    kind="binary",
    transform=transform,
    skip_invalid=True,
    drop=["duplicates", "contradictions", "shared-prompts"],
    benchmarks=BENCHMARKS,
)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/helpsteer3_principles", OPTIONS)
