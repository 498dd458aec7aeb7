"""What to change when a plan does not fit. Each piece of advice is planned before it is given."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from reward_recipes.hardware import GIB, Hardware
from reward_recipes.planning import published
from reward_recipes.planning.disk import as_keys
from reward_recipes.planning.memory import gib
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.reading import recipe_from
from reward_recipes.storage.settings import read_yaml
from reward_recipes.storage.shipped import starter_folder

Keys = dict[str, Any]
LORA_RATE, LOWEST_LORA_RATE = 1e-4, 1e-5
"""An adapter learns little at the rates that suit a full model."""
MOST_CHANGES, MOST_RECIPES = 4, 3


def does_not_fit(spec: RunSpec, plan: Plan) -> str:
    """Say what is short, and what would fit. Changes that leave the result as it is come first."""
    harmless = _sufficient(spec, list(_harmless_changes(spec)))
    others = [
        keys for keys in _sufficient(spec, [*_harmless_changes(spec), *_other_changes(spec)]) if keys not in harmless
    ]
    remedies = [*map(as_keys, harmless), *_shipped_recipes(spec), *map(as_keys, others), *_larger_hardware(spec)]
    lines = [f"It does not fit {spec.hardware}: {'; '.join(plan.shortfalls)}. Any one of these would fit that memory:"]
    return "\n".join(lines + [f"    * {remedy}" for remedy in remedies or ["a smaller model"]])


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


def _harmless_changes(spec: RunSpec) -> Iterator[Keys]:
    recipe = spec.recipe
    if recipe.gradient_checkpointing is False:
        yield {"gradient_checkpointing": "auto"}
    if recipe.micro_batch_tokens != "auto":
        yield {"micro_batch_tokens": "auto"}
    if recipe.accelerate_config != "auto":
        yield {"accelerate_config": "auto"}
    if recipe.upstream.get("optim") in ("adamw_torch", "adamw_torch_fused"):
        yield {"optim": None}  # which lets the plan take the compact optimiser
    if recipe.bf16 is False and spec.hardware.bf16:
        yield {"bf16": True}


def _other_changes(spec: RunSpec) -> Iterator[Keys]:
    recipe, lora = spec.recipe, {}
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


def _sufficient(spec: RunSpec, changes: list[Keys]) -> list[Keys]:
    """Return the smallest sets of `changes` with which the run fits."""
    found: list[Keys] = []
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            keys = {key: value for change in chosen for key, value in change.items()}
            is_new = not any(smaller.items() <= keys.items() for smaller in found)
            if is_new and len(found) < MOST_CHANGES and _fits(replace(spec, recipe=spec.recipe.with_keys(keys))):
                found.append(keys)
    return found


def _fits(spec: RunSpec) -> bool:
    plan = make_plan(spec)
    return not plan.shortfalls and not any(plan.backend.problems(plan.recipe, plan.precision))


def _shipped_recipes(spec: RunSpec) -> Iterator[str]:
    """Yield the shipped recipes of this method that fit, the largest first: one for each size and way of tuning."""
    alternatives: dict[tuple[int, int, bool, bool], tuple[str, RunSpec]] = {}
    paths = sorted((starter_folder() / "recipes").glob("*.yaml"))
    for path in sorted(paths, key=lambda path: read_yaml(path)["dataset"] != spec.recipe.dataset):
        written = read_yaml(path)
        if written["method"] == spec.recipe.method and written["model_name_or_path"] in published.CONFIGS:
            recipe = recipe_from({spec.recipe.method: type(spec.recipe)}, written, {}, path.name)
            source = published.published_model(recipe.model_name_or_path)
            config = source.config.get_text_config()
            size = config.hidden_size, config.num_hidden_layers, not recipe.use_peft, not recipe.quantized
            if size not in alternatives:
                other = RunSpec.of(recipe, source, spec.hardware)
                alternatives[size] = path.name, other
    largest_first = [alternatives[size] for size in sorted(alternatives, reverse=True)]
    fitting = [name for name, other in largest_first if _is_lighter(other, spec) and _fits(other)]
    yield from (f"the recipe recipes/{name}" for name in fitting[:MOST_RECIPES])


def _is_lighter(other: RunSpec, spec: RunSpec) -> bool:
    """Whether it trains fewer parameters, or holds them in fewer bits, of a model that is no larger."""
    is_leaner = other.recipe.quantized and not spec.recipe.quantized
    trains_less = other.trained_parameters < 0.9 * spec.trained_parameters
    return other.shape.parameters <= 1.1 * spec.shape.parameters and (trains_less or is_leaner)


def _larger_hardware(spec: RunSpec) -> Iterator[str]:
    """Yield the fewest GPUs that would do, of this kind and of 80 GB, with the host that they need."""
    own_card = spec.hardware.gpu_memory or 79 * GIB
    for card in sorted({own_card, max(own_card, 79 * GIB)}):
        for ranks in (1, 2, 4, 8, 16, 24, 32, 64):
            hardware = Hardware(ranks, min(ranks, 8), card, host_memory=None)
            plan = make_plan(replace(spec, hardware=hardware))
            is_last_resort = plan.backend.offloads_optimiser and plan.passed_over
            if not plan.shortfalls and not is_last_resort:
                yield f"{hardware}, with {gib(plan.memory.host_peak)} of memory on each host"
                break
