"""A recipe to a finished model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainingArguments

from reward_recipes import distributed
from reward_recipes.backends.sharding import expandable_segments, restoring_process_state
from reward_recipes.hardware import Hardware, this_hardware, use_all_cores
from reward_recipes.planning.plan import make_plan
from reward_recipes.storage.outputs import OVERWRITE, remove
from reward_recipes.training.arguments import start_backend
from reward_recipes.training.method import Method, tokenize
from reward_recipes.training.model import load_trainable
from reward_recipes.training.preflight import find_base_model, notices, preflight
from reward_recipes.training.saving import stopping
from reward_recipes.training.saving.resumable import CheckpointingMixin
from reward_recipes.training.saving.run_folder import (
    NEXT_STAGE,
    FinalCheckpoint,
    Run,
    RunFolder,
    find_final_checkpoint,
    publish,
)


class Result(NamedTuple):
    output_dir: Path
    metrics: dict[str, float]  # of the validation of the model in `output_dir`; empty if there was none
    finished: bool = True  # False after a clean stop, from which the same call resumes


def train(method: Method, recipe_name: str, callbacks: Sequence[Any] = ()) -> Result:
    """Train or resume the method's recipe, on every rank. Errors call it `recipe_name`."""
    stopping.listen()
    use_all_cores()
    folder = RunFolder(method.recipe)
    with ExitStack() as locks:
        run, final = train_stage(method, folder, recipe_name, callbacks, locks)
        if folder.is_finished:
            distributed.say(f"{folder.path} already holds this run, finished. To repeat it, pass {OVERWRITE}.")
            return Result(folder.path, folder.finished_validation())
        if final and (next_method := run.method.next_stage(final.weights, folder.path / NEXT_STAGE)):
            distributed.say(f"Training has finished, in {final.weights}. Hardening follows.")
            method = next_method
            _, later = train_stage(method, RunFolder(method.recipe), "Hardening", (), locks)
            final = later and final._replace(weights=later.weights, validation=later.validation, notes=later.notes)
        is_first_rank = distributed.rank() == 0
        distributed.leave()  # so that no rank waits, or times out, while the first one publishes
        if final is None:
            return Result(folder.path, {}, finished=False)
        if is_first_rank:
            publish(run, final, method.conclusions(final.validation, final.notes))
    if is_first_rank:
        remove(folder.path / NEXT_STAGE)
    return Result(folder.path, final.validation)


def train_stage(
    method: Method, folder: RunFolder, recipe_name: str, callbacks: Sequence[Any], locks: ExitStack
) -> tuple[Run, FinalCheckpoint | None]:
    """Plan the run, check it, lock its folder and train. Nothing is final after a stop, or in a finished folder."""
    run = plan_run(method, folder, this_hardware(method.recipe.use_cpu))
    preflight(run, folder, recipe_name)  # it refuses before any weights are fetched

    with restoring_process_state(), expandable_segments(run.plan.recipe, run.plan.hardware):
        args, run.plan = start_backend(run.method, run.plan)
        locks.enter_context(folder.held())
        if folder.is_finished:
            return run, None
        # An earlier launch may have finished training, and ended before it had published.
        find_final = partial(find_final_checkpoint, folder.path, method.recipe)
        final = None if method.recipe.overwrite else distributed.on_first_rank(find_final)
        if final is None and load_and_train(run, args, folder, callbacks):
            final = distributed.on_first_rank(find_final)
        return run, final


def plan_run(method: Method, folder: RunFolder, hardware: Hardware) -> Run:
    """Find the base model, without its weights, tokenise the data, and plan."""
    recipe = folder.with_resumed_settings(method.recipe)
    source = find_base_model(recipe)
    inputs = tokenize(method, source, folder.data_rules)
    plan = make_plan(recipe, source, hardware, inputs, folder.resumed_backend)
    return Run(replace(method, recipe=plan.recipe), plan, inputs)  # the plan may have chosen the optimiser


def load_and_train(run: Run, args: TrainingArguments, folder: RunFolder, callbacks: Sequence[Any]) -> bool:
    """Load the model, and train it from the latest checkpoint. Return False if it was asked to stop before the end."""
    distributed.say(f"Data: {run.record['data']['source']}")
    for name, split in run.inputs.splits.items():
        distributed.say(f"{name}: {split}")
    for line in (*notices(run.method, run.plan), str(run.plan)):
        distributed.say(line)

    trainer = None if stopping.is_requested() else build_trainer(run, args)
    if trainer is None or stopping.is_requested():  # loading may have taken half an hour
        if run.plan.recipe.overwrite:
            distributed.on_first_rank(partial(folder.begin, run))  # or the old model would pass for this run's result
        distributed.say("Stopped as asked, before any step. Without --overwrite, the same command starts the run.")
        return False
    # The folder is touched only now, so that a model that fails to load replaces nothing.
    checkpoint = distributed.on_first_rank(partial(folder.begin, run))
    reached_end = trainer.train_from(checkpoint, callbacks)
    trainer.release_memory()
    return reached_end


def build_trainer(run: Run, args: TrainingArguments) -> CheckpointingMixin:
    model = load_trainable(run.method, run.plan, run.inputs.tokenizer, args.device)
    return run.method.trainer_class(model, args, run)
