"""Which encoding a user's text file has."""

import logging
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

SAMPLE_BYTES = 1 << 20
MAX_SAMPLES = 40  # A file that is ASCII for this long is taken for UTF-8.
# Without this limit, charset_normalizer takes French for other languages and garbles it.
OTHER_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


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
