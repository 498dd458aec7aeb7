"""A recipe to a finished model: check, start the ranks, train or resume, publish."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Trainer, TrainingArguments, get_scheduler

from reward_recipes.errors import UserError
from reward_recipes.hardware import use_all_cores
from reward_recipes.modeling.source import ModelSource
from reward_recipes.outputs import lock
from reward_recipes.recipe.distributed import barrier, start_ranks
from reward_recipes.recipe.plan import Plan
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training import record, run_folder
from reward_recipes.training.checkpointing import CheckpointingMixin, StopInTime
from reward_recipes.training.checks import check_before_loading, is_finished, notices
from reward_recipes.training.model import build_model


def train(recipe: Recipe, subject: str) -> None:
    """Train or resume `recipe`. Errors name it as `subject`."""
    use_all_cores()
    plan, finished = check_before_loading(recipe, subject), is_finished(recipe)
    args = trainer_arguments(plan)
    barrier()  # every rank has looked at the folder before the first one changes it
    if finished:
        args.distributed_state.print(f"{recipe.output_dir} already holds this run, finished. --overwrite repeats it.")
    else:
        with lock(Path(recipe.output_dir)) if args.should_save else nullcontext():
            _train(plan, args)
    barrier()  # not a gather: gloo frees its tensors on another thread, which aborts a process that is already exiting
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def trainer_arguments(plan: Plan) -> TrainingArguments:
    recipe = plan.recipe
    hidden_size = plan.shape.hidden
    settings = {"ddp_find_unused_parameters": False} | recipe.passed_on | recipe.trainer_arguments(plan)
    settings |= start_ranks(plan.sharding, plan.hardware, hidden_size, recipe.setting("ddp_timeout"))
    try:
        args = recipe.trl_config(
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
        raise UserError("One process sees several GPUs. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES.")
    return args


def _try_optimiser(args: TrainingArguments) -> None:
    """Build it on one parameter, so that a bad setting does not wait for the weights to load."""
    optimiser_class, settings = Trainer.get_optimizer_cls_and_kwargs(args)
    optimiser = optimiser_class([torch.nn.Parameter(torch.zeros(1, device=args.device))], **settings)
    get_scheduler(args.lr_scheduler_type, optimiser, 1, 1000, args.lr_scheduler_kwargs)


def build_trainer(plan: Plan, args: TrainingArguments) -> CheckpointingMixin:
    assert plan.inputs is not None
    checkpointing, budget = gather_object([plan.micro_batching])[0]  # ranks must cut a step alike, whatever their cards
    args.activation_checkpointing = args.gradient_checkpointing = checkpointing
    torch.backends.cuda.enable_cudnn_sdp(False)  # for padded batches too: their shapes seldom repeat
    model = build_model(plan, plan.inputs.tokenizer.pad_token_id, args.device)
    return plan.recipe.build_trainer(model, args, plan, budget)


def _train(plan: Plan, args: TrainingArguments) -> None:
    folder, say = Path(args.output_dir), args.distributed_state.print
    stop, run = StopInTime(plan.recipe), record.describe_run(plan)
    say(f"Data: {run['data']['source']}")
    for line in [*(f"{name}: {text}" for name, text in run["data"]["described"].items()), *notices(plan)]:
        say(line)
    trainer = build_trainer(plan, args)
    trainer.add_callback(stop)
    if args.should_save:  # only now, so that a model that fails to load replaces nothing
        if plan.recipe.overwrite:
            run_folder.clear(folder)
        for checkpoint in run_folder.remove_incomplete_checkpoints(folder):
            say(f"Removed {checkpoint}, which was incomplete.")
        run_folder.write_run(folder, run)
        record.write_recipe(folder, plan.recipe, plan.source)
    barrier()

    checkpointing = "on" if args.activation_checkpointing else "off"
    say(f"{run['hardware']}: {plan.steps} steps, {trainer.budget} tokens a micro-batch, checkpointing {checkpointing}.")
    checkpoints = run_folder.complete_checkpoints(folder)
    if checkpoints:
        say(f"Resuming from {checkpoints[-1]}.")
        args.eval_on_start = False
    trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)
    if stop.stopped:
        again = "Without --overwrite, the" if plan.recipe.overwrite else "The"
        say(f"Saved and stopped at step {trainer.state.global_step} of {plan.steps}. {again} same command resumes.")
    else:
        _finish(trainer, plan.source, run)


def _finish(trainer: CheckpointingMixin, source: ModelSource, run: dict[str, Any]) -> None:
    args = trainer.args
    folder, say = Path(args.output_dir), args.distributed_state.print
    step, best = trainer.state.global_step, trainer.state.best_global_step
    saved = folder / f"checkpoint-{best if best and args.load_best_model_at_end else step}"
    if is_checkpoint := gather_object([saved.exists()])[0]:
        step = run_folder.step_of(saved)
    else:
        saved = folder / "checkpoint-final"  # not marked complete, so a rerun clears it away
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
            say(f"Held-out {when}: {trainer.headline(metrics)}")
    say(f"The model is in {folder}.")


def _validation(history: list[dict[str, Any]], step: int) -> dict[str, float]:
    entries = [logs for logs in history if logs["step"] == step and "eval_runtime" in logs]
    entry: dict[str, Any] = entries[-1] if entries else {}
    timings = ("_runtime", "_per_second")
    return {key[5:]: value for key, value in entry.items() if key.startswith("eval_") and not key.endswith(timings)}
