"""The one reader of files. The format is told from the content, never from the name."""

import gzip
import hashlib
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any, cast

from reward_recipes.chat.messages import drop_nulls
from reward_recipes.data.files import tables
from reward_recipes.data.files.locate import MemoryTable
from reward_recipes.data.files.rows import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Row, make_row, unreadable
from reward_recipes.errors import UserError, shown, warn
from reward_recipes.storage.settings import detect_encoding

_CHUNK = 1 << 20
_FORMATS = "JSON Lines, JSON, CSV, TSV, Parquet or xlsx, gzipped or not"
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = (b"\xd0\xcf\x11\xe0", b"BZh9", b"\x28\xb5\x2f\xfd", b"%PDF")  # xls, bzip2, zstd and PDF


def read_rows(path: Path | MemoryTable) -> Iterator[Row]:
    """Yield every row of a file that is not empty, in order.

    Args:
        path: A file of JSON Lines, JSON, CSV, TSV, Parquet or xlsx, gzipped or not.

    Yields:
        A `Row`, whose `original` is a dict under the file's own names, and whose `where` names its place.

    Raises:
        UserError: If the file or one of its rows cannot be read.
    """
    yield from map(Row.readable, scan_rows(path))


def scan_rows(
    path: Path | MemoryTable,
    expected: Collection[str] = (),
    encoding: str | None = None,
    note: Callable[[str], None] = warn,
) -> Iterator[Row]:
    """Yield bad rows too, each with its `fault`. `expected` names help to find a header, and `note` takes warnings."""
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
        if magic.startswith(_PARQUET):
            yield from _parquet_rows(stream, path)
        elif magic.startswith(_ZIP):
            yield from tables.workbook_rows(stream, path, expected, note)
        elif encoding := encoding or detect_encoding(stream, path):
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                yield from _text_rows(text, path, expected)
        else:
            raise UserError(
                f"{path} is not in UTF-8, UTF-16 or Windows-1252, or is not {_FORMATS}. "
                "Save it as one of those, or name its encoding, as in `--encoding cp1251` or `encoding='cp1251'`."
            )


def file_fingerprint(path: Path | MemoryTable) -> str:
    """Return the SHA-256 of a file's bytes, or of the rows of a table in memory."""
    if isinstance(path, MemoryTable):
        digest = hashlib.sha256()
        for row in path.rows():
            digest.update(json.dumps(row.original, default=repr).encode())
        return digest.hexdigest()
    try:
        with Path(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


class _Gunzipped(gzip.GzipFile):
    """Unpacks only as much as is read, so that a large file is refused quickly, and stops at a bomb."""

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, chunk: bytes) -> bytes:
        tables.check_expansion(self.tell(), cast(IO[bytes], self.fileobj).tell(), Path(self.name))
        return chunk


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    """Open a stream that can seek, and explain what goes wrong while it is read."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(_Gunzipped(fileobj=stream))
                if stream.peek(4).startswith((_PARQUET, _ZIP)):  # They are read out of order.
                    unpacked = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, unpacked)
                    stream = unpacked
            stream.seek(0)
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path} is a damaged or incomplete gzip file. Copy or download it again.") from None
    except UnicodeError:
        raise UserError(f"{path} has broken characters, or is cut short. Save it again as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'it is not a regular file'}.") from None


def _text_rows(text: IO[str], path: Path, expected: Collection[str]) -> Iterator[Row]:
    head = text.read(_CHUNK).lstrip("\ufeff").lstrip()
    text.seek(0)
    if re.match(r"(```|//|#).*\n\s*(\[|\{)", head):
        raise UserError(f"{path}, line 1: JSON cannot have a comment or a code fence. Remove it.")
    is_array = re.match(r"\[\s*([\[{\]\"]|$)", head)
    is_indented_object = re.match(r"\{[^\n]*[\[{,][ \t]*\n|\{\s*\n", head)
    has_an_object_in_its_first_two_lines = re.match(r'\{\s*["\'}]', head) or re.match(r'.*\n+\{"', head)
    if is_array or is_indented_object:
        records = _json_records(text, path)
    elif has_an_object_in_its_first_two_lines:
        records = _line_records(text, path)
    else:
        yield from tables.delimited_rows(_lines(text, path), head, path, expected)
        return
    first_two = list(islice(records, 2))
    if len(first_two) == 1 and not is_array:
        first_two = _records_inside(first_two[0][0], path, expected) or first_two
    for record, where in chain(first_two, records):
        if record != {}:
            yield record if isinstance(record, Row) else make_row(record, where)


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


def _line_records(text: IO[str], path: Path) -> Iterator[tuple[Any, str]]:
    """Yield each line's value and place. A line that is not JSON gives a `Row` with that fault."""
    for number, line in enumerate(_lines(text, path), 1):
        line = line.strip("\ufeff \t\n")  # Joined files have a byte-order mark at each seam.
        if not line:
            continue
        where = f"{path}, row {number}"
        try:
            record = _JSON.decode(line)
        except RecursionError:
            record = unreadable(where, TOO_DEEP, line)
        except ValueError as error:
            cause = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            record = unreadable(where, f"not valid JSON ({cause}). Each line must be one JSON object.", line)
        yield record, where


def _records_inside(whole: Any, path: Path, expected: Collection[str]) -> list[tuple[Any, str]]:
    """Return the rows of a file that is one object: those of its one list of objects, or one for each key."""
    if not isinstance(whole, dict) or tables.known_names(whole, {name.partition(".")[0] for name in expected}):
        return []
    lists = [name for name, value in whole.items() if isinstance(value, list) and dict in map(type, value)]
    if len(lists) > 1:
        fix = "Save each list as a file of its own, such as train.json and validation.json, and name their folder."
        raise UserError(f"{path} holds rows under {shown(lists[1])} as well as {shown(lists[0])}. {fix}")
    if lists:
        return [(item, f"{path}, row {number}") for number, item in enumerate(whole[lists[0]], 1)]
    if len(whole) > 1 and all(isinstance(value, dict) for value in whole.values()):
        return [({"key": key} | row, f"{path}, key {shown(key)}") for key, row in whole.items()]
    return []


def _json_records(text: IO[str], path: Path) -> Iterator[tuple[Any, str]]:
    """Yield the rows of an array, or of objects one after another, without holding the file in memory."""
    buffer = text.read(_CHUNK).lstrip("\ufeff").lstrip()
    in_array = buffer.startswith("[")
    position = 1 if in_array else 0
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
                if more := text.read(min(max(_CHUNK, len(buffer)), MAX_ROW_SIZE + 1 - len(buffer))):
                    buffer += more
                elif buffer or in_array:
                    raise UserError(f"{where}: {cause}") from None
                else:
                    return
        yield record, where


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
