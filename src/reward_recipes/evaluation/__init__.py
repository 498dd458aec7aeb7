"""`eval`, `probe` and `score`: from rows to rewards, metrics and a report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reward_recipes.evaluation.evaluating import evaluate, evaluate_scored
    from reward_recipes.evaluation.probing import probe

__all__ = ["evaluate", "evaluate_scored", "probe"]

# Imported on first use, since `prep` and training need only the table in `benchmarks/`.
_MODULES = {"evaluate": "evaluating", "evaluate_scored": "evaluating", "probe": "probing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
