"""`reward-recipes prep`."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from reward_recipes.cli.options import Overwrite, assignments, listed
from reward_recipes.cli.reading import pop_reading, with_reading_options
from reward_recipes.errors import UserError

_labels = partial(Option, rich_help_panel="What the labels become", show_default=False)
_splits = partial(Option, rich_help_panel="Splits and mixes", show_default=False)
_audit = partial(Option, rich_help_panel="The audit", show_default=False)


@with_reading_options
def prep(
    context: Context,
    sources: Annotated[list[str], Argument(help="Files, folders, hub ids such as owner/name@revision, or `sample`.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    overwrite: Overwrite = False,
    kind: Annotated[
        str | None, _labels(help="pairs, ratings, or binary for a yes or no. Default: what the source holds.")
    ] = None,
    attributes: Annotated[str, _labels(help="The columns of ratings, with commas. Default: all numeric ones.")] = "",
    pairs_from: Annotated[str | None, _labels(help="Pair each prompt's responses by this rating or label.")] = None,
    margins: Annotated[str, _labels(help="The margin for each strength, such as 1=0.5,2=1,3=2.")] = "",
    default_strength: Annotated[float | None, _labels(help="The strength of pairs that have none.")] = None,
    no_strength: Annotated[bool, _labels("--no-strength", help="Leave out all strengths and margins.")] = False,
    weigh_prompts: Annotated[
        bool, _labels("--weigh-prompts", help="Write weights by which every prompt counts equally.")
    ] = False,
    validation_share: Annotated[
        float | None, _splits(help="The share of prompts to hold out, where a source has no split. Default: 0.05.")
    ] = None,
    seed: Annotated[int, _splits(help="Chooses the held-out prompts, and the rows for --take. Default: 0.")] = 0,
    split_like: Annotated[str | None, _splits(help="Prompts of this prepared folder keep their split.")] = None,
    take: Annotated[
        list[str] | None, _splits(help="SOURCE=N: draw or repeat one source to N training rows. Repeatable.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        _audit(help="Drop duplicates, contradictions, empty, repeated-roles or shared-prompts. Repeatable."),
    ] = None,
    benchmark: Annotated[
        list[str] | None, _audit(help="Drop the prompts of a benchmark, such as rewardbench, or a file. Repeatable.")
    ] = None,
    tokenizer: Annotated[str | None, _audit(help="Report the rows' lengths in this model's tokens.")] = None,
    max_length: Annotated[int | None, _audit(min=1, help="Also report the share of rows longer than this.")] = None,
    **reading: Any,
) -> None:
    """Turn preferences, ratings or binary labels into train and validation splits, and audit them.

    Start without options. If the file needs any, the error shows its fields and the command to complete.
    """
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.prep import prepare

    values: dict[str, Any] = context.params | pop_reading(reading)
    values |= {"margins": _margins(margins), "take": _counts(take or []), "benchmarks": benchmark or []}
    values |= {"attributes": listed(attributes), "drop": listed(",".join(drop or []))}
    options = Options(**{field.name: values[field.name] for field in fields(Options) if field.name in values})
    print(prepare(sources, out, options, overwrite))


def _margins(text: str) -> dict[float, float]:
    try:
        return {float(strength): float(margin) for strength, margin in assignments(listed(text), "--margins").items()}
    except ValueError:
        raise UserError(f"--margins takes numbers, such as 1=0.5,2=1,3=2, not `{text}`.") from None


def _counts(items: list[str]) -> dict[str, int]:
    try:
        return {name: int(count) for name, count in assignments(items, "--take").items()}
    except ValueError:
        raise UserError("--take takes a source and a whole number, such as votes.csv=5000.") from None
