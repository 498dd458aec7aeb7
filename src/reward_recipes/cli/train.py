"""`train`, `harden`, `plan`, `stages`, `export`, `expo`, `init` and `docs`."""

import re
from dataclasses import replace
from pathlib import Path

from typer import Argument, Context, Exit, Option, echo

from reward_recipes.cli.options import MODEL, OUT, OVERWRITE, loads_a_model
from reward_recipes.errors import UserError
from reward_recipes.scoring.protocols import LoadOptions
from reward_recipes.training.saving import stopping

RECIPE = Argument(metavar="RECIPE", help="A recipe's YAML file. Override any key as --key value.")
# These commands read the weights as they are stored. Their own --dtype is that of the result.
reads_weights = loads_a_model(without=("dtype", "max_length", "packing", "load_in_4bit", "load_in_8bit"))


def train(context: Context, recipe: Path = RECIPE) -> None:
    """Train a model from a recipe, or resume the run.

    `reward-recipes docs keys` lists every key. --overwrite starts afresh, and --skip_plan skips the memory check.
    """
    from reward_recipes.launch import train_file

    train_file(recipe, context.args)


def harden(
    context: Context,
    model: str = MODEL,
    data: str = Option(help="Real responses, with or without labels: prepared data, a file or a hub id."),
    out: Path = OUT,
    junk: Path | None = Option(None, help="More junk: a YAML file of probes, or rollouts as prompt and response."),
) -> None:
    """Fine-tune a reward model against reward hacking: junk scores low, and real responses keep their rewards.

    Any --key value of a recipe applies, such as --trained_layers or --overwrite. The same command resumes.
    """
    stopping.listen()
    from reward_recipes.hardening import harden
    from reward_recipes.methods import RECIPES
    from reward_recipes.recipe.reading import overrides_of

    harden(model, data, out, junk, **overrides_of(RECIPES, context.args))


def plan(
    context: Context,
    recipe: Path = RECIPE,
    gpus: int | None = Option(None, min=1, help="The total number of GPUs. Default: this machine's."),
    gpu: str | None = Option(None, help="The type of GPU, such as h100, a100-40 or rtx4090."),
    nodes: int | None = Option(None, min=1, help="The number of nodes."),
    gpus_per_host: int = Option(8, min=1, help="The number of GPUs in each node."),
    gpu_memory: str | None = Option(None, help="The memory of a GPU that --gpu does not know, such as 48GB."),
    host_memory: str | None = Option(None, help="The RAM of each node, such as 1TB. A bare number is GiB."),
    disk: str | None = Option(None, help="The free disk space, such as 1.5TB. A bare number is GB."),
    price: float | None = Option(None, min=0, help="The price of one GPU-hour."),
    then: Path | None = Option(None, help="Plan the command `stages`, with this as its second recipe."),
    head_to_head: bool = Option(False, "--head-to-head", help="With --then: plan all nine published variants."),
) -> None:
    """Estimate a recipe's memory, time and cost, and say how to launch it or what to change.

    It loads no weights. It exits with 0 if the run fits, and with 1 if it does not.
    """
    from reward_recipes.launch import importing_libraries
    from reward_recipes.methods import read_recipe
    from reward_recipes.stages import Experiment

    if head_to_head and not then:
        raise UserError("--head-to-head is for a pipeline. Name its second recipe with --then.")
    experiment = then and Experiment(recipe, then, Path("outputs/stages"), head_to_head, context.args)
    recipes = experiment.recipes() if experiment else [read_recipe(recipe, context.args)]
    with importing_libraries():
        from reward_recipes.hardware import GIB, parse_size, supposed_hardware
        from reward_recipes.plan import launch_line, plan_recipe, report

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
    hardware = replace(supposed_hardware(gpus, gpus_per_host, gpu, card_bytes, host_bytes), disk=disk_bytes)

    command = experiment.command if experiment else launch_line(recipe, context.args, hardware, recipes[0].output_dir)
    text, fits = report([plan_recipe(each, str(recipe), hardware) for each in recipes], price, command)
    echo(text)
    raise Exit(0 if fits else 1)


def stages(
    context: Context,
    regression_recipe: Path = Argument(help="The recipe of the first stage, which trains on ratings."),
    bt_recipe: Path = Argument(help="The recipe of the second stage, which trains on pairs."),
    out: Path = Option(help="The folder for every model, every evaluation and the comparison."),
    model: str | None = Option(None, help="The base model. Default: the first recipe's."),
    data: Path | None = Option(None, help="The folder that holds pairs/ and ratings/. Default: the recipes' data."),
    eval_data: str | None = Option(None, help="What to evaluate on, as in eval --data. Default: the validation pairs."),
    factor: float | None = Option(None, help="ExPO's extrapolation factor. Default: tuned on the validation pairs."),
    launcher: str | None = Option(None, help="The command that starts each training. Default: accelerate launch."),
    head_to_head: bool = Option(False, "--head-to-head", help="Run all nine published variants."),
) -> None:
    """Run HelpSteer2-Preference's pipeline: regression, then Bradley-Terry, then ExPO, and evaluate each.

    Any --key value goes to both recipes.
    """
    from reward_recipes.stages import Experiment

    experiment = Experiment(regression_recipe, bt_recipe, out, head_to_head, context.args, model, data)
    experiment.run(eval_data, factor, launcher)


@reads_weights
def export(
    loading: LoadOptions,
    model: str = MODEL,
    out: Path = OUT,
    dtype: str = Option("auto", help="The dtype to save. auto keeps a full model's, and merges LoRA in float32."),
    check: bool | None = Option(None, help="Compare the export's rewards with the model's. Default: only for QLoRA."),
    results: list[Path] | None = Option(None, help="A folder that eval wrote, to put on the model card. Repeatable."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Save a reward model or a policy as a standard Transformers model, for TRL, vLLM and other programs.

    With --principle, the export's chat template asks about that principle.
    """
    from reward_recipes.export.export import export

    export(model, out, dtype, check, overwrite, results or (), loading)


@reads_weights
def expo(
    loading: LoadOptions,
    weak: str = Argument(help="The model after an earlier stage of training."),
    strong: str = Argument(help="The same model after a later stage."),
    out: Path = OUT,
    factor: list[float] | None = Option(None, help="0 gives WEAK and 1 gives STRONG. With --search, repeatable."),
    search: Path | None = Option(None, help="Prepared data, on half of whose validation pairs to tune the factor."),
    dtype: str = Option("auto", help="The dtype to save. auto is STRONG's."),
    reuse: bool = Option(False, "--reuse", help="Do nothing if --out already holds this result."),
    overwrite: bool = OVERWRITE,
) -> None:
    """Extrapolate the weights of two models (ExPO): WEAK + factor × (STRONG - WEAK)."""
    from reward_recipes.export.expo import expo

    expo(weak, strong, out, factor or [], search, dtype, overwrite, reuse, loading)


def init(folder: Path = Argument(metavar="DIR", help="The folder to write."), overwrite: bool = OVERWRITE) -> None:
    """Copy the recipes, the configs, the data scripts and the reward client into a folder."""
    from reward_recipes.storage.shipped import write_starter_files

    echo(f"Wrote {len(write_starter_files(folder, overwrite))} files into {folder.resolve()}.")


def docs(page: str | None = Argument(None, help="A page, such as tutorial or recipes. Default: list them.")) -> None:
    """Print a page of the manual."""
    from reward_recipes.storage.shipped import manual_page

    echo(manual_page(page))
