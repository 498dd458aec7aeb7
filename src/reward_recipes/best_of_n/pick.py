"""`best-of-n`: gather the pools, score them, and write the winners and the report."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from reward_recipes.best_of_n.curves import PICKERS, Curves, measure_curves
from reward_recipes.best_of_n.pool import Pool, add_samples, add_scores, read_pools
from reward_recipes.best_of_n.report import conclude, page, win_rate_table
from reward_recipes.chat.messages import TURN_MARKERS, drop_nulls
from reward_recipes.clients.cache import CallCache, cache_key, claimed
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.http import is_address
from reward_recipes.clients.rewards import Rewards
from reward_recipes.collection.config import read_judge
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.layouts.cells import MissingResponseError
from reward_recipes.errors import UserError, describe_validation_error, raise_together
from reward_recipes.reports import FORMAT_VERSION, REPORT, Json, publish
from reward_recipes.scoring.protocols import LoadOptions
from reward_recipes.stats.presentation import show
from reward_recipes.storage.earlier_releases import released_identity
from reward_recipes.storage.outputs import OutputFolder, read_versioned
from reward_recipes.storage.settings import parse_value

DEFAULT_N = 16
RESULTS, WINNERS, POOL, PAIRS = "best_of_n.json", "winners.jsonl", "pool.jsonl", "pairs.jsonl"
OUTPUT = OutputFolder(RESULTS, "|".join((WINNERS, POOL, PAIRS, REPORT)))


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


def best_of_n(config: BestOfNConfig, loading: LoadOptions, flags: Json) -> None:
    """Run the command. `flags` holds the options that the user set, among which are the generator's."""
    generator = _generator(config, flags)
    n = config.n or DEFAULT_N
    OUTPUT.check_inputs(config.out, [config.file])
    try:
        pools = read_pools(config.file, answered=generator is None)
    except MissingResponseError as error:
        raise UserError(f"{error} For prompts alone, give --generator.") from None
    models = _reward_models(config, loading)
    judge = read_judge(config.judge) if config.judge else None

    def settings(spelled: Callable[[Json], Json]) -> Json:
        return {
            "file": file_fingerprint(config.file),
            "generator": generator and cache_key(spelled(generator.identity()), n),
            "judge": judge and cache_key(spelled(judge.generator.identity()), judge.rubric, judge.attempts),
            **{column: model.identity for column, model in models.items()},
        }

    results: Json = {"settings": settings(dict), "generator": generator and generator.described, "notes": []}
    referee = judge.generator.model if judge else config.referee
    results["models"] = {"A": config.model, "B": config.against, "referee": referee}
    with claimed(config.out):
        if (config.out / RESULTS).exists() and not config.overwrite:
            _check_is_same_run(config.out, results["settings"], settings(released_identity))
        OUTPUT.check_is_unchanged(config.out)
        cache = CallCache(config.out, config.max_calls)
        if generator:
            add_samples(pools, cache, generator, n)
        add_scores(pools, cache, models, judge)
        if not any(pool.candidates for pool in pools):
            raise UserError(
                f"No prompt of {config.file} got a response that the reward model can read in full. Each was refused, "
                "spells out the template's turn markers, or is too long. Shorten them, or raise --max-length."
            )

        columns = [*models, "referee"] if judge else list(models)
        if letter := _copy_of_referee(pools, models):
            columns.remove("referee")
            results["notes"].append(f"The referee gives the same rewards as {letter}, so it is left out. Name another.")
        curves = measure_curves(pools, columns)
        results |= {"usage": dict(cache.usage), "curves": {"prompts": len(curves.pools), "points": curves.points}}
        _report(config, results, pools, curves)


def _generator(config: BestOfNConfig, flags: Json) -> Generator | None:
    values = {key: value for key, value in flags.items() if key in Generator.model_fields and key != "model"}
    if config.generator is None:
        if unused := [*values, *flags.keys() & {"n"}]:
            raise UserError(f"--{unused[0].replace('_', '-')} takes effect only with --generator. Add that.")
        return None
    if "extra" in values:
        values["extra"] = parse_value(values["extra"])
    try:
        generator = Generator(model=config.generator, **values)
    except ValidationError as error:
        raise_together([describe_validation_error(detail) for detail in error.errors()], "The generator")
    if generator.is_greedy and config.n != 1:
        raise UserError("At --temperature 0 every sample is the same. Raise it.")
    return generator


def _reward_models(config: BestOfNConfig, loading: LoadOptions) -> dict[str, Rewards]:
    """Return the models by the column of their rewards. The options that say how to read a model are for A alone."""
    if config.referee and config.judge:
        raise UserError("--referee and --judge each name the referee. Keep one.")
    if config.against and not (config.referee or config.judge):
        raise UserError("--against compares two models' picks, which takes a --referee or a --judge. Add one.")
    others = drop_nulls({"against": config.against, "referee": config.referee})
    for_a_alone: Json = dict.fromkeys(("chat_template", "principle", "reward_logit"))
    if is_address(config.model):
        unused = () if all(map(is_address, others.values())) else for_a_alone
        loading.refuse("has no effect on a server. Give it to `serve`.", *unused)
    models = {"reward": Rewards(config.model, loading)}
    return models | {column: Rewards(name, replace(loading, **for_a_alone)) for column, name in others.items()}


def _check_is_same_run(folder: Path, settings: Json, as_released: Json) -> None:
    stored = read_versioned(folder / RESULTS, FORMAT_VERSION)["settings"]
    changed = [key for key in stored | settings if stored.get(key) not in (settings.get(key), as_released.get(key))]
    if changed:
        what = " and ".join(sorted(changed)).replace("reward", "model")
        raise UserError(
            f"{folder} holds a result with another {what}. Name another folder, or replace it with --overwrite, "
            "which reuses the samples and rewards stored there."
        )


def _copy_of_referee(pools: list[Pool], models: dict[str, Rewards]) -> str | None:
    """Return the letter of a model that is its own referee, be that as an export, on another scale or on a server."""
    for letter, column in PICKERS.items():
        if not {column, "referee"} <= models.keys():
            continue
        scored = [pool.scored_by([column, "referee"]) for pool in pools]
        gaps = np.concatenate([np.diff(pool.scores(column)) for pool in scored])
        referee = np.concatenate([np.diff(pool.scores("referee")) for pool in scored])
        is_proportional = len(gaps) >= 10 and gaps @ referee > 0.999 * np.linalg.norm(gaps) * np.linalg.norm(referee)
        if is_proportional or models[column].identity == models["referee"].identity:
            return letter
    return None


def _notes(pools: list[Pool], curves: Curves) -> list[str]:
    """Return a sentence for each kind of prompt or response that was left out or needs care."""
    responses = [candidate.facts for pool in pools for candidate in pool.candidates]
    winners = [pool.ranked()[0].facts for pool in pools if pool.candidates]
    set_aside = [candidate.facts for pool in pools for candidate in pool.set_aside]
    faked = sum(TURN_MARKERS in facts.get("losses", ()) for facts in set_aside)
    unscored = sum(None in facts.values() for facts in responses)
    counts = {
        "rows repeat an earlier prompt, and are answered with it": sum(pool.repeats for pool in pools),
        "responses spell out turn markers, and were set aside": faked,
        "responses are too long for the reward model, and were set aside": len(set_aside) - faked,
        "responses have parts that the chat template leaves out": sum("losses" in facts for facts in responses),
        "prompts got no usable response, and have no winner": len(pools) - len(winners),
        "prompts have smaller pools than the rest, and are left out of the curves": len(winners) - len(curves.pools),
        "responses were cut off at --max-tokens": sum(facts.get("finished") is False for facts in responses),
        "winners were cut off at --max-tokens": sum(facts.get("finished") is False for facts in winners),
        "responses got no readable grade or reward from the other models, and are left out of the curves": unscored,
    }
    return [f"{count:,} {what}." for what, count in counts.items() if count]


def _report(config: BestOfNConfig, results: Json, pools: list[Pool], curves: Curves) -> None:
    out = config.out
    conclusion = conclude(curves, results["models"])
    winners = [pool.row(pool.ranked()[0]) for pool in pools if pool.candidates]
    files = {WINNERS: winners, POOL: [pool.row(each) for pool in pools for each in pool.candidates + pool.set_aside]}
    results["conclusion"] = asdict(conclusion)
    results["conclusion"]["best_n"] = results["conclusion"].pop("best")
    results |= {"winners": len(winners), "responses": sum(len(pool.candidates) for pool in pools)}
    results["notes"] += _notes(pools, curves)
    heading = [f"{len(winners):,} winners among {results['responses']:,} responses are in {out / WINNERS}."]

    had_pairs = (out / RESULTS).exists() and (out / PAIRS).exists() and not config.overwrite
    if config.pairs or had_pairs:
        files[PAIRS] = pairs = [pair for pool in pools if (pair := pool.best_against_worst())]
        results["pairs"] = len(pairs)
        tied = len(winners) - len(pairs)
        heading.append(f"{len(pairs):,} pairs are in {out / PAIRS}; {tied:,} prompts had no worse response.")
    show(heading, win_rate_table(curves), results["notes"], conclusion)
    publish(OUTPUT, out, results, page(results, conclusion, pools, curves), files, ascii_only=False)
