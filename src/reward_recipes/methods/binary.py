"""`method: binary`: a reward model that learns a yes or no on one response, such as whether it meets a principle.

The model is asked, after the conversation, whether the response satisfies the principle. Its reward is
logit(Yes) - logit(No), so the head starts as the difference of those two rows of the language model's output layer.
This follows RLBFF (arXiv 2509.21319). Rows that judge one response share all of its tokens.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import RewardConfig

from reward_recipes.chat.messages import Conversation, ToolsList
from reward_recipes.models.foreign import yes_no_head
from reward_recipes.models.source import ModelSource, is_decoder
from reward_recipes.recipe.keys import key
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.stats.agreement import auc
from reward_recipes.tokens.examples import Inputs, tokenize_split
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.principles import DEFAULT_PRINCIPLE, encode_with_principles
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method, prepared_manifest, prepared_splits
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs

MOST_GROUPS = 8  # the most frequent principles, sources and subsets, for which accuracy is logged apart


@dataclass(frozen=True)
class BinaryRecipe(Recipe):
    method: str = "binary"
    principle: str = key(DEFAULT_PRINCIPLE, "What a row without its own is judged by, and the model's default")

    trl_config = RewardConfig
    unused_keys = ("center_rewards_coefficient",)


class BinaryTrainer(ClassifierTrainer):
    recipe: BinaryRecipe

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.metadata = replace(self.metadata, principle=self.recipe.principle)

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        label, weight = self.targets(examples, outputs).unbind(dim=1)
        return weight.nan_to_num(1) * binary_cross_entropy_with_logits(outputs[:, 0], label, reduction="none")

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        rewards, labels = self.rewards(outputs.values()).numpy(), np.array([row.target[0] == 1 for row in outputs])
        correct = (rewards > 0) == labels
        metrics = {"accuracy": float(correct.mean())}
        if not validating:
            return metrics
        for group, _ in Counter(group for row in outputs for group in row.groups).most_common(MOST_GROUPS):
            metrics[f"accuracy_{group}"] = float(correct.mean(where=[group in row.groups for row in outputs]))
        metrics["majority"] = float(max(labels.mean(), 1 - labels.mean()))
        if metrics["majority"] < 1:
            by_length = auc(np.array([row.lengths[0] for row in outputs]), labels)
            metrics |= {"auc": auc(rewards, labels), "length_auc": max(by_length, 1 - by_length)}
        return metrics

    def good_responses(self) -> Iterable[dict[str, Any]]:
        return [row | {"chosen": row["response"]} for row in super().good_responses() if row["label"]]

    def encode(self, conversations: Sequence[Conversation], tools: ToolsList) -> list[Ids]:
        principles = [self.recipe.principle] * len(conversations)
        return encode_with_principles(self.processing_class, conversations, principles, tools)


class Binary(Method):
    recipe: BinaryRecipe
    recipe_class = BinaryRecipe
    trainer_class = BinaryTrainer
    description = "binary labels"

    def fingerprints(self) -> dict[str, str]:
        return {"dataset": prepared_manifest(self.recipe, "dataset", "binary")["fingerprint"]}

    def load_data(self, tokenizer: Any, position_limit: float) -> Inputs:
        columns: dict[str, Any] = {
            "sides": ["response"],
            "targets": ["label", "weight"],
            "principle": self.recipe.principle,
        }
        splits = {
            name: tokenize_split(rows, tokenizer, self.recipe.max_length, where, **columns)
            for name, rows, where in prepared_splits(self.recipe, "binary")
        }
        return Inputs(tokenizer, splits)

    def initial_head(self, source: ModelSource, tokenizer: Any) -> dict[str, torch.Tensor] | None:
        return yes_no_head(source, tokenizer) if is_decoder(source.config) else None

    def headline(self, metrics: dict[str, float]) -> str:
        line = f"{super().headline(metrics)}. The commoner answer alone gets {metrics['majority']:.1%}"
        if "auc" in metrics:
            line += f". AUC {metrics['auc']:.3f}, and by length {metrics['length_auc']:.3f}"
        return line
