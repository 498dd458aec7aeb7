"""A plan in words: what `reward-recipes plan` prints."""

from reward_recipes.modeling.examples import tokens_needed
from reward_recipes.recipe.disk import gb
from reward_recipes.recipe.plan import Plan, gib, remedies


def verdict(plan: Plan) -> str:
    """Return, for a plan that does not fit, what is short and what would fit."""
    lines = [f"It does not fit {plan.hardware}: {'; '.join(plan.shortfalls)}. Any one of these would:"]
    return "\n".join(lines + [f"    * {remedy}" for remedy in remedies(plan) or ["a smaller model"]])


def table(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<26}{value:>20}" for name, value in rows.items())])


def describe(plan: Plan) -> str:
    recipe, memory, (checkpointing, budget) = plan.recipe, plan.memory, plan.micro_batching
    tuning = "QLoRA" if recipe.quantized else "LoRA" if recipe.use_peft else "full-parameter"
    lines = [
        f"{recipe.model_name_or_path}: {plan.shape.parameters:,} parameters, {tuning}, {plan.precision.weights}",
        f"{plan.hardware}, {plan.sharding}, activation checkpointing {'on' if checkpointing else 'off'}, "
        f"micro-batches of up to {plan.row_tokens(budget):,} tokens",
    ]
    tables = {"Each host": memory.host | {"total": memory.host_peak}}
    if plan.hardware.gpu_memory is not None:
        totals = {"total": sum(memory.gpu.values()), "loading peak": memory.loading_peak}
        tables = {"Each GPU": memory.gpu | totals} | tables
    for title, terms in tables.items():
        lines += ["", table(title, {term: gib(size) for term, size in terms.items()})]
    lines += ["", table("A checkpoint", {"weights": gb(memory.saved_weights), "with its state": gb(memory.checkpoint)})]
    if plan.inputs:
        examples = plan.inputs.splits["train"].examples
        tokens = sum(tokens_needed([example]) for example in examples)
        lines += ["", "Data", *(f"  {name}: {split}" for name, split in plan.inputs.splits.items())]
        lines.append(f"  {tokens:,} tokens of data an epoch; {plan.steps:,} steps of {recipe.global_batch_size}")
    return "\n".join(lines)
