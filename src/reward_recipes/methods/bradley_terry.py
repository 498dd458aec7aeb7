"""`method: bt`: a reward model that learns to give the chosen response the higher reward."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from trl import RewardConfig

from reward_recipes.methods.harden import Harden
from reward_recipes.methods.pairwise import RIDGE, PairwiseMethod, PairwiseRecipe, pair_losses
from reward_recipes.packing.row import send
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.keys import key
from reward_recipes.stats.agreement import fit_logistic
from reward_recipes.stats.strengths import strength_bins
from reward_recipes.tokens.examples import Inputs, TokenizedExample
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs
from reward_recipes.training.validation import Outcomes


@dataclass(frozen=True)
class BradleyTerryRecipe(PairwiseRecipe):
    method: str = "bt"
    harden: bool = key(False, "After training, harden the model against junk, as `reward-recipes harden` does")
    length_debias: Annotated[float, Field(ge=0, le=1)] = key(
        0.0, "The share of the data's length bias to remove, from 0 to 1"
    )

    trl_config = RewardConfig


class BradleyTerryTrainer(ClassifierTrainer):
    recipe: BradleyTerryRecipe

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        chosen, rejected = outputs.view(-1, 2).unbind(dim=1)
        losses = pair_losses(self.recipe.loss, chosen - rejected, self.targets(examples, outputs))
        if self.recipe.center_rewards_coefficient:
            losses = losses + self.recipe.center_rewards_coefficient * (chosen + rejected) ** 2
        return losses

    def training_losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Add the difference in reward that length alone predicts, so that the model does not learn it."""
        if self.recipe.length_debias:
            ratios = torch.tensor([_log_length_ratio(pair) for pair in examples])
            gap = self.recipe.length_debias * self.length_slope * ratios
            shifts = torch.stack([gap / 2, -gap / 2], dim=1)  # they leave a pair's summed rewards as they are
            outputs = outputs + send(shifts.view_as(outputs), outputs.device)
        return self.losses(examples, outputs)

    @cached_property
    def length_slope(self) -> float:
        """The reward for each unit of log length that best explains the training pairs by itself."""
        pairs = [pair for pair in self.examples_of("train") if not pair.is_tie]
        return float(fit_logistic(np.array([[_log_length_ratio(pair)] for pair in pairs]), RIDGE)[0])

    def outcomes(self, outputs: Outputs) -> Outcomes:
        return Outcomes(list(outputs), [bool(chosen > rejected) for chosen, rejected in outputs.values()])

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        pairs = list(outputs)
        rewards = torch.cat(list(outputs.values())).view(-1, 2)
        differences = rewards[:, 0] - rewards[:, 1]
        correct = (differences > 0).double()  # equal rewards are wrong
        metrics = {"accuracy": correct.mean(), "ties": (differences == 0).sum(), "margin": differences.mean()}
        metrics |= {"min_reward": rewards.min(), "mean_reward": rewards.mean(), "max_reward": rewards.max()}
        if validating:
            losses = self.losses(pairs, rewards)
            for name, strengths in strength_bins(pair.strength for pair in pairs).items():
                members = torch.tensor([pair.strength in strengths for pair in pairs])
                metrics[f"accuracy_strength_{name}"] = correct[members].mean()
                metrics[f"loss_strength_{name}"] = losses[members].mean()
        return {name: value.item() for name, value in metrics.items()}


class BradleyTerry(PairwiseMethod):
    recipe: BradleyTerryRecipe
    recipe_class = BradleyTerryRecipe
    trainer_class = BradleyTerryTrainer

    @property
    def description(self) -> str:
        return f"the {self.recipe.loss} Bradley-Terry loss" + (", then hardened" if self.recipe.harden else "")

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        yield from super().notices(plan, inputs)
        if self.recipe.harden and inputs.rules.began_with_junk_pairs:
            yield "This run began with junk among its pairs. It goes on as a plain run, and is hardened afterwards."
        elif self.recipe.harden:
            yield "Hardening follows as a second, shorter run, which the plan does not count."

    def next_stage(self, checkpoint: Path, output_dir: Path) -> Method | None:
        return Harden.following(self.recipe, checkpoint, output_dir) if self.recipe.harden else None


def _log_length_ratio(pair: TokenizedExample) -> float:
    chosen, rejected = pair.lengths
    return float(np.log((1 + chosen) / (1 + rejected)))
