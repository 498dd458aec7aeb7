"""Sources to a prepared folder, with every row accounted for."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

from reward_recipes.data.advice.advise import PrepCall, advising
from reward_recipes.data.files.locate import DataSource, is_path, locate, locate_in_memory
from reward_recipes.data.files.memory import Data
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.layouts.examples import Record
from reward_recipes.data.layouts.kinds import ExampleReader, choose_reader, kind_to_locate
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import RowReader
from reward_recipes.data.layouts.votes import agreement
from reward_recipes.data.prep import audit, splits
from reward_recipes.data.prep.audit import BenchmarkIndex
from reward_recipes.data.prep.report import Prepared
from reward_recipes.data.prep.store import ExampleStore
from reward_recipes.data.prepared import FORMAT_VERSION, MANIFEST, describe_folder, read_manifest
from reward_recipes.data.reading import read_prompts
from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks import benchmark_files
from reward_recipes.storage.outputs import OutputFolder, read_versioned, write_lines

REJECTS = "rejects.jsonl"
PREPARED = OutputFolder(MANIFEST, r"((train|validation)(_ties)?|rejects)\.jsonl|README\.md")

CountTokens = Callable[[Path], Record]
"""Returns the token counts of the split files in a folder. It is training's code, which data/ cannot import."""


def prepare(
    sources: "Data | Sequence[Data]",
    out: str | Path,
    options: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    name: str | None = None,
    count_tokens: CountTokens | None = None,
) -> Prepared:
    """Prepare `sources` into `out`. `reward_recipes.prepare` describes the arguments."""
    options = options or Options()
    out = Path(out)
    if not reuse:
        PREPARED.check_is_free(out, overwrite)
    typed_names, located = _locate_all(sources, kind_to_locate(options))
    PREPARED.check_inputs(out, (path for source in located for path in source.files))
    benchmark_paths = [path for name in options.benchmarks for path in benchmark_files(name)]
    if options.split_like:
        read_manifest(Path(options.split_like))  # which refuses a wrong folder before the long read
    if reuse and not overwrite and _is_current(out, _inputs(located, benchmark_paths, options)):
        return Prepared(out, read_manifest(out), was_up_to_date=True)

    benchmark_prompts = [prompt for path in benchmark_paths for _, prompt in read_prompts(path)]
    benchmark = BenchmarkIndex(benchmark_prompts) if benchmark_paths else None
    with PREPARED.writing(out, overwrite) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        reader = RowReader(options)
        store = ExampleStore(spool, options, splits.source_names(typed_names), benchmark)
        with advising(reader, prep=PrepCall(typed_names, str(out), overwrite)):
            example_reader = choose_reader(located, reader)
            for index, source in enumerate(located):
                for example in example_reader.examples(source, reader):
                    store.add(example, index, is_prepared=bool(source.prepared))
            reader.finish()

        findings = {"benchmark": [entry for entry in store.kept() if entry.overlap]} if benchmark else {}
        audit.apply(findings, options.drop)  # first, so that validation gets its full share
        how_split = splits.assign_splits(store.kept(), options) if store.kept() else ""
        findings |= audit.findings(store.kept())
        checks = audit.apply(findings, options.drop)
        splits.take(store.kept(), typed_names, options)
        accounts = store.accounts(reader, located[0].name)
        _check_labels(example_reader.kind, store.kept(ties=False), options)
        if not options.margins:
            splits.level_margins(store.kept(ties=False))
        if options.weigh_prompts:
            splits.weigh_prompts(store.kept())

        store.write(stage)
        if reader.rejects:
            write_lines(stage / REJECTS, reader.rejects)
        if count_tokens:
            checks["tokens"] = count_tokens(stage)
        manifest = {
            "kind": example_reader.kind,
            "source": name or " + ".join(map(_credit, located)),
            **_contents(example_reader, store),
            "validation": how_split,
            **accounts,
            "audit": checks | _label_audit(example_reader.kind, store),
            **_how_it_was_read(reader, store, located),
            "inputs": _inputs(located, benchmark_paths, options),
        }
        if len(located) > 1:
            manifest["by_source"] = splits.by_source(store.kept(ties=False), findings, list(store.source_names))
        describe_folder(stage, list(store.columns), manifest)
    return Prepared(out, read_manifest(out))


def _locate_all(sources: Any, kind: str | None) -> tuple[list[str], list[DataSource]]:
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


def _credit(source: DataSource) -> str:
    """Return the source's name. That of a prepared folder includes what it was made from, whose licences apply."""
    if source.prepared:
        with suppress(UserError):  # The manifest may be another program's.
            return f"{source.name} ({read_versioned(source.prepared / MANIFEST, FORMAT_VERSION).get('source')})"
    return source.name


def _inputs(sources: list[DataSource], benchmarks: list[Path], options: Options) -> Record:
    """Return everything that the result depends on, as the manifest will give it back."""
    values = options.as_dict()
    if options.transform:  # by all of its file, since it may call others. One without a file is never up to date.
        file = Path(getattr(getattr(options.transform, "__code__", None), "co_filename", ""))
        values["transform"] = file_fingerprint(file) if file.is_file() else uuid4().hex
    inputs = {
        "files": [
            {"name": source.name_of(part), "sha256": file_fingerprint(part)}
            for source in sources
            for part in source.parts
        ],
        "benchmarks": list(map(file_fingerprint, benchmarks)),
        "split_like": options.split_like and read_manifest(Path(options.split_like))["fingerprint"],
        "options": values | {"split_like": bool(options.split_like)},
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
    if kind == "binary" and len({entry.label for entry in entries}) == 1:
        only, lacking = ("yes", "bad") if entries[0].label else ("no", "good")
        raise UserError(f"Every label is {only}, the first at {entries[0].where}. Add some {lacking} responses.")
    without = [entry for entry in entries if entry.strength is None]
    if kind == "pairs" and without and (len(without) < len(entries) or options.margins):
        raise UserError(
            f"{len(without):,} of {len(entries):,} pairs have no strength, the first at {without[0].where}. "
            f"Give them one with {options.spell('default_strength', 1)}, "
            f"or leave out all strengths with {options.spell('no_strength', True)}."
        )


def _contents(example_reader: ExampleReader, store: ExampleStore) -> Record:
    decided = store.kept(ties=False)
    contents: Record = {"splits": splits.rows_by_split(decided), "by_strength": audit.by_strength(decided)}
    if example_reader.kind == "pairs":
        contents["ties"] = splits.rows_by_split(store.kept(ties=True))
    if example_reader.kind == "ratings":
        contents["attributes"] = [attribute.name for attribute in example_reader.attributes]
        contents["negated"] = [attribute.name for attribute in example_reader.attributes if attribute.lowest_is_best]
    if example_reader.kind == "binary":
        contents["verdicts"] = {"yes": sum(entry.label is True for entry in decided)}
        contents["verdicts"]["no"] = len(decided) - contents["verdicts"]["yes"]
        contents["principles"] = dict(Counter(entry.principle for entry in decided if entry.principle).most_common(20))
    if provenance := Counter(entry.provenance for entry in decided if entry.provenance):
        contents["provenance"] = dict(provenance.most_common(10))
    return contents


def _label_audit(kind: str, store: ExampleStore) -> Record:
    checks = audit.balance(store.kept(ties=False)) if kind == "pairs" else {}
    if store.ballots:
        checks["votes"] = {"pairs": len(store.ballots), "agreement": agreement(store.ballots)}
    return checks


def _how_it_was_read(reader: RowReader, store: ExampleStore, sources: list[DataSource]) -> Record:
    return {
        "layouts": sorted(reader.layouts),
        "read_as": reader.read_as,
        "first_example": store.first,
        "unused_columns": sorted(reader.unused),
        "notes": sorted(reader.notes),
        "unread_files": [name for source in sources for name in source.unread],
    }
