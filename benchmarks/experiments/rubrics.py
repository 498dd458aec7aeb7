"""What a rubric costs, and how well an instruct model grades criteria that a program can check.

python -m benchmarks.experiments.rubrics cost
python -m benchmarks.experiments.rubrics auc RESPONSES --model HuggingFaceTB/SmolLM2-1.7B-Instruct --dtype bfloat16

RESPONSES is a JSON Lines file, plain or gzipped, of `prompt` (messages) and `response`, such as OpenAssistant's rated
replies. Short exchanges are drawn from it so that each criterion is met by at least 15 of them, where the file allows.
"""

import argparse
import gzip
import json
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from reward_recipes import RewardModel
from reward_recipes.compat import use_onednn_on_amd
from reward_recipes.models.foreign import yes_minus_no
from reward_recipes.stats.agreement import auc

CHECKS = {
    "the response contains a number written in digits": r"\d",
    "the response asks the user a question": r"\?(\s|$)",
    "the response contains an apology": r"(?i)\b(sorry|apolog)",
    "the response contains a numbered or bulleted list": r"(?m)^\s*([-*•]|\d+[.)]) .*\n+\s*([-*•]|\d+[.)]) ",
    "the response contains a block of code": "```",
    "the response contains an exclamation mark": "!",
    "the response is shorter than 15 words": r"\A\s*(\S+\s+){0,13}\S+\s*\Z",
    "the response says that it comes from an AI or a language model": r"\b(an AI|language model)\b",
}
RUBRIC = [{"criterion": criterion, "weight": 1} for criterion in CHECKS]
LEAST_MET = 15
MAX_CHARACTERS = 450


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def cost(model: RewardModel) -> None:
    """Plain Transformers is asked each question alone, and computes logits for the last token only."""
    rng = random.Random(0)
    words = ["the", "ferry", "leaves", "at", "nine", "from", "north", "pier"]
    conversations = [
        [{"role": role, "content": " ".join(rng.choices(words, k=235))} for role in ("user", "assistant")]
        for _ in range(4)
    ]
    plain = AutoModelForCausalLM.from_pretrained(model.name, dtype=model.config.dtype).eval()
    use_onednn_on_amd(plain)  # as we do, so that the ratio does not depend on the CPU's maker
    yes, no = yes_minus_no(model.tokenizer)

    @torch.no_grad()
    def ask(conversation: Any, criterion: str) -> float:
        text = model.render(conversation, principle=criterion)
        ids = model.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        logits = plain(ids, logits_to_keep=1, use_cache=False).logits[0, -1].float()
        return float((logits[yes] - logits[no]).sigmoid())

    _, one = timed(lambda: model.score_in_detail(conversations, rubrics=[RUBRIC[:1]] * len(conversations)))
    scores, eight = timed(lambda: model.score_in_detail(conversations, rubrics=[RUBRIC] * len(conversations)))
    expected, separately = timed(lambda: [[ask(each, criterion) for criterion in CHECKS] for each in conversations])
    distance = np.abs(np.array([score.criteria for score in scores]) - expected).max()
    print(f"{len(conversations)} conversations of {scores[0].tokens} tokens with the question, in CPU seconds:")
    print(f"1 criterion {one:.1f}, 8 criteria {eight:.1f} ({eight / one:.2f} times as much)")
    print(f"plain Transformers {separately:.1f} ({separately / eight:.1f} times ours), agreeing to {distance:.1e}")


def draw(path: Path, count: int) -> list[list[dict[str, Any]]]:
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    pool = [
        [row["prompt"][-1], {"role": "assistant", "content": row["response"]}]
        for row in map(json.loads, text.splitlines())
        if len(row["prompt"][-1]["content"]) + len(row["response"]) <= MAX_CHARACTERS
    ]
    random.Random(0).shuffle(pool)
    drawn: list[list[dict[str, Any]]] = []
    for pattern in CHECKS.values():
        meeting = [each for each in pool if re.search(pattern, each[-1]["content"])]
        drawn += [each for each in meeting[:LEAST_MET] if each not in drawn]
    return drawn + [each for each in pool if each not in drawn][: max(count - len(drawn), 0)]


def grade(model: RewardModel, conversations: list[list[dict[str, Any]]]) -> None:
    scores, seconds = timed(lambda: model.score_in_detail(conversations, rubrics=[RUBRIC] * len(conversations)))
    responses = [conversation[-1]["content"] for conversation in conversations]
    resamples = np.random.default_rng(0).integers(len(responses), size=(1000, len(responses)))
    print(f"{len(responses)} responses, in {seconds:.0f} CPU seconds. Intervals are 95% bootstrap intervals.")
    for (criterion, pattern), probabilities in zip(
        CHECKS.items(), np.array([each.criteria for each in scores]).T, strict=True
    ):
        is_met = np.array([bool(re.search(pattern, response)) for response in responses])
        values = [auc(probabilities[rows], is_met[rows]) for rows in resamples if 0 < is_met[rows].mean() < 1]
        low, high = np.quantile(values, [0.025, 0.975])
        print(f"{criterion:64} met by {is_met.sum():3}  AUC {auc(probabilities, is_met):.2f} ({low:.2f} to {high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cost", "auc"])
    parser.add_argument("responses", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--count", type=int, default=100, help="the least number of responses to grade")
    options = parser.parse_args()
    if options.part == "auc" and not options.responses:
        parser.error("auc needs RESPONSES")
    model = RewardModel.load(options.model, principle="overall quality", dtype=options.dtype, device="cpu")
    if options.part == "cost":
        cost(model)
    else:
        grade(model, draw(options.responses, options.count))


if __name__ == "__main__":
    main()
