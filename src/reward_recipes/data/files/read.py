"""The one reader of files. The format is told from the content, never from the name."""

import gzip
import hashlib
import io
import json
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from reward_recipes.chat.spellings import drop_nulls
from reward_recipes.data.files import tables, workbooks
from reward_recipes.data.files.memory import MemoryTable
from reward_recipes.data.files.rows import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row, make_row, unreadable
from reward_recipes.errors import UserError, warn
from reward_recipes.storage.charsets import detect_encoding

_CHUNK = 1 << 20
_WRAPPERS = ("data", "rows", "items", "records", "examples", "pairs")
_FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or xlsx, gzipped or not"
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = (b"\xd0\xcf\x11\xe0", b"BZh9", b"\x28\xb5\x2f\xfd", b"%PDF")  # xls, bzip2, zstd and PDF


def read_rows(path: Path | MemoryTable) -> Iterator[Row]:
    """Yield every row that is not empty, in order. A row that cannot be read is an error."""
    yield from map(Row.readable, scan_rows(path))


def scan_rows(
    path: Path | MemoryTable,
    expected: Collection[str] = (),
    encoding: str | None = None,
    note: Callable[[str], None] = warn,
) -> Iterator[Row]:
    """Yield bad rows too, each with its `fault`. `expected` names help to find a table's header.

    `note` is told of each sheet that is not read.
    """
    if isinstance(path, MemoryTable):
        yield from path.rows()
        return
    with _open(Path(path)) as stream:
        magic = stream.read(len(_LFS_POINTER))
        stream.seek(0)
        if magic == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
        if magic.startswith(_OTHER_FORMATS):
            raise UserError(f"{path} is not {_FORMATS}. Save it as one of those.")
        if magic.startswith(b"PAR1"):
            yield from _parquet_rows(stream, path)
            return
        if magic.startswith(b"PK\x03\x04"):
            yield from workbooks.workbook_rows(stream, path, expected, note)
            return
        encoding = encoding or detect_encoding(stream, path)
        if not encoding:
            raise UserError(
                f"{path} is not in UTF-8, UTF-16 or Windows-1252, or is not {_FORMATS}. "
                "Save it as one of those, or name its encoding, as in `--encoding cp1251`."
            )
        try:
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                yield from _text_rows(text, path, expected)
        except UnicodeError:
            raise UserError(f"{path} has broken characters, or is cut short. Save it again as UTF-8.") from None


def file_fingerprint(path: Path | MemoryTable) -> str:
    """Return the SHA-256 of a file's bytes, or of the rows of a table in memory."""
    if isinstance(path, MemoryTable):
        return path.fingerprint()
    try:
        with Path(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """Open a stream that can seek. Gzip is unpacked first, so that damage and bombs show before any row is used."""
    with ExitStack() as stack:
        try:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            zipped = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            if zipped:
                packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                with gzip.open(packed) as unpacked:
                    while chunk := unpacked.read(_CHUNK):
                        stream.write(chunk)
                        tables.check_expansion(stream.tell(), packed.tell(), path)
                stream.seek(0)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise UserError(f"{path} is a damaged or incomplete gzip file. Copy or download it again.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror or 'it is not a regular file'}.") from None
        yield stream


def _text_rows(text: IO[str], path: Path, expected: Collection[str]) -> Iterator[Row]:
    head = text.read(_CHUNK).lstrip("\ufeff").lstrip()
    text.seek(0)
    if re.match(r"(```|//|#).*\n\s*(\[|\{)", head):
        raise UserError(f"{path}, line 1: JSON cannot have a comment or a code fence. Remove it.")
    is_array = re.match(r"\[\s*([\[{\]\"]|$)", head)
    is_indented_object = re.match(r"\{[^\n]*[\[{,][ \t]*\n|\{\s*\n", head)
    has_an_object_in_its_first_two_lines = re.match(r'\{\s*["\'}]', head) or re.match(r'.*\n+\{"', head)
    if is_array or is_indented_object:
        yield from _json_rows(text, path)
    elif has_an_object_in_its_first_two_lines:
        for number, line in enumerate(_lines(text, path), 1):
            if line := line.strip("\ufeff \t\n"):  # Joined files have a byte-order mark at each seam.
                yield from _line_rows(line, f"{path}, row {number}", first=number == 1)
    else:
        yield from tables.delimited_rows(_lines(text, path), head, path, expected)


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        yield line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def _line_rows(line: str, where: str, first: bool) -> Iterator[Row]:
    try:
        record = _JSON.decode(line)
    except RecursionError:
        yield unreadable(where, TOO_DEEP, line)
    except ValueError as error:
        cause = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        yield unreadable(where, f"not valid JSON ({cause}). Each line must be one JSON object.", line)
    else:
        yield from _record_rows(record, where, first)


def _record_rows(record: Any, where: str, first: bool) -> Iterator[Row]:
    """Yield the record, or the rows inside it where it only wraps them, as {"data": [...]} does."""
    if first and isinstance(record, dict) and not tables.known_names(record):
        for key in _WRAPPERS:
            if isinstance(record.get(key), list):
                lists = [name for name, value in record.items() if isinstance(value, list) and dict in map(type, value)]
                if others := [name for name in lists if name != key]:
                    raise UserError(
                        f"{where} holds rows under `{others[0]}` as well as `{key}`. Save each list as a file of its "
                        "own, such as train.json and validation.json, and name their folder."
                    )
                for number, item in enumerate(record[key], 1):
                    yield from _record_rows(item, f"{where.rpartition(' ')[0]} {number}", first=False)
                return
    if record != {}:
        yield make_row(record, where)


def _json_rows(text: IO[str], path: Path) -> Iterator[Row]:
    """Yield the rows of an array, or of objects one after another, without holding the file in memory."""
    buffer, position = text.read(_CHUNK).lstrip("\ufeff").lstrip(), 0
    in_array = buffer.startswith("[")
    if in_array:
        position = 1
    gap = re.compile(r"[\s,]*")
    for number in count(1):
        where = f"{path}, row {number}"
        while True:
            position = gap.match(buffer, position).end()  # type: ignore[union-attr]
            if in_array and buffer.startswith("]", position):
                if (buffer[position + 1 :] + text.read(_CHUNK)).strip():
                    raise UserError(f"{path} goes on after its closing `]`. Keep one array, or use JSON Lines.")
                return
            try:
                record, position = _JSON.raw_decode(buffer, position)
                break
            except RecursionError:
                raise UserError(f"{where}: {TOO_DEEP}") from None
            except ValueError as error:
                buffer, position = buffer[position:], 0
                cause = f"not valid JSON ({getattr(error, 'msg', error)}). Mend it, or export the file again."
                if len(buffer) > MAX_ROW_SIZE:
                    raise UserError(f"{where}: {TOO_LARGE} If it is not that long, it is {cause}") from None
                if more := text.read(_CHUNK):
                    buffer += more
                elif buffer or in_array:
                    raise UserError(f"{where}: {cause}") from None
                else:
                    return
        yield from _record_rows(record, where, first=number == 1 and not in_array)


def _parquet_rows(stream: IO[bytes], path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if group.total_byte_size > 4 * MAX_ROW_SIZE * max(group.num_rows, 1):
                raise UserError(f"{path}, row group {index + 1}: {TOO_LARGE}")
        records = (record for batch in table.iter_batches(batch_size=64) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            if len(str(record)) > MAX_ROW_SIZE:
                raise UserError(f"{path}, row {number}: {TOO_LARGE}")
            yield make_row({name: drop_nulls(value) for name, value in record.items()}, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is a damaged Parquet file ({error}). Copy or export it again.") from None
