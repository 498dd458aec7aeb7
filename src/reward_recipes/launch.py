"""What a recipe's first line calls: `accelerate launch` hands the recipe to Python as a program."""

import sys
from pathlib import Path

from reward_recipes.errors import exit_on_user_error
from reward_recipes.training import stopping


def main(name: str) -> None:
    """Train the recipe that Python is running. Spawned workers run the file again under another name."""
    if name != "__main__":
        return
    stopping.listen()  # before the slow imports, during which the signal would kill the process
    from reward_recipes.methods import read_recipe
    from reward_recipes.training.run import train

    with exit_on_user_error():
        train(read_recipe(Path(sys.argv[0]), sys.argv[1:]), sys.argv[0])
