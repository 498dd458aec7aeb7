"""The table of methods. Each module here declares one, as a subclass of `Recipe` and a trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reward_recipes.methods.bradley_terry import BradleyTerryRecipe
from reward_recipes.methods.dpo import DpoRecipe
from reward_recipes.methods.regression import RegressionRecipe
from reward_recipes.methods.rloo import RlooRecipe
from reward_recipes.modeling.implicit import ImplicitReward
from reward_recipes.modeling.scores import Scorer
from reward_recipes.modeling.source import find_model
from reward_recipes.recipe import reading
from reward_recipes.recipe.schema import Recipe

METHODS = {method.method: method for method in (BradleyTerryRecipe, RegressionRecipe, DpoRecipe, RlooRecipe)}


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    return reading.read_recipe(METHODS, path, overrides)


def load_scorer(path: str | Path, implicit: bool, reference: str | Path | None, **loading: Any) -> Scorer:
    """Load a model as the method that trained it says, or as a DPO model if `implicit` or `reference` is given."""
    if implicit or reference:
        return ImplicitReward.load(path, reference, **loading)
    trained_by = find_model(path, None, loading.get("trust_remote_code", False)).metadata.method
    return METHODS.get(trained_by or "", Recipe).load_scorer(path, **loading)
