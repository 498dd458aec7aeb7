"""Binary labels, each on one response: a thumb, a pass or a fail, or whether the response meets a principle."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reward_recipes.chat.messages import text_of
from reward_recipes.data.files.columns import BAD_QUALITIES, GOOD_QUALITIES, words_in
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.cells import exchange_of, no_such_columns
from reward_recipes.data.layouts.examples import Example, Record, extras, weight_of
from reward_recipes.data.layouts.labels import MistypedLabelError, UnknownLabelError, normalize_label
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.row_reader import IN_ANY_LAYOUT, RowReader
from reward_recipes.errors import InvalidRow, UserError, shown

# These answer the column's name: true is good under `liked`, and bad under `flagged`.
_ANSWERS = {"true": True, "false": False, "yes": True, "no": False, "y": True, "n": False}
_DIGITS = {"1": True, "0": False, "-1": False}
# These say themselves whether the response is good.
_JUDGEMENTS = {
    **dict.fromkeys(("up", "thumbsup", "thumbup", "upvote", "👍", "like", "liked", "good", "positive"), True),
    **dict.fromkeys(("down", "thumbsdown", "thumbdown", "downvote", "👎", "dislike", "disliked", "bad"), False),
    **dict.fromkeys(("pass", "passed", "accept", "accepted", "correct", "desirable", "helpful"), True),
    **dict.fromkeys(("fail", "failed", "reject", "rejected", "incorrect", "undesirable", "unhelpful"), False),
    **dict.fromkeys(("negative", "nothelpful"), False),
}
_NOT_A_LABEL = IN_ANY_LAYOUT | {"response", "messages", "principle", "weight", "annotator"}
BINARY_NAMES = GOOD_QUALITIES | {"label", "verdict", "vote", "thumb", "thumbs", "feedback", "kto"}


def as_binary_label(value: Any, digits: bool = True) -> bool | None:
    """Return what a cell says, or None if it is no binary label."""
    word = normalize_label(value)
    return (_ANSWERS | _JUDGEMENTS | (_DIGITS if digits else {})).get(word)


def is_plainly_a_label(row: Row, column: str) -> bool:
    """Whether the column's name or its value shows that it judges the response."""
    is_named = BINARY_NAMES & set(words_in(row.headers.get(column, column)))
    return bool(is_named) or normalize_label(row.values.get(column)) in _JUDGEMENTS


def binary_columns(rows: Sequence[Row], options: Options, digits: bool) -> list[str]:
    """Return the columns that most likely hold binary labels, by their values and then by their names."""
    if options.columns.get("label") or options.columns.get("winner"):
        return ["winner"]
    declared = set(map(normalize_label, options.labels))
    labels: dict[str, set[str]] = {}
    for name in dict.fromkeys(name for row in rows for name in row.values if name not in _NOT_A_LABEL):
        words = [normalize_label(row.values[name]) for row in rows if row.has(name)]
        known = [
            word for word in words if word in declared or (not declared and as_binary_label(word, digits) is not None)
        ]
        if 2 * len(known) > len(words):  # A typing error must not hide the column.
            labels[name] = set(known)
    varied = [name for name in labels if len(labels[name]) > 1] or list(labels)
    headers = {name: header for row in rows for name, header in row.headers.items()}
    named = [name for name in varied if BINARY_NAMES & set(words_in(headers.get(name, name)))]
    return named or varied


def binary_examples(source: DataSource, reader: RowReader) -> Iterator[Example]:
    options = reader.options
    if len(options.labels) > 2 or options.graded_labels():
        raise UserError(
            f"For binary labels, {options.spell('labels')} takes two values: one for good, and one for bad."
        )
    column = _label_column(reader.first_rows(source), options)

    def fields(row: Row) -> Record:
        principle = {"principle": (row.text("principle") or "").strip()} if row.has("principle") else {}
        record = {"label": _label(row, column, reader), **principle, **extras(row), **weight_of(row)}
        reader.read_as.setdefault(row.headers.get(column, column), "label")
        reader.account(row, ["response", "messages", column, "principle", "weight"], decides_winner=False)
        return record

    yield from single_responses(source, reader, fields, ["label"], "no label")


def single_responses(
    source: DataSource, reader: RowReader, fields: Callable[[Row], Record], labels: Sequence[str], unlabelled: str
) -> Iterator[Example]:
    """Yield each row's response with its `fields`. A row with none of the `labels` is dropped as `unlabelled`."""
    for number, row, split in reader.read(source):
        try:
            prompt, response = exchange_of(row.readable())
            record = {"prompt": prompt, "response": response, **fields(row)}
        except InvalidRow as error:
            reader.reject(row, error)
            yield Example([number], dropped="invalid")
            continue
        dropped = None
        if not text_of(prompt).strip():
            dropped = "empty prompt"
        elif all(record[name] is None for name in labels):
            dropped = unlabelled
        yield Example([number], record, dropped, split, where=row.where, original=row.original)


def _label_column(rows: Sequence[Row], options: Options) -> str:
    columns = binary_columns(rows, options, digits=True)
    if len(columns) > 1:
        headers = [rows[0].header(name) for name in columns]
        suggestions = [Suggestion(f"`{name}` is the label", {"columns": {"label": name}}) for name in headers]
        raise AmbiguousDataError(
            f"{rows[0].where}: the label may be in {' or '.join(map(shown, headers))}.", suggestions
        )
    if columns:
        return columns[0]
    if rows and not any("winner" in row.values for row in rows):
        raise no_such_columns(rows[0], "a column of binary labels, such as true and false, or up and down")
    return "winner"


def _label(row: Row, column: str, reader: RowReader) -> bool | None:
    if not row.has(column):
        return None
    value = row.values[column]
    word = normalize_label(value)
    declared = reader.options.labels
    if declared:
        reader.applied.add("labels")
        label = dict(zip(map(normalize_label, declared), (True, False), strict=True)).get(word)
        expected = f"among {reader.options.spell('labels', declared)}"
    else:
        label = as_binary_label(value)
        expected = "a binary label such as true or false, yes or no, up or down"
        if label is not None and word not in _JUDGEMENTS and BAD_QUALITIES & set(words_in(row.header(column))):
            cause = f"by the column's name, {shown(value)} may mark the good responses or the bad."
            raise UnknownLabelError(row, column, cause, responses=1)
    if label is None:
        raise MistypedLabelError(row, column, f"{shown(value)} is not {expected}.", responses=1)
    return label
