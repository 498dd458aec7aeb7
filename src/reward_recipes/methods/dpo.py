"""`method: dpo`: TRL's DPOTrainer on the packed path, with the same losses as Bradley-Terry."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tqdm import tqdm
from trl import DPOConfig, DPOTrainer
from typing_extensions import override

from reward_recipes.methods.bradley_terry import PairwiseMethod
from reward_recipes.methods.pairwise import pair_losses
from reward_recipes.methods.recipes import DpoRecipe
from reward_recipes.packing.row import FinalStates, ResponseLogprobs, ResponseSums, send
from reward_recipes.storage.outputs import read_versioned, write_versioned
from reward_recipes.tokens.examples import TokenizedExample
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.training.saving.run_folder import REFERENCE, VERSION, Run
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, PackedTrainer
from reward_recipes.training.validation import Outcomes


class DpoTrainer(PackedTrainer, DPOTrainer):
    """The reference is the model before its first step. Its log-probabilities are computed then, and checkpointed."""

    recipe: DpoRecipe

    def __init__(self, model: Any, args: DPOConfig, run: Run) -> None:
        self.reference: dict[TokenizedExample, list[float]] = {}
        self.logprobs = ResponseLogprobs(model, args.device)
        args.precompute_ref_log_probs = not run.plan.recipe.use_peft  # or TRL would load a second model
        super().__init__(model, args, run)
        source = run.plan.source
        self.metadata = replace(self.metadata, reference=source.lasting_name, reference_revision=source.revision)
        self.metadata = replace(self.metadata, reference_fingerprint=source.fingerprint())

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """Return the fields of `ResponseSums` as columns: (responses, 5)."""
        sequences = [ids for example in examples for ids in example.sequences]
        starts = [example.start for example in examples for _ in example.sequences]
        return torch.stack(self.logprobs.sums(model, sequences, starts, self.packed), dim=1)

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        return self.logprobs.last_states(model, sequences, packed)

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        chosen, rejected = self._rewards(examples, outputs).unbind(dim=1)
        return pair_losses(self.recipe.loss, chosen - rejected, self.targets(examples, outputs))

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        """Return TRL's metrics under its names, and `accuracy` as the other methods have it."""
        rows = torch.cat(list(outputs.values()))
        rewards = self._rewards(list(outputs), rows).double()
        mean = ResponseSums(*rows.double().view(len(outputs), 2, -1).mean(dim=0).T)  # each is (chosen, rejected)
        metrics = {"entropy": mean.entropy.sum() / mean.tokens.sum()}
        metrics["mean_token_accuracy"] = mean.correct_tokens[0] / mean.tokens[0]
        sides = {"logits": mean.mean_logit / mean.tokens, "logps": mean.logprob, "rewards": rewards.mean(dim=0)}
        for name, (chosen, rejected) in sides.items():
            metrics |= {f"{name}/chosen": chosen, f"{name}/rejected": rejected}
        margins = rewards[:, 0] - rewards[:, 1]
        metrics |= dict.fromkeys(("rewards/accuracies", "accuracy"), (margins > 0).double().mean())
        metrics["rewards/margins"] = margins.mean()
        return {name: value.item() for name, value in metrics.items()}

    def outcomes(self, outputs: Outputs) -> Outcomes:
        chosen, rejected = self._rewards(list(outputs), torch.cat(list(outputs.values()))).unbind(dim=1)
        return Outcomes(list(outputs), (chosen > rejected).tolist())

    def _rewards(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Return β times the log-ratio to the reference: (pairs, 2)."""
        reference = send(torch.tensor([self.reference[example] for example in examples]), outputs.device)
        return self.beta * (ResponseSums(*outputs.T).logprob.view(-1, 2) - reference)

    def before_first_step(self) -> None:
        super().before_first_step()
        self.reference = self.reference or self._reference_logprobs()

    @torch.no_grad()
    def _reference_logprobs(self) -> dict[TokenizedExample, list[float]]:
        """Use the first epoch's micro-batches, so that even in bf16 training starts from a log-ratio of 0."""
        steps = self.get_train_dataloader()
        limit = self.args.max_steps if 0 < self.args.max_steps < len(steps) else None
        groups = [step["examples"] for step in islice(replace(steps, drop_last=False), limit)]
        batches = [batch for group in [*groups, self.examples_of("validation")] for batch in self.own_batches(group)]
        is_hidden = True if self.args.disable_tqdm or self.args.process_index > 0 else None
        progress = tqdm(batches, "Reference", leave=False, disable=is_hidden)
        outputs = self.compute(progress, self.examples_of(""))
        return {example: ResponseSums(*rows.T).logprob.tolist() for example, rows in outputs.items()}

    @override
    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        """TRL would run the model before ZeRO-3 lets it. This can go once it waits until the model is wrapped."""
        return dataset

    @override
    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if resume_from_checkpoint:
            stored = read_versioned(Path(resume_from_checkpoint) / REFERENCE, VERSION)["log_probabilities"]
            self.reference = {example: sums for example, sums in zip(self.examples_of(""), stored, strict=True) if sums}
        return super().train(resume_from_checkpoint)

    def save_records(self, folder: Path) -> None:
        super().save_records(folder)
        content = {"log_probabilities": [self.reference.get(example) for example in self.examples_of("")]}
        write_versioned(folder / REFERENCE, VERSION, content)


class Dpo(PairwiseMethod):
    recipe: DpoRecipe
    trainer_class = DpoTrainer

    @property
    def description(self) -> str:
        return f"the {self.recipe.loss} DPO loss"
