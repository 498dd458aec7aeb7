"""Prepared rows to tokenised examples, with an account of those that cannot be used."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from huggingface_hub.constants import HF_HOME

from reward_recipes.errors import UserError
from reward_recipes.modeling.batches import Ids, packed_length
from reward_recipes.modeling.encoding import PROBE, encode, render, response_start
from reward_recipes.outputs import staged_file

CACHE_FROM = 2000
"""Fewer conversations than this are tokenised in about a second, which is not worth a file."""


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """A pair (chosen, rejected), one rated response, or a prompt to answer."""

    sequences: tuple[Ids, ...]
    target: tuple[float, ...]  # A pair's margin, or a response's ratings. NaN where unknown.
    prompt: int  # the same number for examples that share a prompt
    strength: float | None = None
    start: int = 0  # the position of the responses' first token, where a method needs their log-probabilities


@dataclass(frozen=True)
class Split:
    examples: list[TokenizedExample]
    dropped: dict[str, int]

    @property
    def longest(self) -> int:
        return max(len(ids) for example in self.examples for ids in example.sequences)

    def not_empty(self, where: str, fix: str) -> "Split":
        if not self.examples:
            raise UserError(f"{where} has no usable row ({self}). {fix}")
        return self

    def summary(self) -> dict[str, Any]:
        return {"kept": len(self.examples), "dropped": self.dropped}

    def __str__(self) -> str:
        rows = len(self.examples) + sum(self.dropped.values())
        reasons = "".join(f"; dropped {n:,} {reason} ({n / rows:.1%})" for reason, n in self.dropped.items())
        return f"{len(self.examples):,} of {rows:,} rows kept{reasons}"


def tokenize_split(
    rows: Sequence[dict[str, Any]],
    tokenizer: Any,
    max_length: int,
    where: str,
    sides: Sequence[str] = ("chosen", "rejected"),
    targets: Sequence[str] = ("margin",),
    find_starts: bool = False,
) -> Split:
    """Encode each row's prompt with each of its `sides`. A cut could make two sides equal, so a long row is dropped."""
    conversations = [row["prompt"] + row[side] for row in rows for side in sides]
    encoded = iter(_encode_cached(tokenizer, conversations, [row.get("tools") for row in rows for _ in sides]))
    prompts: dict[str, int] = {}
    examples, dropped = [], Counter[str]()
    for row in rows:
        sequences = tuple(islice(encoded, len(sides)))
        if max(map(len, sequences)) > max_length:
            dropped["over max_length"] += 1
            continue
        target = tuple(np.nan if row.get(key) is None else float(row[key]) for key in targets)
        prompt = prompts.setdefault(json.dumps([row["prompt"], row.get("tools")]), len(prompts))
        start = response_start(tokenizer, row["prompt"], row.get("tools"), sequences) if find_starts else 0
        examples.append(TokenizedExample(sequences, target, prompt, row.get("strength"), start))
    return Split(examples, dict(dropped)).not_empty(where, f"Raise `max_length` from {max_length}.")


def tokens_needed(examples: Sequence[TokenizedExample]) -> int:
    return packed_length([ids for example in examples for ids in example.sequences])


def _encode_cached(tokenizer: Any, conversations: list[Any], tools: list[Any]) -> list[Ids]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if len(conversations) < CACHE_FROM or backend is None:
        return encode(tokenizer, conversations, tools)
    digest = hashlib.sha256(json.dumps([backend.to_str(), tokenizer.chat_template, render(tokenizer, PROBE)]).encode())
    for row in zip(conversations, tools, strict=True):
        digest.update(json.dumps(row).encode())
    path = Path(HF_HOME) / "reward_recipes" / f"tokens-{digest.hexdigest()[:32]}.npz"
    with suppress(OSError, BadZipFile, EOFError, ValueError), np.load(path) as stored:
        return np.split(stored["ids"], stored["ends"][:-1])
    encoded = encode(tokenizer, conversations, tools)
    with suppress(OSError, UserError), staged_file(path, overwrite=True) as stage, stage.open("wb") as file:
        np.savez(file, ids=np.concatenate(encoded), ends=np.cumsum([len(ids) for ids in encoded]))
    return encoded
