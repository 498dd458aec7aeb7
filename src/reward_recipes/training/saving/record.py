"""What a run writes down about itself: its identity, its data, its resolved recipe and its versions."""

import json
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from reward_recipes.data.prepared import read_manifest
from reward_recipes.planning.formatting import set_up
from reward_recipes.planning.plan import Plan
from reward_recipes.storage.settings import write_yaml
from reward_recipes.tokens.encoding import template_hash
from reward_recipes.tokens.examples import Inputs
from reward_recipes.training.method import method_of

LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed", "bitsandbytes")

# Prefixes of the keys that may change between one start of a run and the next. Paths are among them, because what
# they point to is compared by fingerprint.
_FREE_TO_CHANGE = (
    *("model_name_or_path", "model_revision", "dataset", "output_dir", "chat_template_path"),
    *("micro_batch_tokens", "packing", "gradient_checkpointing", "activation_", "accelerate_config", "bf16", "dtype"),
    *("time_limit", "skip_", "overwrite", "save_", "eval_", "log", "report_to", "run_name", "project", "trackio_"),
    *("disable_tqdm", "ddp_", "torch_", "use_cpu", "trust_remote_code", "attn_implementation", "debug"),
    *("lora_task_type", "chat_template_kwargs", "vllm_", "num_completions_to_print"),
)


def describe_run(plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Return the content of `run.json` for a run that is about to start."""
    recipe = method_of(plan)
    data = Path(recipe.dataset)
    manifest = {"source": data.name} if data.is_file() else read_manifest(data)
    return {
        "finished": False,
        "identity": _identity(plan, inputs),
        "data": {
            "fingerprint": recipe.fingerprints["dataset"],
            "source": manifest.get("source"),
            "provenance": manifest.get("provenance", {}),
            **asdict(inputs.rules),
            "splits": {name: split.summary() for name, split in inputs.splits.items()},
            "described": {name: str(split) for name, split in inputs.splits.items()},
        },
        "hardware": f"{plan.job.hardware}, {set_up(plan)}",
        "versions": _versions(),
    }


def _identity(plan: Plan, inputs: Inputs) -> dict[str, Any]:
    """Return everything that must be the same for a checkpoint to belong to this run."""
    recipe = method_of(plan)
    free = (*_FREE_TO_CHANGE, *recipe.path_keys)
    settings = {key: recipe.setting(key) for key in recipe.accepted_keys() if not key.startswith(free)}
    settings |= {f"the content of {key}": value for key, value in recipe.fingerprints.items()}
    settings |= {
        "the base model's weights": plan.job.source.fingerprint(),
        "the chat template": template_hash(inputs.tokenizer),
        "sharding": plan.backend.identity(plan.job.hardware.ranks),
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
    settings = {key: value for key, value in plan.job.recipe.flat().items() if key != "overwrite"}
    if plan.job.source.revision:
        settings["model_revision"] = plan.job.source.revision
    write_yaml(folder / "recipe.yaml", settings)
