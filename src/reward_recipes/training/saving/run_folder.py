"""A run's `output_dir`: what it holds already, and whether this run may go on in it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from reward_recipes import distributed
from reward_recipes.errors import UserError
from reward_recipes.models.source import find_model
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import COMPACT_ADAMW, Recipe
from reward_recipes.storage.earlier_runs import DataRules
from reward_recipes.storage.outputs import (
    MODEL_CONFIGS,
    MODEL_FILES,
    OutputFolder,
    explaining_a_full_disk,
    lock,
    read_versioned,
    remove,
    visible_names,
    write_versioned,
)
from reward_recipes.training.saving import checkpoints, stopping
from reward_recipes.training.saving.record import write_recipe

RUN, REFERENCE, COMPLETIONS, VERSION = "run.json", "reference.json", "completions", 1
NEXT_STAGE = "hardening"
"""The folder of a run's second stage, until that has finished."""
PUBLISHED = OutputFolder("config.json", MODEL_FILES)
"""The finished model, with its recipe, logs and card. `run.json` and the checkpoints lie beside it."""
EVERYTHING = OutputFolder(RUN, f"{MODEL_FILES}|{checkpoints.NAME}|{COMPLETIONS}|{NEXT_STAGE}")


def read_run(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / RUN, VERSION) if (folder / RUN).exists() else None


def write_run(folder: Path, run: dict[str, Any]) -> None:
    write_versioned(folder / RUN, VERSION, run)


class RunFolder:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.path = recipe, Path(recipe.output_dir)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"`output_dir` {self.path} is a file. Name a folder.")
        if not (self.path / RUN).exists() and visible_names(self.path) - {stopping.STOP}:
            raise UserError(
                f"`output_dir` {self.path} holds other files (it has no {RUN}). Name a new or empty folder."
            )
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
                    "Undo that to resume, name another `output_dir`, or replace the run with --overwrite."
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
        with lock(self.path) if distributed.rank() == 0 else nullcontext(), explaining_a_full_disk(self.path):
            distributed.check_folder_is_shared(self.path)
            self.earlier = distributed.on_first_rank(self._run_to_continue)  # another run may have ended meanwhile
            with stopping.watching(self.path):
                yield
            distributed.leave()
            stopping.forget(self.path)

    def stop_is_requested(self) -> bool:
        return any(distributed.gather(stopping.is_requested))

    def finished_validation(self) -> dict[str, float]:
        """Return the figures of the finished run, whose model must still be there."""
        try:
            distributed.on_first_rank(
                lambda: find_model(self.path, None, self.recipe.trust_remote_code).fetch_weights()
            )
        except UserError:
            raise UserError(
                f"{self.path} holds this run, finished, but files of its model are gone. Restore them, use one "
                "of its checkpoints as the model, or train again with --overwrite."
            ) from None
        return (self.earlier or {}).get("validation", {})

    def begin(self, plan: Plan, record: dict[str, Any]) -> Path | None:
        """Record the run, and return the checkpoint to resume from. Any old model stays until publishing."""

        def prepare() -> Path | None:
            if self.recipe.overwrite:
                for checkpoint in checkpoints.all_checkpoints(self.path):
                    checkpoints.remove_checkpoint(checkpoint)
                remove(self.path / COMPLETIONS)
                remove(self.path / NEXT_STAGE)
            write_run(self.path, record)
            has_old_model = any((self.path / name).exists() for name in MODEL_CONFIGS)
            if has_old_model and not self.earlier:
                distributed.say(f"The old model stays in {self.path} until this run replaces it.")
            elif not self.earlier:
                with PUBLISHED.staged(self.path) as stage:
                    write_recipe(stage, plan)
            return checkpoints.find_resume_point(self.path, distributed.say)

        return distributed.on_first_rank(prepare)
