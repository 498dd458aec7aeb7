"""Ways to a faster or leaner step that leave the gradient as it is: checkpointing, offloading and compiling."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from reward_recipes import compat
from reward_recipes.backends.compiling import compile_checked
from reward_recipes.errors import UserError
from reward_recipes.models.lora import streamline_lora, text_backbone, text_layers
from reward_recipes.packing.attention import unpacked_mixers
from reward_recipes.packing.pooling import pooled_modules
from reward_recipes.planning.duration import COMPILED_FAMILIES, compiles
from reward_recipes.planning.plan import Plan


def speed_up(model: Any, plan: Plan, device: torch.device) -> None:
    """Apply those that the plan has chosen."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new shape, and shapes seldom repeat
    streamline_lora(model)
    trained_layers = plan.recipe.trained_layers
    if trained_layers:
        skip_backward_below(model, trained_layers)
    if plan.micro_batching.checkpointed_layers and plan.checkpoints_as_needed:
        checkpoint_as_needed(model, plan.layers_to_checkpoint, trained_layers)
    if plan.micro_batching.inputs_on_host:
        LayerInputOffload(model, round(plan.row_tokens * plan.activations.layer_input), device, trained_layers)
    if compiles(plan) and plan.backend.shards_weights:
        fuse_functions(model)
    elif compiles(plan):
        compile_modules(model, required=plan.recipe.torch_compile is True)


def skip_backward_below(model: Any, trained_layers: int) -> None:
    """Keep the frozen lower layers out of the backward pass, and out of checkpointing."""
    # With checkpointing, the libraries make the embeddings' output need a gradient. Only the reentrant kind needs that.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["enable_input_require_grads"] = lambda: None
    frozen = text_layers(model)[:-trained_layers]

    def switch_off(*_: Any) -> None:
        for layer in frozen:
            vars(layer)["gradient_checkpointing"] = False

    text_backbone(model).register_forward_pre_hook(switch_off)


def checkpoint_as_needed(model: Any, layers_for: Callable[[int], int], trained_layers: int | None = None) -> None:
    """Before each forward pass, leave checkpointing on in only the first `layers_for(tokens)` trained layers.

    Transformers must have enabled it. Setting the layers' flags anew each time also outlasts TRL, which turns them all
    off and on again around generation.
    """
    layers = text_layers(model)[-(trained_layers or 0) :]
    pads_inside = bool(unpacked_mixers(model))

    def choose(first: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not (first.training and torch.is_grad_enabled() and compat.is_checkpointing_enabled(first)):
            return
        tokens, layout = arguments[0].shape[:2].numel(), keywords.get("layout")
        if pads_inside and layout:  # its mixers see a padded batch
            tokens = len(layout.key_lengths) * max(layout.key_lengths)
        checkpointed = layers_for(tokens)
        for index, layer in enumerate(layers):
            vars(layer)["gradient_checkpointing"] = index < checkpointed

    if layers:
        layers[0].register_forward_pre_hook(choose, with_kwargs=True)


@dataclass
class _Offloaded:
    on_host: Tensor
    previous: "_Offloaded | None"  # the input of the layer before, which the backward pass needs next
    on_device: Tensor | None = None


class LayerInputOffload:
    """Keeps the inputs of checkpointed layers in the host's memory, and copies them while the GPU computes.

    Transformers' own `offload` makes the GPU wait for every copy. Checkpointing hides what a layer saves inside itself,
    so these hooks see little but the layers' inputs.
    """

    def __init__(self, model: Any, buffer_bytes: int, device: torch.device, trained_layers: int | None = None) -> None:
        """Offload in every forward pass from now on. `buffer_bytes` is the size of the largest input."""
        text_backbone(model).register_forward_pre_hook(self.begin)
        text_backbone(model).register_forward_hook(self.end, always_call=True)
        self.layers = trained_layers or len(text_layers(model))
        self.width = model.config.get_text_config().hidden_size
        self.buffer_bytes = buffer_bytes
        self.device = device
        self.streams = torch.get_device_module(device)
        self.copy_stream = self.streams.Stream()
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        self.latest: _Offloaded | None = None
        self.count = 0
        self.in_flight: Tensor | None = None  # held, so that its memory is not reused before the copy has ended

    def begin(self, *_: Any) -> None:
        self.count = 0
        self.hooks.__enter__()

    def end(self, *_: Any) -> None:
        self.hooks.__exit__()
        self._finish_copy()
        self.latest = None

    def _pack(self, tensor: Tensor) -> Tensor | _Offloaded:
        is_layer_input = tensor.ndim == 3 and tensor.shape[-1] == self.width and self.count < self.layers
        if not is_layer_input:
            return tensor.detach()
        # Torch caches pinned memory by size, so buffers of one size serve every micro-batch.
        buffer = host_buffer(max(self.buffer_bytes, tensor.nbytes), pinned=tensor.is_cuda)
        on_host = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._finish_copy()
        self._start_copy(tensor.detach(), on_host)
        self.in_flight = tensor.detach()
        self.count += 1
        self.latest = _Offloaded(on_host, self.latest)
        return self.latest

    def _unpack(self, saved: Tensor | _Offloaded) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor = self._fetch(saved)
        saved.on_device = None
        self._finish_copy()
        if saved.previous:
            self._fetch(saved.previous)
        return tensor

    def _fetch(self, saved: _Offloaded) -> Tensor:
        if saved.on_device is None:
            self._finish_copy()
            saved.on_device = self.in_flight = torch.empty_like(saved.on_host, device=self.device)
            self._start_copy(saved.on_host, saved.on_device)
        return saved.on_device

    def _start_copy(self, source: Tensor, target: Tensor) -> None:
        self.copy_stream.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.copy_stream):
            target.copy_(source, non_blocking=True)

    def _finish_copy(self) -> None:
        """Make the GPU, and not the host, wait for the copy."""
        self.streams.current_stream().wait_stream(self.copy_stream)
        self.in_flight = None


def host_buffer(size: int, pinned: bool) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=pinned)


def compile_modules(model: Any, required: bool) -> None:
    """Compile norms and MLPs for any number of tokens, so that one compilation serves every layer and row."""
    compat.run_uncompiled_on_errors(not required)  # without a C compiler, `auto` warns and runs uncompiled
    mixers = unpacked_mixers(model)
    pooled = pooled_modules(model)  # they run on a few tokens, and their hooks cannot be compiled
    for layer in text_layers(model):
        for part in layer.children() if layer not in pooled else ():
            if "Attention" not in type(part).__name__ and part not in mixers + pooled:
                part.compile(dynamic=True)


def fuse_functions(model: Any) -> None:
    """Fuse the norms, the MLP's activation and RoPE of a model whose weights are sharded.

    Its modules cannot be compiled, since each gathers its weights in a hook. So only the arithmetic between the
    modules is compiled, as functions of tensors, and each is checked against its uncompiled form.
    """
    config = model.config
    if config.model_type not in COMPILED_FAMILIES or config.hidden_act != "silu":
        raise UserError(
            f"With sharded weights, `torch_compile` works for {', '.join(COMPILED_FAMILIES)}, and this model is "
            f"{config.model_type}. Set `torch_compile: auto`."
        )
    backbone = text_backbone(model)
    norm = compile_checked(_rms_norm, "the norm")
    gate = compile_checked(_gate, "the MLP's activation")
    for layer in text_layers(model):
        vars(layer.mlp)["forward"] = partial(_mlp_forward, layer.mlp, gate)
    for module in backbone.modules():
        if type(module) is type(backbone.norm):
            vars(module)["forward"] = partial(_norm_forward, module, norm)

    family = vars(sys.modules[type(backbone).__module__])  # attention finds RoPE's function there by its name
    rotate = family.setdefault("unfused_apply_rotary_pos_emb", family["apply_rotary_pos_emb"])
    family["apply_rotary_pos_emb"] = compile_checked(rotate, "RoPE")


def _rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    exact = states.float()
    return weight * (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + epsilon)).to(states.dtype)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _norm_forward(module: Any, norm: Callable[..., Tensor], states: Tensor) -> Tensor:
    # A copy, since the compiled function would keep the weight for the backward pass, and by then it is sharded again.
    return norm(states, module.weight.clone(), module.variance_epsilon)


def _mlp_forward(module: Any, gate: Callable[..., Tensor], states: Tensor) -> Tensor:
    return module.down_proj(gate(module.gate_proj(states), module.up_proj(states)))
