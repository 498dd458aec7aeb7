"""The table of methods. Each has a recipe in `recipes.py`, and a module with its trainer and its `Method`."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from reward_recipes.methods import recipes
from reward_recipes.recipe.reading import overrides_of, recipe_from
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.settings import read_yaml

if TYPE_CHECKING:
    from reward_recipes.training.method import Method

# A method's module is imported only when it is used, since its libraries take seconds to load.
METHODS: dict[type[Recipe], str] = {
    recipes.BradleyTerryRecipe: "bradley_terry:BradleyTerry",
    recipes.RegressionRecipe: "regression:Regression",
    recipes.BinaryRecipe: "binary:Binary",
    recipes.HardenRecipe: "harden:Harden",
    recipes.DpoRecipe: "dpo:Dpo",
    recipes.JustifierRecipe: "justifier.training:JustifierMethod",
    recipes.RlooRecipe: "rloo:Rloo",
}
RECIPES = {recipe.method: recipe for recipe in METHODS}


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe file, with the `--key value` words of a command line."""
    return recipe_from(RECIPES, read_yaml(path), overrides_of(RECIPES, overrides), str(path))


def method_for(recipe: Recipe) -> "Method":
    return resolve_name(f"{__name__}.{METHODS[type(recipe)]}").for_recipe(recipe)
