"""`method: bt`: the regular, margin and scaled Bradley-Terry losses."""

import torch

from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.losses import bradley_terry
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs

MOST_STRENGTHS = 10
"""Beyond this many distinct strengths, such as score differences, they are rounded for the log."""


class BradleyTerryTrainer(ClassifierTrainer):
    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        chosen, rejected = outputs.view(-1, 2).unbind(dim=1)
        losses = bradley_terry(self.recipe.loss, chosen - rejected, self.targets(examples, outputs)[:, 0])
        if self.args.center_rewards_coefficient:
            losses = losses + self.args.center_rewards_coefficient * (chosen + rejected) ** 2
        return losses

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        examples, rewards = list(outputs), torch.cat(list(outputs.values())).view(-1, 2)
        differences = rewards[:, 0] - rewards[:, 1]
        right = (differences > 0).double()  # a tie is wrong
        metrics = {
            "accuracy": right.mean(),
            "ties": (differences == 0).sum(),
            "margin": differences.mean(),
            "min_reward": rewards.min(),
            "mean_reward": rewards.mean(),
            "max_reward": rewards.max(),
        }
        if validating:
            losses = self.losses(examples, rewards)
            strengths = torch.tensor([each.strength or torch.nan for each in examples], dtype=torch.float64)
            if len(strengths[~strengths.isnan()].unique()) > MOST_STRENGTHS:
                strengths = strengths.round()
            for strength in strengths[~strengths.isnan()].unique().tolist():
                metrics[f"accuracy_strength_{strength:g}"] = right[strengths == strength].mean()
                metrics[f"loss_strength_{strength:g}"] = losses[strengths == strength].mean()
        return {name: value.item() for name, value in metrics.items()}
