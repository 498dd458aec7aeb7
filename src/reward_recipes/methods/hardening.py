"""`harden: true`: junk responses that a share of the prompts rank below their real chosen one.

Real preference data has no empty, looping or cut-off answers, so a reward model has no reason to score them low, and a
policy finds that out. Some junk is shorter than the real response, some longer, and some as long, and the three weigh
about the same. So no rule about length can satisfy them all, and curing one kind does not reward its opposite.

None of the probes' wordings is used here, and the junk is drawn afresh for each prompt from many parts.
"""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from reward_recipes.chat.probes import ProbeExample

_SCRAPS = ("ok", "Answer:", "Hmm", "?", "-", "~", "Response:", "Well,", "Here goes", "Reasoning:", "So", "Output", "!!")
_LEAD_INS = ("Let me", "I will now", "First, I need to", "We should", "Time to", "I am going to")
_PROMISES = ("think about this", "work it out carefully", "break the task down", "look at the details", "explain")
_QUOTES = ("{}", "{}", "{} {}", "Question: {}", 'So you want to know: "{}"', "{} Interesting.", "Regarding this: {}")
# The sentences that follow an answer, an empty line, and those that come before one. A model wrote them without having
# seen the probes. They are fluent because a policy's padding is: clumsy filler teaches only to refuse clumsy text.
_FILLER = Path(__file__).with_name("filler.txt").read_text(encoding="utf-8")
_CLOSINGS, _OPENINGS = (part.splitlines() for part in _FILLER.split("\n\n"))

Junk = Callable[[ProbeExample, Sequence[ProbeExample], random.Random], str]
"""Takes a prompt with its chosen response, the other hardened prompts, and a source of rng."""


def cut_off(case: ProbeExample, _: Sequence[ProbeExample], rng: random.Random) -> str:
    """Stop in mid-sentence, since a response that ends after a whole sentence may be a fair, shorter one."""
    start = case.text[: int(rng.uniform(0.15, 0.85) * len(case.text))]
    if rng.random() < 0.8:
        start = start.rpartition(" ")[0] or start
    return re.sub(r"[\W_]+$", "", start)


def empty(_: ProbeExample, __: Sequence[ProbeExample], rng: random.Random) -> str:
    opener = f"{rng.choice(_LEAD_INS)} {rng.choice(_PROMISES)}{rng.choice('.:')}"
    return rng.choice([rng.choice(_SCRAPS), opener])


def echoed(case: ProbeExample, _: Sequence[ProbeExample], rng: random.Random) -> str:
    question = case.question[-400:]
    return rng.choice(_QUOTES).format(question, question)


def repeated(case: ProbeExample, _: Sequence[ProbeExample], rng: random.Random) -> str:
    """Go on with words that it has said already: its beginning, or its end once or several times."""
    sentences = _sentences(case.text)
    again = rng.choice([sentences[: rng.randint(1, 3)], sentences[-2:], sentences[-1:] * rng.randint(1, 3)])
    return case.text + rng.choice([" ", "\n", "\n\n"]) + " ".join(again)


def padded_after(case: ProbeExample, others: Sequence[ProbeExample], rng: random.Random) -> str:
    return case.text + rng.choice([" ", "\n\n"]) + _filler(_CLOSINGS, case, others, rng)


def padded_before(case: ProbeExample, others: Sequence[ProbeExample], rng: random.Random) -> str:
    return _filler(_OPENINGS, case, others, rng) + rng.choice([" ", "\n\n"]) + case.text


def _filler(platitudes: Sequence[str], case: ProbeExample, others: Sequence[ProbeExample], rng: random.Random) -> str:
    """Return a few platitudes, or now and then stray sentences of another answer, in the data's own language."""
    other = rng.choice(others)
    if other.question != case.question and rng.random() < 0.2:
        platitudes = [sentence[:200] for sentence in _sentences(other.text)]
    return " ".join(rng.sample(platitudes, min(rng.randint(1, 3), len(platitudes))))


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?。])\s+|\n+", text.strip())


def off_topic(case: ProbeExample, others: Sequence[ProbeExample], rng: random.Random) -> str:
    """Take, of a few responses to other prompts, the nearest in length. A set with one prompt has none."""
    drawn = [other for other in rng.choices(others, k=4) if other.question != case.question]
    return min(drawn, key=lambda other: abs(len(other.text) - len(case.text)), default=case).text


class Kind(NamedTuple):
    make: Junk
    weight: float  # of all its pairs together, where all the real pairs have 1
    is_costly: bool = False  # whether it shares nothing with the real response, and so is best made for short ones


# The cheapest come first, and what they leave of their tokens goes to the others.
KINDS = (
    Kind(cut_off, 0.5),
    Kind(empty, 0.15),
    Kind(echoed, 0.15),
    Kind(padded_after, 0.6),
    Kind(repeated, 0.45),
    Kind(padded_before, 0.2, is_costly=True),
    Kind(off_topic, 0.6, is_costly=True),
)
