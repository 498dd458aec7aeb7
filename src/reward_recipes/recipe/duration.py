"""How long a run takes, as a range. docs/planning.md says which of these rates were measured and which are assumed."""

import time

import torch

from reward_recipes.modeling.examples import Split, tokens_needed
from reward_recipes.recipe.disk import disk_use
from reward_recipes.recipe.plan import Plan

Range = tuple[float, float]

# Each is (slow, fast). The first three are shares of the peak rate of matrix products.
ONE_GPU_UTILISATION, RANKS_UTILISATION, CPU_UTILISATION = (0.25, 0.55), (0.15, 0.5), (0.25, 0.9)
OFFLOADED_PARAMETERS_A_SECOND = (0.7e9, 3e9)  # on each host, to step and to copy both ways
DISK_BYTES_A_SECOND = (0.25e9, 2e9)


def seconds(plan: Plan, peak_flops: float) -> dict[str, Range]:
    """Return the least and the most seconds for each term. `peak_flops` is one rank's. The plan must have its data."""
    assert plan.inputs and plan.steps
    recipe, hardware = plan.recipe, plan.hardware
    train = plan.inputs.splits["train"]
    # In forward passes: backward is two, or one where the weights are frozen, and checkpointing repeats the forward.
    passes = (2 if recipe.use_peft else 3) + plan.micro_batching.checkpointing
    epochs = min(plan.steps * recipe.global_batch_size / len(train.examples), plan.epochs)
    flops = (passes * epochs + recipe.reference_passes) * _forward_flops(plan, train)
    held_out = [split for name, split in plan.inputs.splits.items() if name != "train"]
    flops += plan.validations * sum(_forward_flops(plan, split) for split in held_out)

    utilisation = ONE_GPU_UTILISATION if hardware.ranks == 1 else RANKS_UTILISATION
    utilisation = CPU_UTILISATION if hardware.gpu_memory is None else utilisation
    terms = {"compute": _at(flops / (peak_flops * hardware.ranks), utilisation)}
    if plan.sharding.offload_optimizer:
        per_host = plan.shape.trained(recipe) * hardware.ranks_per_host / hardware.ranks
        terms["offloaded optimiser step"] = _at(plan.steps * per_host, OFFLOADED_PARAMETERS_A_SECOND)
    return terms | {"saving": _at(disk_use(plan).written, DISK_BYTES_A_SECOND)}


def _at(work: float, rates: Range) -> Range:
    return work / rates[1], work / rates[0]


def _forward_flops(plan: Plan, split: Split) -> float:
    shape, packs = plan.shape, plan.recipe.packs and not plan.shape.why_not_packed
    lengths = [len(ids) for example in split.examples for ids in example.sequences]
    tokens = sum(tokens_needed([example]) for example in split.examples) if packs else sum(lengths)
    weights = shape.active + shape.vocabulary * shape.hidden * plan.recipe.trains_policy
    return 2 * weights * tokens + 2 * shape.layers * shape.queries * sum(length**2 for length in lengths)


def measure_cpu_flops() -> float:
    """Return the rate of this machine's fastest of a few fp32 matrix products."""
    matrix, fastest = torch.ones(1024, 1024), float("inf")
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * 1024**3 / fastest
