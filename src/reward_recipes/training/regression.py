"""`method: regression`: a head output per attribute, and weights that make one reward of them."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from reward_recipes.modeling.source import Notes
from reward_recipes.recipe.inputs import Inputs
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.losses import squared_error
from reward_recipes.training.steps import MicroBatch, by_prompt
from reward_recipes.training.trainer import Outputs

RIDGE = 0.01
"""Keeps fitted weights finite when the attributes separate the validation pairs perfectly."""


def regression_notes(notes: Notes, recipe: Recipe, inputs: Inputs, start: Notes) -> Notes:
    given = recipe.attribute_weights
    means = np.nanmean([example.target for example in inputs.splits["train"].examples], axis=0).tolist()
    return replace(
        notes,
        attributes=inputs.attributes,
        offsets=start.offsets if start.attributes == inputs.attributes else means,
        weights=[given.get(name, 0.0) if isinstance(given, dict) else 1.0 for name in inputs.attributes],
    )


def fit_weights(differences: np.ndarray) -> list[float]:
    """The weights under which chosen-minus-rejected attribute `differences` have the least Bradley-Terry loss."""

    def loss_and_slope(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = differences @ weights
        loss = -log_expit(margins).mean() + RIDGE / 2 * weights @ weights
        return loss, -expit(-margins) @ differences / len(differences) + RIDGE * weights

    return minimize(loss_and_slope, np.zeros(differences.shape[1]), jac=True, tol=1e-9).x.tolist()


class RegressionTrainer(ClassifierTrainer):
    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        offsets = torch.tensor(self.notes.offsets).to(outputs.device, non_blocking=outputs.is_cuda)
        return squared_error(outputs + offsets, self.targets(examples, outputs))

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        if not validating:
            return {}
        rated = self.inputs.splits["validation"].examples
        predicted = torch.cat([outputs[example] for example in rated]).double().numpy() + self.notes.offsets
        ratings = np.array([example.target for example in rated])
        metrics = {}
        for name, found, wanted in zip(self.notes.attributes, predicted.T, ratings.T, strict=True):
            found, wanted = found[~np.isnan(wanted)], wanted[~np.isnan(wanted)]
            if len(wanted):
                metrics[f"mse_{name}"] = float(np.mean((found - wanted) ** 2))
            if len(wanted) and found.std() and wanted.std():
                metrics[f"correlation_{name}"] = float(np.corrcoef(found, wanted)[0, 1])

        differences = self._differences(outputs)
        if self.recipe.attribute_weights == "fit":
            self.notes = replace(self.notes, weights=fit_weights(differences))
        if len(differences):
            metrics["accuracy"] = float(np.mean(differences @ self.notes.weights > 0))
        return metrics

    def _differences(self, outputs: Outputs) -> np.ndarray:
        """Better minus worse: on `validation_pairs`, or else on responses to one prompt that are rated apart."""
        if pairs := self.inputs.splits.get("validation_pairs"):
            return np.array([(outputs[pair][0] - outputs[pair][1]).tolist() for pair in pairs.examples])
        rows, weights = [], np.array(self.notes.weights)
        for group in by_prompt(self.inputs.splits["validation"].examples):
            for first, second in combinations(group, 2):
                lead = (np.subtract(first.target, second.target) * weights)[weights != 0].sum()
                if abs(lead) > 1e-9:  # false where a rating is missing
                    rows.append(np.sign(lead) * (outputs[first] - outputs[second])[0].numpy())
        return np.array(rows)
