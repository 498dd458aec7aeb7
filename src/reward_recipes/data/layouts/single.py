"""Responses that are judged one at a time: by ratings, or by a binary label such as a thumb, a pass or a fail."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, pairwise
from typing import Any, NamedTuple

from reward_recipes.chat.messages import copy_key, text_of
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import (
    BAD_QUALITIES,
    GOOD_QUALITIES,
    RANK_WORDS,
    SCORE_WORDS,
    Row,
    as_number,
    normalize_column_name,
    words_in,
)
from reward_recipes.data.layouts import labels
from reward_recipes.data.layouts.cells import context_key, exchange_of, extras, no_such_columns, weight_of
from reward_recipes.data.layouts.labels import as_binary_label, normalize_label
from reward_recipes.data.layouts.options import AmbiguousDataError, Options
from reward_recipes.data.layouts.row_reader import IN_ANY_LAYOUT, Example, RowReader
from reward_recipes.data.layouts.sides import MAX_RESPONSES, Comparison
from reward_recipes.errors import InvalidRow, UserError, shown, suggestion

FIRST_LOOK = 1000  # rows
_RESERVED = IN_ANY_LAYOUT | {"response", "annotator"}
_NOT_A_LABEL = _RESERVED | {"messages", "principle", "weight"}
_NOT_A_RATING = re.compile(r"(.*_)?(id|idx|index|timestamp|time|date|year)|unnamed.*|__.*|#|no\.?|row")
BINARY_NAMES = GOOD_QUALITIES | {"label", "verdict", "vote", "thumb", "thumbs", "feedback", "kto"}
_PLACE_WORDS = {"order", "position", "pos", "place", "priority", "preference", "choice", "tier"}
_RATING_WORDS = SCORE_WORDS | RANK_WORDS | BAD_QUALITIES | BINARY_NAMES

ByPrompt = list[list[float]]  # a column's numbers, grouped by prompt


class Attribute(NamedTuple):
    name: str
    lowest_is_best: bool = False  # Its values are then negated, so that a higher rating is always better.
    is_rank: bool = False  # A gap between two ranks is no strength.


def holds_binary_labels(rows: Sequence[Row], options: Options) -> bool:
    """Whether a yes or no is the label. Beside numbers it may be a mere flag, and beside a thumb those may be times."""
    columns = binary_columns(rows, options, digits=False)
    if not columns:
        return False
    if options.labels or "label" in options.columns or any(row.has("principle") for row in rows):
        return True
    numeric = _numeric_columns(rows, options)[1].keys() - {"label", "weight"}
    if any((SCORE_WORDS | RANK_WORDS | GOOD_QUALITIES) & words_in(name) for name in numeric):
        return False
    is_named = any(BINARY_NAMES & words_in(row.header(column)) for row in rows for column in columns)
    words = {normalize_label(row.values.get(column)) for row in rows for column in columns}
    return not numeric or is_named or not words.isdisjoint(labels.JUDGEMENTS)


def binary_columns(rows: Sequence[Row], options: Options, digits: bool) -> list[str]:
    """Return the columns that most likely hold binary labels, by their values and then by their names."""
    if options.columns.get("label") or options.columns.get("winner"):
        return ["winner"]
    known_words = set(map(normalize_label, options.labels)) or labels.binary_words(digits)
    headers = {name: row.header(name) for row in rows for name in row.values if name not in _NOT_A_LABEL}
    values: dict[str, set[str]] = {}
    for name in headers:
        words = [normalize_label(row.values[name]) for row in rows if row.has(name)]
        known = [word for word in words if word in known_words]
        if 2 * len(known) > len(words):  # A typing error must not hide the column.
            values[name] = set(known)
    varied = [name for name in values if len(values[name]) > 1] or list(values)
    return [name for name in varied if BINARY_NAMES & words_in(headers[name])] or varied


def binary_examples(source: DataSource, reader: RowReader) -> Iterator[Example]:
    options = reader.options
    if len(options.labels) > 2 or options.graded_labels():
        raise UserError(f"For binary labels, {options.spell('labels')} takes two values: GOOD,BAD.")
    rows = reader.first_rows(source)
    columns = binary_columns(rows, options, digits=True)
    if len(columns) > 1:
        headers = [rows[0].header(name) for name in columns]
        message = f"{rows[0].where}: the label may be in {' or '.join(map(shown, headers))}."
        raise AmbiguousDataError(message, {f"`{name}` is the label": {"columns": {"label": name}} for name in headers})
    if not columns and rows and not any("winner" in row.values for row in rows):
        raise no_such_columns(rows[0], "a column of binary labels, such as true and false, or up and down")
    (column,) = columns or ["winner"]

    def read(row: Row) -> list[Example]:
        example = _single_response(row)
        example.record["label"] = _binary_label(row, column, reader) if row.has(column) else None
        if principle := row.text("principle"):
            example.record["principle"] = principle.strip()
        example.record.update(extras(row) | weight_of(row))
        reader.read_as.setdefault(row.headers.get(column, column), "label")
        reader.account(row, ["response", "messages", column, "principle", "weight"], decides_winner=False)
        return [example if row.has(column) else replace(example, dropped=example.dropped or "no label")]

    return reader.examples(source, read)


def _binary_label(row: Row, column: str, reader: RowReader) -> bool:
    value = row.values[column]
    word = normalize_label(value)
    if declared := reader.options.labels:
        reader.applied.add("labels")
        label = dict(zip(map(normalize_label, declared), (True, False), strict=True)).get(word)
        expected = f"among {reader.options.spell('labels', declared)}"
    else:
        label = as_binary_label(value)
        expected = "a binary label such as true or false, yes or no, up or down"
        if label is not None and word not in labels.JUDGEMENTS and BAD_QUALITIES & words_in(row.header(column)):
            cause = f"by the column's name, {shown(value)} may mark the good responses or the bad."
            raise labels.UnknownLabelError(row, column, cause, responses=1)
    if label is None:
        raise labels.MistypedLabelError(row, column, f"{shown(value)} is not {expected}.", responses=1)
    return label


def _single_response(row: Row) -> Example:
    prompt, response = exchange_of(row)
    dropped = None if text_of(prompt).strip() else "empty prompt"
    return Example.of(row, {"prompt": prompt, "response": response}, dropped)


def rating_examples(source: DataSource, reader: RowReader, attributes: Sequence[Attribute]) -> Iterator[Example]:
    def read(row: Row) -> list[Example]:
        example = _single_response(row)
        cells = _candidates(row, reader.options)
        ratings = {}
        for name, lowest_is_best, _ in attributes:
            rating = as_number(cells.get(name), row.at(name), row.decimal_comma)
            ratings[name] = -rating if rating and lowest_is_best else rating
        example.record.update(ratings | extras(row))
        rated = [name for name, header in row.headers.items() if normalize_column_name(header) in ratings]
        reader.account(row, ["response", "messages", *rated], decides_winner=False)
        reader.read_as |= {row.headers[name]: "a rating" for name in rated}
        is_rated = any(rating is not None for rating in ratings.values())
        return [example if is_rated else replace(example, dropped=example.dropped or "no rating")]

    return reader.examples(source, read)


def pairs_from_ratings(ratings: Iterable[Example], attribute: Attribute) -> Iterator[Example]:
    """Pair every two responses to one prompt. The strength is the gap between their ratings."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for rating in ratings:
        if rating.dropped:
            yield rating
        else:
            groups[context_key(rating.record), rating.split].append(rating)
    for group in groups.values():
        if len(group) == 1:
            yield replace(group[0], dropped="only one response")
        if len(group) > MAX_RESPONSES:
            raise UserError(f"One prompt has {len(group)} rated responses; the limit is {MAX_RESPONSES}. Keep fewer.")
        for first, second in combinations(group, 2):
            shared = {name: value for name, value in first.record.items() if name in ("prompt", "subset", "tools")}
            base = Example([*first.rows, *second.rows], shared, split=first.split, where=first.where)
            gap = labels.difference(second.record[attribute.name], first.record[attribute.name])
            comparison = Comparison(base, [first.record["response"], second.record["response"]])
            pair = comparison.pair(labels.Label(gap, graded=not attribute.is_rank))
            yield replace(pair, position=None) if attribute.is_rank else pair  # Rankings are usually listed in order.


def find_attributes(reader: RowReader) -> list[Attribute]:
    """Return the attributes that were asked for, or else the columns of ratings, each with its direction."""
    options = reader.options
    first_rows = reader.first_rows(reader.sources[0], FIRST_LOOK)
    if not first_rows:
        raise UserError(f"{reader.sources[0].name} has no row that can be read.")
    asked = list(map(normalize_column_name, [options.pairs_from] if options.pairs_from else options.attributes))

    def attributes_in(rows: Iterable[Row]) -> list[Attribute]:
        where = first_rows[0].where
        numeric, columns = _numeric_columns(rows, options)
        for name in asked:
            if name not in numeric:
                raise UserError(f"{where}: no column `{name}` has ratings.{suggestion(name, numeric)}")
        if asked:
            columns = {name: numeric[name] for name in asked}
        elif not columns:
            raise no_such_columns(first_rows[0], "a column of ratings or binary labels beside the response")
        elif doubtful := [name for name in columns if _may_be_no_rating(name, columns)]:
            raise AmbiguousDataError(f"{where}, column `{doubtful[0]}`: these numbers may not be ratings.")
        if len(columns) == 1:
            return [_with_direction(*columns.popitem(), where, reader)]
        # A recipe gives several attributes their weights, and so their signs. Only a rank is turned round.
        ranks = [name for name in columns if RANK_WORDS & words_in(name) and _are_ranks(columns[name])]
        return [Attribute(name, lowest_is_best=name in ranks, is_rank=name in ranks) for name in columns]

    if _numeric_columns(first_rows, options)[0].keys() >= set(asked):
        attributes_in(first_rows)  # so that a refusal comes quickly
    second_reading = RowReader(reader.sources, options)
    return attributes_in(chain.from_iterable(map(second_reading.read, reader.sources)))


def _numeric_columns(rows: Iterable[Row], options: Options) -> tuple[dict[str, ByPrompt], dict[str, ByPrompt]]:
    """Return the columns that hold any number, and those among them that look like ratings.

    A column of ratings is mostly numbers: a typing error must not hide it.
    """
    numbers: dict[str, dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    balance: Counter[str] = Counter()  # a column's numbers less its words
    for row in rows:
        try:
            prompt: object = copy_key(exchange_of(row)[0])
        except InvalidRow:
            prompt = row.index
        for name, value in _candidates(row, options).items():
            by_prompt = numbers[name]
            try:
                if (number := as_number(value, row.where, decimal_comma=True)) is not None:
                    by_prompt[prompt].append(number)
                    balance[name] += 1
            except InvalidRow:
                balance[name] -= 1
    numeric = {name: list(by_prompt.values()) for name, by_prompt in numbers.items() if by_prompt}
    return numeric, {
        name: numeric[name] for name in numeric if balance[name] >= 0 and not _NOT_A_RATING.fullmatch(name)
    }


def _candidates(row: Row, options: Options) -> dict[str, Any]:
    """Return the cells that may be ratings, under the file's own names: `label` means something else in pairs."""
    cells = {normalize_column_name(row.headers[name]): row.values[name] for name in row.values if name not in _RESERVED}
    # A yes or no is a rating only in TRL's `label`, or where it is asked for. Elsewhere it is mostly a flag.
    for name in cells.keys() & map(normalize_column_name, ("label", options.pairs_from or "", *options.attributes)):
        label = as_binary_label(cells[name], digits=False)
        if label is not None:
            cells[name] = int(label)
    return {name: value for name, value in cells.items() if name not in _RESERVED}


def _may_be_no_rating(name: str, columns: dict[str, ByPrompt]) -> bool:
    """Whether a column that is not named as a rating has numbers like those of an id, a counter or a setting."""
    if _RATING_WORDS & words_in(name):
        return False
    values = list(chain(*columns[name]))
    scores = [value for other in columns if SCORE_WORDS & words_in(other) for value in chain(*columns[other])]
    is_off_the_scale = bool(scores and values) and (min(values) < min(scores) or max(values) > max(scores))
    are_ids = len(set(values)) == len(values) > 5 and all(isinstance(value, int) for value in values)
    groups = [sorted(group) for group in columns[name] if len(group) > 1]
    steps = {high - low for group in groups for low, high in pairwise(group)}
    is_same_for_a_prompt = steps == {0}
    numbers_the_responses = steps == {1} and len(columns) > 1  # Alone, it may be a rank.
    return is_off_the_scale or are_ids or (len(groups) > 2 and (is_same_for_a_prompt or numbers_the_responses))


def _with_direction(name: str, by_prompt: ByPrompt, where: str, reader: RowReader) -> Attribute:
    """Return the only attribute, if its name and its values agree on which end is better, or the user has said."""
    words = words_in(name)
    are_ranks = _are_ranks(by_prompt)
    if best := reader.options.best:
        reader.applied.add("best")
        return Attribute(name, lowest_is_best=best == "lowest", is_rank=are_ranks and best == "lowest")
    if words & RANK_WORDS and are_ranks:
        return Attribute(name, lowest_is_best=True, is_rank=True)
    is_yes_or_no = all(value in (0, 1) for values in by_prompt for value in values)
    is_named_score = words & (SCORE_WORDS | GOOD_QUALITIES) or (is_yes_or_no and words & BINARY_NAMES)
    if words & (BAD_QUALITIES | RANK_WORDS) or (not is_named_score and (are_ranks or words & _PLACE_WORDS)):
        ends = {f"the {end} `{name}` is best": {"best": end} for end in ("lowest", "highest")}
        raise AmbiguousDataError(f"{where}, column `{name}`: a low value may be the better one, as a rank is.", ends)
    return Attribute(name)


def _are_ranks(by_prompt: ByPrompt) -> bool:
    """Whether the values of nearly every prompt are whole, begin at 1 (or all at 0), and do not exceed their count."""
    groups = [values for values in by_prompt if len(values) > 1]
    if any(value != int(value) for values in groups for value in values):
        return False
    for first in (0, 1):
        ranked = [values for values in groups if min(values) == first < max(values) < first + len(values)]
        tied = [values for values in groups if set(values) == {first}]
        if ranked and len(ranked) + len(tied) >= 0.8 * len(groups):
            return True
    return False
