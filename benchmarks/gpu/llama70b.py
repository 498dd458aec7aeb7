"""Two steps of the shipped 70B recipes on one card, with random weights, and one pair of `max_length`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import LlamaForSequenceClassification

from benchmarks import synthetic
from benchmarks.contenders import ON_GPU, ROOT, UPSTREAM, now, plan_of, quiet_folder, run_plan
from benchmarks.gpu.speed import check_fits, memory_columns
from benchmarks.scale_model import be_first_of
from reward_recipes.backends.compact_adamw import CompactAdamW
from reward_recipes.hardware import CARDS, GIB
from reward_recipes.methods import read_recipe
from reward_recipes.models import loading
from reward_recipes.planning.formatting import choices

PARAMETERS = 69.5e9
CARD = CARDS["h100"][0] * GIB


def qlora(folder: Path, scale: float) -> None:
    _two_steps("llama70b_bt_qlora", folder, scale)


def one_rank(folder: Path, scale: float, ranks: int, name: str = "llama70b_bt") -> None:
    """Run it in a process of its own.

    The memory is the real job's less NCCL's buffers. The time lacks communication, and the loss means nothing.
    """
    be_first_of(ranks)
    as_on_gpus = {"accelerate_config": "accelerate_configs/zero3.yaml"}  # a CPU is never short of memory in miniature
    as_on_gpus |= {"optim": "compact_adamw"} if ranks == 8 else {}
    _two_steps(name, folder, scale, **{} if ON_GPU else as_on_gpus)


def optimiser_step() -> None:
    """Time the compact optimiser on a sample of parameters, and scale that to one rank of 8 of the 70B."""
    count, device = (2**30, "cuda") if ON_GPU else (2**16, "cpu")
    parameter = torch.nn.Parameter(torch.randn(count, device=device, dtype=torch.bfloat16))
    parameter.grad = torch.randn_like(parameter)
    for fused in (False, True) if ON_GPU else (False,):
        optimiser = CompactAdamW([parameter], lr=1e-6, fused=fused)
        optimiser.step()  # it makes its state, and compiles
        start = now()
        optimiser.step()
        seconds = (now() - start) * PARAMETERS / 8 / count
        print(f"{'fused' if fused else 'unfused'}: {seconds:.2f} s for a rank's share of a step", flush=True)


def _two_steps(name: str, folder: Path, scale: float, **keys: Any) -> None:
    if ON_GPU and torch.cuda.get_device_properties(0).total_memory < CARD:
        print("not run: it needs a card of 80 GB")
        return
    recipe = read_recipe(ROOT / "recipes" / f"{name}.yaml")
    synthetic.write_config(model := folder / "model", "70B", miniature=not ON_GPU)
    longest = round(recipe.max_length * scale)
    pairs = synthetic.write_pairs(folder / "pairs", 2 * recipe.global_batch_size, scale, longest)
    keys |= UPSTREAM | {"model_name_or_path": str(model), "dataset": str(pairs)}
    keys |= {"load_best_model_at_end": False, "save_state_steps": None, "bf16": ON_GPU}
    with quiet_folder() as output, _random_weights():
        plan = plan_of(recipe.with_keys(keys | {"output_dir": output}), CARD if ON_GPU else None)
        result = run_plan(plan)
    print("\n".join(choices(plan)))
    print(f"the second step: {result.step_ends[1] - result.step_ends[0]:.1f} s")
    print(f"allocated, reserved and planned:{memory_columns(result)}", flush=True)
    check_fits(result, CARD)


@contextmanager
def _random_weights() -> Iterator[None]:
    """Hand the real loader a state dict in place of files. The layers share their tensors until it copies them."""

    def from_pretrained(_: str, config: Any, dtype: torch.dtype, **options: Any) -> Any:
        @cache
        def tensor(shape: torch.Size) -> torch.Tensor:
            empty = torch.empty(shape, dtype=dtype, device="cuda" if ON_GPU else "cpu")
            return empty.normal_(0, 0.02) if len(shape) > 1 else empty.fill_(1)

        with torch.device("meta"), loading.without_zero3():
            shapes = LlamaForSequenceClassification(config).state_dict()
        state = {name: tensor(meta.shape) for name, meta in shapes.items()}
        options |= {"config": config, "dtype": dtype, "state_dict": state}
        return LlamaForSequenceClassification.from_pretrained(None, **options)

    load, maker = loading.load_pretrained, SimpleNamespace(from_pretrained=from_pretrained)
    with (
        patch.object(loading, "load_pretrained", lambda _, *arguments, **options: load(maker, *arguments, **options)),
        patch.object(loading.ModelSource, "tensors", {}),
    ):
        yield
