"""`plan`: the checks of a launch and the plan in words, for hardware that may not be this machine's."""

from pathlib import Path

from reward_recipes.errors import raise_together
from reward_recipes.hardware import Hardware
from reward_recipes.modeling.source import find_model
from reward_recipes.recipe.activations import activations
from reward_recipes.recipe.distributed import choose_sharding, set_up_problems
from reward_recipes.recipe.inputs import load_inputs, recipe_tokenizer
from reward_recipes.recipe.plan import make_plan
from reward_recipes.recipe.plan_text import describe, verdict
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training.checks import keeps_equal_pairs, notices
from reward_recipes.training.model import check_start


def plan_recipe(recipe: Recipe, subject: str, hardware: Hardware) -> tuple[str, bool]:
    """Return the text, and whether the recipe fits. What `train` would refuse is refused, except data still to come."""
    source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
    sharding = choose_sharding(recipe)
    check_start(recipe, source, sharding)
    inputs = None
    if Path(recipe.dataset).exists():
        inputs = load_inputs(recipe, source, keeps_equal_pairs(recipe))
    else:
        recipe_tokenizer(recipe, source)  # its template can be checked already
    plan = make_plan(recipe, source, sharding, hardware, inputs)
    problems = [
        *set_up_problems(recipe, sharding, plan.precision),
        *(recipe.launch_problems(plan, inputs) if inputs else ()),
    ]
    raise_together(problems, subject)
    notes = []
    if recipe.packs and plan.shape.why_not_packed:
        notes.append(f"It will use padded batches: {plan.shape.why_not_packed}.")
    elif recipe.packs:
        notes.append("It will use the packed path, if the start-up check agrees.")
    notes += notices(plan)
    if activations(plan).is_guess:
        notes.append("This model's layers could not be traced, so its activations are a Llama's of the same size.")
    if not inputs:
        notes.append(f"Planned for rows of max_length, since {recipe.dataset} does not exist yet.")
    return "\n\n".join(filter(None, [describe(plan), "\n".join(notes), verdict(plan)])), not plan.shortfalls
