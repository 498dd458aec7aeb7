"""hh-rlhf (Anthropic, MIT), its helpful and harmless parts, to pairs without strengths. It contains offensive text.

Transcripts are split into messages, and the test files become validation. Rows whose transcripts differ before the last
turn are dropped, and so are the few in which one side speaks twice running, which Gemma's and Mistral's templates
refuse. Empty replies are kept, since people did compare them; add "empty" to `drop` to remove them.
"""

from reward_recipes.data import Options
from reward_recipes.data.script import run_script
from reward_recipes.errors import exit_on_user_error

SOURCE = "Anthropic/hh-rlhf@09be8c5bbc57cb3887f3a9732ad6aa7ec602a1fa"
OPTIONS = Options(kind="pairs", skip_invalid=True, drop=["shared-prompts", "repeated-roles"])

if __name__ == "__main__":
    with exit_on_user_error():
        run_script(__doc__, SOURCE, "data/hh_rlhf", OPTIONS)
