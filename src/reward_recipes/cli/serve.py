"""`serve`."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from reward_recipes.cli import options
from reward_recipes.cli.options import Model
from reward_recipes.scoring.options import LoadOptions


class ServeCommand(TyperCommand):
    """Lets --normalise stand without a value, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in zip(args, [*args[1:], "-"], strict=False):
            stands_alone = word in ("--normalise", "--normalize") and following.startswith("-")
            words += [word, ""] if stands_alone else [word]
        return super().parse_args(ctx, words)


@options.loads_a_model()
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
            help="Give rewards mean 0 and standard deviation 1 on the run's own validation data, or on DATA's.",
        ),
    ] = None,
    mean: Annotated[float | None, typer.Option(help="Subtract this from each reward.")] = None,
    deviation: Annotated[float | None, typer.Option(help="Then divide it by this.")] = None,
    max_body_mib: Annotated[float, typer.Option(min=0.001, max=1024, help="A larger request gets 413.")] = 8,
    max_queue: Annotated[int, typer.Option(min=1, help="With this many conversations waiting, others get 429.")] = 4096,
    cache_gib: Annotated[
        float | None,
        typer.Option(
            min=0, max=4096, help="For prefixes kept between requests. Default: a quarter of free GPU memory, or 1."
        ),
    ] = None,
    *,
    loading: LoadOptions,
) -> None:
    """Score over HTTP: /score takes conversations, and /get_reward speaks OpenRLHF's protocol."""
    from reward_recipes.serving.app import Limits
    from reward_recipes.serving.startup import serve

    cache_bytes = None if cache_gib is None else round(cache_gib * 2**30)
    serve(
        model,
        loading,
        Limits(round(max_body_mib * 2**20), max_queue, cache_bytes),
        host=host,
        port=port,
        no_token=no_token,
        policy_template=policy_template,
        normalise=normalise,
        mean=mean,
        std=deviation,
    )
