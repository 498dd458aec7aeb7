"""Cut a sequence into batches that stay within a budget."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def fill_batches(
    items: Iterable[Item],
    size: Callable[[Item], int],
    budget: float,
    max_items: int = 0,
    rows: Callable[[Item], int] | None = None,
) -> list[list[Item]]:
    """Return consecutive batches whose sizes add up to `budget` at most, unless a single item exceeds it.

    With `rows` the batches are padded: items come largest first, and each row counts as the batch's first item does.
    """
    batches: list[list[Item]] = []
    used = 0
    for item in items:
        used += rows(item) * size(batches[-1][0]) if rows and batches else size(item)
        if not batches or used > budget or len(batches[-1]) == max_items:
            batches.append([])
            used = size(item) * (rows(item) if rows else 1)
        batches[-1].append(item)
    return batches
