"""`method: bt`: a reward model that learns to give the chosen response the higher reward."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reward_recipes.data.prepared import SPLITS, PreparedSplit, open_ties, read_manifest
from reward_recipes.data.trained_on import TrainedOn
from reward_recipes.errors import UserError
from reward_recipes.methods.harden import Harden
from reward_recipes.methods.pairwise import LOSSES, RIDGE, PairTarget, pair_losses
from reward_recipes.methods.recipes import BradleyTerryRecipe, PairwiseRecipe
from reward_recipes.packing.row import send
from reward_recipes.planning.plan import Plan
from reward_recipes.stats.agreement import fit_logistic
from reward_recipes.stats.strengths import strength_bins
from reward_recipes.tokens.examples import Inputs, Split, TokenizedExample, tokenize_split
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method, prepared_splits
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs
from reward_recipes.training.validation import Outcomes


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


class PairwiseMethod(Method):
    """What Bradley-Terry and DPO share: prepared pairs, with their ties, as the data."""

    recipe: PairwiseRecipe
    data_kind = "pairs"

    def fingerprints(self) -> dict[str, str]:
        fingerprints = super().fingerprints()
        if self.recipe.ties:
            fingerprints["its ties"] = self._ties().sha256
        return fingerprints

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        recipe = self.recipe
        options: dict[str, Any] = {"find_starts": recipe.trains_policy, "principle": principle}
        splits = {}
        for name, rows, where in prepared_splits(recipe, "pairs"):
            needs_margins = LOSSES[recipe.loss].needs_margin and name in SPLITS
            if needs_margins and (missing := sum(row.get("margin") is None for row in rows)):
                lack = f"{where} lacks them in {missing:,} of {len(rows):,} rows"
                raise UserError(f"`loss: {recipe.loss}` needs strengths. {lack}. Use `loss: regular`.")
            splits[name] = tokenize_split(rows, tokenizer, recipe.max_length, where, **options)
        if not (recipe.ties and len(ties := self._ties())):
            return Inputs(tokenizer, splits)
        tied = tokenize_split(ties, tokenizer, recipe.max_length, f"The ties of {recipe.dataset}", **options)
        splits["train"] = _with_ties(splits["train"], tied)
        return Inputs(tokenizer, splits, trained_on=TrainedOn.of(ties))

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if self.recipe.ties:
            ties = sum(example.is_tie for example in inputs.splits["train"].examples)
            yield f"{ties:,} of the training rows are ties. Accuracy is over the others."

    def _ties(self) -> PreparedSplit:
        folder = Path(self.recipe.dataset)
        if "ties" not in read_manifest(folder):
            raise UserError(f"{folder} was prepared without its ties. Prepare it again, or remove `ties: true`.")
        return open_ties(folder, "train")


class BradleyTerry(PairwiseMethod):
    recipe: BradleyTerryRecipe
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


def _with_ties(decided: Split, tied: Split) -> Split:
    """Add the ties to a split, each under the prompt number of any pair with which it shares a response."""
    prompts = {response: pair.prompt for pair in decided.examples for response in pair.responses}
    ties = []
    for tie in tied.examples:
        known = [prompts[response] for response in tie.responses if response in prompts]
        prompt = known[0] if known else len(decided.rows) + tie.prompt  # or else an unused number
        target = PairTarget(*tie.target)._replace(margin=nan, probability=0.5)
        ties.append(replace(tie, target=target, prompt=prompt, row=-1, is_tie=True))
    dropped = Counter(decided.dropped) + Counter(tied.dropped)
    return replace(decided, examples=decided.examples + ties, dropped=dict(dropped))
