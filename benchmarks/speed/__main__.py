"""Training and scoring beside stock TRL and plain Transformers, on real pairs, in turn and several times.

python -m benchmarks.speed [--short] [--only PART ...] [--data DIR] [--repeats 3]

--short keeps the pairs, cuts the model to its first three layers, and runs the parts that take a few minutes then. Run
it on idle cores.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.contenders import Job, isolated, ours, stock
from benchmarks.cut_model import MODEL, write_cut_model
from benchmarks.speed import commands, end_to_end, less_work, peers, rankings, scoring, serving, training
from benchmarks.synthetic import write_model, write_prepared, write_training_pairs
from reward_recipes.data import read_pairs
from reward_recipes.errors import exit_on_user_error
from reward_recipes.hardware import GIB
from reward_recipes.tokens.examples import response_groups_of, tokenize_split, tokens_needed
from reward_recipes.training.steps import Steps, cut_step

SHORT_PARTS = ("training", "best", "openrlhf", "rankings", "regression", "justifier", "dpo", "scoring", "balance")
PARTS = (*SHORT_PARTS, "hybrid", "gemma4", "layers", "ethics", "scaling", "serving", "commands")
SHARED = Path("../shared/data")
BATCH = 8
GROUPED = partial(stock, grouped=True)
JUSTIFICATION = "Response 1 is better than Response 2. " + "It answers the question that was asked, and is clear. " * 5


def hybrid(job: Job, folder: Path, repeats: int) -> None:
    """Four random layers of Qwen3.5-0.8B's shape, three of them linear attention, with the other model's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model = isolated(write_model, folder / "hybrid", "Qwen3.5-0.8B", tokenizer=tokenizer, layers=4)
    training.compare(training.beside_peer(replace(job, model=model), GROUPED), repeats)


def dpo(job: Job, name: str, folder: Path, layers: int | None, repeats: int) -> None:
    model = isolated(write_cut_model, name, folder / "policy", layers)
    training.compare(training.beside_peer(replace(job, model=model, method="dpo"), GROUPED), repeats)


def regression(job: Job, rows: list[dict[str, Any]], folder: Path, repeats: int) -> None:
    """Both responses of each pair, as HelpSteer2's ratings have them. The ratings are stand-ins."""
    rated = [
        {"prompt": row["prompt"], "response": row[side], "helpfulness": rating, "split": "train"}
        for row in rows
        for side, rating in (("chosen", 3), ("rejected", 1))
    ]
    unused = {"prompt": "Held out?", "response": "Yes.", "helpfulness": 2, "split": "validation"}
    job = replace(job, pairs=write_prepared(folder / "ratings", [*rated, unused]), global_batch_size=2 * BATCH)
    training.compare(training.beside_peer(replace(job, method="regression"), peers.regression), repeats)


def justifier(job: Job, name: str, rows: list[dict[str, Any]], folder: Path, layers: int | None, repeats: int) -> None:
    """One step's pairs on their verdicts alone, and then with a stand-in justification of 65 tokens."""
    job = replace(job, model=isolated(write_cut_model, name, folder / "judge", layers), method="justifier")
    for kind, more in {"verdicts": {}, "explained": {"justification": JUSTIFICATION, "chosen_position": 1}}.items():
        print(kind, flush=True)
        pairs = write_training_pairs(folder / kind, rows[:BATCH], **more)
        training.compare(training.beside_peer(replace(job, pairs=pairs), peers.justifier), repeats)


def scaling(job: Job, rows: list[dict[str, Any]], folder: Path) -> None:
    """One step's pairs, once and ten times over, so that both runs have the same lengths."""
    for times in (1, 10):
        pairs = write_training_pairs(folder / f"times{times}", rows[:BATCH] * times)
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
            for step in Steps(response_groups_of(examples), size, seed=0, drop_last=True, epoch=epoch):
                rounds, shares = cut_step(step["examples"], 16384, ranks, True), step["examples"]
                waited += sum(max(map(tokens_needed, batches)) for batches in rounds)
                dealt += max(tokens_needed(shares[rank::ranks]) for rank in range(ranks))
                total += sum(tokens_needed(batch) for batches in rounds for batch in batches)
        if total:
            print(f"{ranks:5}{size:14}{waited * ranks / total:6.2f}{dealt * ranks / total:16.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = SHARED / "helpsteer2" / "preference_690.jsonl.gz", SHARED / "rewardbench" / "filtered.jsonl.gz"
    parser.add_argument("--data", default=str(shared[0]) if shared[0].exists() else "data/helpsteer2/pairs")
    parser.add_argument("--rewardbench", default=str(shared[1]) if shared[1].exists() else "rewardbench")
    parser.add_argument("--ethics", default=str(SHARED / "ethics") if (SHARED / "ethics").exists() else None)
    ukp = SHARED / "ukpconvarg1" / "pairs.jsonl.gz"
    parser.add_argument("--ukp", default=str(ukp) if ukp.exists() else None, help="a file of UKPConvArg1's pairs")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--pairs", type=int, default=24, help=f"a multiple of {BATCH}")
    parser.add_argument("--repeats", type=int, help="default: 3, or 1 with --short")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    options = parser.parse_args()
    repeats = options.repeats or (1 if options.short else 3)
    parts = options.only or (SHORT_PARTS if options.short else PARTS)
    layers = 3 if options.short else None

    rows, _ = read_pairs(options.data, "train" if Path(options.data).is_dir() else None)
    if options.pairs % BATCH or not 0 < options.pairs <= len(rows):
        parser.error(f"--pairs must be a multiple of {BATCH}, and {options.data} has {len(rows)}.")
    drawn = random.Random(0).sample(rows, options.pairs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = isolated(write_cut_model, options.model, folder / "model", layers, head=True)
        job = Job(model, write_training_pairs(folder / "pairs", drawn), BATCH)
        work: dict[str, Callable[[], object]] = {
            "training": partial(training.compare, training.checkpointed(job), repeats),
            "best": partial(training.compare, training.best(job), repeats),
            "openrlhf": partial(training.compare, training.beside_openrlhf(job), repeats),
            "rankings": partial(rankings.compare, job, rows, options.ukp, folder, repeats),
            "regression": partial(regression, job, drawn, folder, repeats),
            "justifier": partial(justifier, job, options.model, drawn, folder, layers, repeats),
            "hybrid": partial(hybrid, job, folder, repeats),
            "gemma4": partial(less_work.gemma4, job, folder, repeats),
            "layers": lambda: print(less_work.top_layers(job, AutoConfig.from_pretrained(model).num_hidden_layers)),
            "commands": partial(commands.compare, [100, 3000], folder),
            "dpo": partial(dpo, job, options.model, folder, layers, repeats),
            "ethics": partial(end_to_end.compare, options.model, options.ethics, folder / "ethics"),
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
