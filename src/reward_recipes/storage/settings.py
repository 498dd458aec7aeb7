"""Text files, and settings in them as YAML 1.2: `1e-6` is a number, while `no` and `12:00:00` are text."""

import io
import logging
import re
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
from ruamel.yaml import YAML, AliasEvent, CollectionEndEvent, CollectionStartEvent, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from reward_recipes.errors import UserError

MAX_FILE_SIZE = 2**20
MAX_DEPTH = 20
SAMPLE_BYTES = 1 << 20
MAX_SAMPLES = 40  # A file that is ASCII for this long is taken for UTF-8.
# Without this limit, charset_normalizer takes French for other languages and garbles it.
OTHER_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class _Constructor(SafeConstructor):
    """Keeps `007` and `2024-01-02` as text, since they name folders, runs and revisions."""

    def construct_int(self, node: Any) -> int | str:
        return node.value if re.match(r"[-+]?0.", node.value) else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_int)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_SIZE:
            raise UserError(f"{path} is larger than 1 MiB, which no file of settings is. Check the name.")
        content = path.read_bytes()
    except OSError as error:
        fix = "`reward-recipes init .` writes the shipped files."
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    return content.decode(detect_encoding(io.BytesIO(content), path) or "cp1252", errors="replace")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = _load(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: {error.problem}. Write one `key: value` a line.") from None
    except (YAMLError, ValueError):
        raise UserError(f"{path} is not YAML. Write one `key: value` a line.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` a line.")
    return {str(key): value for key, value in content.items()}


def write_yaml(path: Path, settings: dict[str, Any]) -> None:
    YAML().dump(settings, path)


def parse_value(text: str) -> Any:
    """Return a command-line value with the type that it would have in a settings file."""
    try:
        return _load(text)
    except (YAMLError, ValueError):
        return text


def _load(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    # A few lines of aliases can stand for gigabytes, so they are looked for before anything is built.
    depth = 0
    for event in yaml.parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)
        if isinstance(event, AliasEvent):
            raise MarkedYAMLError(problem="aliases are not allowed", problem_mark=event.start_mark)
    return yaml.load(text)


def detect_encoding(stream: IO[bytes], path: Path) -> str | None:
    """Return the stream's encoding, or None if it is none of those that are read. The stream is left at its start."""
    chunks = islice(iter(partial(stream.read, SAMPLE_BYTES), b""), MAX_SAMPLES)
    sample = next((chunk for chunk in chunks if b"\0" in chunk or not chunk.isascii()), b"")
    while not sample[-2:].isascii() and (more := stream.read(4)):  # so as not to end inside a character
        sample += more
    stream.seek(0)
    # UTF-8 is not left to a guess: about one short text in 70 would be taken for Windows-1252. One valid UTF-8
    # character outside ASCII settles it, so that a broken character elsewhere is reported with its row.
    has_utf8_character = not sample.decode(errors="ignore").isascii()
    if b"\0" not in sample[:32] and (not sample or has_utf8_character):
        return "utf-8-sig"
    match = from_bytes(sample, cp_isolation=OTHER_ENCODINGS).best()
    if match is None:
        return None
    logging.getLogger(__name__).warning("%s is not UTF-8: reading it as %s.", path, match.encoding)
    return match.encoding
