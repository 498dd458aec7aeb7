"""Keep the inputs of checkpointed layers in the host's memory, and copy them while the GPU computes.

Transformers' own `offload` copies on the stream that computes, so the GPU waits for every copy.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reward_recipes.models.lora import text_backbone, text_layers


def offload_layer_inputs(model: Any, buffer_bytes: int, device: torch.device, layers: int | None = None) -> None:
    """Offload the inputs of the trained `layers`, by default all. `buffer_bytes` is the largest input's size."""
    backbone = text_backbone(model)
    width = model.config.get_text_config().hidden_size
    offload = _Offload(layers or len(text_layers(model)), width, buffer_bytes, device)
    backbone.register_forward_pre_hook(offload.begin)
    backbone.register_forward_hook(offload.end, always_call=True)


@dataclass
class _Offloaded:
    on_host: Tensor
    previous: "_Offloaded | None"  # the input of the layer before, which the backward pass needs next
    on_device: Tensor | None = None


class _Offload:
    """Checkpointing hides what a layer saves inside itself, so these hooks see little but the layers' inputs."""

    def __init__(self, layers: int, width: int, buffer_bytes: int, device: torch.device) -> None:
        self.layers = layers
        self.width = width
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
