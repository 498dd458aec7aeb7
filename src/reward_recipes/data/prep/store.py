"""Every example of the sources: a few facts about each in memory, its text in a file, and an account of every row."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from reward_recipes.chat.messages import normalize_messages, normalize_tools, text_of
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import Example, Record, RowReader
from reward_recipes.data.layouts.votes import agreement
from reward_recipes.data.prep import audit, splits
from reward_recipes.data.prep.audit import BenchmarkIndex, Entry
from reward_recipes.data.prepared import SPLITS, ties_of
from reward_recipes.errors import UserError

_MESSAGE_PARTS = ("prompt", "chosen", "rejected", "response")


class ExampleStore:
    def __init__(self, spool: IO[bytes], reader: RowReader, benchmark: BenchmarkIndex | None) -> None:
        self.spool = spool  # the record of each entry, one to a line
        self.reader = reader
        self.benchmark = benchmark
        self.source_names = splits.source_names([source.given for source in reader.sources])
        self.entries: list[Entry] = []
        self.dropped: list[tuple[Sequence[int], str]] = []  # rows that gave no entry, and why
        self.ballots: list[Sequence[float]] = []
        self.columns: dict[str, None] = {}  # of the decided rows, in order
        self.first: Record = {}  # the first of them

    def add(self, example: Example) -> None:
        """Store an example of the source that is being read."""
        if example.votes:
            self.ballots.append(example.votes)
        if example.dropped and not example.is_tie:
            self.dropped.append((example.rows, example.dropped))
            return
        source = self.reader.sources.index(self.reader.source)
        record = example.record
        has_strength = "strength" in record
        for key in record.keys() & _MESSAGE_PARTS:  # as templates expect them, so that any trainer can read the folder
            record[key] = normalize_messages(record[key])
        if "tools" in record:
            record["tools"] = normalize_tools(record["tools"])
        if not example.is_tie:
            _set_margin(record, self.reader.options)
        if example.original and "source" in example.original and self.reader.sources[source].prepared:
            record["source"] = example.original["source"]  # A prepared mix keeps the sources that it names.
        elif len(self.source_names) > 1:
            record["source"] = self.source_names[source]
        if not example.is_tie:
            self.columns |= dict.fromkeys(record)
            self.first = self.first or record
        entry = Entry(example, source, self.benchmark, has_strength)
        if len(entry.responses) == 2 and entry.responses[0] == entry.responses[1]:
            entry.dropped = "identical responses"
        self.entries.append(entry)
        self.spool.write(_line(record))

    def kept(self, ties: bool | None = None) -> list[Entry]:
        """Return the entries that have not been dropped: all, only the ties, or only the others."""
        return [entry for entry in self.entries if not entry.dropped and ties in (None, entry.is_tie)]

    def accounts(self) -> Record:
        """Count rows kept and dropped. A row is kept if any of its examples is; otherwise its first reason counts."""
        drops = self.dropped + self.reader.left_out
        drops += [(entry.rows, entry.dropped) for entry in self.entries if entry.dropped]
        kept_rows = {row for entry in self.kept() for row in entry.rows}
        reasons = {row: reason for rows, reason in reversed(drops) for row in rows if row not in kept_rows}
        assert len(kept_rows) + len(reasons) == self.reader.rows, "a row was neither kept nor dropped"
        dropped = dict(Counter(reasons.values()).most_common())
        for split in SPLITS:
            if not any(entry.split == split for entry in self.kept(ties=False)):
                raise self._empty_split(split, dropped)
        return {
            "rows": {"read": self.reader.rows, "kept": len(kept_rows), "dropped": dropped},
            "examples_dropped": dict(Counter(reason for _, reason in drops).most_common()),
            "dropped_by_strength": audit.by_strength(entry for entry in self.entries if entry.dropped),
        }

    def _empty_split(self, split: str, dropped: dict[str, int]) -> UserError:
        reader = self.reader
        counts = [f"{reader.rows:,} rows read", *(f"{count:,} dropped as {why}" for why, count in dropped.items())]
        if ties := len(self.kept(ties=True)):
            counts.append(f"{ties:,} ties")
        if reader.rejects:
            fix = f"The first invalid row: {reader.rejects[0][1]}"
        elif "split" in reader.read_as.values():
            fix = f"Correct the `split` column, or pass {reader.options.spell('ignore', 'split')} to split by prompt."
        elif audit.LEAK in dropped:
            fix = "Name only the training file, so that validation is split off by prompt."
        else:
            fix = "Each split needs at least one example of its own. Add rows."
        return UserError(f"The {split} split of {reader.sources[0].name} would be empty ({', '.join(counts)}). {fix}")

    def check_labels(self) -> None:
        """Refuse labels that no model could be trained on."""
        entries = self.kept(ties=False)
        options = self.reader.options
        if self.reader.kind == "binary" and len({entry.label for entry in entries}) == 1:
            only, lacking = ("yes", "bad") if entries[0].label else ("no", "good")
            raise UserError(f"Every label is {only}, the first at {entries[0].where}. Add some {lacking} responses.")
        without = [entry for entry in entries if entry.strength is None]
        if self.reader.kind == "pairs" and without and (len(without) < len(entries) or options.margins):
            raise UserError(
                f"{len(without):,} of {len(entries):,} pairs have no strength, the first at {without[0].where}. "
                f"Give them one with {options.spell('default_strength', 1)}, "
                f"or leave out all strengths with {options.spell('no_strength', True)}."
            )

    def contents(self, checks: Record) -> Record:
        """Return what the manifest says of the kept examples. `checks` is the audit so far."""
        decided = self.kept(ties=False)
        parts = [part for part in _MESSAGE_PARTS if part in self.first]
        first = {part: audit.beginning(text_of(self.first[part][-1:], readable=True)) for part in parts}
        contents: Record = {"splits": splits.rows_by_split(decided), "by_strength": audit.by_strength(decided)}
        if self.reader.kind == "pairs":
            contents["ties"] = splits.rows_by_split(self.kept(ties=True))
            checks |= audit.balance(decided)
        elif self.reader.kind == "ratings":
            contents["attributes"] = list(self.reader.attributes)
            contents["negated"] = [name for name, is_negated in self.reader.attributes.items() if is_negated]
        else:
            first["label"] = "yes" if self.first["label"] else "no"
            good = sum(entry.label is True for entry in decided)
            principles = Counter(entry.principle for entry in decided if entry.principle)
            contents["verdicts"] = {"yes": good, "no": len(decided) - good}
            contents["principles"] = dict(principles.most_common(20))
        if provenance := Counter(entry.provenance for entry in decided if entry.provenance):
            contents["provenance"] = dict(provenance.most_common(10))
        if self.ballots:
            checks["votes"] = {"pairs": len(self.ballots), "agreement": agreement(self.ballots)}
        return contents | {"first_example": first, "audit": checks}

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
