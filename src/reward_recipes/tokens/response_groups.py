"""Bundles: examples that share a response, such as the pairs of one ranking. A row computes each response once."""

import random
from collections.abc import Sequence
from typing import Protocol, TypeVar


class Sharing(Protocol):
    @property
    def responses(self) -> tuple[int, ...]: ...


Example = TypeVar("Example", bound=Sharing)


def response_groups_of(examples: Sequence[Example]) -> list[list[Example]]:
    """Group the examples that are linked by shared responses, in the order of each bundle's first example."""
    leader = list(range(len(examples)))

    def find_leader(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first_with: dict[int, int] = {}
    for index, example in enumerate(examples):
        for response in example.responses:
            leader[find_leader(index)] = find_leader(first_with.setdefault(response, index))
    bundles: dict[int, list[Example]] = {}
    for index, example in enumerate(examples):
        bundles.setdefault(find_leader(index), []).append(example)
    return list(bundles.values())


def in_compact_order(bundle: Sequence[Example], rng: random.Random) -> list[Example]:
    """Return the bundle in a random order in which any stretch of examples holds few distinct responses.

    The responses are numbered at random, which makes each pair a cell of a table. The cells are then read in Z-order,
    which finishes each small square of the table before it starts the next.
    """
    responses = list(dict.fromkeys(response for example in bundle for response in example.responses))
    rng.shuffle(responses)
    numbers = {response: number for number, response in enumerate(responses)}

    def z_order(example: Example) -> int:
        own = [numbers[response] for response in example.responses] or [0]
        row, column = (int(f"{number:b}", 4) for number in (max(own), min(own)))  # their bits, spread apart
        return 2 * row + column

    return sorted(bundle, key=z_order)
