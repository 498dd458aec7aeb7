"""What a refusal adds to its error: the fields that were found, or the question that only the user can answer."""

import os
import re
import runpy
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, permutations
from typing import Any, NamedTuple

from reward_recipes.chat.messages import text_of
from reward_recipes.data.field_tree import field_tree, missing_columns
from reward_recipes.data.files.locate import DataSource, MemoryTable
from reward_recipes.data.files.rows import Row, display_name, is_blank
from reward_recipes.data.layouts.kinds import read_examples
from reward_recipes.data.layouts.labels import EITHER_SIGN, WORDS, UnknownLabelError, normalize_label, vote_cells
from reward_recipes.data.layouts.options import AmbiguousDataError, Options, Suggestions
from reward_recipes.data.layouts.row_reader import COLUMNS_JUDGED_BY, Example, Record, RowReader
from reward_recipes.data.layouts.sides import response_cells
from reward_recipes.data.layouts.votes import NEITHER
from reward_recipes.errors import InvalidRow, UserError, shown
from reward_recipes.storage.shipped import starter_folder

SAMPLE_ROWS = 3_000
SAMPLE_CHARACTERS = 4_000_000
MAX_INVALID_SHARE = 0.2  # above which the rows are not merely faulty, but misread
MAX_LABELS = 12
MAX_PROMPTS = 50  # among which an example is looked for
_OPPOSITES = {"0": "1", "true": "false", "false": "true", "yes": "no", "no": "yes"}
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

Read = Callable[[RowReader], Iterator[Example]]  # a command's way of reading its sources


class Answer(NamedTuple):
    options: Options
    meanings: list[str]  # what the user says of the data by choosing these options
    records: list[Record]  # the sample, as they read it


@contextmanager
def advising(reader: RowReader, read: Read, out: str | None = None, overwrite: bool = False) -> Iterator[None]:
    """Add advice to an error that `read` meets in the block. Only `prep` has an `out`, and takes every option."""
    try:
        yield
    except UserError as error:
        advice = Adviser(reader, reader.source, read, out, overwrite).advice(error) if reader.source else []
        raise UserError("\n".join([str(error), *advice])) from None


class Adviser:
    """Finds the advice from a sample: the source's first rows, and the one at which the reader stopped."""

    def __init__(self, reader: RowReader, source: DataSource, read: Read, out: str | None, overwrite: bool) -> None:
        self.options = reader.options
        self.source = source
        self.read = read
        self.is_prep = out is not None
        self.out = out or "data/mine"
        self.arguments = [*(each.given for each in reader.sources), "--out", self.out]
        self.arguments += ["--overwrite"] if overwrite else []
        self.may_have_a_script = len(reader.sources) == 1 and source.files and not self.options.transform
        self.sample: list[Row] = []
        size = 0
        with suppress(UserError):  # The rows before a fault in the file itself still serve.
            for row in islice((row for part in source.parts for row in reader.scan(part)), SAMPLE_ROWS):
                self.sample.append(row)
                size += len(str(row.original))
                if size > SAMPLE_CHARACTERS:
                    break
        if reader.last_row and all(row.where != reader.last_row.where for row in self.sample):
            self.sample.append(reader.last_row)
        self.rows = [row for row in self.sample if not row.fault]
        # Options are tried on both ends of the sample, since a sorted file shows only one label at its top.
        self.trial_rows = self.rows[:COLUMNS_JUDGED_BY] + self.rows[COLUMNS_JUDGED_BY:][-COLUMNS_JUDGED_BY:]

    def advice(self, error: UserError) -> list[str]:
        """Return the lines to print after the error."""
        lines = self._shipped_script() if self.rows and self.may_have_a_script else []
        if lines or not self.rows or not isinstance(error, AmbiguousDataError | InvalidRow):
            return lines
        if isinstance(error, AmbiguousDataError):
            lines += self._question(error)
        if isinstance(error, UnknownLabelError) and error.responses == 2 and not lines:
            lines += self._label_table(self._label_values(error, self.options))
        if isinstance(error, InvalidRow):
            with suppress(UserError):  # So many rows are invalid that the layout must be wrong.
                invalid = self._try(self.read, self.options, self.sample)[1]
                lines.append(f"{invalid:,} of the {len(self.sample):,} rows that were tried cannot be read.")
                lines += ["Correct them, or set them aside:", self._command(replace(self.options, skip_invalid=True))]
        if not lines or getattr(error, "shows_fields", False):
            lines += self._fields()
        return lines

    def _reader(self, options: Options, rows: Sequence[Row]) -> RowReader:
        source = replace(self.source, parts={MemoryTable(self.source.name, lambda: rows): None})
        return RowReader([source], replace(options, skip_invalid=True))

    def _try(self, read: Read, options: Options, rows: Sequence[Row]) -> tuple[list[Record], int]:
        """Return the rows' records, and how many rows are invalid. Raise an error if many are."""
        reader = self._reader(options, rows)
        records = [example.record for example in read(reader) if not example.dropped]
        reader.finish()
        invalid = len({row.index for row, _ in reader.rejects})
        if invalid > max(1, MAX_INVALID_SHARE * len(rows)):
            raise reader.rejects[0][1]
        return records, invalid

    def _shipped_script(self) -> list[str]:
        for columns, (title, name) in SCRIPTS.items():
            if self.rows[0].values.keys() >= set(columns):
                script = str(starter_folder() / "data_prep" / name)
                with suppress(UserError):
                    self._try(read_examples, runpy.run_path(script)["OPTIONS"], self.trial_rows)
                    command = shlex.join(["python", script, *self.arguments])
                    return [f"This is the layout of {title}, which has a script:", f"  {command}"]
        return []

    def _question(self, error: AmbiguousDataError) -> list[str]:
        """Give the command for each answer, with an example on which they disagree if there is one."""
        answers = list(self._answers(error, self.options))
        if not answers:
            return []
        lines = ["Only you can say what is right."]
        for prompt in (record["prompt"] for record in answers[0].records[:MAX_PROMPTS]):
            claims = [_claim([record for record in answer.records if record["prompt"] == prompt]) for answer in answers]
            if all(claims) and len(set(claims)) > 1:
                lines[0] += f" The example is from the prompt {shown(text_of(prompt[-1:]))}."
                for answer, claim in zip(answers, claims, strict=True):
                    answer.meanings.insert(0, claim)
                break
        for answer in answers:
            lines += [f"If {', and '.join(answer.meanings)}:", self._command(answer.options)]
        return lines

    def _answers(self, error: AmbiguousDataError, options: Options, *meanings: str) -> Iterator[Answer]:
        """Yield each answer that reads the rows. One that leads to a second question is split by its answers."""
        suggestions = error.suggestions
        if isinstance(error, UnknownLabelError):
            suggestions = _label_readings(error, list(self._label_values(error, options)))
        for meaning, changed in self._applied(suggestions, options):
            try:
                yield Answer(changed, [*meanings, meaning], self._try(self.read, changed, self.trial_rows)[0])
            except AmbiguousDataError as second:
                further = [] if meanings else list(self._answers(second, changed, meaning))
                yield from further or [Answer(changed, [*meanings, meaning], [])]
            except UserError:
                continue

    def _label_values(self, error: UnknownLabelError, options: Options) -> dict[str, Row]:
        """Return each value of the column in question, as it can be typed, with the first row that has it."""
        reader = self._reader(options, self.rows)
        first_seen: dict[str, tuple[str, Row]] = {}
        for row in reader.read(reader.sources[0]):
            cells = [cell for _, cell in vote_cells(row)] if error.are_votes else [row.values.get(error.column)]
            for cell in (cell for cell in cells if not is_blank(cell)):
                word = normalize_label(cell, row.decimal_comma)
                first_seen.setdefault(word, (word if _is_number(word) else display_name(str(cell)), row))
        return dict(first_seen[word] for word in sorted(first_seen))

    def _label_table(self, values: dict[str, Row]) -> list[str]:
        """Show an example of each label, and the option `labels` with a blank for each that is not a known word."""
        if not 2 <= len(values) <= MAX_LABELS or any("," in value for value in values):
            return []
        lines = ["Only you can say what the labels mean. An example of each, with the first response and the second:"]
        for value, row in values.items():
            lines.append(f"  {shown(value)}: {' and '.join(map(shown, response_cells(row).values()))}")
        lines.append(f"Replace each N by a strength: negative if the first wins, 0 for a tie, {NEITHER} for no vote.")
        labels = [f"{value}={'N' if _known_sign(value) is None else _known_sign(value)}" for value in values]
        return [*lines, self._command(replace(self.options, labels=labels))]

    def _fields(self) -> list[str]:
        lines = [f"The fields of {self.source.name}:", *field_tree(self.rows[:COLUMNS_JUDGED_BY])]
        if self.options.transform:  # Its author has chosen the columns.
            return lines
        summary, suggestions = missing_columns(self.rows[0], self.options)
        lines += summary
        for meaning, options in self._applied(suggestions, self.options):
            lines += [f"If {meaning}:", self._command(options)]
        source = repr(self.source.given) if self.source.files else "data"
        return [*lines, TRANSFORM_SCRIPT.format(source=source, out=self.out)]

    def _applied(self, suggestions: Suggestions, options: Options) -> Iterator[tuple[str, Options]]:
        """Yield the meaning and the options of each suggestion that this command can be given."""
        for meaning, changes in suggestions.items():
            has_commas = options.from_flags and any("," in label for label in changes.get("labels", ()))
            if not has_commas and (self.is_prep or changes.keys() <= READING_OPTIONS):
                yield meaning, options.with_suggestion(changes)

    def _command(self, options: Options) -> str:
        """Return the line that tells the user what to type for these options."""
        values = replace(options, transform=None).non_default()
        typed = options.spell_all({name: values[name] for name in values if self.is_prep or name in READING_OPTIONS})
        if not options.from_flags:
            return f"  use the options {typed}"
        return f"  reward-recipes prep {shlex.join(self.arguments)} {typed}" if self.is_prep else f"  add `{typed}`"


def _label_readings(error: UnknownLabelError, values: Sequence[str]) -> Suggestions:
    """Return every way to read these values, where there are only a few."""
    if error.responses > 2:  # The winner is a place.
        countings = [[str(place) for place in range(first, first + error.responses)] for first in (0, 1)]
        fitting = [labels for labels in countings if set(values) <= set(labels)]
        return {f"the first response is number {labels[0]}": {"labels": labels} for labels in fitting}
    sides = [value for value in values if error.responses == 1 or _known_sign(value) not in (0, NEITHER)]
    if len(sides) == 1 and normalize_label(sides[0]) in _OPPOSITES:  # as at the top of a sorted file
        sides.append(_OPPOSITES[normalize_label(sides[0])])
    if len(sides) == 2 or sides == ["1"]:
        orders = list(permutations(sides)) if len(sides) == 2 else [("1", "2"), ("0", "1")]
        meaning = "marks a good response" if error.responses == 1 else "means that the first response wins"
        return {f"{shown(labels[0])} {meaning}": {"labels": labels} for labels in orders}
    if error.responses == 1 or not all(map(_is_number, sides)):
        return {}
    if any(value.startswith("-") for value in sides):
        return EITHER_SIGN
    if all(0 <= float(value) <= 1 for value in sides) and not error.are_votes:
        return {meaning: sign | {"columns": {"probability": error.header}} for meaning, sign in EITHER_SIGN.items()}
    return {}


def _known_sign(value: str) -> int | None:
    if _is_number(value):
        return NEITHER if float(value) == NEITHER else None
    return WORDS.get(normalize_label(value))


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", word))


def _claim(records: list[Record]) -> str:
    if not records:
        return ""
    if "chosen" in records[0]:
        return _is_better(records[0]["chosen"], records[0]["rejected"])
    if isinstance(records[0].get("label"), bool):
        quality = "good" if records[0]["label"] else "bad"
        return f"{shown(text_of(records[0]['response'], readable=True))} is a {quality} response"
    ratings = [name for name, value in records[0].items() if isinstance(value, int | float)]
    if len(ratings) != 1 or len({record[ratings[0]] for record in records}) < 2:
        return ""
    records.sort(key=lambda record: record[ratings[0]])
    return _is_better(records[-1]["response"], records[0]["response"])


def _is_better(*responses: Any) -> str:
    texts = [text_of(response, readable=True) for response in responses]
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071 (by character)
    if shared >= 40:  # which would be all that the message has room for
        texts = [f"...{text[shared - 15 :]}" for text in texts]
    return f"{shown(texts[0])} is better than {shown(texts[1])}"
