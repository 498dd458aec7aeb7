"""Training on the packed path, with a step of `global_batch_size` examples on any number of ranks."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput
from typing_extensions import override

from reward_recipes import distributed
from reward_recipes.packing.attention import unpacked_mixers
from reward_recipes.packing.check import try_enable_packing
from reward_recipes.packing.row import FinalStates, send
from reward_recipes.storage.outputs import write_versioned
from reward_recipes.tokens.examples import TokenizedExample, tokens_needed
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.training.saving.resumable import CheckpointingMixin
from reward_recipes.training.saving.run_folder import Run
from reward_recipes.training.steps import MicroBatch, Steps, cut_step
from reward_recipes.training.validation import OUTCOMES, OUTCOMES_VERSION, Outcomes

Outputs = dict[TokenizedExample, torch.Tensor]
"""Each example's outputs: (sequences, outputs)."""
Computed = list[tuple[MicroBatch, torch.Tensor]]
"""One rank's micro-batches, each with its outputs."""


class PackedTrainer(CheckpointingMixin):
    """A mixin: `class X(PackedTrainer, RewardTrainer)`. Implement `outputs`, `final_states`, `losses` and `summarise`.

    To the Trainer, a whole step is one batch. Every rank sees all of its examples, and takes its own micro-batches.
    """

    def __init__(self, model: Any, args: TrainingArguments, run: Run) -> None:
        self.packed = False  # until the start-up check has passed
        self.unlogged: Computed = []
        self.unlogged_examples: list[TokenizedExample] = []  # of all ranks, without ties
        self.validated_step = -1
        self.validation_record: dict[str, Any] | None = None  # which rows it got right, for `compare`
        self.needs_rehearsal = run.plan.is_tight
        # Layers such as linear attention see a padded batch, so a micro-batch is budgeted as if it were padded.
        self.pads_inside = bool(unpacked_mixers(model))
        # The examples are tokenised already. TRL and the loggers want only to know how many there are.
        splits = run.inputs.splits
        sizes = {name: Dataset.from_dict({"row": range(len(split.examples))}) for name, split in splits.items()}
        super().__init__(model, args, run, train_dataset=sizes["train"], eval_dataset=sizes["validation"])

    # What a method implements.
    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """Return the outputs of the wrapped `model`: (sequences, outputs)."""
        raise NotImplementedError

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        """Return the hidden states of `sequences`, packed or padded. The start-up check compares the two."""
        raise NotImplementedError

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Return the losses, (examples,), from `outputs`, (sequences, outputs)."""
        raise NotImplementedError

    def training_losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Return `losses` with any term that only training has. Validation measures the model that is saved."""
        return self.losses(examples, outputs)

    def outcomes(self, outputs: Outputs) -> Outcomes | None:
        """Return which of these validation examples the model got right, or None if there is no right and wrong."""
        return None

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        """Return the method's metrics over these examples. Those of pairs' `outcomes` are added to a validation's."""
        raise NotImplementedError

    def loss_divisor(self, examples: Sequence[TokenizedExample]) -> int:
        """Return the divisor of these examples' summed losses."""
        return len(examples)

    def shuffled_together(self) -> list[list[TokenizedExample]]:
        """Return the training examples in the groups that stay side by side when the data is shuffled."""
        split = self.inputs.splits["train"]
        if self.inputs.rules.groups_responses and self.args.train_sampling_strategy == "random":
            return split.response_groups
        return [[example] for example in split.examples]

    # The steps.
    @override
    def get_train_dataloader(self) -> Steps:
        args, size = self.args, self.recipe.global_batch_size
        seed = None
        if args.train_sampling_strategy == "random":
            seed = args.seed if args.data_seed is None else args.data_seed
        cuts_groups = self.inputs.rules.groups_responses
        return Steps(self.shuffled_together(), size, seed, args.dataloader_drop_last, cuts_groups)

    @override
    def get_resumed_dataloader(self, dataloader: Steps, num_batches: int) -> Steps:
        return replace(dataloader, skip=num_batches)

    @override
    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.recipe.global_batch_size

    def before_first_step(self) -> None:
        """Choose the packed or the padded path, alike on every rank. A ZeRO-3 model cannot run any earlier."""
        self.model_wrapped.eval()
        reason = try_enable_packing(
            self.model,
            self.recipe.packing,
            self.recipe.max_length,
            partial(self.final_states, self.model_wrapped),
            torch.bfloat16 if self.args.bf16 else self.model.get_input_embeddings().weight.dtype,
            worst_of_ranks=lambda distance: max(distributed.gather(lambda: distance)),
        )
        self.packed = reason is None
        distributed.say(f"Using padded batches: {reason}." if reason else "Using the packed path.")

    @override
    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        """Accumulate the gradients of this rank's micro-batches. The Trainer then takes the optimiser's step."""
        examples = inputs["examples"]
        batches = self.own_batches(examples)
        divisor = self.loss_divisor(examples)
        has_optimiser_state = self.recipe.uses_compact_adamw or self.state.global_step > 0
        if self.needs_rehearsal and has_optimiser_state:
            self._rehearse(model)
        total = torch.zeros((), device=self.args.device)
        for number, batch in enumerate(batches, 1):
            total += self._accumulate(model, batch, divisor, is_last=number == len(batches))
        self.unlogged_examples += [example for example in examples if not example.is_tie]
        self.state.num_input_tokens_seen += sum(tokens_needed([example]) for example in examples)
        self.check_finite(bool(total.isfinite()), "the loss")
        return total

    def _accumulate(self, model: Any, batch: MicroBatch, divisor: float, is_last: bool) -> torch.Tensor:
        self.accelerator.sync_gradients = is_last
        syncs = is_last or self.plan.backend.syncs_every_micro_batch
        with nullcontext() if syncs else self.accelerator.no_sync(model):
            return super().training_step(model, {"examples": batch}, divisor)

    def _rehearse(self, model: Any) -> None:
        """Run the micro-batch of the longest example now, so that a lack of memory shows in the first minutes.

        Its loss is divided by infinity, so it adds nothing to the gradient.
        """
        self.needs_rehearsal = False
        steps = [step["examples"] for step in islice(self.get_train_dataloader(), self.state.max_steps)]
        longest = max(chain(*steps), key=lambda example: sum(map(len, example.sequences)))
        rounds = self._cut(next(step for step in steps if longest in step))
        batch = next(batch for batch in chain(*rounds) if longest in batch)
        device = self.args.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # dropout must not see it either
            self._accumulate(model, batch, math.inf, is_last=False)
        self.unlogged.pop()

    @override
    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: float = 1
    ) -> torch.Tensor:
        examples = inputs["examples"]
        outputs = self.outputs_or_dummy(model, examples)
        if not examples:
            return outputs.sum() * 0
        self.unlogged.append((examples, outputs.detach()))  # left on the device until the next log: no waiting here
        # Ranks average their gradients, so this makes the step's loss the mean over its examples.
        return self.training_losses(examples, outputs).sum() * self.args.world_size / num_items_in_batch

    def own_batches(self, examples: Sequence[TokenizedExample]) -> list[MicroBatch]:
        return [batches[self.args.process_index] for batches in self._cut(examples) if any(batches)]

    def _cut(self, examples: Sequence[TokenizedExample]) -> list[list[MicroBatch]]:
        packed = self.packed and not self.pads_inside
        return cut_step(examples, self.plan.micro_batching.token_budget, self.args.world_size, packed)

    def outputs_or_dummy(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """Return `outputs`. A rank without examples runs two tokens, since the others wait for it in every layer."""
        first_tokens = self.inputs.splits["train"].examples[0].sequences[0][:2]
        return self.outputs(model, examples or [TokenizedExample((first_tokens,), (), 0, start=1)])

    def compute(self, batches: Iterable[MicroBatch], examples: Sequence[TokenizedExample]) -> Outputs:
        """Run the model on this rank's `batches`, and return what all ranks have computed of `examples`."""
        computed = [(batch, self.outputs_or_dummy(self.model_wrapped, batch)) for batch in batches]
        return gather_outputs(computed, examples)

    def targets(self, examples: MicroBatch, like: torch.Tensor) -> torch.Tensor:
        return send(torch.tensor([example.target for example in examples]), like.device)

    # Validation and logs.
    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> list[MicroBatch]:
        return self.own_batches(self.examples_of("validation"))

    @override
    @torch.no_grad()
    def evaluation_loop(self, dataloader: list[MicroBatch], *_: Any, **__: Any) -> EvalLoopOutput:
        self.model_wrapped.eval()
        outputs = self.compute(dataloader, self.examples_of("validation"))
        self.check_finite(all(value.isfinite().all() for value in outputs.values()), "a validation reward")
        sets = {
            name: {example: outputs.pop(example) for example in split.examples}
            for name, split in self.inputs.validation_sets.items()
        }
        metrics = {"loss": self._mean_loss(self.inputs.splits["validation"].examples, outputs)}
        metrics |= self.summarise(outputs, validating=True)
        self.validated_step = self.state.global_step
        outcomes = self.outcomes(outputs)
        if outcomes and outcomes.labels is None:
            metrics |= outcomes.pair_metrics()
        set_records = {}
        for name, set_outputs in sets.items():
            metrics[f"loss_set_{name}"] = self._mean_loss(list(set_outputs), set_outputs)
            if set_outcomes := self.outcomes(set_outputs):
                metrics[f"accuracy_set_{name}"] = set_outcomes.accuracy
                set_records[name] = set_outcomes.record(self.inputs.validation_sets[name].is_held_out)
        if outcomes:
            self.validation_record = outcomes.record(self.inputs.is_held_out) | {"sets": set_records}
        self.after_validation(outputs, metrics)
        return EvalLoopOutput(None, None, {f"eval_{name}": value for name, value in metrics.items()}, len(outputs))

    def _mean_loss(self, examples: MicroBatch, outputs: Outputs) -> float:
        losses = self.losses(examples, torch.cat([outputs[example] for example in examples]))
        return (losses.sum() / self.loss_divisor(examples)).item()

    def after_validation(self, outputs: Outputs, metrics: dict[str, float]) -> None:
        """Called on every rank, with the model still in evaluation mode."""

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            outputs = gather_outputs(self.unlogged, self.unlogged_examples)
            self.unlogged = []
            self.unlogged_examples = []
            logs |= self.summarise(outputs, validating=False) if outputs else {}
            logs["num_tokens"] = self.state.num_input_tokens_seen
        super().log(logs, start_time)

    def examples_of(self, prefix: str) -> list[TokenizedExample]:
        """Return the examples of every split whose name begins with `prefix`."""
        splits = [split for name, split in self.inputs.splits.items() if name.startswith(prefix)]
        return [example for split in splits for example in split.examples]

    def notes(self) -> dict[str, Any]:
        return {"packed": self.packed}

    def save_records(self, folder: Path) -> None:
        super().save_records(folder)
        if self.validation_record and self.validated_step == self.state.global_step:
            write_versioned(folder / OUTCOMES, OUTCOMES_VERSION, self.validation_record)

    @override
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """TRL would tokenise the placeholder. This can go once its preference trainers can be told to skip that."""
        return dataset


def gather_outputs(computed: Computed, examples: Sequence[TokenizedExample]) -> Outputs:
    """Return what any rank has computed of `examples`: each once, in their order, on the CPU."""
    numbers = {example: number for number, example in enumerate(examples)}
    on_this_rank: dict[int, list[list[float]]] = {}
    for batch, outputs in computed:
        rows = iter(outputs.tolist())
        by_example = {example: list(islice(rows, len(example.sequences))) for example in batch}
        on_this_rank |= {numbers[example]: values for example, values in by_example.items() if example in numbers}
    merged = {number: values for part in distributed.gather(lambda: on_this_rank) for number, values in part.items()}
    return {examples[number]: torch.tensor(merged[number]) for number in sorted(merged)}
