"""The time and memory that two ranks on Linux need to get from prepared pairs to a plan: at first, and on a rerun.

python -m benchmarks.speed.large_start_up [--pairs 100000] [--model NAME]

The pairs have HelpSteer2's size. A rank's memory is counted beyond that of the same start on 100 pairs: what it
holds alone once it has its plan, and its resident peak. The second includes pages of the mapped file, of which a node
has one copy.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.contenders import Job, isolated, peak_memory, plan_of, recipe_for
from benchmarks.synthetic import write_source
from reward_recipes.methods import method_for
from reward_recipes.prep import prepare
from reward_recipes.tokens import cache as token_cache
from reward_recipes.training.saving.run_folder import Run

RANKS = 2


class Start(NamedTuple):
    seconds: float
    cpu_seconds: float
    own_bytes: int
    peak_bytes: int


def rank(model: str, pairs: Path) -> Start:
    """Importing the libraries is not timed."""
    token_cache.HF_HOME = str(pairs.parent)
    start, cpu_start = time.perf_counter(), time.process_time()
    recipe = recipe_for(Job(model, pairs, 64), str(pairs.parent / "run"))
    plan = plan_of(recipe)
    assert plan.inputs is not None
    assert Run(method_for(plan.recipe), plan, plan.inputs).record
    memory = psutil.Process().memory_info()
    return Start(
        time.perf_counter() - start, time.process_time() - cpu_start, memory.rss - memory.shared, peak_memory()
    )


def start_ranks(model: str, pairs: Path) -> list[Start]:
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return list(pool.map(rank, [model] * RANKS, [pairs] * RANKS))


def write_pairs(folder: Path, count: int) -> Path:
    write_source(source := folder / f"{count}.jsonl", count)
    prepare([source], folder / str(count))
    return folder / str(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        idle = start_ranks(options.model, write_pairs(Path(name), 100))[0]
        for count in (options.pairs // 10, options.pairs):
            pairs = isolated(write_pairs, Path(name), count)
            for start in ("first start", "rerun"):
                for number, each in enumerate(start_ranks(options.model, pairs)):
                    print(
                        f"{count:>9,} pairs, {start}, rank {number}: {each.seconds:.1f} s, {each.cpu_seconds:.1f} s of "
                        f"CPU, {(each.own_bytes - idle.own_bytes) / 1e6:.0f} MB of its own, "
                        f"{(each.peak_bytes - idle.peak_bytes) / 1e6:.0f} MB resident at the peak",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
