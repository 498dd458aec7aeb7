"""Scoring beside plain Transformers at its best: RewardBench rows, and groups of responses to one long prompt.

python -m benchmarks.speed.scoring [--model MODEL | --shape 1B] [--data PAIRS] [--rewardbench ROWS] [--repeats 3]

It runs on a GPU in bf16 if there is one, and otherwise in float32, timed in CPU seconds. Plain Transformers gets its
conversations sorted by length, with and without reusing each prompt's cache, at whichever batch size proves fastest.
With --shape the model and the texts are random ones of real sizes, so nothing is downloaded.
"""

import argparse
import copy
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.contenders import ON_GPU, check_agreement, now
from benchmarks.cut_model import MODEL, write_cut_model
from benchmarks.synthetic import SHAPES, write_model, write_pairs
from reward_recipes import RewardModel
from reward_recipes.compat import use_onednn_on_amd
from reward_recipes.data import read_pairs, read_rows
from reward_recipes.evaluation.benchmarks import benchmark_files
from reward_recipes.packing.budget import group_by
from reward_recipes.tokens.encoding import encode
from reward_recipes.tokens.prefixes import common_prefix, packed_length

RESPONSES = 16
ROWS = 1000 if ON_GPU else 24
GROUPS = 32 if ON_GPU else 1
BATCH_SIZES = (4, 8, 16, 32, 64) if ON_GPU else (1, 2, 4, 8)
clock = now if ON_GPU else time.process_time
Conversations = list[list[dict[str, Any]]]
Contender = Callable[[Conversations], list[float]]


class Plain:
    """What a careful user of Transformers would write. Its rewards stay on the device until the end."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, use_kernels=False).to(device)
        if not ON_GPU:
            use_onednn_on_amd(self.model)  # as we do, so that the ratio does not depend on the CPU's maker

    @torch.inference_mode()
    def in_sorted_batches(self, size: int, conversations: Conversations) -> list[float]:
        sequences = self.tokenizer.apply_chat_template(conversations)["input_ids"]
        return self._score(sequences, size).tolist()

    @torch.inference_mode()
    def reusing_prompts(self, size: int, conversations: Conversations) -> list[float]:
        sequences = self.tokenizer.apply_chat_template(conversations)["input_ids"]
        rewards = torch.empty(len(sequences), device=self.model.device)
        for group in group_by(range(len(sequences)), lambda index: str(conversations[index][:-1])):
            first = np.array(sequences[group[0]])
            shared = min(common_prefix(first, np.array(sequences[index][:-2])) for index in group)
            prompt = torch.tensor(first[None, :shared], device=self.model.device)
            cache = self.model.base_model(prompt, use_cache=True).cache
            rewards[group] = self._score([sequences[index][shared:] for index in group], size, cache)
        return rewards.tolist()

    def _score(self, sequences: list[list[int]], size: int, prompt_cache: Any = None) -> torch.Tensor:
        """Padding is on the right, where a causal model needs no mask, and so can use its fastest attention."""
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        rewards = torch.empty(len(sequences), device=self.model.device)
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            rows = [torch.tensor(sequences[index]) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, True, self.model.config.get_text_config().pad_token_id)
            cache = copy.deepcopy(prompt_cache)
            if cache is not None:
                cache.batch_repeat_interleave(len(batch))
            output = self.model(ids.to(self.model.device), cache=cache, use_cache=False)
            rewards[batch] = output.logits[:, 0].float()
        return rewards


def compare(model: str, rewardbench: str | None, pairs: list[dict[str, Any]], repeats: int) -> str:
    """Without `rewardbench`, some of the `pairs` stand in for its rows."""
    scorer = RewardModel.load(model, dtype="bfloat16" if ON_GPU else "float32")
    plain = Plain(model, scorer.config.dtype, scorer.device)
    rows = _benchmark_rows(rewardbench) if rewardbench else pairs
    rows = random.Random(0).sample(rows, min(ROWS, len(rows)))
    cases = {
        "RewardBench rows" if rewardbench else "Pairs": [
            row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")
        ],
        f"Groups of {RESPONSES}": _groups(pairs),
    }
    return " ".join(_race(name, scorer, plain, conversations, repeats) for name, conversations in cases.items())


def _race(name: str, scorer: RewardModel, plain: Plain, conversations: Conversations, repeats: int) -> str:
    """One round finds the best batch size of each plain way, and warms up. The timed rounds then take turns."""
    expected = scorer.score(conversations)

    def seconds(contender: Contender) -> float:
        start = clock()
        rewards = contender(conversations)
        elapsed = clock() - start
        check_agreement(name, rewards, expected, 0.5 if ON_GPU else 1e-3)
        return elapsed

    contenders: dict[str, Contender] = {"ours": scorer.score}
    for way, score in (("sorted", plain.in_sorted_batches), ("prompt reused", plain.reusing_prompts)):
        size = _best_size(score, seconds)
        contenders[f"plain, {way}, batch {size}"] = partial(score, size)
    times: dict[str, list[float]] = {side: [] for side in contenders}
    for _ in range(repeats):
        for side, contender in contenders.items():
            times[side].append(seconds(contender))

    ids = encode(scorer.tokenizer, conversations)
    print(f"{name}: {len(ids)} conversations, {sum(map(len, ids)):,} tokens, {packed_length(ids):,} without repeats")
    for side, each in times.items():
        print(f"  {side:32}{statistics.median(each):7.2f} s ({min(each):.2f} to {max(each):.2f})")
    ours, *peers = map(statistics.median, times.values())
    summary = f"{name}: {min(peers) / ours:.2f} times as fast as the best plain way."
    print(summary, flush=True)
    return summary


def _best_size(score: Callable[[int, Conversations], list[float]], seconds: Callable[[Contender], float]) -> int:
    """Try larger batches until one is over a twentieth slower than the best."""
    times: dict[int, float] = {}
    for size in BATCH_SIZES:
        times[size] = seconds(partial(score, size))
        if times[size] > 1.05 * min(times.values()):
            break
    return min(times, key=times.__getitem__)


def _benchmark_rows(source: str) -> list[dict[str, Any]]:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [row.values for path in benchmark_files(source) for row in read_rows(path)]
    return [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in rows]


def _groups(pairs: list[dict[str, Any]]) -> Conversations:
    """The longest prompts, each with responses that are drawn from all the pairs."""
    rng = random.Random(0)
    prompts = sorted((pair["prompt"] for pair in pairs), key=lambda messages: -len(str(messages)))
    return [prompt + pair["chosen"] for prompt in prompts[:GROUPS] for pair in rng.choices(pairs, k=RESPONSES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a language model, which is given a random head")
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--data", default="data/helpsteer2/pairs")
    parser.add_argument("--rewardbench", default="rewardbench")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.shape:
            model = write_model(folder / "model", options.shape, layers=options.layers)
            options.data = write_pairs(folder / "pairs", ROWS)
            options.rewardbench = None
        else:
            model = write_cut_model(options.model, folder / "model", options.layers, head=True)
        pairs, _ = read_pairs(options.data, "train" if Path(options.data).is_dir() else None)
        compare(model, options.rewardbench, pairs, options.repeats)


if __name__ == "__main__":
    main()
