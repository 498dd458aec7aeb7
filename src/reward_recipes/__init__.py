"""Train, evaluate and use reward models."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from reward_recipes.errors import UserError

if TYPE_CHECKING:
    from reward_recipes.comparison import compare
    from reward_recipes.evaluation import evaluate, probe
    from reward_recipes.hardening import harden
    from reward_recipes.launch import train
    from reward_recipes.prep import prepare
    from reward_recipes.rl.reward_function import reward_function
    from reward_recipes.scoring.reward_model import RewardModel

__all__ = ["RewardModel", "UserError", "compare", "evaluate", "harden", "prepare", "probe", "reward_function", "train"]

# On some CPUs, importing bitsandbytes advises trusting remote code, for a kernel that is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
# Accelerate imports DeepSpeed wherever it is installed, and without a GPU DeepSpeed then says that it has found none.
logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())

# Imported on first use, so that `--help` and `prep` do not wait for torch.
_MODULES = {
    "RewardModel": "scoring.reward_model",
    "compare": "comparison",
    "evaluate": "evaluation",
    "harden": "hardening",
    "prepare": "prep",
    "probe": "evaluation",
    "reward_function": "rl.reward_function",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """Let a notebook complete the names that have not been imported yet."""
    return sorted({*globals(), *__all__})
