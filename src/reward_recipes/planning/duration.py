"""How long a run takes, as a range. The manual says which of these rates were measured and which are assumed."""

import math
import time

import torch

from reward_recipes.hardware import Hardware
from reward_recipes.planning.activations import LLAMA_LIKE
from reward_recipes.planning.plan import Plan
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import Inputs, Split

Range = tuple[float, float]

# Each is (slow, fast). The first three are shares of the peak rate of matrix products.
ONE_GPU_UTILISATION, RANKS_UTILISATION, CPU_UTILISATION = (0.25, 0.55), (0.15, 0.5), (0.25, 0.9)
OFFLOADED_PARAMETERS_A_SECOND = (0.7e9, 3e9)  # on each host, to step and to copy both ways
DISK_BYTES_A_SECOND = (0.25e9, 2e9)
COPIED_BYTES_A_SECOND = 4e9  # from a GPU to the host's ordinary memory
NVLINK_BYTES_A_SECOND = (200e9, 350e9)  # that each GPU moves in a collective
PCIE_BYTES_A_SECOND = (10e9, 20e9)
NETWORK_BYTES_A_SECOND = (12e9, 200e9)  # from one link of 100 Gb/s for each host, to InfiniBand for each GPU
COMPILED_FAMILIES = (*LLAMA_LIKE, "qwen3")
"""Their norms and MLPs, which are what is compiled, are Llama's."""
FLOPS_THAT_REPAY_COMPILING = 2e17
"""Eight minutes of an H100 at 40% utilisation. Compiling takes up to one minute, and saves 13% to 15%."""


def seconds(plan: Plan, inputs: Inputs, peak_flops: float) -> dict[str, Range]:
    """Return the least and the most seconds for each term. `peak_flops` is one rank's."""
    hardware = plan.hardware
    if hardware.gpu_memory is None:
        utilisation = CPU_UTILISATION
    else:
        utilisation = ONE_GPU_UTILISATION if hardware.ranks == 1 else RANKS_UTILISATION
    terms = {"compute": _at(flops(plan, inputs) / (peak_flops * hardware.ranks), utilisation)}
    if hardware.gpu_memory and hardware.ranks > 1:
        terms["traffic between GPUs"] = _at(traffic_bytes(plan), _link_rates(hardware))
    if plan.backend.offloads_optimiser:
        per_host = plan.trained_parameters * hardware.ranks_per_host / hardware.ranks
        terms["offloaded optimiser step"] = _at((plan.steps or 0) * per_host, OFFLOADED_PARAMETERS_A_SECOND)
    least = sum(least for least, _ in terms.values())
    most = sum(most for _, most in terms.values())
    slow_disk, fast_disk = DISK_BYTES_A_SECOND
    return terms | {"saving": (saving_seconds(plan, least, fast_disk), saving_seconds(plan, most, slow_disk))}


def traffic_bytes(plan: Plan) -> float:
    """Return the bytes that each GPU moves during the run."""
    traffic = plan.memory.traffic
    micro_batches = math.ceil((plan.rank_tokens or 1) / plan.micro_batching.token_budget)
    each_step = traffic.each_step + micro_batches * traffic.each_micro_batch
    return (plan.steps or 0) * each_step * (1 - 1 / plan.hardware.ranks)


def _link_rates(hardware: Hardware) -> Range:
    within_host = NVLINK_BYTES_A_SECOND if hardware.has_nvlink else PCIE_BYTES_A_SECOND
    return within_host if hardware.ranks == hardware.ranks_per_host else min(within_host, NETWORK_BYTES_A_SECOND)


def saving_seconds(plan: Plan, training_seconds: float, disk_rate: float) -> float:
    """Return how long the GPUs wait for saves, in a run that trains for `training_seconds`."""
    recipe, memory = plan.recipe, plan.memory
    weights_seconds = memory.saved_weights / disk_rate
    state_seconds = memory.checkpoint / disk_rate
    copy_seconds = memory.saved_weights / COPIED_BYTES_A_SECOND
    if recipe.save_strategy == "no":
        return weights_seconds + copy_seconds

    saves = _scheduled_saves(plan)
    if recipe.save_state_steps is None:
        states = saves
    else:
        states = ((plan.steps or 1) - 1) // (recipe.save_state_steps or math.inf)
    by_clock = training_seconds // seconds_between_states(recipe, state_seconds + weights_seconds)
    waiting = max(states, by_clock) * state_seconds
    if saves > states:
        # Under DeepSpeed, weights alone are written while the steps go on. Nothing hides the last write.
        hidden = training_seconds / saves if plan.backend.keeps_master_weights else 0
        waiting += (saves - states) * copy_seconds + weights_seconds
        waiting += (saves - states - 1) * max(weights_seconds - hidden, 0)
    return waiting


def seconds_between_states(recipe: Recipe, save_seconds: float) -> float:
    """Return `save_minutes` in seconds. `auto` keeps these saves to a fifth of the run, however slow the disk."""
    return max(1800, 4 * save_seconds) if recipe.save_minutes == "auto" else 60 * recipe.save_minutes


def _scheduled_saves(spec: RunSpec) -> int:
    strategy, interval = spec.recipe.save_strategy, spec.recipe.save_steps
    if strategy == "steps":
        return math.ceil((spec.steps or 1) / interval if interval >= 1 else 1 / interval)
    return spec.validations if strategy == "best" else math.ceil(spec.epochs)


def _at(work: float, rates: Range) -> Range:
    slow, fast = rates
    return work / fast, work / slow


def flops(plan: Plan, inputs: Inputs) -> float:
    """Return the floating-point operations of all ranks: training, recomputation, any reference, and validation."""
    checkpointed = plan.layers_to_checkpoint(
        min(plan.micro_batching.token_budget, plan.rank_share * plan.longest_example)
    )
    # In forward passes: backward is two, or one where the weights are frozen, and checkpointing repeats the forward.
    backward = 1 if plan.recipe.use_peft else 2
    passes = 1 + plan.trained_share * (backward + checkpointed / len(plan.activations.layers))
    all_passes = passes * plan.epochs + plan.recipe.workload.reference_passes
    training = all_passes * _forward_flops(plan, inputs.splits["train"])
    held_out = [split for name, split in inputs.splits.items() if name != "train"]
    return training + plan.validations * sum(_forward_flops(plan, split) for split in held_out)


def _forward_flops(spec: RunSpec, split: Split) -> float:
    shape = spec.shape
    lengths = [len(ids) for example in split.examples for ids in example.sequences]
    tokens = split.packed_tokens if spec.recipe.packs and not shape.why_not_packed else sum(lengths)
    weights = shape.active + (shape.vocabulary * shape.hidden if spec.recipe.trains_policy else 0)
    layers = shape.layers
    if spec.skips_unread_tokens:
        weights -= shape.pooled
        layers -= max(shape.borrowing_layers, 1)
    return 2 * weights * tokens + 2 * layers * shape.queries * sum(length**2 for length in lengths)


def compiles(plan: Plan) -> bool:
    """Whether to compile. `torch_compile: auto` does for known families, if the run is long enough to repay it."""
    recipe = plan.recipe
    if recipe.torch_compile != "auto":
        return recipe.torch_compile
    if not (plan.inputs and plan.hardware.gpu_memory and plan.precision.bf16 and recipe.packs):
        return False
    is_known = plan.source.config.model_type in COMPILED_FAMILIES and not (recipe.use_dora or recipe.quantized)
    is_long = flops(plan, plan.inputs) / plan.hardware.ranks >= FLOPS_THAT_REPAY_COMPILING
    return is_known and plan.backend.has_memory_model and is_long


def measure_cpu_flops() -> float:
    """Return the rate of this machine's fastest of a few fp32 matrix products."""
    matrix, fastest = torch.ones(1024, 1024), float("inf")
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * 1024**3 / fastest
