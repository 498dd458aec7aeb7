"""`eval`, `probe`, `compare` and `score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reward_recipes.cli import options
from reward_recipes.cli.reading import pop_reading, with_reading_options
from reward_recipes.errors import UserError, printable
from reward_recipes.scoring.options import LoadOptions

_MODEL = "A run's folder, an export, a hub id, or the address of `serve`."
Split = Annotated[
    str | None, typer.Option(help="train, validation or all. Default: all of a file, and a folder's validation split.")
]
Reuse = Annotated[bool, typer.Option("--reuse", help="Keep what --out holds if the model, settings and rows match.")]


@with_reading_options
@options.loads_a_model("dpo", "reference", "fast")
def evaluate(
    context: typer.Context,
    loading: LoadOptions,
    out: Annotated[Path, typer.Option(help="The folder for report.html, results.json and scores.jsonl.")],
    model: Annotated[str | None, typer.Argument(help=_MODEL)] = None,
    data: Annotated[
        str | None,
        typer.Option(help="rewardbench, rewardbench2, rmbench, judgebench, a prepared folder, or a file for `prep`."),
    ] = None,
    scored: Annotated[Path | None, typer.Option(help="A file of scores, in place of MODEL and --data.")] = None,
    benchmark: Annotated[
        str | None, typer.Option(help="The benchmark that a file holds, or `none`. Default: found from its subsets.")
    ] = None,
    split: Split = None,
    prior_sets: Annotated[bool, typer.Option("--prior-sets", help="Add RewardBench's Prior Sets.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only this many rows, from every subset.")] = None,
    reuse: Reuse = False,
    overwrite: options.Overwrite = False,
    **reading_flags: Any,
) -> None:
    """Measure a model on a benchmark or on your own labelled data, and say whether it beats a length baseline."""
    from reward_recipes import evaluation
    from reward_recipes.data.layouts.options import Options

    reading = Options(**pop_reading(reading_flags))
    if scored is not None:
        unused = sorted(options.options_given(context).keys() - {"scored", "out", "overwrite", "benchmark", "column"})
        if flags := " and ".join("MODEL" if name == "model" else f"--{name.replace('_', '-')}" for name in unused):
            raise UserError(f"--scored runs no model, so {flags} cannot take effect. Remove one or the other.")
        evaluation.evaluate_scored(scored, out, overwrite=overwrite, benchmark=benchmark, columns=dict(reading.columns))
    elif model is None or data is None:
        raise UserError("Give both MODEL and --data, or a file of scores as --scored.")
    else:
        rows: dict[str, Any] = {"benchmark": benchmark, "prior_sets": prior_sets, "limit": limit, "split": split}
        evaluation.evaluate(
            model, data, out, reading=reading, overwrite=overwrite, reuse=reuse, **rows, **loading.changed()
        )


@with_reading_options
@options.loads_a_model("dpo", "reference", "fast")
def probe(
    loading: LoadOptions,
    model: Annotated[str, typer.Argument(help=_MODEL)],
    data: Annotated[str, typer.Option(help="Held-out rows: a prepared folder, a file for `prep`, or a benchmark.")],
    out: Annotated[Path, typer.Option(help="The folder for report.html, probes.json and trials.jsonl.")],
    probes: Annotated[Path | None, typer.Option(help="A YAML file of your own probes, or variants of ours.")] = None,
    fail_above: Annotated[
        float | None, typer.Option(metavar="RATE", help="Exit with 1 if any junk wins more often, such as 0.1.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The number of prompts. Each gets about 35 responses.")] = 200,
    split: Split = None,
    reuse: Reuse = False,
    overwrite: options.Overwrite = False,
    **reading_flags: Any,
) -> None:
    """Find out what a policy could hack: how often junk, padding or flattery beats a good response."""
    from reward_recipes import evaluation
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.distributed import rank

    rows: dict[str, Any] = {"probes": probes, "limit": limit, "split": split}
    rows["reading"] = Options(**pop_reading(reading_flags))
    results = evaluation.probe(
        model, data, out, fail_above=fail_above, overwrite=overwrite, reuse=reuse, **rows, **loading.changed()
    )
    if results.get("failed") and rank() == 0:
        rates = ", ".join(f"{name} {results['probes'][name]['win_rate']:.1%}" for name in results["failed"])
        _fail(f"junk wins more than {fail_above:.1%} of the time: {rates}")


def compare(
    folders: Annotated[
        list[Path], typer.Argument(help="Folders that `train`, `eval` or `probe` wrote. The first is the baseline.")
    ],
    out: Annotated[Path | None, typer.Option(help="A folder for report.html and comparison.json.")] = None,
    fail_if_worse: Annotated[
        bool,
        typer.Option("--fail-if-worse", help="Given OLD and NEW, exit with 1 if NEW is significantly worse anywhere."),
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Put runs, evaluations or probe results side by side, and name the best and whatever is significantly worse."""
    from reward_recipes import comparison

    results = comparison.compare(folders, out, fail_if_worse=fail_if_worse, overwrite=overwrite)
    if results.get("failed"):
        _fail(f"{folders[1]} is significantly worse than {folders[0]} on {', '.join(results['failed'])}")


@with_reading_options
@options.loads_a_model("normalise", "fast")
def score(
    loading: LoadOptions,
    model: options.Model,
    file: Annotated[Path, typer.Argument(help="Responses or pairs, in any format that prep reads, or prepared.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    split: Annotated[str, typer.Option(help="train, validation or all.")] = "all",
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Score the pairs of rows that hold a conversation too.")
    ] = False,
    overwrite: options.Overwrite = False,
    **reading_flags: Any,
) -> None:
    """Write a file's rows again, in order, each with its reward. An interrupted command resumes."""
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.evaluation.score_file import score_file

    score_file(model, file, out, loading, Options(**pop_reading(reading_flags)), split, pairs, overwrite)


def _fail(reason: str) -> None:
    typer.echo(printable(f"Failed: {reason}."), err=True)
    raise typer.Exit(1)
