"""What keeps a run safe while it trains: complete checkpoints, an exact resume, and no NaN going unseen."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from typing_extensions import override

from reward_recipes import distributed
from reward_recipes.backends.compact_adamw import CompactAdamW
from reward_recipes.errors import UserError
from reward_recipes.models.classifiers import classifier_class
from reward_recipes.models.loading import load_pretrained, quietly
from reward_recipes.models.lora import whole_adapter_as_trainable
from reward_recipes.models.source import RewardModelMetadata, find_model
from reward_recipes.models.weight_files import apply_umask
from reward_recipes.planning.advice import out_of_memory
from reward_recipes.storage.outputs import explaining_a_full_disk, sync
from reward_recipes.training.arguments import optimiser_for
from reward_recipes.training.progress import Progress
from reward_recipes.training.saving import checkpoints, stopping
from reward_recipes.training.saving.run_folder import LOGS, Run
from reward_recipes.training.saving.schedule import BackgroundWriter, Schedule


class CheckpointingMixin(Trainer):
    """A mixin: `class X(CheckpointingMixin, RLOOTrainer)`. TRL's trainer gets `trl_arguments`."""

    def __init__(self, model: Any, args: Any, run: Run, **trl_arguments: Any) -> None:
        self.method = run.method
        self.plan = plan = run.plan
        self.recipe = recipe = plan.recipe
        self.inputs = run.inputs
        self.writer = BackgroundWriter()
        self.schedule = Schedule(plan, self.writer)
        self.metadata = RewardModelMetadata(recipe.method, recipe.max_length, quantization=recipe.quantization)
        if recipe.use_peft:
            fingerprint = plan.source.root.fingerprint()
            self.metadata = replace(self.metadata, base_dtype=plan.precision.weights, base_fingerprint=fingerprint)

        trained = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        super().__init__(model, args=args, processing_class=run.inputs.tokenizer, **trl_arguments)
        if recipe.quantized and not plan.backend.keeps_master_weights:
            for parameter, data in trained:  # TRL has made them bf16, which loses small updates
                parameter.data = data
        if recipe.uses_compact_adamw:
            self.optimizer_cls_and_kwargs = optimiser_for(plan, args)
        if recipe.trains_policy:
            model.config.use_cache = True  # it is saved, and whoever generates wants it; training passes its own
            if "ref" in getattr(model, "peft_config", ()):
                model.delete_adapter("ref")  # TRL's copy of an adapter that is still zero
        self.add_callback(_TrainerEvents(self))
        if self.pop_callback(ProgressCallback) or self.pop_callback(PrinterCallback):  # a notebook keeps its own table
            self.add_callback(Progress(run.method.headline))

    def before_first_step(self) -> None:
        """Called once the model is wrapped and sharded, and any checkpoint is loaded."""

    def allocate_optimiser_state(self) -> None:
        optimiser = self.optimizer
        while hasattr(optimiser, "optimizer"):  # Accelerate and DeepSpeed each wrap it
            optimiser = optimiser.optimizer
        if isinstance(optimiser, CompactAdamW) and self.is_deepspeed_enabled:
            optimiser.allocate_state(self.model_wrapped.optimizer.fp32_partitioned_groups_flat)  # whatever their dtype
        elif isinstance(optimiser, CompactAdamW):
            optimiser.allocate_state(tensor for group in optimiser.param_groups for tensor in group["params"])

    def notes(self) -> dict[str, Any]:
        """Return what `run.json` is to say of the present weights, if they are published."""
        return {"packed": False}

    def train_from(self, checkpoint: Path | None, callbacks: Sequence[Any]) -> bool:
        """Train, and return whether the run has reached its end. If not, a checkpoint holds its last step."""
        for callback in (*callbacks, self.schedule):
            self.add_callback(callback)
        if checkpoint:
            distributed.say(f"Resuming from {checkpoint}.")
            self.args.eval_on_start = False
        with stopping.saving_on_sigterm(), explaining_a_full_disk(Path(self.args.output_dir)):
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            except torch.OutOfMemoryError:
                raise UserError(out_of_memory(self.plan, self.state.global_step + 1)) from None
            finally:
                self.writer.wait()
            progress = f"at step {self.state.global_step} of {self.state.max_steps}"
            if self.schedule.stopped:
                command = "Without --overwrite, the same command" if self.recipe.overwrite else "The same command"
                distributed.say(f"Saved and stopped {progress}. {command} resumes.")
                return False
            has_steps_left = self.state.global_step < self.state.max_steps
            if has_steps_left and self.schedule.is_out_of_patience(self.args, self.state):
                patience, metric = self.recipe.early_stopping_patience, self.args.metric_for_best_model
                distributed.say(f"Stopped early {progress}: {patience} validations gave no better {metric}.")
            self._write_final_checkpoint()
        return True

    def release_memory(self) -> None:
        """Give up the model's and the optimiser's memory, which a later run in this process will need."""
        if self.is_deepspeed_enabled:
            self.model_wrapped.destroy()  # its hooks would keep everything alive
        self.accelerator.free_memory()

    def _write_final_checkpoint(self) -> None:
        """Save the logs. Save the weights too, unless the last or the best checkpoint is intact."""
        folder, last, best = Path(self.args.output_dir), self.state.global_step, self.state.best_global_step
        final = folder / checkpoints.FINAL
        steps = {last, best} if best and self.args.load_best_model_at_end else {last}

        def is_saved() -> bool:
            return any(not checkpoints.damage(folder / f"checkpoint-{step}", weights_only=True) for step in steps)

        if not distributed.on_first_rank(is_saved):
            self.save_model(str(final))
            self.writer.wait()
            if not distributed.on_first_rank(lambda: any(final.glob("*.safetensors"))):
                raise UserError(f"{final} holds no weights. With FSDP, set fsdp_state_dict_type to FULL_STATE_DICT.")
        if self.args.should_save:
            final.mkdir(exist_ok=True)
            self.state.save_to_json(str(final / LOGS))
            sync(final)
            checkpoints.mark_complete(final, resumable=False, best_step=best, notes=self.notes())

    def complete_checkpoint(self) -> None:
        """Sync the checkpoint that the Trainer has just written, mark it complete, and only then remove older ones."""
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        resumable = not self.args.save_only_model
        finish = partial(self._finish_checkpoint, checkpoint, resumable, self.state.best_global_step, self.notes())
        if resumable:
            distributed.barrier()  # every rank has written its part
            if self.args.local_process_index == 0:  # each node has a cache of its own
                sync(checkpoint)
            distributed.barrier()
            distributed.on_first_rank(finish)
        elif self.args.should_save:  # the first rank alone has written anything
            self.writer.submit(sync, checkpoint)
            self.writer.submit(finish)
        is_published_at_once = self.state.global_step >= self.state.max_steps and not resumable
        if self.args.should_save and not is_published_at_once:
            self.writer.submit(checkpoints.record_hashes, checkpoint)

    def _finish_checkpoint(self, checkpoint: Path, resumable: bool, best: int | None, notes: dict[str, Any]) -> None:
        checkpoints.mark_complete(checkpoint, resumable, best, notes)
        checkpoints.remove_old_checkpoints(checkpoint.parent, self.recipe.save_total_limit, best)
        if self.recipe.save_state_steps is not None:
            checkpoints.remove_optimizer_state(checkpoint.parent, keep_newest=True)

    def check_finite(self, finite: bool, what: str) -> None:
        if distributed.on_any_rank(not finite):
            self.writer.wait()
            saved = checkpoints.complete_checkpoints(Path(self.args.output_dir))
            kept = f"{saved[-1]} is the last good checkpoint" if saved else "No checkpoint had been saved"
            raise UserError(
                f"Training diverged after step {self.state.global_step}: {what} is not finite (NaN or "
                f"infinite). {kept}. Lower `learning_rate` or lengthen `warmup_steps`, and rerun with --overwrite."
            )

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        trained = [getattr(weight, "ds_tensor", weight) for weight in self.model.parameters() if weight.requires_grad]
        self.check_finite(all(tensor.isfinite().all() for tensor in trained), "a weight")
        self.writer.wait()  # so that the host holds one copy of the weights at most
        with whole_adapter_as_trainable(self.model):  # under ZeRO-3, the Trainer gathers only what is trainable
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            self.save_records(Path(output_dir or self.args.output_dir))

    @override
    def _save(self, output_dir: str, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        """DeepSpeed has gathered a copy of the weights on the host, so the GPUs need not wait for the disk."""
        write = super()._save

        def save(weights: dict[str, torch.Tensor] | None) -> None:
            with quietly():
                write(output_dir, weights)
            if self.args.should_save:  # on another rank, the folder may not exist yet
                apply_umask(Path(output_dir))

        if not (self.is_deepspeed_enabled and self.args.save_only_model and self.args.should_save):
            return save(state_dict)
        Path(output_dir).mkdir(exist_ok=True)
        self.writer.submit(save, deepcopy(state_dict) if self.args.use_cpu else state_dict)  # a CPU gathers no copy

    def save_records(self, folder: Path) -> None:
        """Write our own files beside the weights."""
        self.metadata.save(folder)
        self.inputs.trained_on.save(folder)

    @override
    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write one at each checkpoint. Ours is written when the run has finished."""

    @override
    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Stop before a NaN reaches the weights. This can go once `on_pre_optimizer_step` is given the norm."""
        norm = super()._get_grad_norm(model, grad_norm)
        self.check_finite(norm is None or 0 <= float(norm) < math.inf, "the gradient")  # DeepSpeed says -1 for NaN
        return norm

    @override
    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        """The Trainer takes one more step when it resumes from its last. This can go once it checks that itself."""
        has_steps_left = self.state.global_step < self.state.max_steps
        if has_steps_left and not self.schedule.is_out_of_patience(self.args, self.state):
            super()._run_epoch(*arguments, **keywords)

    @override
    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        """The Trainer skips tensors that a family renames as it saves. This can go once it maps the names back."""
        if self.recipe.use_peft or self.plan.backend.shards_weights:
            return super()._load_from_checkpoint(checkpoint, model)
        source = find_model(checkpoint, None, self.recipe.trust_remote_code)
        model_class = AutoModelForCausalLM if self.recipe.trains_policy else classifier_class(source)
        saved, _ = load_pretrained(model_class, source, getattr(torch, self.plan.precision.trained), None)
        self.model.load_state_dict(saved.state_dict())

    @override
    def _load_best_model(self) -> None:
        """Do nothing, since publishing reads the best checkpoint's files."""


class _TrainerEvents(TrainerCallback):
    def __init__(self, trainer: CheckpointingMixin) -> None:
        self.trainer = trainer

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.allocate_optimiser_state()
        self.trainer.before_first_step()

    @override
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.complete_checkpoint()
