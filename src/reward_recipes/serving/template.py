"""Whether text that arrives already rendered looks as the reward model's own template would have written it."""

import os
from typing import Any

from reward_recipes.modeling.encoding import PROBE, render


class TemplateCheck:
    def __init__(self, tokenizer: Any) -> None:
        question, answer = (message["content"] for message in PROBE)
        before, _, self.ending = render(tokenizer, PROBE).rpartition(answer)
        # Some templates write more before a finished response than before one to come, such as empty thoughts.
        openings = [text.rpartition(question)[2] for text in (before, render(tokenizer, PROBE[:1], None, True))]
        self.turn = os.path.commonprefix(openings).strip()  # noqa: RUF071
        bos = tokenizer.bos_token or ""
        self.bos = bos if before.startswith(bos) else ""
        self.advice = {
            "other_template": (
                "is not in this model's chat template, so its reward means little. It should begin with "
                f"{f'one {self.bos!r}' if self.bos else 'the first turn'} and have {self.turn!r} before the response. "
                "Send messages to /score, or use a reward model that shares the policy's template."
            ),
            "other_ending": (
                f"does not end in {self.ending!r}, so its reward is read at another token than in training. "
                "The response was cut off, or the client leaves out the end of the template."
            ),
        }

    def problem(self, text: str) -> str | None:
        """Return the key of `advice` that applies to `text`, if any does."""
        if self.turn not in text or not text.startswith(self.bos) or (self.bos and text.startswith(2 * self.bos)):
            return "other_template"
        return None if text.endswith(self.ending) else "other_ending"
