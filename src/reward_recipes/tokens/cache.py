"""Large splits are tokenised once, into a file that every rank of a node maps into memory and that a rerun finds."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from pyarrow import ArrowInvalid
from tqdm import tqdm

from reward_recipes.data.prepared import PreparedSplit
from reward_recipes.errors import UserError
from reward_recipes.storage.hashing import json_hash
from reward_recipes.storage.outputs import staged_file
from reward_recipes.tokens.encoding import SAMPLE_CONVERSATION, TemplateRefusal, encode
from reward_recipes.tokens.prefixes import Ids

CACHE_FROM = 1000
"""Fewer rows than this are tokenised in a few seconds, which is not worth a file."""
MOST_BYTES = 20 * 10**9
"""Beyond this, the files that have been unused for longest are deleted. A run that has one open keeps its tokens."""
ROWS_AT_ONCE = 256  # the tokenizer spreads them over the cores
FEATURES = Features({"ids": List(Value("int32")), "ends": List(Value("int32")), "facts": Value("string")})

Rows = PreparedSplit | Sequence[dict[str, Any]]


class TokenizedRow(NamedTuple):
    sequences: tuple[Ids, ...]
    facts: dict[str, Any]  # whatever else the method needs of the row. It must survive JSON


Tokenize = Callable[[list[dict[str, Any]]], Iterable[TokenizedRow]]


def tokenized_rows(rows: Rows, tokenizer: Any, tokenize: Tokenize, settings: Any, where: str) -> Iterable[TokenizedRow]:
    """Return what `tokenize` makes of the rows. `settings` must hold all else that it depends on."""
    fresh = _tokenize(rows, tokenize, where)
    if not isinstance(rows, PreparedSplit) or len(rows) < CACHE_FROM or not hasattr(tokenizer, "backend_tokenizer"):
        return fresh
    (sample,) = encode(tokenizer, [SAMPLE_CONVERSATION])  # first, since it resets the backend's padding and truncation
    state = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
    key = json_hash([rows.sha256, settings, _code_hash(), sample.tolist(), *state], length=32)
    path = Path(HF_HOME) / "reward_recipes" / f"tokens-{key}.arrow"
    try:
        return _read(_open(path, len(rows)) or _write_once(path, len(rows), fresh))
    except TemplateRefusal:
        raise
    except (OSError, UserError, NotImplementedError):  # the last is a file system without locks
        tqdm.write(f"warning: {path.parent} is full, read-only or without locks, so each rank keeps its own tokens.")
        return _tokenize(rows, tokenize, where)


def _tokenize(rows: Rows, tokenize: Tokenize, where: str) -> Iterator[TokenizedRow]:
    remaining = iter(tqdm(rows, f"Tokenising {where[0].lower()}{where[1:]}", unit=" rows", delay=5))
    done = 0
    while batch := list(islice(remaining, ROWS_AT_ONCE)):
        try:
            yield from tokenize(batch)
        except TemplateRefusal:
            for number, row in enumerate(batch, done + 1):
                try:
                    list(tokenize([row]))
                except TemplateRefusal as refusal:
                    raise TemplateRefusal(f"{where}, row {number}: {refusal}") from None
            raise
        done += len(batch)


@cache
def _code_hash() -> str:
    """Hash the code that encodes rows, so that nobody who changes it trains on the old tokens."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(transformers.__version__.encode())
    for path in sorted(path for folder in ("chat", "tokens", "methods") for path in (package / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _open(path: Path, rows: int) -> Dataset | None:
    """Return None for a file that is missing, damaged or cut short."""
    with suppress(OSError, ArrowInvalid):
        stored = Dataset.from_file(str(path))
        if len(stored) == rows:
            with suppress(OSError):  # a shared cache may be read-only
                path.touch()
            return stored
    return None


def _write_once(path: Path, rows: int, fresh: Iterator[TokenizedRow]) -> Dataset:
    """The rank that comes first writes the file, and the others wait for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if written := _open(path, rows):
            return written
        with (
            staged_file(path, overwrite=True) as stage,
            ArrowWriter(features=FEATURES, path=str(stage), writer_batch_size=ROWS_AT_ONCE) as writer,
        ):
            for sequences, facts in fresh:
                ends = np.cumsum([len(ids) for ids in sequences])
                writer.write({"ids": np.concatenate(sequences), "ends": ends, "facts": json.dumps(facts)})
            writer.finalize()
        _evict(keep=path)
    return Dataset.from_file(str(path))


def _evict(keep: Path) -> None:
    with suppress(OSError):  # another run may be doing the same
        others = sorted(set(keep.parent.glob("tokens-*.arrow")) - {keep}, key=lambda path: -path.stat().st_mtime)
        total = keep.stat().st_size
        for path in others:
            total += path.stat().st_size
            if total > MOST_BYTES:
                path.unlink()


def _read(stored: Dataset) -> Iterator[TokenizedRow]:
    """Yield views of the file: no token is read until a step needs it."""
    for batch in stored.data.to_batches():
        ids = batch["ids"].values.to_numpy()
        offsets = batch["ids"].offsets.to_pylist()
        for offset, ends, facts in zip(offsets, batch["ends"].to_pylist(), batch["facts"].to_pylist(), strict=False):
            sequences = tuple(ids[offset + start : offset + end] for start, end in zip([0, *ends], ends, strict=False))
            yield TokenizedRow(sequences, json.loads(facts))
