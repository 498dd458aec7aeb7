"""`plan`: whether recipes fit, how long they take and what they cost, on hardware that may not be this machine's."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from reward_recipes.errors import UserError, raise_together
from reward_recipes.hardware import Hardware
from reward_recipes.methods import method_for
from reward_recipes.planning import duration, published
from reward_recipes.planning.advice import disk_problems, does_not_fit, download_bytes, gb, pipeline_peak
from reward_recipes.planning.memory import OPTIMISER_BYTES, gib
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.settings import read_yaml
from reward_recipes.training.method import tokenize, training_tokenizer
from reward_recipes.training.preflight import find_base_model, notices, plan_problems
from reward_recipes.training.saving.run_folder import RunFolder


def plan_recipe(recipe: Recipe, subject: str, hardware: Hardware) -> Plan:
    """Plan as `train` would, and refuse what it would. The data, the tokenizer and access to Llama may be missing."""
    folder = RunFolder(recipe)
    recipe = folder.with_resumed_settings(method_for(recipe).recipe)
    try:
        source = find_base_model(recipe)
    except UserError:
        if recipe.model_name_or_path not in published.CONFIGS or Path(recipe.model_name_or_path).exists():
            raise
        source = published.published_model(recipe.model_name_or_path)
    inputs = None
    if Path(recipe.dataset).exists():
        inputs = tokenize(method_for(recipe), source, folder.data_rules)
    elif source.owns_tokenizer:
        training_tokenizer(recipe, source)  # its template can be checked already
    plan = make_plan(recipe, source, hardware, inputs, folder.resumed_backend)
    raise_together(list(plan_problems(method_for(plan.recipe), plan)), subject)
    return plan


def report(plans: Sequence[Plan], price: float | None, command: str) -> tuple[str, bool]:
    """Return the text for one run or a pipeline of them, and whether it fits. It ends with the conclusion."""
    download, peak = download_bytes(plans[0]), pipeline_peak(plans)
    disk = {"download": gb(download), "checkpoints and models": gb(peak), "total at the peak": gb(download + peak)}
    parts = [part for plan in plans for part in _describe(plan)]
    parts += [_table("Disk", disk), _hours_and_cost(plans, price)]
    problems = list(dict.fromkeys(does_not_fit(plan) for plan in plans if plan.shortfalls))
    problems += disk_problems(plans, Path(plans[0].recipe.output_dir))
    parts += problems or [f"{_it_fits(plans, download + peak)} To launch it:\n{command}"]
    return "\n\n".join(filter(None, parts)), not problems


def _describe(plan: Plan) -> Iterator[str]:
    recipe, memory = plan.recipe, plan.memory
    tuning = "full-parameter"
    if recipe.use_peft:
        tuning = "QLoRA" if recipe.quantized else "LoRA"
    yield f"{plan.source.name}: {plan.shape.parameters:,} parameters, {tuning}, {plan.precision.weights}\n{plan}"
    if plan.backend.has_memory_model:
        if plan.hardware.has_gpus:
            gpu = memory.gpu | {"total": sum(memory.gpu.values()), "loading peak": memory.loading_peak}
            yield _table("Each GPU", {term: gib(size) for term, size in gpu.items()})
        host = memory.host | {"total": memory.host_peak}
        yield _table("Each host", {term: gib(size) for term, size in host.items()})
    yield _table("A checkpoint", {"weights": gb(memory.saved_weights), "with its state": gb(memory.checkpoint)})
    if plan.inputs:
        lines = [f"{name}: {split}" for name, split in plan.inputs.splits.items()]
        tokens = plan.inputs.splits["train"].packed_tokens
        steps = f"{plan.steps:,} step{'s' if plan.steps != 1 else ''} of {recipe.global_batch_size}"
        yield "\n  ".join(["Data", *lines, f"{tokens:,} tokens of data an epoch; {steps}"])
    yield "\n".join(_notes(plan))


def _notes(plan: Plan) -> Iterator[str]:
    if plan.packs:
        yield "It will use the packed path, if the start-up check agrees."
    elif plan.recipe.packs:
        yield f"It will use padded batches: {plan.shape.why_not_packed}."
    yield from notices(method_for(plan.recipe), plan)
    if plan.activations.is_guess:
        yield "This model's layers could not be traced, so its activations are a Llama's of the same size."
    if plan.source.name in published.CONFIGS and plan.source is published.published_model(plan.source.name):
        yield (
            f"The hub did not give {plan.source.name}, so this is for its published sizes, and any counts of tokens "
            "are estimates from the text's length. Before the launch, accept its terms on the hub and run "
            "`hf auth login`."
        )
    if not plan.inputs:
        yield f"Planned for rows of max_length, since {plan.recipe.dataset} does not exist yet."


def _hours_and_cost(plans: Sequence[Plan], price: float | None) -> str:
    hardware = plans[0].hardware
    if any(plan.recipe.workload.generated_tokens for plan in plans):
        return "There is no estimate of the hours: they depend on how much the policy writes."
    if hardware.has_gpus and not hardware.flops:
        return "For hours and cost, name the card with --gpu."
    peak_flops = hardware.flops or duration.measure_cpu_flops()
    hours: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for plan in plans:
        if plan.inputs is None:
            return "For hours and cost, prepare the data first."
        for term, seconds in duration.seconds(plan, plan.inputs, peak_flops).items():
            hours[term] += seconds / 3600
    hours["total"] = np.sum(list(hours.values()), axis=0)
    digits = 2 if hours["total"][0] >= 0.1 else 3
    rows = {term: f"{least:,.{digits}f} to {most:,.{digits}f}" for term, (least, most) in hours.items()}
    if price:
        least, most = price * hardware.ranks * hours["total"]
        rows[f"cost, at {price:g} a GPU-hour"] = f"{least:,.2f} to {most:,.2f}"
    return _table("Hours (an estimate, without downloading, loading or `eval`)", rows)


def _it_fits(plans: Sequence[Plan], disk_needed: float) -> str:
    """Conclude on plans without a shortfall. There is a condition for each size that was not given."""
    hardware = plans[0].hardware
    conditions, unchecked = [], []
    if hardware.host_memory is None:
        conditions.append(f"each host has {gib(max(plan.memory.host_peak for plan in plans))} (--host-memory)")
    if hardware.is_rented and not hardware.disk:
        conditions.append(f"the disk has {gb(disk_needed)} free (--disk)")
    for plan in plans:
        if not plan.backend.has_memory_model:
            unchecked.append(f"memory under {plan.backend}")
        if plan.recipe.optim not in OPTIMISER_BYTES:
            unchecked.append(f"the state of `optim: {plan.recipe.optim}`, which is counted as AdamW's")
        if plan.recipe.upstream.get("activation_offloading") or plan.recipe.upstream.get("use_vllm"):
            unchecked.append("the memory that `activation_offloading` or `use_vllm` moves")
        if not plan.inputs:
            unchecked.append("the data")
    if hardware.is_rented:
        unchecked.append("the driver and the packages")
    conclusion = f"It fits {hardware}" + (f", if {' and '.join(conditions)}." if conditions else ".")
    return conclusion + (f" Not checked: {'; '.join(dict.fromkeys(unchecked))}." if unchecked else "")


def _table(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<26}{value:>20}" for name, value in rows.items())])


def launch_line(recipe: Path, overrides: Sequence[str], hardware: Hardware, output_dir: str) -> str:
    """Return the command that starts the recipe on this hardware."""
    program = [str(recipe)] if "launch" in read_yaml(recipe) else ["-m", "reward_recipes", "train", str(recipe)]
    nodes = hardware.ranks // hardware.ranks_per_host
    if nodes == 1:
        processes = ["--num_processes", str(hardware.ranks)] if hardware.has_gpus else []
        return shlex.join(["accelerate", "launch", *processes, *program, *overrides])
    allocation = [f"--nodes={nodes}", f"--gpus-per-node={hardware.ranks_per_host}"]
    return shlex.join(["sbatch", *allocation, "accelerate_configs/slurm.sbatch", str(recipe), output_dir, *overrides])
