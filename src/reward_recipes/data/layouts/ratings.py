"""Rated responses, with any attributes and gaps among them, and pairs made from their differences."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, pairwise
from typing import Any

from reward_recipes.chat.messages import copy_key
from reward_recipes.data.files.columns import BAD_QUALITIES, GOOD_QUALITIES, RANK_WORDS, SCORE_WORDS, words_in
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row, as_number, normalize_column_name
from reward_recipes.data.layouts.binary import BINARY_NAMES, as_binary_label, single_responses
from reward_recipes.data.layouts.cells import exchange_of, no_such_columns
from reward_recipes.data.layouts.examples import Example, Record, context_key, extras
from reward_recipes.data.layouts.labels import Label
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.pairs import decided
from reward_recipes.data.layouts.row_reader import IN_ANY_LAYOUT, RowReader
from reward_recipes.data.layouts.sides import MAX_RESPONSES
from reward_recipes.errors import InvalidRow, UserError, suggestion

_RESERVED = IN_ANY_LAYOUT | {"response", "annotator"}
_NOT_A_RATING = re.compile(r"(.*_)?(id|idx|index|timestamp|time|date|year)|unnamed.*|__.*|#|no\.?|row")
_PLACE_WORDS = {"order", "position", "pos", "place", "priority", "preference", "choice", "tier"}
_RATING_WORDS = SCORE_WORDS | RANK_WORDS | BAD_QUALITIES | BINARY_NAMES
FIRST_LOOK = 1000  # rows

ByPrompt = list[list[float]]


@dataclass(frozen=True)
class Attribute:
    name: str
    lowest_is_best: bool = False  # Its values are then negated, so that a higher rating is always better.
    is_rank: bool = False  # A gap between two ranks is no strength.


def numeric_columns(rows: Iterable[Row], options: Options) -> tuple[list[str], list[str]]:
    """Return the columns that hold any number, and those among them that look like ratings.

    A column of ratings is mostly numbers: a typing error must not hide it.
    """
    numbers: Counter[str] = Counter()
    words: Counter[str] = Counter()
    for row in rows:
        for name, value in _candidates(row, options).items():
            try:
                numbers[name] += as_number(value, row.where, decimal_comma=True) is not None
            except InvalidRow:
                words[name] += 1
    ratings = [name for name in +numbers if numbers[name] >= words[name] and not _NOT_A_RATING.fullmatch(name)]
    return list(+numbers), ratings


def find_attributes(sources: Sequence[DataSource], reader: RowReader) -> list[Attribute]:
    """Return the attributes that were asked for, or else the columns of ratings, each with its direction."""
    first_rows = reader.first_rows(sources[0], FIRST_LOOK)
    if not first_rows:
        raise UserError(f"{sources[0].name} has no row that can be read.")
    if set(_asked_for(reader.options)) <= set(numeric_columns(first_rows, reader.options)[0]):
        _attributes(lambda: first_rows, first_rows[0], reader)  # so that a refusal comes quickly
    return _attributes(lambda: _all_rows(sources, reader.options), first_rows[0], reader)


def _asked_for(options: Options) -> list[str]:
    names = [options.pairs_from] if options.pairs_from else options.attributes
    return list(dict.fromkeys(map(normalize_column_name, names)))


def _attributes(rows: Callable[[], Iterable[Row]], first_row: Row, reader: RowReader) -> list[Attribute]:
    with_numbers, ratings = numeric_columns(rows(), reader.options)
    asked = _asked_for(reader.options)
    for name in asked:
        if name not in with_numbers:
            raise UserError(f"{first_row.where}: no column `{name}` has ratings.{suggestion(name, with_numbers)}")
    if not asked and not ratings:
        raise no_such_columns(first_row, "a column of ratings or binary labels beside the response")
    values = _by_prompt(asked or ratings, rows(), reader.options)
    doubtful = [] if asked else [name for name in values if _may_be_no_rating(name, values)]
    if doubtful:
        raise AmbiguousDataError(f"{first_row.where}, column `{doubtful[0]}`: these numbers may not be ratings.")
    if len(values) == 1:
        return [_with_direction(name, by_prompt, first_row.where, reader) for name, by_prompt in values.items()]
    # A recipe gives several attributes their weights, and so their signs. Only a rank is turned round.
    are_ranks = {name: _is_named_rank(name) and _are_ranks(by_prompt) for name, by_prompt in values.items()}
    return [Attribute(name, is_rank, is_rank) for name, is_rank in are_ranks.items()]


def _may_be_no_rating(name: str, columns: dict[str, ByPrompt]) -> bool:
    """Whether a column that is not named as a rating has numbers like those of an id, a counter or a setting."""
    if _RATING_WORDS & set(words_in(name)):
        return False
    values = list(chain(*columns[name]))
    scores = [value for other in columns if SCORE_WORDS & set(words_in(other)) for value in chain(*columns[other])]
    is_off_the_scale = bool(scores and values) and (min(values) < min(scores) or max(values) > max(scores))
    are_ids = len(set(values)) == len(values) > 5 and all(isinstance(value, int) for value in values)
    groups = [sorted(group) for group in columns[name] if len(group) > 1]
    steps = {high - low for group in groups for low, high in pairwise(group)}
    is_same_for_a_prompt = steps == {0}
    numbers_the_responses = steps == {1} and len(columns) > 1  # Alone, it may be a rank.
    return is_off_the_scale or are_ids or (len(groups) > 2 and (is_same_for_a_prompt or numbers_the_responses))


def _all_rows(sources: Sequence[DataSource], options: Options) -> Iterator[Row]:
    return (row for source in sources for _, row, _ in RowReader(options).read(source))


def _with_direction(name: str, by_prompt: ByPrompt, where: str, reader: RowReader) -> Attribute:
    """Return the only attribute, if its name and its values agree on which end is better, or the user has said."""
    best = reader.options.best
    words = set(words_in(name))
    are_ranks = _are_ranks(by_prompt)
    if best:
        reader.applied.add("best")
        return Attribute(name, lowest_is_best=best == "lowest", is_rank=are_ranks and best == "lowest")
    if _is_named_rank(name) and are_ranks:
        return Attribute(name, lowest_is_best=True, is_rank=True)
    is_yes_or_no = all(value in (0, 1) for values in by_prompt for value in values)
    is_named_score = bool(words & (SCORE_WORDS | GOOD_QUALITIES)) or (is_yes_or_no and bool(words & BINARY_NAMES))
    if words & (BAD_QUALITIES | RANK_WORDS):
        cause = "by its name, a low value may be the better one"
    elif not is_named_score and (are_ranks or words & _PLACE_WORDS):
        cause = "it may hold ranks, where the lowest is best, or scores, where the highest is"
    else:
        return Attribute(name)
    ends = [Suggestion(f"the {end} `{name}` is best", {"best": end}) for end in ("lowest", "highest")]
    raise AmbiguousDataError(f"{where}, column `{name}`: {cause}.", ends)


def _is_named_rank(name: str) -> bool:
    return bool(RANK_WORDS & set(words_in(name)))


def _by_prompt(names: Sequence[str], rows: Iterable[Row], options: Options) -> dict[str, ByPrompt]:
    """Return the values that each of these columns has for each prompt."""
    values: dict[str, dict[bytes, list[float]]] = {name: defaultdict(list) for name in names}
    for row in rows:
        with suppress(InvalidRow):
            prompt = copy_key(exchange_of(row)[0])
            cells = _candidates(row, options)
            for name in names:
                if (value := as_number(cells.get(name), row.where, decimal_comma=True)) is not None:
                    values[name][prompt].append(value)
    return {name: list(by_prompt.values()) for name, by_prompt in values.items()}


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


def _candidates(row: Row, options: Options) -> dict[str, Any]:
    """Return the cells that may be ratings, under the file's own names: `label` means something else in pairs."""
    cells = {normalize_column_name(row.headers[name]): row.values[name] for name in row.values if name not in _RESERVED}
    # A yes or no is a rating only in TRL's `label`, or where it is asked for. Elsewhere it is mostly a flag.
    for name in cells.keys() & map(normalize_column_name, ("label", options.pairs_from or "", *options.attributes)):
        label = as_binary_label(cells[name], digits=False)
        if label is not None:
            cells[name] = int(label)
    return {name: value for name, value in cells.items() if name not in _RESERVED}


def rating_examples(source: DataSource, reader: RowReader, attributes: Sequence[Attribute]) -> Iterator[Example]:
    names = [attribute.name for attribute in attributes]

    def fields(row: Row) -> Record:
        cells = _candidates(row, reader.options)
        record = {attribute.name: _rating(attribute, cells, row) for attribute in attributes} | extras(row)
        rated = [name for name, header in row.headers.items() if normalize_column_name(header) in names]
        reader.account(row, ["response", "messages"], decides_winner=False, ratings=rated)
        return record

    return single_responses(source, reader, fields, names, "no rating")


def _rating(attribute: Attribute, cells: dict[str, Any], row: Row) -> float | None:
    rating = as_number(cells.get(attribute.name), row.at(attribute.name), row.decimal_comma)
    return -rating if rating and attribute.lowest_is_best else rating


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
            label = Label.of_scores(first.record[attribute.name], second.record[attribute.name])
            sides = [first.record["response"], second.record["response"]]
            pair = decided(base, sides, label._replace(graded=not attribute.is_rank))
            yield replace(pair, position=None) if attribute.is_rank else pair  # Rankings are usually listed in order.
