"""`serve`: check the address, load the model, settle the scale of its rewards, and listen."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from reward_recipes.data.prepared import is_prepared, load_split
from reward_recipes.data.reading import read_pairs
from reward_recipes.errors import UserError
from reward_recipes.models.source import find_model
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.scoring.scale import Scale
from reward_recipes.serving import web
from reward_recipes.serving.app import Limits, Service, build_app
from reward_recipes.tokens.encoding import load_tokenizer


def serve(
    model: str,
    options: LoadOptions,
    limits: Limits,
    *,
    host: str,
    port: int,
    no_token: bool,
    policy_template: str | None,
    normalise: str | None,
    mean: float | None,
    std: float | None,
) -> None:
    """Serve until stopped. `normalise` is data to measure the scale on, or empty for the scale that training stored."""
    token = None if no_token else web.token_for(host, ", or on a network that you trust pass --no-token")
    scale: Scale | bool = normalise == ""
    if mean is not None or std is not None:
        if normalise is not None:
            raise UserError("--normalise sets the scale, as --mean and --deviation do. Give one or the other.")
        scale = Scale(mean or 0.0, 1.0 if std is None else std)
    rows = _validation_rows(normalise) if normalise else []
    with web.reserve(host, port) as listener:
        policy_tokenizer = _policy_tokenizer(model, policy_template, options) if policy_template else None
        scorer = RewardModel(model, replace(options, normalise=scale))
        if rows:
            scorer.scale = _measure(scorer, rows)
        service = Service(scorer, limits, policy_tokenizer)
        if cache := scorer.prefix_cache:
            print(f"The prefix cache holds {cache.capacity:,} tokens, in {cache.bytes / 2**30:.2g} GiB.")
        else:
            print(f"The prefix cache is off, because {service.why_no_cache}.")
        app = build_app(service, host, token)
        web.run(app, listener, f"Serving {model} at {{url}}: POST /score or /get_reward. Ctrl-C stops it.")


def _policy_tokenizer(model: str, name: str, options: LoadOptions) -> Any:
    """Return a tokenizer with the policy's template. A template in a file takes the reward model's special tokens."""
    if Path(name).is_file() or name.endswith(".jinja"):
        return load_tokenizer(find_model(model, trust_remote_code=options.trust_remote_code), name)
    return load_tokenizer(find_model(name, trust_remote_code=options.trust_remote_code))


def _validation_rows(data: str) -> list[dict[str, Any]]:
    rows = load_split(Path(data), "validation") if is_prepared(Path(data)) else read_pairs(data)[0]
    if not rows:
        raise UserError(f"{data} has no validation rows to normalise by. Give --normalise other data.")
    return rows


def _measure(scorer: RewardModel, rows: list[dict[str, Any]]) -> Scale:
    responses = [(row, row[side]) for row in rows for side in ("chosen", "rejected", "response") if side in row]
    print(f"Scoring {len(responses):,} responses, to normalise by them.", flush=True)
    conversations = [row["prompt"] + response for row, response in responses]
    tools = [row.get("tools") for row, _ in responses]
    principles = [row.get("principle") for row, _ in responses] if scorer.principle else None
    scale = Scale.measure(scorer.score(conversations, tools, principles))
    print(f"Next time, --mean {scale.mean!r} --deviation {scale.std!r} does the same at once.")
    return scale
