"""What Bradley-Terry and DPO share: the table of losses, and prepared pairs as their data.

A loss takes r(chosen) - r(rejected) and the margin, which is never normalised, and returns one value for each pair.
All three tensors are (pairs,).
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import nan
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor
from torch.nn.functional import logsigmoid

from reward_recipes.data.prepared import open_ties
from reward_recipes.data.trained_on import TrainedOn
from reward_recipes.errors import UserError
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.keys import key
from reward_recipes.recipe.recipe import Recipe, Workload
from reward_recipes.tokens.examples import Inputs, Split, tokenize_split
from reward_recipes.training.method import Method, prepared_manifest, prepared_splits

RIDGE = 0.01
"""Keeps fitted weights finite when they separate the pairs perfectly."""


def regular_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -logsigmoid(difference)


def margin_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -logsigmoid(difference - margin)


def scaled_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -margin * logsigmoid(difference)


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    needs_margin: bool


LOSSES = {
    "regular": Loss(regular_loss, needs_margin=False),
    "margin": Loss(margin_loss, needs_margin=True),
    "scaled": Loss(scaled_loss, needs_margin=True),
}


def pair_losses(name: str, difference: Tensor, targets: Tensor) -> Tensor:
    """Return each pair's loss. `targets` is (pairs, 3): the margin, the probability and the weight, NaN where absent.

    The loss is the expected one, if the chosen response is preferred with that probability. A pair without a margin,
    such as a tie, takes the regular loss.
    """
    margin, probability, weight = targets.unbind(dim=1)
    probability, weight = probability.nan_to_num(1), weight.nan_to_num(1)

    def loss(difference: Tensor) -> Tensor:
        with_margin = LOSSES[name].function(difference, margin.nan_to_num(0))
        return torch.where(margin.isnan(), regular_loss(difference, margin), with_margin)

    return weight * (probability * loss(difference) + (1 - probability) * loss(-difference))


def fit_weights(differences: np.ndarray) -> list[float]:
    """Return the weights that give `differences`, (pairs, features), the least Bradley-Terry loss."""

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = differences @ weights
        loss = -log_expit(margins).mean() + RIDGE / 2 * weights @ weights
        return loss, -expit(-margins) @ differences / len(differences) + RIDGE * weights

    return minimize(loss_and_gradient, np.zeros(differences.shape[1]), jac=True, tol=1e-9).x.tolist()


@dataclass(frozen=True)
class PairwiseRecipe(Recipe):
    loss: Literal[*LOSSES] = key("regular", "`margin` and `scaled` use each pair's strength")  # type: ignore[valid-type]
    ties: bool = key(False, "Train on the data's ties too, as pairs that either side wins half of the time")

    @property
    def workload(self) -> Workload:
        return replace(super().workload, sequences_per_example=2)


class PairwiseMethod(Method):
    recipe: PairwiseRecipe

    def fingerprints(self) -> dict[str, str]:
        manifest = prepared_manifest(self.recipe, "dataset", "pairs")
        if self.recipe.ties and "ties" not in manifest:
            raise UserError(
                f"{self.recipe.dataset} was prepared without its ties. Prepare it again, or remove `ties`."
            )
        ties = {"its ties": open_ties(Path(self.recipe.dataset), "train").sha256} if self.recipe.ties else {}
        return {"dataset": manifest["fingerprint"]} | ties

    def load_data(self, tokenizer: Any, position_limit: float) -> Inputs:
        splits = {}
        for name, rows, where in prepared_splits(self.recipe, "pairs"):
            missing = sum(row.get("margin") is None for row in rows) if LOSSES[self.recipe.loss].needs_margin else 0
            if missing:
                raise UserError(
                    f"`loss: {self.recipe.loss}` needs strengths. {where} lacks them in {missing:,} of {len(rows):,} "
                    "rows. Use `loss: regular`."
                )
            splits[name] = tokenize_split(
                rows, tokenizer, self.recipe.max_length, where, find_starts=self.recipe.trains_policy
            )
        ties = open_ties(Path(self.recipe.dataset), "train")
        if not (self.recipe.ties and len(ties)):
            return Inputs(tokenizer, splits)
        where = f"The ties of {self.recipe.dataset}"
        tied = tokenize_split(ties, tokenizer, self.recipe.max_length, where, find_starts=self.recipe.trains_policy)
        splits["train"] = _with_ties(splits["train"], tied)
        return Inputs(tokenizer, splits, trained_on=TrainedOn.of(ties))

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if self.recipe.ties:
            ties = sum(example.is_tie for example in inputs.splits["train"].examples)
            yield f"{ties:,} of the training rows are ties. Accuracy is over the others."


def _with_ties(decided: Split, tied: Split) -> Split:
    """Add the ties to a split, each under the prompt number of any pair with which it shares a response."""
    prompts = {response: pair.prompt for pair in decided.examples for response in pair.responses}
    ties = []
    for tie in tied.examples:
        known = [prompts[response] for response in tie.responses if response in prompts]
        prompt = known[0] if known else len(decided.rows) + tie.prompt  # or else an unused number
        margin, probability, weight = nan, 0.5, tie.target[2]
        ties.append(replace(tie, target=(margin, probability, weight), prompt=prompt, row=-1, is_tie=True))
    dropped = Counter(decided.dropped) + Counter(tied.dropped)
    return replace(decided, examples=decided.examples + ties, dropped=dict(dropped))
