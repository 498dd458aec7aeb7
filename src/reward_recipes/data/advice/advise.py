"""Add to an error from reading what the user needs in order to go on, from a sample of the source's rows."""

import filecmp
import runpy
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from reward_recipes.data.advice import fields, questions
from reward_recipes.data.files.locate import DataSource
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.examples import Example
from reward_recipes.data.layouts.kinds import read_examples
from reward_recipes.data.layouts.labels import UnknownLabelError
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestion
from reward_recipes.data.layouts.row_reader import COLUMNS_JUDGED_BY, RowReader
from reward_recipes.errors import InvalidRow, UserError, shown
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


@dataclass(frozen=True)
class Trial:
    """What comes of reading some rows with some options."""

    options: Options
    meanings: tuple[str, ...] = ()  # what the user says of the data by choosing these options
    error: UserError | None = None  # None unless it gives no example, or many rows are invalid
    examples: list[Example] = field(default_factory=list)
    invalid: int = 0


Caller = list


@contextmanager
def advising(reader: RowReader, read: Read = read_examples, prep: PrepCall | None = None, old=None) -> Iterator[None]:
    """Add advice to an error that `reader` meets in the block. `read` reads a source as the block does."""
    if old:
        reader, read, prep = RowReader(prep, source=read[0]), reader, None
    try:
        yield
    except UserError as error:
        if reader.source is None:
            raise
        advice = Adviser(reader, reader.source, read, prep).advice(error)
        raise UserError("\n".join([str(error), *advice])) from None


class Adviser:
    def __init__(self, reader: RowReader, source: DataSource, read: Read, prep: PrepCall | None) -> None:
        self.options = reader.options
        self.source = source
        self.read = read
        self.prep = prep
        self.sample = _sample(source, reader)
        self.readable = [row for row in self.sample if not row.fault]

    def advice(self, error: UserError) -> list[str]:
        """Return the lines to print after the error."""
        if not self.readable:
            return []
        script = self._shipped_script()
        if script or not isinstance(error, AmbiguousDataError | InvalidRow):
            return script
        question = self._question(error) if isinstance(error, AmbiguousDataError) else []
        if isinstance(error, InvalidRow):
            as_given = self._try(self.options, self.sample)
            if not as_given.error:
                return question + self._skipping(as_given.invalid)
        if isinstance(error, AmbiguousDataError) and error.shows_fields:
            return question + self._fields()
        return question or self._fields()

    def _try(self, options: Options, rows: Sequence[Row], read: Read | None = None) -> Trial:
        reader = RowReader(replace(options, skip_invalid=True))
        try:
            examples = list((read or self.read)([replace(self.source, sample=rows)], reader))
            reader.finish()
        except UserError as error:
            return Trial(options, error=error)
        kept = [example for example in examples if not example.dropped]
        invalid = len({reject["where"] for reject in reader.rejects})
        if invalid > max(1, MAX_INVALID_SHARE * len(rows)) or not kept:
            return Trial(options, error=reader.first_rejection or UserError("Every row would be dropped."))
        return Trial(options, examples=kept, invalid=invalid)

    def _shipped_script(self) -> list[str]:
        sources = self.prep.sources if self.prep else [self.source.name]
        if self.options.transform or self.source.tables or len(sources) > 1:
            return []
        for columns, (title, name) in SCRIPTS.items():
            if self.readable[0].values.keys() >= set(columns):
                script = starter_folder() / "data_prep" / name
                options = runpy.run_path(str(script))["OPTIONS"]
                if not self._try(options, self.readable[:COLUMNS_JUDGED_BY], read_examples).error:
                    local = Path("data_prep", name)
                    path = local if local.is_file() and filecmp.cmp(local, script, shallow=False) else script
                    command = shlex.join(["python", str(path), *sources, "--out", self._out()])
                    return [f"This is the layout of {title}, which has a script:", f"  {command}"]
        return []

    def _skipping(self, invalid: int) -> list[str]:
        count = f"{invalid:,} of the {len(self.sample):,} rows that were tried cannot be read."
        return [f"{count} Correct them, or set them aside:", self._command(replace(self.options, skip_invalid=True))]

    def _question(self, error: AmbiguousDataError) -> list[str]:
        answers = self._answers(error, Trial(self.options))
        if not answers:
            return self._label_table(error) if isinstance(error, UnknownLabelError) else []
        prompt, claims = questions.claims([answer.examples for answer in answers])
        about = f" The example is from the prompt {shown(prompt)}." if prompt else ""
        lines = [f"Only you can say which of these is right.{about}"] if len(answers) > 1 else []
        for answer, claim in zip(answers, claims, strict=True):
            condition = ", and ".join(filter(None, [claim, *answer.meanings])) or "this is what the data means"
            options = replace(answer.options, skip_invalid=self.options.skip_invalid or answer.invalid > 0)
            skipped = " (rows that cannot be read are set aside)" if answer.invalid else ""
            lines += [f"If {condition}{skipped}:", self._command(options)]
        return lines

    def _answers(self, error: AmbiguousDataError, so_far: Trial) -> list[Trial]:
        """Try each answer that the error allows. One that leads to a second question is split by its answers."""
        suggestions = error.suggestions
        rows = self.readable[:COLUMNS_JUDGED_BY] + self.readable[COLUMNS_JUDGED_BY:][-1:]
        if isinstance(error, UnknownLabelError):
            values = self._label_values(error, so_far.options)
            suggestions = questions.label_readings(error, list(values))
            places = {row.where for row in [*rows, *islice(values.values(), COLUMNS_JUDGED_BY)]}
            rows = [row for row in self.readable if row.where in places]
        answers = []
        for suggestion in filter(self._can_be_typed, suggestions):
            trial = self._try(suggestion.applied_to(so_far.options), rows)
            trial = replace(trial, meanings=(*so_far.meanings, suggestion.meaning))
            if isinstance(trial.error, AmbiguousDataError) and suggestion.meaning:
                is_first_question = not so_far.meanings
                answers += (self._answers(trial.error, trial) if is_first_question else []) or [trial]
            elif not trial.error:
                answers.append(trial)
        return answers

    def _label_values(self, error: UnknownLabelError, options: Options) -> dict[str, Row]:
        rows = RowReader(options).read(replace(self.source, sample=self.readable))
        return questions.label_values(error, [row for _, row, _ in rows if not row.fault])

    def _label_table(self, error: UnknownLabelError) -> list[str]:
        table = questions.label_table(error, self._label_values(error, self.options))
        if not table:
            return []
        lines, suggestion = table
        return [*lines, self._command(suggestion.applied_to(self.options))]

    def _fields(self) -> list[str]:
        rows = self.readable[:COLUMNS_JUDGED_BY]
        lines = [f"The fields of {self.source.name}:", *fields.field_tree(rows)]
        if self.options.transform:  # Its author has chosen the columns.
            return lines
        summary, suggestions = fields.missing_columns(rows[0], self.options)
        lines += summary
        if suggestions:
            lines.append("Take the case that fits, and replace the words in capitals by your fields and their values.")
        for suggestion in filter(self._can_be_typed, suggestions):
            lines += [f"If {suggestion.meaning}:", self._command(suggestion.applied_to(self.options))]
        source = "data" if self.source.tables else repr(self.source.name)
        return [*lines, TRANSFORM_SCRIPT.format(source=source, out=self._out())]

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

    def _out(self) -> str:
        return self.prep.out if self.prep else "data/mine"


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
