"""Run the real CUDA branches on torch's CPU build, with tensors that have shapes, dtypes and devices but no values.

    python fake_cuda.py REWARD_MODEL RECIPE ...

It prints a line of JSON with what each case did. It cannot see values, streams, fragmentation or NCCL. On a GPU, TRL's
fused output layer waits once in each of a policy's micro-batches; without Triton it takes another branch, as here.
"""

# ruff: noqa: E402
import ctypes
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Autograd aborts at a `cuda` tensor unless that device has a guard and hooks. They must be there before torch loads.
DEVICE = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
static c10::impl::DeviceGuardImplRegistrar guard(kCUDA, new c10::impl::FakeGuardImpl<kCUDA>());
}"""
with tempfile.TemporaryDirectory() as scratch:
    root = Path(importlib.util.find_spec("torch").origin).parent
    libraries = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", *libraries, "-o", f"{scratch}/device.so"]
    subprocess.run(command, input=DEVICE, text=True, check=True)
    ctypes.CDLL(f"{scratch}/device.so")

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import MagicMock, PropertyMock, patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.contenders import plan_of, trainer_of
from reward_recipes import RewardModel
from reward_recipes.backends.compact_adamw import CompactAdamW
from reward_recipes.methods import read_recipe
from reward_recipes.packing import attention
from reward_recipes.training import speedups

CUDA, H100, T4 = torch.device("cuda", 0), (9, 0), (7, 5)


class Watch(TorchDispatchMode):
    """Counts operations, refuses those that wait for the GPU, and holds flash attention to what its C++ demands."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__.partition(".")[0], kwargs or {}
        if name == "_varlen_attn":
            query, key, value, *offsets = args[:5]
            assert query.dtype == key.dtype == value.dtype != torch.float32, "flash needs one 16-bit dtype"
            assert all(each.is_cuda and each.stride(-1) == 1 for each in args[:5]), "flash needs contiguous rows"
            assert all(each.dtype == torch.int32 for each in offsets), "flash needs int32 offsets"
        if name in ("_local_scalar_dense", "item", "is_nonzero", "nonzero"):
            assert not args[0].is_cuda, "it waits for a value"
        if name in ("index", "index_put") and args[0].is_cuda:
            assert all(each is None or each.is_cuda for each in args[1]), "it waits to copy an index"
        result = function(*args, **kwargs)
        if name in ("_to_copy", "copy_") and args[name == "copy_"].device != result.device:
            assert kwargs.get("non_blocking") or args[2:3] == (True,), "it waits for a copy"
            name = f"copy to {result.device.type}"
        self.counts[name] += 1
        return result


@contextmanager
def on_fake_gpu(model, capability=H100):
    """Move the model to a fake GPU, and yield the counts of the operations that follow."""
    cpu_generator, sdpa = torch.Generator, attention.scaled_dot_product_attention

    def checked_sdpa(*arguments, enable_gqa, **options):
        assert capability >= (8, 0) or not enable_gqa, "only the quadratic kernel takes grouped keys on this card"
        watch.counts["sdpa"] += 1
        return sdpa(*arguments, enable_gqa=enable_gqa, **options)

    def causal_mask(queries, keys):  # the real one is a subclass of Tensor, which cannot be made under a dispatch mode
        return torch.ones(queries, keys, dtype=torch.bool, device=CUDA)

    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(patch("torch._subclasses.fake_tensor.init_gpu_context"))
        stack.enter_context(patch("torch.cuda.get_device_capability", return_value=capability))
        stack.enter_context(patch("torch.Generator", lambda device=None: cpu_generator()))
        stack.enter_context(patch("torch.get_device_module", return_value=MagicMock()))  # streams
        stack.enter_context(patch("transformers.TrainingArguments.device", PropertyMock(return_value=CUDA)))
        stack.enter_context(patch.object(attention, "causal_lower_right", causal_mask))
        stack.enter_context(patch.object(attention, "scaled_dot_product_attention", checked_sdpa))
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, real in tensors.items():
                    if real is not None:
                        fake = torch.empty(real.shape, dtype=real.dtype, device=CUDA)
                        tensors[name] = fake.requires_grad_(real.requires_grad)
        watch = stack.enter_context(Watch())
        yield watch.counts


def micro_batch(path, capability=H100, offloads=False, **keys):
    """Take the real trainer through a micro-batch's forward and backward pass, and a step of the compact optimiser."""
    trainer = trainer_of(plan_of(read_recipe(Path(path)).with_keys(keys)))
    trainer.model_wrapped = model = trainer.model
    trainer.before_first_step()
    examples = trainer.examples_of("train")[:3]
    if hasattr(trainer, "logprobs"):
        trainer.logprobs.device = CUDA
    with on_fake_gpu(model.train(), capability) as counts:
        if offloads:
            model.activation_checkpointing_enable({"use_reentrant": False})
            speedups.LayerInputOffload(model, 2**20, CUDA)
        trainer.compute_loss(model, {"examples": examples}).backward()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        assert trained and all(weight.grad.is_cuda for weight in trained)
        CompactAdamW(trained[-1:]).step()
    return counts


def scoring(folder, capability, dtype):
    scorer = RewardModel.load(folder, dtype=dtype, device="cpu")
    ids = np.arange(4, 60, dtype=np.int32)
    with on_fake_gpu(scorer.model, capability) as counts, torch.no_grad():
        vars(scorer)["device"] = CUDA
        assert scorer._outputs([ids, np.r_[ids[:20], ids[40:]]]).is_cuda
    return counts


def planted(path, targets):
    with patch("reward_recipes.training.trainer.PackedTrainer.targets", targets):
        try:
            micro_batch(path)
        except (AssertionError, RuntimeError) as error:
            return str(error)
    return "unseen"


def on_the_host(_, examples, like):
    return torch.tensor([example.target for example in examples])


if __name__ == "__main__":
    reward_model, *recipes = sys.argv[1:]
    pairs = recipes[0]
    results = {Path(path).stem: micro_batch(path) for path in recipes}
    results["padded"] = micro_batch(pairs, packing=False)
    results["offloaded"] = micro_batch(pairs, offloads=True)
    results["training on a T4"] = micro_batch(pairs, T4, bf16=False)
    results["scoring"] = scoring(reward_model, H100, "bfloat16")
    results["scoring on a T4"] = scoring(reward_model, T4, "float16")
    results["left on the host"] = planted(pairs, on_the_host)
    results["a blocking copy"] = planted(pairs, lambda *arguments: on_the_host(*arguments).to(CUDA))
    results["a value is read"] = planted(pairs, lambda _, examples, like: like.sum().item())
    print(json.dumps(results))
