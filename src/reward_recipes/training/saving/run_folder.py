"""A run's folder: what it records, whether the run may go on there, and how a checkpoint becomes its model.

Publishing works from what is on disk, so a run that is killed there publishes the same model when it is started again.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from reward_recipes import distributed
from reward_recipes.data.prepared import read_manifest
from reward_recipes.errors import UserError, warn
from reward_recipes.export.cards import write_card
from reward_recipes.models.adapters import guard_reward_adapter
from reward_recipes.models.source import find_model
from reward_recipes.models.weight_files import apply_umask
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import COMPACT_ADAMW, Recipe
from reward_recipes.storage import outputs
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.storage.outputs import (
    MODEL_FILES,
    OVERWRITE,
    OutputFolder,
    as_code,
    read_versioned,
    remove,
    write_versioned,
)
from reward_recipes.storage.settings import write_yaml
from reward_recipes.tokens.encoding import template_hash
from reward_recipes.tokens.examples import Inputs
from reward_recipes.training.method import Method
from reward_recipes.training.saving import checkpoints, stopping

RUN, REFERENCE, COMPLETIONS, VERSION = "run.json", "reference.json", "completions", 1
NEXT_STAGE = "hardening"
"""The folder of a run's second stage, until that has finished."""
PUBLISHED = OutputFolder("config.json", MODEL_FILES)
"""The finished model, with its recipe, logs and card. `run.json` and the checkpoints lie beside it."""
EVERYTHING = OutputFolder(RUN, f"{MODEL_FILES}|{checkpoints.NAME}|{COMPLETIONS}|{NEXT_STAGE}")
LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed", "bitsandbytes")
LOGS = "trainer_state.json"
_NOT_PUBLISHED = (*checkpoints.OPTIMIZER_STATE, checkpoints.COMPLETE, "training_args", LOGS, REFERENCE)


@dataclass
class Run:
    """A method, with its tokenised data and its plan."""

    method: Method
    plan: Plan
    inputs: Inputs

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`, as the run starts."""
        fingerprints = self.method.fingerprints()
        dataset = Path(self.plan.recipe.dataset)
        manifest = {"source": dataset.name} if dataset.is_file() else read_manifest(dataset)
        data = {
            "fingerprint": fingerprints["dataset"],
            "source": manifest.get("source"),
            "provenance": manifest.get("provenance", {}),
            **self.inputs.rules.as_recorded(),
            "splits": {name: split.summary() for name, split in self.inputs.splits.items()},
            "described": {name: str(split) for name, split in self.inputs.splits.items()},
        }
        versions = {}
        for library in ("reward-recipes", *LIBRARIES):
            with suppress(PackageNotFoundError):
                versions[library] = version(library)
        identity = self._identity(fingerprints)
        hardware = f"{self.plan.hardware}, {self.plan.set_up}"
        return {"finished": False, "identity": identity, "data": data, "hardware": hardware, "versions": versions}

    def _identity(self, fingerprints: dict[str, str]) -> dict[str, Any]:
        """Return everything that must be the same for a checkpoint to belong to this run."""
        plan = self.plan
        folders = plan.recipe.validation_sets or {}
        settings = plan.recipe.identity() | {
            **{f"the content of {key}": value for key, value in fingerprints.items()},
            "validation_sets": {name: read_manifest(Path(folders[name]))["fingerprint"] for name in folders} or None,
            "the base model's weights": plan.source.fingerprint(),
            "the chat template": template_hash(self.inputs.tokenizer),
            "sharding": plan.backend.identity(plan.hardware.ranks),
            "bf16": plan.precision.bf16,
            "dtype": plan.precision.weights,
        }
        return json.loads(json.dumps(settings))  # as it will be when it is read back

    def write_recipe(self, folder: Path) -> None:
        """Write every setting that took effect, so that `recipe.yaml` repeats the run."""
        revision = self.plan.source.revision or self.plan.recipe.model_revision
        resolved = self.plan.recipe.with_keys({"overwrite": None, "model_revision": revision})
        write_yaml(folder / "recipe.yaml", resolved.flat())


def read_run(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / RUN, VERSION) if (folder / RUN).exists() else None


def write_run(folder: Path, run: dict[str, Any]) -> None:
    write_versioned(folder / RUN, VERSION, run)


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.path = Path(recipe.output_dir)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"`output_dir` {self.path} is a file. Name a folder.")
        if not (self.path / RUN).exists() and outputs.visible_names(self.path) - {stopping.STOP}:
            raise UserError(f"`output_dir` {self.path} holds other files and no {RUN}. Name a new or empty folder.")
        self.earlier = self._run_to_continue()

    def _run_to_continue(self) -> dict[str, Any] | None:
        """Return the record of the run that is here, unless it is to be replaced or has nothing to lose."""
        run = None if self.recipe.overwrite else read_run(self.path)
        return run if run and (run["finished"] or checkpoints.all_checkpoints(self.path)) else None

    @property
    def is_finished(self) -> bool:
        return bool(self.earlier and self.earlier["finished"])

    @property
    def resumed_backend(self) -> str | None:
        """The identity of the back end of the run that is here."""
        return self.earlier["identity"]["sharding"] if self.earlier else None

    @property
    def data_rules(self) -> DataRules:
        return DataRules.recorded_in(self.earlier["data"]) if self.earlier else DataRules()

    def with_resumed_settings(self, recipe: Recipe) -> Recipe:
        """Fill in the keys that the recipe leaves to the plan with what the run that is here was given."""
        if not self.earlier:
            return recipe
        identity = self.earlier["identity"]
        if "optim" not in recipe.upstream and identity["optim"] == COMPACT_ADAMW:
            recipe = recipe.with_keys({"optim": COMPACT_ADAMW})
        return recipe.with_keys({"bf16": identity["bf16"]}) if recipe.bf16 == "auto" else recipe

    def problems(self, identity: dict[str, Any]) -> Iterator[str]:
        """Yield why a run with this identity may not use the folder."""
        if self.earlier:
            # A key that the run's release did not have was at its default. TRL's own new keys are not known here.
            defaults = {name: getattr(type(self.recipe), name) for name in self.recipe.own_keys()}
            before = identity | defaults | self.earlier["identity"]
            changes = [f"{key} ({before[key]} → {value})" for key, value in identity.items() if before[key] != value]
            if changes:
                yield (
                    f"{self.path} holds a run that differs in {', '.join(changes)}. "
                    f"Undo that to resume, name another `output_dir`, or replace the run with {OVERWRITE}."
                )
        elif self.path.exists():
            try:
                PUBLISHED.check_is_unchanged(self.path)
            except UserError as error:
                yield str(error)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder's lock on the first rank, once every rank has looked at the folder and can see it."""
        distributed.barrier()
        lock = outputs.lock(self.path) if distributed.rank() == 0 else nullcontext()
        with lock, outputs.explaining_a_full_disk(self.path):
            distributed.check_folder_is_shared(self.path)
            self.earlier = distributed.on_first_rank(self._run_to_continue)  # another run may have ended meanwhile
            with stopping.watching(self.path):
                yield
                distributed.leave()  # only now has every rank seen any request to stop

    def finished_validation(self) -> dict[str, float]:
        """Return the figures of the finished run, whose model must still be there."""
        trusts_code = self.recipe.trust_remote_code
        try:
            distributed.on_first_rank(lambda: find_model(self.path, None, trusts_code).fetch_weights())
        except UserError:
            raise UserError(
                f"{self.path} holds this run, finished, but files of its model are gone. Restore them, use one "
                "of its checkpoints as the model, or train again with --overwrite."
            ) from None
        return (self.earlier or {}).get("validation", {})

    def begin(self, run: Run) -> Path | None:
        """On one rank, record the run and return the checkpoint to resume from. An old model stays until publishing."""
        if self.recipe.overwrite:
            for checkpoint in checkpoints.all_checkpoints(self.path):
                checkpoints.remove_checkpoint(checkpoint)
            remove(self.path / COMPLETIONS)
            remove(self.path / NEXT_STAGE)
        write_run(self.path, run.record)
        has_old_model = any((self.path / name).exists() for name in outputs.MODEL_CONFIGS)
        if has_old_model and not self.earlier:
            print(f"The old model stays in {self.path} until this run replaces it.")
        elif not self.earlier:
            with PUBLISHED.staged(self.path) as stage:
                run.write_recipe(stage)
        return checkpoints.find_resume_point(self.path)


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
