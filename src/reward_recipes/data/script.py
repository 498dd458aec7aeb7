"""What the scripts in data_prep/ share."""

import argparse
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from reward_recipes.data.locations import locate
from reward_recipes.data.options import Options
from reward_recipes.data.preparation import PREPARED, prepare
from reward_recipes.data.prepared import is_prepared


@dataclass(frozen=True)
class Arguments:
    source: str
    out: Path
    overwrite: bool
    options: Options


def _parse(description: str | None, source: str, out: str, options: Options) -> Arguments:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", default=source, help=f"a file, a folder or `sample` (default: {source})")
    parser.add_argument("--out", type=Path, default=Path(out), help=f"the folder to write (default: {out})")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    parser.add_argument("--skip-invalid", action="store_true", help="set bad rows aside in rejects.jsonl")
    given = parser.parse_args()
    options = replace(options, skip_invalid=options.skip_invalid or given.skip_invalid)
    return Arguments(given.source or source, given.out, given.overwrite, options)


def run_script(description: str | None, source: str, out: str, options: Options) -> None:
    """Prepare `source` into `out`, unless the command line names others or the result is up to date."""
    given = _parse(description, source, out, options)
    print(prepare([given.source], given.out, given.options, given.overwrite, reuse=True))


def run_pairs_and_ratings_script(
    description: str | None, source: str, out: str, pairs: Options, ratings: Options
) -> None:
    """Prepare OUT/pairs and, where the source keeps ratings beside its pairs, OUT/ratings."""
    given = _parse(description, source, out, pairs)
    pairs_out, ratings_out = given.out / "pairs", given.out / "ratings"
    has_ratings = locate(given.source, "ratings").files != locate(given.source, "pairs").files
    if not has_ratings and is_prepared(ratings_out):
        PREPARED.check_is_free(ratings_out, given.overwrite)
    print(prepare([given.source], pairs_out, given.options, given.overwrite, reuse=True))
    if has_ratings:
        ratings = replace(ratings, split_like=str(pairs_out), skip_invalid=given.options.skip_invalid)
        print(prepare([given.source], ratings_out, ratings, given.overwrite, reuse=True))
    elif is_prepared(ratings_out):
        PREPARED.clear(ratings_out)
        with suppress(OSError):  # it stays if the user keeps files there
            ratings_out.rmdir()
        print(f"Removed {ratings_out}: it came from another source, and may train on these validation prompts.")
