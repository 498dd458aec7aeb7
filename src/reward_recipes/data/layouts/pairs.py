"""Every layout of preferences to pairs of a chosen and a rejected response, and to ties."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any

from reward_recipes.chat.messages import copy_key
from reward_recipes.data.files.columns import BAD_QUALITIES, SCORE_WORDS, numbered, words_in
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row, as_number, display_name, parsed
from reward_recipes.data.layouts.cells import no_such_columns
from reward_recipes.data.layouts.examples import Example, context_key, extras, weight_of
from reward_recipes.data.layouts.labels import (
    BALLOTS,
    SINGLE_LABELS,
    Label,
    Labels,
    difference,
    is_label,
    probability_of,
)
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.row_reader import RowReader
from reward_recipes.data.layouts.sides import MAX_RESPONSES, Sides, alternatives, listed_responses, read_sides
from reward_recipes.data.layouts.votes import NEITHER, NEITHER_IS_VALID, TIE, combine_votes
from reward_recipes.errors import InvalidRow, shown

MAX_VOTES = 10_000  # for one side of a pair

_BESIDE_CHOSEN = (
    *("chosen", "rejected", "score_chosen", "score_rejected", "chosen_position"),
    *("strength", "margin", "preference_strength", "probability"),
)
_PROSE = {"reason", "reasoning", "rationale", "explanation", "comment", "model"}  # as in `score_reason`


@dataclass
class _Poll:
    """The rows in which different people voted on one pair."""

    first: Example
    sides: Sides
    graded: bool = True
    rows: list[int] = field(default_factory=list)
    votes: dict[str, float] = field(default_factory=dict)


def holds_pairs(row: Row) -> bool:
    return not row.values.keys().isdisjoint({"chosen", "rejected", "responses", "response_1", "response_2"})


def has_preference(row: Row) -> bool:
    """Whether a row with several responses says anything about which is better."""
    if not row.values.keys().isdisjoint({"chosen", "rejected", "scores", "ranks", *SINGLE_LABELS, *BALLOTS}):
        return True
    if isinstance(responses := parsed(row.values.get("responses")), list):
        return bool(_marks_in_objects(responses))
    return any(numbered(row, stem) for stem in ("score", "rank", "vote", "votes"))


def pair_examples(source: DataSource, reader: RowReader) -> Iterator[Example]:
    labels = Labels(reader.options, reader.applied)
    polls: dict[object, _Poll] = {}
    for number, row, split in reader.read(source):
        try:
            record = extras(row.readable()) | weight_of(row)
            base = Example([number], record, split=split, where=row.where, original=row.original)
            examples = list(_row_examples(row, base, labels, polls, reader))
        except InvalidRow as error:
            reader.reject(row, error)
            examples = [Example([number], dropped="invalid")]
        if len(examples) == 1 and examples[0].position and "justification" in examples[0].record:
            examples[0].record["chosen_position"] = examples[0].position  # which response its words mean by "1"
        yield from examples
    labels.finish()
    for poll in polls.values():
        yield _by_votes(replace(poll.first, rows=poll.rows), poll.sides, list(poll.votes.values()), poll.graded)


def _row_examples(
    row: Row, base: Example, labels: Labels, polls: dict[object, _Poll], reader: RowReader
) -> Iterator[Example]:
    """Read the row in the layout that its columns show. Each layout first says which columns it uses."""
    names = row.values.keys()
    options = reader.options
    responses = {name: row.values[name] for name in numbered(row, "response")}
    names_scores = not options.columns.keys().isdisjoint({"score_1", "rank_1"}) and "winner" not in options.columns
    if "chosen" in names and "rejected" in names:
        if responses and is_label(row.values["chosen"]) and is_label(row.values["rejected"]):
            changes = {"columns": {"winner": row.header("chosen")}, "ignore": [row.header("rejected")]}
            suggestion = Suggestion(f"`{row.header('chosen')}` names the winner", changes)
            raise AmbiguousDataError(f"{row.at('chosen')} names a response, and is not its text.", [suggestion])
        reader.account(row, [*_BESIDE_CHOSEN, "weight"])
        yield from _each_against_each(row, base, options)
    elif "responses" in names:
        marks = [name for name in ("scores", "ranks", "winner") if name in names]
        marks = sorted(marks, key=lambda name: name not in options.columns)[:1]  # The user's word comes first.
        reader.account(row, ["responses", *marks, "weight"])
        yield from _listed(row, base, labels, marks[0] if marks else None, reader)
    elif len(responses) == 2 and _has_single_label(row) and not names_scores:
        reader.account(row, [*responses, *labels.columns_of(row), "annotator", "weight"])
        base, sides = read_sides(row, base, responses, options)
        label = labels.label(row)
        is_one_vote = "annotator" in names and label.probability is None
        if is_one_vote and (label.signed is not None or label.neither) and not base.dropped:
            yield from _cast(row, base, sides, label, polls)
        else:
            yield decided(base, sides, label)
    elif len(responses) == 2 and (numbered(row, "vote") or not names.isdisjoint(BALLOTS)):
        reader.account(row, [*responses, *numbered(row, "vote"), *BALLOTS, "weight"])
        base, sides = read_sides(row, base, responses, options)
        yield _by_votes(base, sides, *labels.ballot(row))
    elif len(responses) == 2 and len(numbered(row, "votes")) == 2:
        reader.account(row, [*responses, *numbered(row, "votes"), "votes_tie", "weight"])
        base, sides = read_sides(row, base, responses, options)
        yield _by_votes(base, sides, _counted_votes(row), graded=False)
    elif len(responses) >= 2 and (numbered(row, "score") or numbered(row, "rank")):
        yield from _scored(row, base, list(responses), reader)
    elif len(responses) > 2 and "winner" in names:
        reader.account(row, [*responses, "winner", "weight"])
        yield from _best_against_the_rest(row, base, responses, labels)
    elif len(responses) >= 2:
        raise no_such_columns(
            row, "a column that says which response is better: `winner`, `votes`, or a score for each"
        )
    elif "chosen" in names or "rejected" in names:
        raise no_such_columns(row, "`rejected`" if "chosen" in names else "`chosen`")
    else:
        raise no_such_columns(
            row, "the responses: `chosen` and `rejected`, `response_1` and `response_2`, or `response`"
        )


def _counted_votes(row: Row) -> list[float]:
    """Return the votes that `votes_1`, `votes_2` and `votes_tie` count."""
    votes: list[float] = []
    for vote, column in zip((-1, 1, 0), [*numbered(row, "votes"), "votes_tie"], strict=True):
        count = row.number(column) or 0
        if not isinstance(count, int) or not 0 <= count <= MAX_VOTES:
            raise row.invalid(column, f"{count} is not a count of votes, from 0 to {MAX_VOTES:,}.")
        votes += [vote] * count
    return votes


def _best_against_the_rest(row: Row, base: Example, cells: dict[str, Any], labels: Labels) -> Iterator[Example]:
    """Pair the winner among several responses with each of the others. Those are not compared among themselves."""
    best = labels.best_of(row, list(cells))
    base, sides = read_sides(row, base, cells, labels.options)
    if best is None:
        yield decided(base, sides, Label(None))
        return
    for other in (side for place, side in enumerate(sides) if place != best):
        pair = decided(base, [sides[best], other], Label(-1))
        yield replace(pair, position=best + 1) if pair.position else pair


def _has_single_label(row: Row) -> bool:
    """Whether one column decides. A `probability` does so only where there are no votes or scores."""
    labels = [name for name in SINGLE_LABELS if name in row.values]
    if labels != ["probability"]:
        return bool(labels)
    return not has_preference(replace(row, values={k: v for k, v in row.values.items() if k != "probability"}))


def _scored(row: Row, base: Example, columns: list[str], reader: RowReader) -> Iterator[Example]:
    stem = "score" if numbered(row, "score") and "rank_1" not in reader.options.columns else "rank"
    marks = {name: name.replace("response", stem) for name in columns}
    reader.account(row, [*marks, *marks.values(), "weight"])
    columns = [name for index, name in enumerate(columns) if index < 2 or row.has(name) or row.has(marks[name])]
    for name in columns:
        if marks[name] not in row.values:
            raise row.invalid(marks[name], "there is no such column. Give one for each response.")
    base, sides = read_sides(row, base, {name: row.values[name] for name in columns}, reader.options)
    values = [_mark(row.values[marks[name]], row, marks[name]) for name in columns]
    yield from all_pairs(base, sides, values, ranks=stem == "rank")


def _mark(value: Any, row: Row, column: str) -> float | None:
    """Return a score or a rank. True and false are 1 and 0, as in a column for each side that says whether it won."""
    value = {"true": 1, "false": 0}.get(str(value).strip().casefold(), value)
    return as_number(value, row.at(column), row.decimal_comma)


def _each_against_each(row: Row, base: Example, options: Options) -> Iterator[Example]:
    """Pair every chosen response with every rejected one. Most rows have one of each."""
    chosen = alternatives(row.values["chosen"])
    rejected = alternatives(row.values["rejected"])
    if len(chosen) + len(rejected) > MAX_RESPONSES:
        raise InvalidRow(f"{row.where}: there are over {MAX_RESPONSES} responses. Spread them over several rows.")
    for better, worse in product(chosen, rejected):
        cells = {"chosen": better, "rejected": worse}
        if len(chosen) * len(rejected) > 1:  # `score` writes the row again for each pair.
            base = replace(base, original=row.original | {row.headers[name]: cell for name, cell in cells.items()})
        yield _chosen_and_rejected(replace(row, values=row.values | cells), base, options)


def _chosen_and_rejected(row: Row, base: Example, options: Options) -> Example:
    base, sides = read_sides(row, base, {name: row.values[name] for name in ("chosen", "rejected")}, options)
    strength = row.number("strength")
    margin = row.number("margin")
    for name, value in (("strength", strength), ("margin", margin)):
        if value is not None and value < 0:
            raise row.invalid(name, f"{value} is negative, though `chosen` has won. Give its size, or swap the two.")
    if strength is None and (signed := row.number("preference_strength")) is not None:
        strength = abs(signed)
    high = row.number("score_chosen")
    low = row.number("score_rejected")
    if strength is None and high is not None and low is not None:
        strength = difference(high, low)
        if strength < 0:
            return replace(base, dropped="rejected has the higher score")
    if margin is not None:
        base = replace(base, record=base.record | {"strength": margin, "margin": float(margin)})
    if "justification" in base.record and (position := row.text("chosen_position")):
        if position not in ("1", "2", "1.0", "2.0"):
            raise row.invalid("chosen_position", "give 1 or 2: the number by which the justification calls `chosen`.")
        base = replace(base, record=base.record | {"chosen_position": int(float(position))})
    label = Label(-1) if strength is None else Label(-strength, graded=True)
    pair = decided(base, sides, label._replace(probability=probability_of(row)))
    return replace(pair, position=None)


def _listed(row: Row, base: Example, labels: Labels, column: str | None, reader: RowReader) -> Iterator[Example]:
    """Read a list of responses. `column` is `scores`, `ranks` or `winner`, if the row has one of them."""
    cells = listed_responses(row)
    if len(cells) < 2:
        yield replace(base, dropped="only one response")
        return
    items = row.items("responses")
    key = _deciding_key(row, items, column, reader.options)
    if column == "winner" and len(cells) > 2:
        yield from _best_against_the_rest(row, base, cells, labels)
        return
    base, sides = read_sides(row, base, cells, reader.options)
    if column == "winner":
        yield decided(base, sides, labels.label(row))
        return
    if column:
        marks = row.labels(column)
        are_ranks = column == "ranks"
    elif key:
        marks = [item.get(key) for item in items]
        are_ranks = key == "rank"
        reader.read_as.setdefault(f"{row.header('responses')}.*.{key}", "ranks" if are_ranks else "scores")
    elif reader.options.order:
        reader.applied.add("order")
        marks = sorted(range(len(cells)), reverse=reader.options.order == "worst-first")
        are_ranks = True
    else:
        message = f"{row.at('responses')}: nothing says which response is best, as `scores` or `ranks` would."
        orders = [
            Suggestion("every list is in this order", {"order": order}) for order in ("best-first", "worst-first")
        ]
        raise AmbiguousDataError(message, orders, shows_fields=True)
    column = column or "responses"
    if len(marks) != len(cells):
        raise row.invalid(column, f"it has {len(marks)} values for {len(cells)} responses. Give one for each.")
    yield from all_pairs(base, sides, [_mark(mark, row, column) for mark in marks], are_ranks)


def _deciding_key(row: Row, items: list[Any], column: str | None, options: Options) -> str | None:
    """Return the key under which the responses carry their own score or rank. Ask if several things could decide."""
    keys = _marks_in_objects(items)
    if not keys or column in options.columns:
        return None
    choices = {
        f"{row.header('responses')}.*.{display_name(key)}": "ranks" if key == "rank" else "scores" for key in keys
    }
    if column and row.values[column] != [item.get(keys[0]) for item in items]:
        choices[row.header(column)] = column
    if len(choices) > 1:
        suggestions = [Suggestion(f"`{path}` decides", {"columns": {ours: path}}) for path, ours in choices.items()]
        raise AmbiguousDataError(f"{row.where}: {' or '.join(map(shown, choices))} may decide the winner.", suggestions)
    return keys[0]


def _marks_in_objects(items: list[Any]) -> list[str]:
    """Return the keys under which the responses of a list carry a score, or else `rank` if they have that."""
    if not all(isinstance(item, dict) for item in items):
        return []
    keys = dict.fromkeys(key for item in items for key, value in item.items() if not isinstance(value, dict | list))
    names = {key: set(words_in(key)) for key in keys}
    scores = [key for key, words in names.items() if words & SCORE_WORDS and not words & (BAD_QUALITIES | _PROSE)]
    return scores or [key for key in keys if key == "rank"]


def all_pairs(base: Example, sides: Sides, marks: Sequence[float | None], ranks: bool = False) -> Iterator[Example]:
    """Yield each response against each other. A gap in scores is a strength; a gap in ranks is not."""
    for places in combinations(range(len(sides)), 2):
        first, second = (marks[place] for place in places)
        label = Label.of_scores(second, first)._replace(graded=False) if ranks else Label.of_scores(first, second)
        pair = decided(base, [sides[place] for place in places], label)
        yield replace(pair, position=places[pair.position - 1] + 1) if pair.position else pair


def decided(base: Example, sides: Sides, label: Label) -> Example:
    """Return the pair or the tie that `label` makes of two sides."""
    if base.dropped:
        return base
    if label.signed is None:
        return replace(base, dropped=NEITHER_IS_VALID if label.neither else "no label")
    is_tie = label.signed == 0 or label.probability == 0.5
    chosen, rejected = sides if is_tie or label.signed < 0 else sides[::-1]
    record = {"prompt": base.record["prompt"], "chosen": chosen, "rejected": rejected} | base.record
    if is_tie:
        kept = {name: value for name, value in record.items() if name not in ("strength", "margin")}
        return replace(base, record=kept | {"probability": 0.5}, dropped=TIE)
    if label.graded:
        record |= {"strength": abs(label.signed), "margin": record.get("margin", float(abs(label.signed)))}
    if label.probability is not None and label.probability < 1:
        record["probability"] = float(label.probability)
    return replace(base, record=record, position=1 if label.signed < 0 else 2)


def _by_votes(base: Example, sides: Sides, votes: list[float], graded: bool) -> Example:
    outcome = combine_votes(votes, graded)
    base = replace(base, votes=votes)
    if outcome.dropped not in (None, TIE):
        return replace(base, dropped=base.dropped or outcome.dropped)
    return decided(base, sides, Label(outcome.strength, graded, outcome.probability))


def _cast(row: Row, base: Example, sides: Sides, label: Label, polls: dict[object, _Poll]) -> Iterator[Example]:
    """Add the row's vote to its pair's poll, whichever way round this person saw the responses."""
    keys = list(map(copy_key, sides))
    poll = polls.setdefault((context_key(base.record), *sorted(keys)), _Poll(base, sides))
    is_same_order = sides == poll.sides if keys[0] == keys[1] else keys[0] == copy_key(poll.sides[0])
    voter = " ".join((row.text("annotator") or row.where).split())
    if voter in poll.votes:
        yield replace(base, dropped="second vote by one annotator")
        return
    poll.rows += base.rows
    if label.signed is None:
        poll.votes[voter] = NEITHER
    else:
        poll.votes[voter] = label.signed if is_same_order else -label.signed
    if label.signed and not label.graded:
        poll.graded = False
    if base.split == "validation":
        poll.first = replace(poll.first, split="validation")
