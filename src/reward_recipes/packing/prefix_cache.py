"""Keys and values that outlive a packed row, so that a later row computes only the tokens that are new.

Sequences are stored in blocks of 16 tokens, each named by a hash of all the tokens up to its end. The blocks that have
gone unused for the longest make room for new ones. Every call of attention has a pool of its own, which holds the keys
of all tokens. So sliding windows, and layers that borrow another layer's keys, see what they would see without a cache.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reward_recipes.packing.row import Places, pack, send
from reward_recipes.tokens.prefixes import Ids

BLOCK = 16
CPU_BYTES = 2**30
GPU_SHARE = 0.25
"""The default size on GPUs, as a share of the memory that is free beside the model."""


class PrefixCache:
    """For a classifier on the packed path whose only token mixer is attention. One thread may use it."""

    def __init__(self, model: Any, device: torch.device, max_bytes: int | None = None) -> None:
        """Reserve the memory at once, so that the cache never grows."""
        self.model = model
        self.device = device
        samples = self._states_of_one_token()
        token_bytes = sum(states.nbytes for pair in samples for states in pair)
        if max_bytes is None:
            free = [torch.cuda.mem_get_info(gpu)[0] for gpu in {key.device for key, _ in samples if key.is_cuda}]
            max_bytes = int(GPU_SHARE * len(free) * min(free)) if free else CPU_BYTES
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
        names = [_block_names(ids) for ids in sequences]
        stored = [_slots(self.blocks[name] for name in takewhile(self.blocks.__contains__, each)) for each in names]
        # The head needs the state of each sequence's last token, so that one is always computed.
        stored = [slots[: len(ids) - 1] for slots, ids in zip(stored, sequences, strict=True)]
        reads = np.unique(np.concatenate(stored))
        inputs, paths = pack(sequences, self.device, [np.searchsorted(reads, slots) - len(reads) for slots in stored])
        block_places = {
            name: path[number * BLOCK : (number + 1) * BLOCK]
            for path, path_names in zip(paths, names, strict=True)
            for number, name in enumerate(path_names)
        }

        self._mark_as_used(names)
        new_blocks = self._allocate(list(block_places))
        sources = np.array([block_places[name] for name in new_blocks], np.int64).reshape(-1)
        try:
            outputs = self._forward(inputs, reads, sources, _slots(new_blocks.values()))
            if outputs.isfinite().all():  # a NaN spreads to the keys of the tokens before it
                self.blocks.update(new_blocks)
                self._mark_as_used(names)
        finally:
            self.free += [block for name, block in new_blocks.items() if name not in self.blocks]
        self.reused_tokens += len(reads)
        self.computed_tokens += inputs["input_ids"].numel()
        return outputs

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
        indices = [send(torch.from_numpy(each), self.device) for each in (reads, sources, targets)]
        indices.append(inputs["layout"].keys)
        pools = iter(self.pools)

        def exchange(states: Tensor, pool: Tensor) -> Tensor:
            read, source, target, keys = (each.to(pool.device) for each in indices)
            states = torch.cat([states, pool[read]])  # places below 0 count from the end, and so find these
            pool[target] = states[source]
            return states[keys]

        def with_cached(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            key_pool, value_pool = next(pools)
            return exchange(key, key_pool), exchange(value, value_pool)

        inputs["layout"] = replace(inputs["layout"], with_cached=with_cached)
        return self.model(**inputs).logits.float()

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


def _block_names(ids: Ids) -> list[bytes]:
    digest = hashlib.blake2b(digest_size=16)
    names = []
    for block in ids[: len(ids) // BLOCK * BLOCK].reshape(-1, BLOCK):
        digest.update(block.tobytes())
        names.append(digest.digest())
    return names


def _slots(blocks: Iterable[int]) -> Places:
    """Return the places in the pools of these blocks' tokens."""
    return (np.fromiter(blocks, np.int64)[:, None] * BLOCK + np.arange(BLOCK)).reshape(-1)
