"""A sample of a source's rows, and what comes of reading it with some options."""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.examples import Example
from reward_recipes.data.layouts.intake import Intake
from reward_recipes.data.layouts.options import Options
from reward_recipes.errors import UserError

FIRST_ROWS = 200
LATER_ROWS = 200  # They are drawn at random, since a sorted file shows only one label at its top.
SCANNED_ROWS = 20_000
MAX_INVALID_SHARE = 0.2  # above which the rows are not merely faulty, but misread

Read = Callable[[Sequence[DataSource], Intake], Iterable[Example]]
"""A command's way of reading its sources."""


@dataclass(frozen=True)
class Trial:
    options: Options
    error: UserError | None = None
    examples: list[Example] = field(default_factory=list)  # those that would be kept, apart from ties
    rows: int = 0
    invalid: int = 0
    first_rejection: UserError | None = None


def sample_of(source: DataSource, options: Options, error: UserError) -> DataSource:
    """Return the source with some rows in place of its files: the first, some later ones, and the one in `error`."""
    intake, draw = Intake(options), random.Random(0)
    rows: list[tuple[int, Row]] = []
    named = []
    with suppress(UserError):  # The rows before a fault in the file itself still serve.
        scanned = (row for path in source.parts for row in intake.scan(path))
        for number, row in enumerate(islice(scanned, max(SCANNED_ROWS, _row_number(error)))):
            if is_about(error, row):
                named.append((number, row))
            elif len(rows) < FIRST_ROWS + LATER_ROWS:
                rows.append((number, row))
            elif (place := draw.randint(FIRST_ROWS, number)) < len(rows):  # reservoir sampling
                rows[place] = (number, row)
    sample = [row for _, row in sorted(rows + named, key=lambda numbered: numbered[0])]
    return replace(source, files={Path(source.name): None} if sample else {}, tables={}, sample=sample)


def is_about(error: UserError, row: Row) -> bool:
    return str(error).startswith((f"{row.where},", f"{row.where}:", f"{row.where} "))


def _row_number(error: UserError) -> int:
    match = re.search(r", row (\d+)", str(error))
    return int(match[1]) if match else 0


def attempt(read: Read, samples: Sequence[DataSource], options: Options) -> Trial:
    """Read the samples. The trial has an `error` unless it gives examples, and only few rows are invalid."""
    intake = Intake(replace(options, skip_invalid=True))
    try:
        examples = [example for example in read(samples, intake) if _would_be_kept(example)]
        intake.finish()
    except UserError as error:
        return Trial(options, error)
    invalid = len({reject["where"] for reject in intake.rejects})
    trial = Trial(options, None, examples, intake.rows, invalid, intake.first_rejection)
    if invalid > MAX_INVALID_SHARE * intake.rows:
        return replace(trial, error=intake.first_rejection)
    if not examples:
        return replace(trial, error=UserError("Every row would be dropped."))
    return trial


def _would_be_kept(example: Example) -> bool:
    is_same_twice = "chosen" in example.record and example.record["chosen"] == example.record["rejected"]
    return not example.dropped and not is_same_twice
