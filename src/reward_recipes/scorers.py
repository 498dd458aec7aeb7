"""Load any model that can be measured. Torch is imported only for a model that runs in this process."""

from pathlib import Path

from reward_recipes.clients.http import is_address
from reward_recipes.clients.rewards import load_reward_model
from reward_recipes.scoring.protocols import DEFAULT_OPTIONS, LoadOptions, PairJudge, Scorer

AnyModel = str | Path | Scorer | PairJudge


def load_scorer(model: AnyModel, options: LoadOptions = DEFAULT_OPTIONS) -> Scorer | PairJudge:
    """Return a reward model, a DPO model's implicit reward or a justifier, according to how `model` was trained.

    Args:
        model: A folder, a hub id, the address of `reward-recipes serve`, or a scorer that is loaded already.
        options: An option that cannot take effect on this model is refused.
    """
    if not isinstance(model, str | Path):
        options.refuse("cannot take effect, because the model is already loaded. Remove it.")
        return model
    if is_address(str(model)):
        return load_reward_model(model, options)

    from reward_recipes.methods.justifier.judging import Justifier
    from reward_recipes.models.source import find_model
    from reward_recipes.scoring.implicit import ImplicitReward

    metadata = find_model(model, trust_remote_code=options.trust_remote_code).metadata
    if options.dpo or options.reference or metadata.reference:
        return ImplicitReward(model, options)
    if metadata.judge:
        return Justifier.from_options(model, options)
    return load_reward_model(model, options)
