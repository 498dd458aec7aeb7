"""`method: regression`: a head output per attribute, and weights that make one reward of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reward_recipes.data.prepared import open_split
from reward_recipes.errors import UserError, suggestion
from reward_recipes.evaluation.benchmarks import pairs_to_tune_on
from reward_recipes.methods.pairwise import RIDGE
from reward_recipes.methods.recipes import RegressionRecipe
from reward_recipes.packing.row import send
from reward_recipes.planning.plan import Plan
from reward_recipes.stats.agreement import fit_logistic
from reward_recipes.tokens.examples import Inputs, TokenizedExample, row_digest, tokenize_split
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method, prepared_manifest, prepared_splits
from reward_recipes.training.steps import MicroBatch, by_prompt
from reward_recipes.training.trainer import Outputs
from reward_recipes.training.validation import Outcomes


class RegressionTrainer(ClassifierTrainer):
    recipe: RegressionRecipe

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        attributes = self.method.head_labels
        offsets = self.plan.source.metadata.offsets
        if self.plan.source.metadata.attributes != attributes:
            offsets = np.nanmean([example.target for example in self.examples_of("train")], axis=0).tolist()
        table = self.recipe.attribute_weights
        weights = [table.get(name, 0.0) if isinstance(table, dict) else 1.0 for name in attributes]
        self.metadata = replace(self.metadata, attributes=attributes, offsets=offsets, weights=weights)

    def shuffled_together(self) -> list[list[TokenizedExample]]:
        """A prompt's responses stay side by side, so that the prompt is computed once."""
        return by_prompt(self.examples_of("train"))

    def good_responses(self) -> Iterable[dict[str, Any]]:
        """Return the validation pairs, or else the responses whose ratings are above the training mean."""
        if "validation_pairs" in self.inputs.splits:
            return self.inputs.splits["validation_pairs"].kept_rows()
        split = self.inputs.splits["validation"]
        ratings = np.array([example.target for example in split.examples])
        is_good = np.nan_to_num(ratings - self.metadata.offsets) @ self.metadata.weights > 0
        return [row | {"chosen": row["response"]} for row in compress(split.kept_rows(), is_good)]

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Return the mean squared error over the attributes that each response is rated on."""
        offsets = send(torch.tensor(self.metadata.offsets), outputs.device)
        ratings = self.targets(examples, outputs)  # (responses, attributes), NaN where missing
        rated = ~ratings.isnan()
        return ((outputs + offsets - ratings.nan_to_num()).square() * rated).sum(dim=-1) / rated.sum(dim=-1)

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        if not validating:
            return {}
        rated = self.inputs.splits["validation"].examples
        predicted = torch.cat([outputs[example] for example in rated]).double().numpy() + self.metadata.offsets
        ratings = np.array([example.target for example in rated])
        metrics = {}
        for name, estimates, labels in zip(self.metadata.attributes, predicted.T, ratings.T, strict=True):
            is_rated = ~np.isnan(labels)
            estimates, labels = estimates[is_rated], labels[is_rated]
            if len(labels):
                metrics[f"mse_{name}"] = float(np.mean((estimates - labels) ** 2))
            if len(labels) and estimates.std() and labels.std():
                metrics[f"correlation_{name}"] = float(np.corrcoef(estimates, labels)[0, 1])
        if self.recipe.attribute_weights == "fit":
            pairs = self.inputs.splits["validation_pairs"].examples
            self.metadata = replace(self.metadata, weights=_fit_weights(pairs, outputs))
        return metrics

    def outcomes(self, outputs: Outputs) -> Outcomes | None:
        """Judge `validation_pairs` if they are among the outputs, and otherwise differently rated responses."""
        pairs = {example: rows for example, rows in outputs.items() if len(example.sequences) == 2}
        pairs = pairs or self._rated_pairs(outputs)
        if not pairs:
            return None
        chosen, rejected = self.rewards(pairs.values()).view(-1, 2).unbind(dim=1)
        return Outcomes(list(pairs), (chosen > rejected).tolist())

    def _rated_pairs(self, outputs: Outputs) -> Outputs:
        """Pair each two responses to a prompt whose weighted ratings differ, the better one first."""
        weights = np.array(self.metadata.weights)
        pairs = {}
        for group in by_prompt(list(outputs)):
            for first, second in combinations(group, 2):
                difference = (np.subtract(first.target, second.target) * weights)[weights != 0].sum()
                if abs(difference) > 1e-9:  # false where a rating is missing
                    better, worse = (first, second) if difference > 0 else (second, first)
                    pair = replace(
                        better,
                        sequences=better.sequences + worse.sequences,
                        lengths=better.lengths + worse.lengths,
                        digest=row_digest(better.responses + worse.responses),
                    )
                    pairs[pair] = torch.cat([outputs[better], outputs[worse]])
        return pairs


def _fit_weights(pairs: list[TokenizedExample], outputs: Outputs) -> list[float]:
    """Return the attributes' weights that give the pairs the least regular loss, as `pair_losses` defines it."""
    differences = np.array([(outputs[pair][0] - outputs[pair][1]).tolist() for pair in pairs])
    _, probability, weight = np.nan_to_num([pair.target for pair in pairs], nan=1).T
    shares = 2 * np.concatenate([weight * probability, weight * (1 - probability)])  # each pair counts both ways round
    return fit_logistic(np.concatenate([differences, -differences]), RIDGE, shares).tolist()


class Regression(Method):
    recipe: RegressionRecipe
    trainer_class = RegressionTrainer
    data_kind = "ratings"
    description = "regression on ratings"

    def fingerprints(self) -> dict[str, str]:
        fingerprints = super().fingerprints()
        if self.recipe.validation_pairs:
            manifest = prepared_manifest(self.recipe, "validation_pairs", "pairs")
            fingerprints["validation_pairs"] = manifest["fingerprint"]
        return fingerprints

    @cached_property
    def head_labels(self) -> list[str]:
        known = prepared_manifest(self.recipe, "dataset", "ratings")["attributes"]
        if "weight" in known and "weight" not in (self.recipe.attributes or ()):
            raise UserError(
                f"{self.recipe.dataset} has a column `weight`, and regression counts every response once. Leave it out "
                "with `prep --attributes`, or name it in `attributes` if it is a rating."
            )
        attributes = list(dict.fromkeys(self.recipe.attributes or known))
        weights = self.recipe.attribute_weights if isinstance(self.recipe.attribute_weights, dict) else {}
        for setting, names, choices in (("attributes", attributes, known), ("attribute_weights", weights, attributes)):
            unknown = [name for name in names if name not in choices]
            if unknown:
                hint = suggestion(unknown[0], choices)
                raise UserError(f"`{setting}` names `{unknown[0]}`, which is not among {', '.join(choices)}.{hint}")
        if len(attributes) > 1 and self.recipe.attribute_weights != "fit" and not any(weights.values()):
            raise UserError("Several attributes need `attribute_weights` to make one reward: a table, or `fit`.")
        return attributes

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        recipe = self.recipe
        splits = {}
        for name, rows, where in prepared_splits(recipe, "ratings"):
            split = tokenize_split(rows, tokenizer, recipe.max_length, where, ["response"], self.head_labels)
            split = split.without(lambda example: np.isnan(example.target).all(), "without a rating")
            splits[name] = split.not_empty(where, "Choose other `attributes`.")
        table = np.array([example.target for example in splits["train"].examples])  # (responses, attributes)
        for name, ratings in zip(self.head_labels, table.T, strict=True):
            if np.isnan(ratings).all():
                raise UserError(f"No training row of {recipe.dataset} rates `{name}`. Leave it out of `attributes`.")
        if recipe.validation_pairs:
            prepared_manifest(recipe, "validation_pairs", "pairs")
            folder = Path(recipe.validation_pairs)
            pairs = pairs_to_tune_on(folder) if recipe.attribute_weights == "fit" else open_split(folder, "validation")
            where = f"The validation split of {folder}"
            splits["validation_pairs"] = tokenize_split(pairs, tokenizer, recipe.max_length, where)
        return Inputs(tokenizer, splits)

    def launch_problems(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        source = plan.source
        rated = source.metadata.attributes
        if (rated or source.adapter) and rated != self.head_labels:
            yield f"{source.name} predicts {rated or 'no ratings'}. Give those `attributes`, or start from its base."
