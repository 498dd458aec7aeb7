"""Every example of the sources: a few facts about each in memory, its text in a file, and an account of every row."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from reward_recipes.chat.messages import text_of
from reward_recipes.chat.spellings import normalize_messages, normalize_tools
from reward_recipes.data.layouts.examples import Example, Record
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import RowReader
from reward_recipes.data.prep import audit
from reward_recipes.data.prep.audit import BenchmarkIndex, Entry
from reward_recipes.data.prepared import SPLITS, ties_of
from reward_recipes.errors import UserError

_MESSAGE_PARTS = ("prompt", "chosen", "rejected", "response")


@dataclass
class ExampleStore:
    spool: IO[bytes]  # the record of each entry, one to a line
    options: Options
    source_names: Sequence[str]
    benchmark: BenchmarkIndex | None
    entries: list[Entry] = field(default_factory=list)
    dropped: list[tuple[Sequence[int], str]] = field(default_factory=list)  # rows that gave no entry, and why
    ballots: list[Sequence[float]] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)  # of the decided rows, in order
    first: dict[str, str] = field(default_factory=dict)  # the beginning of each part of the first example

    def add(self, example: Example, source: int, is_prepared: bool) -> None:
        """Store an example of source number `source`. The rows of a prepared mix keep the sources that they name."""
        if example.votes:
            self.ballots.append(example.votes)
        if example.dropped and not example.is_tie:
            self.dropped.append((example.rows, example.dropped))
            return
        record = example.record
        has_source_strength = "strength" in record
        _normalize(record)
        if not example.is_tie:
            _set_margin(record, self.options)
        if is_prepared and example.original and "source" in example.original:
            record["source"] = example.original["source"]
        elif len(self.source_names) > 1:
            record["source"] = self.source_names[source]
        if not example.is_tie:
            self.columns |= dict.fromkeys(record)
            self.first = self.first or _beginnings(record)
        entry = audit.entry_for(example, source, self.benchmark, has_source_strength)
        if len(entry.responses) == 2 and entry.responses[0] == entry.responses[1]:
            entry.dropped = "identical responses"
        self.entries.append(entry)
        self.spool.write(_line(record))

    def kept(self, ties: bool | None = None) -> list[Entry]:
        """Return the entries that have not been dropped: all, only the ties, or only the others."""
        return [entry for entry in self.entries if not entry.dropped and ties in (None, entry.is_tie)]

    def accounts(self, reader: RowReader, name: str) -> Record:
        """Count rows kept and dropped. A row is kept if any of its examples is; otherwise its first reason counts."""
        drops = self.dropped + [([row], reason) for row, reason in reader.left_out.items()]
        drops += [(entry.rows, entry.dropped) for entry in self.entries if entry.dropped]
        kept_rows = {row for entry in self.kept() for row in entry.rows}
        reasons = {row: reason for rows, reason in reversed(drops) for row in rows if row not in kept_rows}
        assert len(kept_rows) + len(reasons) == reader.rows, "a row was neither kept nor dropped"
        dropped = dict(Counter(reasons.values()).most_common())
        for split in SPLITS:
            if not any(entry.split == split for entry in self.kept(ties=False)):
                raise self._empty_split(f"The {split} split of {name}", reader, dropped)
        return {
            "rows": {"read": reader.rows, "kept": len(kept_rows), "dropped": dropped},
            "examples_dropped": dict(Counter(reason for _, reason in drops).most_common()),
            "dropped_by_strength": audit.by_strength(entry for entry in self.entries if entry.dropped),
        }

    def _empty_split(self, subject: str, reader: RowReader, dropped: dict[str, int]) -> UserError:
        counts = [f"{reader.rows:,} rows read", *(f"{count:,} dropped as {why}" for why, count in dropped.items())]
        if ties := len(self.kept(ties=True)):
            counts.append(f"{ties:,} ties")
        if reader.rejects:
            fix = f"The first invalid row: {reader.rejects[0]['reason']}"
        elif "split" in reader.read_as.values():
            fix = f"Correct the `split` column, or pass {self.options.spell('ignore', 'split')} to split by prompt."
        elif audit.LEAK in dropped:
            fix = "Name only the training file, so that validation is split off by prompt."
        else:
            fix = "Each split needs at least one example of its own. Add rows."
        return UserError(f"{subject} would be empty ({', '.join(counts)}). {fix}")

    def write(self, folder: Path) -> None:
        """Write each kept record into its split's file. A number that any row has, every row gets."""
        if any(entry.weight != 1 for entry in self.kept()):
            self.columns["weight"] = None
        defaults = {name: 1.0 for name in ("probability", "weight") if name in self.columns}
        for_ties = {"strength": 0, "margin": 0.0} if "margin" in self.columns else {}
        self.spool.seek(0)
        with ExitStack() as stack:
            files: dict[str, IO[bytes]] = {}
            for entry, line in zip(self.entries, self.spool, strict=True):
                if entry.dropped or not entry.split:
                    continue
                if defaults or entry.is_tie or entry.margin_scale != 1:
                    line = _line(_completed(json.loads(line), entry, defaults | (for_ties if entry.is_tie else {})))
                name = ties_of(entry.split) if entry.is_tie else entry.split
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.jsonl").open("wb"))
                files[name].write(line * entry.copies)


def _completed(record: Record, entry: Entry, defaults: Record) -> Record:
    record |= {name: value for name, value in defaults.items() if name not in record}
    if entry.weight != 1:
        record["weight"] = round(record["weight"] * entry.weight, 9)
    if entry.margin_scale != 1 and "margin" in record:
        record["margin"] = round(record["margin"] * entry.margin_scale, 9)
    return record


def _line(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def _beginnings(record: Record) -> dict[str, str]:
    parts = [part for part in _MESSAGE_PARTS if part in record]
    texts = {part: audit.beginning(text_of(record[part][-1:], readable=True)) for part in parts}
    if isinstance(record.get("label"), bool):
        texts["label"] = "yes" if record["label"] else "no"
    return texts


def _normalize(record: Record) -> None:
    """Put the messages in the form that templates expect, so that any trainer can read the folder."""
    for key in record.keys() & _MESSAGE_PARTS:
        record[key] = normalize_messages(record[key])
    if "tools" in record:
        record["tools"] = normalize_tools(record["tools"])


def _set_margin(record: Record, options: Options) -> None:
    if options.no_strength:
        record.pop("strength", None)
        record.pop("margin", None)
    elif options.default_strength and "strength" not in record:
        record |= {"strength": options.default_strength, "margin": float(options.default_strength)}
    if options.margins and "strength" in record:
        if record["strength"] not in options.margins:
            raise UserError(f"{options.spell('margins')} has no entry for strength {record['strength']:g}. Add one.")
        record["margin"] = float(options.margins[record["strength"]])
