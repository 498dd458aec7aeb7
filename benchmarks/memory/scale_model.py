"""The peak memory of one rank of a 70B run, measured on a scale model, beside what `plan` foresees for the real one.

python -m benchmarks.memory.scale_model [RECIPE ...]

All 80 layers are kept, and every width and every count of tokens is divided by 64. So each large tensor is 1/4096 of
the real one. The real trainer runs under real ZeRO-3, as the first of 8 ranks in a process group that sends nothing.
Only tensors are counted: CUDA's own memory, NCCL's buffers and fragmentation are what the plan's margin is for.
"""

import gc
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks import synthetic
from benchmarks.contenders import ROOT, UPSTREAM, isolated, plan_of, quiet_folder, trainer_of
from reward_recipes.backends import compact_adamw
from reward_recipes.hardware import CARDS, GIB, Hardware
from reward_recipes.methods import read_recipe
from reward_recipes.packing import attention
from reward_recipes.planning.plan import Plan, make_plan
from reward_recipes.planning.published import published_model
from reward_recipes.training import speedups

SCALE, RANKS = 64, 8
NODE = Hardware(RANKS, RANKS, CARDS["h100"][0] * GIB, 512 * GIB)
MARGIN = "CUDA and fragmentation"
ON_HOST = weakref.WeakSet[torch.UntypedStorage]()


class QuickProducts(TorchDispatchMode):
    """Works out bf16 matrix products in fp32, and rounds the result as a GPU does. Many CPUs are very slow at them."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.aten.mm.default:
            return function(arguments[0].float(), arguments[1].float()).to(arguments[0].dtype)
        return function(*arguments, **(keywords or {}))


def plain_mask(queries: int, keys: int) -> Tensor:
    """Stands for `causal_lower_right`, whose subclass of Tensor cannot be made under a dispatch mode."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


class LiveTensors(QuickProducts, TrainerCallback):
    """Counts the bytes of the tensors that exist, and keeps their peak in the last step."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for found in gc.get_objects():
            if type(found) in (Tensor, torch.nn.Parameter):
                self.count(found)
        self.__enter__()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        gc.collect()
        self.peak = self.now

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = super().__torch_dispatch__(function, types, arguments, keywords)
        for output in result if isinstance(result, tuple | list) else [result]:
            self.count(output)
        return result

    def count(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.untyped_storage() in ON_HOST:
            return
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self.sizes:
            weakref.finalize(storage, self.forget, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def be_first_of(ranks: int) -> None:
    """Join a fake process group, which gives every tensor its real size and sends nothing."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE="8")
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def real_plan(name: str, **keys: Any) -> Plan:
    recipe = read_recipe(ROOT / "recipes" / f"{name}.yaml").with_keys(keys)
    return make_plan(recipe, published_model(recipe.model_name_or_path), NODE)


def planned_and_measured(name: str, **keys: Any) -> tuple[float, float]:
    """Return a GPU's bytes of tensors in a micro-batch of the greatest size. Run it in a process of its own."""
    real = real_plan(name, **keys)
    be_first_of(RANKS)
    with quiet_folder() as folder, _as_on_a_gpu():
        trainer = trainer_of(_scaled_down(real, Path(folder)))
        trainer.add_callback(tensors := LiveTensors())
        trainer.train()
    return real.memory.gpu_peak - real.memory.gpu[MARGIN], tensors.peak * SCALE**2


def _scaled_down(real: Plan, folder: Path) -> Plan:
    """Return the same choices for the scale model, with one example for each rank that fills a micro-batch."""
    config = synthetic.write_config(folder / "model", "70B")
    for width in ("hidden_size", "intermediate_size", "vocab_size"):
        setattr(config, width, getattr(config, width) // SCALE)
    config.num_attention_heads, config.num_key_value_heads, config.head_dim = 8, 1, config.hidden_size // 8
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")

    tokens = real.row_tokens // SCALE
    words = (tokens - synthetic.HEADER - 5) // 2 - 1  # the two responses share the header, the prompt and their marks
    sides = {"chosen": " ".join(["w001"] * words), "rejected": " ".join(["w002"] * words), "strength": 1}
    rows = [sides | {"prompt": f"w{n:03}", "split": "train" if n else "validation"} for n in range(2 * RANKS + 1)]
    keys = UPSTREAM | {
        "model_name_or_path": str(folder / "model"),
        "dataset": str(synthetic.write_prepared(folder / "pairs", rows)),
        "output_dir": str(folder / "run"),
        "global_batch_size": RANKS,
        "max_length": tokens,
        "bf16": True,
        "torch_compile": False,
        "load_best_model_at_end": False,
        "save_state_steps": None,
    }
    scaled = plan_of(real.recipe.with_keys(keys))
    return replace(scaled, backend=real.backend, micro_batching=real.micro_batching._replace(token_budget=tokens))


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Keep what would wait on the host outside the count.

    The optimiser's chunk is 8 times its true scale, which is quicker and can only raise the measured peak.
    """

    def host_buffer(size: int, pinned: bool) -> Tensor:
        buffer = torch.frombuffer(bytearray(size), dtype=torch.uint8)
        ON_HOST.add(buffer.untyped_storage())
        return buffer

    with (
        patch.object(compact_adamw, "CHUNK", 8 * compact_adamw.CHUNK // SCALE**2),
        patch.object(attention, "causal_lower_right", plain_mask),
        patch.object(speedups, "host_buffer", host_buffer),
    ):
        yield


def main() -> None:
    for name in sys.argv[1:] or ("llama70b_bt", "llama70b_helpsteer3"):
        planned, measured = isolated(planned_and_measured, name)
        print(f"{name}: {planned / GIB:.1f} GiB of tensors planned, {measured / GIB:.1f} measured", flush=True)


if __name__ == "__main__":
    main()
