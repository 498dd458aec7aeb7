"""A plan in words: what `reward-recipes plan` prints, and the line with which a run starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reward_recipes.hardware import Hardware
from reward_recipes.planning import duration
from reward_recipes.planning.disk import disk_problems, download_bytes, gb, pipeline_peak
from reward_recipes.planning.memory import OPTIMISER_BYTES, gib, optimiser_name
from reward_recipes.planning.plan import Plan


@dataclass(frozen=True)
class Machine:
    """The machine that `plan` is asked about."""

    hardware: Hardware
    is_this_one: bool
    disk: float | None = None  # bytes
    price: float | None = None  # of one GPU-hour


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def set_up(plan: Plan) -> str:
    """Name the back end, and the optimiser if it is the compact one."""
    return f"{plan.backend} and the compact optimiser" if plan.recipe.uses_compact_adamw else str(plan.backend)


def choices(plan: Plan) -> Iterator[str]:
    """Yield a line for what the plan has chosen, and one for why if it passed over something faster."""
    choice = plan.micro_batching
    checkpointing = "checkpointing on" if choice.checkpointed_layers else "checkpointing off"
    if choice.inputs_on_host:
        checkpointing += ", with the layers' inputs on the host"
    elif choice.checkpointed_layers and plan.checkpoints_as_needed:
        checkpointing += f" for up to {choice.checkpointed_layers} of {len(plan.activations.layers)} layers"
    tokens = plan.row_tokens(choice.token_budget)
    yield f"{plan.hardware}, {set_up(plan)}, micro-batches of up to {tokens:,} tokens, {checkpointing}."
    if plan.passed_over:
        reasons = [f"with {set_up(other)}, {' and '.join(other.shortfalls)}" for other in plan.passed_over]
        yield f"That is the first set-up that fits: {'; '.join(reasons)}."


def describe(plan: Plan) -> str:
    recipe, memory = plan.recipe, plan.memory
    tuning = "QLoRA" if recipe.quantized else "LoRA" if recipe.use_peft else "full-parameter"
    model = f"{recipe.model_name_or_path}: {plan.shape.parameters:,} parameters, {tuning}, {plan.precision.weights}"
    parts = ["\n".join([model, *choices(plan)])]
    if plan.backend.has_memory_model and plan.hardware.gpu_memory is not None:
        terms: dict[str, float] = memory.gpu | {"total": sum(memory.gpu.values()), "loading peak": memory.loading_peak}
        parts.append(_table("Each GPU", {term: gib(size) for term, size in terms.items()}))
    if plan.backend.has_memory_model:
        terms = memory.host | {"total": memory.host_peak}
        parts.append(_table("Each host", {term: gib(size) for term, size in terms.items()}))
    parts.append(_table("A checkpoint", {"weights": gb(memory.saved_weights), "with its state": gb(memory.checkpoint)}))
    if plan.inputs:
        lines = ["Data", *(f"  {name}: {split}" for name, split in plan.inputs.splits.items())]
        tokens, steps = plan.inputs.splits["train"].packed_tokens, counted(plan.steps or 0, "step")
        lines.append(f"  {tokens:,} tokens of data an epoch; {steps} of {recipe.global_batch_size}")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def disk_and_hours(plans: Sequence[Plan], machine: Machine) -> list[str]:
    download, peak = _download(plans, machine), pipeline_peak(plans)
    sizes = {"download": download, "checkpoints and models": peak, "total at the peak": download + peak}
    return [_table("Disk", {name: gb(size) for name, size in sizes.items()}), _hours_and_cost(plans, machine)]


def disk_shortfalls(plans: Sequence[Plan], output: Path, machine: Machine) -> list[str]:
    return list(disk_problems(plans, output, machine.disk)) if machine.disk or machine.is_this_one else []


def it_fits(plans: Sequence[Plan], machine: Machine) -> str:
    """Return the verdict on plans without a shortfall. It has a condition for each size that was not given."""
    conditions, unchecked = [], []
    if machine.hardware.host_memory is None:
        conditions.append(f"each host has {gib(max(plan.memory.host_peak for plan in plans))} (--host-memory)")
    if not (machine.disk or machine.is_this_one):
        conditions.append(f"the disk has {gb(_download(plans, machine) + pipeline_peak(plans))} free (--disk)")
    for plan in plans:
        recipe = plan.recipe
        if not plan.backend.has_memory_model:
            unchecked.append(f"memory under {plan.backend}")
        if optimiser_name(recipe) not in OPTIMISER_BYTES:
            unchecked.append(f"the state of `optim: {optimiser_name(recipe)}`, which is counted as AdamW's")
        if recipe.upstream.get("activation_offloading") or recipe.upstream.get("use_vllm"):
            unchecked.append("the memory that `activation_offloading` or `use_vllm` moves")
        if not plan.inputs:
            unchecked.append("the data")
    if not machine.is_this_one:
        unchecked.append("the driver and the packages")
    verdict = f"It fits {machine.hardware}" + (f", if {' and '.join(conditions)}." if conditions else ".")
    return verdict + (f" Not checked: {'; '.join(dict.fromkeys(unchecked))}." if unchecked else "")


def _download(plans: Sequence[Plan], machine: Machine) -> float:
    return download_bytes(plans[0], fresh_machine=machine.disk is not None or not machine.is_this_one)


def _hours_and_cost(plans: Sequence[Plan], machine: Machine) -> str:
    hardware = machine.hardware
    if any(plan.recipe.workload.generated_tokens for plan in plans):
        return "There is no estimate of the hours: they depend on how much the policy writes."
    if hardware.gpu_memory is not None and not hardware.flops:
        return "For hours and cost, name the card with --gpu."
    peak_flops = hardware.flops or duration.measure_cpu_flops()
    hours: dict[str, duration.Range] = {}
    for plan in plans:
        if plan.inputs is None:
            return "For hours and cost, prepare the data first."
        for term, (least, most) in duration.seconds(plan, plan.inputs, peak_flops).items():
            least_so_far, most_so_far = hours.get(term, (0, 0))
            hours[term] = least_so_far + least / 3600, most_so_far + most / 3600
    least, most = hours["total"] = sum(least for least, _ in hours.values()), sum(most for _, most in hours.values())
    digits = 2 if least >= 0.1 else 3
    rows = {name: f"{low:,.{digits}f} to {high:,.{digits}f}" for name, (low, high) in hours.items()}
    if machine.price:
        price = machine.price * hardware.ranks
        rows[f"cost, at {machine.price:g} a GPU-hour"] = f"{price * least:,.2f} to {price * most:,.2f}"
    return _table("Hours (an estimate, without downloading, loading or `eval`)", rows)


def _table(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<26}{value:>20}" for name, value in rows.items())])
