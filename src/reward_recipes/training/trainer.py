"""Training on the packed path, with a step of `global_batch_size` examples on any number of ranks."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from reward_recipes.modeling.batches import Ids
from reward_recipes.modeling.examples import Example, tokens_needed
from reward_recipes.modeling.packing import choose_path
from reward_recipes.modeling.source import Notes
from reward_recipes.recipe.inputs import Inputs
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training.safety import SafeRun
from reward_recipes.training.steps import MicroBatch, Steps, cut_step

Outputs = dict[Example, torch.Tensor]
"""Each example's outputs, one row per sequence."""


class PackedTrainer(SafeRun):
    """Goes before one of TRL's trainers. To the Trainer a whole step is one batch."""

    def __init__(
        self, model: Any, args: TrainingArguments, recipe: Recipe, inputs: Inputs, notes: Notes, budget: int
    ) -> None:
        self.inputs, self.budget = inputs, budget
        self.seen: list[tuple[MicroBatch, torch.Tensor]] = []
        # The examples are tokenised already. TRL and the loggers want only to know how many there are.
        train, validation = (
            Dataset.from_dict({"row": range(len(inputs.splits[name].examples))}) for name in ("train", "validation")
        )
        data = {"train_dataset": train, "eval_dataset": validation, "processing_class": inputs.tokenizer}
        super().__init__(model, args, recipe, notes, **data)

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """One row per sequence. `model` is wrapped."""
        raise NotImplementedError

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> torch.Tensor:
        """One hidden state per sequence, for the start-up check of the packed path."""
        raise NotImplementedError

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """One loss per example, from outputs that have one row per sequence."""
        raise NotImplementedError

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        """The method's metrics over these examples."""
        raise NotImplementedError

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def get_train_dataloader(self) -> Steps:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        return Steps(
            self.inputs.splits["train"].examples,
            self.recipe.global_batch_size,
            seed if args.train_sampling_strategy == "random" else None,
            args.dataloader_drop_last,
        )

    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return replace(dataloader, skip=num_batches)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.recipe.global_batch_size

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        wrapped, steps = super()._prepare_for_training(*arguments, **keywords)
        # Only now can a ZeRO-3 model run. Every rank gets the same verdict.
        wrapped.eval()
        reason = choose_path(
            self.model,
            self.recipe.packing,
            self.recipe.max_length,
            partial(self.final_states, wrapped),
            torch.bfloat16 if self.args.bf16 else self.model.get_input_embeddings().weight.dtype,
            worst_of_ranks=lambda distance: max(gather_object([distance])),
        )
        self.packed = reason is None
        self.accelerator.print(f"Using padded batches: {reason}." if reason else "Using the packed path.")
        return wrapped, steps

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        examples = inputs["examples"]
        batches = self._own_batches(examples)
        total = torch.zeros((), device=self.args.device)
        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            self.accelerator.gradient_state._set_sync_gradients(last)
            with (
                nullcontext()
                if last or self.is_deepspeed_enabled or self.is_fsdp_enabled
                else self.accelerator.no_sync(model)
            ):
                total += super().training_step(model, {"examples": batch}, len(examples))
        self.state.num_input_tokens_seen += sum(tokens_needed([example]) for example in examples)
        self.check_loss(total)
        return total

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: int = 1
    ) -> torch.Tensor:
        examples = inputs["examples"]
        outputs = self._forward(model, examples)
        if not examples:
            return outputs.sum() * 0
        self.seen.append((examples, outputs.detach()))  # left on the device until the next log: no waiting here
        # Ranks average their gradients, so this makes the step's loss the mean over its examples.
        return self.losses(examples, outputs).sum() * self.args.world_size / num_items_in_batch

    def get_eval_dataloader(self, eval_dataset: Any = None) -> list[MicroBatch]:
        return self._own_batches(self._examples("validation"))

    @torch.no_grad()
    def evaluation_loop(self, dataloader: list[MicroBatch], *_: Any, **__: Any) -> EvalLoopOutput:
        model = self.model_wrapped
        model.eval()
        self.callback_handler.eval_dataloader = dataloader
        computed = []
        for batch in dataloader:
            computed.append((batch, self._forward(model, batch)))
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        outputs = self._gather(computed, "validation")
        self.check_finite(all(value.isfinite().all() for value in outputs.values()), "a validation reward")
        examples = self.inputs.splits["validation"].examples
        loss = self.losses(examples, torch.cat([outputs[example] for example in examples])).mean().item()
        metrics = {"loss": loss, **self.summarise(outputs, validating=True)}
        return EvalLoopOutput(None, None, {f"eval_{name}": value for name, value in metrics.items()}, len(outputs))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.summarise(self._gather(self.seen, "train"), validating=False)
            logs["num_tokens"] = self.state.num_input_tokens_seen
            self.seen = []
        super().log(logs, start_time)

    def targets(self, examples: MicroBatch, like: torch.Tensor) -> torch.Tensor:
        return torch.tensor([example.target for example in examples]).to(like.device, non_blocking=like.is_cuda)

    def _own_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        rounds = cut_step(examples, self.budget, self.args.world_size, self.packed)
        return [batches[self.args.process_index] for batches in rounds if any(batches)]

    def _forward(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        # A rank without work still makes the pass: the others wait for it in every layer.
        filler = Example((self.inputs.splits["train"].examples[0].sequences[0][:2],), (), 0, start=1)
        return self.outputs(model, examples or [filler])

    def _examples(self, prefix: str) -> list[Example]:
        return [
            each for name, split in self.inputs.splits.items() if name.startswith(prefix) for each in split.examples
        ]

    def _gather(self, computed: list[tuple[MicroBatch, torch.Tensor]], prefix: str) -> Outputs:
        """Every rank's outputs, each example once, in the data's order."""
        examples = self._examples(prefix)
        numbers = {example: number for number, example in enumerate(examples)}
        own = [
            (numbers[example], rows.tolist())
            for batch, outputs in computed
            if batch
            for example, rows in zip(batch, outputs.cpu().split([len(each.sequences) for each in batch]), strict=True)
        ]
        return {examples[number]: torch.tensor(rows) for number, rows in sorted(gather_object(own))}
