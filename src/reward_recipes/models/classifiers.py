"""Any language model's sequence classifier: Transformers' own class, or a generic one on the text backbone."""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, MODEL_MAPPING, AutoModelForSequenceClassification
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from reward_recipes import compat
from reward_recipes.errors import UserError
from reward_recipes.models.head import OUR_MODULE
from reward_recipes.models.source import ModelSource, is_decoder

TEXT_PREFIX = r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?(?!lm_head)"
"""How the language model's tensors begin in the files of a model that has a vision or audio tower too."""

_CODE = '''"""Transformers has no sequence-classification class for this model, so this is its generic one."""

from transformers.modeling_layers import GenericForSequenceClassification
from {config.__module__} import {config.__name__}
from {base.__module__} import {base.__name__}


class {name}(GenericForSequenceClassification, {base.__name__}):
    config_class = {config.__name__}
    base_model_prefix = "{prefix}"
    is_custom_code = classmethod(lambda cls: False)  # or Transformers would leave some buffers uninitialised
'''


def is_text_only(source: ModelSource) -> bool:
    """Whether the classifier leaves out towers that the source has. Transformers' own classes keep theirs."""
    return not _has_own_class(source.config) and source.config.get_text_config() is not source.config


def classifier_config(source: ModelSource) -> Any:
    """Return a copy of the config that the classifier is built from."""
    if not is_text_only(source):
        return copy.deepcopy(source.config)
    config = copy.deepcopy(source.config.get_text_config())
    config.dtype = config.dtype or source.config.dtype
    if quantization := getattr(source.config, "quantization_config", None):
        config.quantization_config = copy.deepcopy(quantization)
    return config


def classifier_class(source: ModelSource) -> Any:
    """Return a class with `from_pretrained` and `from_config`."""
    config = classifier_config(source)
    if _has_own_class(config):
        return AutoModelForSequenceClassification
    if type(config) not in MODEL_MAPPING or not is_decoder(source.config):
        raise UserError(
            f"{source.name} (type {config.model_type}) has no sequence-classification class, and no language model "
            "that Transformers can build alone and give a head. Choose another base model."
        )
    config_class: Any = type(config)
    return _generic_class(config_class)


def text_name(name: str, prefix: str) -> str | None:
    """Return a tensor's name in the text-only classifier whose backbone is `prefix`, or None if it is left out."""
    renamed, count = re.subn(TEXT_PREFIX, f"{prefix}.", name)
    return renamed if count else None


def has_remote_code(model: Any) -> bool:
    return type(model).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)


def write_model_code(model: Any, config: Any, folder: Path) -> None:
    """If the class of `model` is not Transformers', write it for `trust_remote_code`, and point `config` to it."""
    if has_remote_code(model):
        custom_object_save(model, folder)
        config.auto_map = {auto: name.rpartition("--")[2] for auto, name in config.auto_map.items()}  # less any repo
    generic = type(model)
    if generic.__module__ != __name__:
        return
    parts = {"config": generic.config_class, "base": generic.__bases__[1], "prefix": generic.base_model_prefix}
    (folder / f"{OUR_MODULE}.py").write_text(_CODE.format(name=generic.__name__, **parts), encoding="utf-8")
    config.auto_map = {"AutoModelForSequenceClassification": f"{OUR_MODULE}.{generic.__name__}"}


def _has_own_class(config: Any) -> bool:
    remote = (getattr(config, "auto_map", None) or {}).get("AutoModelForSequenceClassification", OUR_MODULE)
    # Loading an export with `trust_remote_code` registers its class, which is still not the family's own.
    known = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    return bool(known and not known.__module__.endswith(OUR_MODULE)) or not remote.startswith(OUR_MODULE)


@cache
def _generic_class(config_class: type) -> type:
    """Build the class that `_CODE` spells out."""
    backbone = MODEL_MAPPING[config_class]
    base = next(parent for parent in backbone.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    members = {"config_class": config_class, "base_model_prefix": backbone.base_model_prefix, "__module__": __name__}
    members |= compat.generic_class_members(backbone)
    # Transformers treats a class from outside its package as custom code, and then skips its checkpoint conversions.
    members["is_custom_code"] = classmethod(lambda cls: False)
    name = f"{backbone.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, base), members)
