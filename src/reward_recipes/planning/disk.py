"""The disk that a run or a pipeline of runs takes, and the changes that would make it fit."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.constants import HF_HUB_CACHE

from reward_recipes.planning.advice import as_keys, with_remedies
from reward_recipes.planning.plan import Plan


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
