"""`plan`: whether recipes fit, how long they take and what they cost, on hardware that may not be this machine's."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from reward_recipes.errors import UserError, raise_together
from reward_recipes.hardware import Hardware
from reward_recipes.methods import method_for
from reward_recipes.planning import formatting, published
from reward_recipes.planning.advice import does_not_fit
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.planning.spec import RunSpec
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.settings import read_yaml
from reward_recipes.training.base_model import find_base_model
from reward_recipes.training.method import tokenize, training_tokenizer
from reward_recipes.training.preflight import notices, plan_problems
from reward_recipes.training.saving.run_folder import RunFolder


def plan_recipe(recipe: Recipe, subject: str, hardware: Hardware) -> tuple[RunSpec, Plan]:
    """Plan as `train` would, and refuse what it would. The data, the tokenizer and access to Llama may be missing."""
    folder = RunFolder(recipe)
    recipe = folder.with_resumed_settings(method_for(recipe).recipe)
    inputs = None
    try:
        source = find_base_model(recipe)
    except UserError:
        if recipe.model_name_or_path not in published.CONFIGS or Path(recipe.model_name_or_path).exists():
            raise
        source = published.published_model(recipe.model_name_or_path)
    if Path(recipe.dataset).exists():
        inputs = tokenize(method_for(recipe), source, folder.data_rules)
    elif source.owns_tokenizer:
        training_tokenizer(recipe, source)  # its template can be checked already
    spec = RunSpec.of(recipe, source, hardware, inputs)
    plan = make_plan(spec, folder.resumed_backend)
    raise_together(list(plan_problems(method_for(plan.recipe), plan)), subject)
    return spec, plan


def report(planned: Sequence[tuple[RunSpec, Plan]], machine: formatting.Machine, command: str) -> tuple[str, bool]:
    """Return the text for one run or a pipeline of them, and whether it fits. It ends with the conclusion."""
    plans = [plan for _, plan in planned]
    parts = [part for plan in plans for part in (formatting.describe(plan), "\n".join(_notes(plan)))]
    parts += formatting.disk_and_hours(plans, machine)
    problems = list(dict.fromkeys(does_not_fit(spec, plan) for spec, plan in planned if plan.shortfalls))
    problems += formatting.disk_shortfalls(plans, Path(plans[0].recipe.output_dir), machine)
    ending = problems or [f"{formatting.it_fits(plans, machine)} To launch it:\n{command}"]
    return "\n\n".join(filter(None, [*parts, *ending])), not problems


def _notes(plan: Plan) -> Iterator[str]:
    if plan.recipe.packs and plan.shape.why_not_packed:
        yield f"It will use padded batches: {plan.shape.why_not_packed}."
    elif plan.recipe.packs:
        yield "It will use the packed path, if the start-up check agrees."
    yield from notices(method_for(plan.recipe), plan)
    if plan.activations.is_guess:
        yield "This model's layers could not be traced, so its activations are a Llama's of the same size."
    if published.is_stand_in(plan.source):
        yield (
            f"The hub did not give {plan.source.name}, so this is for its published sizes, and any counts of tokens "
            "are estimates from the text's length. Before the launch, accept its terms on the hub and run "
            "`hf auth login`."
        )
    if not plan.inputs:
        yield f"Planned for rows of max_length, since {plan.recipe.dataset} does not exist yet."


def launch_line(recipe: Path, overrides: Sequence[str], hardware: Hardware, output_dir: str) -> str:
    """Return the command that starts the recipe on this hardware."""
    program = [str(recipe)] if "launch" in read_yaml(recipe) else ["-m", "reward_recipes", "train", str(recipe)]
    nodes = hardware.ranks // hardware.ranks_per_host
    if nodes == 1:
        processes = [] if hardware.gpu_memory is None else ["--num_processes", str(hardware.ranks)]
        return shlex.join(["accelerate", "launch", *processes, *program, *overrides])
    allocation = [f"--nodes={nodes}", f"--gpus-per-node={hardware.ranks_per_host}"]
    return shlex.join(["sbatch", *allocation, "accelerate_configs/slurm.sbatch", str(recipe), output_dir, *overrides])
