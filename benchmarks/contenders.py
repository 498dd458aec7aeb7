"""One timed training run, ours or stock TRL's, on the same model, pairs, order and loss."""

import contextlib
import gc
import io
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
import transformers
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from reward_recipes.backends.sharding import expandable_segments, restoring_process_state
from reward_recipes.data.prepared import load_split
from reward_recipes.hardware import this_hardware
from reward_recipes.methods import RECIPES, method_for
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.tokens.examples import tokens_needed
from reward_recipes.training.arguments import start_backend
from reward_recipes.training.run import build_trainer, plan_run
from reward_recipes.training.saving.run_folder import Run, RunFolder

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
NEW_PROCESS = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
LOSS_TOLERANCE, NORM_TOLERANCE = (0.1, 0.2) if ON_GPU else (1e-4, 1e-2)
STOCK: dict[str, tuple[Any, Any, str]] = {
    "bt": (RewardTrainer, RewardConfig, "SEQ_CLS"),
    "dpo": (DPOTrainer, DPOConfig, "CAUSAL_LM"),
}
OWN_KEYS: dict[str, dict[str, Any]] = {"bt": {"loss": "margin"}, "regression": {"head_init_std": 0}}
UPSTREAM: dict[str, Any] = {
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "eval_strategy": "no",
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Job:
    model: str
    pairs: Path
    global_batch_size: int
    lora: bool = True
    checkpointing: bool | str = True
    warm_up: bool = False
    """Go through the pairs once untimed, so that no contender pays for meeting a new shape."""
    method: str = "bt"


@dataclass
class Result:
    seconds: float = 0.0
    step_ends: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    tokens: int = 0
    """Computed, padding included."""
    peak: float = 0.0
    reserved: float = 0.0
    plan: dict[str, Any] = field(default_factory=dict)


def recipe_for(job: Job, folder: str, **keys: Any) -> Recipe:
    settings: dict[str, Any] = {
        "use_peft": job.lora,
        "gradient_checkpointing": job.checkpointing,
        "accelerate_config": "none",
        "torch_compile": False,
    }
    settings |= {"global_batch_size": job.global_batch_size} | OWN_KEYS.get(job.method, {})
    recipe = RECIPES[job.method](job.model, str(job.pairs), folder)
    return recipe.with_keys(UPSTREAM | {"num_train_epochs": 1 + job.warm_up} | settings | keys)


def plan_of(recipe: Recipe, memory: float | None = None) -> Plan:
    """`memory` is the bytes that the plan is told the device has, as a container's limit would tell it."""
    hardware = this_hardware(recipe.use_cpu)
    if memory:
        # A rank that stands in for a node's eight must be planned for that node's host, and not for this one.
        limit: dict[str, Any] = {"gpu_memory": memory, "host_memory": math.inf} if ON_GPU else {"host_memory": memory}
        hardware = replace(hardware, **limit)
    return plan_run(method_for(recipe), RunFolder(recipe), hardware).plan


def trainer_of(plan: Plan) -> Any:
    method = method_for(plan.recipe)
    args, _ = start_backend(method, plan)
    assert plan.inputs is not None
    return build_trainer(Run(method, plan, plan.inputs), args)


def ours(job: Job, memory: float | None = None, **keys: Any) -> Result:
    with quiet_folder() as folder:
        return run_plan(plan_of(recipe_for(job, folder, **keys), memory), job.warm_up)


def run_plan(plan: Plan, warm_up: bool = False) -> Result:
    with restoring_process_state(), expandable_segments(plan.recipe, plan.hardware):
        result = timed(trainer_of(plan), warm_up)
    result.plan = _facts(plan)
    return result


def stock(job: Job, batch: int = 8, grouped: bool = False) -> Result:
    """`grouped` sorts each step by length and pads to no multiple: the best batches that give the same gradient."""
    rows, size = load_split(job.pairs, "train"), job.global_batch_size
    if grouped:
        steps = [rows[start : start + size] for start in range(0, len(rows), size)]
        rows = [row for step in steps for row in sorted(step, key=_characters)]
    torch.backends.cuda.enable_cudnn_sdp(True)
    trainer_class, config_class, task = STOCK[job.method]
    with quiet_folder() as folder:
        args = config_class(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=size // batch,
            num_train_epochs=1 + job.warm_up,
            max_length=4096,
            activation_checkpointing=bool(job.checkpointing),
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            model_init_kwargs={"dtype": "bfloat16" if ON_GPU and job.lora else "float32", "use_kernels": False},
            **UPSTREAM | ({"pad_to_multiple_of": None} if grouped else {}),
        )
        adapter = LoraConfig(task_type=task, r=16, lora_alpha=32, target_modules="all-linear") if job.lora else None
        trainer = trainer_class(
            job.model, args=args, train_dataset=datasets.Dataset.from_list(rows), peft_config=adapter
        )
        return timed(trainer, job.warm_up)


def isolated(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """In a process of its own, which gives it its own peak memory."""
    with ProcessPoolExecutor(1, NEW_PROCESS) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def check_agreement(name: str, found: Sequence[float], expected: Sequence[float], tolerance: float) -> float:
    distance = max(abs(first - second) for first, second in zip(found, expected, strict=True))
    if not distance <= tolerance:
        sys.exit(f"{name} gives {found}, against {expected}. The speeds cannot be compared.")
    return distance


def check_norms(name: str, found: Result, expected: Result) -> float:
    ratios = [norm / other for norm, other in zip(found.gradient_norms, expected.gradient_norms, strict=True)]
    return check_agreement(f"The relative gradient norm of {name}", ratios, [1] * len(ratios), NORM_TOLERANCE)


def matrix_product_peak() -> float:
    """FLOP/s of a large product: bf16 on a GPU, fp32 on a CPU."""
    side, dtype, device = (8192, torch.bfloat16, "cuda") if ON_GPU else (2048, torch.float32, "cpu")
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    times = []
    for _ in range(6):
        start = now()
        left @ right
        times.append(now() - start)
    return 2 * side**3 / min(times)


def peak_memory() -> int:
    """Bytes: allocated on the GPU, or resident on the CPU."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def _facts(plan: Plan) -> dict[str, Any]:
    """What the plan foresaw, and the work needed: no padding, no prefix twice in a step, no recomputation."""
    assert plan.inputs is not None
    examples, shape = plan.inputs.splits["train"].examples, plan.shape
    size = plan.recipe.global_batch_size
    tokens = sum(tokens_needed(examples[start : start + size]) for start in range(0, len(examples), size))
    attended = 0.0
    for example in examples:
        lengths = list(map(len, example.sequences))
        attended += (sum(length**2 for length in lengths) - (sum(lengths) - tokens_needed([example])) ** 2) / 2
    # Forward, the gradient of the inputs, and unless the weights are frozen their gradient too.
    linear = 2 * (2 * shape.linear + 3 * shape.lora_width * 16 if plan.recipe.use_peft else 3 * shape.linear)
    terms = plan.memory.gpu if ON_GPU else plan.memory.host
    return {
        "pairs": len(examples),
        "needed": tokens * (1 + plan.recipe.workload.reference_passes),
        "flops": tokens * linear + attended * 12 * shape.queries * shape.layers,
        "terms": terms,
        "choice": tuple(plan.micro_batching),
    }


class _Stopwatch(transformers.TrainerCallback):
    """It times the last epoch. The first includes all that `train` does before it, such as DPO's reference pass."""

    def __init__(self, result: Result) -> None:
        self.result, self.start = result, now()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            self.result.tokens, self.start = 0, now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.result.seconds = now() - self.start

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.result.step_ends.append(now())

    def count(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self.result.tokens += inputs[0].numel()


def timed(trainer: Any, warm_up: bool) -> Result:
    torch.manual_seed(0)  # the same adapter for every contender, however many random numbers it has drawn before
    for name, weight in trainer.model.named_parameters():
        if "lora_A" in name:
            torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
    result = Result()
    trainer.add_callback(stopwatch := _Stopwatch(result))
    trainer.model.get_input_embeddings().register_forward_pre_hook(stopwatch.count)
    # On a CPU, TRL makes logits for the prompts too, which it skips on a GPU. That would flatter us several times over.
    with patch("trl.trainer.utils._use_triton", return_value=True):
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    steps = steps[: len(steps) // (1 + warm_up)]
    result.losses, result.gradient_norms = ([float(step[name]) for step in steps] for name in ("loss", "grad_norm"))
    result.peak, result.reserved = peak_memory(), torch.cuda.max_memory_reserved() if ON_GPU else 0
    return result


@contextlib.contextmanager
def quiet_folder() -> Iterator[str]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield folder


def _characters(row: dict[str, Any]) -> int:
    return max(sum(len(message["content"]) for message in row["prompt"] + row[side]) for side in ("chosen", "rejected"))
