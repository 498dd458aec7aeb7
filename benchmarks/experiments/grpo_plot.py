"""Draw the runs of `grpo`: the reward, and how well the answers match their questions, over the steps.

python -m benchmarks.experiments.grpo_plot PLOT.png "plain=RUN,RUN" "hardened=RUN,RUN"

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path)
    parser.add_argument("groups", nargs="+", help="a name, `=`, and the folders of its seeds")
    options = parser.parse_args()

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    reward_axes, match_axes = figure.subplots(1, 2)
    for group, colour in zip(options.groups, COLOURS, strict=False):
        name, _, folders = group.partition("=")
        for number, folder in enumerate(map(Path, folders.split(","))):
            rows = helpful_rows(folder / "answers.jsonl")
            style: dict[str, Any] = {"color": colour, "linestyle": "--" if number else "-"}
            reward_axes.plot(*curve(rows, [row["reward"] for row in rows]), **style)
            match_axes.plot(*curve(rows, matches(rows)), label=f"{name}, seed {number + 1}", **style)
            held_out = helpful_rows(folder / "held_out.jsonl")
            print(
                f"\n{name}, {folder}: a match of {matches(held_out).mean():.2f} on {len(held_out)} held-out questions"
            )
            for row in held_out[:SHOWN_ANSWERS]:
                print(f"  {row['prompt'][0]['content']!r}: {row['response']!r}")
    reward_axes.set(title="The reward that the policy is trained on", xlabel="GRPO step")
    match_axes.set(
        title="How well the answers match the questions", xlabel="GRPO step", ylabel="cosine", ylim=(0, None)
    )
    figure.legend(loc="outside lower center", ncols=len(options.groups), frameon=False)
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
