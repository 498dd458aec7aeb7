"""Steps of the shipped recipes at their real size, on one card, with random weights, and one pair of `max_length`."""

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
from benchmarks.memory.scale_model import be_first_of
from reward_recipes import compat
from reward_recipes.backends.compact_adamw import CompactAdamW
from reward_recipes.hardware import CARDS, GIB
from reward_recipes.methods import read_recipe
from reward_recipes.models import loading

PARAMETERS = 69.5e9
CARD = CARDS["h100"][0] * GIB


def one_rank(folder: Path, scale: float, ranks: int, name: str) -> str:
    """The memory is the real job's less NCCL's buffers. The time lacks communication, and the loss means nothing."""
    be_first_of(ranks)
    keys: dict[str, Any] = {}
    if not ON_GPU:  # a CPU is never short of memory in miniature
        keys = {"accelerate_config": "accelerate_configs/zero3.yaml", "optim": "compact_adamw" if ranks == 8 else None}
    return three_steps(folder, scale, name, reserve=3 * GIB, **keys)


def three_steps(folder: Path, scale: float, name: str, reserve: float = GIB, **keys: Any) -> str:
    """The first step compiles, the second is timed, and the third has a pair of `max_length`.

    The allocator is held to an H100's memory, less the `reserve` that the plan leaves for CUDA and NCCL.
    """
    recipe = read_recipe(ROOT / "recipes" / f"{name}.yaml")
    synthetic.write_config(model := folder / "model", "70B" if "70b" in name else "8B", miniature=not ON_GPU)
    longest = round(recipe.max_length * scale)
    pairs = synthetic.write_pairs(folder / "pairs", 3 * recipe.global_batch_size, scale, longest)
    keys |= UPSTREAM | {"model_name_or_path": str(model), "dataset": str(pairs), "learning_rate": recipe.learning_rate}
    keys |= {"load_best_model_at_end": False, "save_state_steps": None, "bf16": ON_GPU}
    keys |= {"torch_compile": ON_GPU and not recipe.quantized}  # as `auto` decides for the real run's length
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction((CARD - reserve) / torch.cuda.get_device_properties(0).total_memory)
    with quiet_folder() as output, _random_weights():
        plan = plan_of(recipe.with_keys(keys | {"output_dir": output}), CARD if ON_GPU else None)
        result = run_plan(plan)
    print(plan)
    retries = torch.cuda.memory_stats().get("num_alloc_retries", 0) if ON_GPU else 0
    return (
        f"a step: {result.step_ends[1] - result.step_ends[0]:.1f} s; {result.peak / GIB:.1f} GiB allocated, "
        f"{result.reserved / GIB:.1f} reserved, {plan.memory.gpu_peak / GIB:.1f} planned; {retries} allocator retries"
    )


def optimiser_step() -> str:
    """Time the compact optimiser on a sample of parameters, and scale that to one rank of 8 of the 70B."""
    count, device = (2**29, "cuda") if ON_GPU else (2**16, "cpu")
    start_weights, gradient = (0.02 * torch.randn(2, count, device=device)).bfloat16()
    reference = torch.nn.Parameter(start_weights[: 2**22].double())
    reference.grad = gradient[: 2**22].double()
    adamw = torch.optim.AdamW([reference], lr=1e-6, weight_decay=0)
    for _ in range(3):
        adamw.step()
    figures = []
    for fused in (False, True) if ON_GPU else (False,):
        parameter = torch.nn.Parameter(start_weights.clone())
        parameter.grad = gradient
        optimiser = CompactAdamW([parameter], lr=1e-6, fused=fused)
        optimiser.step()  # it makes its state, and compiles
        start = now()
        optimiser.step()
        optimiser.step()
        seconds = (now() - start) / 2 * PARAMETERS / 8 / count
        updates = [
            weights[: 2**22] - start_weights[: 2**22] for weights in (optimiser.exact_weight(parameter), reference)
        ]
        cosine = torch.cosine_similarity(updates[0], updates[1], dim=0, eps=1e-30).item()
        if not cosine > 0.995:
            raise SystemExit(f"The update has a cosine of {cosine:.4f} with AdamW's.")
        figures.append(f"{'fused' if fused else 'unfused'} {seconds:.2f} s, cosine {cosine:.4f}")
    start = now()
    start_weights.to("cpu", copy=True)
    return f"a rank's step of the 70B: {'; '.join(figures)}; {2 * count / (now() - start) / 1e9:.1f} GB/s to the host"


@contextmanager
def _random_weights() -> Iterator[None]:
    """Hand the real loader a state dict in place of files. The layers share their tensors until it copies them."""

    def from_pretrained(_: str, config: Any, dtype: torch.dtype, **options: Any) -> Any:
        @cache
        def tensor(shape: torch.Size) -> torch.Tensor:
            empty = torch.empty(shape, dtype=dtype, device="cuda" if ON_GPU else "cpu")
            return empty.normal_(0, 0.02) if len(shape) > 1 else empty.fill_(1)

        with torch.device("meta"), compat.without_zero3():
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
