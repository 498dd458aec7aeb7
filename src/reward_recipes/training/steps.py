"""Examples to steps of `global_batch_size`, and a step to micro-batches of equal count on every rank."""

import heapq
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from reward_recipes.packing.budget import group_by, halves, padded_batches, split_to_fit
from reward_recipes.tokens.examples import TokenizedExample, response_groups_of, tokens_needed

MicroBatch = list[TokenizedExample]


@dataclass
class Steps:
    """Stands in for the Trainer's data loader. Every rank sees all of every step, in the same order.

    A response group holds the examples that share a response, such as the pairs of one ranking. Groups are shuffled
    as units, so that the examples of each land in one step, or in two that follow each other.
    """

    groups: Sequence[Sequence[TokenizedExample]]
    size: int
    seed: int | None  # None keeps the given order
    drop_last: bool = False
    cuts_groups: bool = True  # False only for a run that an earlier release began
    epoch: int = 0
    skip: int = 0  # the steps that a resumed run has taken already

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        steps = sum(map(len, self.groups)) / self.size
        return math.floor(steps) if self.drop_last else math.ceil(steps)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.seed is None:
            steps = self._cut(list(chain(*self.groups)))
        else:
            steps = self._shuffled(self.seed + self.epoch)
        for examples in steps[self.skip : len(self)]:
            yield {"examples": examples}

    def _shuffled(self, seed: int) -> list[list[TokenizedExample]]:
        """A group that is larger than a step fills steps of its own. The other examples are joined, and then cut.

        The short step stays last, for `drop_last`.
        """
        # This is the permutation of TRL's sampler, so pairs that share nothing come in stock TRL's order.
        order = torch.randperm(len(self.groups), generator=torch.Generator().manual_seed(seed)).tolist()
        rng = random.Random(seed)
        leftovers: list[TokenizedExample] = []
        single_group_steps = []
        for group in (list(self.groups[index]) for index in order):
            is_ranking = len(group) > 1 and len(group[0].responses) > 1
            if self.cuts_groups and (is_ranking or len(group) > self.size):
                group = _in_compact_order(group, rng)
            if self.cuts_groups and len(group) > self.size:
                *full_steps, group = self._cut(group)
                single_group_steps += full_steps
            leftovers += group
        *steps, last = self._cut(leftovers)
        if single_group_steps:
            steps += single_group_steps
            rng.shuffle(steps)
        return [*steps, last]

    def _cut(self, examples: list[TokenizedExample]) -> list[list[TokenizedExample]]:
        return [examples[start : start + self.size] for start in range(0, len(examples), self.size)]


def _in_compact_order(group: Sequence[TokenizedExample], rng: random.Random) -> list[TokenizedExample]:
    """Return the group in a random order in which any stretch of examples holds few distinct responses.

    The responses are numbered at random, which makes each pair a cell of a table. The cells are then read in Z-order,
    which finishes each small square of the table before it starts the next.
    """
    responses = list(dict.fromkeys(response for example in group for response in example.responses))
    rng.shuffle(responses)
    numbers = {response: number for number, response in enumerate(responses)}

    def z_order(example: TokenizedExample) -> int:
        cell = [numbers[response] for response in example.responses] or [0]
        row, column = (int(f"{number:b}", 4) for number in (max(cell), min(cell)))  # their bits, spread apart
        return 2 * row + column

    return sorted(group, key=z_order)


def by_prompt(examples: Sequence[TokenizedExample]) -> list[list[TokenizedExample]]:
    return group_by(examples, lambda example: example.prompt)


def cut_step(examples: Sequence[TokenizedExample], budget: int, ranks: int, packed: bool) -> list[list[MicroBatch]]:
    """Return rounds of one micro-batch per rank. Only a lone example may exceed the budget; empty means idle."""
    batches = _packed_batches(examples, budget, ranks) if packed else _padded_batches(examples, budget, ranks)
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def _packed_batches(examples: Sequence[TokenizedExample], budget: int, ranks: int) -> list[MicroBatch]:
    """Split prompts between ranks only as far as that shortens the step, since each part repeats the shared tokens."""
    groups = by_prompt(examples)
    costs = [tokens_needed(group) for group in groups]
    limit = min(budget, sum(costs) / ranks)
    unsplit = min(budget, max(costs))
    choices = [_balanced_batches(groups, unsplit, budget, ranks)]
    while limit < unsplit:
        choices.append(_balanced_batches(groups, limit, budget, ranks))
        limit *= 1.25
    return min(choices, key=lambda batches: sum(map(tokens_needed, batches[::ranks])))  # each round's slowest


def _balanced_batches(groups: list[list[TokenizedExample]], limit: float, budget: int, ranks: int) -> list[MicroBatch]:
    """Use the fewest rounds that fit, filled evenly and sorted: in a round, every rank waits for the slowest."""

    def fits(examples: MicroBatch) -> bool:
        return tokens_needed(examples) <= limit

    units = [unit for group in groups for unit in split_to_fit(group, fits, _halves)]
    costs = sorted(((tokens_needed(unit), index) for index, unit in enumerate(units)), reverse=True)
    rounds = math.ceil(sum(min(cost, budget) for cost, _ in costs) / budget / ranks)
    while True:
        bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(rounds * ranks)]
        for cost, index in costs:  # the longest first, each into the emptiest bin
            load, number, members = bins[0]
            heapq.heapreplace(bins, (load + cost, number, [*members, index]))
        if all(load <= budget or len(members) == 1 for load, _, members in bins):
            return [list(chain(*(units[index] for index in members))) for *_, members in sorted(bins, reverse=True)]
        rounds += max(1, rounds // 20)


def _halves(examples: MicroBatch) -> tuple[MicroBatch, MicroBatch]:
    """Halve a prompt's examples: between response groups, if there are several."""
    groups = response_groups_of(examples)
    if len(groups) == 1:
        return halves(examples)
    first, second = halves(groups)
    return list(chain(*first)), list(chain(*second))


def _padded_batches(examples: Sequence[TokenizedExample], budget: int, ranks: int) -> list[MicroBatch]:
    def width(example: TokenizedExample) -> int:
        return max(map(len, example.sequences))

    tokens = sum(width(example) * len(example.sequences) for example in examples)
    limit = budget if ranks == 1 else min(budget, tokens / ranks)
    return padded_batches(examples, width, lambda example: len(example.sequences), limit)
