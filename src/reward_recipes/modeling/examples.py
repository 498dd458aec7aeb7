"""Prepared rows to tokenised examples, with an account of those that cannot be used."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from huggingface_hub.constants import HF_HOME

from reward_recipes.errors import UserError
from reward_recipes.modeling.batches import Ids, common_prefix, packed_length
from reward_recipes.modeling.encoding import PROBE, encode, render
from reward_recipes.outputs import staged_file

CACHE_FROM = 2000
"""Fewer conversations than this are tokenised in about a second, which is not worth a file."""


@dataclass(frozen=True, eq=False)
class Example:
    """A pair (chosen, rejected), one rated response, or a prompt to answer."""

    sequences: tuple[Ids, ...]
    target: tuple[float, ...]
    """A pair's margin, or a response's ratings. NaN where unknown."""
    prompt: int
    """The same number for examples that share a prompt."""
    strength: float | None = None
    start: int = 0
    """For DPO, the place of the responses' first token."""


@dataclass(frozen=True)
class Split:
    examples: list[Example]
    dropped: dict[str, int]

    def summary(self) -> dict[str, Any]:
        return {"kept": len(self.examples), "dropped": self.dropped}

    def __str__(self) -> str:
        rows = len(self.examples) + sum(self.dropped.values())
        reasons = "".join(
            f"; dropped {count:,} {reason} ({count / rows:.1%})" for reason, count in self.dropped.items()
        )
        return f"{len(self.examples):,} of {rows:,} rows kept{reasons}"


def tokenise_split(
    rows: Sequence[dict[str, Any]],
    tokenizer: Any,
    max_length: int,
    where: str,
    attributes: Sequence[str] = (),
    find_starts: bool = False,
) -> Split:
    """Pairs, or with `attributes` ratings. A cut could make two sides equal, so an over-length row is dropped."""
    sides = ["response"] if attributes else ["chosen", "rejected"]
    conversations = [row["prompt"] + row[side] for row in rows for side in sides]
    encoded = _encode_once(tokenizer, conversations, [row.get("tools") for row in rows for _ in sides])
    starts = [0] * len(rows)
    if find_starts:
        openings = encode(tokenizer, [row["prompt"] for row in rows], [row.get("tools") for row in rows], True)
        starts = [
            max(min(common_prefix(opening, ids) for ids in encoded[2 * index : 2 * index + 2]), 1)
            for index, opening in enumerate(openings)
        ]
    prompts: dict[str, int] = {}
    examples, dropped = [], Counter[str]()
    for index, row in enumerate(rows):
        sequences = tuple(encoded[index * len(sides) : (index + 1) * len(sides)])
        target = tuple(np.nan if row.get(key) is None else float(row[key]) for key in attributes or ["margin"])
        if max(map(len, sequences)) > max_length:
            dropped["over max_length"] += 1
        elif attributes and np.isnan(target).all():
            dropped["without a rating"] += 1
        else:
            prompt = prompts.setdefault(json.dumps([row["prompt"], row.get("tools")]), len(prompts))
            examples.append(Example(sequences, target, prompt, row.get("strength"), starts[index]))
    split = Split(examples, dict(dropped))
    if not examples:
        cure = f"Raise `max_length` from {max_length}." if dropped["over max_length"] else "Choose other `attributes`."
        raise UserError(f"{where} has no usable row ({split}). {cure}")
    return split


def tokens_needed(examples: Sequence[Example]) -> int:
    return packed_length([ids for example in examples for ids in example.sequences])


def _encode_once(tokenizer: Any, conversations: list[Any], tools: list[Any]) -> list[Ids]:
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
