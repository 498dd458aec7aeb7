"""The choices for a run: its back end, its optimiser and its micro-batches. Each is the fastest that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from reward_recipes.backends.sharding import candidates
from reward_recipes.hardware import Hardware
from reward_recipes.models.source import ModelSource
from reward_recipes.planning.memory import Activations, Memory, activations, estimate
from reward_recipes.planning.spec import MicroBatching, RunSpec, Shape
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import Inputs

GPU_BUDGETS = (16384, 8192, 4096)
ROOM = 0.9
"""An `auto` setting takes the faster choice only if it leaves a tenth of the memory free."""
NEARLY_LEANEST = 1.02
"""Where no choice leaves that, a faster one may take this much more memory than the leanest."""


@dataclass(frozen=True)
class Plan(RunSpec):
    """A run with the choices that were made for it. Its recipe holds the optimiser that was chosen."""

    written_recipe: Recipe
    passed_over: tuple["Plan", ...] = ()  # what `accelerate_config: auto` tried first

    @cached_property
    def activations(self) -> Activations:
        return activations(self)

    @cached_property
    def memory(self) -> Memory:
        return estimate(self)

    @property
    def shortfalls(self) -> list[str]:
        return self.memory.shortfalls(self.hardware) if self.backend.has_memory_model else []

    @property
    def is_tight(self) -> bool:
        """Whether the run may fill over half of a GPU, so that an error in the estimate could end it."""
        return self.hardware.gpu_memory is not None and self.memory.gpu_peak > self.hardware.gpu_memory / 2

    @property
    def timeout(self) -> int:
        """The seconds that a rank waits for the others: by default half an hour, plus a save to a very slow disk."""
        return self.recipe.upstream.get("ddp_timeout") or 1800 + round(self.memory.checkpoint / 1e8)

    @property
    def checkpoints_as_needed(self) -> bool:
        """Whether only some layers may be checkpointed. That fills the memory, so it takes an estimate to rely on."""
        recipe = self.recipe
        has_own_pattern = "every_n_layers" in (recipe.activation_checkpointing_kwargs or ())
        is_auto = recipe.gradient_checkpointing == "auto" and not has_own_pattern
        return is_auto and self.backend.has_memory_model and not self.activations.is_guess

    def layers_to_checkpoint(self, tokens: int) -> int:
        """Return the fewest layers with which `tokens` take no more memory than the longest micro-batch may."""
        choice, sizes = self.micro_batching, self.activations
        if not self.checkpoints_as_needed or self.backend.syncs_every_micro_batch or choice.inputs_on_host:
            return choice.checkpointed_layers
        limit = sizes.total(self.row_tokens, choice.checkpointed_layers)
        layers = len(sizes.layers)
        return next((count for count in range(layers) if sizes.total(tokens, count) <= limit), layers)

    @property
    def set_up(self) -> str:
        return f"{self.backend} and the compact optimiser" if self.recipe.uses_compact_adamw else str(self.backend)

    def __str__(self) -> str:
        """Say what was chosen, and why if something faster was passed over."""
        layers = self.micro_batching.checkpointed_layers
        checkpointing = "checkpointing on" if layers else "checkpointing off"
        if self.micro_batching.inputs_on_host:
            checkpointing += ", with the layers' inputs on the host"
        elif layers and self.checkpoints_as_needed:
            checkpointing += f" for up to {layers} of {len(self.activations.layers)} layers"
        text = f"{self.hardware}, {self.set_up}, micro-batches of up to {self.row_tokens:,} tokens, {checkpointing}."
        reasons = [f"with {other.set_up}, {' and '.join(other.shortfalls)}" for other in self.passed_over]
        return f"{text}\nThat is the first set-up that fits: {'; '.join(reasons)}." if reasons else text


def make_plan(
    recipe: Recipe,
    source: ModelSource,
    hardware: Hardware,
    inputs: Inputs | None = None,
    resumed_backend: str | None = None,
    shape: Shape | None = None,
) -> Plan:
    """Return the plan for the first back end that fits. If none does, return the one that comes nearest.

    `resumed_backend` is the back end of a stopped run. `shape` saves measuring the model again.
    """
    shape = shape or Shape(source, recipe)
    tried: list[Plan] = []
    for backend, chosen_recipe in candidates(recipe, hardware, resumed_backend):
        draft = Plan(chosen_recipe, source, shape, hardware, inputs, backend, MicroBatching(0, 0), recipe)
        plan = _with_best_micro_batching(draft)
        if not plan.shortfalls:
            return replace(plan, passed_over=tuple(tried))
        tried.append(plan)
    return min(tried, key=_overflow)


def _overflow(plan: Plan) -> float:
    gpu_limit = plan.hardware.gpu_memory or math.inf
    return max(plan.memory.gpu_peak / gpu_limit, plan.memory.host_peak / plan.hardware.host_limit)


def _with_best_micro_batching(draft: Plan) -> Plan:
    """Take the fastest micro-batches that leave room, or else the fastest that are nearly as lean as any."""
    hardware = draft.hardware
    # The choice is about the device that computes, so a full host is no reason to slow a GPU.
    device = replace(hardware, host_memory=math.inf) if hardware.has_gpus else hardware
    plans = []
    for choice in _micro_batchings(draft):
        plans.append(replace(draft, micro_batching=choice))
        if not plans[-1].memory.shortfalls(device, ROOM):
            return plans[-1]
    leanest = plans[-1]
    if not (hardware.has_gpus and draft.backend.shards_weights):
        return leanest
    limit = NEARLY_LEANEST * leanest.memory.gpu_peak
    return next((plan for plan in plans if plan.memory.gpu_peak <= limit and not plan.shortfalls), leanest)


def _micro_batchings(plan: Plan) -> Iterator[MicroBatching]:
    """Yield the choices, from the fastest to the leanest."""
    recipe, backend, on_gpu = plan.recipe, plan.backend, plan.hardware.has_gpus
    group_tokens = plan.inputs.splits["train"].large_group_tokens if plan.inputs else 0
    budgets = _token_budgets(plan, group_tokens)
    if recipe.gradient_checkpointing is not True:
        yield from (MicroBatching(0, budget) for budget in budgets)
    if recipe.gradient_checkpointing is False:
        return

    layers = len(plan.activations.layers)
    counts = range(1, layers + 1) if plan.checkpoints_as_needed else [layers]
    # A smaller micro-batch spares more layers from being recomputed. That is the better trade, unless each one
    # pays for gathering or dequantising the weights, spreads over many experts, or would split shared responses.
    has_fixed_cost = backend.syncs_every_micro_batch or recipe.quantized or plan.shape.experts
    if plan.checkpoints_as_needed and not has_fixed_cost:
        # The budgets halve, so this keeps the smallest one that holds a large response group, and those below it.
        budgets = [budget for budget in budgets if budget < 2 * group_tokens] or budgets[-1:]
    is_offload_asked = (recipe.activation_checkpointing_kwargs or {}).get("offload")
    for budget in budgets:
        if not is_offload_asked:
            yield from (MicroBatching(count, budget) for count in counts)
        # Copying the layers' inputs to the host costs less than gathering a sharded model for another micro-batch.
        is_worth_offloading = budget == budgets[-1] or (backend.shards_weights and on_gpu)
        if is_worth_offloading and (is_offload_asked or backend.has_memory_model):
            yield MicroBatching(layers, budget, inputs_on_host=on_gpu)


def _token_budgets(plan: Plan, group_tokens: int) -> list[int]:
    if plan.recipe.micro_batch_tokens != "auto":
        return [plan.recipe.micro_batch_tokens]
    if plan.hardware.has_gpus:
        # A budget gains nothing if half of it already holds a rank's share of nearly every step.
        needed = 1.25 * plan.rank_tokens if plan.rank_tokens and plan.recipe.packs else math.inf
        return [budget for budget in GPU_BUDGETS if budget < 2 * needed] or [GPU_BUDGETS[-1]]
    # Short rows suit a CPU's caches. Longer ones are worth it only to keep pairs that share a response together.
    return [budget for budget in (*GPU_BUDGETS, 2048) if budget < 2 * group_tokens] + [1024]
