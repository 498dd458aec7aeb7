"""Pairs that share responses: the tokens that are computed, and the speed beside stock TRL's best."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.contenders import Job, ours, stock
from benchmarks.speed import training
from benchmarks.speed.training import Contender
from benchmarks.synthetic import write_training_pairs
from reward_recipes.data import read_pairs
from reward_recipes.tokens.examples import TokenizedExample, tokenize_split, tokens_needed
from reward_recipes.training.steps import Steps, cut_step

STEP = 64
Rows = list[dict[str, Any]]


def compare(job: Job, rows: Rows, ukp: str | None, folder: Path, repeats: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    print("Computed tokens over those needed, in an epoch of steps of 64 pairs:")
    for size in (4, 8):
        split = tokenize_split(as_rankings(rows, size), tokenizer, 4096, "The rankings")
        needed = sum(map(tokens_needed, split.response_groups))
        ratios = [_computed_tokens(split.response_groups, ranks) / needed for ranks in (1, 8)]
        print(f"  {size} responses: {ratios[0]:.2f} on one rank, {ratios[1]:.2f} on 8", flush=True)

    sets = {"rankings of 4": as_rankings(rows, 4)} | ({"UKPConvArg1": read_pairs(ukp)[0]} if ukp else {})
    for name, pairs in sets.items():
        # Both contenders get the first two steps of our shuffled order, so that their gradients are the same.
        steps = iter(Steps(tokenize_split(pairs, tokenizer, 4096, name).response_groups, STEP, seed=0))
        drawn = [pairs[example.row] for _ in range(2) for example in next(steps)["examples"]]
        data = write_training_pairs(folder / name.replace(" ", "_"), drawn)
        ranked = replace(job, pairs=data, global_batch_size=STEP, checkpointing=False)
        peers = [
            Contender(f"stock, grouped, batch {n}", partial(stock, ranked, n, grouped=True), "ours") for n in (1, 4)
        ]
        print(name, flush=True)
        training.compare([Contender("ours", partial(ours, ranked)), *peers], repeats)


def as_rankings(rows: Rows, size: int) -> Rows:
    """Give each prompt the responses of the next few pairs. The lengths are real, and the order means nothing."""
    rankings = []
    for start in range(0, len(rows) - size // 2 + 1, size // 2):
        responses = [row[side] for row in rows[start : start + size // 2] for side in ("chosen", "rejected")]
        prompt = rows[start]["prompt"]
        rankings += [{"prompt": prompt, "chosen": a, "rejected": b} for a, b in combinations(responses, 2) if a != b]
    return rankings


def _computed_tokens(bundles: Sequence[Sequence[TokenizedExample]], ranks: int) -> int:
    rounds = [cut_step(step["examples"], 16384, ranks, True) for step in Steps(bundles, STEP, seed=0)]
    return sum(tokens_needed(batch) for step in rounds for batches in step for batch in batches)
