"""Scoring beside plain Transformers: RewardBench rows, and many responses to one long prompt."""

import random
import statistics
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.contenders import ON_GPU, check_agreement, now
from reward_recipes import RewardModel
from reward_recipes.data import read_rows
from reward_recipes.evaluation.benchmarks import benchmark_files
from reward_recipes.tokens.encoding import encode
from reward_recipes.tokens.prefixes import packed_length

BATCH, BATCHES, RESPONSES = 8, 6, 16
Conversations = list[list[dict[str, Any]]]


def compare(model: str, rewardbench: str, pairs: list[dict[str, Any]], repeats: int) -> None:
    scorer = RewardModel.load(model, dtype="auto" if ON_GPU else "float32")
    tokenizer = AutoTokenizer.from_pretrained(model)
    plain = AutoModelForSequenceClassification.from_pretrained(model, dtype=scorer.setup.dtype, use_kernels=False)
    plain.to(scorer.device)

    @torch.no_grad()
    def in_batches(conversations: Conversations) -> list[float]:
        rewards = []
        for start in range(0, len(conversations), BATCH):
            batch = tokenizer.apply_chat_template(
                conversations[start : start + BATCH], padding=True, return_tensors="pt"
            )
            rewards += plain(**batch.to(scorer.device), use_cache=False).logits[:, 0].tolist()
        return rewards

    cases = {
        "RewardBench rows, in file order": _benchmark_rows(rewardbench),
        "16 responses, sorted": _one_prompt(pairs),
    }
    for name, conversations in cases.items():
        times: dict[str, list[float]] = {"ours": [], "plain": []}
        for _ in range(repeats):
            rewards = []
            for side, score in (("ours", scorer.score), ("plain", in_batches)):
                start = now()
                rewards.append(score(conversations))
                times[side].append(now() - start)
            check_agreement(name, rewards[0], rewards[1], 0.5 if ON_GPU else 1e-3)
        ids = encode(tokenizer, conversations)
        padded = sum(BATCH * max(map(len, ids[start : start + BATCH])) for start in range(0, len(ids), BATCH))
        spread = ", ".join(
            f"{side} {statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})"
            for side, each in times.items()
        )
        ratio = statistics.median(times["plain"]) / statistics.median(times["ours"])
        print(
            f"{name}: {spread}: {ratio:.2f} times as fast; the ratio of tokens is {padded / packed_length(ids):.2f}",
            flush=True,
        )


def _benchmark_rows(source: str) -> Conversations:
    """Runs of 8 neighbouring rows from across the file. As in the official script, each side is a batch."""
    rows = [row.values for path in benchmark_files(source) for row in read_rows(path)]
    starts = random.Random(0).sample(range(0, len(rows) - BATCH + 1, BATCH), min(BATCHES, len(rows) // BATCH))
    return [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for start in starts
        for side in ("chosen", "rejected")
        for row in rows[start : start + BATCH]
    ]


def _one_prompt(pairs: list[dict[str, Any]]) -> Conversations:
    prompt = max((pair["prompt"] for pair in pairs), key=lambda messages: len(str(messages)))
    responses = [pair["chosen"] for pair in random.Random(0).choices(pairs, k=RESPONSES)]
    return [prompt + response for response in sorted(responses, key=lambda messages: len(str(messages)))]
