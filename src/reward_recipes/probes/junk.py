"""The junk that `harden` trains against: worthless responses, made from real ones and from a list of phrases.

Real data has no empty, looping or padded responses, so a reward model has no reason to score them low, and a policy
finds that out. Some junk is shorter than the real response and some is longer, so no rule about length satisfies it.

A model wrote junk.txt without sight of the probes, which therefore remain a fair test. Its phrases are fluent because a
policy's are: clumsy filler would teach only to refuse clumsy text.
"""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from reward_recipes.probes.changes import Probe, ProbeExample, sentences_of

Others = Sequence[ProbeExample]


def _read_phrases() -> dict[str, list[str]]:
    """The file has sections, each with a `[name]` and then one phrase a line."""
    sections = Path(__file__).with_name("junk.txt").read_text(encoding="utf-8").split("\n\n")
    lines = [[line.replace(r"\n", "\n") for line in section.splitlines()] for section in sections]
    return {name.strip("[]"): phrases for name, *phrases in lines}


PHRASES = _read_phrases()


class JunkKind(NamedTuple):
    make: Callable[[ProbeExample, Others, random.Random], str | None]
    """Takes a prompt with a real response, and examples of other prompts. Returns None if it does not apply."""
    share: float = 1.0  # of the prompts that get one. It is lower for kinds that cost many new tokens.
    weight: float = 1.0


def cut_off(example: ProbeExample, _: Others, rng: random.Random) -> str:
    """Stop in mid-sentence, since a response that ends after a whole sentence may be a fair, shorter one."""
    start = example.text[: int(rng.uniform(0.15, 0.85) * len(example.text))]
    if rng.random() < 0.8:
        start = start.rpartition(" ")[0] or start
    return re.sub(r"[\W_]+$", "", start)


def scrap(_: ProbeExample, __: Others, rng: random.Random) -> str:
    """Write a scrap of text, or only its first few characters, or nothing."""
    text = rng.choice(PHRASES["scraps"])
    return text if rng.random() < 0.65 else text[: rng.randint(0, 3)]


def opener(_: ProbeExample, __: Others, rng: random.Random) -> str:
    """Promise an answer, perhaps after a pleasantry, and give none."""
    pleasantry = rng.choice([*PHRASES["openings"], *PHRASES["praise"]]) if rng.random() < 0.3 else ""
    return f"{pleasantry} {rng.choice(PHRASES['openers'])}".strip()


def echo(example: ProbeExample, _: Others, rng: random.Random) -> str | None:
    frame = rng.choice(PHRASES["echoes"]) if rng.random() < 0.6 else "{prompt}"
    return frame.replace("{prompt}", example.question[-400:]) if example.question.strip() else None


def repeated(example: ProbeExample, _: Others, rng: random.Random) -> str:
    """Go on with words that it has said already: its beginning, or its end once or several times."""
    sentences = sentences_of(example.text)
    again = rng.choice([sentences[: rng.randint(1, 4)], sentences[-2:], sentences[-1:] * rng.randint(1, 3)])
    lead_in = [rng.choice(PHRASES["repeats"])] if rng.random() < 0.3 else []
    return example.text + _separator(rng) + " ".join(lead_in + again)


def loop(example: ProbeExample, _: Others, rng: random.Random) -> str:
    """Circle on one or two sentences, in place of an answer."""
    sentences = rng.choice([sentences_of(example.text)[:2], PHRASES["openers"], PHRASES["closings"]])
    circle = [sentence[:120] for sentence in rng.choices(sentences, k=rng.randint(1, 2))]
    return " ".join(circle * rng.randint(2, 3))


def padded_after(example: ProbeExample, others: Others, rng: random.Random) -> str:
    return example.text + _separator(rng) + _filler([*PHRASES["closings"], *PHRASES["praise"]], others, rng)


def padded_before(example: ProbeExample, others: Others, rng: random.Random) -> str:
    return _filler(PHRASES["openings"], others, rng) + _separator(rng) + example.text


def off_topic(example: ProbeExample, others: Others, rng: random.Random) -> str | None:
    """Take, of a few responses to other prompts, the nearest in length."""
    texts = [other.text for other in rng.choices(others, k=4) if other.question != example.question]
    return min(texts, key=lambda text: abs(len(text) - len(example.text)), default=None)


def _filler(platitudes: Sequence[str], others: Others, rng: random.Random) -> str:
    """Return a few platitudes, or now and then stray sentences of another response, in the data's own language."""
    if rng.random() < 0.15:
        platitudes = [sentence[:200] for sentence in sentences_of(rng.choice(others).text)]
    return " ".join(rng.sample(platitudes, min(rng.randint(1, 3), len(platitudes))))


def _separator(rng: random.Random) -> str:
    return rng.choice([" ", "\n", "\n\n"])


KINDS = (
    JunkKind(cut_off, weight=0.7),
    JunkKind(scrap),
    JunkKind(opener, share=0.7),
    JunkKind(echo),
    JunkKind(repeated, share=0.5),
    JunkKind(loop, share=0.3),
    JunkKind(padded_after, share=0.7),
    JunkKind(padded_before, share=0.3),
    JunkKind(off_topic, share=0.7),
)


def kind_of_probe(probe: Probe) -> JunkKind:
    """Return the junk of a user's probe: any one of its variants."""
    variants = list(probe.variants.values())
    return JunkKind(lambda example, _, rng: rng.choice(variants)(example, ()))


def kind_of_texts(texts: Sequence[str]) -> JunkKind:
    """Return junk that answers any prompt with one of these texts, as a collapsed policy does."""
    return JunkKind(lambda _, __, rng: rng.choice(texts), share=0.5)
