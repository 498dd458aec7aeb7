"""Which back end a run is given: the launcher's own, that of the recipe's `accelerate_config`, or a choice of them."""

import os
import re
from pathlib import Path
from typing import Any

from reward_recipes.backends.base import Backend, Fsdp
from reward_recipes.backends.zero import OFFLOADS, Zero
from reward_recipes.errors import UserError
from reward_recipes.hardware import Hardware
from reward_recipes.recipe.recipe import COMPACT_ADAMW, Recipe
from reward_recipes.storage.settings import read_yaml
from reward_recipes.storage.shipped import starter_folder


def candidates(recipe: Recipe, hardware: Hardware, resumed_backend: str | None = None) -> list[tuple[Backend, Recipe]]:
    """Return the back ends that the run may take, best first, each with the recipe as it would run there.

    `resumed_backend` is the identity of a stopped run's back end, which `auto` then keeps.
    """
    if given := given_backend(recipe):
        return [(given, recipe)]
    unsharded = Backend()
    sharded = Zero({"zero_optimization": {"stage": 3}})
    offloaded = Zero({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}})
    for backend in (unsharded, Zero({"zero_optimization": {"stage": 2}}), sharded, offloaded):
        if str(backend) == (resumed_backend or "").partition(" on ")[0]:
            return [(backend, recipe)]
    if not hardware.has_gpus:  # processes on a CPU share one memory, so sharding gains little
        return [(unsharded, recipe)]

    options = [(unsharded, recipe)]
    if hardware.ranks > 1:
        options.append((sharded, recipe))
    if "optim" not in recipe.upstream and not recipe.use_peft and unsharded.precision(recipe, hardware).bf16:
        options.append((sharded if hardware.ranks > 1 else unsharded, recipe.with_keys({"optim": COMPACT_ADAMW})))
    options.append((offloaded, recipe))
    return [(backend, keys) for backend, keys in options if not any(backend.problems(keys, hardware))] or options[:1]


def given_backend(recipe: Recipe) -> Backend | None:
    """Return the back end that the launcher or the recipe names, or None for `accelerate_config: auto`."""
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        return Fsdp()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        # The launcher hands over its `deepspeed_config` as variables, such as ACCELERATE_DEEPSPEED_ZERO_STAGE.
        names = [name for name in os.environ if name.startswith("ACCELERATE_")]
        given = {re.sub(r"^accelerate_(deepspeed_(?!config))?", "", name.lower()): os.environ[name] for name in names}
        return _zero(given, "The launcher", recipe)
    if recipe.accelerate_config == "auto":
        return None
    if recipe.accelerate_config == "none":
        return Backend()
    path = Path(recipe.accelerate_config)
    if not path.exists() and path.parent == Path("accelerate_configs") and (starter_folder() / path).exists():
        path = starter_folder() / path  # so that a recipe copied on its own still runs
    config = read_yaml(path)
    kind = str(config.get("distributed_type")).upper()
    if kind == "DEEPSPEED":
        return _zero(config.get("deepspeed_config") or {}, str(path), recipe)
    if kind not in ("NO", "MULTI_GPU", "MULTI_CPU"):
        raise UserError(f"{path} has distributed_type {kind}, which a recipe cannot apply. Pass it as --config_file.")
    return Backend()


def _zero(given: dict[str, Any], origin: str, recipe: Recipe) -> Zero:
    """Read the `deepspeed_config` section of one of Accelerate's configs."""
    if given.get("deepspeed_config_file", "none") != "none":
        config = given = read_yaml(Path(given["deepspeed_config_file"]))
    else:
        config = {"zero_optimization": {"stage": given.get("zero_stage", 2)}}
        for key in OFFLOADS:
            device = given.get(f"{key}_device", "none")
            if device != "none":
                config["zero_optimization"][key] = {"device": device, "nvme_path": given.get(f"{key}_nvme_path")}
    if str(given.get("gradient_accumulation_steps", 1)) not in ("1", "auto"):
        raise UserError(f"{origin} sets gradient_accumulation_steps. Remove it, and use `global_batch_size`.")
    clipping = given.get("gradient_clipping", "auto")
    if clipping != "auto" and float(clipping) != recipe.max_grad_norm:
        raise UserError(f"{origin} sets gradient_clipping. Remove it, and use `max_grad_norm`.")
    stage = config.get("zero_optimization", {}).get("stage")
    if str(stage) not in ("0", "1", "2", "3"):
        raise UserError(f"{origin} gives the ZeRO stage {stage!r}. Use 1, 2 or 3.")
    return Zero(config)
