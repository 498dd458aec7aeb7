"""`collect`: the steps in order, their funnel, and the hand-over to the labelling page."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from reward_recipes.clients.cache import FILE as CALLS
from reward_recipes.clients.cache import CallCache, claimed
from reward_recipes.clients.http import is_address
from reward_recipes.clients.rewards import Rewards
from reward_recipes.collection import steps
from reward_recipes.collection.ballots import FILE as LABELS
from reward_recipes.collection.ballots import Ballots
from reward_recipes.collection.config import STEPS, Config, read_config
from reward_recipes.collection.export import export_graded
from reward_recipes.collection.pairs import Pair, Prompt
from reward_recipes.collection.steps import Stage
from reward_recipes.errors import UserError, printable, suggestion
from reward_recipes.scoring.protocols import LoadOptions
from reward_recipes.storage.outputs import check_apart, staged_file, write_versioned

FUNNEL, VERSION = "funnel.json", 1


def collect(
    path: Path,
    until: str,
    skip: list[str],
    dry_run: bool,
    max_calls: int | None,
    export: Path | None,
    overwrite: bool,
    loading: LoadOptions,
) -> None:
    until, *skip = (_step(name) for name in (until, *skip))
    to_run = STEPS[: STEPS.index(until) + 1]
    config = read_config(path, [*skip, *STEPS[len(to_run) :]])
    folder = Path(config.output_dir)
    stages: list[Stage] = []
    if export and (dry_run or "filter" in config.skip):
        raise UserError("--export writes the judge's labels, so the filter has to run. Let it, or remove --export.")
    if overwrite and not export:
        raise UserError("--overwrite replaces only the file of --export. To start afresh, name another `output_dir`.")
    if export:
        check_apart(export, Path(config.input), path, folder / CALLS, folder / LABELS)
    prompts = steps.read_input(config, answered="responses" in to_run and "responses" in config.skip)
    name = None if "prompts" in config.skip else config.prompts.reward_model
    if not name or is_address(name):
        loading.refuse("is for a `prompts.reward_model` that is loaded here, and this run has none. Leave it out.")
    proxy = Rewards(name, loading) if name else None

    staged_export = staged_file(export, overwrite) if export else nullcontext()
    with nullcontext() if dry_run else claimed(folder), staged_export as out:
        cache = CallCache(folder, config.max_calls if max_calls is None else max_calls, dry_run)
        try:
            pairs = _run_steps(config, to_run, prompts, proxy, cache, stages)
        except (UserError, KeyboardInterrupt):
            if not dry_run:
                print(*_funnel_lines(stages), f"This run made {cache.made:,} calls, which are stored.", sep="\n")
            raise
        if dry_run:
            print(*_dry_run_lines(stages, config.filter.attempts if config.filter else 1), sep="\n")
            return
        lines = list(_funnel_lines(stages))
        write_versioned(folder / FUNNEL, VERSION, {"steps": list(map(vars, stages))})
        if out:
            export_graded(out, pairs, config.judge().generator.model, config.label.validation_share)
            lines.append(f"Wrote {len(pairs):,} model-labelled pairs to {export}.")
        if "label" not in config.skip:
            lines += _hand_over(folder, pairs, config)
    print(*lines, sep="\n")


def _step(name: str) -> str:
    """Return the step that has this name or number."""
    step_name = dict(zip("1234", STEPS, strict=True)).get(name, name)
    if step_name not in STEPS:
        raise UserError(f"There is no step `{name}`. Choose among {', '.join(STEPS)}.{suggestion(name, STEPS)}")
    return step_name


def _run_steps(
    config: Config,
    to_run: Sequence[str],
    prompts: list[Prompt],
    proxy: Rewards | None,
    cache: CallCache,
    stages: list[Stage],
) -> list[Pair]:
    @contextmanager
    def running(step: str, unit: str) -> Iterator[Stage]:
        cache.usage.clear()
        stage = Stage(step, unit, skipped=step in config.skip)
        yield stage
        stage.usage = dict(cache.usage)
        stages.append(stage)

    # The rubric and every model are checked before the first call is made.
    judge = None if "filter" in config.skip else config.judge()
    for key, model in config.named_models():
        if key.partition(".")[0] not in config.skip:
            config.models[model].identity()

    with running("prompts", "prompts") as stage:
        if stage.skipped:
            stage.kept = len(prompts)
        else:
            prompts = steps.select_prompts(prompts, config, cache, proxy, stage)
    if "responses" not in to_run:
        return []
    with running("responses", "pairs") as stage:
        pairs = steps.input_pairs(prompts, stage) if stage.skipped else steps.make_pairs(prompts, config, cache, stage)
    if "filter" not in to_run:
        return pairs
    with running("filter", "pairs") as stage:
        if judge and config.filter:
            return steps.filter_pairs(pairs, judge, config.filter.keep, cache, stage)
        stage.kept = len(pairs)
        return pairs


def _hand_over(folder: Path, pairs: list[Pair], config: Config) -> Iterator[str]:
    ballots = Ballots(folder, create=True)
    withdrawn = ballots.offer(pairs, config.label.votes, config.label.validation_share)
    progress = ballots.progress()
    yield f"4. label: {len(pairs):,} pairs have {progress['votes']:,} of {progress['wanted']:,} votes"
    if withdrawn:
        yield f"   {withdrawn:,} earlier pairs are no longer offered. Their votes are kept."
    yield f"Next: reward-recipes label {folder}" if pairs else "No pair is left to label. The funnel above says why."


def _funnel_lines(stages: Sequence[Stage]) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        title = f"{stage.step} (skipped)" if stage.skipped else stage.step
        yield f"{number}. {title}: kept {stage.kept:,} of {stage.kept + stage.dropped.total():,} {stage.unit}"
        yield from (f"   {count:>7,} dropped: {reason}" for reason, count in stage.dropped.most_common())
        for name, value in stage.facts.items():
            yield f"   {name}: {_listed(value) if isinstance(value, dict) else value}"
        if stage.usage:
            yield (
                "   calls: {calls:,} ({new_calls:,} new); tokens: {prompt_tokens:,} in, {completion_tokens:,} out"
            ).format(**stage.usage)


def _listed(counts: dict[str, int], limit: int = 15) -> str:
    listed = ", ".join(f"{printable(name)} ({counts[name]:,})" for name in list(counts)[:limit])
    return f"{listed}, and {len(counts) - limit} more" if len(counts) > limit else listed


def _dry_run_lines(stages: Sequence[Stage], attempts: int) -> Iterator[str]:
    """Yield each step's count of calls, which is exact until a step depends on calls that are still to be made."""
    bound = ""
    for number, stage in enumerate(stages, 1):
        new = stage.usage.get("new_calls", 0)
        stored = stage.usage.get("calls", 0) - new
        yield f"{number}. {stage.step}: {bound if new else ''}{new:,} calls to make, {stored:,} stored"
        if new and stage.step == "filter" and attempts > 1:
            yield f"   and up to {attempts - 1} more for each grade that cannot be read"
        if new or stage.facts.get("undecided"):
            bound = "at most "
    total = sum(stage.usage.get("new_calls", 0) for stage in stages)
    yield f"In all, at most {total:,} calls, without retries. None was made."
