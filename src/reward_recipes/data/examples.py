"""What the readers of pairs and of ratings produce, and what they have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from reward_recipes.data.columns import standardised
from reward_recipes.data.files import scan_rows
from reward_recipes.data.locations import DataSource
from reward_recipes.data.messages import tools_of
from reward_recipes.data.options import Options
from reward_recipes.data.rows import InvalidRow, Row, is_blank, normalize_column_name

Record = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A pair or a rating, or the reason why there is none. One row can give several, and several rows one."""

    rows: Sequence[int]  # the rows behind it, numbered across all sources
    record: Record = field(default_factory=dict)
    dropped: str | None = None
    split: str | None = None
    position: int | None = None  # where the winner stood in the source, from 1
    votes: Sequence[float] = ()
    where: str = ""


@dataclass
class Intake:
    """Counts the rows that go in, apart from whatever counts those that come out."""

    options: Options
    rows: int = 0
    columns: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    applied: set[str] = field(default_factory=set)  # the options that a row has called for
    rejects: list[Record] = field(default_factory=list)

    def read(self, source: DataSource) -> Iterator[tuple[int, Row, str | None]]:
        """Yield each row's number, the row under standard names, and its split."""
        expected = {normalize_column_name(name) for name in (*self.options.columns.values(), *self.options.attributes)}
        for path, file_split in source.files.items():
            for row in scan_rows(path, expected, self.options.encoding):
                if not row.fault and all(map(is_blank, row.values.values())):
                    continue
                self.rows += 1
                self.columns.update(row.values)
                row = standardised(row, self.options.columns)
                # Held-out rows are `val` in some copies of a set and `validation` or `test` in others.
                label = row.text("split")
                split = label and ("train" if normalize_column_name(label).startswith("train") else "validation")
                yield self.rows, row, "validation" if file_split == "validation" else split or file_split

    def reject(self, number: int, row: Row, error: InvalidRow) -> Example:
        if not self.options.skip_invalid:
            raise error
        self.rejects.append({"where": row.where, "reason": str(error), "row": row.original})
        return Example([number], dropped="invalid")


def extras(row: Row) -> Record:
    """Return the optional fields that travel with an example."""
    reasons = [text for name in ("justification", "preference_elaboration") if (text := row.text(name))]
    fields = {"id": row.text("id"), "subset": row.text("subset"), "justification": " ".join(reasons)}
    return {name: value for name, value in (fields | {"tools": tools_of(row)}).items() if value}
