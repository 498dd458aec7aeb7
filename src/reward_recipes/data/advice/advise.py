"""Add to an error from reading what the user needs in order to go on, from a sample of the source's rows."""

import runpy
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from reward_recipes.data.advice import fields, questions
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.examples import Example
from reward_recipes.data.layouts.kinds import read_examples
from reward_recipes.data.layouts.labels import UnknownLabelError
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.row_reader import COLUMNS_JUDGED_BY, RowReader
from reward_recipes.errors import InvalidRow, UserError
from reward_recipes.storage.shipped import starter_folder

SAMPLE_ROWS = 3_000
SAMPLE_CHARACTERS = 4_000_000
MAX_INVALID_SHARE = 0.2  # above which the rows are not merely faulty, but misread
READING_OPTIONS = {"columns", "ignore", "labels", "positive", "order", "best", "encoding", "skip_invalid"}

# The columns that mark a public layout -> its title, and its script in data_prep/.
SCRIPTS = {
    ("winner_model_a", "winner_model_b"): ("Chatbot Arena", "chatbot_arena.py"),
    ("conversation_a", "turn", "question_id"): ("MT-Bench", "mt_bench.py"),
    ("quotes_0", "answer_0"): ("WebGPT", "webgpt.py"),
    ("info", "summaries"): ("OpenAI's summaries", "openai_summaries.py"),
    ("annotations", "data"): ("Label Studio", "label_studio.py"),
}
TRANSFORM_SCRIPT = """For any other layout, complete this script:

from reward_recipes import prepare

def transform(row):  # It returns a row, a list of rows, or None to leave the row out.
    return {{"prompt": ..., "chosen": ..., "rejected": ...}}

print(prepare({source}, {out!r}, transform=transform))"""

Read = Callable[[Sequence[DataSource], RowReader], Iterable[Example]]
"""A command's way of reading its sources."""


@dataclass(frozen=True)
class PrepCall:
    """The arguments of `prep`, so that advice can repeat the whole command. Other commands take fewer options."""

    sources: Sequence[str]  # as they were typed
    out: str
    overwrite: bool


@contextmanager
def advising(reader: RowReader, read: Read = read_examples, prep: PrepCall | None = None) -> Iterator[None]:
    """Add advice to an error that `reader` meets in the block. `read` reads a source as the block does."""
    try:
        yield
    except UserError as error:
        advice = Adviser(reader, reader.source, read, prep).advice(error) if reader.source else []
        raise UserError("\n".join([str(error), *advice])) from None


class Adviser:
    def __init__(self, reader: RowReader, source: DataSource, read: Read, prep: PrepCall | None) -> None:
        self.options = reader.options
        self.source = source
        self.read = read
        self.prep = prep
        self.out = prep.out if prep else "data/mine"
        self.sample = _sample(source, reader)
        self.rows = [row for row in self.sample if not row.fault]
        # Options are tried on both ends of the sample, since a sorted file shows only one label at its top.
        self.trial_rows = self.rows[:COLUMNS_JUDGED_BY] + self.rows[COLUMNS_JUDGED_BY:][-COLUMNS_JUDGED_BY:]

    def advice(self, error: UserError) -> list[str]:
        """Return the lines to print after the error."""
        if not self.rows:
            return []
        lines = self._shipped_script()
        if lines or not isinstance(error, AmbiguousDataError | InvalidRow):
            return lines
        if isinstance(error, AmbiguousDataError):
            lines += self._question(error)
        if isinstance(error, InvalidRow):
            lines += self._bad_rows()
        if not lines or (isinstance(error, AmbiguousDataError) and error.shows_fields):
            lines += self._fields()
        return lines

    def _try(self, read: Read, options: Options, rows: Sequence[Row]) -> tuple[list[Example], int]:
        """Return the rows' examples, and how many rows are invalid. Raise an error if many are."""
        reader = RowReader(replace(options, skip_invalid=True))
        examples = list(read([replace(self.source, sample=rows)], reader))
        reader.finish()
        invalid = len({reject["where"] for reject in reader.rejects})
        if reader.first_rejection and invalid > max(1, MAX_INVALID_SHARE * len(rows)):
            raise reader.first_rejection
        return [example for example in examples if not example.dropped], invalid

    def _shipped_script(self) -> list[str]:
        sources = self.prep.sources if self.prep else [self.source.name]
        if self.options.transform or self.source.tables or len(sources) > 1:
            return []
        for columns, (title, name) in SCRIPTS.items():
            if self.rows[0].values.keys() >= set(columns):
                script = str(starter_folder() / "data_prep" / name)
                with suppress(UserError):
                    self._try(read_examples, runpy.run_path(script)["OPTIONS"], self.trial_rows)
                    command = shlex.join(["python", script, *sources, "--out", self.out])
                    return [f"This is the layout of {title}, which has a script:", f"  {command}"]
        return []

    def _bad_rows(self) -> list[str]:
        """Count the invalid rows, and offer to skip them, unless they are so many that the layout must be wrong."""
        try:
            _, invalid = self._try(self.read, self.options, self.sample)
        except UserError:
            return []
        count = f"{invalid:,} of the {len(self.sample):,} rows that were tried cannot be read."
        return [f"{count} Correct them, or set them aside:", self._command(replace(self.options, skip_invalid=True))]

    def _question(self, error: AmbiguousDataError) -> list[str]:
        answers = list(self._answers(error, self.options))
        if answers:
            heading, conditions = questions.conditions(answers)
            commands = [self._command(answer.options) for answer in answers]
            return [heading, *chain(*zip(conditions, commands, strict=True))]
        if isinstance(error, UnknownLabelError) and error.responses == 2:
            lines, labels = questions.label_table(self._label_values(error, self.options))
            return [*lines, self._command(replace(self.options, labels=labels))] if lines else []
        return []

    def _answers(self, error: AmbiguousDataError, options: Options, *meanings: str) -> Iterator[questions.Answer]:
        """Yield each answer that reads the rows. One that leads to a second question is split by its answers."""
        suggestions = error.suggestions
        if isinstance(error, UnknownLabelError):
            suggestions = questions.label_readings(error, list(self._label_values(error, options)))
        for suggestion in filter(self._can_be_typed, suggestions):
            changed = suggestion.applied_to(options)
            try:
                examples, _ = self._try(self.read, changed, self.trial_rows)
            except AmbiguousDataError as second:
                further = [] if meanings else list(self._answers(second, changed, suggestion.meaning))
                yield from further or [questions.Answer(changed, [*meanings, suggestion.meaning], [])]
            except UserError:
                continue
            else:
                yield questions.Answer(changed, [*meanings, suggestion.meaning], examples)

    def _label_values(self, error: UnknownLabelError, options: Options) -> dict[str, Row]:
        rows = RowReader(options).read(replace(self.source, sample=self.rows))
        return questions.label_values(error, [row for _, row, _ in rows if not row.fault])

    def _fields(self) -> list[str]:
        lines = [f"The fields of {self.source.name}:", *fields.field_tree(self.rows[:COLUMNS_JUDGED_BY])]
        if self.options.transform:  # Its author has chosen the columns.
            return lines
        summary, suggestions = fields.missing_columns(self.rows[0], self.options)
        lines += summary
        for suggestion in filter(self._can_be_typed, suggestions):
            lines += [f"If {suggestion.meaning}:", self._command(suggestion.applied_to(self.options))]
        source = "data" if self.source.tables else repr(self.source.name)
        return [*lines, TRANSFORM_SCRIPT.format(source=source, out=self.out)]

    def _can_be_typed(self, suggestion: Suggestion) -> bool:
        has_commas = any("," in label for label in suggestion.changes.get("labels", ()))
        is_taken = self.prep is not None or suggestion.changes.keys() <= READING_OPTIONS
        return is_taken and not (has_commas and self.options.from_flags)

    def _command(self, options: Options) -> str:
        """Return the line that tells the user what to type for these options."""
        values = {name: value for name, value in options.non_default().items() if self.prep or name in READING_OPTIONS}
        values.pop("transform", None)
        typed = options.spell_all(values)
        if not options.from_flags:
            return f"  use the options {typed}"
        if not self.prep:
            return f"  add `{typed}`"
        words = ["reward-recipes", "prep", *self.prep.sources, "--out", self.prep.out]
        return f"  {shlex.join(words)} {'--overwrite ' if self.prep.overwrite else ''}{typed}"


def _sample(source: DataSource, reader: RowReader) -> list[Row]:
    """Return the source's first rows, and the one at which `reader` stopped."""
    rows: list[Row] = []
    size = 0
    with suppress(UserError):  # The rows before a fault in the file itself still serve.
        scanned = (row for part in source.parts for row in RowReader(reader.options).scan(part))
        for row in islice(scanned, SAMPLE_ROWS):
            rows.append(row)
            size += len(str(row.original))
            if size > SAMPLE_CHARACTERS:
                break
    if reader.last_row and all(row.where != reader.last_row.where for row in rows):
        rows.append(reader.last_row)
    return rows
