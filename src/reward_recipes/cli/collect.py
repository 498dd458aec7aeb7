"""`collect`, `label` and `best-of-n`."""

from pathlib import Path
from typing import Annotated

import typer

from reward_recipes.cli import options
from reward_recipes.errors import UserError
from reward_recipes.scoring.options import LoadOptions


@options.loads_a_model()
def collect(
    loading: LoadOptions,
    config: Annotated[Path, typer.Argument(help="A YAML file such as collect_configs/hosted.yaml.")],
    until: Annotated[str, typer.Option(help="Stop after prompts, responses, filter or label.")] = "label",
    skip: Annotated[list[str] | None, typer.Option(help="A step to leave out. Repeatable.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the model calls, and make none.")] = False,
    max_calls: options.MaxCalls = None,
    export: Annotated[Path | None, typer.Option(help="Write the judge's labels to this file, for prep.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn prompts into pairs that are worth labelling. Calls are stored, so a rerun makes only new ones."""
    from reward_recipes.collection.collect import collect

    collect(config, until, skip or [], dry_run, max_calls, export, overwrite, loading)


def label(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The `output_dir` of `collect`.")],
    host: options.Host = "127.0.0.1",
    port: options.Port = 8765,
    status: Annotated[bool, typer.Option("--status", help="Show the progress and each labeller's agreement.")] = False,
    export: Annotated[Path | None, typer.Option(help="Write the labelled pairs to this file, for prep.")] = None,
    export_ratings: Annotated[Path | None, typer.Option(help="Write the mean ratings to this file.")] = None,
    min_votes: Annotated[
        int | None, typer.Option(min=1, help="Export pairs with this many votes. Default: the config's `votes`.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Serve the page on which people label the pairs. With --status or --export, read their votes instead."""
    if status and (export or export_ratings):
        raise UserError("--status writes nothing. Run it apart from --export and --export-ratings.")
    if export or export_ratings:
        from reward_recipes.collection.export import export_votes

        typer.echo("\n".join(export_votes(folder, export, export_ratings, min_votes, overwrite)))
    elif min_votes or overwrite:
        raise UserError("--min-votes and --overwrite take effect only with --export. Add it, or remove them.")
    elif status:
        from reward_recipes.collection.export import status_lines

        typer.echo("\n".join(status_lines(folder)))
    else:
        from reward_recipes.collection.page import open_page

        open_page(folder, host, port)


@options.loads_a_model()
def best_of_n(
    context: typer.Context,
    loading: LoadOptions,
    model: Annotated[str, typer.Argument(help="The reward model that picks: a folder, a hub id or a URL.")],
    file: Annotated[Path, typer.Argument(help="A file of prompts. Without --generator, it holds their responses too.")],
    out: options.OutFolder,
    generator: Annotated[str | None, typer.Option(help="A language model to load, or its name at --url.")] = None,
    n: Annotated[int | None, typer.Option("-n", "--n", min=1, max=1024, help="Samples a prompt. Default: 16.")] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Also write best-against-worst pairs, for prep.")] = False,
    referee: Annotated[str | None, typer.Option(help="An independent reward model, which checks the picks.")] = None,
    judge: Annotated[Path | None, typer.Option(help="A config of `collect`, whose judge is the referee.")] = None,
    against: Annotated[str | None, typer.Option(help="A reward model to compare with MODEL on the same pool.")] = None,
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint, as in http://HOST:8000/v1.")] = None,
    api_key_env: Annotated[
        str | None, typer.Option(help="The variable with its key. Default: OPENAI_API_KEY, for OpenAI alone.")
    ] = None,
    extra: Annotated[str | None, typer.Option(help="A JSON object of further fields for each request.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message that only the generator sees.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the endpoint's own, or 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the endpoint's own, or 1.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: the endpoint's own, or 1,024.")] = None,
    concurrency: Annotated[int, typer.Option(help="Requests in flight, or a local generator's batch.")] = 8,
    timeout: Annotated[float, typer.Option(help="Seconds for one request.")] = 300,
    retries: Annotated[int, typer.Option(help="Further tries for a request that fails.")] = 6,
    max_calls: options.MaxCalls = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Keep the best of N responses to each prompt, and with a referee measure what that gains. It resumes.

    --chat-template, --principle and --reward-logit are for MODEL. The other loading options are for every reward model.
    """
    from reward_recipes.best_of_n.pick import BestOfNConfig, best_of_n

    config = BestOfNConfig(model, file, out, generator, n, pairs, referee, judge, against, max_calls, overwrite)
    best_of_n(config, loading, options.options_given(context))
