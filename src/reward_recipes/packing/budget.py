"""Cut a sequence into batches that stay within a budget. Training and scoring both batch with these."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def fill_batches(
    items: Iterable[Item],
    size: Callable[[Item], int],
    budget: float,
    max_items: int = 0,
    rows: Callable[[Item], int] | None = None,
) -> Iterator[list[Item]]:
    """Yield consecutive batches whose sizes add up to `budget` at most, unless a single item exceeds it.

    With `rows` the batches are padded: items come largest first, and each row counts as the batch's first item does.
    """
    batch: list[Item] = []
    used = 0
    for item in items:
        used += rows(item) * size(batch[0]) if rows and batch else size(item)
        if batch and (used > budget or len(batch) == max_items):
            yield batch
            batch = []
        if not batch:
            used = size(item) * (rows(item) if rows else 1)
        batch.append(item)
    if batch:
        yield batch


def padded_batches(
    items: Iterable[Item], width: Callable[[Item], int], rows: Callable[[Item], int], budget: float
) -> list[list[Item]]:
    """Batch neighbours in width together, the widest first. A batch costs its rows times its first item's width."""
    return list(fill_batches(sorted(items, key=width, reverse=True), width, budget, rows=rows))


def group_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the items of each key, in the order in which the keys first occur."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def halves(items: list[Item]) -> tuple[list[Item], list[Item]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def split_to_fit(
    items: list[Item],
    fits: Callable[[list[Item]], bool],
    halve: Callable[[list[Item]], tuple[list[Item], list[Item]]] = halves,
) -> list[list[Item]]:
    """Halve a group that shares a prompt until each part fits, or is a single item."""
    if len(items) == 1 or fits(items):
        return [items]
    return [part for half in halve(items) for part in split_to_fit(half, fits, halve)]
