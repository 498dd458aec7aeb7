"""What to change when a run does not fit its memory or its disk. Each piece of advice is planned before it is given."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.constants import HF_HUB_CACHE

from reward_recipes.hardware import GIB, Hardware
from reward_recipes.planning import published
from reward_recipes.planning.memory import gib
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.recipe.reading import recipe_from
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.settings import read_yaml
from reward_recipes.storage.shipped import starter_folder

Keys = dict[str, Any]
LORA_RATE, LOWEST_LORA_RATE = 1e-4, 1e-5
"""An adapter learns little at the rates that suit a full model."""
MOST_CHANGES, MOST_RECIPES = 4, 3


def does_not_fit(plan: Plan) -> str:
    """Say what is short, and what would fit. Changes that leave the result as it is come first."""
    harmless = list(_harmless_changes(plan))
    same_result = _sufficient(plan, harmless)
    others = [keys for keys in _sufficient(plan, [*harmless, *_other_changes(plan.recipe)]) if keys not in same_result]
    remedies = [*map(as_keys, same_result), *_shipped_recipes(plan), *map(as_keys, others), *_larger_hardware(plan)]
    problem = f"It does not fit {plan.hardware}: {'; '.join(plan.shortfalls)}"
    return with_remedies(problem, remedies or ["a smaller model"])


def with_remedies(problem: str, remedies: list[str]) -> str:
    return "\n    * ".join([f"{problem}. Any one of these would fit:", *remedies])


def as_keys(keys: Keys) -> str:
    return " and ".join(f"`{key}: {'null' if value is None else str(value).lower()}`" for key, value in keys.items())


def out_of_memory(plan: Plan, step: int) -> str:
    """Say what to change in a run that the plan let start, and that the GPU could not hold."""
    choice = plan.micro_batching
    remedies = []
    if choice.checkpointed_layers < len(plan.activations.layers):
        remedies.append("set `gradient_checkpointing: true`")
    if choice.token_budget > plan.longest_example // 2:
        remedies.append(f"set `micro_batch_tokens: {choice.token_budget // 2}`")
    remedies.append("lower `max_length`, which drops the longest rows")
    return (
        f"A GPU ran out of memory in step {step}, where the plan expected {gib(plan.memory.gpu_peak)}. "
        f"Check that nothing else is using it. Then {', or '.join(remedies)}."
    )


def _harmless_changes(plan: Plan) -> Iterator[Keys]:
    recipe = plan.written_recipe
    if recipe.gradient_checkpointing is False:
        yield {"gradient_checkpointing": "auto"}
    yield from ({key: "auto"} for key in ("micro_batch_tokens", "accelerate_config") if getattr(recipe, key) != "auto")
    if recipe.upstream.get("optim") in ("adamw_torch", "adamw_torch_fused"):
        yield {"optim": None}  # which lets the plan take the compact optimiser
    if recipe.bf16 is False and plan.hardware.bf16:
        yield {"bf16": True}


def _other_changes(recipe: Recipe) -> Iterator[Keys]:
    lora: Keys = {}
    if not recipe.use_peft:
        is_too_slow = recipe.learning_rate < LOWEST_LORA_RATE
        rate = LOWEST_LORA_RATE if recipe.trains_policy else LORA_RATE
        lora = {"use_peft": True} | ({"learning_rate": rate} if is_too_slow else {})
        yield lora
    if not recipe.load_in_4bit:
        eight_bits = {"load_in_8bit": False} if recipe.load_in_8bit else {}
        yield lora | {"load_in_4bit": True, "use_bnb_nested_quant": True} | eight_bits
    if recipe.max_length > 1024:
        yield {"max_length": recipe.max_length // 2}


def _sufficient(plan: Plan, changes: list[Keys]) -> list[Keys]:
    """Return the smallest sets of `changes` with which the run fits."""
    fitting: list[Keys] = []
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            keys = {key: value for change in chosen for key, value in change.items()}
            is_new = not any(smaller.items() <= keys.items() for smaller in fitting)
            if is_new and len(fitting) < MOST_CHANGES and _fits(_planned_again(plan, keys, plan.hardware)):
                fitting.append(keys)
    return fitting


def _planned_again(plan: Plan, keys: Keys, hardware: Hardware) -> Plan:
    return make_plan(plan.written_recipe.with_keys(keys), plan.source, hardware, plan.inputs, shape=plan.shape)


def _fits(plan: Plan) -> bool:
    return not plan.shortfalls and not any(plan.backend.problems(plan.recipe, plan.hardware))


def _shipped_recipes(plan: Plan) -> list[str]:
    """Name the shipped recipes of this method that fit, the largest first: one for each size and way of tuning."""
    method = plan.recipe.method
    files = {path.name: read_yaml(path) for path in sorted((starter_folder() / "recipes").glob("*.yaml"))}
    alternatives: dict[tuple[int, bool, bool], tuple[str, Plan]] = {}
    for name, written in sorted(files.items(), key=lambda file: file[1]["dataset"] != plan.recipe.dataset):
        if written["method"] == method and written["model_name_or_path"] in published.CONFIGS:
            recipe = recipe_from({method: type(plan.recipe)}, written, {}, name)
            other = make_plan(recipe, published.published_model(recipe.model_name_or_path), plan.hardware)
            alternatives.setdefault((other.shape.hidden, not recipe.use_peft, not recipe.quantized), (name, other))
    largest_first = [alternatives[size] for size in sorted(alternatives, reverse=True)]
    fitting = [name for name, other in largest_first if _is_lighter(other, plan) and _fits(other)]
    return [f"the recipe recipes/{name}" for name in fitting[:MOST_RECIPES]]


def _is_lighter(other: Plan, plan: Plan) -> bool:
    """Whether it trains fewer parameters, or holds them in fewer bits, of a model that is no larger."""
    is_leaner = other.recipe.quantized and not plan.recipe.quantized
    trains_less = other.trained_parameters < 0.9 * plan.trained_parameters
    return other.shape.parameters <= 1.1 * plan.shape.parameters and (trains_less or is_leaner)


def _larger_hardware(plan: Plan) -> Iterator[str]:
    """Yield the fewest GPUs that would do, of this kind and of 80 GB, with the host that they need."""
    own_card = plan.hardware.gpu_memory or 79 * GIB
    for card in sorted({own_card, max(own_card, 79 * GIB)}):
        for ranks in (1, 2, 4, 8, 16, 24, 32, 64):
            larger = _planned_again(plan, {}, Hardware(ranks, min(ranks, 8), card, host_memory=None))
            is_last_resort = larger.backend.offloads_optimiser and larger.passed_over
            if not larger.shortfalls and not is_last_resort:
                yield f"{larger.hardware}, with {gib(larger.memory.host_peak)} of memory on each host"
                break


class DiskUse(NamedTuple):
    """Bytes in a run's `output_dir`."""

    peak: float  # an old checkpoint is deleted only once the new one is complete
    finished: float


def disk_use(plan: Plan) -> DiskUse:
    recipe, weights, complete = plan.recipe, plan.memory.saved_weights, plan.memory.checkpoint
    if recipe.save_strategy == "no":
        return DiskUse(weights, weights)
    keeps_best = bool(recipe.load_best_model_at_end)
    kept = max(recipe.save_total_limit, 2 * keeps_best)
    if recipe.save_state_steps is None:  # `save_minutes` or a stop may add a checkpoint at any step
        most = plan.steps or math.inf
        return DiskUse(complete * min(kept + 1, most), complete * min(kept, most))
    # The old state and the new. Beside them stand the best weights, and the best as of the old state.
    peak = 2 * complete + weights * max(recipe.save_total_limit - 1, 2 * keeps_best)
    return DiskUse(peak, weights * kept)


def pipeline_peak(plans: Sequence[Plan]) -> float:
    """Return the most that these runs hold as they follow each other. After several comes ExPO's model."""
    peak = held = 0.0
    for use in map(disk_use, plans):
        peak, held = max(peak, held + use.peak), held + use.finished
    return max(peak, held + plans[-1].memory.saved_weights * (len(plans) > 1))


def download_bytes(plan: Plan) -> float:
    root, hardware = plan.source.root, plan.hardware
    is_here = not root.revision or any(root.folder.glob("*.safetensors"))
    if is_here and not (hardware.is_rented or hardware.disk):
        return 0
    output_layer = plan.shape.vocabulary * plan.shape.hidden * (not plan.recipe.trains_policy)
    return (plan.shape.parameters + output_layer) * getattr(plan.source.config.dtype, "itemsize", 4)


def disk_problems(plans: Sequence[Plan], output: Path) -> Iterator[str]:
    """Check the empty disk that the plan was told of, or else this machine's, for the download and the output."""
    hardware, download = plans[0].hardware, download_bytes(plans[0])
    name, free = "The disk", hardware.disk or math.inf
    if not (hardware.disk or hardware.is_rented):
        folder, cache = _nearest_existing(output), _nearest_existing(Path(HF_HUB_CACHE))
        name, free = f"The disk of {folder}", shutil.disk_usage(folder).free + _held(output)
        if cache.stat().st_dev != folder.stat().st_dev:
            if download > (cache_free := shutil.disk_usage(cache).free):
                yield f"The download takes {gb(download)}, and {cache} has {gb(cache_free)} free. Move HF_HOME."
            download = 0
    if (needed := download + pipeline_peak(plans)) > free:
        remedies = [*_ways_to_save_less(plans, free - download), "a larger disk for the output"]
        yield with_remedies(f"{name} has {gb(free)} free, and {gb(needed)} are needed at the peak", remedies)


def _ways_to_save_less(plans: Sequence[Plan], room: float) -> Iterator[str]:
    """Yield those that fit in `room`, from the one that gives up least."""
    last_only = {"save_total_limit": 1, "load_best_model_at_end": False}
    never = {"save_strategy": "no", "save_steps": None, "save_state_steps": None} | last_only
    options: list[dict[str, Any]] = [last_only, never]
    if all(plan.recipe.save_strategy == "steps" for plan in plans):
        options.insert(0, {"save_state_steps": 0})
    for keys in options:
        if pipeline_peak([replace(plan, recipe=plan.recipe.with_keys(keys)) for plan in plans]) <= room:
            yield as_keys(keys) + (" (a run that dies starts again)" if keys is never else "")


def _held(output: Path) -> int:
    """Return the bytes of the checkpoints that are there already, which are part of the peak."""
    files = [path.stat() for pattern in ("", "*/") for path in output.glob(f"{pattern}checkpoint-*[0-9]/**/*")]
    published = {path.stat().st_ino for path in output.glob("*.safetensors")}  # an old model stays during a new run
    return sum({file.st_ino: file.st_size for file in files if file.st_ino not in published}.values())


def _nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.exists())


def gb(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 2}f} GB"
