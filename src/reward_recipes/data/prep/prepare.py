"""Sources to a prepared folder, with every row accounted for."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from reward_recipes.data.advice.advise import Caller, advising
from reward_recipes.data.advice.spelling import as_keywords
from reward_recipes.data.benchmarks import find_benchmark_files
from reward_recipes.data.files.locate import DataSource, is_path, locate, locate_in_memory
from reward_recipes.data.files.memory import Data
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.layouts.examples import Record
from reward_recipes.data.layouts.intake import Intake
from reward_recipes.data.layouts.kinds import Reader, choose_reader, kind_to_locate, read_examples
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.votes import agreement
from reward_recipes.data.prep import audit, mixes
from reward_recipes.data.prep.contamination import BenchmarkIndex
from reward_recipes.data.prep.ledger import Ledger
from reward_recipes.data.prep.report import Prepared
from reward_recipes.data.prep.splits import assign_splits
from reward_recipes.data.prepared import MANIFEST, describe_folder, read_manifest
from reward_recipes.data.reading import read_prompts
from reward_recipes.errors import UserError
from reward_recipes.storage.outputs import OutputFolder, write_lines

REJECTS = "rejects.jsonl"
PREPARED = OutputFolder(MANIFEST, r"((train|validation)(_ties)?|rejects)\.jsonl|README\.md")
# The manifest names these only where they are set, so that folders from before they existed stay up to date.
_NEWER_OPTIONS = ("encoding", "ignore", "take", "transform", "best", "weigh_prompts")

CountTokens = Callable[[Path], Record]
"""Returns the token counts of the split files in a folder. It is training's code, which data/ cannot import."""


def _pass_keywords(options: Options) -> str:
    return f"pass {as_keywords(options)}"


def prepare(
    sources: "Data | Sequence[Data]",
    out: str | Path,
    options: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    name: str | None = None,
    spell: Callable[[Options], str] = _pass_keywords,
    count_tokens: CountTokens | None = None,
) -> Prepared:
    """Prepare `sources` into `out`. With `reuse`, a result that is up to date is left alone.

    `name` is what reports and model cards call the data, in place of its paths. `spell` writes options as the caller
    would type them, for the advice in an error.
    """
    options, out = options or Options(), Path(out)
    if not reuse:
        PREPARED.check_is_free(out, overwrite)
    typed_names, located = _locate_all(sources, kind_to_locate(options))
    PREPARED.check_inputs(out, (path for source in located for path in source.files))
    benchmark_files = [path for name in options.benchmarks for path in find_benchmark_files(name)[1]]
    inputs = _inputs(located, benchmark_files, options)
    if reuse and not overwrite and _is_current(out, inputs):
        return Prepared(out, read_manifest(out), was_up_to_date=True)

    benchmark_prompts = [prompt for path in benchmark_files for _, prompt in read_prompts(path)]
    benchmark = BenchmarkIndex(benchmark_prompts) if benchmark_files else None
    with PREPARED.writing(out, overwrite) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        intake, ledger = Intake(options), Ledger(spool, options, mixes.source_names(typed_names), benchmark)
        with advising(read_examples, located, options, Caller(typed_names, str(out), spell, takes=None)):
            reader = choose_reader(located, intake)
            for index, source in enumerate(located):
                for example in reader.examples(source, intake):
                    ledger.add(example, index)
            intake.finish()

        findings = {"benchmark": [entry for entry in ledger.kept() if entry.overlap]} if benchmark else {}
        audit.apply(findings, options.drop)  # first, so that validation gets its full share
        how_split = assign_splits(ledger.kept(), options) if ledger.kept() else ""
        findings |= audit.findings(ledger.kept())
        checks = audit.apply(findings, options.drop)
        mixes.take(ledger.kept(), options.take, typed_names, options.seed)
        accounts = ledger.accounts(intake, located[0].name)
        _check_labels(reader.kind, ledger.kept(ties=False), options)
        if not options.margins:
            mixes.level_margins(ledger.kept(ties=False))
        if options.weigh_prompts:
            mixes.weigh_prompts(ledger.kept())

        ledger.write(stage)
        if intake.rejects:
            write_lines(stage / REJECTS, intake.rejects)
        if count_tokens:
            checks["tokens"] = count_tokens(stage)
        manifest = {
            "kind": reader.kind,
            "source": name or " + ".join(source.name for source in located),
            **_contents(reader, ledger),
            "validation": how_split,
            **accounts,
            "audit": checks | _label_audit(reader.kind, ledger),
            **_how_it_was_read(intake, ledger, located),
            "inputs": inputs,
        }
        if len(located) > 1:
            manifest["by_source"] = mixes.by_source(ledger.kept(ties=False), findings, list(ledger.source_names))
        describe_folder(stage, list(ledger.columns), manifest)
    return Prepared(out, read_manifest(out))


def _locate_all(sources: "Data | Sequence[Data]", kind: str | None) -> tuple[list[str], list[DataSource]]:
    """Return what the user calls each source, and the source. A list is a mix, unless it is a list of rows."""
    is_mix = isinstance(sources, list | tuple) and any(map(_is_source, sources[:1]))
    mix = list(sources) if is_mix else [sources]
    names, located = [], []
    for number, source in enumerate(mix, 1):
        if is_path(source) or len(mix) == 1:
            located.append(locate(source, kind))
        else:
            located.append(locate_in_memory(source, kind, f"source {number}"))
        names.append(os.fspath(source) if is_path(source) else located[-1].name)
    return names, located


def _is_source(item: object) -> bool:
    """Whether a list's item is a source, and not a row. A `DatasetDict` is a dict too, but has `column_names`."""
    return not isinstance(item, Mapping) or hasattr(item, "column_names")


def _inputs(sources: list[DataSource], benchmarks: list[Path], options: Options) -> Record:
    """Return everything that the result depends on, as the manifest will give it back."""
    given = {name: value for name, value in asdict(options).items() if value or name not in _NEWER_OPTIONS}
    if options.transform:  # by all of its file, since it may call others. One without a file is never up to date.
        file = Path(getattr(getattr(options.transform, "__code__", None), "co_filename", ""))
        given["transform"] = file_fingerprint(file) if file.is_file() else uuid4().hex
    inputs = {
        "files": [
            {"name": source.name_of(part), "sha256": file_fingerprint(part)}
            for source in sources
            for part in source.parts
        ],
        "benchmarks": list(map(file_fingerprint, benchmarks)),
        "split_like": options.split_like and read_manifest(Path(options.split_like))["fingerprint"],
        "options": given | {"split_like": bool(options.split_like)},
        "reward_recipes": version("reward-recipes"),
    }
    return dict(json.loads(json.dumps(inputs, default=str)))


def _is_current(out: Path, inputs: Record) -> bool:
    try:
        manifest = read_manifest(out)
    except UserError:
        return False
    if "invalid" not in manifest["rows"]["dropped"]:  # then skipping makes no difference
        manifest["inputs"]["options"]["skip_invalid"] = inputs["options"]["skip_invalid"]
    return bool(manifest["inputs"] == inputs)


def _check_labels(kind: str, entries: list[audit.Entry], options: Options) -> None:
    """Refuse labels that no model could be trained on."""
    if kind == "binary" and len({entry.verdict for entry in entries}) == 1:
        only, lacking = ("yes", "bad") if entries[0].verdict else ("no", "good")
        raise UserError(f"Every verdict is {only}, the first at {entries[0].where}. Add some {lacking} responses.")
    without = [entry for entry in entries if entry.strength is None]
    if kind == "pairs" and without and (len(without) < len(entries) or options.margins):
        raise UserError(
            f"{len(without):,} of {len(entries):,} pairs have no strength, the first at {without[0].where}. "
            "Give them one with `--default-strength 1`, or leave out all strengths with `--no-strength`."
        )


def _contents(reader: Reader, ledger: Ledger) -> Record:
    decided = ledger.kept(ties=False)
    contents: Record = {"splits": mixes.rows_by_split(decided), "by_strength": audit.by_strength(decided)}
    if reader.kind == "pairs":
        contents["ties"] = mixes.rows_by_split(ledger.kept(ties=True))
    if reader.kind == "ratings":
        contents["attributes"] = [attribute.name for attribute in reader.attributes]
        contents["negated"] = [attribute.name for attribute in reader.attributes if attribute.lowest_is_best]
    if reader.kind == "binary":
        contents["verdicts"] = {"yes": sum(entry.verdict is True for entry in decided)}
        contents["verdicts"]["no"] = len(decided) - contents["verdicts"]["yes"]
        contents["principles"] = dict(Counter(entry.principle for entry in decided if entry.principle).most_common(20))
    if provenance := Counter(entry.provenance for entry in decided if entry.provenance):
        contents["provenance"] = dict(provenance.most_common(10))
    return contents


def _label_audit(kind: str, ledger: Ledger) -> Record:
    checks = audit.balance(ledger.kept(ties=False)) if kind == "pairs" else {}
    if ledger.ballots:
        checks["votes"] = {"pairs": len(ledger.ballots), "agreement": agreement(ledger.ballots)}
    return checks


def _how_it_was_read(intake: Intake, ledger: Ledger, sources: list[DataSource]) -> Record:
    return {
        "layouts": sorted(intake.layouts),
        "read_as": intake.read_as,
        "first_example": ledger.first,
        "unused_columns": sorted(intake.unused),
        "notes": sorted(intake.notes),
        "unread_files": [name for source in sources for name in source.unread],
    }
