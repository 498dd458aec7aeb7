"""What the scripts in data_prep/ share."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from reward_recipes.data.files.locate import hub_files, locate, parse_hub_id
from reward_recipes.data.layouts.options import Options
from reward_recipes.data.layouts.row_reader import Record
from reward_recipes.data.prep.splits import split_by as split_by
from reward_recipes.data.prepared import is_prepared, noun_for
from reward_recipes.errors import UserError
from reward_recipes.prep import PREPARED, prepare
from reward_recipes.storage.outputs import write_lines

TEST_FILES = {"pairs": "test.jsonl", "binary": "test_binary.jsonl"}


def _parse(description: str | None, source: str | Sequence[str], out: str, options: Options) -> argparse.Namespace:
    """Return the command line's `sources`, `out` and `overwrite`, and `options` as its other flags change them."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = [source] if isinstance(source, str) else list(source)
    nargs = "?" if isinstance(source, str) else "*"
    parser.add_argument("source", nargs=nargs, help=f"a file, a folder or `sample` (default: {' '.join(defaults)})")
    if options.benchmarks:
        parser.add_argument("--benchmark", action="append", help=f"in place of {', '.join(options.benchmarks)}")
    parser.add_argument("--out", type=Path, default=Path(out), help=f"the folder to write (default: {out})")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    parser.add_argument("--skip-invalid", action="store_true", help="set bad rows aside in rejects.jsonl")
    arguments = parser.parse_args()
    arguments.sources = [arguments.source] if isinstance(arguments.source, str) else arguments.source or defaults
    benchmarks = getattr(arguments, "benchmark", None) or options.benchmarks
    skip_invalid = options.skip_invalid or arguments.skip_invalid
    arguments.options = replace(options, skip_invalid=skip_invalid, benchmarks=benchmarks)
    return arguments


def run_script(description: str | None, source: str | Sequence[str], out: str, options: Options) -> None:
    """Run a script of data_prep/: read its command line, prepare the data unless it is up to date, and report.

    Args:
        description: The text of `--help`.
        source: The source, or those of a mix, where the command line names none.
        out: The folder to write, where the command line names none.
        options: How to read and prepare the data.
    """
    arguments = _parse(description, source, out, options)
    print(prepare(arguments.sources, arguments.out, arguments.options, arguments.overwrite, reuse=True))


def run_pairs_and_ratings_script(
    description: str | None, source: str, out: str, pairs: Options, ratings: Options
) -> None:
    """Prepare OUT/pairs and, where the source keeps ratings beside its pairs, OUT/ratings."""
    arguments = _parse(description, source, out, pairs)
    pairs_out = arguments.out / "pairs"
    ratings_out = arguments.out / "ratings"
    has_ratings = locate(arguments.sources[0], "ratings").files != locate(arguments.sources[0], "pairs").files
    if not has_ratings and is_prepared(ratings_out):
        PREPARED.check_is_free(ratings_out, arguments.overwrite)
    print(prepare(arguments.sources, pairs_out, arguments.options, arguments.overwrite, reuse=True))
    if has_ratings:
        ratings = replace(ratings, split_like=str(pairs_out), skip_invalid=arguments.options.skip_invalid)
        print(prepare(arguments.sources, ratings_out, ratings, arguments.overwrite, reuse=True))
    elif is_prepared(ratings_out):
        PREPARED.clear(ratings_out)
        with suppress(OSError):  # it stays if the user keeps files there
            ratings_out.rmdir()
        print(f"Removed {ratings_out}: it came from another source, and may train on these validation prompts.")


def run_held_out_script(
    description: str | None, source: str, out: str, name: str, convert: Callable[[str], Mapping[str, Iterable[Record]]]
) -> None:
    """Prepare a set that keeps test rows apart from validation, which is for tuning.

    `convert(source)` returns `pairs`, and perhaps `ratings` and `binary`, whose `split` is train, validation or test.
    Each kind becomes OUT/KIND. The test pairs go to OUT/test.jsonl, and the test labels to OUT/test_binary.jsonl.
    OUT/converted keeps the rows that the report points to.
    """
    arguments = _parse(description, source, out, Options(drop=["duplicates", "contradictions"]))
    for kind, converted in convert(arguments.sources[0]).items():
        rows = list(converted)
        file = arguments.out / "converted" / f"{kind}.jsonl"
        write_lines(file, (row for row in rows if row["split"] != "test"))
        options = replace(arguments.options, kind=kind)
        print(prepare(file, arguments.out / kind, options, arguments.overwrite, reuse=True, name=name))
        if kind in TEST_FILES:
            test = [row for row in rows if row["split"] == "test"]
            file = arguments.out / TEST_FILES[kind]
            write_lines(file, test)
            print(f"Test: {len(test):,} {noun_for(kind)} in {file}. Evaluate on them once, when tuning is done.")


def find_file(source: str, *patterns: str) -> Path:
    """Return `source` if it is a file, or else the first match in that folder or hub data set."""
    folder = Path(source).expanduser()
    if folder.is_file():
        return folder
    if not folder.exists() and (hub_id := parse_hub_id(source)):
        return hub_files(hub_id[0], patterns, hub_id[1])[0]
    if not (matches := [path for pattern in patterns for path in sorted(folder.glob(pattern))]):
        raise UserError(f"There is no {' or '.join(patterns)} in {source}. Name the folder that holds it.")
    return matches[0]
