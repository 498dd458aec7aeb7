"""Whether a run may start from a model: what would change its rewards unseen is refused."""

from pathlib import Path
from typing import Any

from reward_recipes.errors import UserError
from reward_recipes.models.adapters import load_adapter_weights, resized_vocabulary
from reward_recipes.models.foreign import check_head_is_known
from reward_recipes.models.loading import meta_model
from reward_recipes.models.lora import frozen_parameters, lora_targets, text_layers
from reward_recipes.models.source import ModelSource, find_model
from reward_recipes.packing.check import refuse_if_required, why_not_packed
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.training.saving.run_folder import EVERYTHING

_LORA_KEYS = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}


def find_base_model(recipe: Recipe) -> ModelSource:
    """Return the model that the recipe starts from. No full weights are read."""
    source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
    EVERYTHING.check_inputs(Path(recipe.output_dir), [source.folder, source.root.folder, Path(recipe.dataset)])
    check_head_is_known(source)
    model = meta_model(source, policy=recipe.trains_policy)
    refuse_if_required(recipe.packing, why_not_packed(model, recipe.max_length))
    _check_named_parts(recipe, source, model)
    if recipe.trained_layers:
        _check_trained_layers(recipe, source, model)
    if source.adapter:
        _check_adapter(recipe, source, model)
    return source


def export_first(source: ModelSource) -> str:
    return f"Run `reward-recipes export {source.name} --out DIR` and start from that"


def _check_named_parts(recipe: Recipe, source: ModelSource, model: Any) -> None:
    if recipe.trains_policy and any("lm_head" in name for name in recipe.lora_modules_to_save or ()):
        raise UserError("`lm_head` would not train: TRL reads past its wrapper. Take it out of `lora_modules_to_save`.")
    parts = {"lora_modules_to_save": model.named_modules(), "lora_target_parameters": model.named_parameters()}
    for key, named in parts.items():
        names = [name for name, _ in named]
        for ending in getattr(recipe, key) or ():
            if not any(name.endswith(ending) for name in names):
                raise UserError(f"`{key}` names `{ending}`, which {source.root.name} does not have. Correct it.")


def _check_trained_layers(recipe: Recipe, source: ModelSource, model: Any) -> None:
    layers = len(text_layers(model))
    if (recipe.trained_layers or 0) > layers:
        raise UserError(
            f"`trained_layers` is {recipe.trained_layers}, and {source.name} has {layers} layers that can be trained "
            "apart. Lower it, or remove it."
        )
    frozen = frozen_parameters(model, recipe.trained_layers)
    for ending in recipe.lora_modules_to_save or ():
        modules = [module for name, module in model.named_modules() if name.endswith(ending)]
        if not source.adapter and all(frozen.issuperset(module.parameters()) for module in modules):
            raise UserError(f"`lora_modules_to_save` names `{ending}`, which `trained_layers` freezes. Remove one.")


def _check_adapter(recipe: Recipe, source: ModelSource, model: Any) -> None:
    """With `use_peft` the adapter goes on training, so the recipe must describe it. Otherwise it is merged."""
    adapter, export = source.adapter or {}, export_first(source)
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
