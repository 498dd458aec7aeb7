"""What can be found wrong, or surprising, before any weights are fetched. `train` and `plan` both ask."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.integrations import get_available_reporting_integrations

from reward_recipes.backends.sharding import Zero
from reward_recipes.data.prepared import read_manifest
from reward_recipes.errors import UserError, raise_together
from reward_recipes.hardware import gpu_problems, supposed_hardware, wants_cpu
from reward_recipes.models.adapters import load_adapter_weights, resized_vocabulary
from reward_recipes.models.foreign import check_head_is_known
from reward_recipes.models.loading import meta_model
from reward_recipes.models.lora import frozen_parameters, lora_targets, text_layers
from reward_recipes.models.source import ModelSource, find_model
from reward_recipes.packing.check import refuse_if_required, why_not_packed
from reward_recipes.planning.advice import LORA_RATE, LOWEST_LORA_RATE, disk_problems, does_not_fit
from reward_recipes.planning.duration import DISK_BYTES_A_SECOND, compiles
from reward_recipes.planning.memory import gib
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.scoring.config import pad_id, skips_last_token
from reward_recipes.tokens.encoding import load_tokenizer
from reward_recipes.tokens.examples import Inputs
from reward_recipes.tokens.omissions import TRAINING_FIX, describe_dropped_parts
from reward_recipes.training.method import Method
from reward_recipes.training.saving.run_folder import EVERYTHING, Run, RunFolder

FEW_STEPS = 10
SKIP_PLAN = "To start regardless, pass --skip_plan."
EXPORT_FIRST = "Run `reward-recipes export {} --out DIR` and start from that"
_LORA_KEYS = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}


def find_base_model(recipe: Recipe) -> ModelSource:
    """Return the model that the recipe starts from. No full weights are read."""
    source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
    EVERYTHING.check_inputs(Path(recipe.output_dir), [source.folder, source.root.folder, Path(recipe.dataset)])
    check_head_is_known(source)
    model = meta_model(source, policy=recipe.trains_policy)
    refuse_if_required(recipe.packing, why_not_packed(model, recipe.max_length))
    _check_trained_parts(recipe, source, model)
    if source.adapter:
        _check_adapter(recipe, source, model)
    return source


def _check_trained_parts(recipe: Recipe, source: ModelSource, model: Any) -> None:
    layers = len(text_layers(model))
    if (recipe.trained_layers or 0) > layers:
        raise UserError(f"`trained_layers` is {recipe.trained_layers}, and the model has {layers} layers. Lower it.")
    for ending in recipe.lora_target_parameters or ():
        if not any(name.endswith(ending) for name, _ in model.named_parameters()):
            raise UserError(f"`lora_target_parameters` names `{ending}`, which {source.root.name} lacks. Correct it.")
    frozen = frozen_parameters(model, recipe.trained_layers)
    for ending in recipe.lora_modules_to_save or ():
        modules = [module for name, module in model.named_modules() if name.endswith(ending)]
        if recipe.trains_policy and "lm_head" in ending:
            raise UserError("`lm_head` would not train beside an adapter. Take it out of `lora_modules_to_save`.")
        if not modules:
            raise UserError(f"`lora_modules_to_save` names `{ending}`, which {source.root.name} lacks. Correct it.")
        is_frozen = all(frozen.issuperset(module.parameters()) for module in modules)
        if is_frozen and recipe.trained_layers and not source.adapter:
            raise UserError(f"`lora_modules_to_save` names `{ending}`, which `trained_layers` freezes. Remove one.")


def _check_adapter(recipe: Recipe, source: ModelSource, model: Any) -> None:
    """With `use_peft` the adapter goes on training, so the recipe must describe it. Otherwise it is merged."""
    adapter = source.adapter or {}
    export = EXPORT_FIRST.format(source.name)
    if not source.has_head:
        raise UserError(f"{source.name} is a language model's adapter. {export}.")
    if source.foreign_head:
        raise UserError(f"{source.name} keeps its head outside its adapter. {export}.")
    if resized_vocabulary(source, load_adapter_weights(source)):
        raise UserError(f"{source.name} has added tokens, which its base lacks. {export}.")
    if source.metadata.quantization != recipe.quantization:
        raise UserError(f"{source.name} was trained with other quantisation settings. {export}, or match them.")
    if not recipe.use_peft:
        return
    for key, saved in _LORA_KEYS.items():
        if getattr(recipe, key) != adapter.get(saved, False):
            raise UserError(f"The adapter {source.name} has `{key}: {adapter.get(saved)}`. {export}, or match it.")
    saved_targets = lora_targets(model, adapter.get("target_modules") or "all-linear")
    wanted = [lora_targets(model, recipe.lora_target_modules, layers) for layers in (None, recipe.trained_layers)]
    same_extras = set(recipe.lora_modules_to_save or ()) <= set(adapter.get("modules_to_save") or ())
    if saved_targets not in wanted or not same_extras:
        raise UserError(f"The adapter {source.name} trains other layers than the recipe names. {export}, or match it.")


def preflight(run: Run, folder: RunFolder, subject: str) -> None:
    """Refuse a run that cannot work here, with all of its problems in one message."""
    plan = run.plan
    problems = [*folder.problems(run.record["identity"]), *plan_problems(run.method, plan)]
    if isinstance(plan.backend, Zero) and not find_spec("deepspeed"):
        problems.append(f'{plan.backend} needs DeepSpeed: run `pip install ".[deepspeed]"`.')
    if not wants_cpu(plan.recipe.use_cpu):
        problems += [f"{problem} To train on the CPU, set `use_cpu: true`." for problem in gpu_problems()]
    if not plan.recipe.skip_plan and plan.backend.has_memory_model and not folder.is_finished:
        shortfalls = [does_not_fit(plan)] if plan.shortfalls else []
        shortfalls += disk_problems([plan], folder.path)
        if shortfalls:
            problems.append("\n    ".join([*shortfalls, SKIP_PLAN]))
    raise_together(problems, subject)


def check_pipeline(recipes: list[Recipe], output: Path) -> None:
    """Refuse now the missing data, or the lack of disk, that would stop a later run of a pipeline."""
    for recipe in recipes:
        read_manifest(Path(recipe.dataset))
    if not recipes[0].skip_plan:
        source = find_base_model(recipes[0])
        plans = [make_plan(recipe, source, supposed_hardware(None, 8, None, None, None)) for recipe in recipes]
        if problems := list(disk_problems(plans, output)):
            raise UserError("\n    ".join([*problems, SKIP_PLAN]))


def plan_problems(method: Method, plan: Plan) -> Iterator[str]:
    """Yield what `train` and `plan` both refuse, apart from a lack of memory or disk."""
    recipe, hardware = plan.recipe, plan.hardware
    yield from plan.backend.problems(recipe, hardware)
    yield from _missing_packages(plan)
    if plan.source.adapter and plan.backend.shards_weights and not recipe.use_peft:
        name = plan.source.name
        yield f"{name} is an adapter, which cannot be merged while it is sharded. {EXPORT_FIRST.format(name)}."
    examples = len(plan.inputs.splits["train"].examples) if plan.inputs else math.inf
    if recipe.workload.drops_last_step and examples < recipe.global_batch_size:
        yield f"There are {examples} rows to train on, which is less than a step. Lower `global_batch_size`."
    if plan.inputs:
        yield from method.launch_problems(plan, plan.inputs)
    if plan.precision.bf16 and hardware.has_gpus and not hardware.bf16:
        yield "This GPU has no bf16, which came with Ampere. Set `bf16: false`, which takes about twice the memory."
    slow_save = plan.memory.checkpoint / min(DISK_BYTES_A_SECOND)
    if hardware.ranks > 1 and plan.timeout < slow_save:
        yield (
            f"`ddp_timeout` is {plan.timeout:,} s, and ranks may wait {slow_save:,.0f} s for one checkpoint to be "
            "written. Set `ddp_timeout: null`, which chooses a time-out that suits it."
        )


def _missing_packages(plan: Plan) -> Iterator[str]:
    setting = plan.recipe.report_to or []
    trackers = ({setting} if isinstance(setting, str) else set(setting)) - {"none", "all"}
    available = get_available_reporting_integrations() if trackers else []
    choices = " or ".join(["none", *available])
    for name in sorted(trackers - set(available)):
        yield f"`report_to` names `{name}`, which is not installed. Install it, or use {choices}."
    if plan.recipe.quantized and not find_spec("bitsandbytes"):
        yield 'Quantisation needs bitsandbytes: run `pip install ".[quantization]"`.'


def notices(method: Method, plan: Plan) -> Iterator[str]:
    """Yield what a user might not expect, such as frozen experts, or parts of the data that the model never sees."""
    recipe = plan.recipe
    yield from _tuning_notices(plan)
    if plan.inputs is None:
        return
    if compiles(plan) and recipe.torch_compile == "auto":
        yield "The run is long enough to repay `torch_compile`, so its first step takes about a minute longer."
    if plan.steps and plan.steps <= recipe.warmup_steps:
        yield "The whole run lies within `warmup_steps`, and its first step has a learning rate of 0. Lower that key."
    if plan.steps and plan.steps < FEW_STEPS and recipe.max_steps <= 0:
        yield (
            f"The run has fewer than {FEW_STEPS} optimiser steps, so the model will learn little. "
            f"Lower `global_batch_size` from {recipe.global_batch_size}, or raise `num_train_epochs`."
        )
    for name, split in plan.inputs.splits.items():
        yield from describe_dropped_parts(split.dropped_parts, f"rows of the {name} split", TRAINING_FIX)
    yield from method.notices(plan, plan.inputs)
    if not recipe.trains_policy:
        yield from _head_notices(method, plan, plan.inputs)


def _head_notices(method: Method, plan: Plan, inputs: Inputs) -> Iterator[str]:
    recipe, source = plan.recipe, plan.source
    if method.keeps_head(source) and recipe.head_init_std is not None:
        yield f"`head_init_std` has no effect, since the run keeps the head of {source.name}."
    stored = load_tokenizer(source, recipe.chat_template_path) if source.has_head else None
    if not method.keeps_head(source):
        yield f"The run trains a new reward head{', in place of the existing one' if source.has_head else ''}."
    elif source.foreign_head:
        yield f"It starts from {source.foreign_head}'s head, without any bias, which adds the same to every reward."
    elif skips_last_token(source, stored) and inputs.tokenizer.pad_token_id != pad_id(source, stored):
        yield (
            f"The pad token of {source.name} is also its end-of-turn token, so Transformers takes its reward from the "
            f"token before. This run pads with {inputs.tokenizer.pad_token} and reads the last token, so it starts "
            "from other rewards."
        )


def _tuning_notices(plan: Plan) -> Iterator[str]:
    recipe, shape = plan.recipe, plan.shape
    if not recipe.use_peft:
        return
    yield f"LoRA adapts {', '.join(shape.adapted)}."
    rate = recipe.learning_rate
    if 0 < rate < LOWEST_LORA_RATE and not recipe.trains_policy:
        yield f"warning: `learning_rate: {rate:g}` is a full model's. LoRA learns little at it; try {LORA_RATE:g}."
    adapted = {target.rpartition(".")[2] for target in recipe.lora_target_parameters or ()}
    frozen = [name for name in shape.experts if name.rpartition(".")[2] not in adapted]
    if frozen:
        share = sum(shape.experts[name] for name in frozen) / shape.parameters
        yield (
            f"{share:.0%} of the model is in fused experts, and stays frozen. To adapt those too, set "
            f"`lora_target_parameters: [{', '.join(shape.experts)}]`."
        )
    if recipe.quantized and shape.experts:
        size = gib(sum(shape.experts.values()) * plan.precision.weight_bytes)
        yield f"bitsandbytes quantises only linear layers, so the fused experts ({size}) stay unquantised."
