"""What passes from step to step, and how alike two responses are."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from reward_recipes.chat.messages import Message, prompt_key
from reward_recipes.clients.cache import cache_key


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    category: str | None = None
    responses: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Those that came with it, each with its origin, for when step 2 is skipped."""


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    responses: list[str]
    """In the order of their hashes, so that a pair is the same however it was found, and a place says nothing."""
    origins: list[dict[str, Any]]
    category: str | None = None
    grades: list[int] | None = None

    @classmethod
    def of(cls, prompt: Prompt, sides: Sequence[tuple[str, dict[str, Any]]]) -> "Pair":
        ordered = sorted(sides, key=lambda side: cache_key(prompt.messages, side[0]))
        return cls(prompt.messages, [text for text, _ in ordered], [origin for _, origin in ordered], prompt.category)

    @property
    def id(self) -> str:
        return cache_key(self.prompt, self.responses)[:20]

    @property
    def similarity(self) -> float:
        """The share of their runs of four characters that both have, without regard to case and spacing."""
        texts = (" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in self.responses)
        first, second = ({text[at : at + 4] for at in range(max(len(text) - 3, 1))} for text in texts)
        return len(first & second) / len(first | second)

    def split(self, validation_share: float) -> str:
        """Return the split by the prompt alone, so that every export, of any step, holds out the same prompts."""
        place = int.from_bytes(hashlib.sha256(prompt_key(self.prompt)).digest()[:4]) / 2**32
        return "validation" if place < validation_share else "train"


def diversity(pairs: Sequence[Pair]) -> dict[str, Any]:
    if not pairs:
        return {}
    words = [text.casefold().split() for text in {text for pair in pairs for text in pair.responses}]
    bigrams = [tuple(text[at : at + 2]) for text in words for at in range(len(text) - 1)]
    return {
        "mean similarity within a pair": round(fmean(pair.similarity for pair in pairs), 3),
        "share of word pairs that are distinct": round(len(set(bigrams)) / max(len(bigrams), 1), 3),
        "responses by origin": dict(Counter(origin["name"] for pair in pairs for origin in pair.origins).most_common()),
    }
