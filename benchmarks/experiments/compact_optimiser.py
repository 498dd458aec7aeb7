"""Every parameter of a real model on ETHICS: in bf16 with the compact optimiser, and in fp32 with AdamW.

python -m benchmarks.experiments.compact_optimiser [--data data/ethics] [--steps 60] [--rate 1e-5]

Both runs compute in bf16, as on a GPU. Their updates differ by that noise too, so the compact run also hands its own
gradients to a copy under fp32 AdamW, which shows the optimiser's error alone.
"""

import argparse
import random
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback

from benchmarks.contenders import ON_GPU, quiet_folder
from benchmarks.cut_model import MODEL
from benchmarks.memory.scale_model import QuickProducts, plain_mask
from reward_recipes import RewardModel, train
from reward_recipes.data import read_pairs
from reward_recipes.packing import attention


class Updates(TrainerCallback):
    """Keeps a run's losses and total update. Under the compact optimiser it steps a copy with AdamW too."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.copies: list[Tensor] = []

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        self.optimiser = optimizer.optimizer
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.start = [parameter.detach().clone() for parameter in self.parameters]
        if hasattr(self.optimiser, "exact_weight"):
            self.copies = [parameter.float().clone() for parameter in self.start]
            self.adamw = torch.optim.AdamW(self.copies, betas=optimizer.defaults["betas"], weight_decay=0, fused=True)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.copies:
            for copy, parameter in zip(self.copies, self.parameters, strict=True):
                copy.grad = None if parameter.grad is None else parameter.grad.float()
            self.adamw.param_groups[0]["lr"] = self.optimiser.param_groups[0]["lr"]
            self.adamw.step()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.losses += [logs["loss"]] if "loss" in logs else []

    def total(self, of_copy: bool = False) -> Tensor:
        exact = getattr(self.optimiser, "exact_weight", Tensor.detach)
        ends = self.copies if of_copy else map(exact, self.parameters)
        return torch.cat([(end - start).flatten().float() for end, start in zip(ends, self.start, strict=True)])


def run(keys: dict[str, Any], conversations: list[Any]) -> tuple[Updates, np.ndarray]:
    """Train, and return the updates with whether the saved model is right on each test pair."""
    with quiet_folder() as folder:
        with (
            torch.enable_grad() if ON_GPU else QuickProducts(),
            patch.object(attention, "causal_lower_right", plain_mask),
        ):
            train(keys | {"output_dir": folder}, callbacks=[updates := Updates()])
        rewards = np.reshape(RewardModel.load(folder).score(conversations), (-1, 2))
    return updates, rewards[:, 0] > rewards[:, 1]


def cosine(first: Tensor, second: Tensor) -> float:
    return torch.cosine_similarity(first.double(), second.double(), dim=0).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data/ethics"), help="what data_prep/ethics.py wrote")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=48, help="of 16 pairs")
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--test-pairs", type=int, default=400)
    options = parser.parse_args()
    test = random.Random(0).sample(read_pairs(str(options.data / "test.jsonl"))[0], options.test_pairs)
    conversations = [row["prompt"] + row[side] for row in test for side in ("chosen", "rejected")]
    keys = {"model_name_or_path": options.model, "dataset": str(options.data / "pairs"), "bf16": True}
    keys |= {"max_steps": options.steps, "global_batch_size": 16, "eval_strategy": "no", "disable_tqdm": True}
    keys |= {"learning_rate": options.rate, "lr_scheduler_type": "constant", "adam_beta2": 0.98}

    compact, compact_correct = run(keys | {"optim": "compact_adamw"}, conversations)
    update, of_copy = compact.total(), compact.total(of_copy=True)
    print(f"On the same gradients: cosine {cosine(update, of_copy):.4f}, size {update.norm() / of_copy.norm():.3f}")
    adamw, adamw_correct = run(keys | {"optim": "adamw_torch_fused"}, conversations)
    print(f"Between the two runs: cosine {cosine(update, adamw.total()):.4f}")
    for name, updates, correct in (("compact", compact, compact_correct), ("fp32 AdamW", adamw, adamw_correct)):
        curve = " ".join(f"{part.mean():.3f}" for part in np.array_split(np.array(updates.losses), 6))
        print(f"{name}: the loss in each sixth of the run is {curve}; the test accuracy is {correct.mean():.1%}")
    print(f"They differ on {(compact_correct != adamw_correct).sum()} of {len(test)} test pairs.")


if __name__ == "__main__":
    main()
