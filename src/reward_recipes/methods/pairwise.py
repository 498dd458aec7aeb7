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

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from reward_recipes.data.prepared import SPLITS, PreparedSplit, open_ties, read_manifest
from reward_recipes.data.trained_on import TrainedOn
from reward_recipes.errors import UserError
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.keys import key
from reward_recipes.recipe.recipe import Recipe, Workload
from reward_recipes.tokens.examples import Inputs, Split, tokenize_split
from reward_recipes.training.method import Method, prepared_splits

RIDGE = 0.01
"""Keeps fitted weights finite when they separate the pairs perfectly."""


def regular_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -logsigmoid(difference)


def margin_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -logsigmoid(difference - margin)


def scaled_loss(difference: Tensor, margin: Tensor) -> Tensor:
    return -margin * logsigmoid(difference)


class PairTarget(NamedTuple):
    """A pair's `target`. Each is NaN where the data does not have it."""

    margin: float
    probability: float  # that the chosen response is preferred
    weight: float


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    needs_margin: bool


LOSSES = {
    "regular": Loss(regular_loss, needs_margin=False),
    "margin": Loss(margin_loss, needs_margin=True),
    "scaled": Loss(scaled_loss, needs_margin=True),
}


def pair_losses(name: str, difference: Tensor, targets: Tensor) -> Tensor:
    """Return each pair's loss. `targets` is (pairs, 3), with the fields of `PairTarget`.

    The loss is the expected one, if the chosen response is preferred with its probability. A pair without a margin,
    such as a tie, takes the regular loss.
    """
    margin, probability, weight = targets.unbind(dim=1)
    probability = probability.nan_to_num(1)

    def loss(difference: Tensor) -> Tensor:
        with_margin = LOSSES[name].function(difference, margin.nan_to_num(0))
        return torch.where(margin.isnan(), regular_loss(difference, margin), with_margin)

    return weight.nan_to_num(1) * (probability * loss(difference) + (1 - probability) * loss(-difference))


@dataclass(frozen=True)
class PairwiseRecipe(Recipe):
    loss: Literal[*LOSSES] = key("regular", "`margin` and `scaled` use each pair's strength")  # type: ignore[valid-type]
    ties: bool = key(False, "Train on the data's ties too, as pairs that either side wins half of the time")

    @property
    def workload(self) -> Workload:
        return replace(super().workload, sequences_per_example=2)


class PairwiseMethod(Method):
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
            if LOSSES[recipe.loss].needs_margin and name in SPLITS:
                _check_margins(rows, recipe.loss, where)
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


def _check_margins(rows: PreparedSplit, loss: str, where: str) -> None:
    if missing := sum(row.get("margin") is None for row in rows):
        raise UserError(
            f"`loss: {loss}` needs strengths. {where} lacks them in {missing:,} of {len(rows):,} rows. "
            "Use `loss: regular`."
        )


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
