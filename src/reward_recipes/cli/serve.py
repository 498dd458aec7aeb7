"""`best-of-n` and `serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from reward_recipes.cli import options
from reward_recipes.cli.options import Model, OutFolder


def best_of_n(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The reward model that picks: a folder, a hub id or a URL.")],
    file: Annotated[Path, typer.Argument(help="A file of prompts. Without --generator, it holds their responses too.")],
    out: OutFolder,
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
    dtype: options.Dtype = "auto",
    max_length: options.MaxLength = None,
    load_in_4bit: options.LoadIn4bit = False,
    trust_remote_code: options.TrustRemoteCode = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Keep the best of N responses to each prompt, and with a referee measure what that gains. It resumes."""
    from reward_recipes.best_of_n.run import BestOfNConfig, best_of_n

    job = BestOfNConfig(model, file, out, generator, n, pairs, referee, judge, against, max_calls, overwrite)
    best_of_n(job, options.options_given(context))


class ServeCommand(TyperCommand):
    """Lets --normalise stand without a value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            stands_alone = word in ("--normalise", "--normalize") and following.startswith("-")
            words += [word, ""] if stands_alone else [word]
        return super().parse_args(ctx, words)


@options.with_loading_options
def serve(
    model: Model,
    host: options.Host = "127.0.0.1",
    port: options.Port = 5000,
    no_token: Annotated[bool, typer.Option("--no-token", help="Answer anyone who can reach --host.")] = False,
    policy_template: Annotated[
        str | None, typer.Option(help="The policy's folder, hub id or .jinja file, if /get_reward asks for it.")
    ] = None,
    normalise: Annotated[
        str | None,
        typer.Option(
            "--normalise",
            "--normalize",
            metavar="[DATA]",
            help="Give rewards mean 0 and deviation 1 on the run's own validation data, or on DATA's.",
        ),
    ] = None,
    mean: Annotated[float | None, typer.Option(help="Subtract this from each reward.")] = None,
    deviation: Annotated[float | None, typer.Option(help="Then divide it by this.")] = None,
    max_body_mib: Annotated[float, typer.Option(min=0.001, max=1024, help="A larger request gets 413.")] = 8,
    max_queue: Annotated[int, typer.Option(min=1, help="With this many conversations waiting, others get 429.")] = 4096,
    **loading: Any,
) -> None:
    """Score over HTTP: /score takes conversations, and /get_reward speaks OpenRLHF's protocol."""
    from reward_recipes.serving.run import serve

    serve(model, host, port, no_token, policy_template, normalise, mean, deviation, max_body_mib, max_queue, **loading)
