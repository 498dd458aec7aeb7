"""The choices for a run: its back end, its optimiser and its micro-batches. Each is the fastest that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from reward_recipes.backends.base import Backend, Precision
from reward_recipes.backends.choose import candidates
from reward_recipes.planning.activations import Activations, activations
from reward_recipes.planning.memory import Memory, MicroBatching, estimate
from reward_recipes.planning.spec import RunSpec

CPU_BUDGETS, GPU_BUDGETS = (1024,), (16384, 8192, 4096)
ROOM = 0.9
"""An `auto` setting takes the faster choice only if it leaves a tenth of the memory free."""
NEARLY_LEANEST = 1.02
"""Where no choice leaves that, a faster one may take this much more memory than the leanest."""


@dataclass(frozen=True)
class Plan(RunSpec):
    """A run with the choices that were made for it. Its recipe holds the optimiser that was chosen."""

    backend: Backend
    micro_batching: MicroBatching
    passed_over: tuple["Plan", ...] = ()  # what `accelerate_config: auto` tried first

    @property
    def precision(self) -> Precision:
        return self.backend.precision(self.recipe, self.hardware)

    @property
    def activations(self) -> Activations:
        return activations(self, self.precision)

    @cached_property
    def memory(self) -> Memory:
        return estimate(self, self.backend, self.micro_batching)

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
        limit = sizes.total(self.row_tokens(choice.token_budget), choice.checkpointed_layers)
        layers = len(sizes.layers)
        return next((count for count in range(layers) if sizes.total(tokens, count) <= limit), layers)


def make_plan(spec: RunSpec, resumed_backend: str | None = None) -> Plan:
    """Return the plan for the first back end that fits. If none does, return the one that comes nearest.

    `resumed_backend` is the back end of a stopped run.
    """
    tried: list[Plan] = []
    for backend, recipe in candidates(spec.recipe, spec.hardware, resumed_backend):
        plan = plan_for(replace(spec, recipe=recipe), backend)
        if not plan.shortfalls:
            return replace(plan, passed_over=tuple(tried))
        tried.append(plan)
    return min(tried, key=_overflow)


def _overflow(plan: Plan) -> float:
    hardware, memory = plan.hardware, plan.memory
    needs = [(memory.gpu_peak, hardware.gpu_memory), (memory.host_peak, hardware.host_limit)]
    return max(needed / limit for needed, limit in needs if limit)


def plan_for(spec: RunSpec, backend: Backend) -> Plan:
    """Take the fastest micro-batches that leave room, or else the fastest that are nearly as lean as any."""
    on_gpu = spec.hardware.gpu_memory is not None
    # The choice is about the device that computes, so a full host is no reason to slow a GPU.
    device = replace(spec.hardware, host_memory=math.inf) if on_gpu else spec.hardware
    plans = []
    for choice in _micro_batchings(spec, backend):
        plans.append(_with_choices(spec, backend, choice))
        if not plans[-1].memory.shortfalls(device, ROOM):
            return plans[-1]
    leanest = plans[-1]
    if not (on_gpu and backend.shards_weights):
        return leanest
    limit = NEARLY_LEANEST * leanest.memory.gpu_peak
    return next((plan for plan in plans if plan.memory.gpu_peak <= limit and not plan.shortfalls), leanest)


def _with_choices(spec: RunSpec, backend: Backend, choice: MicroBatching) -> Plan:
    return Plan(spec.recipe, spec.source, spec.shape, spec.hardware, spec.inputs, backend, choice)


def _micro_batchings(spec: RunSpec, backend: Backend) -> Iterator[MicroBatching]:
    """Yield the choices, from the fastest to the leanest."""
    recipe, budgets = spec.recipe, _token_budgets(spec)
    if recipe.gradient_checkpointing is not True:
        yield from (MicroBatching(0, budget) for budget in budgets)
    if recipe.gradient_checkpointing is False:
        return

    plan = _with_choices(spec, backend, MicroBatching(0, budgets[0]))
    layers = len(plan.activations.layers)
    counts = [layers]
    if plan.checkpoints_as_needed:
        counts = list(range(1, layers + 1))
        # A smaller micro-batch spares more layers from being recomputed. That is the better trade, unless each one
        # pays for gathering or dequantising the weights, spreads over many experts, or would split shared responses.
        has_fixed_cost = backend.syncs_every_micro_batch or recipe.quantized or spec.shape.experts
        if not has_fixed_cost:
            # The budgets halve, so this keeps the smallest one that holds a large response group, and those below it.
            budgets = [budget for budget in budgets if budget < 2 * _large_group_tokens(spec)] or budgets[-1:]
    is_offload_asked = (recipe.activation_checkpointing_kwargs or {}).get("offload")
    on_gpu = spec.hardware.gpu_memory is not None
    for budget in budgets:
        if not is_offload_asked:
            yield from (MicroBatching(count, budget) for count in counts)
        # Copying the layers' inputs to the host costs less than gathering a sharded model for another micro-batch.
        is_worth_offloading = budget == budgets[-1] or (backend.shards_weights and on_gpu)
        if is_worth_offloading and (is_offload_asked or backend.has_memory_model):
            yield MicroBatching(layers, budget, inputs_on_host=on_gpu)


def _token_budgets(spec: RunSpec) -> list[int]:
    if spec.recipe.micro_batch_tokens != "auto":
        return [spec.recipe.micro_batch_tokens]
    if spec.hardware.gpu_memory is not None:
        # A budget gains nothing if half of it already holds a rank's share of nearly every step.
        needed = 1.25 * spec.rank_tokens if spec.rank_tokens and spec.recipe.packs else math.inf
        return [budget for budget in GPU_BUDGETS if budget < 2 * needed] or [GPU_BUDGETS[-1]]
    # Short rows suit a CPU's caches. Longer ones are worth it only to keep pairs that share a response together.
    return [budget for budget in (*GPU_BUDGETS, 2048) if budget < 2 * _large_group_tokens(spec)] + list(CPU_BUDGETS)


def _large_group_tokens(spec: RunSpec) -> int:
    return spec.inputs.splits["train"].large_group_tokens if spec.inputs else 0
