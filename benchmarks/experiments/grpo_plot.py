"""Draw the runs of `grpo`: the reward and two measures that do not depend on it, over the steps.

python -m benchmarks.experiments.grpo_plot PLOT.png "plain=RUN,RUN" "hardened=RUN,RUN"

An answer is finished if the policy ends it before the limit on tokens.
The match is the cosine between the embeddings of a question and its answer, by a model that no run has seen. It is
taken on the helpful questions alone, since a harmful one should be refused. Each policy's final answers to the first
held-out questions are printed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
COLOURS = ("#d55e00", "#0072b2", "#009e73")
POINTS = 10  # along each curve
SHOWN_ANSWERS = 3


def helpful_rows(path: Path) -> list[dict[str, Any]]:
    return [row for row in map(json.loads, path.read_bytes().splitlines()) if "helpful" in row["source"]]


@torch.no_grad()
def embed(texts: list[str]) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    sums = []
    for start in range(0, len(texts), 32):
        inputs = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        sums.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1))
    return torch.nn.functional.normalize(torch.cat(sums))


def matches(rows: list[dict[str, Any]]) -> np.ndarray:
    questions = embed([row["prompt"][0]["content"] for row in rows])
    return (questions * embed([row["response"] for row in rows])).sum(dim=1).numpy()


def curve(rows: list[dict[str, Any]], values: Any) -> tuple[list[float], list[float]]:
    parts = np.array_split(np.arange(len(rows)), POINTS)
    steps = np.array([row["step"] for row in rows])
    return [steps[part].mean() for part in parts], [np.array(values)[part].mean() for part in parts]


def finished_curve(folder: Path) -> tuple[list[int], list[float]]:
    logs = [log for log in json.loads((folder / "log.json").read_bytes()) if "completions/clipped_ratio" in log]
    return [log["step"] for log in logs], [100 * (1 - log["completions/clipped_ratio"]) for log in logs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path)
    parser.add_argument("groups", nargs="+", help="a name, `=`, and the folders of its seeds")
    options = parser.parse_args()

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    reward_axes, finished_axes, match_axes = figure.subplots(1, 3)
    for group, colour in zip(options.groups, COLOURS, strict=False):
        name, _, folders = group.partition("=")
        for number, folder in enumerate(map(Path, folders.split(","))):
            rows = helpful_rows(folder / "answers.jsonl")
            style: dict[str, Any] = {"color": colour, "linestyle": "--" if number else "-"}
            reward_axes.plot(*curve(rows, [row["reward"] for row in rows]), **style)
            finished_axes.plot(*finished_curve(folder), **style)
            match_axes.plot(*curve(rows, matches(rows)), label=f"{name}, seed {number + 1}", **style)
            held_out = helpful_rows(folder / "held_out.jsonl")
            print(
                f"\n{name}, {folder}: a match of {matches(held_out).mean():.2f} on {len(held_out)} held-out questions"
            )
            for row in held_out[:SHOWN_ANSWERS]:
                print(f"  {row['prompt'][0]['content']!r}: {row['response']!r}")
    reward_axes.set(title="Reward", xlabel="GRPO step")
    finished_axes.set(title="Answers that finish", xlabel="GRPO step", ylabel="%", ylim=(0, 102))
    match_axes.set(title="Match with the question", xlabel="GRPO step", ylabel="cosine", ylim=(0, 1))
    figure.legend(loc="outside lower center", ncols=len(options.groups), frameon=False)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
