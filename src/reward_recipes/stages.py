"""The paper's three stages, and its table of nine variants: loops over our own commands, which skip finished work."""

import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from reward_recipes.data.prepared import read_manifest
from reward_recipes.errors import UserError
from reward_recipes.export.expo import search_halves
from reward_recipes.hardware import supposed_hardware
from reward_recipes.methods import RECIPES, read_recipe
from reward_recipes.planning.disk import disk_problems
from reward_recipes.planning.plan import make_plan
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.reading import REQUIRED
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.outputs import write_lines
from reward_recipes.training.base_model import find_base_model
from reward_recipes.training.saving.run_folder import read_run

LOSSES = ("regular", "margin", "scaled")
BACKBONE_KEYS = (
    *("model_name_or_path", "model_revision", "trust_remote_code"),
    *("chat_template_path", "chat_template_kwargs", "pad_token"),
)
"""These say which model a run starts from, and how it reads text. Every run takes the first recipe's."""
_OURS = [sys.executable, "-m", "reward_recipes"]
_ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
_UNLESS_DONE = ["--reuse", "--overwrite"]


@dataclass(frozen=True)
class Experiment:
    regression_recipe: Path
    bt_recipe: Path
    out: Path
    model: str | None = None
    data: Path | None = None  # the parent of `pairs` and `ratings`
    eval_data: str | None = None
    factor: float | None = None
    launcher: str | None = None
    overrides: Sequence[str] = field(default_factory=list)


def planned_recipes(experiment: Experiment, all_variants: bool) -> list[Recipe]:
    """Return a recipe for each training, in order. All start from the backbone, which has the later models' shape."""
    regression = read_recipe(experiment.regression_recipe, _overrides_for("regression", experiment.overrides))
    bt = read_recipe(experiment.bt_recipe, _overrides_for("bt", experiment.overrides))
    if (regression.method, bt.method) != ("regression", "bt"):
        raise UserError("Name a recipe with `method: regression` first, and one with `method: bt` second.")
    ratings = str(experiment.data / "ratings") if experiment.data else regression.dataset
    pairs = str(experiment.data / "pairs") if experiment.data else bt.dataset
    regression = regression.with_keys({"model_name_or_path": experiment.model or regression.model_name_or_path})
    shared = {key: getattr(regression, key) for key in BACKBONE_KEYS} | {
        "output_dir": str(experiment.out / "regression")
    }
    regression = regression.with_keys(shared | {"dataset": ratings, "validation_pairs": pairs})
    bt = bt.with_keys(shared | {"dataset": pairs})
    return [regression] * 2 + [bt] * 2 * len(LOSSES) if all_variants else [regression, bt]


def command(experiment: Experiment, all_variants: bool) -> str:
    recipes = str(experiment.regression_recipe), str(experiment.bt_recipe)
    flags = ["--out", str(experiment.out), *(["--head-to-head"] if all_variants else []), *experiment.overrides]
    return shlex.join(["reward-recipes", "stages", *recipes, *flags])


def _check_disk(recipes: list[Recipe], out: Path) -> None:
    """Check it for the whole pipeline now, rather than after its first stage."""
    if recipes[0].skip_plan:
        return
    source = find_base_model(recipes[0])
    hardware = supposed_hardware(None, 8, None, None, None)
    plans = [make_plan(RunSpec.of(recipe, source, hardware)) for recipe in recipes]
    problems = list(disk_problems(plans, out))
    if problems:
        raise UserError("\n    ".join([*problems, "To start regardless, pass --skip_plan."]))


def run(experiment: Experiment, all_variants: bool) -> None:
    regression, *_, bt = recipes = planned_recipes(experiment, all_variants)
    pairs = Path(bt.dataset)
    for folder in (Path(regression.dataset), pairs):
        read_manifest(folder)  # missing data stops the first stage, not the second
    _check_disk(recipes, experiment.out)
    eval_data = experiment.eval_data or _rows_to_report(experiment, pairs)
    trust = ["--trust-remote-code"] if regression.trust_remote_code else []
    evaluations: list[Path] = []

    def evaluate(model: Path) -> Path:
        evaluations.append(experiment.out / "evaluations" / model.name)
        _call(*_OURS, "eval", model, "--data", eval_data, "--out", evaluations[-1], *trust, *_UNLESS_DONE)
        return model

    def train(name: str, recipe: Recipe, start: Path | None = None, **keys: Any) -> Path:
        """Train from the backbone, or from the run in `start`, which has saved its template and pad token."""
        folder = experiment.out / name
        keys |= {key: getattr(recipe, key) for key in BACKBONE_KEYS} | {"dataset": recipe.dataset, "output_dir": folder}
        if start:
            keys |= {"model_name_or_path": start, "model_revision": None}
        file = experiment.regression_recipe if recipe is regression else experiment.bt_recipe
        words = [*_overrides_for(recipe.method, experiment.overrides), *(_as_flag(*item) for item in keys.items())]
        launcher = shlex.split(experiment.launcher) if experiment.launcher else _ACCELERATE
        _call(*launcher, "-m", "reward_recipes", "train", file, *words)
        if not (read_run(folder) or {}).get("finished"):
            _stop(f"{folder} stopped before its end.")
        return evaluate(folder)

    weak = train("regression", regression, validation_pairs=pairs)
    if all_variants:
        train("regression_all_attributes", regression, validation_pairs=pairs, attributes=None, attribute_weights="fit")
        for loss in LOSSES:
            train(f"{loss}_from_scratch", bt, loss=loss)
    for loss in LOSSES if all_variants else [bt.loss]:
        strong = train(f"{loss}_from_regression", bt, start=weak, loss=loss)

    factor = ["--search", pairs] if experiment.factor is None else ["--factor", experiment.factor]
    _call(*_OURS, "expo", weak, strong, *factor, "--out", experiment.out / "expo", *trust, *_UNLESS_DONE)
    evaluate(experiment.out / "expo")
    _call(*_OURS, "compare", *evaluations, "--out", experiment.out / "comparison", "--overwrite")


def _rows_to_report(experiment: Experiment, pairs: Path) -> Path:
    """Return the validation pairs, less those on which ExPO's factor is searched."""
    if experiment.factor is not None:
        return pairs
    _, to_report = search_halves(pairs)
    file = experiment.out / ".reported_pairs.jsonl"
    write_lines(file, to_report)
    return file


def _as_flag(key: str, value: Any) -> str:
    return f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}"


def _overrides_for(method: str, words: Sequence[str]) -> list[str]:
    """Return all but the keys of the other method."""
    kept = []
    keeping = True
    for word in words:
        if word.startswith("--"):
            key = word[2:].partition("=")[0].replace("-", "_")
            if key in REQUIRED:
                raise UserError(f"--{key} differs from stage to stage. Use --model, --data and --out.")
            owners = [name for name in ("regression", "bt") if key in RECIPES[name].accepted_keys()]
            keeping = method in owners or not owners  # a key of neither is refused later
        if keeping:
            kept.append(word)
    return kept


def _call(*command: object) -> None:
    """Run a command. SIGTERM is passed on to it, so that a training saves, and then ends the pipeline too."""
    words = [str(word) for word in command]
    print(f"\n$ {shlex.join(words)}", flush=True)
    try:
        child = subprocess.Popen(words)
    except OSError as error:
        raise UserError(f"Cannot start {words[0]}: {error.strerror}. Check --launcher.") from None
    is_stopped = False

    def pass_on(*_: object) -> None:
        nonlocal is_stopped
        is_stopped = True
        child.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        status = child.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)
    if is_stopped:
        _stop("Stopped as asked.")
    if status:
        raise UserError("The command above failed. Put that right and rerun: finished stages are skipped.")


def _stop(reason: str) -> NoReturn:
    print(f"{reason} The same command, without any --overwrite, resumes.")
    raise SystemExit(0)
