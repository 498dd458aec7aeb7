"""What the handling of labels does to a model: shares of votes, `length_debias`, and pairs that travel together.

python -m benchmarks.experiments.labels shares|length|bundles DATA [--model NAME] [--plot FILE]

DATA is what data_prep/ukpconvarg1.py wrote, or for `bundles` what data_prep/oasst1.py wrote.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit, log_expit

from benchmarks.contenders import ROOT, quiet_folder
from benchmarks.cut_model import MODEL
from benchmarks.synthetic import write_prepared
from reward_recipes import RewardModel, train
from reward_recipes.chat.messages import length_of
from reward_recipes.data import read_pairs
from reward_recipes.data.prepared import load_split
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.training.saving.run_folder import RunFolder

UKP_KEYS = {"global_batch_size": 64, "max_steps": 50, "learning_rate": 1e-3}
SIDES = ("chosen", "rejected")
DIAL = (0.0, 0.33, 0.67, 1.0)
Rows = list[dict[str, Any]]


def margins_after_training(model: str, pairs: Path, test: Rows, **keys: Any) -> np.ndarray:
    """Train recipes/oasst1.yaml with these keys, and return r(chosen) - r(rejected) for each test pair."""
    keys |= {"model_name_or_path": model, "dataset": str(pairs), "eval_strategy": "no", "disable_tqdm": True}
    with quiet_folder() as folder:
        train(ROOT / "recipes" / "oasst1.yaml", output_dir=folder, **keys)
        rewards = RewardModel.load(folder).score([row["prompt"] + row[side] for row in test for side in SIDES])
    return np.subtract(rewards[::2], rewards[1::2])


def shares(model: str, data: Path, test: Rows) -> None:
    """Train on the shares of the votes, and on the winners alone. Both are measured against the test's votes."""
    winners = [
        {name: row[name] for name in ("prompt", *SIDES)} | {"split": split}
        for split in ("train", "validation")
        for row in load_split(data / "pairs", split)
    ]
    share = np.array([row.get("probability", 1) for row in test])
    with quiet_folder() as folder:
        sets = {"shares": data / "pairs", "winners": write_prepared(Path(folder) / "winners", winners)}
        found = {name: margins_after_training(model, pairs, test, **UKP_KEYS) for name, pairs in sets.items()}
    print(f"The winner has {share.mean():.1%} of the votes on the {len(test):,} test pairs.")
    for name, margins in found.items():
        loss = -(share * log_expit(margins) + (1 - share) * log_expit(-margins)).mean()
        confidence, agreeing = expit(abs(margins)).mean(), np.where(margins > 0, share, 1 - share).mean()
        print(
            f"{name}: accuracy {(margins > 0).mean():.1%}; log loss for each vote {loss:.3f}; "
            f"it expects {confidence:.1%} of the votes for its pick, which gets {agreeing:.1%}"
        )


def length(model: str, data: Path, test: Rows, plot: Path) -> None:
    extra = np.array([length_of(row["chosen"]) - length_of(row["rejected"]) for row in test])
    curves: dict[str, list[float]] = {"All pairs": [], "The longer wins": [], "The shorter wins": []}
    for value in DIAL:
        margins = margins_after_training(model, data / "pairs", test, length_debias=value, **UKP_KEYS)
        for curve, members in zip(curves.values(), (np.ones(len(test), bool), extra > 0, extra < 0), strict=True):
            curve.append(100 * (margins[members] > 0).mean())
        figures = ", ".join(f"{name.lower()} {curve[-1]:.1f}%" for name, curve in curves.items())
        print(f"{value}: {figures}; it picks the longer in {(margins * extra > 0).mean():.1%}", flush=True)

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(DIAL, curve, marker="o", label=name)
    axes.set(xlabel="length_debias", ylabel="Test accuracy (%)", ylim=(0, 100), xticks=DIAL)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(plot, dpi=110)


def bundles(model: str, data: Path, test: Rows) -> None:
    """Train with a ranking's pairs together, and then with each pair shuffled on its own, as stock TRL has them."""
    together = margins_after_training(model, data / "pairs", test) > 0
    with patch.object(RunFolder, "data_rules", DataRules(groups_responses=False)):
        apart = margins_after_training(model, data / "pairs", test) > 0
    print(f"Of {len(test)} test pairs: together {together.mean():.1%}, pair by pair {apart.mean():.1%}")
    print(
        f"Only the first is right on {(together & ~apart).sum()}, and only the second on {(apart & ~together).sum()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("shares", "length", "bundles"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "length_debias.png")
    options = parser.parse_args()
    arguments = options.model, options.data, read_pairs(str(options.data / "test.jsonl"))[0]
    if options.part == "length":
        length(*arguments, options.plot)
    else:
        {"shares": shares, "bundles": bundles}[options.part](*arguments)


if __name__ == "__main__":
    main()
