"""The facts that a plan starts from: the recipe, the model's shape, the hardware and the data."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from reward_recipes.hardware import Hardware
from reward_recipes.models.loading import count_parameters, meta_model
from reward_recipes.models.lora import frozen_parameters, fused_experts, lora_targets, text_backbone
from reward_recipes.models.source import ModelSource
from reward_recipes.packing.check import why_not_packed
from reward_recipes.packing.pooling import borrowing_layers, pooled_modules
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import Inputs


@dataclass(frozen=True)
class Shape:
    """Counts of parameters, and the widths that set the size of activations."""

    parameters: int
    unfrozen: int  # parameters that full training updates
    linear: int  # parameters in the linear layers, which quantisation shrinks
    active: float  # parameters in the matrix products that each token goes through
    pooled: int  # those of them that, on the packed path, only the tokens that the head reads go through
    borrowing_layers: int  # the last layers, if they have no keys of their own and so run on only those tokens
    largest_tensor: int
    lora_width: int  # LoRA parameters per unit of rank
    saved_in_full: int  # parameters in `lora_modules_to_save`
    layers: int
    hidden: int
    intermediate: int
    queries: int
    keys: int
    vocabulary: int
    adapted: list[str]  # the kinds of layer and parameter that LoRA adapts
    experts: dict[str, int]  # the size of each kind of fused experts' weights
    why_not_packed: str | None
    traces: dict[Any, Any] = field(default_factory=dict, compare=False)  # a cache of traced activations


def measure_shape(source: ModelSource, recipe: Recipe) -> Shape:
    """Build the model on the meta device, which reads no weights, and count."""
    model = meta_model(source, policy=recipe.trains_policy)
    config = model.config.get_text_config()
    widths = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = getattr(widths, "num_attention_heads", 1)
    head_size = getattr(widths, "head_dim", None) or config.hidden_size // heads

    linear_names = lora_targets(model, recipe.lora_target_modules, recipe.trained_layers)
    parameter_names = tuple(recipe.lora_target_parameters or ())
    adapted = [model.get_submodule(name).weight for name in linear_names]
    frozen = frozen_parameters(model, recipe.trained_layers)
    unfrozen = {name: weight for name, weight in model.named_parameters() if weight not in frozen}
    adapted += [weight for name, weight in unfrozen.items() if name.endswith(parameter_names)]
    saved_names = tuple(recipe.lora_modules_to_save or ())
    saved = {
        weight for name, part in model.named_modules() if name.endswith(saved_names) for weight in part.parameters()
    }

    experts = Counter[str]()
    for name, weight in fused_experts(model).items():
        experts[".".join(name.split(".")[-2:])] += weight.numel()
    experts_per_token = getattr(widths, "num_experts_per_tok", None) or getattr(widths, "top_k_experts", None) or 1
    experts_width = (getattr(widths, "moe_intermediate_size", 0) or 0) * (
        getattr(widths, "num_experts_per_tok", 0) or 0
    )
    in_text = [module for module in text_backbone(model).modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    active = sum(layer.weight.numel() for layer in in_text)
    active += sum(weight[0].numel() * experts_per_token for weight in fused_experts(model).values())
    pooled = {module for part in pooled_modules(model) for module in part.modules()}
    parameters, linear = count_parameters(model)
    return Shape(
        parameters=parameters,
        unfrozen=sum(weight.numel() for weight in unfrozen.values()),
        linear=linear,
        active=active,
        pooled=sum(layer.weight.numel() for layer in in_text if layer in pooled),
        borrowing_layers=len(borrowing_layers(model)),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        lora_width=sum(weight.shape[:-2].numel() * sum(weight.shape[-2:]) for weight in adapted),
        saved_in_full=sum(weight.numel() for weight in saved),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=experts_width or getattr(widths, "intermediate_size", None) or 4 * config.hidden_size,
        queries=heads * head_size,
        keys=(getattr(widths, "num_key_value_heads", None) or heads) * head_size,
        vocabulary=config.vocab_size,
        adapted=list(dict.fromkeys(name.rpartition(".")[2] for name in linear_names)) + list(parameter_names),
        experts=dict(experts),
        why_not_packed=why_not_packed(model, recipe.max_length),
    )


@dataclass(frozen=True)
class RunSpec:
    """What is to be run, and where."""

    recipe: Recipe
    source: ModelSource
    shape: Shape
    hardware: Hardware
    inputs: Inputs | None  # None when `plan` runs before the data is prepared

    @classmethod
    def of(cls, recipe: Recipe, source: ModelSource, hardware: Hardware, inputs: Inputs | None = None) -> "RunSpec":
        return RunSpec(recipe, source, measure_shape(source, recipe), hardware, inputs)

    @property
    def trained_parameters(self) -> int:
        shape = self.shape
        if self.recipe.use_peft:
            return shape.lora_width * self.recipe.lora_r + shape.saved_in_full + shape.hidden
        return shape.unfrozen

    @property
    def skips_unread_tokens(self) -> bool:
        return self.recipe.packs and not self.shape.why_not_packed and not self.recipe.trains_policy

    @property
    def trained_share(self) -> float:
        """The share of the layers that the backward pass goes through."""
        return (self.recipe.trained_layers or self.shape.layers) / self.shape.layers

    @cached_property
    def longest_example(self) -> int:
        """The tokens of the longest example, padded, with any that are generated for it."""
        longest = self.recipe.max_length
        if self.inputs:
            longest = min(longest, self.inputs.splits["train"].longest + self.recipe.workload.generated_tokens)
        return self.recipe.workload.sequences_per_example * longest

    @property
    def rank_share(self) -> int:
        """A rank's examples in a step, or the responses that it samples for them."""
        return math.ceil(self.recipe.global_batch_size * self.recipe.workload.samples / self.hardware.ranks)

    @property
    def rank_tokens(self) -> float | None:
        """The mean tokens of a rank's share of a step, or None without the data."""
        if not self.inputs:
            return None
        split = self.inputs.splits["train"]
        return self.rank_share * split.packed_tokens / len(split.examples)

    def row_tokens(self, budget: int) -> int:
        """Return the most tokens in a micro-batch: the budget, unless one example is longer or a step is shorter."""
        return max(min(budget, self.rank_share * self.longest_example), self.longest_example)

    @property
    def steps(self) -> int | None:
        if self.recipe.max_steps > 0:
            return self.recipe.max_steps
        if not self.inputs:
            return None
        batches = len(self.inputs.splits["train"].examples) / self.recipe.global_batch_size
        per_epoch = math.floor(batches) if self.recipe.workload.drops_last_step else math.ceil(batches)
        return math.ceil(per_epoch * self.recipe.num_train_epochs)

    @property
    def epochs(self) -> float:
        """The passes over the data. Without the data it counts as one."""
        if not (self.inputs and self.steps):
            return 1
        examples = len(self.inputs.splits["train"].examples)
        return self.steps / math.ceil(examples / self.recipe.global_batch_size)

    @property
    def validations(self) -> int:
        strategy, interval = self.recipe.eval_strategy, self.recipe.eval_steps or 1
        if strategy == "steps":
            return math.ceil((self.steps or 1) / interval if interval >= 1 else 1 / interval)
        return math.ceil(self.epochs) if strategy == "epoch" else 0
