"""Cut a sequence into batches that stay within a budget."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def fill_batches(
    items: Iterable[Item], size: Callable[[Item], int], budget: float, max_items: int = 0, padded: bool = False
) -> list[list[Item]]:
    """Return consecutive batches whose sizes add up to `budget` at most, unless a single item exceeds it.

    If `padded`, the items come largest first, and each counts as much as the first of its batch.
    """
    batches: list[list[Item]] = []
    used = 0
    for item in items:
        used += size(batches[-1][0] if padded and batches else item)
        if not batches or used > budget or len(batches[-1]) == max_items:
            batches.append([])
            used = size(item)
        batches[-1].append(item)
    return batches
