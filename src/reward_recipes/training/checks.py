"""Everything that can be found wrong before any weights are fetched, reported together."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.integrations import get_available_reporting_integrations

from reward_recipes.errors import UserError, raise_together
from reward_recipes.hardware import this_hardware
from reward_recipes.modeling.packing import refuse_if_required, why_not_packed
from reward_recipes.modeling.scoring import skips_last_token
from reward_recipes.modeling.source import find_model
from reward_recipes.recipe.distributed import choose_sharding, missing_packages, set_up_problems
from reward_recipes.recipe.inputs import load_inputs
from reward_recipes.recipe.plan import Plan, disk_problems, make_plan
from reward_recipes.recipe.plan_text import verdict
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training import record, run_folder
from reward_recipes.training.model import check_start


def check_before_loading(recipe: Recipe, subject: str) -> Plan:
    problems: list[str] = []

    @contextmanager
    def collecting_errors() -> Iterator[None]:
        try:
            yield
        except UserError as error:
            problems.append(str(error))

    sharding = choose_sharding(recipe)
    source = inputs = plan = None
    with collecting_errors():
        source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
        check_start(recipe, source, sharding)
        refuse_if_required(recipe.packing, why_not_packed(source.config, recipe.max_length))
    with collecting_errors():
        inputs = load_inputs(recipe, source) if recipe.fingerprints and source else None
    with collecting_errors():
        plan = source and make_plan(recipe, source, sharding, this_hardware(recipe.setting("use_cpu")), inputs)
    with collecting_errors():
        identity = record.identity(plan) if plan and inputs else None
        run_folder.check_may_use(Path(recipe.output_dir), identity, recipe.overwrite)
    problems += [*missing_packages(recipe, sharding), *_logger_problems(recipe)]

    if plan:
        problems += set_up_problems(recipe, sharding, plan.precision)
        problems += recipe.launch_problems(plan, inputs) if inputs else []
        if not recipe.skip_plan and not sharding.fsdp and not is_finished(recipe):
            shortfalls = [verdict(plan), *disk_problems(plan)] if plan.shortfalls else list(disk_problems(plan))
            problems += ["\n    ".join([*shortfalls, "To start regardless, pass --skip_plan."])] if shortfalls else []
    raise_together(problems, subject)
    assert plan
    return plan


def notices(plan: Plan) -> Iterator[str]:
    """Yield what a user might not expect, such as a run that is all warm-up, or a start from other rewards."""
    assert plan.inputs is not None
    recipe, source, tokenizer = plan.recipe, plan.source, plan.inputs.tokenizer
    if plan.steps and plan.steps <= recipe.setting("warmup_steps"):
        yield f"The run's {plan.steps} steps all lie within `warmup_steps`, and the first has a learning rate of 0."
    yield from recipe.notices(plan, plan.inputs)
    keeps_head = source.has_head and recipe.head_labels in ([], source.metadata.attributes)
    if keeps_head and not source.adapter and skips_last_token(source, tokenizer):
        yield (
            f"{source.name} pads with the token that ends its template, and so is read before it. This run pads with "
            f"{tokenizer.pad_token} and reads the last token: it starts from other rewards."
        )


def is_finished(recipe: Recipe) -> bool:
    earlier = run_folder.read_run(Path(recipe.output_dir))
    return bool(earlier and earlier["finished"] and not recipe.overwrite)


def _logger_problems(recipe: Recipe) -> Iterator[str]:
    setting = recipe.setting("report_to") or []
    names = {setting} if isinstance(setting, str) else set(setting)
    if names - {"none", "all"}:
        available = get_available_reporting_integrations()
        for name in sorted(names - {"none", "all", *available}):
            yield f"`report_to` names `{name}`, which is not installed. Here are: {', '.join(['none', *available])}."
