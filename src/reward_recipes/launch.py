"""Training from a recipe's first line, since `accelerate launch` hands it to Python as a program, and from Python."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reward_recipes.errors import exit_on_user_error
from reward_recipes.methods import RECIPES, method_for, read_recipe
from reward_recipes.recipe.reading import recipe_from
from reward_recipes.storage.settings import read_yaml
from reward_recipes.training.saving import stopping

if TYPE_CHECKING:
    from reward_recipes.training.run import Result


def main(name: str) -> None:
    """Train the recipe that Python is running. Spawned workers run the file again under another name."""
    if name == "__main__":
        with exit_on_user_error():
            train_file(Path(sys.argv[0]), sys.argv[1:])


def train_file(path: Path, overrides: Sequence[str]) -> None:
    stopping.listen()  # before the slow imports, during which the signal would kill the process
    recipe = read_recipe(path, overrides)
    with importing_libraries():
        from reward_recipes.training import run

        method = method_for(recipe)
    run.train(method, str(path))


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector away from what is imported here. Walking through it takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def train(recipe: str | Path | Mapping[str, Any], callbacks: Sequence[Any] | None = None, **keys: Any) -> "Result":
    """Train or resume a recipe, given as a file or as a dict. `keys` override it, and `callbacks` are Transformers'."""
    from reward_recipes.training import run

    stopping.start_clock()  # a notebook may have been open for days
    if isinstance(recipe, Mapping):
        settings, subject = dict(recipe), "The recipe"
    else:
        settings, subject = read_yaml(Path(recipe).expanduser()), str(recipe)
    return run.train(method_for(recipe_from(RECIPES, settings, keys, subject)), subject, callbacks or ())
