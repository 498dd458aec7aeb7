"""Everything that can be found wrong before any weights are fetched, reported together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from transformers.integrations import get_available_reporting_integrations

from reward_recipes.errors import UserError, raise_together
from reward_recipes.evaluation.benchmarks import pairs_to_tune_on
from reward_recipes.hardware import this_hardware
from reward_recipes.inference.rewards import Rewards
from reward_recipes.modeling.packing import obstacle, refuse_if_required
from reward_recipes.modeling.scoring import skips_last_token
from reward_recipes.modeling.source import Source, find_model
from reward_recipes.outputs import check_apart
from reward_recipes.recipe.distributed import choose_sharding, missing_packages, set_up_faults
from reward_recipes.recipe.inputs import check_data, load_inputs
from reward_recipes.recipe.plan import Plan, disk_faults, make_plan
from reward_recipes.recipe.plan_text import verdict
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training import record, run_folder
from reward_recipes.training.model import check_start
from reward_recipes.training.rloo import rloo_faults


def check_before_loading(recipe: Recipe, subject: str) -> tuple[Source, Plan]:
    faults: list[str] = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except UserError as error:
            faults.append(str(error))

    folder, sharding = Path(recipe.output_dir), choose_sharding(recipe)
    source = inputs = plan = None
    with noting():
        source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
        check_start(recipe, source, sharding)
        refuse_if_required(recipe.packing, obstacle(source.config, recipe.max_length))
    with noting():
        check_data(recipe)
        if recipe.attribute_weights == "fit":
            pairs_to_tune_on(Path(str(recipe.validation_pairs)))
        inputs = load_inputs(recipe, source) if source else None
    if recipe.reward_model:
        with noting():
            check_apart(folder, Path(recipe.reward_model))
            fingerprint = Rewards(recipe.reward_model, {"trust_remote_code": recipe.trust_remote_code}).identity
            inputs = inputs and replace(inputs, fingerprints=inputs.fingerprints | {"reward_model": fingerprint})
    if source:
        with noting():
            plan = make_plan(recipe, source, sharding, this_hardware(recipe.setting("use_cpu")), inputs)
    with noting():
        run_folder.check_may_use(
            folder, record.identity(plan, source) if plan and source and inputs else None, recipe.overwrite
        )
    faults += [*missing_packages(recipe, sharding), *_logger_faults(recipe)]

    if source and plan:
        faults += set_up_faults(recipe, sharding, plan.precision)
        if recipe.method == "rloo":
            faults += rloo_faults(plan)
        elif plan.steps == 0:
            faults.append("`dataloader_drop_last` leaves no step. Lower `global_batch_size`, or remove the key.")
        if not recipe.skip_plan and not sharding.fsdp and not is_finished(recipe):
            shortfalls = [verdict(plan)] * bool(plan.shortfalls) + list(disk_faults(plan, source))
            faults += shortfalls[:-1] + [
                f"{last}\n    To start regardless, pass --skip_plan." for last in shortfalls[-1:]
            ]
    raise_together(faults, subject)
    assert source and plan
    return source, plan


def notices(plan: Plan, source: Source) -> Iterator[str]:
    """What a user might not expect: a run that is all warm-up, prompts left over, a start from other rewards."""
    assert plan.inputs is not None
    if plan.steps and plan.steps <= plan.recipe.setting("warmup_steps"):
        yield f"The run's {plan.steps} steps all lie within `warmup_steps`, and the first has a learning rate of 0."
    left_over = len(plan.inputs.splits["train"].examples) % plan.recipe.global_batch_size
    if plan.recipe.method == "rloo" and left_over:
        yield f"RLOO takes only whole steps, so each epoch leaves out {left_over} of the prompts."
    if source.has_head and plan.recipe.method == "regression" and not source.notes.attributes:
        yield f"{source.name} does not predict ratings, so regression starts with a new head."
    elif source.has_head and not source.adapter and skips_last_token(source, plan.inputs.tokenizer):
        yield (
            f"{source.name} pads with the token that ends its template, and so is read before it. This run pads with "
            f"{plan.inputs.tokenizer.pad_token} and reads the last token: it starts from other rewards."
        )


def is_finished(recipe: Recipe) -> bool:
    earlier = run_folder.read_run(Path(recipe.output_dir))
    return bool(earlier and earlier["finished"] and not recipe.overwrite)


def _logger_faults(recipe: Recipe) -> Iterator[str]:
    wanted = recipe.setting("report_to") or []
    names = {wanted} if isinstance(wanted, str) else set(wanted)
    if names - {"none", "all"}:
        available = get_available_reporting_integrations()
        for name in sorted(names - {"none", "all", *available}):
            yield f"`report_to` names `{name}`, which is not installed. Here are: {', '.join(['none', *available])}."
