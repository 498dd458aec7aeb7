"""`best-of-n`: gather the pools, score them, and write the winners and the report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from reward_recipes.best_of_n.conclusion import conclude
from reward_recipes.best_of_n.curves import CHOOSERS, measure_curves
from reward_recipes.best_of_n.pool import Pool, fill, read_pools
from reward_recipes.best_of_n.report import write_report
from reward_recipes.best_of_n.results import (
    OUTPUT,
    PAIRS,
    REPORT,
    RESULTS,
    VERSION,
    best_against_worst,
    count_notes,
    summary_lines,
    write_responses,
)
from reward_recipes.chat.messages import Conversation
from reward_recipes.chat.spellings import drop_nulls
from reward_recipes.clients.cache import CallCache, cache_key, claimed
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.http import is_address
from reward_recipes.clients.judge import Judge
from reward_recipes.clients.rewards import Rewards
from reward_recipes.collection.config import read_judge
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.errors import InvalidRow, UserError, describe_validation_error, raise_together
from reward_recipes.storage.outputs import read_versioned, write_lines, write_versioned
from reward_recipes.storage.released_calls import released_identity
from reward_recipes.storage.settings import parse_value

DEFAULT_N = 16
_LOADING = ("dtype", "max_length", "load_in_4bit", "trust_remote_code")


@dataclass(frozen=True)
class BestOfNConfig:
    model: str
    file: Path
    out: Path
    generator: str | None
    n: int | None
    pairs: bool
    referee: str | None
    judge: Path | None
    against: str | None
    max_calls: int | None
    overwrite: bool


def best_of_n(job: BestOfNConfig, given: dict[str, Any]) -> None:
    """Run the job. `given` holds the options that the user set, for the generator and for loading reward models."""
    generator, n = _generator(job, given), job.n or DEFAULT_N
    OUTPUT.check_inputs(job.out, [job.file])
    try:
        pools = read_pools(job.file, answered=generator is None)
    except InvalidRow as error:
        hint = " For prompts alone, give --generator." if "no response" in str(error) else ""
        raise UserError(f"{error}{hint}") from None
    models, judge = _reward_models(job, given), read_judge(job.judge) if job.judge else None
    settings = {
        "file": file_fingerprint(job.file),
        "generator": generator and cache_key(generator.identity(), n),
        "judge": judge and cache_key(judge.generator.identity(), judge.rubric, judge.attempts),
        **{name: model.identity for name, model in models.items()},
    }
    with claimed(job.out):
        _check_may_replace(job, settings, _as_released(settings, generator, judge, n))
        OUTPUT.check_is_unchanged(job.out)
        cache = CallCache(job.out, job.max_calls)
        if generator:
            fill(pools, cache, generator, n)
        _score(pools, cache, models, judge)
        if not any(pool.candidates for pool in pools):
            raise UserError(
                f"No prompt of {job.file} got a response that the reward model can read whole. Each was refused, "
                "spells out the template's turn markers, or is too long. Shorten them, or raise --max-length."
            )

        names = [*models, "referee"] if judge else list(models)
        notes = []
        if letter := _copy_of_referee(pools, models):
            names.remove("referee")
            notes.append(f"The referee gives the same rewards as {letter}, so its verdicts are left out. Name another.")
        curves = measure_curves(pools, names)
        results: dict[str, Any] = {
            "conclusion": conclude(curves)._asdict(),
            "models": {"A": job.model, "B": job.against, "referee": judge.generator.model if judge else job.referee},
            "generator": generator and generator.described,
            "winners": sum(bool(pool.candidates) for pool in pools),
            "responses": sum(len(pool.candidates) for pool in pools),
            "notes": notes + count_notes(pools, curves),
            "usage": dict(cache.usage),
            "curves": {"prompts": len(curves.pools), "points": curves.points},
            "settings": settings,
        }
        keeps_pairs = (job.out / RESULTS).exists() and (job.out / PAIRS).exists() and not job.overwrite
        with OUTPUT.staged(job.out) as stage:
            write_responses(stage, pools)
            if job.pairs or keeps_pairs:
                pairs = list(best_against_worst(pools))
                write_lines(stage / PAIRS, pairs)
                results["pairs"] = len(pairs)
            write_report(stage / REPORT, results, pools, curves)
            write_versioned(stage / RESULTS, VERSION, results)
    print("\n".join(summary_lines(job.out, results)))


def _generator(job: BestOfNConfig, given: dict[str, Any]) -> Generator | None:
    values = {key: value for key, value in given.items() if key in Generator.model_fields and key != "model"}
    if job.generator is None:
        if unused := [*values, *given.keys() & {"n"}]:
            raise UserError(f"--{unused[0].replace('_', '-')} takes effect only with --generator. Add that.")
        return None
    if "extra" in values:
        values["extra"] = parse_value(values["extra"])
    try:
        generator = Generator(model=job.generator, **values)
    except ValidationError as error:
        raise_together([describe_validation_error(detail) for detail in error.errors()], "The generator")
    if generator.is_greedy and job.n != 1:
        raise UserError("At --temperature 0 every sample is the same. Raise it.")
    return generator


def _reward_models(job: BestOfNConfig, given: dict[str, Any]) -> dict[str, Rewards]:
    if job.referee and job.judge:
        raise UserError("--referee and --judge each name the referee. Keep one.")
    if job.against and not (job.referee or job.judge):
        raise UserError("--against compares two models' picks, which takes a --referee or a --judge. Add one.")
    names = drop_nulls({"reward": job.model, "against": job.against, "referee": job.referee})
    loading = {key: given[key] for key in _LOADING if key in given}
    if loading and all(map(is_address, names.values())):
        raise UserError(f"--{min(loading).replace('_', '-')} has no effect on a server. Give it to `serve`.")
    return {key: Rewards(name, loading) for key, name in names.items()}


def _as_released(settings: dict[str, Any], generator: Generator | None, judge: Judge | None, n: int) -> dict[str, Any]:
    """Return the settings as releases up to 51d7d28 recorded them."""
    return settings | {
        "generator": generator and cache_key(released_identity(generator.identity()), n),
        "judge": judge and cache_key(released_identity(judge.generator.identity()), judge.rubric, judge.attempts),
    }


def _check_may_replace(job: BestOfNConfig, settings: dict[str, Any], released: dict[str, Any]) -> None:
    if job.overwrite or not (job.out / RESULTS).exists():
        return
    before = read_versioned(job.out / RESULTS, VERSION)["settings"]
    changed = [key for key in before | settings if before.get(key) not in (settings.get(key), released.get(key))]
    if changed:
        what = " and ".join(sorted(changed)).replace("reward", "model")
        raise UserError(
            f"{job.out} holds a result with another {what}. Name another folder, or replace it with --overwrite, "
            "which reuses the samples and rewards stored there."
        )


def _score(pools: list[Pool], cache: CallCache, models: dict[str, Rewards], judge: Judge | None) -> None:
    """Score every candidate, with one model in memory at a time. One that has no whole reward cannot win."""
    for name, model in models.items():
        candidates = [candidate for pool in pools for candidate in pool.candidates]
        for candidate, score in zip(candidates, model.cached_scores(cache, _conversations(pools)), strict=True):
            assert score is not None
            candidate.facts[name] = score.reward if score.is_valid else None
            if name == "reward":
                candidate.facts["truncated"] = score.truncated
                if score.losses:
                    candidate.facts["losses"] = score.losses
        for pool in pools:
            pool.set_aside += [candidate for candidate in pool.candidates if candidate.facts["reward"] is None]
            pool.candidates = pool.scored_by(["reward"]).candidates
    if judge:
        candidates = [candidate for pool in pools for candidate in pool.candidates]
        for candidate, grade in zip(candidates, judge.grades(cache, _conversations(pools)), strict=True):
            candidate.facts["referee"] = grade


def _conversations(pools: list[Pool]) -> list[Conversation]:
    return [pool.prompt + candidate.response for pool in pools for candidate in pool.candidates]


def _copy_of_referee(pools: list[Pool], models: dict[str, Rewards]) -> str | None:
    """Return the letter of a model that is its own referee, be that as an export, on another scale or on a server."""
    for letter, name in CHOOSERS.items():
        if not {name, "referee"} <= models.keys():
            continue
        scored = [pool.scored_by([name, "referee"]) for pool in pools]
        own, referee = (np.concatenate([np.diff(pool.scores(key)) for pool in scored]) for key in (name, "referee"))
        is_proportional = len(own) >= 10 and own @ referee > 0.999 * np.linalg.norm(own) * np.linalg.norm(referee)
        if is_proportional or models[name].identity == models["referee"].identity:
            return letter
    return None
