"""What a model was trained on, so that no conclusion about it rests on those rows.

A model's folder holds `trained_on.npy`: one 64-bit hash for each prompt with a response that it, or any model that it
was made from, was trained on. The text cannot be read back from the hashes.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.chat.messages import Conversation, text_of
from reward_recipes.data.prepared import stream_split
from reward_recipes.errors import UserError
from reward_recipes.stats.intervals import key_of
from reward_recipes.storage.earlier_releases import training_folders
from reward_recipes.storage.outputs import staged_file

TRAINED_ON = "trained_on.npy"


class TrainedOn:
    """`conversation in trained_on` ignores case, white space and Unicode form."""

    def __init__(self, hashes: Iterable[int] = ()) -> None:
        self.hashes = np.unique(np.fromiter(hashes, dtype=np.uint64))

    @classmethod
    def of(cls, rows: Iterable[dict[str, Any]]) -> "TrainedOn":
        """Hash prepared rows of any kind."""
        return cls(_hash(conversation) for row in rows for conversation in conversations_of(row))

    def __or__(self, other: "TrainedOn | None") -> "TrainedOn":
        return self if other is None else TrainedOn(np.concatenate([self.hashes, other.hashes]))

    def __contains__(self, conversation: Conversation) -> bool:
        wanted = np.uint64(_hash(conversation))
        position = np.searchsorted(self.hashes, wanted)
        return bool(position < len(self.hashes) and self.hashes[position] == wanted)

    def has_any(self, conversations: Iterable[Conversation]) -> bool:
        return len(self.hashes) > 0 and any(conversation in self for conversation in conversations)

    def save(self, folder: Path) -> None:
        if len(self.hashes):
            with staged_file(folder / TRAINED_ON, overwrite=True) as stage, stage.open("wb") as file:
                np.save(file, self.hashes)


def conversations_of(row: dict[str, Any]) -> Iterator[Conversation]:
    return (row["prompt"] + row[side] for side in ("chosen", "rejected", "response") if row.get(side))


def write_trained_on(folder: Path, rows: Iterable[dict[str, Any]] = (), inherited_from: Sequence[Path] = ()) -> None:
    """Record in `folder` the prepared `rows`, and all that the models in `inherited_from` were trained on."""
    trained_on = TrainedOn.of(rows)
    for model in inherited_from:
        trained_on |= read_trained_on(model)
    trained_on.save(folder)


def read_trained_on(model: Path, data: Path | None = None) -> TrainedOn | None:
    """Return what the model in this folder was trained on, or None if that is not known.

    Releases up to 51d7d28 stored no hashes. Their runs' data is read from where their recipe names it, or from `data`.
    """
    run = model.parent if model.name.startswith("checkpoint-") else model
    for path in (model / TRAINED_ON, run / TRAINED_ON):
        if path.is_file():
            try:
                return TrainedOn(np.load(path, allow_pickle=False))
            except (ValueError, EOFError, TypeError):
                raise UserError(f"{path} is damaged. Copy it again from the run, or remove it.") from None
    trained_on = TrainedOn()
    for folder in training_folders(run, data):
        with suppress(UserError):  # the data was edited since
            trained_on |= TrainedOn.of(stream_split(folder, "train"))
    return trained_on if len(trained_on.hashes) else None


def _hash(conversation: Conversation) -> int:
    """The hashes are stored, so this must never change."""
    text = unicodedata.normalize("NFC", text_of(conversation, readable=True))
    return key_of(" ".join(text.casefold().split()))
