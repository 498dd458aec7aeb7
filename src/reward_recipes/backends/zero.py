"""DeepSpeed's ZeRO. Stage 1 shards the optimiser's state, stage 2 the gradients too, and stage 3 the weights too."""

import os
import socket
import sys
import warnings
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

from accelerate import PartialState
from filelock import FileLock

from reward_recipes import compat
from reward_recipes.backends.base import Backend
from reward_recipes.errors import UserError
from reward_recipes.hardware import Hardware
from reward_recipes.recipe.recipe import Recipe

OFFLOADS = {"offload_optimizer": "optimiser", "offload_param": "parameter"}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
DEFAULT_SUBGROUP = 10**9
"""ZeRO-3 steps this many of a rank's parameters at a time."""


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
