"""One row of a user's file, and its cells read as numbers, text or lists."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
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
