"""Prepared rows to tokenised examples, with an account of those that cannot be used."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from huggingface_hub.constants import HF_HOME

from reward_recipes.data.spellings import normalize_messages
from reward_recipes.errors import UserError
from reward_recipes.evaluation.length import length_of
from reward_recipes.hashing import json_hash
from reward_recipes.modeling.batches import Ids, packed_length
from reward_recipes.modeling.coverage import TOOL_CALLS, TRAINING_FIX, describe_losses, losses, turn_markers
from reward_recipes.modeling.encoding import PROBE, TemplateRefusal, encode, render, response_start
from reward_recipes.modeling.scores import Conversation
from reward_recipes.outputs import staged_file

CACHE_VERSION = 2  # raise it when a conversation would get other tokens than before
CACHE_FROM = 2000
"""Fewer conversations than this are tokenised in about a second, which is not worth a file."""


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """A pair (chosen, rejected), one rated response, or a prompt to answer."""

    sequences: tuple[Ids, ...]
    target: tuple[float, ...]  # A pair's margin, or a response's ratings. NaN where unknown.
    prompt: int  # the same number for examples that share a prompt
    strength: float | None = None
    unseen_calls: bool = False  # whether the sides differ in tool calls that the template leaves out
    start: int = 0  # the position of the responses' first token, where a method needs their log-probabilities
    lengths: tuple[int, ...] = ()  # of the responses, in characters
    groups: tuple[str, ...] = ()  # `source_NAME` and `subset_NAME`, for which validation is logged apart


@dataclass(frozen=True)
class Split:
    examples: list[TokenizedExample]
    dropped: dict[str, int]
    losses: dict[str, int] = field(default_factory=dict)  # the rows in which the template loses each kind of part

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
    try:
        encoded = iter(_encode_cached(tokenizer, conversations, [row.get("tools") for row in rows for _ in sides]))
    except TemplateRefusal as refusal:
        raise UserError(f"{where}, row {refusal.index // len(sides) + 1}: {refusal}") from None
    markers, lost_rows = turn_markers(tokenizer), Counter[str]()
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
        lost = dict.fromkeys(
            kind for side in sides for kind in losses(tokenizer, row["prompt"] + row[side], row.get("tools"), markers)
        )
        lost_rows.update(lost.keys())
        unseen_calls = TOOL_CALLS in lost and len({_calls(row[side]) for side in sides}) > 1
        lengths = tuple(length_of(row[side]) for side in sides)
        facts = row.get("strength"), unseen_calls, start, lengths, groups_of(row)
        examples.append(TokenizedExample(sequences, target, prompt, *facts))
    return Split(examples, dict(dropped), dict(lost_rows)).not_empty(where, f"Raise `max_length` from {max_length}.")


def groups_of(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"{key}_{row[key]}" for key in ("source", "subset") if row.get(key))


def _calls(response: Conversation) -> str:
    return json_hash(
        [call.get("function") for turn in normalize_messages(response) for call in turn.get("tool_calls", ())]
    )


def without_equal_pairs(split: Split, where: str) -> Split:
    """Drop the pairs whose sides have the same tokens, and refuse those that differ in a tool call which is left out.

    The first kind has no gradient. The second would teach that whatever text remains is what made the difference.
    """
    if count := sum(example.unseen_calls for example in split.examples):
        raise UserError(
            f"{where} has {count:,} pairs that differ in their tool calls, and the chat template leaves those out. "
            f"Take a base model whose template keeps tool calls, as Qwen3's does, or this one: {TRAINING_FIX}"
        )
    kept = [pair for pair in split.examples if len(pair.sequences) != 2 or not np.array_equal(*pair.sequences)]
    dropped = {"with the same tokens on both sides": count} if (count := len(split.examples) - len(kept)) else {}
    fix = " ".join(describe_losses(split.losses, "rows", TRAINING_FIX)) or "Give pairs whose responses differ."
    return Split(kept, split.dropped | dropped, split.losses).not_empty(where, fix)


def tokens_needed(examples: Sequence[TokenizedExample]) -> int:
    return packed_length([ids for example in examples for ids in example.sequences])


def _encode_cached(tokenizer: Any, conversations: list[Any], tools: list[Any]) -> list[Ids]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if len(conversations) < CACHE_FROM or backend is None:
        return encode(tokenizer, conversations, tools)
    digest = hashlib.sha256(
        json.dumps([CACHE_VERSION, backend.to_str(), tokenizer.chat_template, render(tokenizer, PROBE)]).encode()
    )
    for row in zip(conversations, tools, strict=True):
        digest.update(json.dumps(row).encode())
    path = Path(HF_HOME) / "reward_recipes" / f"tokens-{digest.hexdigest()[:32]}.npz"
    with suppress(OSError, BadZipFile, EOFError, ValueError), np.load(path) as stored:
        return np.split(stored["ids"], stored["ends"][:-1])
    encoded = encode(tokenizer, conversations, tools)
    with suppress(OSError, UserError), staged_file(path, overwrite=True) as stage, stage.open("wb") as file:
        np.savez(file, ids=np.concatenate(encoded), ends=np.cumsum([len(ids) for ids in encoded]))
    return encoded
