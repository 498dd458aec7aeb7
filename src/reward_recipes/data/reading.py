"""What the commands other than `prep` read: one type of row to score, and prompts to answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reward_recipes.chat.messages import Message, text_of
from reward_recipes.data.advice import Read, advising
from reward_recipes.data.files.locate import Data, locate
from reward_recipes.data.files.read import read_rows
from reward_recipes.data.files.rows import Row, numbered, parsed, standardised
from reward_recipes.data.layouts import cells
from reward_recipes.data.layouts.kinds import read_examples
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.pairs import PairReader, has_preference, holds_pairs
from reward_recipes.data.layouts.row_reader import Example, Record, RowReader
from reward_recipes.data.layouts.sides import read_comparison, response_cells, response_in
from reward_recipes.data.layouts.votes import TIE
from reward_recipes.data.prepared import SPLITS, noun_for, open_split, open_ties, read_manifest
from reward_recipes.errors import InvalidRow, UserError, warn
from reward_recipes.storage.hashing import json_hash

Messages = list[Message]
_COPIED = ("subset", "source", "tools", "principle", "strength", "justification")  # from a record to its item


@dataclass(frozen=True, eq=False)
class Item:
    """A prompt and its responses, as `eval`, `probe` and `score` take them.

    A pair has one response on each side, and some benchmarks have several. Responses that are not ranked, such as one
    with a `label` or `ratings`, stand in `chosen`.
    """

    id: str
    where: str
    prompt: Messages
    chosen: list[Messages]
    rejected: list[Messages]
    subset: str | None = None
    source: str | None = None  # in a mix
    tools: list[dict[str, Any]] | None = None
    principle: str | None = None
    rubric: Any = None
    strength: float | None = None
    justification: str | None = None
    is_tie: bool = False  # whether people called the two sides equal
    label: bool | None = None
    ratings: dict[str, float] | None = None
    is_list: bool = False  # whether the source gives a list of responses without labels, however short
    columns: Record = field(default_factory=dict)  # what `score` writes again, beside the rewards
    digest: str | None = None  # a hash of what the model is shown, whichever file or format it came from

    def __post_init__(self) -> None:
        if self.digest is None and self.has_text:
            principle = [self.principle] if self.principle else []
            digest = json_hash([self.prompt, self.chosen, self.rejected, self.tools, *principle])
            object.__setattr__(self, "digest", digest)

    @property
    def has_text(self) -> bool:
        """Scores from elsewhere may come without it. Each of their responses is then an empty list."""
        return any(self.chosen)

    @property
    def kind(self) -> str:
        """What a labelled item is: `pairs`, `binary` or `ratings`."""
        if self.rejected:
            return "pairs"
        return "ratings" if self.label is None else "binary"

    @property
    def conversations(self) -> list[Messages]:
        return [self.prompt + response for response in self.chosen + self.rejected]


class ItemReader:
    """Reads a file, a folder, a hub id, prepared data or data in memory, again and again, and holds no rows."""

    def __init__(self, data: Data, split: str | None = None, options: Options | None = None, kind: str | None = None):
        """Without `kind`, the data shows whether it holds pairs, binary labels or ratings."""
        if split not in (None, *SPLITS, "all"):
            raise UserError(f"There is no split `{split}`. Choose train, validation or all.")
        options = options or Options()
        self.split = split
        self.options = replace(options, kind=kind) if kind else options
        self.source = locate(data, self.options.wanted_kind)
        self.kind = kind
        self.attributes: Sequence[str] = ()  # of ratings
        self.is_quiet = False  # whether what there is to say about the source has been said
        if folder := self.source.prepared:
            if options.non_default():
                raise UserError(f"{folder} is prepared already, so options for reading have no effect. Remove them.")
            manifest = read_manifest(folder)
            if kind not in (None, manifest["kind"]):
                fix = " Name prepared pairs, or make some with `prep --pairs-from`." if kind == "pairs" else ""
                raise UserError(f"{folder} holds {noun_for(manifest['kind'])}, and not {noun_for(str(kind))}.{fix}")
            self.attributes = manifest.get("attributes", [])

    def labelled(self) -> tuple[list[Item], dict[str, int]]:
        """Return the labelled items, with any ties last, and how many have no winner or label, for each reason.

        Without a `split`, a single table gives all its rows, and any other source its validation rows if it has some.
        """
        split = self.split or ("validation" if self.source.prepared else None)
        examples = list(self._examples(split, self._labelled_examples))
        has_splits = self.source.folder or any(self.source.parts.values())
        if not split and has_splits:
            examples = [example for example in examples if example.split == "validation"] or examples
        kept = [example for example in examples if not example.dropped]
        dropped = Counter(example.dropped for example in examples if example.dropped)
        if not kept:
            reasons = "".join(f" Dropped as {reason}: {count}." for reason, count in dropped.items())
            where = f" in its {split} split" if split else ""
            raise UserError(f"{self.source.name} has no {noun_for(self.kind or 'pairs')}{where}.{reasons}")
        kept += [example for example in examples if example.is_tie]
        return [self._item(example, position, example.record) for position, example in enumerate(kept)], dict(dropped)

    def __iter__(self) -> Iterator[Item]:
        """Yield what `score` takes: pairs with a winner, single responses, or several responses without labels."""
        dropped = Counter[str]()
        is_quiet = self.is_quiet
        for position, example in enumerate(self._examples(self.split, self._examples_to_score)):
            if example.dropped:
                dropped[example.dropped] += 1
            elif self.source.prepared:
                yield self._item(example, position, example.record | {"split": example.split})
            else:
                yield self._item(example, position, _columns(example))
        if not is_quiet and not self.source.prepared:
            for reason, count in dropped.items():
                warn(f"Left out {count:,} rows that make no pair: {reason}.")

    def _examples(self, split: str | None, read: Read) -> Iterator[Example]:
        splits = SPLITS if split in (None, "all") else (str(split),)
        if folder := self.source.prepared:
            for name in splits:
                for rows, dropped in ((open_split(folder, name), None), (open_ties(folder, name), TIE)):
                    for number, record in enumerate(rows, 1):
                        where = f"{folder / rows.name}.jsonl, row {number}"
                        yield Example([number], record, dropped, name, where=where)
            return
        reader = RowReader([self.source], self.options)
        with advising(reader, read):
            yield from (example for example in read(reader) if (example.split or "train") in splits)
            reader.finish()
        if reader.rejects:
            reader.notes.add(f"Skipped {len(reader.rejects):,} invalid rows. The first: {reader.rejects[0][1]}")
        for note in () if self.is_quiet else sorted(reader.notes):
            warn(note)
        self.is_quiet = True

    def _labelled_examples(self, reader: RowReader) -> Iterator[Example]:
        yield from read_examples(reader)
        self.kind = reader.kind
        self.attributes = list(reader.attributes)
        if unused := ", ".join(map(repr, sorted(reader.unused))):
            reader.notes.add(f"Columns of {self.source.name} that are not used: {unused}.")

    def _examples_to_score(self, reader: RowReader) -> Iterator[Example]:
        """A row with one finished conversation is scored as that, whatever else it holds, unless `kind` is pairs."""
        (source,) = reader.sources
        rows = reader.first_rows(source)
        has_several = bool(rows) and holds_pairs(rows[0]) and not cells.holds_one_response(rows[0])
        is_labelled = has_several and (reader.options.order or any(map(has_preference, rows)))
        if self.kind == "pairs" or is_labelled:
            return PairReader(reader).examples(source)

        def read(row: Row) -> list[Example]:
            record = _several_responses(row, reader) if has_several else _one_response(row, reader)
            return [Example.of(row, record | {"tools": cells.tools_of(row), "principle": row.text("principle")})]

        return (example for example in reader.examples(source, read) if not example.dropped)

    def _item(self, example: Example, position: int, columns: Record) -> Item:
        record = example.record
        is_pair = "chosen" in record
        ratings = {name: record[name] for name in self.attributes if record.get(name) is not None}
        rubric = (example.original or record).get("rubric")
        return Item(
            id=str(record.get("id") or position),
            where=example.where,
            prompt=record["prompt"],
            chosen=record.get("responses") or [record["chosen" if is_pair else "response"]],
            rejected=[record["rejected"]] if is_pair else [],
            rubric=parsed(rubric) or rubric or None,
            is_tie=example.is_tie,
            label=None if self.attributes else record.get("label"),
            ratings=ratings if self.attributes else None,
            is_list="responses" in record,
            columns=columns,
            **{name: record.get(name) for name in _COPIED},
        )


def _one_response(row: Row, reader: RowReader) -> Record:
    prompt, response = cells.exchange_of(row)
    reader.account(row, ["response" if "response" in row.values else "messages", "principle"], decides_winner=False)
    return {"prompt": prompt, "response": response}


def _several_responses(row: Row, reader: RowReader) -> Record:
    responses = response_cells(row)
    while len(responses) > 2 and "responses" not in row.values and not row.has(list(responses)[-1]):
        responses.popitem()  # Rows of a table may have fewer responses than columns.
    if not responses:
        raise InvalidRow(f"{row.where}: there is no response. Add one, or remove the row.")
    comparison = read_comparison(row, responses, reader.options)
    if comparison.base.dropped:
        raise InvalidRow(f"{row.where}: {comparison.base.dropped}. Give responses to one prompt.")
    reader.account(row, ["responses", *responses, "principle"], decides_winner=False)
    return {"prompt": comparison.base.record["prompt"], "responses": comparison.sides}


def _columns(example: Example) -> Record:
    """A pair that is not in `chosen` and `rejected` already is put into them, and its row kept as `source_row`."""
    split = {"split": example.split} if example.split else {}
    if example.original and ("chosen" not in example.record or example.position is None):
        return example.original
    return example.record | split | {"source_row": example.original}


def read_pairs(
    source: Data, split: str | None = None, options: Options | None = None
) -> tuple[list[Record], dict[str, int]]:
    """Read the pairs that have a winner, in order and in the form that `prep` stores.

    Args:
        source: A file, a folder, a hub id, prepared data, or data in memory.
        split: `train`, `validation` or `all`. By default a single table gives all its rows, and any other source its
            validation rows if it has some.
        options: How to read the rows, as for `prep`.

    Returns:
        The pairs, and how many were left out for each reason, such as ties.
    """
    items, dropped = ItemReader(source, split, options, "pairs").labelled()
    return [item.columns for item in items if not item.is_tie], dropped


def read_prompts(path: Path) -> Iterator[tuple[Record, list[Message]]]:
    """Yield each row as it was read, and its prompt. A full conversation gives what precedes its last answer."""
    for row in read_rows(path):
        row = standardised(row, {})
        yield row.original, _prompt_to_answer(row)


def read_candidates(path: Path, answered: bool) -> Iterator[tuple[Row, list[Message], list[list[Message]]]]:
    """Yield each row, its prompt and, if `answered`, its `response`, numbered responses or list of them."""
    for row in read_rows(path):
        row = standardised(row, {"responses": "candidates"} if "candidates" in row.values else {})
        if row.has("tools"):
            raise row.invalid("tools", "tools are not passed on here. Remove the row, or rank it with `score`.")
        if not answered:
            yield row, _prompt_to_answer(row), []
            continue
        responses = [(name, row.values[name]) for name in numbered(row, "response") if row.has(name)]
        responses += [("responses", item) for item in row.items("responses")] if "responses" in row.values else []
        if responses:
            sides = [cells.as_messages(response_in(cell), "assistant", row.at(name)) for name, cell in responses]
            yield row, *cells.separated(row, _prompt_to_answer(row), sides)
        else:
            prompt, response = cells.exchange_of(row)
            yield row, prompt, [response]


def _prompt_to_answer(row: Row) -> list[Message]:
    if "prompt" not in row.values:
        raise UserError(f"{cells.no_such_columns(row, '`prompt` or `messages`')} Rename the prompt's column.")
    prompt = cells.prompt_of(row)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    if not text_of(prompt).strip():
        raise row.invalid("prompt", "it is empty. Fill it in, or remove the row.")
    return prompt
