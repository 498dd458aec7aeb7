"""The model that a recipe trains: its weights, its head and its adapter."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import set_seed

from reward_recipes.errors import UserError
from reward_recipes.models.head import head_modules, install_head, read_head
from reward_recipes.models.loading import attach_trained_head, load_classifier, load_policy, parse_dtype
from reward_recipes.models.lora import frozen_parameters, lora_targets
from reward_recipes.models.source import ModelSource
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.templates import mark_second_segment
from reward_recipes.training.method import Method
from reward_recipes.training.speedups import speed_up


def load_trainable(method: Method, plan: Plan, tokenizer: Any, device: torch.device) -> Any:
    """Load the weights, give the model its head and any adapter, and freeze what is not trained."""
    recipe, source = plan.recipe, plan.source
    trained_dtype = parse_dtype(plan.precision.trained)
    model, missing = _load_weights(plan, device)
    model.config.get_text_config().pad_token_id = model.config.pad_token_id = tokenizer.pad_token_id
    model.name_or_path = source.root.lasting_name  # PEFT records it, and a relative name would tie it to this folder
    mark_second_segment(model, tokenizer)
    if recipe.disable_dropout:
        _disable_dropout(model)

    set_seed(recipe.seed)
    head_parts = [] if recipe.trains_policy else head_modules(model)  # these train in full beside an adapter
    if method.keeps_head(source):
        # This loads the source's adapter too. Several outputs become one, unless the recipe predicts several.
        model = attach_trained_head(model, missing, source, trained_dtype, fold_outputs=not method.head_labels)
    elif not recipe.trains_policy:
        head_parts += _new_modules(model, missing, source)
        head = method.initial_head(source, tokenizer)
        install_head(model, head or _new_head(model, len(method.head_labels) or 1, recipe.head_init_std), trained_dtype)

    if source.adapter and not recipe.use_peft:
        model = model.merge_and_unload().requires_grad_(True)
    elif recipe.use_peft and not source.adapter:
        config, is_fp32 = _lora_config(recipe, model, head_parts), trained_dtype == torch.float32
        model = get_peft_model(model, config, autocast_adapter_dtype=is_fp32, revision=source.root.revision)
    _prepare_trained_parameters(model, recipe, trained_dtype)
    speed_up(model, plan, device)
    return model


def _load_weights(plan: Plan, device: torch.device) -> tuple[Any, set[str]]:
    """Return the model, and the names of the tensors that its files lacked."""
    recipe, dtype = plan.recipe, parse_dtype(plan.precision.weights)
    quantization = recipe.quantization
    if quantization and recipe.load_in_4bit and plan.backend.shards_weights:
        quantization |= {"bnb_4bit_quant_storage": dtype}  # only floating-point tensors can be sharded
    options: dict[str, Any] = {"trains": True}
    if recipe.attn_implementation:
        options["attn_implementation"] = recipe.attn_implementation
    if not plan.backend.shards_weights:
        options["device_map"] = {"": device}
    if recipe.trains_policy:
        return load_policy(plan.source, dtype, quantization, **options), set()
    return load_classifier(plan.source, dtype, quantization, **options)


def _new_head(model: Any, outputs: int, std: float | None) -> dict[str, torch.Tensor]:
    """Draw it as Transformers would, but here, so that it is the same however the model is sharded."""
    template = read_head(model)
    if std is None:
        std = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    head = {"weight": torch.empty(outputs, template["weight"].shape[1]).normal_(0, std)}
    return head | ({"bias": torch.zeros(outputs)} if "bias" in template else {})


def _new_modules(model: Any, missing: set[str], source: ModelSource) -> list[str]:
    """Return the parts of the backbone that its files lack. Only a pooler, which belongs with the head, may be new."""
    lacking = sorted(name for name in missing if name.partition(".")[0] not in head_modules(model))
    others = [name for name in lacking if "pooler" not in name]
    if others:
        raise UserError(f"{source.name} lacks {others[0]}, which would be random. Name a complete pretrained model.")
    return sorted({name.rpartition(".")[0] for name in lacking})


def _lora_config(recipe: Recipe, model: Any, head_parts: list[str]) -> LoraConfig:
    saved = [*head_parts, *(recipe.lora_modules_to_save or ())]
    targets = lora_targets(model, recipe.lora_target_modules, recipe.trained_layers)
    settings = recipe.lora_settings
    if recipe.trained_layers and recipe.lora_target_parameters:
        frozen = frozen_parameters(model, recipe.trained_layers)
        names = [name for name, parameter in model.named_parameters() if parameter not in frozen]
        settings["target_parameters"] = [name for name in names if name.endswith(tuple(recipe.lora_target_parameters))]
    return LoraConfig(
        task_type=recipe.task_type,
        target_modules=[name for name in targets if name not in saved],
        modules_to_save=saved or None,
        **settings,
    )


def _prepare_trained_parameters(model: Any, recipe: Recipe, dtype: torch.dtype) -> None:
    """Freeze what is not trained, and put the rest into `dtype`."""
    for parameter in frozen_parameters(model, recipe.trained_layers):
        parameter.requires_grad_(False)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if hasattr(module, "lora_dropout"):  # a loaded adapter brings its own
            for name in module.lora_dropout:
                module.lora_dropout[name] = torch.nn.Dropout(recipe.lora_dropout)


def _disable_dropout(model: Any) -> None:
    """Turn off all dropout. Attention's is a number on its module, not a layer, so TRL's switch misses it."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)
