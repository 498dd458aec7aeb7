"""Winners, strengths and votes as one signed number: negative for the first response, positive for the second."""

from dataclasses import dataclass, field
from typing import Any

from reward_recipes.data.columns import numbered
from reward_recipes.data.options import Options
from reward_recipes.data.rows import InvalidRow, Row, as_number, is_blank, normalize_column_name, shown
from reward_recipes.data.votes import NEITHER
from reward_recipes.errors import UserError

_PREFIXES = ("", "model", "response", "answer", "completion", "output", "option")
_WORDS = {
    **{prefix + mark: -1 for prefix in _PREFIXES for mark in "a1"},
    **{prefix + mark: 1 for prefix in _PREFIXES for mark in "b2"},
    **{"first": -1, "left": -1, "second": 1, "right": 1},
    **dict.fromkeys(("tie", "draw", "equal", "same", "both", "=", "tie(bothbad)", "bothgood"), 0),
    **dict.fromkeys(("neither", "bothbad"), NEITHER),
}
_ASK_LABELS = "Say which value is which with `prep --labels FIRST,SECOND[,TIE]`, such as --labels 0,1."
_ASK_SIGN = "Say which response a positive number favours with `prep --positive first` or `--positive second`."


@dataclass
class Labels:
    """Reads one source's labels. It has state because a 1 is only unambiguous in a source that also has a 2."""

    options: Options
    applied: set[str]  # the options that a row has called for
    digits: dict[str, str] = field(default_factory=dict)  # a bare 1 or 2 -> where it was first seen
    signs: dict[bool, str] = field(default_factory=dict)  # whether a signed winner is negative -> the same

    def vote(self, row: Row) -> tuple[float | None, bool]:
        """Return the row's signed label, None where it is blank, and whether its size is a strength."""
        if "winner" in row.values and not (self.options.positive and not self.options.labels):
            sign = self._winner(row.values["winner"], row, "winner")
            column = "strength" if "strength" in row.values else "preference_strength"
            if sign in (None, 0, NEITHER) or (size := row.number(column)) is None:
                return sign, False
            if size < 0 and (sign == 1 or column == "strength"):
                raise row.invalid(column, "beside a winner, a strength cannot be negative. Give its size alone.")
            return abs(size) * (sign or 0), True
        column = next(name for name in ("preference_strength", "winner", "strength") if name in row.values)
        return self._signed(row.values[column], row, column), True

    def ballot(self, row: Row) -> tuple[list[float], bool]:
        """Return the votes that one row lists, and whether their sizes are strengths."""
        column = "votes" if "votes" in row.values else "all_preferences_unprocessed"
        cells = [(name, row.values[name]) for name in numbered(row, "vote")]
        cells += [(column, item) for item in row.labels(column)] if row.has(column) else []
        graded = bool(self.options.positive) or "all_preferences_unprocessed" in row.values
        votes = []
        for name, cell in cells:
            value = cell.get("strength", cell.get("vote", cell)) if isinstance(cell, dict) else cell
            if not graded and not self.options.labels and _spelling(value, row).lstrip("-").isdecimal():
                raise UserError(f"{row.at(name)}: numbers as votes can be read two ways. {_ASK_SIGN} Or: {_ASK_LABELS}")
            votes.append(self._signed(value, row, name) if graded else self._winner(value, row, name))
        return [vote for vote in votes if vote is not None], graded

    def finish(self) -> None:
        if set(self.signs) == {False}:
            raise UserError(f"{self.signs[False]}: no value is negative, so --positive does not fit. {_ASK_LABELS}")
        if set(self.digits) == {"1"}:
            raise UserError(f"{self.digits['1']}: every winner is 1, which may count from 0 or from 1. {_ASK_LABELS}")

    def _signed(self, value: Any, row: Row, column: str) -> float | None:
        number = as_number(value, row.at(column), row.decimal_comma)
        if column in ("preference_strength", "all_preferences_unprocessed"):
            return number  # HelpSteer's sign is fixed, so a flag meant for a source mixed with it must not flip it.
        if not self.options.positive:
            raise UserError(f"{row.at(column)}: the sign can be read two ways. {_ASK_SIGN}")
        self.applied.add("positive")
        if column == "winner" and number:
            self.signs.setdefault(number < 0, row.at(column))
        return -number if number and number != NEITHER and self.options.positive == "first" else number

    def _winner(self, value: Any, row: Row, column: str) -> int | None:
        if is_blank(value):
            return None
        word = _spelling(value, row)
        if self.options.labels:
            self.applied.add("labels")
            given = dict(zip((_spelling(label, row) for label in self.options.labels), (-1, 1, 0), strict=False))
            if word in given or _WORDS.get(word) in (0, NEITHER):
                return given[word] if word in given else _WORDS[word]
            raise row.invalid(column, f"{shown(value)} is not among --labels {','.join(self.options.labels)}.")
        if word in ("1", "2"):
            self.digits.setdefault(word, row.at(column))
        elif word in ("0", "true", "false", "yes", "no") or word.startswith("-"):
            fix = f"{_ASK_LABELS} If these are signed strengths: {_ASK_SIGN}"
            raise UserError(f"{row.at(column)}: {shown(value)} does not say which response won. {fix}")
        if word not in _WORDS:
            raise row.invalid(column, f"{shown(value)} is not A, B, 1, 2 or tie. Correct it. Or: {_ASK_LABELS}")
        return _WORDS[word]


def _spelling(value: Any, row: Row) -> str:
    """Return one spelling for `+1`, 1.0 and "1", and for "Model A" and `model_a`."""
    try:
        if (number := as_number(value, row.where, row.decimal_comma)) is not None:
            return str(number)
    except InvalidRow:
        pass
    return normalize_column_name(str(value)[:200]).replace("_", "")
