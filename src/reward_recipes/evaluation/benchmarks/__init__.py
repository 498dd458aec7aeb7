"""The table of benchmarks, and how one is found: by its name, or by the names of its subsets.

`prep` looks for their prompts in training data, and nothing may be tuned on them.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reward_recipes.data.files.locate import locate
from reward_recipes.data.files.rows import Row
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.errors import UserError, suggestion
from reward_recipes.evaluation.benchmarks.base import Benchmark, BinaryLabels, Ratings
from reward_recipes.evaluation.benchmarks.judgebench import JudgeBench
from reward_recipes.evaluation.benchmarks.rewardbench import RewardBench
from reward_recipes.evaluation.benchmarks.rewardbench2 import RewardBench2
from reward_recipes.evaluation.benchmarks.rmbench import RmBench

BENCHMARKS = {benchmark.name: benchmark for benchmark in (RewardBench(), RewardBench2(), RmBench(), JudgeBench())}
USER_DATA = {"pairs": Benchmark(), "binary": BinaryLabels(), "ratings": Ratings()}  # by the kind of its rows
USER_PAIRS = USER_DATA["pairs"]


def named_benchmark(name: str) -> Benchmark:
    if name not in (*BENCHMARKS, "none", USER_PAIRS.name):
        raise UserError(f"There is no benchmark `{name}`. Choose {', '.join(BENCHMARKS)} or none.")
    return BENCHMARKS.get(name, USER_PAIRS)


def recognise(rows: Iterable[Row], needs_text: bool = True) -> Benchmark:
    """Return the benchmark that these rows belong to, by their subsets. Scores of a benchmark may lack its text."""
    # One with a subset column of its own comes first: RM-Bench's rows have RewardBench's `subset` too.
    candidates = sorted(BENCHMARKS.values(), key=lambda benchmark: benchmark.subset_column == "subset")
    subsets: dict[Benchmark, set[str | None]] = defaultdict(set)
    for row in rows:
        for benchmark in candidates:
            if not needs_text or benchmark.subset_column == "subset" or benchmark.columns <= row.values.keys():
                subsets[benchmark].add(benchmark.subset_of(row))
    return next((benchmark for benchmark in candidates if benchmark.recognises(subsets[benchmark])), USER_PAIRS)


def published_as(source: str) -> Benchmark | None:
    """Return the benchmark that `source` is the name or the hub id of."""
    is_local = Path(source).exists()
    for benchmark in BENCHMARKS.values():
        if source == benchmark.name or (source == benchmark.repo_id and not is_local):
            return benchmark
    hint = suggestion(source, BENCHMARKS)
    if hint and "/" not in source and not is_local:
        raise UserError(f"{source} does not exist.{hint}")
    return None


def benchmark_files(source: str) -> list[Path]:
    """Return the files of a benchmark, given by its name, or of any other source of pairs."""
    benchmark = published_as(source)
    return benchmark.download() if benchmark else list(locate(source, "pairs").files)


def pairs_to_tune_on(folder: Path) -> list[dict[str, Any]]:
    """Return a prepared folder's validation pairs, unless they are a benchmark's, whose score tuning would inflate."""
    kind = read_manifest(folder)["kind"]
    if kind != "pairs":
        raise UserError(f"{folder} holds {kind} rows, not pairs. Name a prepared folder of pairs.")
    pairs = load_split(folder, "validation")
    subsets = {pair.get("subset") for pair in pairs}
    for benchmark in BENCHMARKS.values():
        if benchmark.recognises(subsets):
            raise UserError(f"{folder} holds {benchmark.title} rows, which nothing may be tuned on. Name other pairs.")
    return pairs
