"""A model's tensors, read one at a time, with any adapter merged and the head's outputs folded into one."""

import warnings
from functools import lru_cache
from typing import Any

import torch
from peft import PeftConfig, inject_adapter_in_model
from peft.tuners.lora import ParamWrapper
from transformers.core_model_loading import revert_weight_conversion

from reward_recipes.errors import UserError
from reward_recipes.models.adapters import (
    TRAINED_TOKENS,
    Tensors,
    load_adapter_weights,
    lora_scale,
    merge_lora,
    resized_vocabulary,
    trained_token_ids,
    wrap_in_adapter,
)
from reward_recipes.models.classifiers import is_text_only, text_name
from reward_recipes.models.foreign import missing_tensors, random_head
from reward_recipes.models.head import fold, head_modules, head_name
from reward_recipes.models.loading import DEQUANTIZED, meta_model, read_trained_head, stored_quantization
from reward_recipes.models.source import ModelSource, RewardModelMetadata
from reward_recipes.models.weight_files import StoredTensor
from reward_recipes.tokens.encoding import load_tokenizer

_MERGE_WITH_PEFT = "Merge it with PEFT's `merge_and_unload`, and export that."


class Weights:
    """Tensors go by their names in the base's files, which Transformers may change as it loads them.

    Attributes:
        stored: The base's tensors that belong in the result.
        replaced: Tensors that the adapter or the head brings in full.
        factors: Each adapted layer's B, already scaled, and A, in fp32.
        head: The names of the head's tensors.
        shapes: The shape of every tensor of the result.
    """

    def __init__(self, source: ModelSource, is_policy: bool = False, chat_template: str | None = None) -> None:
        if not source.has_head and not is_policy:
            raise random_head(source)
        self.source = source
        self.is_policy = is_policy
        self.model = meta_model(source, is_policy)
        self.tokenizer = load_tokenizer(source, chat_template)
        self.stored = self._stored_tensors()
        self._by_key = {self.key(name): name for name in self.stored}

        saved = load_adapter_weights(source) if source.adapter else {}
        self.vocabulary = resized_vocabulary(source, saved)
        head = {} if is_policy else self._read_head(saved)
        if head:
            saved = {name: value for name, value in saved.items() if not name.startswith(f"{head_name(self.model)}.")}
        if source.adapter:
            self._check_adapter(saved | head)
        self._read_adapter(saved)
        self.replaced |= head
        self.head = set(head)
        self.quantized = self._quantized_layers()
        self.shapes = {name: list(tensor.shape) for name, tensor in self.stored.items()}
        self.shapes |= {name: list(value.shape) for name, value in self.replaced.items()}
        self._check_is_complete()

    def key(self, name: str) -> str:
        """Return a name that is the same for a tensor on disk, in a language model and in a classifier."""
        prefixes = ("model", "backbone", "language_model", self.model.base_model_prefix)
        return ".".join(part for part in name.split(".") if part not in prefixes)

    def merged(self, name: str) -> torch.Tensor:
        """Return a tensor as the trained model has it. One that an adapter changes is in fp32."""
        base = self._unadapted(name)
        if name in self.experts:
            return base.float() + self._expert_changes(self.experts[name])[name]
        if name not in self.factors:
            return base
        if (self.source.adapter or {}).get("fan_in_fan_out"):
            return merge_lora(base.T, *self.factors[name], self.magnitudes.get(name)).T
        return merge_lora(base, *self.factors[name], self.magnitudes.get(name))

    def _unadapted(self, name: str) -> torch.Tensor:
        """Return a tensor as the base held it during training: for QLoRA, rounded to 4 or 8 bits."""
        if name in self.replaced:
            return self.replaced[name]
        tensor = self.stored[name].read()
        return _requantised(tensor, self.source.metadata) if name in self.quantized else tensor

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

    def _read_head(self, saved: Tensors) -> Tensors:
        """Return the tensors of the one-output head, by their full names."""
        prefix = f"{head_name(self.model)}."
        base = {part: self.stored[prefix + part].read() for part in ("weight", "bias") if prefix + part in self.stored}
        head = read_trained_head(self.source, self.model, saved, base)
        return {prefix + part: value for part, value in fold(head, self.source.metadata.weights or [1.0]).items()}

    def _check_adapter(self, saved: Tensors) -> None:
        """Refuse an adapter that cannot be merged here, or that does not fit its base."""
        source = self.source
        adapter = source.adapter or {}
        if (method := stored_quantization(source.root)) in (*DEQUANTIZED, "bitsandbytes", "gptq", "awq"):
            raise UserError(
                f"{source.root.name} is stored in {method}, which an adapter cannot be merged into. Use {source.name} "
                "as it is, with `score`, `eval` or `serve`, or train on a bf16 copy of the base."
            )
        unusual = [] if adapter.get("peft_type") == "LORA" else [str(adapter.get("peft_type"))]
        unusual += [key for key in ("lora_bias", "layer_replication", "alora_invocation_tokens") if adapter.get(key)]
        unusual += [name for name in saved if "lora_embedding" in name]
        if adapter.get("init_lora_weights", True) not in (True, False, "gaussian"):
            unusual.append("init_lora_weights")
        if unusual:
            raise UserError(f"{source.name} uses {unusual[0]}, which cannot be merged here. {_MERGE_WITH_PEFT}")
        model = meta_model(source, self.is_policy)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            if self.vocabulary:
                model.resize_token_embeddings(self.vocabulary, mean_resizing=False)
            wrap_in_adapter(model, source, saved, "CAUSAL_LM" if self.is_policy else "SEQ_CLS")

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

    def _read_adapter(self, saved: Tensors) -> None:
        self.expert_layers = _expert_layers(self.source, self.is_policy, saved)
        self._expert_changes = lru_cache(2)(self._changes_on_disk)  # a layer's two fused tensors alternate on disk
        self.experts = {
            name: parameter
            for parameter in self.expert_layers
            for name in self._split_as_on_disk(parameter, self.model.get_parameter(parameter))
        }
        expert_modules = tuple(parameter.rpartition(".")[0] for parameter in self.expert_layers)

        self.factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.magnitudes: Tensors = {}
        self.replaced: Tensors = {}
        for name, value in saved.items():
            layer = name.partition(".lora_")[0]
            if layer == "lm_head" and not self.is_policy:
                continue
            if name.endswith(".lora_A.weight") and not layer.startswith(expert_modules):
                lora_b = lora_scale(self.source, layer) * saved[f"{layer}.lora_B.weight"].float()
                self.factors[self._find(f"{layer}.weight")] = lora_b, value.float()
            elif ".lora_magnitude" in name:
                self.magnitudes[self._find(f"{layer}.weight")] = value
            elif ".lora_" not in name and not name.endswith(TRAINED_TOKENS):
                plain = name.replace(".token_adapter", "").replace(".base_layer", "")
                if self.is_policy or "lm_head" not in plain:
                    self.replaced[self._by_key.get(self.key(plain), plain)] = value
        for name in saved:
            if name.endswith(TRAINED_TOKENS) and "lm_head" not in name:
                self._replace_embeddings(name.removesuffix(TRAINED_TOKENS), saved[name])

    def _replace_embeddings(self, layer: str, rows: torch.Tensor) -> None:
        name = self._find(f"{layer}.weight")
        base = self.replaced[name] if name in self.replaced else self.stored[name].read()
        table = torch.zeros(self.vocabulary or len(base), base.shape[1])
        table[: len(base)] = base
        table[trained_token_ids(self.source, layer)] = rows.float()
        self.replaced[name] = table

    def _quantized_layers(self) -> set[str]:
        if not self.source.metadata.quantization:
            return set()
        backbone = self.model.base_model.named_modules()
        return {self._find(f"{name}.weight") for name, module in backbone if isinstance(module, torch.nn.Linear)}

    def _changes_on_disk(self, parameter: str) -> Tensors:
        layer = self.expert_layers[parameter]
        layer.get_param = lambda: torch.empty(0)  # PEFT would move the change to the parameter's device, which is meta
        with torch.no_grad():
            return self._split_as_on_disk(parameter, layer.get_delta_weight("default"))

    def _split_as_on_disk(self, name: str, tensor: torch.Tensor) -> Tensors:
        """Cut a tensor of the model into those that the files hold, where each expert often has its own."""
        parts = {name: tensor}
        if self.key(name) not in self._by_key:
            parts = revert_weight_conversion(self.model, parts)
        return {self._find(part): value for part, value in parts.items()}

    def _find(self, name: str) -> str:
        """Return the name on disk of a tensor of the model."""
        if self.key(name) not in self._by_key and name in self.model.state_dict():
            name = " and ".join(revert_weight_conversion(self.model, {name: self.model.get_parameter(name)}))
        if self.key(name) not in self._by_key:
            raise UserError(f"{self.source.root.name} stores no tensor for {name}. {_MERGE_WITH_PEFT}")
        return self._by_key[self.key(name)]


def _expert_layers(source: ModelSource, is_policy: bool, saved: Tensors) -> dict[str, Any]:
    """Return PEFT's own layer, with its saved factors, for each parameter that the adapter targets directly."""
    if not (source.adapter or {}).get("target_parameters"):
        return {}
    model = meta_model(source, is_policy)
    inject_adapter_in_model(PeftConfig.from_pretrained(str(source.folder)), model, low_cpu_mem_usage=True)
    layers = {}
    for path, layer in model.named_modules():
        if isinstance(layer, ParamWrapper):
            for factor in ("lora_A", "lora_B"):
                getattr(layer, factor)["default"].weight = torch.nn.Parameter(saved[f"{path}.{factor}.weight"].float())
            layers[f"{path.replace('.base_layer', '')}.{layer.parameter_name}"] = layer
    return layers


def _requantised(weight: torch.Tensor, metadata: RewardModelMetadata) -> torch.Tensor:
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
