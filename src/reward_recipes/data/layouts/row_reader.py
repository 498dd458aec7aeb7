"""The sources' rows, counted and under standard names, with an account of each column as used or unused."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from reward_recipes.chat.messages import TEXT_ONLY
from reward_recipes.data.files.locate import DataSource, MemoryTable
from reward_recipes.data.files.read import scan_rows
from reward_recipes.data.files.rows import (
    Row,
    Text,
    is_blank,
    make_row,
    mark_of,
    normalize_column_name,
    parsed,
    standard_name,
    standardised,
    unreadable,
    with_nested_columns,
)
from reward_recipes.data.layouts.cells import is_alpaca, looks_like_messages
from reward_recipes.data.layouts.labels import is_label
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, ignoring
from reward_recipes.data.layouts.trainers import in_our_columns
from reward_recipes.data.layouts.votes import TIE
from reward_recipes.errors import InvalidRow, UserError, suggestion

COLUMNS_JUDGED_BY = 200  # rows
IN_ANY_LAYOUT = {
    *("prompt", "system", "history", "tools"),
    *("id", "subset", "split", "justification", "preference_elaboration", "provenance"),
}
_DECIDES = re.compile(
    r"(.*_)?(winner|wins?|won|choice|prefer(red|ence)?|better|best|selected|verdict|swap(ped)?|flip(ped)?)(_.*)?"
    r"|chosen|rejected|label|vote"
)
_CONVERSATION = re.compile(r"(.*_)?(history|context|dialog(ue)?)|passages?|documents?|article")
_NAMES_THE_WINNER = re.compile(r"chosen|winner|label|votes|scores|ranks|(score|rank|votes?)_1")
_MEDIA = re.compile(r"(rejected_)?(image|video|audio)s?")

Record = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A pair, a rating or a binary label, or why there is none. One row can give several, and several rows one.

    A tie has the reason `TIE` and a whole record, with its responses as `chosen` and `rejected` in the source's order.
    """

    rows: Sequence[int]  # the rows behind it, numbered across all sources
    record: Record = field(default_factory=dict)
    dropped: str | None = None
    split: str | None = None
    position: int | None = None  # where the winner stood in the source, from 1
    votes: Sequence[float] = ()
    where: str = ""
    original: Record | None = None  # the row as it was read

    @classmethod
    def of(cls, row: Row, record: Record, dropped: str | None = None) -> "Example":
        return cls([row.index], record, dropped, row.split, where=row.where, original=row.original)

    @property
    def is_tie(self) -> bool:
        return self.dropped == TIE


@dataclass
class RowReader:
    """One reading of some sources. It counts the rows that go in, apart from whatever counts those that come out."""

    sources: Sequence[DataSource]
    options: Options
    kind: str = "pairs"  # of the examples, once that is known
    attributes: dict[str, bool] = field(default_factory=dict)  # of ratings -> whether the values are negated
    rows: int = 0
    columns: set[str] = field(default_factory=set)
    read_as: dict[str, str] = field(default_factory=dict)  # the file's name for each used column -> ours
    unused: set[str] = field(default_factory=set)
    layouts: set[str] = field(default_factory=set)  # the titles of other trainers' layouts that rows were in
    notes: set[str] = field(default_factory=set)  # on parts of the files that were not read
    applied: set[str] = field(default_factory=set)  # the options that a row has called for
    rejects: list[tuple[Row, InvalidRow]] = field(default_factory=list)
    left_out: list[tuple[Sequence[int], str]] = field(default_factory=list)  # rows with nothing to read, and why
    source: DataSource | None = None  # the one that is being read
    last_row: Row | None = None  # the latest to be scanned, under the file's own names

    def examples(self, source: DataSource, read: Callable[[Row], Iterable[Example]]) -> Iterator[Example]:
        """Yield what `read` makes of each row. An invalid row stops the reading, or is set aside."""
        for row in self.read(source):
            try:
                yield from list(read(row.readable()))
            except InvalidRow as error:
                if not self.options.skip_invalid:
                    raise
                self.rejects.append((row, error.with_traceback(None)))
                yield Example([row.index], dropped="invalid")

    def read(self, source: DataSource) -> Iterator[Row]:
        """Yield the rows under standard names, each with its `index` and `split`."""
        self.source = source
        for part, split in source.parts.items():
            yield from _with_text_columns(self._standard_rows(self.scan(part), split))
        self.last_row = None

    def first_rows(self, source: DataSource, count: int = COLUMNS_JUDGED_BY) -> list[Row]:
        """Return the first readable rows, by which a layout is judged. They are not counted."""
        self.source = source
        rows = RowReader([source], self.options).read(source)
        return list(islice((row for row in rows if not row.fault), count))

    def scan(self, part: Path | MemoryTable) -> Iterator[Row]:
        """Yield the rows of a file or table under its own names, apart from empty ones."""
        expected = set(map(normalize_column_name, self.options.nested_paths()))
        for row in scan_rows(part, expected, self.options.encoding, self.notes.add):
            if row.fault or not all(map(is_blank, row.values.values())):
                yield row

    def account(self, row: Row, used: Collection[str], decides_winner: bool = True) -> None:
        """Note the `used` columns, besides those of any layout. Refuse an unused one that looks as if it matters."""
        for name, value in row.values.items():
            header = row.headers.get(name, name)
            if name in used or name in IN_ANY_LAYOUT or (name == "input" and is_alpaca(row)):
                self.read_as.setdefault(header, name)
            else:
                self.unused.add(header)
                if not is_blank(value):
                    self._check_can_be_left_out(row, name, used, decides_winner)

    def _check_can_be_left_out(self, row: Row, name: str, used: Collection[str], decides_winner: bool) -> None:
        value = row.values[name]
        header = row.header(name)
        plain = normalize_column_name(header)
        if plain in self.options.columns or self.options.columns.get(standard_name(plain) or "") == "":
            return  # The user has put another column in its place, or none.
        if _MEDIA.fullmatch(plain) and value != "[]":
            raise UserError(f"{row.at(name)}: the row has media. {TEXT_ONLY} Remove such rows.")
        nothing_else_decides = all(column.startswith("response") or column == "weight" for column in used)
        is_settled = any(map(_NAMES_THE_WINNER.fullmatch, self.options.columns)) and not re.search("swap|flip", plain)
        may_decide = decides_winner and not is_settled and _DECIDES.fullmatch(plain)
        if may_decide and (nothing_else_decides or is_label(value)):
            columns = {"winner": header}
            if row.values.keys() >= {"chosen", "rejected"}:
                columns = {"response_1": row.header("chosen"), "response_2": row.header("rejected"), **columns}
            speaks_of_one_side = mark_of(header)
            use = {} if speaks_of_one_side else {f"`{header}` names the winner": {"columns": columns}}
            message = f"{row.at(name)} looks as if it decides the winner, and is not used."
            raise AmbiguousDataError(message, use | ignoring(header))
        if _is_more_conversation(row, plain, value, used):
            use = {f"`{header}` holds the earlier turns": {"columns": {"history": header}}}
            if isinstance(value, str):
                use = {f"`{header}` should come first, as the system message": {"columns": {"system": header}}}
            message = f"{row.at(name)} looks as if it belongs to the conversation, and is not used."
            raise AmbiguousDataError(message, use | ignoring(header))

    def finish(self) -> None:
        """Refuse an option that nothing in the data answers to, and a source in which every row is invalid."""
        spell = self.options.spell
        named = [(spell("columns", {ours: theirs}), theirs) for ours, theirs in self.options.columns.items() if theirs]
        for option, theirs in named + [(spell("ignore", name), name) for name in self.options.ignore]:
            name = normalize_column_name(theirs)
            if name not in self.columns:
                raise UserError(f"{option}: there is no such column.{suggestion(name, self.columns)}")
        if len(self.rejects) >= self.rows > 0:
            raise self.rejects[0][1]
        for name in ("labels", "positive", "order", "best"):
            if getattr(self.options, name) and name not in self.applied and not self.rejects:
                raise UserError(f"{spell(name)} has no effect: no column of this data calls for it. Leave it out.")

    def _standard_rows(self, scanned: Iterable[Row], file_split: str | None) -> Iterator[Row]:
        for source_row in scanned:
            self.rows += 1
            self.last_row = source_row
            transformed = self._transformed(source_row)
            rows = [standard for row in transformed for standard in self._in_standard_columns(row)]
            if not rows:
                self.left_out.append(([self.rows], "no label" if transformed else "left out by the transform"))
            yield from (replace(row, index=self.rows, split=_split_of(row, file_split)) for row in rows)

    def _in_standard_columns(self, row: Row) -> list[Row]:
        columns = self.options.columns
        row = with_nested_columns(row, self.options.nested_paths())
        self.columns.update(row.values)
        ignored = row.values.keys() & map(normalize_column_name, self.options.ignore)
        self.unused.update(row.headers[name] for name in ignored)
        rows = [replace(row, values={name: value for name, value in row.values.items() if name not in ignored})]
        if columns.keys().isdisjoint({"chosen", "response", "response_1", "responses"}):  # The user's word comes first.
            title, rows = in_our_columns(rows[0], bool(self.options.labels or self.options.positive))
            self.layouts.update([title] if title else [])
            self.columns.update(name for row in rows for name in row.values)
        return [standardised(row, columns) for row in rows]

    def _transformed(self, row: Row) -> list[Row]:
        if row.fault or not self.options.transform:
            return [row]
        try:
            result = self.options.transform(dict(row.original))
            records = [result] if isinstance(result, dict) else list(result or ())
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"the transform raised {error!r}. Correct the transform or the row."
            return [unreadable(row.where, cause, row.original)]
        return [make_row(record, row.where, row.decimal_comma) for record in records]


def _split_of(row: Row, file_split: str | None) -> str | None:
    """Held-out rows are `val` in some copies of a set, and `validation` or `test` in others."""
    label = row.text("split")
    if file_split == "validation" or not label:
        return file_split
    return "train" if normalize_column_name(label).startswith("train") else "validation"


def _with_text_columns(rows: Iterator[Row]) -> Iterator[Row]:
    """Mark the cells of responses as text where most of their column is: an answer may well look like a message."""
    first = list(islice(rows, COLUMNS_JUDGED_BY))
    names = {name for row in first for name in row.values if re.fullmatch(r"chosen|rejected|response(_\d+)?", name)}
    cells = {name: [row.values[name] for row in first if row.has(name)] for name in names}
    texts = [name for name in names if 2 * sum(map(looks_like_messages, cells[name])) < len(cells[name])]
    for row in chain(first, rows):
        row.values.update({name: Text(row.values[name]) for name in texts if type(row.values.get(name)) is str})
        yield row


def _is_more_conversation(row: Row, name: str, value: Any, used: Collection[str]) -> bool:
    """Whether a column is named like part of a conversation, and holds text that the used ones lack."""
    if standard_name(name) not in ("prompt", "system") and not _CONVERSATION.fullmatch(name):
        return False
    cells = [row.values.get(column) for column in (*used, *IN_ANY_LAYOUT)]
    if row.has("prompt") and isinstance(value, str) and not looks_like_messages(value):
        cells = [cell for cell in cells if not isinstance(cell, Text)]  # A response that quotes it does not supply it.
    known = "\n".join(_texts(cells))
    return any(text.strip() not in known for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    if looks_like_messages(value):
        value = parsed(value) or value
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in ("role", "from")])
    elif isinstance(value, list):
        yield from chain.from_iterable(map(_texts, value))
