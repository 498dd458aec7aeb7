"""Token sequences to model inputs: one packed row in which common prefixes stand once, or a padded rectangle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from reward_recipes.tokens.prefixes import Ids, common_prefix


@dataclass(frozen=True)
class PackedLayout:
    """Who attends to whom in a packed row.

    The row is a run of segments. A segment holds the tokens that one sequence adds to those before it, and its keys
    are all of that sequence's tokens. A place is an index into the row, and a position an index into a sequence.
    The layout travels as an argument of `forward`, so gradient checkpointing replays it.
    """

    query_lengths: tuple[int, ...]  # each segment's own tokens
    key_lengths: tuple[int, ...]  # the tokens of each segment's whole sequence
    query_offsets: torch.Tensor  # (segments + 1,): flash attention's `cu_seqlens`
    key_offsets: torch.Tensor
    keys: torch.Tensor  # the places of every segment's keys, one segment after another
    ends: torch.Tensor  # the place of each sequence's last token, in the caller's order
    with_cached: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None
    """Appends a prefix cache's keys and values to the row's, so that `keys` may point past the row's end."""
    pooled: "PackedLayout | None" = None  # the layout of only the tokens in `ends`, each a segment of its own
    queries: torch.Tensor | None = None  # in that layout, the places of those tokens in the whole row

    @classmethod
    def of(cls, query_lengths: Sequence[int], keys: Sequence[NDArray[np.int64]], ends: Sequence[int]) -> "PackedLayout":
        """Build it from each segment's number of tokens and the places of its keys."""
        places, order = np.unique(ends, return_inverse=True)
        segment_ends = np.cumsum(query_lengths)
        segments = np.searchsorted(segment_ends, places, side="right")
        later_tokens = segment_ends[segments] - 1 - places  # a sequence may end inside a longer one's segment
        paths = [keys[each][: len(keys[each]) - later] for each, later in zip(segments, later_tokens, strict=True)]
        pooled = replace(cls._of_segments([1] * len(places), paths, order.tolist()), queries=torch.from_numpy(places))
        return replace(cls._of_segments(query_lengths, keys, ends), pooled=pooled)

    @classmethod
    def _of_segments(cls, query_lengths: Sequence[int], keys: Sequence[NDArray[np.int64]], ends: Sequence[int]) -> Self:
        key_lengths = tuple(map(len, keys))
        return cls(
            tuple(query_lengths),
            key_lengths,
            query_offsets=torch.tensor(np.cumsum([0, *query_lengths]), dtype=torch.int32),
            key_offsets=torch.tensor(np.cumsum([0, *key_lengths]), dtype=torch.int32),
            keys=torch.from_numpy(np.concatenate(keys)),
            ends=torch.tensor(ends),
        )

    @cached_property
    def unpacked(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The segments' sequences as a right-padded batch, and the way back.

        The first tensor, (segments, longest), holds places in the row. The second, (tokens,), holds each token's
        place in that batch, flattened.
        """
        batch = pad_sequence(list(self.keys.split(self.key_lengths)), batch_first=True)
        ends = np.arange(len(batch)) * batch.shape[1] + self.key_lengths
        back = np.concatenate([np.arange(end - new, end) for end, new in zip(ends, self.query_lengths, strict=True)])
        return batch, send(torch.from_numpy(back), batch.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedLayout":
        # Accelerate calls this too, on a model that is spread over several devices.
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor | PackedLayout)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=non_blocking) for name, value in tensors.items()}
        return replace(self, **moved)


def pack(sequences: Sequence[Ids], device: torch.device) -> tuple[dict[str, Any], list[NDArray[np.int64]]]:
    """Return the inputs for one row, and for each sequence the places of its tokens in that row."""
    places = [np.empty(0, np.int64)] * len(sequences)
    tokens = []
    positions = []
    keys = []
    previous = np.empty(0, np.int32)
    path = np.empty(0, np.int64)
    used = 0
    # In sorted order, no earlier sequence shares more with this one than its neighbour does.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        ids = sequences[index]
        shared = common_prefix(previous, ids)
        new = len(ids) - shared
        path = places[index] = np.concatenate([path[:shared], np.arange(used, used + new)])
        if new:
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
            keys.append(path)
        previous = ids
        used += new

    layout = PackedLayout.of(list(map(len, tokens)), keys, [path[-1] for path in places])
    inputs: dict[str, Any] = {
        "input_ids": torch.from_numpy(np.concatenate(tokens, dtype=np.int64))[None],
        "position_ids": torch.from_numpy(np.concatenate(positions))[None],
        "layout": layout,
    }
    return send(inputs, device), places


def without_places(inputs: dict[str, Any], is_cached: NDArray[np.bool_]) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """Take the cached tokens, which are prefixes of the sequences, out of a row that is still on the CPU.

    Also return each old place's index among the keys, which are the new row's followed by the cached ones.
    """
    layout = inputs["layout"]
    key_indices = np.argsort(np.argsort(is_cached, kind="stable"))
    query_lengths = []
    keys = []
    for path, tokens in zip(layout.keys.split(layout.key_lengths), layout.query_lengths, strict=True):
        if computed := int((~is_cached[path.numpy()[-tokens:]]).sum()):
            query_lengths.append(computed)
            keys.append(key_indices[path.numpy()])
    is_kept = torch.from_numpy(~is_cached)
    shortened = {name: inputs[name][:, is_kept] for name in ("input_ids", "position_ids")}
    shortened["layout"] = PackedLayout.of(query_lengths, keys, key_indices[layout.ends.numpy()].tolist())
    return shortened, key_indices


def pad(sequences: Sequence[Ids], pad_id: int, device: torch.device) -> dict[str, Any]:
    """Pad on the right, which leaves every token the position that it has alone."""
    lengths = np.array([len(ids) for ids in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    input_ids = np.full(mask.shape, pad_id, np.int64)
    input_ids[mask] = np.concatenate(sequences)
    return send({"input_ids": torch.from_numpy(input_ids), "attention_mask": torch.from_numpy(mask).long()}, device)


def head_outputs(
    model: torch.nn.Module, sequences: Sequence[Ids], *, packed: bool, pad_id: int, device: torch.device
) -> torch.Tensor:
    """Return the fp32 head outputs, (sequences, outputs): the one way from ids to rewards. `model` may be wrapped."""
    if packed:
        inputs, _ = pack([up_to_last_read(ids, pad_id) for ids in sequences], device)
        # models/head.py pools at the layout's `ends`, and packing/attention.py reads the rest of it.
        return model(**inputs).logits.float()
    kept, copies = distinct(sequences)
    outputs = model(**pad([sequences[index] for index in kept], pad_id, device)).logits.float()
    return outputs[send(torch.tensor(copies), device)]


def distinct(sequences: Sequence[Ids], starts: Sequence[int] | None = None) -> tuple[list[int], list[int]]:
    """Return the indices of the distinct sequences, and for every sequence its place among those."""
    keys = [(ids.tobytes(), starts and starts[index]) for index, ids in enumerate(sequences)]
    last_index = {key: index for index, key in enumerate(keys)}
    places = {key: place for place, key in enumerate(last_index)}
    return list(last_index.values()), [places[key] for key in keys]


def up_to_last_read(ids: Ids, pad_id: int) -> Ids:
    """Cut after the last token that is not the pad id, which is the one that Transformers reads."""
    return ids if ids[-1] != pad_id else ids[: np.flatnonzero(ids != pad_id).max(initial=0) + 1]


def send(values: Any, device: torch.device) -> Any:
    """Move a tensor, a layout or a dict of them to `device`. A plain `to` would wait until a GPU was idle."""
    if isinstance(values, dict):
        return {name: send(value, device) for name, value in values.items()}
    return values.to(device, non_blocking=device.type == "cuda")
