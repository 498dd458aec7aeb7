"""Moved to `evaluation.benchmarks`."""

from pathlib import Path

from reward_recipes.evaluation.benchmarks import benchmark_files, pairs_to_tune_on
from reward_recipes.evaluation.benchmarks.rewardbench import PRIOR_SETS

__all__ = ["PRIOR_SETS", "pairs_to_tune_on"]


def find_benchmark_files(source: str) -> tuple[None, list[Path]]:
    return None, benchmark_files(source)
