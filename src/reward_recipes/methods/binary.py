"""`method: binary`: a reward model that learns a yes or no on one response, such as whether it meets a principle.

The model is asked, after the conversation, whether the response satisfies the principle. Its reward is
logit(Yes) - logit(No), so the head starts as the difference of those two rows of the language model's output layer.
This follows RLBFF (arXiv 2509.21319). Rows that judge one response share all of its tokens.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from reward_recipes.data.prepared import open_split
from reward_recipes.methods.recipes import BinaryRecipe
from reward_recipes.models.foreign import yes_no_head
from reward_recipes.models.source import ModelSource, is_decoder
from reward_recipes.planning.plan import Plan
from reward_recipes.stats.agreement import auc
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.tokens.encoding import DEFAULT_PRINCIPLE
from reward_recipes.tokens.examples import Inputs, tokenize_split
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method, prepared_splits
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs
from reward_recipes.training.validation import Outcomes

MOST_GROUPS = 8  # the most frequent principles, sources and subsets, for which accuracy is logged apart


class BinaryTrainer(ClassifierTrainer):
    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        label, weight = self.targets(examples, outputs).unbind(dim=1)
        return weight.nan_to_num(1) * binary_cross_entropy_with_logits(outputs[:, 0], label, reduction="none")

    def outcomes(self, outputs: Outputs) -> Outcomes:
        labels = [example.target[0] == 1 for example in outputs]
        correct = (self.rewards(outputs.values()).numpy() > 0) == labels
        return Outcomes(list(outputs), correct.tolist(), labels)

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        outcomes = self.outcomes(outputs)
        metrics = {"accuracy": outcomes.accuracy}
        if not validating:
            return metrics
        labels = np.array(outcomes.labels)
        metrics |= outcomes.accuracy_by_group(MOST_GROUPS)
        metrics["majority"] = float(max(labels.mean(), 1 - labels.mean()))
        if metrics["majority"] < 1:
            by_length = auc(np.array([example.lengths[0] for example in outputs]), labels)
            metrics["auc"] = auc(self.rewards(outputs.values()).numpy(), labels)
            metrics["length_auc"] = max(by_length, 1 - by_length)
        return metrics

    def good_responses(self) -> Iterable[dict[str, Any]]:
        return [row | {"chosen": row["response"]} for row in super().good_responses() if row["label"]]


class Binary(Method):
    recipe: BinaryRecipe
    trainer_class = BinaryTrainer
    data_kind = "binary"
    description = "binary labels"

    def principle(self, source: ModelSource, rules: DataRules) -> str:
        """Unless the recipe names one, a model that is trained on a single principle has that as its default."""
        if self.recipe.principle != DEFAULT_PRINCIPLE or not rules.keeps_principle:
            return self.recipe.principle
        principles = (row.get("principle") for row in open_split(Path(self.recipe.dataset), "train"))
        first = next(principles)
        return first if first and all(principle == first for principle in principles) else DEFAULT_PRINCIPLE

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        columns: dict[str, Any] = {"sides": ["response"], "targets": ["label", "weight"], "principle": principle}
        splits = {
            name: tokenize_split(rows, tokenizer, self.recipe.max_length, where, **columns)
            for name, rows, where in prepared_splits(self.recipe, "binary")
        }
        return Inputs(tokenizer, splits)

    def initial_head(self, source: ModelSource, tokenizer: Any) -> dict[str, torch.Tensor] | None:
        """`head_init_std` asks for a random head instead."""
        can_answer = is_decoder(source.config) and self.recipe.head_init_std is None
        return yes_no_head(source, tokenizer) if can_answer else None

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if not any(example.principle == inputs.principle for example in inputs.splits["train"].examples):
            yield (
                f"No training row has the model's default principle, `{inputs.principle}`. Set `principle` to one of "
                "the data's, or name one whenever you score."
            )

    def headline(self, metrics: dict[str, float]) -> str:
        line = f"{super().headline(metrics)}. Majority-class baseline: {metrics['majority']:.1%}"
        if "auc" in metrics:
            line += f". AUC {metrics['auc']:.3f}, and by length {metrics['length_auc']:.3f}"
        return line
