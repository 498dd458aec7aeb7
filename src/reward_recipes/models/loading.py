"""Load weights into a classifier or a language model. A head is never left random by accident."""

import copy
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from reward_recipes import compat
from reward_recipes.errors import UserError, first_line
from reward_recipes.models.adapters import (
    Tensors,
    adapter_misfit,
    add_lora,
    attach_adapter,
    load_adapter_weights,
    lora_scale,
)
from reward_recipes.models.classifiers import (
    TEXT_PREFIX,
    classifier_class,
    classifier_config,
    has_remote_code,
    is_text_only,
)
from reward_recipes.models.foreign import SCORED, missing_tensors, read_foreign_head
from reward_recipes.models.head import OPENRLHF_KEYS, HeadKind, fold, head_modules, head_name, install_head, read_head
from reward_recipes.models.source import ModelSource, is_decoder

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DEQUANTIZED: dict[str | None, Any] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
"""Formats that publishers ship and that have no backward pass, so that training loads them at full precision."""


def stored_quantization(source: ModelSource) -> str | None:
    return (getattr(source.config, "quantization_config", None) or {}).get("quant_method")


def parse_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise UserError(f"`{name}` is not a dtype. Use auto, {', '.join(DTYPES)}.")
    return DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def uses_hub_kernels() -> bool:
    """Whether the user asked for them. By default Transformers downloads some on a GPU, which fails when offline."""
    return "USE_HUB_KERNELS" in os.environ


def meta_model(source: ModelSource, policy: bool = False) -> Any:
    """Return the classifier, or the language model, on the meta device: names and shapes, and no memory."""
    with torch.device("meta"):
        return untrained_model(source, policy)


def count_parameters(model: Any) -> tuple[int, int]:
    """Return the number of all its parameters, and of those in the linear layers, which quantisation shrinks."""
    linear = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    return model.num_parameters(), sum(layer.weight.numel() for layer in linear)


def weight_bytes(parameters: int, linear: int, itemsize: float, quantization: dict[str, Any] | None) -> float:
    """Return the memory that a model's weights take, from `count_parameters` and the size of their dtype."""
    if not quantization:
        return parameters * itemsize
    linear_bytes = 1.0
    if quantization.get("load_in_4bit"):  # each 64 weights share a scale of 4 bytes, or of 1 if that is quantised too
        linear_bytes = 0.5 + (1 if quantization.get("bnb_4bit_use_double_quant") else 4) / 64
    return linear * linear_bytes + (parameters - linear) * itemsize


def untrained_model(source: ModelSource, policy: bool, **options: Any) -> Any:
    if policy:
        check_is_policy(source)
    model_class = AutoModelForCausalLM if policy else classifier_class(source)
    config = copy.deepcopy(source.config) if policy else classifier_config(source)
    config.num_labels = 1
    try:
        with compat.without_zero3():
            return model_class.from_config(config, trust_remote_code=source.trust_remote_code, **options)
    except ValueError as error:
        raise UserError(f"Transformers cannot build {source.name}: {first_line(error)}") from None


def load_pretrained(
    auto_class: Any,
    source: ModelSource,
    dtype: torch.dtype,
    quantization: dict[str, Any] | None,
    trains: bool = False,
    **options: Any,
) -> tuple[Any, set[str]]:
    """Return the model with the full weights, and the names of the tensors that its files lacked."""
    root = source.root
    method = stored_quantization(root)
    if method in DEQUANTIZED and quantization:
        raise UserError(f"{root.name} is stored in {method}, which bitsandbytes cannot load. Leave 4 or 8 bits out.")
    if (trains or source.adapter) and method in DEQUANTIZED:
        options["quantization_config"] = DEQUANTIZED[method](dequantize=True)
    if quantization:
        if not find_spec("bitsandbytes"):
            raise UserError('Loading in 4 or 8 bits needs bitsandbytes: run `pip install ".[quantization]"`.')
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it logs a cast at every 8-bit product
        warnings.filterwarnings("ignore", "MatMul8bitLt: inputs will be cast")
        options["quantization_config"] = BitsAndBytesConfig(**quantization, bnb_4bit_compute_dtype=dtype)
    if not uses_hub_kernels():
        options["use_kernels"] = False
    # Reading the tensors' names fetches the files one by one, which needs no listing, and refuses damaged ones.
    if wrapped := {f"^{re.escape(tensor.name)}$": name for name, tensor in root.tensors.items() if name != tensor.name}:
        options["key_mapping"] = wrapped | options.get("key_mapping", {})
    options |= {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True, **root.hub_options}
    try:
        with quietly():
            model, report = auto_class.from_pretrained(root.name, **options)
    except (OSError, SafetensorError, ImportError, ValueError) as error:
        raise UserError(f"Cannot load {root.name}: {error}") from None
    for name, stored, expected in report["mismatched_keys"]:
        raise UserError(
            f"{root.name} stores {name} with the shape {list(stored)}, and its config.json asks for {list(expected)}. "
            "Copy both again from the same save."
        )
    if "key_mapping" in options:
        compat.forget_key_mapping(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError(f"{root.name} does not fit the GPUs here. Use more, --dtype bfloat16 or --load-in-4bit.")
    for module in model.modules():
        # On some CPUs bitsandbytes repacks 4-bit weights at the first evaluation, after which they cannot be trained.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if has_remote_code(model):
        _restore_unsaved_buffers(model, source, auto_class is AutoModelForCausalLM, dtype)
    model.config.use_cache = False
    return model, set(report["missing_keys"])


def _restore_unsaved_buffers(model: Any, source: ModelSource, policy: bool, dtype: torch.dtype) -> None:
    """Give buffers with `persistent=False` the values that the model's own code makes when it builds the model.

    Transformers builds a model on the meta device, and afterwards fills such buffers only in its own classes.
    """
    saved = model.state_dict().keys()
    unsaved = {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    if not unsaved:
        return
    with init_empty_weights(include_buffers=False):
        first, second = (dict(untrained_model(source, policy, dtype=dtype).named_buffers()) for _ in range(2))
    for name in unsaved.keys() & first.keys():  # quantisation may add buffers, and fills them itself
        if first[name].is_meta or not torch.equal(first[name].nan_to_num(), second[name].nan_to_num()):
            raise UserError(
                f"{source.name} does not store its buffer {name}, and its code does not give the same values each "
                "time. Register that buffer with `persistent=True`, and save the trained model again."
            )
        unsaved[name].copy_(first[name])


def load_classifier(
    source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None, **options: Any
) -> tuple[Any, set[str]]:
    if quantization:
        quantization = {**quantization, "llm_int8_skip_modules": head_modules(meta_model(source))}
    config = options.setdefault("config", classifier_config(source))
    if stored_head := source.root.tensors.get("score.weight"):
        config.num_labels = stored_head.shape[0]
    elif source.root.head.kind not in (HeadKind.CLASSIFIER, HeadKind.OWN_CODE):
        config.num_labels = 1
    if is_text_only(source):
        options["key_mapping"] = {TEXT_PREFIX: f"{meta_model(source).base_model_prefix}."}
    model, missing = load_pretrained(classifier_class(source), source, dtype, quantization, **options)
    forget_openrlhf(model.config)
    return model, missing


def forget_openrlhf(config: Any) -> None:
    """Remove OpenRLHF's keys, so that a model which is made from one of its models is not taken for one."""
    if any(key in vars(config) for key in OPENRLHF_KEYS):
        for key in (*OPENRLHF_KEYS, "mean", "std"):
            vars(config).pop(key, None)


def check_is_policy(source: ModelSource) -> None:
    if source.has_head or not is_decoder(source.config):
        raise UserError(f"{source.name} is not a language model. Name one that writes text, such as a chat model.")


def load_policy(source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None, **options: Any) -> Any:
    """Return a language model, with its adapter if it has one."""
    check_is_policy(source)
    model, missing = load_pretrained(AutoModelForCausalLM, source, dtype, quantization, **options)
    if missing:
        raise UserError(f"{source.name} lacks {min(missing)}, which would be random. Name a complete language model.")
    return attach_adapter(model, source, load_adapter_weights(source), "CAUSAL_LM") if source.adapter else model


def attach_trained_head(
    model: Any, missing: set[str], source: ModelSource, dtype: torch.dtype = torch.float32, fold_outputs: bool = False
) -> Any:
    """Finish loading a reward model: its head, without another program's bias, and its adapter if it has one."""
    saved = load_adapter_weights(source)
    if absent := missing - saved.keys() - ({f"{head_name(model)}.weight"} if source.foreign_head else set()):
        raise missing_tensors(source, absent, head_modules(model))
    head = read_trained_head(source, model, saved, base=read_head(model))
    if fold_outputs and source.metadata.weights:
        head = fold(head, source.metadata.weights)
    install_head(model, head, dtype)
    if not source.adapter:
        return model
    return attach_adapter(model, source, with_head(saved, model, head), "SEQ_CLS", fp32=dtype == torch.float32)


def with_head(saved: Tensors, model: Any, head: Tensors) -> Tensors:
    """Return an adapter's tensors, with `head` in place of whatever it has for that layer."""
    prefix = f"{head_name(model)}."
    others = {name: value for name, value in saved.items() if not name.startswith(prefix)}
    return others | {prefix + name: value for name, value in head.items()}


def read_trained_head(source: ModelSource, model: Any, saved: Tensors, base: Tensors) -> Tensors:
    """Return the `weight` and any `bias` of the layer that gives the rewards, wherever the source keeps them.

    `saved` has the tensors of any adapter, and `base` that layer's as far as the full weights have them.
    """
    layer = head_name(model)
    adapted = {name.removeprefix(f"{layer}."): value for name, value in saved.items() if name.startswith(f"{layer}.")}
    if source.foreign_head:
        base = {}
        adapted["weight"] = read_foreign_head(source)["weight"]
    head = base | {name: adapted[name] for name in ("weight", "bias") if name in adapted}
    if "weight" not in head:
        raise missing_tensors(source, [f"{layer}.weight"], head_modules(model))
    if "lora_A.weight" in adapted:
        change = lora_scale(source, layer) * adapted["lora_B.weight"].float() @ adapted["lora_A.weight"].float()
        head["weight"] = add_lora(head["weight"], change, adapted.get("lora_magnitude_vector"))
    outputs, width = head["weight"].shape
    expected = model.get_submodule(layer).in_features
    if width != expected:
        reason = f"Its head takes {width} features, and the backbone gives {expected}"
        if source.adapter:
            raise adapter_misfit(source, reason)
        raise UserError(f"{source.name} holds parts of two models. {reason}. Copy them again from one save.")
    if outputs != max(len(source.metadata.weights), 1):
        raise UserError(
            f"{source.name} has {outputs} outputs and no weights that make one reward of them. "
            f"Use a one-output model, or one trained here with `method: regression`. {SCORED}"
        )
    return head


@contextmanager
def quietly() -> Iterator[None]:
    """Hide Transformers' progress bars, and its alarming report on a new head: the callers judge what is missing."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(verbosity)
