"""`score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reward_recipes.cli import options
from reward_recipes.cli.options import Model
from reward_recipes.cli.reading import pop_reading, with_reading_options


@with_reading_options
@options.with_loading_options
def score(
    model: Model,
    file: Annotated[Path, typer.Argument(help="Responses or pairs, in any format that prep reads, or prepared.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    split: Annotated[str, typer.Option(help="train, validation or all.")] = "all",
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Score the pairs of rows that hold a conversation too.")
    ] = False,
    normalise: Annotated[
        bool, typer.Option("--normalise", "--normalize", help="Rescale by the model's validation mean and deviation.")
    ] = False,
    fast: options.Fast = False,
    overwrite: options.Overwrite = False,
    **loading: Any,
) -> None:
    """Write a file's rows again, in order, each with its reward. An interrupted command resumes."""
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.evaluation.score_file import score_file

    reading = Options(**pop_reading(loading))
    score_file(model, file, out, overwrite, reading, split, pairs, fast, normalise=normalise, **loading)
