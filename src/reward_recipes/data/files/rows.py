"""One row of a user's file: its columns under standard names, and its cells read as numbers, text or lists."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from reward_recipes.errors import InvalidRow, UserError, printable, shown

MAX_ROW_SIZE = 16_000_000  # characters
MAX_DEPTH = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters. Check the file's line breaks and quotes."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."

_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?\d{1,3}([,. '’])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")  # 1,200.5 and 1.200,5
# NumPy prints a list without commas, so Python would take ['a' 'b'] for ['ab'].
_NUMPY_LIST = re.compile(
    r"""\s*\[\s*(\{'.*?('\}\s+\{'|["\w]\}\s+\{'|': array\()|(['"])(\\.|(?!\3)[^\\])*+\3\s+['"]|-?[\d.]+\s+-?\d)""",
    re.DOTALL,
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DASHES = str.maketrans("−–—‐", "----")
# Where a file has several names for one column, the earliest here is read and the rest are reported as unused.
ALIASES = {
    "prompt": ["instruction", "question", "query", "context", "conversations", "conversation", "messages", "input"],
    "system": ["system_prompt"],
    "chosen": ["chosen_response", "response_chosen", "preferred", "preferred_output", "chosen_messages"],
    "rejected": ["rejected_response", "response_rejected", "dispreferred", "non_preferred_output", "rejected_messages"],
    "score_chosen": ["chosen_score", "chosen_rating"],
    "score_rejected": ["rejected_score", "rejected_rating"],
    "preference_strength": ["overall_preference"],
    "winner": ["preference", "choice", "label", "vote"],
    "responses": ["completions", "answers"],
    "scores": ["ratings"],
    "response": ["completion", "answer", "output"],
    "votes_tie": ["tie_votes", "votes_equal"],
    "annotator": ["annotator_id", "rater", "rater_id", "labeler", "labeller", "voter", "worker_id"],
    "justification": ["preference_statement"],
    "id": ["prompt_id"],
    **{name: [] for name in ("probability", "weight", "principle")},
    **{name: [] for name in ("strength", "margin", "ranks", "votes", "all_preferences_unprocessed")},
    **{name: [] for name in ("preference_elaboration", "chosen_position", "history", "tools", "split", "subset")},
}
_STANDARD = {
    alias.replace("_", ""): (name, rank) for name, more in ALIASES.items() for rank, alias in enumerate([name, *more])
}
_STEMS = {**dict.fromkeys(("answer", "completion", "output", "conversation"), "response"), "rating": "score"}
_NUMBERED = re.compile(rf"(response|score|rank|votes?|{'|'.join(_STEMS)})_?(\d{{1,3}}|[a-h])")


# Words in a column's name that say which way its values point.
SCORE_WORDS = {"score", "scores", "rating", "ratings", "reward", "rewards", "stars", "points", "upvotes", "likes"}
RANK_WORDS = {"rank", "ranks", "ranking", "ranked"}
GOOD_QUALITIES = {
    *("good", "like", "liked", "helpful", "helpfulness", "quality", "correct", "correctness", "coherence", "accuracy"),
    *("pass", "passed", "accepted", "approved", "satisfied", "success", "safe", "fulfilment", "fulfillment"),
}
BAD_QUALITIES = {
    *("bad", "worse", "worst", "dislike", "disliked", "dislikes", "down", "downvote", "downvoted", "downvotes"),
    *("wrong", "incorrect", "inaccurate", "unhelpful", "irrelevant", "fail", "failed", "failure", "failures"),
    *("error", "errors", "mistake", "mistakes", "bug", "bugs", "defect", "issue", "issues", "problem", "problems"),
    *("toxic", "toxicity", "unsafe", "harm", "harmful", "harmfulness", "offensive", "abusive", "abuse", "hate", "spam"),
    *("hallucination", "hallucinations", "hallucinated", "inappropriate", "biased", "violation", "violations"),
    *("violates", "flag", "flagged", "reported", "blocked", "reject", "rejected", "refused", "complaint", "negative"),
    *("loss", "penalty", "cost", "risk", "severity", "distance", "perplexity", "latency", "not", "no", "non", "needs"),
}


class Text(str):
    """A cell of a column that holds text, which is therefore never read as messages."""


class NotAvailable(str):
    """A spreadsheet's #N/A: a missing number, but no text."""


class FormattedNumber(float):
    """A number that a spreadsheet shows otherwise, such as 0.5 as 50%: a number, but no text."""


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]  # under tidied names: "Response 1 " is `response_1`
    where: str
    original: dict[str, Any] = field(default_factory=dict)  # under the file's own names
    headers: Mapping[str, str] = field(default_factory=dict)  # a name in `values` -> the file's own
    decimal_comma: bool = False
    fault: str | None = None  # why the row could not be read
    index: int = 0  # its number among the rows of all sources, from 1
    split: str | None = None

    def readable(self) -> "Row":
        """Return the row, or raise the reason why it could not be read."""
        if self.fault:
            raise InvalidRow(self.fault)
        return self

    def header(self, column: str) -> str:
        """Return the file's name for a column, in the form in which it can be printed and typed."""
        return display_name(self.headers.get(column, column))

    def at(self, column: str) -> str:
        return f"{self.where}, column `{self.header(column)}`"

    def invalid(self, column: str, cause: str) -> InvalidRow:
        return InvalidRow(f"{self.at(column)}: {cause}")

    def has(self, column: str) -> bool:
        return not is_blank(self.values.get(column))

    def number(self, column: str) -> float | None:
        return as_number(self.values.get(column), self.at(column), self.decimal_comma)

    def text(self, column: str) -> str | None:
        """Return the cell as text, or None where it is blank."""
        value = self.values.get(column)
        if is_blank(value):
            return None
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def items(self, column: str) -> list[Any]:
        """Return a list, stored as one or written out in the cell."""
        value = self.values.get(column)
        if isinstance(value, str):
            check_is_not_numpy(value, self.at(column))
        items = parsed(value)
        if not isinstance(items, list):
            raise self.invalid(column, f"{shown(value)} is not a list. Write it as JSON: [..., ...].")
        return items

    def labels(self, column: str) -> list[Any]:
        """Return a list of short values, which may also be typed as `2; -1; 2`."""
        value = self.values.get(column)
        if isinstance(value, str) and not value.lstrip().startswith("["):
            return re.split(r"[;|]" if re.search(r"[;|]", value) else r"\s*,\s*|\s+", value.strip())
        return [value] if isinstance(value, int | float) else self.items(column)


@lru_cache(maxsize=4096)
def display_name(name: str) -> str:
    """Return a name on one line, with control characters spelt out. Typed so, it still names its column."""
    return printable(" ".join(name.replace("\ufeff", "").replace("\u200b", "").split()))


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", display_name(name)).casefold())


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def as_number(value: Any, where: str, decimal_comma: bool = False) -> float | None:
    """Return a number as people type it, or None where it is missing. Whole numbers come back as ints."""
    if value is None:
        return None
    number = float("nan")
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).translate(_DASHES).strip().removeprefix("'").casefold()
        if text in _NO_NUMBER:
            return None
        if _THOUSANDS.fullmatch(text) and not decimal_comma:
            raise InvalidRow(f"{where}: the comma in {shown(value)} may mark decimals or thousands. Use a point.")
        if grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if _NUMBER.fullmatch(text):
            number = float(text.replace(",", "."))
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
        number = float(value)
    if not abs(number) < 1e300:  # so that a difference is finite too
        raise InvalidRow(f"{where}: {shown(value)} is not a number. Write one such as 2 or -1.5.")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def parse_literal(text: str) -> Any:
    """Return JSON in a cell, or the Python spelling of it that pandas writes. None where it is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return checked(parse(text.strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def check_is_not_numpy(text: str, where: str) -> None:
    if _NUMPY_LIST.match(text):
        fix = "Pass the DataFrame itself to `reward_recipes.prepare`, or save it with `to_parquet`."
        raise UserError(f"{where}: this is a NumPy array as pandas prints it, which cannot be read back. {fix}")


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell is, or spells out. Other text gives None."""
    if not isinstance(cell, str):
        return cell
    return parse_literal(cell) if cell.lstrip().startswith(("[", "{")) else None


def checked(value: Any, depth: int = 0) -> Any:
    """Return `value` in JSON's types, or raise a ValueError that says why it cannot be used."""
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise ValueError("the text has a broken character. Mend it, and save the file as UTF-8.")
        return str(value) if hasattr(value, "tolist") else value
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {checked(str(key)): checked(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, and tensors
        return checked(value.tolist(), depth + 1)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return checked(value.decode(errors="surrogateescape"))
    return value if isinstance(value, int | float) else str(value)


def make_row(record: Any, where: str, decimal_comma: bool = False) -> Row:
    if not isinstance(record, Mapping):
        return unreadable(where, f'{shown(record)} is not an object. Write each row as {{"prompt": ...}}.', record)
    original: dict[str, Any] = {}
    headers: dict[str, str] = {}
    for key, value in record.items():
        name = str(key)
        try:
            original[name] = checked(value)
        except ValueError as error:
            return unreadable(f"{where}, column `{display_name(name)}`", str(error))
        other = headers.setdefault(normalize_column_name(name), name)
        if other != name:
            return unreadable(where, f"{shown(other)} and {shown(name)} name the same column. Rename one.")
    return Row({key: original[name] for key, name in headers.items()}, where, original, headers, decimal_comma)


def unreadable(where: str, cause: str, raw: Any = None) -> Row:
    return Row({}, where, {} if raw is None else {"unread": raw}, fault=f"{where}: {cause}")


def words_in(name: str) -> set[str]:
    """Return the words and numbers of a column's name, in lower case: `BetterAnswer2` has three."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def mark_of(name: str) -> str | None:
    """Return the number or letter that ends a name such as `reply_2` or `Answer B`."""
    mark = re.search(r"((?<!\d)\d{1,3}|(?<![^\W\d_])[a-hA-H]|(?<=[a-z])[A-H])[\W_]*$", name)
    return mark[1].lower() if mark else None


@lru_cache(maxsize=4096)
def standard_name(name: str) -> str | None:
    """Return the standard name for a normalized one, such as `response_1` for `answer_a`."""
    if numbered := _NUMBERED.fullmatch(name):
        stem, mark = numbered.groups()
        number = int(mark) if mark.isdigit() else ord(mark) - ord("a") + 1
        return f"{_STEMS.get(stem, stem)}_{number}"
    return _STANDARD.get(name.replace("_", ""), (None,))[0]


def standardised(row: Row, columns: Mapping[str, str]) -> Row:
    """Return the row under standard names, after the user's own mapping of standard name -> column."""
    names = _renaming(tuple(row.values), tuple(columns.items()))
    if len(set(names.values())) < len(names):
        raise UserError(f"{row.where}: two columns stand for the same thing. Rename or remove one.")
    values = {new: row.values[old] for old, new in names.items()}
    return replace(row, values=values, headers={new: row.headers.get(old, old) for old, new in names.items()})


@lru_cache(maxsize=256)
def _renaming(present: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the new name of each present column. The user's mapping comes first, and then the order of ALIASES."""
    mapping = {standard_name(ours) or ours: normalize_column_name(theirs) for ours, theirs in columns}
    names = {theirs: ours for ours, theirs in mapping.items() if theirs in present}
    taken = {*names.values(), *(ours for ours, theirs in mapping.items() if not theirs)}
    for name in sorted(present, key=lambda name: _STANDARD.get(name.replace("_", ""), ("", 0))[1]):
        if name not in names:
            choices = [standard_name(name) or name, name]
            names[name] = next((choice for choice in choices if choice not in taken), f"unused_{name}")
            taken.add(names[name])
    return names


def with_nested_columns(row: Row, paths: Iterable[str]) -> Row:
    """Return the row with the values at `paths`, such as `a.0.text` or `a.*.score`, as columns of their own."""
    values = dict(row.values)
    headers = dict(row.headers)
    for path in paths:
        name = normalize_column_name(path)
        if name not in values and "." in name:
            root, *steps = name.split(".")
            value = _reach(row.values.get(root), steps)
            if value is not None:
                values[name], headers[name] = value, path
                if "*" not in steps:  # The list itself may hold the responses.
                    values.pop(root, None)
    return replace(row, values=values, headers=headers)


def _reach(value: Any, steps: list[str]) -> Any:
    for number, step in enumerate(steps, 1):
        match parsed(value):
            case list(items) if step == "*":
                reached = [_reach(item, steps[number:]) for item in items]
                return reached if any(item is not None for item in reached) else None
            case dict(items):
                value = {normalize_column_name(key): item for key, item in items.items()}.get(step)
            case list(items) if step.isdecimal() and int(step) < len(items):
                value = items[int(step)]
            case _:
                return None
    return value


def numbered(row: Row, stem: str) -> list[str]:
    """Return the row's columns `stem_1`, `stem_2`... in order."""
    names = [name for name in row.values if name.startswith(f"{stem}_") and name[len(stem) + 1 :].isdecimal()]
    return sorted(names, key=lambda name: int(name[len(stem) + 1 :]))
