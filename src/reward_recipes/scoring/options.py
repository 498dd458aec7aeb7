"""How to load a model for scoring. Every command and function takes these options. It does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reward_recipes.errors import UserError, suggestion

if TYPE_CHECKING:
    from reward_recipes.scoring.scale import Scale


@dataclass(frozen=True)
class LoadOptions:
    """`RewardModel.load` explains them, apart from the last three, which are for models without a reward head."""

    dtype: str = "auto"
    device: str = "auto"
    max_length: int | None = None
    packing: bool | str = "auto"
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    chat_template: str | None = None
    trust_remote_code: bool = False
    reward_logit: int | None = None
    principle: str | None = None
    normalise: "bool | Scale" = False
    dpo: bool = False  # score a language model by its implicit reward
    reference: str | Path | None = None  # the model that DPO started from, which implies `dpo`
    fast: bool = False  # read a justifier's odds, and generate nothing

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "LoadOptions":
        """Return the options that a public function was given, and refuse a name that is not one of them."""
        names = vars(DEFAULT_OPTIONS)
        for name in keywords:
            if name not in names:
                raise UserError(f"There is no option `{name}`.{suggestion(name, names)}")
        return cls(**keywords)

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(DEFAULT_OPTIONS, name)}

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if one of these options is set, or without `names` if any is. `reason` follows the flag's name."""
        for name in self.changed():
            if name in names or not names:
                raise UserError(f"--{name.replace('_', '-')} {reason}")


DEFAULT_OPTIONS = LoadOptions()
