"""A model's tensors, read one at a time, with any adapter merged and the head's outputs folded into one."""

import warnings
from functools import lru_cache
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from transformers.core_model_loading import revert_weight_conversion

from reward_recipes.errors import UserError
from reward_recipes.models import adapters
from reward_recipes.models.adapters import TRAINED_TOKENS, Tensors
from reward_recipes.models.classifiers import is_text_only, text_name
from reward_recipes.models.foreign import missing_tensors
from reward_recipes.models.head import fold, head_modules, head_name
from reward_recipes.models.loading import DEQUANTIZED, meta_model, read_trained_head, stored_quantization, with_head
from reward_recipes.models.source import ModelSource, RewardModelMetadata
from reward_recipes.models.weight_files import StoredTensor
from reward_recipes.tokens.encoding import load_tokenizer

_MERGE_WITH_PEFT = "Merge it with PEFT's `merge_and_unload`, and export that."


class Weights:
    """Tensors go by their names in the base's files, which Transformers may change as it loads them.

    Attributes:
        stored: The base's tensors that belong in the result.
        saved: The tensors of any adapter, and those of the one-output head, by their names in the model.
        replaced: Those of them that replace a whole tensor.
        lora: For each tensor that LoRA changes, the model's name for it and PEFT's layer.
        shapes: The shape of every tensor of the result.
    """

    def __init__(self, source: ModelSource, chat_template: str | None = None) -> None:
        self.source = source
        self.is_policy = not source.has_head
        self.model = meta_model(source, self.is_policy)
        self.tokenizer = load_tokenizer(source, chat_template)
        self.stored = self._stored_tensors()
        self._by_key = {self.key(name): name for name in self.stored}
        self._changes = lru_cache(2)(self._lora_changes)  # a layer's two fused tensors alternate on disk

        self.saved = adapters.load_adapter_weights(source)
        self.head = set() if self.is_policy else self._read_head()
        self.vocabulary = adapters.resized_vocabulary(source, self.saved)
        self.lora = self._lora_layers() if source.adapter else {}
        self.replaced = self._replaced_tensors()
        self.quantized = self._quantized_layers()
        self.shapes = {name: list(tensor.shape) for name, tensor in (self.stored | self.replaced).items()}
        self._check_is_complete()

    def key(self, name: str) -> str:
        """Return a name that is the same for a tensor on disk, in a language model and in a classifier."""
        prefixes = ("model", "backbone", "language_model", self.model.base_model_prefix)
        return ".".join(part for part in name.split(".") if part not in prefixes)

    def merged(self, name: str) -> torch.Tensor:
        """Return a tensor as the trained model has it. One that an adapter changes is in fp32."""
        base = self.replaced[name] if name in self.replaced else self.stored[name].read()
        if name in self.quantized and name not in self.replaced:
            base = _requantised(base, self.source.metadata)
        if name not in self.lora:
            return base
        parameter, layer = self.lora[name]
        change = self._changes(parameter, layer)[name]
        magnitude = self.saved.get(f"{parameter.removesuffix('.weight')}.lora_magnitude_vector")
        if getattr(layer, "fan_in_fan_out", False):
            return adapters.add_lora(base.T, change.T, magnitude).T
        return adapters.add_lora(base, change, magnitude)

    def _stored_tensors(self) -> dict[str, StoredTensor]:
        root = self.source.root
        tensors = {name: tensor for name, tensor in root.tensors.items() if name not in root.head.parts}
        if self.is_policy:
            return tensors
        tensors = {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}
        if not is_text_only(self.source):
            return tensors
        renamed = {text_name(name, self.model.base_model_prefix): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in renamed.items() if name}

    def _read_head(self) -> set[str]:
        """Put the head among the saved tensors, with its outputs folded into one, and return its tensors' names."""
        prefix = f"{head_name(self.model)}."
        base = {part: self.stored[prefix + part].read() for part in ("weight", "bias") if prefix + part in self.stored}
        head = read_trained_head(self.source, self.model, self.saved, base)
        self.saved = with_head(self.saved, self.model, fold(head, self.source.metadata.weights or [1.0]))
        return {prefix + part for part in head}

    def _lora_layers(self) -> dict[str, tuple[str, Any]]:
        """Have PEFT adapt a model without weights, and give its layers their saved factors."""
        self._check_can_merge()
        model = meta_model(self.source, self.is_policy)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            adapters.wrap_in_adapter(model, self.source, self.saved, "CAUSAL_LM" if self.is_policy else "SEQ_CLS")
        layers: dict[str, tuple[str, Any]] = {}
        for path, layer in model.named_modules():
            if not isinstance(layer, LoraLayer):
                continue
            for factor in ("lora_A", "lora_B"):
                weight = self.saved[f"{path}.{factor}.weight"].float()
                getattr(layer, factor)["default"].weight = torch.nn.Parameter(weight, requires_grad=False)
            parameter = f"{path}.weight"
            if isinstance(layer, ParamWrapper):
                parameter = f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
                vars(layer)["get_param"] = lambda: torch.empty(0)  # or PEFT would move the change to the meta device
            layers |= dict.fromkeys(self._on_disk(parameter), (parameter, layer))
        return layers

    def _lora_changes(self, parameter: str, layer: Any) -> Tensors:
        return self._on_disk(parameter, layer.get_delta_weight("default"))

    def _check_can_merge(self) -> None:
        source = self.source
        adapter = source.adapter or {}
        if (method := stored_quantization(source.root)) in (*DEQUANTIZED, "bitsandbytes", "gptq", "awq"):
            raise UserError(
                f"{source.root.name} is stored in {method}, which an adapter cannot be merged into. Use {source.name} "
                "as it is, with `score`, `eval` or `serve`, or train on a bf16 copy of the base."
            )
        unusual = [] if adapter.get("peft_type") == "LORA" else [str(adapter.get("peft_type"))]
        unusual += [key for key in ("lora_bias", "layer_replication", "alora_invocation_tokens") if adapter.get(key)]
        unusual += [name for name in self.saved if "lora_embedding" in name]
        if adapter.get("init_lora_weights", True) not in (True, False, "gaussian"):
            unusual.append("init_lora_weights")
        if unusual:
            raise UserError(f"{source.name} uses {unusual[0]}, which cannot be merged here. {_MERGE_WITH_PEFT}")

    def _check_is_complete(self) -> None:
        """Refuse files that lack one of the model's matrices, which whoever loads the result would get at random."""
        if stored_quantization(self.source.root):
            return  # each format has names of its own
        present = {self.key(name) for name in self.shapes}
        matrices = {name: value for name, value in self.model.named_parameters() if value.ndim > 1}
        unmatched = {name: value for name, value in matrices.items() if self.key(name) not in present}
        on_disk = revert_weight_conversion(self.model, unmatched)
        absent = [name for name in on_disk if self.key(name) not in present and not name.endswith("lm_head.weight")]
        if absent:
            raise missing_tensors(self.source, absent, head_modules(self.model))

    def _replaced_tensors(self) -> Tensors:
        replaced = {}
        for name, value in self.saved.items():
            plain = name.replace(".token_adapter", "").replace(".base_layer", "")
            is_whole = ".lora_" not in name and not name.endswith(TRAINED_TOKENS)
            if is_whole and (self.is_policy or "lm_head" not in name):
                replaced[self._by_key.get(self.key(plain), plain)] = value
        for layer in [name.removesuffix(TRAINED_TOKENS) for name in self.saved if name.endswith(TRAINED_TOKENS)]:
            if "lm_head" not in layer:
                (name,) = self._on_disk(f"{layer}.weight")
                base = replaced[name] if name in replaced else self.stored[name].read()
                table = replaced[name] = torch.zeros(self.vocabulary or len(base), base.shape[1])
                table[: len(base)] = base
                table[adapters.trained_token_ids(self.source, layer)] = self.saved[layer + TRAINED_TOKENS].float()
        return replaced

    def _quantized_layers(self) -> set[str]:
        if not self.source.metadata.quantization:
            return set()
        modules = self.model.base_model.named_modules(prefix=self.model.base_model_prefix)
        linear = [path for path, module in modules if isinstance(module, torch.nn.Linear)]
        return {name for path in linear for name in self._on_disk(f"{path}.weight")}

    def _on_disk(self, parameter: str, value: torch.Tensor | None = None) -> Tensors:
        """Name a parameter, or a `value` for it, as the files do. There, each expert often has a tensor of its own."""
        parts = {parameter: self.model.get_parameter(parameter) if value is None else value}
        if self.key(parameter) not in self._by_key:
            parts = revert_weight_conversion(self.model, parts)
        if not all(self.key(name) in self._by_key for name in parts):
            raise UserError(f"{self.source.root.name} stores no tensor for {parameter}. {_MERGE_WITH_PEFT}")
        return {self._by_key[self.key(name)]: part for name, part in parts.items()}


def _requantised(weight: torch.Tensor, metadata: RewardModelMetadata) -> torch.Tensor:
    """Return the weight as QLoRA's base held it during training: rounded to 4 or 8 bits."""
    from bitsandbytes import functional

    settings = metadata.quantization or {}
    weight = weight.to("cuda" if torch.cuda.is_available() else "cpu", getattr(torch, metadata.base_dtype or "float32"))
    if settings.get("load_in_8bit"):
        rows, scales, _ = functional.int8_vectorwise_quant(weight.half())
        return functional.int8_vectorwise_dequant(rows, scales).cpu()
    is_nested = settings["bnb_4bit_use_double_quant"]
    packed, state = functional.quantize_4bit(
        weight.float(), quant_type=settings["bnb_4bit_quant_type"], compress_statistics=is_nested
    )
    return functional.dequantize_4bit(packed, state).cpu()
