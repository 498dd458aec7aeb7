"""How long a run takes, as a range. The manual says which of these rates were measured and which are assumed."""

import math
from timeit import repeat

import numpy as np
import torch

from reward_recipes.planning.memory import LLAMA_LIKE
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import Inputs, Split

# Each is (fast, slow). The first three are shares of the peak rate of matrix products.
ONE_GPU_UTILISATION, RANKS_UTILISATION, CPU_UTILISATION = (0.55, 0.25), (0.5, 0.15), (0.9, 0.25)
OFFLOADED_PARAMETERS_A_SECOND = (3e9, 0.7e9)  # on each host, to step and to copy both ways
DISK_BYTES_A_SECOND = (2e9, 0.25e9)
NVLINK_BYTES_A_SECOND = (350e9, 200e9)  # that each GPU moves in a collective
PCIE_BYTES_A_SECOND = (20e9, 10e9)
NETWORK_BYTES_A_SECOND = (200e9, 12e9)  # from InfiniBand for each GPU, to one link of 100 Gb/s for each host

COPIED_BYTES_A_SECOND = 4e9  # from a GPU to the host's ordinary memory
BACKWARD_GATHERS = 1.4
"""How often ZeRO-3 gathers a layer in a checkpointed backward pass, as counted in a fake process group."""
COMPILED_FAMILIES = (*LLAMA_LIKE, "qwen3")
"""Their norms and MLPs, which are what is compiled, are Llama's."""
FLOPS_THAT_REPAY_COMPILING = 2e17
"""Eight minutes of an H100 at 40% utilisation. Compiling takes up to one minute, and saves 13% to 15%."""


def seconds(plan: Plan, inputs: Inputs, peak_flops: float) -> dict[str, np.ndarray]:
    """Return the least and the most seconds for each term. `peak_flops` is one rank's."""
    hardware = plan.hardware
    utilisation = CPU_UTILISATION
    if hardware.has_gpus:
        utilisation = ONE_GPU_UTILISATION if hardware.ranks == 1 else RANKS_UTILISATION
    terms = {"compute": np.divide(flops(plan, inputs) / (peak_flops * hardware.ranks), utilisation)}
    if hardware.has_gpus and hardware.ranks > 1:
        link = NVLINK_BYTES_A_SECOND if hardware.has_nvlink else PCIE_BYTES_A_SECOND
        if hardware.ranks > hardware.ranks_per_host:
            link = min(link, NETWORK_BYTES_A_SECOND)
        terms["traffic between GPUs"] = np.divide(_traffic_bytes(plan), link)
    if plan.backend.offloads_optimiser:
        per_host = plan.trained_parameters * hardware.ranks_per_host / hardware.ranks
        terms["offloaded optimiser step"] = np.divide((plan.steps or 0) * per_host, OFFLOADED_PARAMETERS_A_SECOND)
    cases = zip(np.sum(list(terms.values()), axis=0), DISK_BYTES_A_SECOND, strict=True)
    return terms | {"saving": np.array([saving_seconds(plan, training, disk_rate) for training, disk_rate in cases])}


def _traffic_bytes(plan: Plan) -> float:
    """Return what each GPU moves during the run: all but its own share of what the ranks exchange."""
    gradients = plan.trained_parameters * plan.precision.trained_bytes
    micro_batches = math.ceil((plan.rank_tokens or 1) / plan.micro_batching.token_budget)
    if plan.backend.shards_weights:
        gathers = 1 + BACKWARD_GATHERS * plan.trained_share
        each_step = micro_batches * (gathers * plan.weights_size + gradients)
    else:  # the gradients are reduced, and they or the updated weights are then gathered once
        reductions = micro_batches if plan.backend.syncs_every_micro_batch else 1
        each_step = (reductions + 1) * gradients
    return (plan.steps or 0) * each_step * (1 - 1 / plan.hardware.ranks)


def saving_seconds(plan: Plan, training_seconds: float, disk_rate: float) -> float:
    """Return how long the GPUs wait for saves, in a run that trains for `training_seconds`."""
    recipe, memory = plan.recipe, plan.memory
    weights_seconds = memory.saved_weights / disk_rate
    state_seconds = memory.checkpoint / disk_rate
    copy_seconds = memory.saved_weights / COPIED_BYTES_A_SECOND
    if recipe.save_strategy == "no":
        return weights_seconds + copy_seconds

    saves = plan.times_due(recipe.save_strategy, recipe.save_steps) or plan.validations  # as with `best`
    states: float = saves
    if recipe.save_state_steps is not None:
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


def flops(plan: Plan, inputs: Inputs) -> float:
    """Return the floating-point operations of all ranks: training, recomputation, any reference, and validation."""
    checkpointed = plan.layers_to_checkpoint(min(plan.micro_batching.token_budget, plan.row_tokens))
    # In forward passes: backward is two, or one where the weights are frozen, and checkpointing repeats the forward.
    backward = 1 if plan.recipe.use_peft else 2
    passes = 1 + plan.trained_share * (backward + checkpointed / len(plan.activations.layers))
    all_passes = passes * plan.epochs + plan.recipe.workload.reference_passes
    training = all_passes * _forward_flops(plan, inputs.splits["train"])
    held_out = [split for name, split in inputs.splits.items() if name != "train"]
    return training + plan.validations * sum(_forward_flops(plan, split) for split in held_out)


def _forward_flops(plan: Plan, split: Split) -> float:
    shape = plan.shape
    lengths = [len(ids) for example in split.examples for ids in example.sequences]
    tokens = split.packed_tokens if plan.packs else sum(lengths)
    weights, layers = shape.active, shape.layers
    if plan.recipe.trains_policy:
        weights += shape.vocabulary * shape.hidden
    elif plan.packs:  # the tokens that the head never reads skip part of the model
        weights -= shape.pooled
        layers -= max(shape.borrowing_layers, 1)
    return 2 * weights * tokens + 2 * layers * shape.queries * sum(length**2 for length in lengths)


def compiles(plan: Plan) -> bool:
    """Whether to compile. `torch_compile: auto` does for known families, if the run is long enough to repay it."""
    recipe = plan.recipe
    if recipe.torch_compile != "auto":
        return recipe.torch_compile
    if not (plan.inputs and plan.hardware.has_gpus and plan.precision.bf16 and recipe.packs):
        return False
    is_known = plan.source.config.model_type in COMPILED_FAMILIES and not (recipe.use_dora or recipe.quantized)
    is_long = flops(plan, plan.inputs) / plan.hardware.ranks >= FLOPS_THAT_REPAY_COMPILING
    return is_known and plan.backend.has_memory_model and is_long


def measure_cpu_flops() -> float:
    """Return the rate of this machine's fastest of a few fp32 matrix products."""
    matrix = torch.ones(1024, 1024)
    return 2 * 1024**3 / min(repeat(lambda: matrix @ matrix, repeat=8, number=1))
