"""Skywork v0.2 mixed with Tulu 3's 270,000 model-labelled pairs (AI2), without any prompt of the four benchmarks.

Both are gathered from other sets, and each part keeps its own terms: read the cards before you publish a model. 1% is
split off for validation, which is logged for each source.
"""

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCES = ["Skywork/Skywork-Reward-Preference-80K-v0.2", "allenai/llama-3.1-tulu-3-8b-preference-mixture"]
BENCHMARKS = ["rewardbench", "rewardbench2", "rmbench", "judgebench"]
OPTIONS = Options(
    kind="pairs",
    columns={"prompt": ""},  # both sides hold the whole conversation
    validation_share=0.01,
    skip_invalid=True,
    drop=["duplicates", "shared-prompts", "benchmark"],
    benchmarks=BENCHMARKS,
)

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCES, "data/skywork_tulu3", OPTIONS)
