"""The ways of sharding a model, and the choice among them.

`Backend` keeps a full copy on every rank. DeepSpeed's ZeRO shards the optimiser's state in stage 1, the gradients too
in stage 2, and the weights too in stage 3.
"""

import gc
import os
import re
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from filelock import FileLock
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from reward_recipes import compat
from reward_recipes.errors import UserError
from reward_recipes.hardware import Hardware
from reward_recipes.recipe.recipe import COMPACT_ADAMW, Recipe
from reward_recipes.storage.settings import read_yaml
from reward_recipes.storage.shipped import starter_folder

OFFLOADS = {"offload_optimizer": "optimiser", "offload_param": "parameter"}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
DEFAULT_SUBGROUP = 10**9
"""ZeRO-3 steps this many of a rank's parameters at a time."""


@dataclass(frozen=True)
class Precision:
    bf16: bool  # whether the model computes in bf16
    weights: str  # the dtype in which the model is loaded
    trained: str  # the dtype of the parameters that are trained, and of their gradients

    @property
    def weight_bytes(self) -> int:
        return getattr(torch, self.weights).itemsize

    @property
    def trained_bytes(self) -> int:
        return getattr(torch, self.trained).itemsize


class Backend:
    name = "no sharding"
    shards_weights = False
    keeps_master_weights = False  # an exact copy of what is trained, so that the model itself may be in bf16
    syncs_every_micro_batch = False  # if so, the ranks must all checkpoint the same layers
    offloads_optimiser = False
    has_memory_model = True

    def __str__(self) -> str:
        return self.name

    def identity(self, ranks: int) -> str:
        """Return what must stay the same for a checkpoint's optimiser state to load."""
        return self.name

    def precision(self, recipe: Recipe, hardware: Hardware) -> Precision:
        bf16 = hardware.bf16 if recipe.bf16 == "auto" else recipe.bf16
        trains_in_bf16 = self.keeps_master_weights or (recipe.uses_compact_adamw and not recipe.use_peft)
        weights: str = recipe.dtype
        if weights == "auto":
            weights = "bfloat16" if bf16 and (trains_in_bf16 or recipe.use_peft) else "float32"
        return Precision(bf16, weights, weights if trains_in_bf16 else "float32")

    def problems(self, recipe: Recipe, hardware: Hardware) -> Iterator[str]:
        """Yield what in the recipe cannot work with this back end."""
        precision = self.precision(recipe, hardware)
        if precision.weights == "bfloat16" and precision.trained == "float32" and not recipe.use_peft:
            yield (
                "`dtype: bfloat16` would lose every update smaller than a bf16 step. Remove it: with `bf16: true` the "
                "model computes in bf16 and keeps fp32 master weights."
            )

    def start(self, recipe: Recipe, hardware: Hardware, hidden_size: int, timeout: int) -> dict[str, Any]:
        """Prepare this rank, and return the `TrainingArguments` that select the back end."""
        if not hardware.has_gpus and hardware.ranks > 1:
            return {"use_cpu": True, "ddp_backend": "gloo"}
        return {"use_cpu": not hardware.has_gpus}


class Fsdp(Backend):
    """Only the launcher's own config selects it, and Accelerate sets it up."""

    name = "FSDP"
    shards_weights = True
    syncs_every_micro_batch = True
    has_memory_model = False

    def problems(self, recipe: Recipe, hardware: Hardware) -> Iterator[str]:
        yield from super().problems(recipe, hardware)
        if recipe.uses_compact_adamw:
            yield "`optim: compact_adamw` does not work under FSDP. Launch without the FSDP config, or remove `optim`."


@contextmanager
def expandable_segments(recipe: Recipe, hardware: Hardware) -> Iterator[None]:
    """Let CUDA's allocator grow and shrink its blocks. Otherwise rows of many lengths fragment a full GPU."""
    has_own_settings = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if not hardware.has_gpus or has_own_settings or recipe.upstream.get("use_vllm"):  # vLLM refuses them
        yield
        return
    compat.set_cuda_allocator("expandable_segments:True")
    try:
        yield
    finally:
        compat.set_cuda_allocator("expandable_segments:False")


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Undo what starting a back end does to this process, so that the next run in it is independent."""
    environment = dict(os.environ)
    compat.reset_accelerate()
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        compat.reset_accelerate()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect()  # a trainer is part of cycles, and holds the model


class Zero(Backend):
    keeps_master_weights = True
    syncs_every_micro_batch = True

    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is DeepSpeed's settings, as the user gave them."""
        zero = config["zero_optimization"]
        self.config = config
        self.stage = int(zero["stage"])
        self.offloaded = [key for key in OFFLOADS if zero.get(key, {}).get("device", "none") != "none"]
        self.shards_weights = self.stage == 3
        self.offloads_optimiser = "offload_optimizer" in self.offloaded
        self.name = f"ZeRO-{self.stage}"
        if self.offloaded:
            self.name += f" with {' and '.join(OFFLOADS[key] for key in self.offloaded)} offload"

    def identity(self, ranks: int) -> str:
        return f"{self} on {ranks} ranks"  # its optimiser files are cut for one number of ranks

    def problems(self, recipe: Recipe, hardware: Hardware) -> Iterator[str]:
        precision = self.precision(recipe, hardware)
        if precision.bf16 != (precision.weights == "bfloat16"):
            yield "Under DeepSpeed `bf16` decides the weights' type. Remove `dtype`."
        if self.offloads_optimiser and recipe.optim not in ("adamw_torch", "adamw_torch_fused"):
            yield "Optimiser offload always runs DeepSpeed's AdamW. Remove `optim`, or set `accelerate_config: auto`."
        elif recipe.uses_compact_adamw and (self.stage != 3 or "optimizer" in self.config):
            yield (
                "Under DeepSpeed, `optim: compact_adamw` needs ZeRO-3 and a config with no `optimizer` of its own. "
                "Set `accelerate_config: auto`."
            )
        if self.shards_weights and recipe.load_in_8bit:
            yield "ZeRO-3 cannot shard 8-bit weights. Use `load_in_4bit`."

    def start(self, recipe: Recipe, hardware: Hardware, hidden_size: int, timeout: int) -> dict[str, Any]:
        """Building `TrainingArguments` from the result switches ZeRO-3 on, so that comes before the model is built."""
        arguments = super().start(recipe, hardware, hidden_size, timeout)
        if "LOCAL_RANK" not in os.environ:  # DeepSpeed wants a process group even for one process
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = str(probe.getsockname()[1])
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed looks there for ninja
        if self.offloads_optimiser:
            _compile_cpu_adam()
        # DeepSpeed calls two collectives by names that torch has replaced, and every rank would say so.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # the launcher's fields are in the config by now
        if not hardware.has_gpus:  # `use_cpu` alone would start plain DDP
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
            os.environ.setdefault("LOCAL_SIZE", str(hardware.ranks_per_host))  # or it runs numactl at every gradient
            # It would compile an all-reduce of its own for minutes. Without that, it uses torch's.
            import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
            PartialState(backend="gloo", timeout=timedelta(seconds=timeout))
            arguments["accelerator_config"] = {"use_configured_state": True}
        return arguments | {"deepspeed": self.deepspeed_config(recipe, hardware, hidden_size)}

    def deepspeed_config(self, recipe: Recipe, hardware: Hardware, hidden_size: int) -> dict[str, Any]:
        """Return the user's settings, with those that the recipe decides or that a usable output depends on."""
        # The user's own `bf16` section is never kept: with any other optimiser, bf16 master weights lose the update.
        bf16: dict[str, Any] = {"enabled": "auto"}
        if recipe.uses_compact_adamw and self.precision(recipe, hardware).bf16:
            bf16 |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        config = {key: value for key, value in self.config.items() if key != "bfloat16"}  # its older name for `bf16`
        config |= dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")
        zero = self.zero_settings(recipe, hardware, hidden_size)
        return config | {"zero_optimization": zero, "bf16": bf16, "fp16": {"enabled": False}}

    def zero_settings(self, recipe: Recipe, hardware: Hardware, hidden_size: int) -> dict[str, Any]:
        square = hidden_size**2  # a Llama layer has about 13 times as many parameters
        sizes = {"reduce_bucket_size": square}
        if self.shards_weights:
            sizes["stage3_prefetch_bucket_size"] = square
            sizes["stage3_param_persistence_threshold"] = 10 * hidden_size
            sizes["sub_group_size"] = DEFAULT_SUBGROUP
        if self.shards_weights and recipe.uses_compact_adamw:  # memory is short, so hold nothing for later
            sizes["sub_group_size"] = 3 * square
            sizes["stage3_max_live_parameters"] = 8 * square
            sizes["stage3_max_reuse_distance"] = 0
        given = self.config["zero_optimization"]
        zero: dict[str, Any] = sizes | {key: given[key] for key in given if key not in sizes or given[key] != "auto"}
        zero["stage"] = self.stage
        if self.shards_weights:
            zero["stage3_gather_16bit_weights_on_model_save"] = True  # or the output would hold no weights
        if self.resumes_in_turn(recipe, hardware):
            zero["pipeline_loading_checkpoint"] = True
        for key in self.offloaded:
            # Torch rounds a pinned buffer up to a power of two, which can nearly double what the host needs.
            zero[key] = {"pin_memory": False} | zero[key]
        return zero

    def resumes_in_turn(self, recipe: Recipe, hardware: Hardware) -> bool:
        """Whether ranks load their optimiser files one after another, which DeepSpeed can do only within one host."""
        is_large = self.offloads_optimiser or recipe.uses_compact_adamw
        return self.shards_weights and is_large and 1 < hardware.ranks == hardware.ranks_per_host


def _compile_cpu_adam() -> None:
    """Compile it now. DeepSpeed would do so only once the model has been downloaded and loaded."""
    from deepspeed.ops.op_builder import CPUAdamBuilder

    builder = CPUAdamBuilder()
    folder = compat.extension_folder(builder.name)
    # Torch's own lock is a file that outlives a kill, and then blocks for ever. Under ours, any such file is stale.
    with FileLock(folder / "reward_recipes.lock"):
        (folder / "lock").unlink(missing_ok=True)
        if not any(folder.glob("*.so")):
            print(f"Compiling DeepSpeed's CPU Adam in {folder}. This takes a minute or two, once.", flush=True)
        try:
            builder.load(verbose=False)
        except Exception as error:  # its builders raise classes of their own
            raise UserError(f"Optimiser offload needs g++ and ninja: {str(error).strip()[-400:]}") from None


def candidates(recipe: Recipe, hardware: Hardware, resumed_backend: str | None = None) -> list[tuple[Backend, Recipe]]:
    """Return the back ends that the run may take, best first, each with the recipe as it would run there.

    `resumed_backend` is the identity of a stopped run's back end, which `auto` then keeps.
    """
    if given := given_backend(recipe):
        return [(given, recipe)]
    unsharded = Backend()
    sharded = Zero({"zero_optimization": {"stage": 3}})
    offloaded = Zero({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}})
    for backend in (unsharded, Zero({"zero_optimization": {"stage": 2}}), sharded, offloaded):
        if str(backend) == (resumed_backend or "").partition(" on ")[0]:
            return [(backend, recipe)]
    if not hardware.has_gpus:  # processes on a CPU share one memory, so sharding gains little
        return [(unsharded, recipe)]

    options = [(unsharded, recipe)]
    if hardware.ranks > 1:
        options.append((sharded, recipe))
    if "optim" not in recipe.upstream and not recipe.use_peft and unsharded.precision(recipe, hardware).bf16:
        options.append((sharded if hardware.ranks > 1 else unsharded, recipe.with_keys({"optim": COMPACT_ADAMW})))
    options.append((offloaded, recipe))
    return [(backend, keys) for backend, keys in options if not any(backend.problems(keys, hardware))] or options[:1]


def given_backend(recipe: Recipe) -> Backend | None:
    """Return the back end that the launcher or the recipe names, or None for `accelerate_config: auto`."""
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        return Fsdp()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        # The launcher hands over its `deepspeed_config` as variables, such as ACCELERATE_DEEPSPEED_ZERO_STAGE.
        names = [name for name in os.environ if name.startswith("ACCELERATE_")]
        given = {re.sub(r"^accelerate_(deepspeed_(?!config))?", "", name.lower()): os.environ[name] for name in names}
        return _zero(given, "The launcher", recipe)
    if recipe.accelerate_config == "auto":
        return None
    if recipe.accelerate_config == "none":
        return Backend()
    path = Path(recipe.accelerate_config)
    if not path.exists() and path.parent == Path("accelerate_configs") and (starter_folder() / path).exists():
        path = starter_folder() / path  # so that a recipe copied on its own still runs
    config = read_yaml(path)
    kind = str(config.get("distributed_type")).upper()
    if kind == "DEEPSPEED":
        return _zero(config.get("deepspeed_config") or {}, str(path), recipe)
    if kind not in ("NO", "MULTI_GPU", "MULTI_CPU"):
        raise UserError(f"{path} has distributed_type {kind}, which a recipe cannot apply. Pass it as --config_file.")
    return Backend()


def _zero(given: dict[str, Any], origin: str, recipe: Recipe) -> Zero:
    """Read the `deepspeed_config` section of one of Accelerate's configs."""
    if given.get("deepspeed_config_file", "none") != "none":
        config = given = read_yaml(Path(given["deepspeed_config_file"]))
    else:
        config = {"zero_optimization": {"stage": given.get("zero_stage", 2)}}
        for key in OFFLOADS:
            device = given.get(f"{key}_device", "none")
            if device != "none":
                config["zero_optimization"][key] = {"device": device, "nvme_path": given.get(f"{key}_nvme_path")}
    if str(given.get("gradient_accumulation_steps", 1)) not in ("1", "auto"):
        raise UserError(f"{origin} sets gradient_accumulation_steps. Remove it, and use `global_batch_size`.")
    clipping = given.get("gradient_clipping", "auto")
    if clipping != "auto" and float(clipping) != recipe.max_grad_norm:
        raise UserError(f"{origin} sets gradient_clipping. Remove it, and use `max_grad_norm`.")
    stage = config.get("zero_optimization", {}).get("stage")
    if str(stage) not in ("0", "1", "2", "3"):
        raise UserError(f"{origin} gives the ZeRO stage {stage!r}. Use 1, 2 or 3.")
    return Zero(config)
