"""Skywork's 77,000 pairs, version 0.2, without any prompt of the four benchmarks.

They are gathered from other sets, partly model-labelled, and each part keeps its own terms: read the card before you
publish a model. They have no strengths, and 5% are split off for validation.
"""

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "Skywork/Skywork-Reward-Preference-80K-v0.2"
BENCHMARKS = ["rewardbench", "rewardbench2", "rmbench", "judgebench"]
OPTIONS = Options(
    kind="pairs", skip_invalid=True, drop=["duplicates", "shared-prompts", "benchmark"], benchmarks=BENCHMARKS
)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/skywork", OPTIONS)
