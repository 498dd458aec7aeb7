"""`eval`, `probe` and `compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reward_recipes.cli import options
from reward_recipes.cli.reading import pop_reading, with_reading_options
from reward_recipes.errors import UserError

_MODEL = "A run's folder, an export, a hub id, or the address of `serve`."
Split = Annotated[
    str | None, typer.Option(help="train, validation or all. Default: all of a file, and a folder's validation split.")
]
Dpo = Annotated[bool, typer.Option("--dpo", help="Score a language model by its mean log-probability.")]
Reference = Annotated[
    str | None, typer.Option(help="Score a DPO model by its summed log-ratio to this model. Implies --dpo.")
]
Reuse = Annotated[bool, typer.Option("--reuse", help="Keep what --out holds if the model, settings and rows match.")]


@with_reading_options
@options.with_loading_options
def evaluate(
    context: typer.Context,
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
    dpo: Dpo = False,
    reference: Reference = None,
    fast: options.Fast = False,
    reuse: Reuse = False,
    overwrite: options.Overwrite = False,
    **loading: Any,
) -> None:
    """Measure a model on a benchmark, or on your own pairs, verdicts or ratings, and say whether it beats length."""
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.evaluation import evaluate, evaluate_scored

    reading = Options(**pop_reading(loading))
    if scored is not None:
        unused = sorted(options.options_given(context).keys() - {"scored", "out", "overwrite", "benchmark", "column"})
        if flags := " and ".join("MODEL" if name == "model" else f"--{name.replace('_', '-')}" for name in unused):
            raise UserError(f"--scored runs no model, so {flags} cannot take effect. Remove one or the other.")
        evaluate_scored(scored, out, overwrite=overwrite, benchmark=benchmark, columns=dict(reading.columns))
    elif model is None or data is None:
        raise UserError("Give both MODEL and --data, or a file of scores as --scored.")
    else:
        rows: dict[str, Any] = {"benchmark": benchmark, "prior_sets": prior_sets, "limit": limit, "split": split}
        scoring: dict[str, Any] = {"reference": reference, "fast": fast} | _given(context, loading)
        evaluate(model, data, out, dpo=dpo, reading=reading, overwrite=overwrite, reuse=reuse, **rows, **scoring)


@with_reading_options
@options.with_loading_options
def probe(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=_MODEL)],
    data: Annotated[str, typer.Option(help="Held-out rows: a prepared folder, a file for `prep`, or a benchmark.")],
    out: Annotated[Path, typer.Option(help="The folder for report.html, probes.json and trials.jsonl.")],
    probes: Annotated[Path | None, typer.Option(help="A YAML file of your own probes, or your own wordings.")] = None,
    fail_above: Annotated[
        float | None, typer.Option(metavar="RATE", help="Exit with 1 if any junk wins more often, such as 0.1.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The number of prompts. Each gets about 35 responses.")] = 200,
    split: Split = None,
    dpo: Dpo = False,
    reference: Reference = None,
    fast: options.Fast = False,
    reuse: Reuse = False,
    overwrite: options.Overwrite = False,
    **loading: Any,
) -> None:
    """Find out what a policy could hack: how often junk, padding or flattery beats a good response."""
    from reward_recipes import probing
    from reward_recipes.data.layouts.options import Options
    from reward_recipes.distributed import rank
    from reward_recipes.reports.terminal import text

    rows: dict[str, Any] = {"probes": probes, "limit": limit, "split": split}
    rows["reading"] = Options(**pop_reading(loading))
    scoring: dict[str, Any] = {"reference": reference, "fast": fast} | _given(context, loading)
    results = probing.probe(
        model, data, out, dpo=dpo, fail_above=fail_above, overwrite=overwrite, reuse=reuse, **rows, **scoring
    )
    if results.get("failed") and rank() == 0:
        rates = ", ".join(f"{name} {results['probes'][name]['win_rate']:.1%}" for name in results["failed"])
        typer.echo(text(f"Failed: junk wins more than {fail_above:.1%} of the time: {rates}.").plain, err=True)
        raise typer.Exit(1)


def compare(
    folders: Annotated[
        list[Path], typer.Argument(help="Folders that `train`, `eval` or `probe` wrote. The first is the baseline.")
    ],
    out: Annotated[Path | None, typer.Option(help="A folder for report.html and comparison.json.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Put runs, evaluations or probe results side by side, and name the best or say that it is within noise."""
    from reward_recipes import comparison

    comparison.compare(folders, out, overwrite=overwrite)


def _given(context: typer.Context, loading: dict[str, Any]) -> dict[str, Any]:
    """Return the options for loading that the user set. A served model takes none."""
    return {name: value for name, value in loading.items() if name in options.options_given(context)}
