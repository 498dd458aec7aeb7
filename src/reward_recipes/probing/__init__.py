"""Moved to `evaluation.probing`."""

from reward_recipes.evaluation.probing import probe

__all__ = ["probe"]
