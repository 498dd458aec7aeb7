"""How every command puts a result to the user: a table, and the conclusion that is computed from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from reward_recipes.errors import printable

WIDEST_NAME = 40
"""A longer name in a table's first column does not push the other rows' values to the right."""


@dataclass(frozen=True)
class Conclusion:
    """What a table shows, and what to do about it."""

    sentence: str
    next_step: str
    best: str | int | None = None  # the model, or the value of N, that the table favours
    is_real: bool | None = None  # whether that gains anything significant, if the command can tell

    def __str__(self) -> str:
        return f"{printable(self.sentence)}\nNext: {printable(self.next_step)}"

    def as_results(self) -> dict[str, Any]:
        return {"conclusion": self.sentence, "next_step": self.next_step}


def show(heading: Iterable[str], table: str, notes: Iterable[str], conclusion: Conclusion) -> None:
    spaced_table = [table, ""] if table else []
    print(*map(printable, heading), *spaced_table, *map(printable, notes), conclusion, sep="\n")


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table for the terminal, with the first column aligned left and the others right.

    A row may have fewer cells than the others, and one with a single cell is a subheading. Control characters are
    spelled out, so users' text cannot drive the terminal.
    """
    lines = [[printable(cell) for cell in row] for row in (headings, *rows) if row]
    widths = [0] * max(map(len, lines))
    for cells in lines:
        if len(cells) > 1:
            for column, cell in enumerate(cells):
                widths[column] = max(widths[column], cell_len(cell))
    widths[0] = min(widths[0], WIDEST_NAME)

    def aligned(cells: list[str]) -> str:
        padding = [" " * (width - cell_len(cell)) for width, cell in zip(widths, cells, strict=False)]
        values = [spaces + cell for spaces, cell in zip(padding[1:], cells[1:], strict=True)]
        return "  ".join([cells[0] + padding[0], *values]).rstrip()

    return "\n".join(map(aligned, lines))


def counted(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
