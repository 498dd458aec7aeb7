"""`prepare`: sources to a prepared folder, with every row accounted for."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

from reward_recipes.data.advice import advising
from reward_recipes.data.files.locate import Data, DataSource, locate
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.layouts.kinds import read_examples
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import Record, RowReader
from reward_recipes.data.prep import audit, splits
from reward_recipes.data.prep.report import Prepared
from reward_recipes.data.prep.store import ExampleStore
from reward_recipes.data.prepared import FORMAT_VERSION, MANIFEST, describe_folder, read_manifest
from reward_recipes.data.reading import read_prompts
from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks import benchmark_files
from reward_recipes.storage.outputs import OutputFolder, read_versioned, write_lines

PREPARED = OutputFolder(MANIFEST, r"((train|validation)(_ties)?|rejects)\.jsonl|README\.md")


def prepare(
    sources: "Data | Sequence[Data]",
    out: str | Path,
    options: Options | None = None,
    overwrite: bool = False,
    reuse: bool = False,
    name: str | None = None,
    **keywords: Any,
) -> Prepared:
    """Turn preferences, ratings or binary labels into a folder to train on, as `reward-recipes prep` does.

    Args:
        sources: A file, a folder, a hub id, a `Dataset`, a `DatasetDict`, a `DataFrame` or a list of dicts.
            A list of several of these is a mix.
        out: The folder to write.
        options: How to read, split and audit the data.
        overwrite: Replace an earlier result in `out`.
        reuse: Leave a result alone if it was made from the same rows and options.
        name: What reports and model cards call the data, in place of its paths.
        **keywords: Fields of `data.Options`, such as `columns` or `validation_share`. They override `options`.

    Returns:
        The prepared folder. It prints as the report, and serves as a path: `train(recipe, dataset=prepared)`.

    Raises:
        UserError: If the data cannot be read, or can be read in several ways. The message says how to go on.
    """
    options = (options or Options()).updated(keywords)
    out = Path(out)
    if not reuse:
        PREPARED.check_is_free(out, overwrite)
    located = _locate_all(sources, options.wanted_kind)
    PREPARED.check_inputs(out, (path for source in located for path in source.files))
    benchmarks = [path for name in options.benchmarks for path in benchmark_files(name)]
    if options.split_like:
        read_manifest(Path(options.split_like))  # which refuses a wrong folder before the long read
    if reuse and not overwrite:
        prepare_elsewhere = partial(prepare, sources, options=options)
        if _is_current(out, _inputs(located, benchmarks, options), prepare_elsewhere):
            return Prepared(out, read_manifest(out), was_up_to_date=True)
    if options.tokenizer:
        from reward_recipes.tokens import counts  # It imports torch.

        tokenizer = counts.load_tokenizer(str(options.tokenizer))

    index = audit.BenchmarkIndex(prompt for path in benchmarks for _, prompt in read_prompts(path))
    with PREPARED.writing(out, overwrite) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        reader = RowReader(located, options)
        store = ExampleStore(spool, reader, index if benchmarks else None)
        with advising(reader, read_examples, str(out), overwrite):
            for example in read_examples(reader):
                store.add(example)
            reader.finish()
        manifest: Record = {"kind": reader.kind, "source": name or " + ".join(map(_credit, located))}
        manifest |= _split_and_audit(store, options)
        store.write(stage)
        if reader.rejects:
            rejects = ({"where": row.where, "reason": str(error), "row": row.original} for row, error in reader.rejects)
            write_lines(stage / "rejects.jsonl", rejects)
        if options.tokenizer:
            manifest["audit"]["tokens"] = counts.count_tokens(stage, tokenizer, options.max_length)
        manifest |= {
            "layouts": sorted(reader.layouts),
            "read_as": reader.read_as,
            "unused_columns": sorted(reader.unused),
            "notes": sorted(reader.notes),
            "unread_files": [name for source in located for name in source.unread],
            "inputs": _inputs(located, benchmarks, options),
        }
        describe_folder(stage, list(store.columns), manifest)
    return Prepared(out, read_manifest(out))


def _split_and_audit(store: ExampleStore, options: Options) -> Record:
    """Decide what becomes of each example, and return what the manifest says of that."""
    findings = {"benchmark": [entry for entry in store.kept() if entry.overlap]} if store.benchmark else {}
    audit.apply(findings, options.drop)  # first, so that validation gets its full share
    how_split = splits.assign_splits(store.kept(), options) if store.kept() else ""
    findings |= audit.findings(store.kept())
    checks = audit.apply(findings, options.drop)
    splits.take(store.kept(), [source.given for source in store.reader.sources], options)
    accounts = store.accounts()
    store.check_labels()
    if not options.margins:
        splits.level_margins(store.kept(ties=False))
    if options.weigh_prompts:
        splits.weigh_prompts(store.kept())
    if len(store.source_names) > 1:
        accounts["by_source"] = splits.by_source(store.kept(ties=False), findings, store.source_names)
    return {**store.contents(checks), "validation": how_split, **accounts}


def _locate_all(sources: Any, kind: str | None) -> list[DataSource]:
    """A list is a mix, unless it is a list of rows. A `DatasetDict` is a dict as a row is, but has `column_names`."""
    first = sources[0] if isinstance(sources, list | tuple) and sources else {}
    if isinstance(first, Mapping) and not hasattr(first, "column_names"):
        return [locate(sources, kind)]
    return [locate(source, kind, f"source {number}") for number, source in enumerate(sources, 1)]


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
    files = []
    for source in sources:
        for part in source.parts:
            name = part.relative_to(source.folder).as_posix() if source.folder and isinstance(part, Path) else part.name
            files.append({"name": name, "sha256": file_fingerprint(part)})
    inputs = {
        "files": files,
        "benchmarks": list(map(file_fingerprint, benchmarks)),
        "split_like": options.split_like and read_manifest(Path(options.split_like))["fingerprint"],
        "options": values | {"split_like": bool(options.split_like)},
        "reward_recipes": version("reward-recipes"),
    }
    return dict(json.loads(json.dumps(inputs, default=str)))


def _is_current(out: Path, inputs: Record, prepare_elsewhere: Callable[[str], Prepared]) -> bool:
    try:
        manifest = read_manifest(out)
    except UserError:
        return False
    if manifest["inputs"]["reward_recipes"] != inputs["reward_recipes"]:  # that release may have misread the source
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as folder:
            return bool(prepare_elsewhere(folder).manifest["fingerprint"] == manifest["fingerprint"])
    if "invalid" not in manifest["rows"]["dropped"]:  # then skipping makes no difference
        manifest["inputs"]["options"]["skip_invalid"] = inputs["options"]["skip_invalid"]
    return bool(manifest["inputs"] == inputs)
