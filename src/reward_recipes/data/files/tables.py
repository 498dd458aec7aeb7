"""CSV, TSV and xlsx: find the delimiter or the sheet, and the header, and leave every cell as it was typed."""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from reward_recipes.compat import sheet_xml
from reward_recipes.data.files.rows import (
    MAX_ROW_SIZE,
    TOO_LARGE,
    FormattedNumber,
    NotAvailable,
    Row,
    is_blank,
    make_row,
    normalize_column_name,
    standard_name,
    unreadable,
)
from reward_recipes.errors import UserError, printable

MAX_EXPANSION = 250  # Text packs to a third or a tenth of its size; a bomb to a thousandth.
_HEADER_WITHIN = 30  # rows
_NAMES_LOOKED_AT = 500

Cells = list[Any]


def check_expansion(unpacked: int, packed: int, path: Path) -> None:
    if unpacked > max(2 * MAX_ROW_SIZE, MAX_EXPANSION * packed):
        raise UserError(f"{path} unpacks to over {MAX_EXPANSION} times its size. If you trust it, unpack it yourself.")


def known_names(cells: Iterable[Any], expected: Collection[str] = ()) -> int:
    texts = [cell for cell in islice(cells, _NAMES_LOOKED_AT) if isinstance(cell, str) and len(cell) < 200]
    names = set(map(normalize_column_name, texts))
    return sum(name in expected or standard_name(name) is not None for name in names)


def delimited_rows(lines: Iterator[str], head: str, path: Path, expected: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    declared = re.match(r'"?sep=(.)"?[,;\t]*\n', head, re.IGNORECASE)  # Excel's own hint
    if declared:
        delimiter = declared[1]
        next(line for line in lines if line.strip())
    else:
        delimiter = max(",\t;|", key=lambda mark: _fit(head, mark, expected))
    first_line = next((line for line in head.split("\n", _HEADER_WITHIN) if delimiter in line), "")
    has_space_after_each_delimiter = 0 < first_line.count(delimiter) == first_line.count(f"{delimiter} ")
    skips_spaces = has_space_after_each_delimiter and delimiter != "\t"
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)

    def cells() -> Iterator[Cells]:
        number = 0
        try:
            for number, row in enumerate(reader, 1):
                if delimiter == "\t" and _joins_whole_rows(row):
                    raise UserError(
                        f"{path}, row {number}: a quote joins lines that each look like a row. If it is part of the "
                        'text, put the cell in quotes and write it as "". Otherwise save it as xlsx or JSON Lines.'
                    )
                yield row
        except csv.Error as error:
            # Past a stray quote there is no telling where rows begin, so this row cannot just be skipped.
            cause = TOO_LARGE if "limit" in str(error) else 'a quote is not closed. Write a " inside a cell as "".'
            raise UserError(f"{path}, row {number + 1}: {cause}") from None

    yield from table_rows(cells(), str(path), expected, decimal_comma=delimiter == ";", ragged=False)


def _joins_whole_rows(row: Cells) -> bool:
    """In a TSV file written without quoting, a stray quote runs on into the next line and swallows a row."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and len(row) > 1 and all(line.count("\t") + 1 == len(row) for line in lines)


def _fit(head: str, delimiter: str, expected: Collection[str]) -> tuple[int, int]:
    """Rate a delimiter by the column names that it uncovers, then by the columns that all rows have."""
    rows = [row for row in islice(csv.reader(io.StringIO(head), delimiter=delimiter), _HEADER_WITHIN) if row]
    widths = sorted(map(len, rows)) or [0]
    return max((known_names(row, expected) for row in rows), default=0), widths[len(widths) // 2]


def _header_index(rows: list[Cells], expected: Collection[str]) -> int:
    """Find the first row with the most familiar names, or else the first that is about as full as the rest."""
    known = [min(known_names(row, expected), 2) for row in rows]
    filled = list(map(_filled, rows))
    first_full = filled.index(max(filled))
    if known[first_full] and max(known[:first_full], default=0) < 2:
        return first_full  # a later row may happen to hold more familiar words
    if max(known) == 2 or (max(known) == 1 and known[0]):
        return known.index(max(known))
    enough = max(min(2, max(filled)), max(filled) - 1)  # An index column has no name.
    return next(index for index, count in enumerate(filled) if known[index] or count >= enough)


def table_rows(
    rows: Iterator[Cells], place: str, expected: Collection[str], decimal_comma: bool, ragged: bool
) -> Iterator[Row]:
    """Yield the cells under the header's names. In a `ragged` table, any row may end early."""
    numbered = ((number, row) for number, row in enumerate(rows, 1) if not all(map(is_blank, row)))
    top = list(islice(numbered, _HEADER_WITHIN))
    if not top:
        return
    index = _header_index([row for _, row in top], expected)
    header_number, header_cells = top[index]
    header = ["" if is_blank(cell) else str(cell) for cell in header_cells]
    while not header[-1]:
        header.pop()
    names = [normalize_column_name(name) for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{place}, row {header_number}: two columns are named `{repeated[0]}`. Rename one.")
    if above := [number for number, row in top[:index] if _filled(row) >= max(len(names), 2)]:
        cause = f"it is as wide as the table, but lies above the header in row {header_number}."
        raise UserError(f"{place}, row {above[0]}: {cause} Move the header to the top, or remove what is above it.")
    for number, row in chain(top[index + 1 :], numbered):
        where = f"{place}, row {number}"
        if sum(len(str(cell)) for cell in row) > MAX_ROW_SIZE:
            raise UserError(f"{where}: {TOO_LARGE}")
        if row == header_cells:  # Joined exports repeat their header.
            continue
        padding = [""] * (len(header) - len(row)) if ragged else []
        yield _table_row(row + padding, header, where, expected, decimal_comma)


def _table_row(row: Cells, header: list[str], where: str, expected: Collection[str], decimal_comma: bool) -> Row:
    width = len(header)
    as_typed = list(map(str, row))
    # Some programs leave out empty cells at the end. A row that lacks a column which is read was rather cut in two.
    if _filled(row[width:]) or len(row) == 1 < width or known_names(header[len(row) :], expected):
        fix = "Name every column, and put quotes round cells that hold the delimiter or a line break."
        return unreadable(where, f"it has {len(row)} cells, and the header {width}. {fix}", as_typed)
    if _is_total(row):
        return unreadable(where, "this is a row of totals, not an example. Remove it.", as_typed)
    record = {}
    for position, (name, cell) in enumerate(zip(header, chain(row, [""] * width), strict=False), 1):
        if isinstance(cell, Spoilt) and known_names([name], expected):
            cause = f"the spreadsheet turned this cell into {cell}. Format it as text and type it again."
            return unreadable(f"{where}, column `{printable(name)}`", cause, as_typed)
        # A first column without a name is an index. Any other is kept, so that it can be listed as unused.
        if name or (position > 1 and not is_blank(cell)):
            record[name or f"unnamed {position}"] = cell
    return make_row(record, where, decimal_comma)


def _is_total(row: Cells) -> bool:
    label, *rest = (str(cell).strip() for cell in row if not is_blank(cell))
    named = re.fullmatch(r"(grand |sub)?totals?:?|sum|average", label, re.IGNORECASE)
    return bool(named) and len(rest) + 1 < len(row) and all(re.fullmatch(r"[-+−\d., ]+|=.*", cell) for cell in rest)


class Spoilt(str):
    """A cell that a spreadsheet made into a date or an error, so that what was typed is lost."""


def workbook_rows(
    stream: IO[bytes], path: Path, expected: Collection[str], note: Callable[[str], None]
) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(stream) as archive:
            parts = archive.infolist()
        check_expansion(sum(part.file_size for part in parts), sum(part.compress_size for part in parts), path)
        # Text that begins with "=" is often stored as a formula without a result: only the second view has it.
        results, typed = (openpyxl.load_workbook(stream, read_only=True, data_only=flag) for flag in (True, False))
        tops = {sheet.title: list(islice(_sheet(sheet, typed[sheet.title]), 99)) for sheet in results.worksheets}
        visible = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible"]
        title = _sheet_with_the_table({name: tops[name] for name in visible}, path, expected)
        for name, top in tops.items():
            if name != title and any(map(_filled, top)):
                note(f"Sheet {name} of {path} was not read.")
        place = f"{path}, sheet {title}" if len(visible) > 1 else str(path)
        yield from table_rows(_sheet(results[title], typed[title]), place, expected, decimal_comma=False, ragged=True)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, RuntimeError, SyntaxError, ValueError):
        raise UserError(f"{path} is damaged, or is a zip file but not xlsx. Unpack it, or save it as xlsx.") from None


def _sheet_with_the_table(tops: dict[str, list[Cells]], path: Path, expected: Collection[str]) -> str:
    """Return the title of the sheet whose first rows have the most familiar names. Refuse data on several sheets."""
    familiar = {name: max((known_names(row, expected) for row in top), default=0) for name, top in tops.items()}
    enough = min(max(familiar.values()), 2)
    with_header = [name for name in tops if familiar[name] >= enough]
    title = with_header[0]
    width = max([2, *map(_filled, tops[title])])
    continuing = [name for name, top in tops.items() if top and min(sorted(map(_filled, top))[-2:]) >= width]
    tables = [name for name in tops if name in with_header or name in continuing]
    if len(tables) > 1 and familiar[title]:
        fix = "Save each as a file of its own, with a header, and name them all."
        raise UserError(f"{path} has data on several sheets ({', '.join(tables)}). {fix}")
    return title


def _filled(row: Cells) -> int:
    return sum(not is_blank(cell) for cell in row)


def _sheet(results: Any, typed: Any) -> Iterator[Cells]:
    from openpyxl.utils import range_boundaries

    results.reset_dimensions()  # Some writers state a wrong size, which would hide rows.
    typed.reset_dimensions()
    merged: dict[int, dict[int, int]] = {}  # a row -> the columns whose merged cells begin there -> their last row
    for reference in re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', sheet_xml(results)):
        column, first, _, last = range_boundaries(reference.decode())
        merged.setdefault(first, {})[column - 1] = last
    last_rows: dict[int, int] = {}
    above: Cells = []
    for number, (cells, formulas) in enumerate(zip(results.rows, typed.values, strict=True), 1):
        row = [_cell(cell, formula) for cell, formula in zip(cells, formulas, strict=True)]
        for column, last in last_rows.items():  # Only the first row of a merged cell stores its value.
            if number <= last and column < len(above):
                row += [""] * (column + 1 - len(row))
                row[column] = above[column]
        last_rows |= merged.get(number, {})
        above = row
        yield row


def _cell(cell: Any, formula: Any) -> Any:
    value = formula if cell.value is None and cell.data_type != "str" else cell.value
    if isinstance(value, date | time | timedelta) or (cell.data_type == "e" and value != "#N/A"):
        return Spoilt(value)
    if cell.data_type == "e":
        return NotAvailable(value)
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    plain_formats = ("General", "@", "0") if isinstance(value, int) else ("General", "@")
    if isinstance(value, int | float) and cell.number_format not in plain_formats:
        return FormattedNumber(value)
    return "" if value is None else value
