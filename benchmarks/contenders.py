"""One timed training run, ours or stock TRL's, on the same model, pairs, order and loss."""

import contextlib
import gc
import io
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

import datasets
import torch
import transformers
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

from reward_recipes.data import load_split
from reward_recipes.methods.bradley_terry import BradleyTerryRecipe
from reward_recipes.modeling.examples import tokens_needed
from reward_recipes.recipe.plan import Plan
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training.checks import check_before_loading
from reward_recipes.training.run import build_trainer, trainer_arguments

ON_GPU = torch.cuda.is_available()
UPSTREAM = {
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


@dataclass
class Result:
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    tokens: int = 0
    """Computed, padding included."""
    peak: float = 0.0
    reserved: float = 0.0
    plan: dict[str, Any] = field(default_factory=dict)


def recipe_for(job: Job, folder: str, **keys: Any) -> Recipe:
    settings: dict[str, Any] = {"use_peft": job.lora, "gradient_checkpointing": job.checkpointing, "skip_plan": True}
    upstream = UPSTREAM | {"num_train_epochs": 1 + job.warm_up}
    recipe = BradleyTerryRecipe(
        job.model, str(job.pairs), folder, loss="margin", global_batch_size=job.global_batch_size
    )
    return replace(recipe, upstream=upstream, **settings | keys)


def ours(job: Job, **keys: Any) -> Result:
    with quiet_folder() as folder:
        plan = check_before_loading(recipe_for(job, folder, **keys), "the benchmark")
        result = _timed(build_trainer(plan, trainer_arguments(plan)), job)
    result.plan = _facts(plan)
    return result


def stock(job: Job, batch: int = 8, grouped: bool = False) -> Result:
    """`grouped` sorts each step by length and pads to no multiple: the best batches that give the same gradient."""
    rows, size = load_split(job.pairs, "train"), job.global_batch_size
    if grouped:
        steps = [rows[start : start + size] for start in range(0, len(rows), size)]
        rows = [row for step in steps for row in sorted(step, key=_characters)]
    torch.backends.cuda.enable_cudnn_sdp(True)
    with quiet_folder() as folder:
        args = RewardConfig(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=size // batch,
            num_train_epochs=1 + job.warm_up,
            max_length=4096,
            activation_checkpointing=bool(job.checkpointing),
            pad_to_multiple_of=None if grouped else "auto",
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            model_init_kwargs={"dtype": "bfloat16" if ON_GPU and job.lora else "float32", "use_kernels": False},
            **UPSTREAM,
        )
        adapter = LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
        pairs = datasets.Dataset.from_list(rows)
        return _timed(
            RewardTrainer(job.model, args, train_dataset=pairs, peft_config=adapter if job.lora else None), job
        )


def isolated(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """In a process of its own, which gives it its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def check_agreement(name: str, found: Sequence[float], expected: Sequence[float], tolerance: float) -> float:
    distance = max(abs(first - second) for first, second in zip(found, expected, strict=True))
    if not distance <= tolerance:
        sys.exit(f"{name} gives {found}, against {expected}. The speeds cannot be compared.")
    return distance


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
        first, second = map(len, example.sequences)
        attended += (first**2 + second**2 - (first + second - tokens_needed([example])) ** 2) / 2
    # Forward, the gradient of the inputs, and unless the weights are frozen their gradient too.
    linear = 2 * (2 * shape.linear + 3 * shape.lora_width * 16 if plan.recipe.use_peft else 3 * shape.linear)
    terms = plan.memory.gpu if ON_GPU else plan.memory.host
    return {
        "pairs": len(examples),
        "needed": tokens,
        "flops": tokens * linear + attended * 12 * shape.queries * shape.layers,
        "terms": terms,
        "choice": tuple(plan.micro_batching),
    }


class _Stopwatch(transformers.TrainerCallback):
    def __init__(self, result: Result) -> None:
        self.result, self.start = result, 0.0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.result.tokens, self.start = 0, now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.result.seconds = now() - self.start

    def count(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self.result.tokens += inputs[0].numel()


def _timed(trainer: Any, job: Job) -> Result:
    result = Result()
    trainer.add_callback(stopwatch := _Stopwatch(result))
    trainer.model.get_input_embeddings().register_forward_pre_hook(stopwatch.count)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    result.losses = losses[: len(losses) // (1 + job.warm_up)]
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
