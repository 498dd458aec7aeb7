"""Token sequences to a packed row or a padded batch, and that to a head's outputs or to log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from reward_recipes.models.lora import unwrapped
from reward_recipes.tokens.prefixes import Ids, common_prefix

Places = NDArray[np.int64]
FUSED_OUTPUTS = ("log_probs", "entropy", "mean_logits", "is_top1")


FinalStates = tuple[torch.Tensor, torch.Tensor]  # final states, (sequences, hidden), and outputs, (sequences, outputs)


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
    """Gathers the keys and values at `keys`, of which a prefix cache holds those below 0."""
    pooled: "PackedLayout | None" = None  # the layout in which each segment has only its last token
    queries: torch.Tensor | None = None  # in that layout, the places of those tokens in the whole row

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


def pack(
    sequences: Sequence[Ids], device: torch.device, cached: Sequence[Places] | None = None
) -> tuple[dict[str, Any], list[Places]]:
    """Return the inputs for one row, and for each sequence the places of its tokens in that row.

    `cached` gives each sequence's first tokens places below 0, which leaves them out of the row.
    """
    tokens = []
    positions = []
    keys: list[Places] = []
    segment_of = [0] * len(sequences)
    previous = np.empty(0, np.int32)
    path = np.empty(0, np.int64)
    used = 0
    # In sorted order, no earlier sequence shares more with this one than its neighbour does. A sequence also comes
    # before those that continue it, so it ends where its segment does.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        ids = sequences[index]
        path = path[: common_prefix(previous, ids)]
        if cached:
            path = np.concatenate([path, cached[index][len(path) :]])
        if new := len(ids) - len(path):
            tokens.append(ids[len(path) :])
            positions.append(np.arange(len(path), len(ids)))
            path = np.concatenate([path, np.arange(used, used + new)])
            keys.append(path)
        segment_of[index] = len(keys) - 1
        previous = ids
        used += new

    inputs = {
        "input_ids": torch.from_numpy(np.concatenate(tokens, dtype=np.int64))[None],
        "position_ids": torch.from_numpy(np.concatenate(positions))[None],
        "layout": _layout(tuple(map(len, tokens)), keys, segment_of),
    }
    return send(inputs, device), [keys[segment] for segment in segment_of]


def _layout(query_lengths: tuple[int, ...], keys: list[Places], segment_of: list[int]) -> PackedLayout:
    def offsets(lengths: Sequence[int]) -> torch.Tensor:
        return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)

    key_lengths = tuple(map(len, keys))
    last_places = np.cumsum(query_lengths) - 1
    places = torch.from_numpy(np.concatenate(keys))
    ends = torch.from_numpy(last_places[segment_of])
    layout = PackedLayout(query_lengths, key_lengths, offsets(query_lengths), offsets(key_lengths), places, ends)
    ones = (1,) * len(keys)
    pooled = replace(layout, query_lengths=ones, query_offsets=offsets(ones), ends=torch.tensor(segment_of))
    return replace(layout, pooled=replace(pooled, queries=torch.from_numpy(last_places)))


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


class ResponseSums(NamedTuple):
    """Sums over each response's tokens. Every tensor is (responses,)."""

    logprob: torch.Tensor
    entropy: torch.Tensor
    mean_logit: torch.Tensor
    correct_tokens: torch.Tensor
    tokens: torch.Tensor


class ResponseLogprobs:
    """Reads `model` through the fused output layer that TRL adds to it, which never holds all the logits."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = dtype
        self.backbone = unwrapped(model).base_model
        self.backbone.full_forward = self.backbone.forward
        self.backbone.forward = MethodType(_forward_at, self.backbone)

    def sums(self, model: Any, sequences: Sequence[Ids], starts: Sequence[int], packed: bool) -> ResponseSums:
        """Sum over each sequence's tokens from its start on. `model` may be wrapped."""
        kept, copies = distinct(sequences, starts)  # a response that is in several pairs has its logits made once
        sequences = [sequences[index] for index in kept]
        starts = [starts[index] for index in kept]
        if packed:
            inputs, positions = pack(sequences, self.device)
        else:
            inputs = pad(sequences, 0, self.device)
            width = max(map(len, sequences))
            positions = [np.arange(len(ids)) + row * width for row, ids in enumerate(sequences)]
        before = np.concatenate([path[start - 1 : -1] for path, start in zip(positions, starts, strict=True)])
        labels = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
        targets = send(torch.from_numpy(np.concatenate(labels, dtype=np.int64)), self.device)
        output = model(**inputs, keep=torch.from_numpy(before), shift_labels=targets[None], fused_lm_head=True)
        logged = torch.stack([output.entropy, output.mean_logits, output.is_top1, output.label_mask], dim=-1).detach()
        table = torch.cat([output.log_probs[..., None], logged], dim=-1)[0].to(self.dtype)  # (tokens, 5)
        sums = torch.stack([part.sum(dim=0) for part in table.split(list(map(len, labels)))])
        return ResponseSums(*sums[send(torch.tensor(copies), sums.device)].T)

    def last_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        """Return the state that predicts each sequence's last token, and that token's log-probability."""
        seen: list[torch.Tensor] = []
        with self.backbone.register_forward_hook(lambda _, __, output: seen.append(output.last_hidden_state[0])):
            sums = self.sums(model, sequences, [len(ids) - 1 for ids in sequences], packed)
        return seen[0], sums.logprob[:, None]


def _forward_at(self: Any, *arguments: Any, keep: torch.Tensor, **keywords: Any) -> Any:
    """Return only the states at the positions in `keep`. Where two responses part, one state predicts both."""
    output = self.full_forward(*arguments, **keywords)
    states = output.last_hidden_state.flatten(0, 1)
    output.last_hidden_state = states[send(keep, states.device)][None]
    return output
