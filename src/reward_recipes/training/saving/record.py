"""What a run writes down about itself: its identity, its data, its resolved recipe and its versions."""

import json
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from reward_recipes.data.prepared import read_manifest
from reward_recipes.planning.plan import Plan
from reward_recipes.storage.settings import write_yaml
from reward_recipes.tokens.encoding import template_hash
from reward_recipes.tokens.examples import Inputs
from reward_recipes.training.method import Method

LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed", "bitsandbytes")


def describe_run(method: Method, plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Return the content of `run.json` for a run that is about to start."""
    fingerprints = method.fingerprints()
    data = Path(plan.recipe.dataset)
    manifest = {"source": data.name} if data.is_file() else read_manifest(data)
    return {
        "finished": False,
        "identity": _identity(plan, inputs, fingerprints),
        "data": {
            "fingerprint": fingerprints["dataset"],
            "source": manifest.get("source"),
            "provenance": manifest.get("provenance", {}),
            **inputs.rules.as_recorded(),
            "splits": {name: split.summary() for name, split in inputs.splits.items()},
            "described": {name: str(split) for name, split in inputs.splits.items()},
        },
        "hardware": f"{plan.hardware}, {plan.set_up}",
        "versions": _versions(),
    }


def _identity(plan: Plan, inputs: Inputs, fingerprints: dict[str, str]) -> dict[str, Any]:
    """Return everything that must be the same for a checkpoint to belong to this run."""
    settings = plan.recipe.identity()
    settings |= {f"the content of {key}": value for key, value in fingerprints.items()}
    folders = plan.recipe.validation_sets or {}
    settings |= {
        "validation_sets": {name: read_manifest(Path(path))["fingerprint"] for name, path in folders.items()} or None,
        "the base model's weights": plan.source.fingerprint(),
        "the chat template": template_hash(inputs.tokenizer),
        "sharding": plan.backend.identity(plan.hardware.ranks),
        "bf16": plan.precision.bf16,
        "dtype": plan.precision.weights,
    }
    return json.loads(json.dumps(settings))  # as it will be when it is read back


def _versions() -> dict[str, str]:
    installed = {}
    for library in ("reward-recipes", *LIBRARIES):
        with suppress(PackageNotFoundError):
            installed[library] = version(library)
    return installed


def write_recipe(folder: Path, plan: Plan) -> None:
    """Write every setting that took effect, so that `recipe.yaml` repeats the run."""
    settings = {key: value for key, value in plan.recipe.flat().items() if key != "overwrite"}
    if plan.source.revision:
        settings["model_revision"] = plan.source.revision
    write_yaml(folder / "recipe.yaml", settings)
