"""What a label says. Of two responses, that is a signed number: negative for the first, positive for the second."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, NamedTuple

from reward_recipes.data.files.rows import Row, as_number, is_blank, normalize_column_name, numbered
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, ignoring
from reward_recipes.data.layouts.votes import NEITHER, NEITHER_IS_VALID
from reward_recipes.errors import InvalidRow, UserError, shown

SINGLE_LABELS = ("preference_strength", "winner", "strength", "probability")
BALLOTS = ("votes", "all_preferences_unprocessed")
_WITH_HELPSTEER_SIGN = ("preference_strength", "all_preferences_unprocessed")

_PREFIXES = ("", "model", "response", "answer", "completion", "output", "option", "reply", "assistant", "candidate")
WORDS = {
    **{prefix + mark: -1 for prefix in _PREFIXES for mark in "a1"},
    **{prefix + mark: 1 for prefix in _PREFIXES for mark in "b2"},
    **{"first": -1, "left": -1, "second": 1, "right": 1},
    **dict.fromkeys(("tie", "draw", "equal", "same", "both", "=", "tie(bothbad)", "bothgood"), 0),
    **dict.fromkeys(("neither", "bothbad"), NEITHER),
}
EITHER_SIGN = {f"high numbers favour the {side} response": {"positive": side} for side in ("first", "second")}
# These answer the column's name: true is good under `liked`, and bad under `flagged`.
_ANSWERS = {"true": True, "false": False, "yes": True, "no": False, "y": True, "n": False}
_DIGITS = {"1": True, "0": False, "-1": False}
# These say themselves whether the response is good.
JUDGEMENTS = {
    **dict.fromkeys(("up", "thumbsup", "thumbup", "upvote", "👍", "like", "liked", "good", "positive"), True),
    **dict.fromkeys(("down", "thumbsdown", "thumbdown", "downvote", "👎", "dislike", "disliked", "bad"), False),
    **dict.fromkeys(("pass", "passed", "accept", "accepted", "correct", "desirable", "helpful"), True),
    **dict.fromkeys(("fail", "failed", "reject", "rejected", "incorrect", "undesirable", "unhelpful"), False),
    **dict.fromkeys(("negative", "nothelpful"), False),
}


class Label(NamedTuple):
    """What a row says of two responses."""

    signed: float | None
    graded: bool = False  # whether the size of `signed` is a strength
    probability: float | None = None  # that the winner is preferred
    why_none: str = "no label"  # the reason, if `signed` is None

    @classmethod
    def of_vote(cls, vote: float | None, graded: bool) -> "Label":
        return cls(None, why_none=NEITHER_IS_VALID) if vote == NEITHER else cls(vote, graded)


class UnknownLabelError(AmbiguousDataError):
    """A value of `column` that the option `labels` has to explain. It judges this many `responses`."""

    def __init__(self, row: Row, column: str, cause: str, responses: int = 2) -> None:
        super().__init__(f"{row.at(column)}: {cause}")
        self.column = column
        self.header = row.header(column)
        self.responses = responses
        self.are_votes = responses == 2 and column != "winner"


class MistypedLabelError(UnknownLabelError, InvalidRow):
    """An unknown label that may be a typing error, and so can be skipped."""


def binary_words(digits: bool) -> dict[str, bool]:
    return _ANSWERS | JUDGEMENTS | (_DIGITS if digits else {})


def as_binary_label(value: Any, digits: bool = True) -> bool | None:
    """Return what a cell says, or None if it is no binary label."""
    return binary_words(digits).get(normalize_label(value))


def difference(high: float, low: float) -> float:
    gap = round(float(high - low), 9)  # 0.3 - 0.1 and 0.4 - 0.2 are one strength.
    return int(gap) if gap.is_integer() else gap


def is_label(value: Any) -> bool:
    """Whether a cell could name one of two responses, or say yes or no."""
    word = normalize_label(value)
    return word in WORDS or bool(re.fullmatch(r"-?\d|[a-z]*0|true|false|yes|no|[ab][<>=]+[ab]", word))


def probability_of(row: Row) -> float | None:
    """Return the `probability` beside a winner, which is the winner's."""
    probability = row.number("probability")
    if probability is not None and not 0.5 <= probability <= 1:
        cause = f"{probability} cannot be the probability that the winner is preferred, which lies between 0.5 and 1."
        raise AmbiguousDataError(f"{row.at('probability')}: {cause}", ignoring(row.header("probability")))
    return probability


def vote_cells(row: Row) -> list[tuple[str, Any]]:
    """Return each vote that a row lists, with its column."""
    cells = [(name, row.values[name]) for name in numbered(row, "vote")]
    column = "votes" if "votes" in row.values else "all_preferences_unprocessed"
    for item in row.labels(column) if row.has(column) else ():
        cells.append((column, item.get("strength", item.get("vote", item)) if isinstance(item, dict) else item))
    return cells


class Labels:
    """Reads one source's labels. It has state because a 1 is only unambiguous in a source that also has a 2."""

    def __init__(self, options: Options, applied: set[str]) -> None:
        self.options = options
        self.applied = applied  # the options that a row has called for
        strengths = options.graded_labels() or dict(zip(options.labels, (-1, 1, 0), strict=False))
        self.declared = {normalize_label(label): strength for label, strength in strengths.items()}
        self.are_graded = not set(strengths.values()) <= {-1, 0, 1, NEITHER}
        self.signs: dict[bool, str] = {}  # whether a signed label is negative -> its first place
        self.winners: set[bool] = set()  # for each side that has won, whether it is the first
        self.doubt: UnknownLabelError | None = None  # to be raised unless each side wins somewhere

    def columns_of(self, row: Row) -> list[str]:
        """Return the columns that `label` reads: first the one that says who won."""
        is_signed = self.options.positive and not self.options.labels
        if "winner" in row.values and not is_signed:
            return ["winner", "strength" if "strength" in row.values else "preference_strength", "probability"]
        return [next(name for name in SINGLE_LABELS if name in row.values), "probability"]

    def label(self, row: Row) -> Label:
        """Return what a row with a single label says."""
        deciding, *beside = self.columns_of(row)
        if deciding == "probability":
            return self._share(row)
        if len(beside) == 1:
            label = Label.of_vote(self._signed(row.values[deciding], row, deciding), graded=True)
        else:
            label = self._winner_and_size(row, beside[0])
        return label._replace(probability=probability_of(row))

    def best_of(self, row: Row, responses: Sequence[str]) -> int | None:
        """Return the index of the winner among more than two responses, which are named by their columns."""
        value = row.values["winner"]
        if is_blank(value):
            return None
        if self.options.labels:
            self.applied.add("labels")
            namings = [list(map(normalize_label, self.options.labels))]
        else:  # A number may count from 0 or from 1, so only names and letters are read unasked.
            namings = [[normalize_label(row.headers.get(name, name)) for name in responses], list(ascii_lowercase)]
        for names in namings:
            if normalize_label(value) in names[: len(responses)]:
                return names.index(normalize_label(value))
        cause = f"{shown(value)} does not say which of {len(responses)} responses won."
        raise UnknownLabelError(row, "winner", cause, len(responses))

    def ballot(self, row: Row) -> tuple[list[float], bool]:
        """Return the votes that one row lists, and whether their sizes are strengths."""
        are_signed = bool(self.options.positive) or "all_preferences_unprocessed" in row.values
        votes = []
        for column, value in vote_cells(row):
            if are_signed:
                votes.append(self._signed(value, row, column))
            elif not self.declared and normalize_label(value, row.decimal_comma).lstrip("-").isdecimal():
                raise UnknownLabelError(row, column, "numbers as votes can be read two ways.")
            else:
                votes.append(self._winner(value, row, column))
        return [vote for vote in votes if vote is not None], are_signed or self.are_graded

    def finish(self) -> None:
        if set(self.signs) == {False}:
            cause = f"no value is negative, so {self.options.spell('positive')} does not fit."
            raise UserError(f"{self.signs[False]}: {cause} Leave it out. If another column holds the winner, name it.")
        if self.doubt and len(self.winners) < 2:
            raise self.doubt

    def _winner_and_size(self, row: Row, size_column: str) -> Label:
        sign = self._winner(row.values["winner"], row, "winner")
        size = None if sign in (None, 0, NEITHER) else row.number(size_column)
        if not sign or size is None:
            return Label.of_vote(sign, self.are_graded)
        if size < 0 and (sign > 0 or size_column == "strength"):
            raise row.invalid(size_column, "beside a winner, a strength cannot be negative. Give its size alone.")
        return Label(abs(size) if sign > 0 else -abs(size), graded=True)

    def _share(self, row: Row) -> Label:
        """Read a `probability` without a winner. It is the probability of the response that `positive` names."""
        share = row.number("probability")
        if not self.options.positive:
            raise AmbiguousDataError(f"{row.at('probability')}: it may be that of either response.", EITHER_SIGN)
        self.applied.add("positive")
        if share is None:
            return Label(None)
        if not 0 <= share <= 1:
            raise row.invalid("probability", f"{share} is not between 0 and 1. Give a share of the votes.")
        signed = share - 0.5 if self.options.positive == "second" else 0.5 - share
        return Label(signed, probability=round(max(share, 1 - share), 6))

    def _signed(self, value: Any, row: Row, column: str) -> float | None:
        number = as_number(value, row.at(column), row.decimal_comma)
        if column in _WITH_HELPSTEER_SIGN:
            return number  # HelpSteer's sign is fixed, so a flag meant for a source mixed with it must not flip it.
        if not self.options.positive:
            raise AmbiguousDataError(f"{row.at(column)}: the sign can be read two ways.", EITHER_SIGN)
        self.applied.add("positive")
        if not number or number == NEITHER:
            return number
        self.signs.setdefault(number < 0, row.at(column))
        return -number if self.options.positive == "first" else number

    def _winner(self, value: Any, row: Row, column: str) -> float | None:
        if is_blank(value):
            return None
        word = normalize_label(value, row.decimal_comma)
        words = _words_for(tuple(row.headers.get(name, name) for name in numbered(row, "response")))
        if self.declared:
            sign = self._declared_winner(word, words, f"{row.at(column)}: {shown(value)}")
            cause = f"{shown(value)} is not among {self.options.spell('labels', self.options.labels)}."
        else:
            sign = words.get(word, _named_side(value, row))
            cause = f"{shown(value)} is not A, B, 1, 2 or tie."
            if word == "1" and not self.doubt:
                self.doubt = UnknownLabelError(row, column, "every winner is 1, which may count from 0 or from 1.")
            if sign is None and re.fullmatch(r"-?[\d.]+|true|false|yes|no", word):
                raise UnknownLabelError(row, column, f"{shown(value)} does not say which response won.")
        if sign is not None:
            self.winners.update([sign < 0] if sign not in (0, NEITHER) else [])
            return sign
        self.doubt = self.doubt or UnknownLabelError(row, column, f"{cause} No label names the other response.")
        # A typing error may be skipped. A label that could name a response puts the others' meaning in doubt.
        error = UnknownLabelError if is_label(value) else MistypedLabelError
        raise error(row, column, cause)

    def _declared_winner(self, word: str, words: dict[str, int], subject: str) -> float | None:
        if len(self.declared) < len(self.options.labels):
            option = self.options.spell("labels")
            raise UserError(f"Between two responses, {option} takes FIRST,SECOND[,TIE], or each as VALUE=STRENGTH.")
        self.applied.add("labels")
        usual = words.get(word)
        if word not in self.declared:
            return usual if usual in (0, NEITHER) else None
        if usual in (-1, 1) and not word.isdecimal() and usual * self.declared[word] < 0:
            option = self.options.spell("labels", self.options.labels)
            raise UserError(f"{subject} names one response, and {option} the other.")
        return self.declared[word]


def _named_side(value: Any, row: Row) -> int | None:
    """Read a winner that repeats the better response's text, or the name of the model that wrote it."""
    cells = {normalize_column_name(header): cell for header, cell in row.original.items()}
    sides = [[row.values.get("response_1"), row.values.get("response_2")]]
    for marks in ("ab", "12"):
        if all(row.headers.get(f"response_{n}", "").lower().endswith(mark) for n, mark in enumerate(marks, 1)):
            sides.append([cells.get(f"model_{mark}") for mark in marks])
    for first, second in sides:
        if isinstance(value, str) and first != second and value in (first, second):
            return -1 if value == first else 1
    return None


@lru_cache
def _words_for(headers: tuple[str, ...]) -> dict[str, int]:
    """Return what each label means beside two columns: `response_1` is the second, if the other is `response_0`."""
    if len(headers) != 2:
        return WORDS
    names = dict(zip(map(normalize_label, headers), (-1, 1), strict=True))
    marks = {name[-1]: sign for name, sign in names.items()}
    differ_only_in_mark = len({name[:-1] for name in names}) == 1
    if not differ_only_in_mark or sorted(marks) not in (["a", "b"], ["1", "2"], ["0", "1"]):
        return WORDS | names
    words = dict(WORDS)
    prefixes = list(_PREFIXES)
    if "0" in marks:  # A bare digit may then count from 0 or from 1.
        words = {word: sign for word, sign in words.items() if not word[-1].isdecimal()}
        prefixes.remove("")
    return words | {prefix + mark: sign for prefix in prefixes for mark, sign in marks.items()} | names


def normalize_label(value: Any, decimal_comma: bool = False) -> str:
    """Return one spelling for `+1`, 1.0 and "1", and for "Model A" and `model_a`."""
    with suppress(InvalidRow):
        number = as_number(value, "", decimal_comma)
        if number is not None:
            return str(number)
    return normalize_column_name(str(value)[:200]).replace("_", "")
