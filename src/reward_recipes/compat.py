"""Every use of a private name of another library. After an upgrade, look here first.

The trainers' overrides of private hooks are the one exception, and tests/test_architecture.py lists those.
Each function imports its own library, so importing this module is free.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import Any


def set_cuda_allocator(settings: str) -> None:
    """Apply settings in the form of `PYTORCH_ALLOC_CONF`. That variable is read only once, as torch starts."""
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)


def compile_graph(graph: Any, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Compile a traced graph as `torch.compile` does by default, for a back end that wraps the result."""
    from torch._inductor import compile

    return compile(graph, list(inputs), options)


def mark_dynamic(tensor: Any, dimension: int) -> None:
    """Tell the compiler that this one dimension will vary. `dynamic=True` would make the widths vary too."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dimension)


def run_uncompiled_on_errors(enabled: bool) -> None:
    from torch._dynamo import config

    config.suppress_errors = enabled


def is_checkpointing_enabled(layer: Any) -> bool:
    """Whether Transformers has given the layer a checkpointing function. Its public flag only switches that on."""
    return hasattr(layer, "_gradient_checkpointing_func")


def attention_name(config: Any) -> str:
    return config._attn_implementation


def can_replace_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def generic_class_members(backbone: Any) -> dict[str, Any]:
    """Return what a model class needs if it is built at run time on this backbone.

    Transformers would look for a source file to see whether attention and experts can be replaced.
    """
    return {
        "_can_set_attn_implementation": backbone._can_set_attn_implementation,
        "_can_set_experts_implementation": backbone._can_set_experts_implementation,
        "from_config": classmethod(lambda cls, config, trust_remote_code, **more: cls._from_config(config, **more)),
    }


def forget_key_mapping(model: Any) -> None:
    """Have the model saved under its own tensors' names, and not under those that it was loaded from."""
    model._weight_conversions = None


@contextmanager
def without_zero3() -> Iterator[None]:
    """Hide the ZeRO-3 config, under which Transformers would partition any model that is built."""
    from transformers.integrations import deepspeed

    reference = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = reference


def use_onednn_on_amd(model: Any) -> None:
    """Have oneDNN compute the fp32 linear layers in inference. Torch's MKL is half as fast on AMD's CPUs."""
    import torch

    def forward(layer: Any, inputs: Any) -> Any:
        if torch.is_grad_enabled() or not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
            return torch.nn.Linear.forward(layer, inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")

    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
                vars(layer)["forward"] = MethodType(forward, layer)


def reset_accelerate() -> None:
    """Forget Accelerate's state, which it otherwise keeps for the life of the process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def extension_folder(name: str) -> Path:
    """Return the folder in which torch builds a C++ extension."""
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(name, verbose=False))


def trl_config_source(name: str) -> dict[str, Path]:
    """Return the file that defines each base class of a config of TRL's, such as `RewardConfig`, and then its own."""
    specs: Any = find_spec("transformers"), find_spec("trl")
    transformers, trl = (Path(spec.origin).parent for spec in specs)
    bases = {"TrainingArguments": transformers / "training_args.py", "_BaseConfig": trl / "trainer/base_config.py"}
    return bases | {name: trl / f"trainer/{name.removesuffix('Config').lower()}_config.py"}


@contextmanager
def with_fake_tensors(model: Any) -> Iterator[None]:
    """Let a model on the meta device run as if on the CPU, with tensors that have shapes and no memory."""
    from unittest.mock import patch

    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    @torch.autocast("cpu", enabled=False)
    def one_expert(states: Any, weights: Any, offs: Any) -> Any:
        """Save what the experts' grouped product saves. On fake tensors that product takes only bf16."""
        return states.to(weights.dtype) @ weights[0]

    with FakeTensorMode(allow_non_fake_inputs=True), patch("transformers.integrations.moe._grouped_mm", one_expert):
        for tensors in (held for module in model.modules() for held in (module._parameters, module._buffers)):
            for name, meta in tensors.items():
                if meta is not None:
                    tensors[name] = torch.empty(meta.shape, dtype=meta.dtype, requires_grad=meta.requires_grad)
        yield


def sheet_xml(sheet: Any) -> bytes:
    """Return the XML of a worksheet that openpyxl streams. Such a sheet does not list its merged cells."""
    with sheet._get_source() as source:
        return bytes(source.read())
