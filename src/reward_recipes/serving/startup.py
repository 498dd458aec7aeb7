"""`serve`: load the model, and settle the scale of its rewards."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from reward_recipes.data.prepared import is_prepared, load_split
from reward_recipes.data.reading import read_pairs
from reward_recipes.errors import UserError
from reward_recipes.models.source import find_model
from reward_recipes.scoring.protocols import LoadOptions
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.scoring.scale import Scale
from reward_recipes.serving.app import Limits, Service
from reward_recipes.tokens.encoding import load_tokenizer

Rows = list[dict[str, Any]]


def requested_scale(normalise: str | None, mean: float | None, std: float | None) -> Scale | Rows | bool:
    """Return a scale, the rows to measure one on, or whether to use the one that training stored."""
    if mean is not None or std is not None:
        if normalise is not None:
            raise UserError("--normalise sets the scale, as --mean and --deviation do. Give one or the other.")
        return Scale(mean or 0.0, 1.0 if std is None else std)
    if not normalise:
        return normalise == ""  # the flag stands without a value
    rows = load_split(Path(normalise), "validation") if is_prepared(Path(normalise)) else read_pairs(normalise)[0]
    if not rows:
        raise UserError(f"{normalise} has no validation rows to normalise by. Give --normalise other data.")
    return rows


def start_service(
    model: str, options: LoadOptions, limits: Limits, scale: Scale | Rows | bool, policy_template: str | None
) -> Service:
    policy_tokenizer = _policy_tokenizer(model, policy_template, options) if policy_template else None
    scorer = RewardModel(model, options if isinstance(scale, list) else replace(options, normalise=scale))
    if isinstance(scale, list):
        scorer.scale = _measure(scorer, scale)
    return Service(scorer, limits, policy_tokenizer)


def _policy_tokenizer(model: str, name: str, options: LoadOptions) -> Any:
    """Return a tokenizer with the policy's template. A template in a file takes the reward model's special tokens."""
    if Path(name).is_file() or name.endswith(".jinja"):
        return load_tokenizer(find_model(model, trust_remote_code=options.trust_remote_code), name)
    return load_tokenizer(find_model(name, trust_remote_code=options.trust_remote_code))


def _measure(scorer: RewardModel, rows: Rows) -> Scale:
    responses = [(row, row[side]) for row in rows for side in ("chosen", "rejected", "response") if side in row]
    print(f"Scoring {len(responses):,} responses, to normalise by them.", flush=True)
    conversations = [row["prompt"] + response for row, response in responses]
    tools = [row.get("tools") for row, _ in responses]
    principles = [row.get("principle") for row, _ in responses] if scorer.principle else None
    rewards = scorer.score(conversations, tools, principles)
    if not rewards or pstdev(rewards) < 1e-6:
        raise UserError("Those responses all get one reward, which gives no scale. Normalise by more of them.")
    scale = Scale(fmean(rewards), pstdev(rewards))
    print(f"Next time, --mean {scale.mean!r} --deviation {scale.std!r} does the same at once.")
    return scale
