"""The paper's three stages, and its table of nine variants: loops over our own commands, which skip finished work."""

import json
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from reward_recipes.errors import UserError
from reward_recipes.methods import RECIPES, read_recipe
from reward_recipes.recipe.reading import REQUIRED, words_by_key
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.outputs import write_lines

LOSSES = ("regular", "margin", "scaled")
BACKBONE_KEYS = (
    *("model_name_or_path", "model_revision", "trust_remote_code"),
    *("chat_template_path", "chat_template_kwargs", "pad_token"),
)
"""These say which model a run starts from, and how it reads text. Every run takes the first recipe's."""
_OURS = [sys.executable, "-m", "reward_recipes"]
_ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


@dataclass(frozen=True)
class Experiment:
    regression_recipe: Path
    bt_recipe: Path
    out: Path
    all_variants: bool
    overrides: Sequence[str]
    model: str | None = None
    data: Path | None = None  # the parent of `pairs` and `ratings`

    @property
    def command(self) -> str:
        flags = ["--out", str(self.out), *(["--head-to-head"] if self.all_variants else []), *self.overrides]
        return shlex.join(["reward-recipes", "stages", str(self.regression_recipe), str(self.bt_recipe), *flags])

    def recipes(self) -> list[Recipe]:
        """Return a recipe for each training, in order. All start from the backbone, which has the later ones' shape."""
        regression = read_recipe(self.regression_recipe, self._overrides_for("regression"))
        bt = read_recipe(self.bt_recipe, self._overrides_for("bt"))
        if (regression.method, bt.method) != ("regression", "bt"):
            raise UserError("Name a recipe with `method: regression` first, and one with `method: bt` second.")
        ratings = str(self.data / "ratings") if self.data else regression.dataset
        pairs = str(self.data / "pairs") if self.data else bt.dataset
        shared = {key: getattr(regression, key) for key in BACKBONE_KEYS} | {"output_dir": str(self.out / "regression")}
        shared["model_name_or_path"] = self.model or regression.model_name_or_path
        regression = regression.with_keys(shared | {"dataset": ratings, "validation_pairs": pairs})
        bt = bt.with_keys(shared | {"dataset": pairs})
        return [regression] * 2 + [bt] * 2 * len(LOSSES) if self.all_variants else [regression, bt]

    def _overrides_for(self, method: str, **keys: Any) -> list[str]:
        """Return the overrides with `keys`, less those of the other method. A key of neither is refused later."""
        kept = {}
        for key, words in words_by_key(self.overrides).items():
            if key in REQUIRED:
                raise UserError(f"--{key} differs from stage to stage. Use --model, --data and --out.")
            owners = [name for name in ("regression", "bt") if key in RECIPES[name].accepted_keys()]
            if method in owners or not owners:
                kept[key] = words
        for key, value in keys.items():
            kept[key] = [str(value) if isinstance(value, str | Path) else json.dumps(value)]
        return [word for key, words in kept.items() for word in (f"--{key}", *words)]

    def run(self, eval_data: str | None, factor: float | None, launcher: str | None) -> None:
        """Train, extrapolate by `factor` or by the best one, evaluate each model on `eval_data`, and compare them."""
        regression, *_, bt = recipes = self.recipes()
        from reward_recipes.export.expo import search_halves
        from reward_recipes.training.preflight import check_pipeline
        from reward_recipes.training.saving.run_folder import read_run

        check_pipeline(recipes, self.out)
        pairs = reported_pairs = Path(bt.dataset)
        if not eval_data and factor is None:  # the pairs on which the factor is searched would flatter ExPO
            reported_pairs = self.out / ".reported_pairs.jsonl"
            write_lines(reported_pairs, search_halves(pairs)[1])
        flags = ["--reuse", "--overwrite", *(["--trust-remote-code"] if regression.trust_remote_code else [])]
        evaluations: list[Path] = []

        def evaluate(model: Path) -> None:
            evaluations.append(self.out / "evaluations" / model.name)
            _call(*_OURS, "eval", model, "--data", eval_data or reported_pairs, "--out", evaluations[-1], *flags)

        def train(name: str, recipe: Recipe, **changes: Any) -> Path:
            folder = self.out / name
            keys = {key: getattr(recipe, key) for key in (*BACKBONE_KEYS, "dataset")} | changes | {"output_dir": folder}
            file = self.regression_recipe if recipe is regression else self.bt_recipe
            start = shlex.split(launcher) if launcher else _ACCELERATE
            _call(*start, "-m", "reward_recipes", "train", file, *self._overrides_for(recipe.method, **keys))
            if not (read_run(folder) or {}).get("finished"):
                _stop(f"{folder} stopped before its end.")
            evaluate(folder)
            return folder

        weak = train("regression", regression, validation_pairs=pairs)
        if self.all_variants:
            every_attribute = {"attributes": None, "attribute_weights": "fit"}
            train("regression_all_attributes", regression, validation_pairs=pairs, **every_attribute)
            for loss in LOSSES:
                train(f"{loss}_from_scratch", bt, loss=loss)
        for loss in LOSSES if self.all_variants else [bt.loss]:
            strong = train(f"{loss}_from_regression", bt, model_name_or_path=weak, model_revision=None, loss=loss)

        choice = ["--search", pairs] if factor is None else ["--factor", factor]
        _call(*_OURS, "expo", weak, strong, *choice, "--out", self.out / "expo", *flags)
        evaluate(self.out / "expo")
        _call(*_OURS, "compare", *evaluations, "--out", self.out / "comparison", "--overwrite")


def _call(*command: object) -> None:
    """Run a command. SIGTERM is passed on to it, so that a training saves, and then ends the pipeline too."""
    words = [str(word) for word in command]
    print(f"\n$ {shlex.join(words)}", flush=True)
    try:
        child = subprocess.Popen(words)
    except OSError as error:
        raise UserError(f"Cannot start {words[0]}: {error.strerror}. Check --launcher.") from None
    stop_request = threading.Event()

    def pass_on(*_: object) -> None:
        stop_request.set()
        child.terminate()

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        status = child.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)
    if stop_request.is_set():
        _stop("Stopped as asked.")
    if status:
        raise UserError("The command above failed. Put that right and rerun: finished stages are skipped.")


def _stop(reason: str) -> NoReturn:
    print(f"{reason} The same command, without any --overwrite, resumes.")
    raise SystemExit(0)
