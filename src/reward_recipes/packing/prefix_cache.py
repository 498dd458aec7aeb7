"""Keys and values that outlive a packed row, so that a later row computes only the tokens that are new.

Sequences are stored in blocks of 16 tokens, each named by a hash of all the tokens up to its end. The blocks that have
gone unused for the longest make room for new ones. Every call of attention has a pool of its own, which holds the keys
of all tokens. So sliding windows, and layers that borrow another layer's keys, see what they would see without a cache.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reward_recipes.packing.row import pack, send, without_places
from reward_recipes.tokens.prefixes import Ids

BLOCK = 16
CPU_BYTES = 2**30
GPU_SHARE = 0.25
"""The default size on GPUs, as a share of the memory that is free beside the model."""
Places = NDArray[np.int64]


class PrefixCache:
    """For a classifier on the packed path whose only token mixer is attention. One thread may use it."""

    def __init__(self, model: Any, device: torch.device, max_bytes: int | None = None) -> None:
        """Reserve the memory at once, so that the cache never grows."""
        self.model = model
        self.device = device
        samples = self._states_of_one_token()
        token_bytes = sum(states.nbytes for pair in samples for states in pair)
        if max_bytes is None:
            max_bytes = _default_bytes({key.device for key, _ in samples})
        self.free = list(reversed(range(max_bytes // token_bytes // BLOCK)))
        self.capacity = len(self.free) * BLOCK  # in tokens
        self.bytes = self.capacity * token_bytes
        self.pools = [[states.new_empty(self.capacity, *states.shape[1:]) for states in pair] for pair in samples]
        self.blocks: OrderedDict[bytes, int] = OrderedDict()  # the least recently used comes first
        self.computed_tokens = 0
        self.reused_tokens = 0

    @property
    def stored_tokens(self) -> int:
        return len(self.blocks) * BLOCK

    def head_outputs(self, sequences: Sequence[Ids]) -> Tensor:
        """Return the fp32 head outputs, (sequences, outputs), and keep the sequences' keys and values."""
        inputs, paths = pack(sequences, torch.device("cpu"))
        names = [_block_names(ids) for ids in sequences]
        block_places = {
            name: path[number * BLOCK : (number + 1) * BLOCK]
            for path, path_names in zip(paths, names, strict=True)
            for number, name in enumerate(path_names)
        }
        slots = self._slots_to_read(paths, block_places, inputs["input_ids"].numel())
        is_cached = slots >= 0
        inputs, key_indices = without_places(inputs, is_cached)

        self._mark_as_used(names)
        new_blocks = self._allocate(list(block_places))
        sources = key_indices[_joined([block_places[name] for name in new_blocks])]
        targets = _joined([_slots_of(block) for block in new_blocks.values()])
        try:
            outputs = self._forward(inputs, slots[is_cached], sources, targets)
            if outputs.isfinite().all():  # a NaN spreads to the keys of the tokens before it
                self.blocks.update(new_blocks)
                self._mark_as_used(names)
        finally:
            self.free += [block for name, block in new_blocks.items() if name not in self.blocks]
        self.reused_tokens += int(is_cached.sum())
        self.computed_tokens += int((~is_cached).sum())
        return outputs

    def _slots_to_read(self, paths: list[Places], block_places: dict[bytes, Places], tokens: int) -> Places:
        """Return, for each place of the row, the slot of the pools that holds its token, or -1 if it is computed."""
        slots = np.full(tokens, -1)
        for name, places in block_places.items():
            if name in self.blocks:
                slots[places] = _slots_of(self.blocks[name])
        # The head needs the state of each sequence's last token, and a segment's queries run to its end.
        is_end = np.zeros(tokens, bool)
        is_end[[path[-1] for path in paths]] = True
        for path in paths:
            slots[path[is_end[path].argmax() :]] = -1
        return slots

    def _mark_as_used(self, names: list[list[bytes]]) -> None:
        """Mark each sequence's blocks from its end to its start, so that no block outlives one before it."""
        for path_names in names:
            for name in reversed(path_names):
                if name in self.blocks:
                    self.blocks.move_to_end(name)

    def _allocate(self, names: list[bytes]) -> dict[bytes, int]:
        """Give a block to each name that lacks one, as far as there is room beside those that have one."""
        missing = [name for name in names if name not in self.blocks]
        room = self.capacity // BLOCK - (len(names) - len(missing))
        return {name: self.free.pop() if self.free else self.blocks.popitem(last=False)[1] for name in missing[:room]}

    def _forward(self, inputs: dict[str, Any], reads: Places, sources: Places, targets: Places) -> Tensor:
        """Run the model. Each layer appends the slots `reads` to its states, and copies `sources` to `targets`."""
        indices = [torch.from_numpy(each).to(self.device) for each in (reads, sources, targets)]
        pools = iter(self.pools)

        def exchange(states: Tensor, pool: Tensor) -> Tensor:
            read, source, target = (each.to(pool.device) for each in indices)
            states = torch.cat([states, pool.index_select(0, read)])
            pool.index_copy_(0, target, states.index_select(0, source))
            return states

        def with_cached(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            key_pool, value_pool = next(pools)
            return exchange(key, key_pool), exchange(value, value_pool)

        inputs["layout"] = replace(inputs["layout"], with_cached=with_cached)
        return self.model(**send(inputs, self.device)).logits.float()

    @torch.no_grad()
    def _states_of_one_token(self) -> list[tuple[Tensor, Tensor]]:
        """Return the key and value of every call of attention, whose shapes and devices the pools take."""
        samples = []

        def record(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            samples.append((key, value))
            return key, value

        inputs, _ = pack([np.zeros(1, np.int32)], self.device)
        inputs["layout"] = replace(inputs["layout"], with_cached=record)
        self.model(**inputs)
        return samples


def _default_bytes(devices: set[torch.device]) -> int:
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus:
        return CPU_BYTES
    return int(GPU_SHARE * len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus))


def _block_names(ids: Ids) -> list[bytes]:
    digest = hashlib.blake2b(digest_size=16)
    names = []
    for block in ids[: len(ids) // BLOCK * BLOCK].reshape(-1, BLOCK):
        digest.update(block.tobytes())
        names.append(digest.digest())
    return names


def _slots_of(block: int) -> Places:
    return np.arange(block * BLOCK, (block + 1) * BLOCK)


def _joined(parts: list[Places]) -> Places:
    return np.array(parts, np.int64).reshape(-1)
