"""Training and scoring beside stock TRL and plain Transformers, on real pairs, in turn and several times.

python -m benchmarks.cpu [--short] [--only training scaling scoring serving balance] [--data DIR] [--repeats 3]

--short keeps the pairs, cuts the model to its first three layers, and leaves out scaling and serving. Run it on idle
cores.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from benchmarks import scoring, serving
from benchmarks.contenders import ON_GPU, Job, Result, check_agreement, isolated, matrix_product_peak, ours, stock
from benchmarks.synthetic import write_prepared
from reward_recipes.data import read_pairs
from reward_recipes.errors import exit_on_user_error
from reward_recipes.hardware import GIB
from reward_recipes.modeling.examples import tokenize_split, tokens_needed
from reward_recipes.training.steps import Steps, cut_step

PARTS = ("training", "scaling", "scoring", "serving", "balance")
SHARED = Path("../shared/data")
BATCH = 8
LOSS_TOLERANCE = 0.1 if ON_GPU else 1e-3


def training(job: Job, repeats: int) -> None:
    runs: dict[str, Callable[[], Result]] = {
        "ours": partial(isolated, ours, job),
        "stock, batch 8": partial(isolated, stock, job),
        "stock, batch 1": partial(isolated, stock, job, 1, grouped=True),
        "stock, grouped, batch 2": partial(isolated, stock, job, 2, grouped=True),
        "ours, no checkpointing": partial(isolated, ours, replace(job, checkpointing=False)),
    }
    results: dict[str, list[Result]] = {name: [] for name in runs}
    distance = peak = 0.0
    for repeat in range(repeats):
        # A round takes a quarter of an hour even so. The last two, which no target names, run once.
        for name, run in list(runs.items())[: 3 if repeat else None]:
            peak = max(peak, matrix_product_peak())  # a shared machine has slow spells
            results[name].append(result := run())
            distance = max(distance, check_agreement(name, result.losses, results["ours"][0].losses, LOSS_TOLERANCE))
            print(f"  round {repeat + 1}, {name}: {result.seconds:.1f} s, {result.peak / GIB:.2f} GiB", flush=True)
    work, own_time = results["ours"][0].plan, _median(results["ours"])
    print(f"The losses agree to {distance:.1e}. The measured matrix-product peak is {peak / 1e9:.0f} GFLOP/s.")
    print(f"{'':26}pairs/s (least to most)  time/ours  peak GiB  planned  tokens needed  of peak")
    for name, each in results.items():
        rates, seconds = [work["pairs"] / result.seconds for result in each], _median(each)
        planned = f"{sum(each[0].plan['terms'].values()) / GIB:.2f}" if each[0].plan else ""
        print(
            f"{name:26}{work['pairs'] / seconds:7.3f} ({min(rates):.3f} to {max(rates):.3f}){seconds / own_time:10.2f}"
            f"{max(result.peak for result in each) / GIB:10.2f}{planned:>9}{work['needed'] / each[0].tokens:15.0%}"
            f"{work['flops'] / seconds / peak:9.0%}"
        )


def scaling(job: Job, rows: list[dict[str, Any]], folder: Path) -> None:
    """One step's pairs, once and ten times over, so that both runs have the same lengths."""
    for times in (1, 10):
        pairs = _prepare(folder / f"times{times}", rows[:BATCH] * times)
        result = isolated(ours, replace(job, pairs=pairs))
        count = result.plan["pairs"]
        print(f"{count:4} pairs: {result.seconds / count:.3f} s a pair, {result.peak / GIB:.2f} GiB", flush=True)


def balance(model: str, rows: list[dict[str, Any]]) -> None:
    """Arithmetic on the real lengths: the busiest rank's tokens over the mean, when a round waits for its slowest."""
    examples = tokenize_split(rows, AutoTokenizer.from_pretrained(model), 4096, "The data").examples
    print("ranks  pairs a step  ours  dealt in order")
    for ranks, size in ((8, 64), (32, 64), (64, 64), (32, 256), (64, 256)):
        waited = dealt = total = 0
        for epoch in range(10):
            for step in Steps(examples, size, seed=0, drop_last=True, epoch=epoch):
                rounds, shares = cut_step(step["examples"], 16384, ranks, True), step["examples"]
                waited += sum(max(map(tokens_needed, batches)) for batches in rounds)
                dealt += max(tokens_needed(shares[rank::ranks]) for rank in range(ranks))
                total += sum(tokens_needed(batch) for batches in rounds for batch in batches)
        if total:
            print(f"{ranks:5}{size:14}{waited * ranks / total:6.2f}{dealt * ranks / total:16.2f}")


def _median(results: Sequence[Result]) -> float:
    return statistics.median(result.seconds for result in results)


def _prepare(folder: Path, rows: list[dict[str, Any]]) -> Path:
    columns = ("prompt", "chosen", "rejected")
    train = [
        {name: row[name] for name in columns} | {"strength": row.get("strength", 1), "split": "train"} for row in rows
    ]
    unused = {"prompt": "Held out?", "chosen": "Yes.", "rejected": "No.", "strength": 1, "split": "validation"}
    return write_prepared(folder, [*train, unused])


def _write_model(name: str, folder: Path, layers: int | None) -> str:
    """With a head, so that every contender starts from the same one."""
    torch.manual_seed(0)
    logging.set_verbosity_error()  # it would list the new head and the layers left out
    shape = {"num_hidden_layers": layers} if layers else {}
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = SHARED / "helpsteer2" / "preference_690.jsonl.gz", SHARED / "rewardbench" / "filtered.jsonl.gz"
    parser.add_argument("--data", default=str(shared[0]) if shared[0].exists() else "data/helpsteer2/pairs")
    parser.add_argument("--rewardbench", default=str(shared[1]) if shared[1].exists() else "rewardbench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=24, help=f"a multiple of {BATCH}")
    parser.add_argument("--repeats", type=int, help="default: 3, or 1 with --short")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    options = parser.parse_args()
    repeats = options.repeats or (1 if options.short else 3)
    parts = options.only or [part for part in PARTS if not (options.short and part in ("scaling", "serving"))]

    rows, _ = read_pairs(options.data, "train" if Path(options.data).is_dir() else None)
    if options.pairs % BATCH or not 0 < options.pairs <= len(rows):
        parser.error(f"--pairs must be a multiple of {BATCH}, and {options.data} has {len(rows)}.")
    drawn = random.Random(0).sample(rows, options.pairs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = isolated(_write_model, options.model, folder / "model", 3 if options.short else None)
        job = Job(model, _prepare(folder / "pairs", drawn), BATCH)
        work: dict[str, Callable[[], None]] = {
            "training": partial(training, job, repeats),
            "scaling": partial(scaling, job, drawn, folder),
            "scoring": partial(scoring.compare, model, options.rewardbench, rows, repeats),
            "serving": partial(serving.compare, model, random.Random(0).sample(rows, len(rows)), repeats),
            "balance": partial(balance, model, rows),
        }
        print(f"{options.model}{', first 3 layers' * options.short}, {torch.get_num_threads()} threads")
        for part in parts:
            print(f"\n{part}", flush=True)
            work[part]()


if __name__ == "__main__":
    with exit_on_user_error():
        main()
