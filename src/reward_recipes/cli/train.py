"""`train`, `plan`, `init`, `docs`, `stages`, `export` and `expo`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from reward_recipes.cli.options import Model, OutFolder, Overwrite, loads_a_model
from reward_recipes.errors import UserError
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.training.saving import stopping

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file. Override any key as --key value.")]
TAKES_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}
# These commands read the weights as they are stored. Their own --dtype is that of the result.
reads_weights = loads_a_model(without=("dtype", "max_length", "packing", "load_in_4bit", "load_in_8bit"))


def train(context: typer.Context, recipe: RecipePath) -> None:
    """Train a recipe, or resume it.

    `reward-recipes docs keys` lists every key. --overwrite starts afresh, and --skip_plan skips the memory check.
    """
    stopping.listen()  # before the slow imports, during which the signal would kill the process
    from reward_recipes.methods import method_for, read_recipe
    from reward_recipes.training.run import train

    train(method_for(read_recipe(recipe, context.args)), str(recipe))


def harden(
    context: typer.Context,
    model: Model,
    data: Annotated[
        str, typer.Option(help="Real responses, with or without labels: prepared data, a file or a hub id.")
    ],
    out: OutFolder,
    junk: Annotated[
        Path | None, typer.Option(help="More junk: a YAML file of probes, or rows of prompt and response.")
    ] = None,
) -> None:
    """Teach a finished reward model to score junk low, while it keeps its rewards for real responses.

    Any --key value of a recipe applies, such as --trained_layers or --overwrite. The same command resumes.
    """
    stopping.listen()
    from reward_recipes.hardening import harden
    from reward_recipes.methods import RECIPES
    from reward_recipes.recipe.reading import overrides_of

    harden(model, data, out, junk, **overrides_of(RECIPES, context.args))


def plan(
    context: typer.Context,
    recipe: RecipePath,
    gpus: Annotated[int | None, typer.Option(min=1, help="GPUs in all. Default: this machine's.")] = None,
    gpu: Annotated[str | None, typer.Option(help="The card, such as h100, a100-40 or rtx4090.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="The hosts that the GPUs are in.")] = None,
    gpus_per_host: Annotated[int, typer.Option(min=1, help="GPUs in each host.")] = 8,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Of another card, as on its label: 48GB, which is GiB.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(help="Of each host, such as 1TB. A bare number is GiB.")] = None,
    disk: Annotated[str | None, typer.Option(help="Free space, such as 1.5TB. A bare number is GB.")] = None,
    price: Annotated[float | None, typer.Option(min=0, help="The price of one GPU-hour.")] = None,
    then: Annotated[Path | None, typer.Option(help="Plan `stages`, with this as its second recipe.")] = None,
    head_to_head: Annotated[bool, typer.Option("--head-to-head", help="With --then: all nine variants.")] = False,
) -> None:
    """Say whether a recipe fits (exit 0) or not (exit 1), its hours and cost, and how to launch it or what to change.

    It reads no weights.
    """
    from reward_recipes import stages
    from reward_recipes.hardware import GIB, parse_size, supposed_hardware
    from reward_recipes.methods import read_recipe
    from reward_recipes.plan import launch_line, plan_recipe, report
    from reward_recipes.planning.formatting import Machine

    if head_to_head and not then:
        raise UserError("--head-to-head is for a pipeline. Name its second recipe with --then.")
    if nodes and gpus:
        gpus_per_host = max(gpus // nodes, 1)
    gpus = gpus or (nodes and nodes * gpus_per_host)
    if gpus and ((gpus > gpus_per_host and gpus % gpus_per_host) or (nodes and nodes * gpus_per_host != gpus)):
        raise UserError(f"{gpus} GPUs do not divide evenly among the hosts. --gpus counts those of all hosts together.")
    card_bytes = None
    if gpu_memory:  # the GB on a card's label are GiB
        card_bytes = parse_size(re.sub(r"(?i)gb?$", "GiB", gpu_memory), "--gpu-memory", "GiB")
    if card_bytes and card_bytes > 1000 * GIB:
        raise UserError(f"--gpu-memory is in GiB, and {gpu_memory} looks like MiB. Give {card_bytes / GIB / 1024:.1f}.")
    host_bytes = parse_size(host_memory, "--host-memory", "GiB") if host_memory else None
    disk_bytes = parse_size(disk, "--disk", "GB") if disk else None
    hardware = supposed_hardware(gpus, gpus_per_host, gpu, card_bytes, host_bytes)

    if then:
        experiment = stages.Experiment(recipe, then, Path("outputs/stages"), overrides=context.args)
        recipes, command = stages.planned_recipes(experiment, head_to_head), stages.command(experiment, head_to_head)
    else:
        recipes = [read_recipe(recipe, context.args)]
        command = launch_line(recipe, context.args, hardware, recipes[0].output_dir)
    planned = [plan_recipe(settings, str(recipe), hardware) for settings in recipes]
    text, fits = report(planned, Machine(hardware, not (gpus or gpu or gpu_memory), disk_bytes, price), command)
    typer.echo(text)
    raise typer.Exit(0 if fits else 1)


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")], overwrite: Overwrite = False) -> None:
    """Write the recipes, the configs for Accelerate and `collect`, and the prep scripts into a folder."""
    from reward_recipes.storage.shipped import write_starter_files

    typer.echo(f"Wrote {len(write_starter_files(folder, overwrite))} files into {folder.resolve()}.")


def docs(
    page: Annotated[str | None, typer.Argument(help="Such as tutorial or recipes. Default: list them.")] = None,
) -> None:
    """Print a page of the manual."""
    from reward_recipes.storage.shipped import manual_page

    typer.echo(manual_page(page))


def stages(
    context: typer.Context,
    regression_recipe: Annotated[Path, typer.Argument(help="Stage 1.")],
    bt_recipe: Annotated[Path, typer.Argument(help="Stage 2.")],
    out: Annotated[Path, typer.Option(help="The folder for every model, evaluation and the comparison.")],
    model: Annotated[str | None, typer.Option(help="The backbone. Default: the first recipe's.")] = None,
    data: Annotated[Path | None, typer.Option(help="The parent of pairs/ and ratings/. Default: the recipes'.")] = None,
    eval_data: Annotated[str | None, typer.Option(help="As for eval --data. Default: the validation pairs.")] = None,
    factor: Annotated[float | None, typer.Option(help="For ExPO. Default: searched on the validation pairs.")] = None,
    launcher: Annotated[str | None, typer.Option(help="What starts each training. Default: accelerate launch.")] = None,
    head_to_head: Annotated[bool, typer.Option("--head-to-head", help="Run all nine published variants.")] = False,
) -> None:
    """Regression, Bradley-Terry on top, then ExPO, each evaluated. Any --key value goes to both recipes."""
    from reward_recipes.stages import Experiment, run

    run(
        Experiment(regression_recipe, bt_recipe, out, model, data, eval_data, factor, launcher, context.args),
        head_to_head,
    )


@reads_weights
def export(
    model: Model,
    out: OutFolder,
    loading: LoadOptions,
    dtype: Annotated[str, typer.Option(help="auto keeps a full model's, and merges an adapter in float32.")] = "auto",
    check: Annotated[
        bool | None, typer.Option(help="Load both models and compare their rewards. Default: for QLoRA, if they fit.")
    ] = None,
    results: Annotated[
        list[Path] | None, typer.Option(help="A folder that eval wrote, to put on the model card. Repeatable.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a reward model or a policy as a plain folder, for Transformers, TRL, vLLM and other programs.

    With --principle, the export's chat template asks about that one.
    """
    from reward_recipes.export.export import export

    export(model, out, dtype, check, overwrite, results or (), loading)


@reads_weights
def expo(
    weak: Annotated[str, typer.Argument(help="The earlier stage of a model.")],
    strong: Annotated[str, typer.Argument(help="The later stage.")],
    out: OutFolder,
    loading: LoadOptions,
    factor: Annotated[
        list[float] | None, typer.Option(help="0 gives WEAK and 1 STRONG. With --search, repeat it for each candidate.")
    ] = None,
    search: Annotated[
        Path | None, typer.Option(help="Choose the factor on half of this folder's validation pairs; report the rest.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of the saved weights. auto is STRONG's.")] = "auto",
    reuse: Annotated[bool, typer.Option("--reuse", help="Do nothing if --out already holds this result.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Extrapolate the weights of two stages (ExPO): WEAK + factor × (STRONG - WEAK)."""
    from reward_recipes.export.expo import expo

    expo(weak, strong, out, factor or [], search, dtype, overwrite, reuse, loading)
