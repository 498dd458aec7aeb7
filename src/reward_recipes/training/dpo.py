"""`method: dpo`: TRL's DPOTrainer on the packed path, with the regular, margin and scaled losses."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tqdm import tqdm
from trl import DPOConfig, DPOTrainer

from reward_recipes.modeling.batches import Ids, pack, pad
from reward_recipes.modeling.examples import Example
from reward_recipes.outputs import read_versioned, write_versioned
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training import run_folder
from reward_recipes.training.losses import bradley_terry
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, PackedTrainer


class DpoTrainer(PackedTrainer, DPOTrainer):
    """The reference is the model before its first step. Its log-probabilities are computed then, and checkpointed."""

    def __init__(self, model: Any, args: DPOConfig, recipe: Recipe, *arguments: Any) -> None:
        self.reference: dict[Example, list[float]] = {}
        self.backbone = (model.get_base_model() if recipe.use_peft else model).base_model
        self.backbone.whole_forward = self.backbone.forward
        self.backbone.forward = MethodType(_forward_at, self.backbone)
        args.precompute_ref_log_probs = not recipe.use_peft  # or TRL would load a second model
        super().__init__(model, args, recipe, *arguments)

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        chosen, rejected = self._rewards(examples, outputs).unbind(dim=1)
        return bradley_terry(self.recipe.loss, chosen - rejected, self.targets(examples, outputs)[:, 0])

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        """Under TRL's names, and `accuracy` as the other methods have it."""
        rows = torch.cat(list(outputs.values()))
        rewards = self._rewards(list(outputs), rows).double()
        log_p, entropy, logits, right, tokens = rows.double().view(len(outputs), 2, -1).mean(dim=0).T
        metrics = {"entropy": entropy.sum() / tokens.sum(), "mean_token_accuracy": right[0] / tokens[0]}
        for name, values in {"logits": logits / tokens, "logps": log_p, "rewards": rewards.mean(dim=0)}.items():
            metrics |= {f"{name}/chosen": values[0], f"{name}/rejected": values[1]}
        margins = rewards[:, 0] - rewards[:, 1]
        metrics |= dict.fromkeys(("rewards/accuracies", "accuracy"), (margins > 0).double().mean())
        return {name: value.item() for name, value in (metrics | {"rewards/margins": margins.mean()}).items()}

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """For each response, sums over its tokens: of log π, entropy, the mean logit, being the likeliest, and 1."""
        sequences = [ids for example in examples for ids in example.sequences]
        starts = [example.start for example in examples for _ in example.sequences]
        found = self._predict(model, sequences, starts, self.packed)
        logged = torch.stack([found.entropy, found.mean_logits, found.is_top1, found.label_mask], dim=-1).detach()
        table = torch.cat([found.log_probs[..., None], logged], dim=-1)[0].float()
        lengths = [len(ids) - start for ids, start in zip(sequences, starts, strict=True)]
        return torch.stack([part.sum(dim=0) for part in table.split(lengths)])

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> torch.Tensor:
        seen: list[torch.Tensor] = []
        with self.backbone.register_forward_hook(lambda _, __, output: seen.append(output.last_hidden_state[0])):
            self._predict(model, sequences, [len(ids) - 1 for ids in sequences], packed)
        return seen[0]

    def _predict(self, model: Any, sequences: Sequence[Ids], starts: Sequence[int], packed: bool) -> Any:
        """TRL's figures for every sequence's tokens from its start on, one after another."""
        device = self.args.device
        if packed:
            inputs, places = pack(sequences, device)
        else:
            inputs, width = pad(sequences, self.processing_class.pad_token_id, device), max(map(len, sequences))
            places = [np.arange(len(ids)) + row * width for row, ids in enumerate(sequences)]
        before = np.concatenate([path[start - 1 : -1] for path, start in zip(places, starts, strict=True)])
        labels = np.concatenate([ids[start:] for ids, start in zip(sequences, starts, strict=True)], dtype=np.int64)
        wanted, targets = (torch.from_numpy(values).to(device) for values in (before, labels))
        return model(**inputs, places=wanted, shift_labels=targets[None], fused_lm_head=True)

    def _rewards(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        reference = torch.tensor([self.reference[example] for example in examples]).to(outputs.device)
        return self.beta * (outputs[:, 0].view(-1, 2) - reference)

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset  # a sharded model cannot run yet

    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if resume_from_checkpoint:
            stored = read_versioned(Path(resume_from_checkpoint) / run_folder.REFERENCE, run_folder.VERSION)
            rows = zip(self._examples(""), stored["log_probabilities"], strict=True)
            self.reference = {example: sums for example, sums in rows if sums}
        return super().train(resume_from_checkpoint)

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        wrapped, steps = super()._prepare_for_training(*arguments, **keywords)
        if not self.reference:
            self.reference = self._reference(wrapped)
        return wrapped, steps

    @torch.no_grad()
    def _reference(self, model: Any) -> dict[Example, list[float]]:
        """In the micro-batches of the first epoch, so that even in bf16 training starts from a log-ratio of 0."""
        steps, most = self.get_train_dataloader(), self.args.max_steps
        is_short = 0 < most < len(steps)
        steps.drop_last = False
        groups = [step["examples"] for step in islice(steps, most if is_short else None)]
        batches = [batch for group in [*groups, self._examples("validation")] for batch in self._own_batches(group)]
        quiet = self.args.disable_tqdm or self.args.process_index > 0
        computed = [(batch, self._forward(model, batch)) for batch in tqdm(batches, "Reference", disable=quiet)]
        return {example: rows[:, 0].tolist() for example, rows in self._gather(computed, "").items()}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            content = {"log_probabilities": [self.reference.get(example) for example in self._examples("")]}
            write_versioned(
                Path(output_dir or self.args.output_dir) / run_folder.REFERENCE, run_folder.VERSION, content
            )


def _forward_at(self: Any, *arguments: Any, places: torch.Tensor, **keywords: Any) -> Any:
    """Only the states at `places`. Where two responses part, one state predicts a token of each."""
    output = self.whole_forward(*arguments, **keywords)
    output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[places][None]
    return output
