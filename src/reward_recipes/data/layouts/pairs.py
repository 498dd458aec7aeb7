"""Every layout of preferences to pairs of a chosen and a rejected response, and to ties."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from reward_recipes.chat.messages import copy_key
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import (
    BAD_QUALITIES,
    SCORE_WORDS,
    Row,
    as_number,
    display_name,
    numbered,
    parsed,
    words_in,
)
from reward_recipes.data.layouts.cells import context_key, no_such_columns
from reward_recipes.data.layouts.labels import (
    BALLOTS,
    SINGLE_LABELS,
    Label,
    Labels,
    difference,
    is_label,
    probability_of,
)
from reward_recipes.data.layouts.options import AmbiguousDataError
from reward_recipes.data.layouts.row_reader import Example, RowReader
from reward_recipes.data.layouts.sides import MAX_RESPONSES, Comparison, alternatives, read_comparison, response_cells
from reward_recipes.data.layouts.votes import NEITHER, NEITHER_IS_VALID
from reward_recipes.errors import InvalidRow, shown

MAX_VOTES = 10_000  # for one side of a pair

_BESIDE_CHOSEN = (
    *("chosen", "rejected", "score_chosen", "score_rejected", "chosen_position"),
    *("strength", "margin", "preference_strength", "probability"),
)
_PROSE = {"reason", "reasoning", "rationale", "explanation", "comment", "model"}  # as in `score_reason`


@dataclass
class _Poll(Comparison):
    """A pair on which different people voted, each in a row of their own."""

    graded: bool = True
    votes: dict[str, float] = field(default_factory=dict)  # by voter


def holds_pairs(row: Row) -> bool:
    return not row.values.keys().isdisjoint({"chosen", "rejected", "responses", "response_1", "response_2"})


def has_preference(row: Row) -> bool:
    """Whether a row with several responses says anything about which is better."""
    if not row.values.keys().isdisjoint({"chosen", "rejected", "scores", "ranks", *SINGLE_LABELS, *BALLOTS}):
        return True
    if isinstance(responses := parsed(row.values.get("responses")), list):
        return bool(_marks_in_objects(responses))
    return any(numbered(row, stem) for stem in ("score", "rank", "vote", "votes"))


class PairReader:
    """Reads one source's pairs. Each layout first says which columns it uses."""

    def __init__(self, reader: RowReader) -> None:
        self.reader = reader
        self.options = reader.options
        self.labels = Labels(reader.options, reader.applied)
        self.polls: dict[object, _Poll] = {}

    def examples(self, source: DataSource) -> Iterator[Example]:
        yield from self.reader.examples(source, self._row_examples)
        self.labels.finish()
        for poll in self.polls.values():
            yield poll.by_votes(list(poll.votes.values()), poll.graded)

    def _row_examples(self, row: Row) -> list[Example]:
        if row.values.keys() >= {"chosen", "rejected"}:
            return list(self._each_against_each(row))
        examples = list(self._listed(row) if "responses" in row.values else self._numbered(row))
        if len(examples) == 1 and examples[0].position and "justification" in examples[0].record:
            examples[0].record["chosen_position"] = examples[0].position  # which response its words mean by "1"
        return examples

    def _each_against_each(self, row: Row) -> Iterator[Example]:
        """Pair every chosen response with every rejected one. Most rows have one of each."""
        if numbered(row, "response") and is_label(row.values["chosen"]) and is_label(row.values["rejected"]):
            changes = {"columns": {"winner": row.header("chosen")}, "ignore": [row.header("rejected")]}
            message = f"{row.at('chosen')} names a response, and is not its text."
            raise AmbiguousDataError(message, {f"`{row.header('chosen')}` names the winner": changes})
        self.reader.account(row, [*_BESIDE_CHOSEN, "weight"])
        chosen = alternatives(row.values["chosen"])
        rejected = alternatives(row.values["rejected"])
        if len(chosen) + len(rejected) > MAX_RESPONSES:
            raise InvalidRow(f"{row.where}: there are over {MAX_RESPONSES} responses. Spread them over several rows.")
        for better, worse in product(chosen, rejected):
            cells = {"chosen": better, "rejected": worse}
            if len(chosen) * len(rejected) > 1:  # `score` writes the row again for each pair.
                row = replace(row, original=row.original | {row.headers[name]: cell for name, cell in cells.items()})
            comparison = read_comparison(row, cells, self.options)
            label = _label_beside_chosen(row, comparison.base.record)
            yield replace(comparison.pair(label), position=None)

    def _numbered(self, row: Row) -> Iterator[Example]:
        """Read `response_1`, `response_2` and so on."""
        cells = response_cells(row)
        is_two = len(cells) == 2
        mapped = self.options.columns.keys()
        names_scores = not mapped.isdisjoint({"score_1", "rank_1"}) and "winner" not in mapped

        def using(*columns: str) -> Comparison:
            self.reader.account(row, [*response_cells(row), *columns, "weight"])
            return read_comparison(row, cells, self.options)

        if len(cells) < 2:
            raise no_such_columns(row, "`chosen` and `rejected`, `response_1` and `response_2`, or `response`")
        if is_two and _has_single_label(row) and not names_scores:
            yield from self._one_label(row, using(*self.labels.columns_of(row), "annotator"))
        elif is_two and (numbered(row, "vote") or row.values.keys() & BALLOTS):
            yield using(*numbered(row, "vote"), *BALLOTS).by_votes(*self.labels.ballot(row))
        elif is_two and len(numbered(row, "votes")) == 2:
            yield using(*numbered(row, "votes"), "votes_tie").by_votes(_counted_votes(row), graded=False)
        elif numbered(row, "score") or numbered(row, "rank"):
            stem = "score" if numbered(row, "score") and "rank_1" not in mapped else "rank"
            marks = {name: name.replace("response", stem) for name in cells}
            for name in list(cells):
                if name not in list(marks)[:2] and not row.has(name) and not row.has(marks[name]):
                    del cells[name]  # Rows of a table may have fewer responses than columns.
                elif marks[name] not in row.values:
                    raise row.invalid(marks[name], "there is no such column. Give one for each response.")
            comparison = using(*marks.values())
            values = [_mark(row.values[marks[name]], row, marks[name]) for name in cells]
            yield from comparison.by_marks(values, are_ranks=stem == "rank")
        elif "winner" in row.values:
            yield from using("winner").by_winner(self.labels.best_of(row, list(cells)))
        else:
            raise no_such_columns(row, "a column that says which response is better: `winner`, `votes`, or scores")

    def _one_label(self, row: Row, comparison: Comparison) -> Iterator[Example]:
        """Yield the pair. If the label is one annotator's vote, add it to the pair's poll instead."""
        label = self.labels.label(row)
        is_vote = label.signed is not None or label.why_none == NEITHER_IS_VALID
        if "annotator" not in row.values or not is_vote or label.probability is not None or comparison.base.dropped:
            yield comparison.pair(label)
            return
        keys = list(map(copy_key, comparison.sides))
        unvoted = _Poll(replace(comparison.base, rows=[]), comparison.sides)
        poll = self.polls.setdefault((context_key(comparison.base.record), *sorted(keys)), unvoted)
        voter = " ".join((row.text("annotator") or row.where).split())
        if voter in poll.votes:
            yield replace(comparison.base, dropped="second vote by one annotator")
            return
        is_same_order = comparison.sides == poll.sides if keys[0] == keys[1] else keys[0] == copy_key(poll.sides[0])
        sign = 1 if is_same_order else -1
        poll.votes[voter] = NEITHER if label.signed is None else sign * label.signed
        poll.graded = poll.graded and (label.graded or not label.signed)
        split = "validation" if row.split == "validation" else poll.base.split
        poll.base = replace(poll.base, rows=[*poll.base.rows, row.index], split=split)

    def _listed(self, row: Row) -> Iterator[Example]:
        """Read a list of responses. A column decides, or a key of each response, or their order."""
        columns = [name for name in ("scores", "ranks", "winner") if name in row.values]
        column = min(columns, key=lambda name: name not in self.options.columns, default="")  # The user's comes first.
        self.reader.account(row, ["responses", *filter(None, [column]), "weight"])
        cells = response_cells(row)
        if len(cells) < 2:
            yield Example.of(row, {}, "only one response")
            return
        key = self._deciding_key(row, column)
        comparison = read_comparison(row, cells, self.options)
        if column == "winner" and len(cells) > 2:
            yield from comparison.by_winner(self.labels.best_of(row, list(cells)))
        elif column == "winner":
            yield comparison.pair(self.labels.label(row))
        elif column:
            marks = [_mark(mark, row, column) for mark in row.labels(column)]
            if len(marks) != len(cells):
                raise row.invalid(column, f"it has {len(marks)} values for {len(cells)} responses. Give one for each.")
            yield from comparison.by_marks(marks, are_ranks=column == "ranks")
        elif key:
            self.reader.read_as.setdefault(f"{row.header('responses')}.*.{key}", "ranks" if key == "rank" else "scores")
            marks = [_mark(item.get(key), row, "responses") for item in row.items("responses")]
            yield from comparison.by_marks(marks, are_ranks=key == "rank")
        elif self.options.order:
            self.reader.applied.add("order")
            places = sorted(range(len(cells)), reverse=self.options.order == "worst-first")
            yield from comparison.by_marks(places, are_ranks=True)
        else:
            message = f"{row.at('responses')}: nothing says which response is best, as `scores` or `ranks` would."
            orders = {f"every list begins with the {end}": {"order": f"{end}-first"} for end in ("best", "worst")}
            raise AmbiguousDataError(message, orders, shows_fields=True)

    def _deciding_key(self, row: Row, column: str) -> str | None:
        """Return the key under which the responses carry their own score or rank. Ask if several could decide."""
        items = row.items("responses")
        keys = _marks_in_objects(items)
        if not keys or column in self.options.columns:
            return None
        paths = {key: f"{row.header('responses')}.*.{display_name(key)}" for key in keys}
        choices = {path: "ranks" if key == "rank" else "scores" for key, path in paths.items()}
        if column and row.values[column] != [item.get(keys[0]) for item in items]:
            choices[row.header(column)] = column
        if len(choices) > 1:
            message = f"{row.where}: {' or '.join(map(shown, choices))} may decide the winner."
            suggestions = {f"`{path}` decides": {"columns": {ours: path}} for path, ours in choices.items()}
            raise AmbiguousDataError(message, suggestions)
        return keys[0]


def _label_beside_chosen(row: Row, record: dict[str, Any]) -> Label:
    """Return by how much `chosen` wins, and add the row's own margin and `chosen_position` to `record`."""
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
            return Label(None, why_none="rejected has the higher score")
    if margin is not None:
        record |= {"strength": margin, "margin": float(margin)}
    if "justification" in record and (position := row.text("chosen_position")):
        if position not in ("1", "2", "1.0", "2.0"):
            raise row.invalid("chosen_position", "give 1 or 2: the number by which the justification calls `chosen`.")
        record["chosen_position"] = int(float(position))
    return Label(-1 if strength is None else -strength, strength is not None, probability_of(row))


def _has_single_label(row: Row) -> bool:
    """Whether one column decides. A `probability` does so only where there are no votes or scores."""
    labels = [name for name in SINGLE_LABELS if name in row.values]
    if labels != ["probability"]:
        return bool(labels)
    return not has_preference(replace(row, values={k: v for k, v in row.values.items() if k != "probability"}))


def _counted_votes(row: Row) -> list[float]:
    """Return the votes that `votes_1`, `votes_2` and `votes_tie` count."""
    votes: list[float] = []
    for vote, column in zip((-1, 1, 0), [*numbered(row, "votes"), "votes_tie"], strict=True):
        count = row.number(column) or 0
        if not isinstance(count, int) or not 0 <= count <= MAX_VOTES:
            raise row.invalid(column, f"{count} is not a count of votes, from 0 to {MAX_VOTES:,}.")
        votes += [vote] * count
    return votes


def _mark(value: Any, row: Row, column: str) -> float | None:
    """Return a score or a rank. True and false are 1 and 0, as in a column for each side that says whether it won."""
    value = {"true": 1, "false": 0}.get(str(value).strip().casefold(), value)
    return as_number(value, row.at(column), row.decimal_comma)


def _marks_in_objects(items: list[Any]) -> list[str]:
    """Return the keys under which the responses of a list carry a score, or else `rank` if they have that."""
    if not all(isinstance(item, dict) for item in items):
        return []
    keys = dict.fromkeys(key for item in items for key, value in item.items() if not isinstance(value, dict | list))
    names = {key: words_in(key) for key in keys}
    scores = [key for key, words in names.items() if words & SCORE_WORDS and not words & (BAD_QUALITIES | _PROSE)]
    return scores or [key for key in keys if key == "rank"]
