"""The table of methods. Each module here declares one, as a recipe, a trainer and a `Method`."""

from collections.abc import Sequence
from pathlib import Path

from reward_recipes.methods.binary import Binary
from reward_recipes.methods.bradley_terry import BradleyTerry
from reward_recipes.methods.dpo import Dpo
from reward_recipes.methods.harden import Harden
from reward_recipes.methods.justifier.training import JustifierMethod
from reward_recipes.methods.regression import Regression
from reward_recipes.methods.rloo import Rloo
from reward_recipes.recipe import reading
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.training.method import Method

METHODS: dict[str, type[Method]] = {
    method.recipe_class.method: method
    for method in (BradleyTerry, Regression, Binary, Harden, Dpo, JustifierMethod, Rloo)
}
RECIPES = {name: method.recipe_class for name, method in METHODS.items()}


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    return reading.read_recipe(RECIPES, path, overrides)


def method_for(recipe: Recipe) -> Method:
    return METHODS[recipe.method].for_recipe(recipe)
