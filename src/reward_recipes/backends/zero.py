"""DeepSpeed's ZeRO. Stage 1 shards the optimiser's state, stage 2 the gradients too, and stage 3 the weights too."""

import os
import socket
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from filelock import FileLock

from reward_recipes import compat
from reward_recipes.backends.base import Backend, ModelSize, Precision, StateMemory, Traffic
from reward_recipes.errors import UserError
from reward_recipes.hardware import Hardware
from reward_recipes.recipe.recipe import Recipe

OFFLOAD_KEYS = ("offload_optimizer", "offload_param")
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
BACKWARD_GATHERS = 1.4
"""How often ZeRO-3 gathers a layer in a checkpointed backward pass, as counted in a fake process group."""
DEFAULT_SUBGROUP = 10**9
"""ZeRO-3 steps this many of a rank's parameters at a time."""


@dataclass(frozen=True)
class Zero(Backend):
    config: dict[str, Any] = field(default_factory=dict)  # DeepSpeed's settings, as the user gave them

    @classmethod
    def of_stage(cls, stage: int, offload: bool = False) -> "Zero":
        offloading = {"offload_optimizer": {"device": "cpu"}} if offload else {}
        return cls({"zero_optimization": {"stage": stage, **offloading}})

    def __str__(self) -> str:
        parts = zip(("optimiser", "parameter"), OFFLOAD_KEYS, strict=True)
        offloaded = " and ".join(name for name, key in parts if self._offloads(key))
        return f"ZeRO-{self.stage} with {offloaded} offload" if offloaded else f"ZeRO-{self.stage}"

    def identity(self, ranks: int) -> str:
        return f"{self} on {ranks} ranks"  # its optimiser files are cut for one number of ranks

    @property
    def stage(self) -> int:
        return self.config["zero_optimization"]["stage"]

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def keeps_master_weights(self) -> bool:
        return True

    @property
    def syncs_every_micro_batch(self) -> bool:
        return True

    @property
    def offloads_optimiser(self) -> bool:
        return self._offloads("offload_optimizer")

    def _offloads(self, key: str) -> bool:
        return self.config["zero_optimization"].get(key, {}).get("device", "none") != "none"

    def problems(self, recipe: Recipe, precision: Precision) -> Iterator[str]:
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

    def missing_packages(self) -> Iterator[str]:
        if not find_spec("deepspeed"):
            yield f'{self} needs DeepSpeed: run `pip install ".[deepspeed]"`.'

    def memory(self, size: ModelSize, recipe: Recipe, precision: Precision, hardware: Hardware) -> StateMemory:
        ranks, weight_bytes = hardware.ranks, precision.weight_bytes
        own_parameters = size.trained / (ranks if self.stage >= 1 else 1)
        # With the compact optimiser, the master weights are the model's own, and so take no memory.
        master_bytes = weight_bytes if recipe.uses_compact_adamw else 4
        held_bytes = size.moments + (0 if recipe.uses_compact_adamw else master_bytes)
        stepped_at_once = own_parameters
        if self.shards_weights and not self.offloads_optimiser:
            stepped_at_once = min(own_parameters, self._zero_settings(recipe, hardware, size.hidden)["sub_group_size"])
        gpu = {
            "weights": size.weights / (ranks if self.shards_weights else 1),
            "gradients": size.trained * weight_bytes / (ranks if self.stage >= 2 else 1),
            "optimiser": own_parameters * held_bytes,
            "working copies": 0.0,
        }
        gpu["gradients"] += stepped_at_once * master_bytes
        gathered_embedding = 0.0
        if self.shards_weights:
            gpu["working copies"] = 2 * size.layer * weight_bytes  # the layers gathered now and next
            gathered_embedding = size.largest_tensor * weight_bytes * (1 if recipe.use_peft else 2)

        host = {}
        offloaded = ["optimiser", "gradients"] if self.offloads_optimiser else []
        offloaded += ["weights"] if self._offloads("offload_param") else []
        for term in offloaded:
            host[term], gpu[term] = gpu[term] * hardware.ranks_per_host, 0.0
        # To resume, a rank reads its optimiser file beside its own state. With offload it adopts the moments as read.
        readers = 1 if self._resumes_in_turn(recipe, hardware) else hardware.ranks_per_host
        resuming = readers * own_parameters * (master_bytes + (0 if self.offloads_optimiser else size.moments))
        # Under ZeRO-3 the first rank reads the whole model, and gathers the trained weights for each save.
        gathered = size.trained * weight_bytes if recipe.quantized else size.weights
        host["loading, saving, resuming"] = max(gathered if self.shards_weights else 0, resuming)

        copies_of_weights = 1 if self.shards_weights else 2
        checkpoint = size.trained * (size.moments + master_bytes + copies_of_weights * weight_bytes)
        checkpoint += (copies_of_weights + 1) * size.frozen  # DeepSpeed saves those again
        return StateMemory(gpu, host, checkpoint, gathered_embedding)

    def traffic(self, size: ModelSize, precision: Precision) -> Traffic:
        gradients = size.trained * precision.weight_bytes
        if self.shards_weights:
            gathers = 1 + BACKWARD_GATHERS * size.trained_share
            return Traffic(each_micro_batch=gathers * size.weights + gradients, each_step=0)
        return Traffic(each_micro_batch=gradients, each_step=gradients)  # the updated weights are gathered once

    def stepped_tensors(self, model: Any, optimiser: Any) -> list[Any]:
        return model.optimizer.fp32_partitioned_groups_flat  # ZeRO-3's name, whatever their dtype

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
        if hardware.gpu_memory is None:  # `use_cpu` alone would start plain DDP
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
        zero = self._zero_settings(recipe, hardware, hidden_size)
        return config | {"zero_optimization": zero, "bf16": bf16, "fp16": {"enabled": False}}

    def _zero_settings(self, recipe: Recipe, hardware: Hardware, hidden_size: int) -> dict[str, Any]:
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
        if self.shards_weights:
            zero["stage3_gather_16bit_weights_on_model_save"] = True  # or the output would hold no weights
        if self._resumes_in_turn(recipe, hardware):
            zero["pipeline_loading_checkpoint"] = True
        for key in filter(self._offloads, OFFLOAD_KEYS):
            # Torch rounds a pinned buffer up to a power of two, which can nearly double what the host needs.
            zero[key] = {"pin_memory": False} | zero[key]
        return zero

    def _resumes_in_turn(self, recipe: Recipe, hardware: Hardware) -> bool:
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
