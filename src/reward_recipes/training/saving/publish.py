"""The end of a run: choose the checkpoint, and make it the folder's model.

All of this works from what is on disk, so a run that is killed here publishes the same model when it is started again.
"""

import json
import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes.errors import warn
from reward_recipes.export.cards import write_card
from reward_recipes.models.adapters import guard_reward_adapter
from reward_recipes.models.weight_files import apply_umask
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.outputs import as_code
from reward_recipes.training.saving import checkpoints
from reward_recipes.training.saving.run_folder import PUBLISHED, REFERENCE, Run, write_run

LOGS = "trainer_state.json"
_NOT_PUBLISHED = (*checkpoints.OPTIMIZER_STATE, checkpoints.COMPLETE, "training_args", LOGS, REFERENCE)


class FinalCheckpoint(NamedTuple):
    last: Path  # the checkpoint with the logs of the whole run
    weights: Path  # the checkpoint to publish
    step: int
    is_last_step: bool
    validation: dict[str, float]  # of those weights; empty if they were not validated
    notes: dict[str, Any]  # what the trainer recorded about those weights


def find_final_checkpoint(folder: Path, recipe: Recipe) -> FinalCheckpoint | None:
    """Return what to publish, or None if training has not reached its end."""
    complete = checkpoints.complete_checkpoints(folder)
    last = folder / checkpoints.FINAL if folder / checkpoints.FINAL in complete else next(reversed(complete), None)
    try:
        state = json.loads((last / LOGS).read_bytes()) if last else {}
    except (OSError, ValueError):
        return None  # resuming will find the damage, and say so
    last_step = state.get("global_step", 0)
    if not last or (last.name != checkpoints.FINAL and last_step < state["max_steps"]):
        return None

    options = [(folder / f"checkpoint-{last_step}", last_step), (folder / checkpoints.FINAL, last_step)]
    best_step = state["best_global_step"] if recipe.load_best_model_at_end else None
    if best_step and best_step != last_step:
        options.insert(0, (folder / f"checkpoint-{best_step}", best_step))
    for weights, step in options:
        cause = checkpoints.damage(weights, weights_only=True)
        if not cause and any(weights.glob("*.safetensors")):
            notes = checkpoints.read_record(weights).get("notes", {})
            validation = _validation_at(step, state["log_history"])
            return FinalCheckpoint(last, weights, step, step == last_step, validation, notes)
        if step != last_step:
            warn(f"{weights} was the best, but {cause}. The output is the last step.")
    return None


def _validation_at(step: int, history: list[dict[str, Any]]) -> dict[str, float]:
    logs = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
    names = [name for name in logs if name.startswith("eval_") and not name.endswith(("_runtime", "_per_second"))]
    return {name.removeprefix("eval_"): logs[name] for name in names}


def publish(run: Run, final: FinalCheckpoint, conclusions: list[str]) -> None:
    """Put the model in the place of any older one, mark the run finished, and say how it did."""
    recipe = run.plan.recipe
    folder = Path(recipe.output_dir)
    record = run.record | final.notes | {"finished": True, "step": final.step, "validation": final.validation}
    if not run.inputs.is_held_out:
        conclusions = ["The model was trained on its validation rows, so they prove nothing. Use `eval` on other rows."]
    with PUBLISHED.staged(folder) as stage:
        for path in final.weights.iterdir():
            if not path.name.startswith(_NOT_PUBLISHED):
                _link_or_copy(path, stage / path.name)
        apply_umask(stage)  # an earlier release may have written the checkpoint
        shutil.copyfile(final.last / LOGS, stage / LOGS)
        run.inputs.trained_on.save(stage)
        if recipe.use_peft and not recipe.trains_policy:
            guard_reward_adapter(stage)
        run.write_recipe(stage)
        _write_card(run, stage, record, conclusions)
    write_run(folder, record)

    checkpoints.remove_checkpoint(folder / checkpoints.FINAL)
    if recipe.save_state_steps is not None:
        checkpoints.remove_optimizer_state(folder, keep_newest=False)
        checkpoints.remove_old_checkpoints(folder, recipe.save_total_limit, final.step)
    if not final.is_last_step:
        print(f"The output is the best checkpoint, of step {final.step}: {run.method.headline(final.validation)}")
    for line in conclusions:
        print(line)
    if final.validation and "probe" in final.notes and not final.notes["probe"]:
        command = ["reward-recipes", "probe", str(folder), "--data", recipe.dataset, "--out", f"{folder}_probes"]
        print(f"The run was too short for the automatic hack test. To run it: {shlex.join(command)}")
    print(f"The model is in {folder}.")


def _link_or_copy(path: Path, target: Path) -> None:
    if path.suffix == ".safetensors":
        with suppress(OSError):  # not every file system has hard links
            os.link(path, target)
    if not target.exists():
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target)


def _write_card(run: Run, stage: Path, record: dict[str, Any], conclusions: list[str]) -> None:
    recipe, source, data = run.plan.recipe, run.plan.source, record["data"]
    kind = "language model" if recipe.trains_policy else "reward model"
    facts = {"Data source": as_code(data["source"])}
    facts |= {f"Rows marked {as_code(mark)}": f"{count:,}" for mark, count in data["provenance"].items()}
    facts |= {f"Data, {name}": text for name, text in data["described"].items()}
    facts |= {"Data fingerprint": data["fingerprint"], "Step": record["step"], "Hardware": record["hardware"]}
    facts |= {f"Validation {as_code(name)}": f"{value:.4g}" for name, value in record["validation"].items()}
    origin = f"A {kind} trained from {as_code(source.name)} on {as_code(recipe.dataset)} with {run.method.description}."
    summary = " ".join([origin, *conclusions, "`recipe.yaml` repeats the run."])
    write_card(stage, stage.parent.resolve().name, source, summary, facts | record["versions"])
