"""The question that a justifier is asked, and the verdict that it answers with."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from reward_recipes.chat.justifications import with_responses_swapped
from reward_recipes.chat.messages import (
    Conversation,
    Tools,
    text_of,
    with_response,
)
from reward_recipes.tokens.encoding import encode_rendered, render
from reward_recipes.tokens.prefixes import Ids

# Trained models depend on these words: they are a stored format.
QUESTION = "{prompt}\n\n@Response 1:\n{first}\n\n@Response 2:\n{second}\n\nWhich response is better? {request}"
EXPLAIN, VERDICT_ONLY = "Explain, then give your verdict.", "Give only your verdict."
VERDICT = "Verdict: @Response {}"
READ_VERDICT = re.compile(r"Verdict: @Response ([12]) is (slightly |much )?better\.?\s*\Z")


class JudgeInput(NamedTuple):
    """The texts of a pair, in the order in which they are shown."""

    prompt: str
    first: str
    second: str

    @classmethod
    def of(cls, prompt: Conversation, chosen: Conversation, rejected: Conversation, tools: Tools) -> "JudgeInput":
        offered = f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n" if tools else ""
        return cls(offered + _transcript(prompt), _transcript(chosen), _transcript(rejected))

    def orders(self) -> tuple["JudgeInput", "JudgeInput"]:
        return self, JudgeInput(self.prompt, self.second, self.first)

    def question(self, explain: bool) -> Conversation:
        content = QUESTION.format(**self._asdict(), request=EXPLAIN if explain else VERDICT_ONLY)
        return [{"role": "user", "content": content}]

    def probes(self, tokenizer: Any) -> list[Ids]:
        """Return the tokens up to the number in a verdict for Response 1, and in one for Response 2."""
        text = render(tokenizer, with_response(self.question(explain=False), verdict(1)))
        before = text.rpartition(VERDICT.format(1))[0]
        return encode_rendered(tokenizer, [before + VERDICT.format(number) for number in (1, 2)])


def _transcript(turns: Conversation) -> str:
    texts = [(turn["role"].capitalize(), text_of([turn], readable=True)) for turn in turns]
    return texts[0][1] if len(texts) == 1 else "\n\n".join(f"{role}: {text}" for role, text in texts)


def verdict(winner: int, strength: float | None = None) -> str:
    degree = ""
    if strength is not None and strength <= 1:
        degree = "slightly "
    elif strength is not None and strength >= 3:
        degree = "much "
    return f"{VERDICT.format(winner)} is {degree}better."


def explanations(row: dict[str, Any]) -> dict[int, str]:
    """Return the row's justification by the chosen response's position, for each one in which it is true."""
    text, position = row.get("justification"), row.get("chosen_position")
    if not text or not position:
        return {}
    # HelpSteer2's first sentence names the winner. As in the paper, it goes last, after the reasons.
    text = re.sub(r"\A(@?Response [12] is \w* ?better\b.*?\.)\s+(?=[@A-Z])(.+)", r"\2 \1", text, flags=re.DOTALL)
    swapped = with_responses_swapped(text)
    return {int(position): text} | ({3 - int(position): swapped} if swapped else {})


def leads_of(logprobs: Sequence[float]) -> tuple[float, float]:
    """Return the chosen response's log-odds in each order, from the log-probabilities of the four probes."""
    return logprobs[0] - logprobs[1], logprobs[3] - logprobs[2]
