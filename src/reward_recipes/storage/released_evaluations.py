"""What `eval`, `probe` and `compare` need in order to read the models and results of earlier releases."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from reward_recipes.errors import UserError
from reward_recipes.storage.settings import read_yaml


def with_unrecorded(identity: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Fill in from `now` the parts of a job's identity that an earlier release did not record."""
    return {key: now.get(key) for key in ("settings", "weight_files", "ties", "benchmark")} | identity


def progress_folder(out: Path) -> Path:
    """Return the folder for a job's progress: inside the output, unless release 249902f began one beside it."""
    beside = Path(f"{out.resolve()}.unfinished")
    return beside if (beside / "run.json").is_file() else out / ".unfinished"


def card_says_not_held_out(run: Path) -> bool:
    """Release 93500e1 recorded only on the model card that a run was trained on its validation rows."""
    card = run / "README.md"
    return card.is_file() and b"The model was trained on its validation rows" in card.read_bytes()


def training_folders(model: Path, data: Path | None, visited: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the prepared folders that a model of release 51d7d28 or before, which has no hashes, was trained on.

    It follows a run's recipe, or an ExPO model's record, to its data and to the models that it was made from. `data`
    is one more place where that data may be.
    """
    if model.resolve() in visited:
        return []
    with suppress(UserError, ValueError, KeyError, TypeError):  # someone else's files
        if (model / "expo.json").is_file():
            record = json.loads((model / "expo.json").read_bytes())
            folders = []
            parents = [record["weak"], record["strong"]]
        else:
            recipe = read_yaml(model / "recipe.yaml")
            folders = _prepared_folders(model, recipe["dataset"], data)[:1]
            parents = [recipe["model_name_or_path"]] if folders else []
        for parent in parents:
            for place in _places(parent, model)[:1]:
                folders += training_folders(place, data, visited | {model.resolve()})
        return folders
    return []


def _prepared_folders(run: Path, dataset: str, data: Path | None) -> list[Path]:
    """Return the prepared folders with the run's fingerprint. An export has none, so its recipe's path must serve."""
    record = run / "run.json"
    fingerprint = json.loads(record.read_bytes())["data"]["fingerprint"] if record.is_file() else None
    places = _places(dataset, run) + ([data] if data and fingerprint else [])
    manifests = [place / "manifest.json" for place in places if (place / "manifest.json").is_file()]
    return [path.parent for path in manifests if fingerprint in (None, json.loads(path.read_bytes())["fingerprint"])]


def _places(path: object, run: Path) -> list[Path]:
    """Return the folders that a recipe's path may mean. It is relative to where the run was started."""
    candidates = [start / str(path) for start in (*run.resolve().parents, Path.cwd())]
    return [folder for folder in dict.fromkeys(candidates) if folder.is_dir()]
