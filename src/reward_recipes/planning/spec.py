"""The facts that a plan starts from: the recipe, the model's shape, the hardware and the data."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from reward_recipes.backends.sharding import Backend, Precision
from reward_recipes.hardware import Hardware
from reward_recipes.models.loading import count_parameters, meta_model, weight_bytes
from reward_recipes.models.lora import frozen_parameters, fused_experts, lora_targets, text_backbone
from reward_recipes.models.source import ModelSource
from reward_recipes.packing.check import why_not_packed
from reward_recipes.packing.pooling import borrowing_layers, pooled_modules
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import Inputs


class Shape:
    """Counts of parameters, and the widths that set the size of activations. No weights are read."""

    def __init__(self, source: ModelSource, recipe: Recipe) -> None:
        model = meta_model(source, policy=recipe.trains_policy)
        self.why_not_packed = why_not_packed(model, recipe.max_length)
        self.traces: dict[Any, Any] = {}  # a cache of traced activations

        config = model.config.get_text_config()
        widths = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
        heads = _first_of(widths, "num_attention_heads") or 1
        head_size = _first_of(widths, "head_dim") or config.hidden_size // heads
        experts_width = _first_of(widths, "moe_intermediate_size") * _first_of(widths, "num_experts_per_tok")
        self.layers: int = config.num_hidden_layers
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size
        self.intermediate = experts_width or _first_of(widths, "intermediate_size") or 4 * self.hidden
        self.queries = heads * head_size
        self.keys = (_first_of(widths, "num_key_value_heads") or heads) * head_size

        self.parameters, self.linear = count_parameters(model)  # quantisation shrinks only the linear layers
        self.largest_tensor = max(weight.numel() for weight in model.parameters())
        self.experts = Counter[str]()  # the size of each kind of fused experts' weights
        for name, weight in fused_experts(model).items():
            self.experts[".".join(name.split(".")[-2:])] += weight.numel()

        # The parameters that each token is multiplied by, and those of them that only the head's tokens need.
        products = [part for part in text_backbone(model).modules() if isinstance(part, torch.nn.Linear | Conv1D)]
        experts_per_token = _first_of(widths, "num_experts_per_tok", "top_k_experts") or 1
        self.active = sum(layer.weight.numel() for layer in products)
        self.active += sum(weight[0].numel() * experts_per_token for weight in fused_experts(model).values())
        pooled = {module for part in pooled_modules(model) for module in part.modules()}
        self.pooled = sum(layer.weight.numel() for layer in products if layer in pooled)
        self.borrowing_layers = len(borrowing_layers(model))  # they have no keys, and so run on only those tokens

        # What full training updates, and what LoRA does.
        frozen = frozen_parameters(model, recipe.trained_layers)
        unfrozen = {name: weight for name, weight in model.named_parameters() if weight not in frozen}
        self.unfrozen = sum(weight.numel() for weight in unfrozen.values())
        layer_names = lora_targets(model, recipe.lora_target_modules, recipe.trained_layers)
        parameter_names = tuple(recipe.lora_target_parameters or ())
        self.adapted = [*dict.fromkeys(name.rpartition(".")[2] for name in layer_names), *parameter_names]
        adapted = [model.get_submodule(name).weight for name in layer_names]
        adapted += [weight for name, weight in unfrozen.items() if name.endswith(parameter_names)]
        self.lora_width = sum(weight.shape[:-2].numel() * sum(weight.shape[-2:]) for weight in adapted)  # for rank 1
        saved_names = tuple(recipe.lora_modules_to_save or ())
        saved = [part for name, part in model.named_modules() if name.endswith(saved_names)]
        self.saved_in_full = sum(weight.numel() for weight in torch.nn.ModuleList(saved).parameters())


def _first_of(config: Any, *names: str) -> int:
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)


class MicroBatching(NamedTuple):
    checkpointed_layers: int  # for the longest example
    token_budget: int
    inputs_on_host: bool = False  # whether the inputs of the checkpointed layers wait in the host's memory


@dataclass(frozen=True)
class RunSpec:
    """What is to be run, where, and how."""

    recipe: Recipe
    source: ModelSource
    shape: Shape
    hardware: Hardware
    inputs: Inputs | None  # None when `plan` runs before the data is prepared
    backend: Backend
    micro_batching: MicroBatching

    @property
    def precision(self) -> Precision:
        return self.backend.precision(self.recipe, self.hardware)

    @property
    def trained_parameters(self) -> int:
        if self.recipe.use_peft:
            return self.shape.lora_width * self.recipe.lora_r + self.shape.saved_in_full + self.shape.hidden
        return self.shape.unfrozen

    @property
    def weights_size(self) -> float:
        """The bytes of the model and any adapter, before they are sharded."""
        shape, precision = self.shape, self.precision
        adapter = self.trained_parameters * precision.trained_bytes if self.recipe.use_peft else 0
        return adapter + weight_bytes(shape.parameters, shape.linear, precision.weight_bytes, self.recipe.quantization)

    @property
    def packs(self) -> bool:
        return self.recipe.packs and not self.shape.why_not_packed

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

    @property
    def row_tokens(self) -> int:
        """The most tokens in a micro-batch: the budget, unless one example is longer or a step is shorter."""
        return max(min(self.micro_batching.token_budget, self.rank_share * self.longest_example), self.longest_example)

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

    def times_due(self, strategy: str, interval: float | None) -> int:
        """Return how often the run validates or saves, from a pair of keys such as `eval_strategy` and `eval_steps`."""
        if strategy == "steps":
            interval = interval or 1
            return math.ceil((self.steps or 1) / interval if interval >= 1 else 1 / interval)
        return math.ceil(self.epochs) if strategy == "epoch" else 0

    @property
    def validations(self) -> int:
        return self.times_due(self.recipe.eval_strategy, self.recipe.eval_steps)
