"""Sources to a prepared folder, with every row accounted for."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import IO

from reward_recipes.data import audit
from reward_recipes.data.audit import Entry
from reward_recipes.data.examples import Example, Intake, Record
from reward_recipes.data.files import file_fingerprint
from reward_recipes.data.locations import DataSource, locate
from reward_recipes.data.options import Options
from reward_recipes.data.pairs import holds_pairs, pair_examples
from reward_recipes.data.prepared import MANIFEST, SPLITS, describe_folder, read_manifest
from reward_recipes.data.ratings import find_attributes, pairs_from_ratings, rating_examples
from reward_recipes.data.report import report
from reward_recipes.data.rows import InvalidRow, normalize_column_name
from reward_recipes.data.spellings import normalize_messages, normalize_tools
from reward_recipes.data.splits import assign_splits
from reward_recipes.data.votes import agreement
from reward_recipes.errors import UserError, suggestion
from reward_recipes.outputs import OutputFolder

REJECTS = "rejects.jsonl"
_ONLY_FOR_PAIRS = ("margins", "default_strength", "no_strength")
PREPARED = OutputFolder(MANIFEST, r"(train|validation|rejects)\.jsonl|README\.md")


@dataclass
class _Ledger:
    entries: list[Entry] = field(default_factory=list)  # one for each line of the spool
    dropped: list[tuple[Sequence[int], str]] = field(default_factory=list)  # rows and reason
    ballots: list[Sequence[float]] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)


def prepare(
    sources: Sequence[str | Path],
    out: Path,
    options: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
) -> str:
    """Prepare `sources` into `out`, and return the report. With `reuse`, a result that is up to date is left alone."""
    options = options or Options()
    if not reuse:
        PREPARED.check_is_free(out, overwrite)
    source_kind = "ratings" if options.pairs_from or options.attributes else options.kind
    located = [locate(source, source_kind) for source in sources]
    PREPARED.check_inputs(out, (path for source in located for path in source.files))
    benchmarks = [path for name in options.benchmarks for path in audit.benchmark_files(name)]
    inputs = _inputs(located, benchmarks, options)
    if reuse and not overwrite and _is_current(out, inputs):
        return f"{out} is up to date."
    tokenizer = options.tokenizer and audit.load_tokenizer(options.tokenizer)
    with PREPARED.writing(out, overwrite) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        kind = _kind(located, options)
        attributes = find_attributes(located, options) if kind == "ratings" or options.pairs_from else []
        intake = Intake(options)
        ledger = _read(located, intake, attributes, spool)
        kept = [entry for entry in ledger.entries if not entry.dropped]
        how = assign_splits(kept, options) if kept else ""
        checks = _audit(kept, audit.benchmark_prompts(benchmarks) if benchmarks else None, options)
        kept = [entry for entry in kept if not entry.dropped]
        accounts = _accounts(ledger, intake, kept, located)
        if kind == "pairs":
            _check_strengths(kept, options)
            checks |= audit.balance(kept)
        if ledger.ballots:
            checks["votes"] = {"pairs": len(ledger.ballots), "agreement": agreement(ledger.ballots)}
        _write(stage, spool, ledger.entries)
        if intake.rejects:
            (stage / REJECTS).write_text("".join(json.dumps(row) + "\n" for row in intake.rejects), encoding="utf-8")
        if tokenizer:
            checks["tokens"] = audit.token_lengths(stage, tokenizer, options.max_length)
        manifest = {
            "kind": kind,
            "source": " + ".join(source.name for source in located),
            **({"attributes": attributes} if kind == "ratings" else {}),
            "splits": {split: sum(entry.split == split for entry in kept) for split in SPLITS},
            "validation": how,
            **accounts,
            "by_strength": audit.by_strength(kept),
            "audit": checks,
            "unused_columns": sorted(intake.unused),
            "unread_files": [name for source in located for name in source.unread],
            "inputs": inputs,
        }
        describe_folder(stage, list(ledger.columns), manifest)
    return report(manifest, out)


def _inputs(sources: list[DataSource], benchmarks: list[Path], options: Options) -> Record:
    """Return everything that the result depends on, as the manifest will give it back."""
    # Left out unless it is set, so that folders which were prepared before the option existed stay up to date.
    given = {name: value for name, value in asdict(options).items() if value or name != "encoding"}
    inputs = {
        "files": [
            {"name": path.relative_to(source.root).as_posix(), "sha256": file_fingerprint(path)}
            for source in sources
            for path in source.files
        ],
        "benchmarks": list(map(file_fingerprint, benchmarks)),
        "split_like": options.split_like and read_manifest(Path(options.split_like))["fingerprint"],
        "options": given | {"split_like": bool(options.split_like)},
        "reward_recipes": version("reward-recipes"),
    }
    return dict(json.loads(json.dumps(inputs)))


def _is_current(out: Path, inputs: Record) -> bool:
    try:
        return read_manifest(out).get("inputs") == inputs
    except UserError:
        return False


def _kind(sources: list[DataSource], options: Options) -> str:
    kind = options.kind or ("pairs" if options.pairs_from else "ratings" if options.attributes else None)
    if kind is None:
        rows = (row for _, row, _ in Intake(options).read(sources[0]) if not row.fault)
        first = next(rows, None)
        kind = "ratings" if first and "response" in first.values and not holds_pairs(first) else "pairs"
    unusable = [name for name in _ONLY_FOR_PAIRS if getattr(options, name)] if kind == "ratings" else []
    if kind == "pairs" and options.attributes:
        unusable = ["attributes"]
    if unusable:
        raise UserError(f"--{unusable[0].replace('_', '-')} has no effect on {kind}. Leave it out.")
    return kind


def _examples(source: DataSource, intake: Intake, attributes: list[str]) -> Iterator[Example]:
    if not attributes:
        return pair_examples(source, intake)
    ratings = rating_examples(source, intake, attributes)
    return pairs_from_ratings(ratings, attributes[0]) if intake.options.pairs_from else ratings


def _read(sources: list[DataSource], intake: Intake, attributes: list[str], spool: IO[bytes]) -> _Ledger:
    ledger = _Ledger()
    try:
        for index, source in enumerate(sources):
            for example in _examples(source, intake, attributes):
                if example.votes:
                    ledger.ballots.append(example.votes)
                if example.dropped:
                    ledger.dropped.append((example.rows, example.dropped))
                    continue
                _set_margin(example.record, intake.options)
                _normalize(example.record)
                entry = audit.entry_for(example, index)
                if len(entry.content) == 3 and entry.content[1] == entry.content[2]:
                    entry.dropped = "identical responses"
                ledger.entries.append(entry)
                ledger.columns |= dict.fromkeys(example.record)
                spool.write(json.dumps(example.record, ensure_ascii=False).encode() + b"\n")
    except InvalidRow as error:
        raise UserError(f"{error}\nTo set such rows aside in {REJECTS} and go on, pass --skip-invalid.") from None
    for ours, theirs in intake.options.columns.items():
        if theirs and (name := normalize_column_name(theirs)) not in intake.columns:
            raise UserError(f"--column {ours}={theirs}: there is no such column.{suggestion(name, intake.columns)}")
    for name in ("labels", "positive", "order"):
        if getattr(intake.options, name) and name not in intake.applied and not intake.rejects:
            raise UserError(f"--{name} has no effect: no column of this data calls for it. Leave it out.")
    return ledger


def _normalize(record: Record) -> None:
    """Write the form that templates expect, so that any trainer can read the folder."""
    for key in record.keys() & {"prompt", "chosen", "rejected", "response"}:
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
            raise UserError(f"--margins has no entry for strength {record['strength']:g}. Give one for each strength.")
        record["margin"] = float(options.margins[record["strength"]])


def _check_strengths(pairs: list[Entry], options: Options) -> None:
    without = [pair for pair in pairs if pair.strength is None]
    if without and (len(without) < len(pairs) or options.margins):
        raise UserError(
            f"{len(without):,} of {len(pairs):,} pairs have no strength, the first at {without[0].where}. "
            "Give them one with --default-strength 1, or leave out all strengths with --no-strength."
        )


def _audit(entries: list[Entry], benchmark: set[bytes] | None, options: Options) -> Record:
    checks: Record = {}
    for name, flagged in audit.findings(entries, benchmark).items():
        checks[name] = {
            "examples": len(flagged),
            "prompts": len({entry.prompt for entry in flagged}),
            "first": [entry.where for entry in flagged[:5]],
            "dropped": name in options.drop,
        }
        for entry in flagged if name in options.drop else ():
            entry.dropped = entry.dropped or name
    return checks


def _accounts(ledger: _Ledger, intake: Intake, kept: list[Entry], sources: list[DataSource]) -> Record:
    """Count rows kept and dropped. A row is kept if any of its examples is; otherwise its first reason counts."""
    drops = ledger.dropped + [(entry.rows, entry.dropped) for entry in ledger.entries if entry.dropped]
    kept_rows = {row for entry in kept for row in entry.rows}
    reasons = {row: reason for rows, reason in reversed(drops) for row in rows if row not in kept_rows}
    assert len(kept_rows) + len(reasons) == intake.rows, "a row was neither kept nor dropped"
    dropped = dict(Counter(reasons.values()).most_common())
    if empty := [split for split in SPLITS if not any(entry.split == split for entry in kept)]:
        counts = "".join(f", {count:,} dropped as {reason}" for reason, count in dropped.items())
        fix = "Each split needs at least one prompt of its own: add rows, or check the `split` column."
        raise UserError(
            f"The {empty[0]} split of {sources[0].name} would be empty ({intake.rows:,} rows read{counts}). "
            + (f"The first invalid row: {intake.rejects[0]['reason']}" if intake.rejects else fix)
        )
    return {
        "rows": {"read": intake.rows, "kept": len(kept_rows), "dropped": dropped},
        "examples_dropped": dict(Counter(reason for _, reason in drops).most_common()),
        "dropped_by_strength": audit.by_strength(entry for entry in ledger.entries if entry.dropped),
    }


def _write(stage: Path, spool: IO[bytes], entries: list[Entry]) -> None:
    spool.seek(0)
    with ExitStack() as stack:
        files = {split: stack.enter_context((stage / f"{split}.jsonl").open("wb")) for split in SPLITS}
        for entry, line in zip(entries, spool, strict=True):
            if entry.split and not entry.dropped:
                files[entry.split].write(line)
