"""A recipe to a finished model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainingArguments

from reward_recipes import distributed
from reward_recipes.backends.base import expandable_segments, restoring_process_state
from reward_recipes.hardware import Hardware, this_hardware, use_all_cores
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.storage.outputs import remove
from reward_recipes.tokens.examples import Inputs
from reward_recipes.training.arguments import start_backend
from reward_recipes.training.base_model import find_base_model
from reward_recipes.training.method import Method, tokenize
from reward_recipes.training.model import load_trainable
from reward_recipes.training.preflight import notices, preflight
from reward_recipes.training.saving import stopping
from reward_recipes.training.saving.publish import FinalCheckpoint, find_final_checkpoint, publish
from reward_recipes.training.saving.record import describe_run
from reward_recipes.training.saving.resumable import CheckpointingMixin
from reward_recipes.training.saving.run_folder import NEXT_STAGE, RunFolder


class Result(NamedTuple):
    output_dir: Path
    metrics: dict[str, float]  # of the validation of the model in `output_dir`; empty if there was none
    finished: bool = True  # False after a clean stop, from which the same call resumes


class Stage(NamedTuple):
    """A run that has been trained as far as it could go."""

    method: Method
    plan: Plan
    inputs: Inputs
    folder: RunFolder
    record: dict[str, Any]
    final: FinalCheckpoint | None  # None if it was stopped, or was published by an earlier launch


def train(method: Method, recipe_name: str, callbacks: Sequence[Any] = ()) -> Result:
    """Train or resume the method's recipe, on every rank. Errors call it `recipe_name`."""
    stopping.listen()
    use_all_cores()
    with ExitStack() as held_folders:
        run = last = train_stage(method, recipe_name, callbacks, held_folders)
        folder = run.folder.path
        if run.folder.is_finished:
            distributed.say(f"{folder} already holds this run, finished. --overwrite repeats it.")
            return Result(folder, run.folder.finished_validation())
        if run.final and (next_method := run.method.next_stage(run.final.weights, folder / NEXT_STAGE)):
            distributed.say(f"Training has finished, in {run.final.weights}. Hardening follows.")
            last = train_stage(next_method, "Hardening", (), held_folders)
        is_first_rank = distributed.rank() == 0
        distributed.leave()  # so that no rank waits, or times out, while the first one publishes
        if run.final is None or last.final is None:
            return Result(folder, {}, finished=False)
        if is_first_rank:
            conclusions = last.method.conclusions(last.final.validation, last.final.notes)
            final = run.final._replace(
                weights=last.final.weights, validation=last.final.validation, notes=last.final.notes
            )
            publish(final, conclusions, run.method, run.plan, run.inputs, run.record)
    if is_first_rank:
        remove(folder / NEXT_STAGE)
    return Result(folder, last.final.validation)


def train_stage(method: Method, recipe_name: str, callbacks: Sequence[Any], held_folders: ExitStack) -> Stage:
    """Plan the run, check it, take its folder, and train until the end or a stop."""
    folder = RunFolder(method.recipe)
    plan, inputs = plan_run(method, folder, this_hardware(method.recipe.use_cpu))
    recipe = plan.recipe  # with the optimiser that the plan chose
    method = replace(method, recipe=recipe)
    record = describe_run(method, plan, inputs)
    preflight(method, plan, folder, record["identity"], recipe_name)  # it refuses before any weights are fetched

    with restoring_process_state(), expandable_segments(recipe, plan.hardware):
        args, plan = start_backend(method, plan)
        held_folders.enter_context(folder.held())
        final = None
        if not folder.is_finished:
            # An earlier launch may have finished training, and ended before it had published.
            final = None if recipe.overwrite else find_final_checkpoint(folder.path, recipe)
            if final is None and load_and_train(method, plan, inputs, args, folder, record, callbacks):
                final = find_final_checkpoint(folder.path, recipe)
    return Stage(method, plan, inputs, folder, record, final)


def plan_run(method: Method, folder: RunFolder, hardware: Hardware) -> tuple[Plan, Inputs]:
    """Find the base model, without its weights, tokenise the data, and plan."""
    recipe = folder.with_resumed_settings(method.recipe)
    source = find_base_model(recipe)
    inputs = tokenize(method, source, folder.data_rules)
    return make_plan(recipe, source, hardware, inputs, folder.resumed_backend), inputs


def load_and_train(
    method: Method,
    plan: Plan,
    inputs: Inputs,
    args: TrainingArguments,
    folder: RunFolder,
    record: dict[str, Any],
    callbacks: Sequence[Any],
) -> bool:
    """Load the model, and train it from the latest checkpoint. Return False if it was asked to stop before the end."""
    distributed.say(f"Data: {record['data']['source']}")
    for name, split in inputs.splits.items():
        distributed.say(f"{name}: {split}")
    for line in (*notices(method, plan), str(plan)):
        distributed.say(line)

    trainer = None if folder.stop_is_requested() else build_trainer(method, plan, inputs, args)
    if trainer is None or folder.stop_is_requested():  # loading may have taken half an hour
        if method.recipe.overwrite:
            folder.begin(plan, record)  # or the old model would pass for this run's result
        distributed.say("Stopped as asked, before any step. Without --overwrite, the same command starts the run.")
        return False
    checkpoint = folder.begin(plan, record)  # only now, so that a model that fails to load replaces nothing
    reached_end = trainer.train_from(checkpoint, callbacks)
    trainer.release_memory()
    return reached_end


def build_trainer(method: Method, plan: Plan, inputs: Inputs, args: TrainingArguments) -> CheckpointingMixin:
    model = load_trainable(method, plan, inputs.tokenizer, args.device)
    return method.trainer_class(model, args, method, plan, inputs)
