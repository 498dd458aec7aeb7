"""A recipe to a finished model: check, start the ranks, train or resume, publish."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Trainer, TrainingArguments, get_scheduler

from reward_recipes.errors import UserError
from reward_recipes.hardware import use_all_cores
from reward_recipes.modeling.source import Notes, Source
from reward_recipes.outputs import lock
from reward_recipes.recipe.distributed import start_ranks
from reward_recipes.recipe.plan import Plan
from reward_recipes.recipe.reading import read_recipe
from reward_recipes.recipe.schema import CONFIGS
from reward_recipes.training import record, run_folder
from reward_recipes.training.bradley_terry import BradleyTerryTrainer
from reward_recipes.training.checks import check_before_loading, is_finished, notices
from reward_recipes.training.dpo import DpoTrainer
from reward_recipes.training.model import build_model, quantization
from reward_recipes.training.regression import RegressionTrainer, regression_notes
from reward_recipes.training.rloo import RlooTrainer, rloo_arguments
from reward_recipes.training.safety import SafeRun, StopInTime


def train(path: Path, overrides: Sequence[str] = ()) -> None:
    use_all_cores()
    recipe = read_recipe(path, overrides)
    source, plan = check_before_loading(recipe, str(path))
    folder, finished = Path(recipe.output_dir), is_finished(recipe)
    args = trainer_arguments(plan, source)
    say = args.distributed_state.print
    gather_object([None])  # every rank has looked at the folder before the first one changes it
    if finished:
        say(f"{folder} already holds this run, finished. Pass --overwrite to train it again.")
    else:
        with lock(folder) if args.should_save else nullcontext():
            _train(plan, source, args)
    if torch.distributed.is_initialized():
        # Not a gather: gloo frees its tensors on another thread, which aborts a process that is already exiting.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def trainer_arguments(plan: Plan, source: Source) -> TrainingArguments:
    recipe = plan.recipe
    hidden_size = source.config.get_text_config().hidden_size
    settings = {"ddp_find_unused_parameters": False} | recipe.passed_on
    if recipe.method == "rloo":
        settings |= rloo_arguments(plan, source)
    else:
        settings |= {"max_length": recipe.max_length, "per_device_train_batch_size": 1}
    settings |= start_ranks(plan.sharding, plan.hardware, hidden_size, recipe.setting("ddp_timeout"))
    try:
        args = CONFIGS[recipe.method](
            output_dir=recipe.output_dir,
            bf16=plan.precision.bf16,
            logging_nan_inf_filter=False,
            disable_dropout=False,  # done as the model is built, sparing `lora_dropout`
            **settings,
        )
        _try_optimiser(args)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"Transformers refuses the recipe's settings: {error}") from None
    if getattr(args, "activation_offloading", False) and args.use_cpu:
        raise UserError("`activation_offloading` moves activations off a GPU, and there is none. Remove it.")
    if args.n_gpu > 1:
        raise UserError(
            "Several GPUs are visible to one process. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES."
        )
    return args


def _try_optimiser(args: TrainingArguments) -> None:
    """On one parameter, so that a bad setting does not wait for the weights to load."""
    optimiser_class, settings = Trainer.get_optimizer_cls_and_kwargs(args)
    optimiser = optimiser_class([torch.nn.Parameter(torch.zeros(1, device=args.device))], **settings)
    get_scheduler(args.lr_scheduler_type, optimiser, 1, 1000, args.lr_scheduler_kwargs)


def build_trainer(plan: Plan, source: Source, args: TrainingArguments) -> SafeRun:
    recipe, inputs = plan.recipe, plan.inputs
    assert inputs is not None
    checkpointing, budget = gather_object([plan.choice])[0]  # ranks must cut a step alike, whatever their cards
    args.activation_checkpointing = args.gradient_checkpointing = checkpointing
    torch.backends.cuda.enable_cudnn_sdp(False)  # for padded batches too: their shapes seldom repeat
    model = build_model(recipe, source, inputs, plan.sharding, plan.precision, args.device)
    notes = Notes(recipe.method, recipe.max_length, quantization=quantization(recipe))
    if recipe.use_peft:
        notes = replace(notes, base_dtype=plan.precision.weights, base_fingerprint=source.root.fingerprint())
    if recipe.method == "rloo":
        return RlooTrainer(model, args, recipe, inputs, notes, plan.row_tokens(budget))
    if recipe.method == "dpo":
        notes = replace(
            notes,
            reference=source.lasting_name,
            reference_revision=source.revision,
            reference_fingerprint=source.fingerprint(),
        )
        return DpoTrainer(model, args, recipe, inputs, notes, budget)
    if recipe.method == "regression":
        return RegressionTrainer(
            model, args, recipe, inputs, regression_notes(notes, recipe, inputs, source.notes), budget
        )
    return BradleyTerryTrainer(model, args, recipe, inputs, notes, budget)


def _train(plan: Plan, source: Source, args: TrainingArguments) -> None:
    folder, say = Path(args.output_dir), args.distributed_state.print
    stop, run = StopInTime(plan.recipe), record.describe_run(plan, source)
    say(f"Data: {run['data']['source']}")
    for line in [*(f"{name}: {text}" for name, text in run["data"]["described"].items()), *notices(plan, source)]:
        say(line)
    trainer = build_trainer(plan, source, args)
    trainer.add_callback(stop)
    if args.should_save:  # only now, so that a model that fails to load replaces nothing
        for checkpoint in run_folder.tidy(folder, plan.recipe.overwrite):
            say(f"Removed {checkpoint}, which was not whole.")
        run_folder.write_run(folder, run)
        record.write_recipe(folder, plan.recipe, source)
    gather_object([None])

    checkpointing = "on" if args.activation_checkpointing else "off"
    say(f"{run['hardware']}: {plan.steps} steps, {trainer.budget} tokens a micro-batch, checkpointing {checkpointing}.")
    checkpoints = run_folder.whole_checkpoints(folder)
    if checkpoints:
        say(f"Resuming from {checkpoints[-1]}.")
        args.eval_on_start = False
    trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)
    if stop.stopped:
        again = "Without --overwrite, the" if plan.recipe.overwrite else "The"
        say(f"Saved and stopped at step {trainer.state.global_step} of {plan.steps}. {again} same command carries on.")
    else:
        _finish(trainer, source, run)


def _finish(trainer: SafeRun, source: Source, run: dict[str, Any]) -> None:
    args = trainer.args
    folder, say = Path(args.output_dir), args.distributed_state.print
    step, best = trainer.state.global_step, trainer.state.best_global_step
    saved = folder / f"checkpoint-{best if best and args.load_best_model_at_end else step}"
    if is_checkpoint := gather_object([saved.exists()])[0]:
        step = run_folder.step_of(saved)
    else:
        saved = folder / "checkpoint-final"  # unsealed, so a rerun clears it away
        trainer.save_model(str(saved))
    if not args.should_save:
        return
    history = trainer.state.log_history
    run |= {"finished": True, "step": step, "packed": trainer.packed, "validation": _validation(history, step)}
    trainer.state.save_to_json(str(folder / "trainer_state.json"))
    run_folder.publish(saved, folder)
    record.write_model_card(folder, trainer.recipe, source, run)
    run_folder.write_run(folder, run)
    if not is_checkpoint:
        shutil.rmtree(saved)
    for when, metrics in (("before training", _validation(history, 0)), (f"at step {step}", run["validation"])):
        if metrics:
            say(f"Held-out {when}: {_headline(metrics)}")
    say(f"The model is in {folder}.")


def _validation(history: list[dict[str, Any]], step: int) -> dict[str, float]:
    entries = [each for each in history if each["step"] == step and "eval_runtime" in each]
    entry: dict[str, Any] = entries[-1] if entries else {}
    timings = ("_runtime", "_per_second")
    return {key[5:]: value for key, value in entry.items() if key.startswith("eval_") and not key.endswith(timings)}


def _headline(metrics: dict[str, float]) -> str:
    if "cut_off" in metrics:
        return "reward {reward:.3f} (the model's score {score:.3f}), {length:.0f} tokens, {cut_off:.0%} cut off".format(
            **metrics
        )
    shares = [f"{name.replace('_', ' ')} {value:.1%}" for name, value in metrics.items() if name.startswith("accuracy")]
    return ", ".join([*shares, f"loss {metrics['loss']:.3f}"]).replace("accuracy strength", "strength")
