"""How a key is declared, and tables of the keys that pass through to TRL: their defaults, types and aliases."""

import ast
import builtins
import typing
from collections import defaultdict
from dataclasses import field
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from reward_recipes import compat

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

TRL_DEFAULTS: dict[str, Any] = {"num_train_epochs": 1, "eval_strategy": "epoch", "logging_steps": 1, "seed": 42}

# TRL's own types for these admit values that cannot work.
NARROWER_TYPES: dict[str, Any] = {
    **dict.fromkeys(("learning_rate", "beta"), NonNegative),
    **dict.fromkeys(("num_train_epochs", "save_steps", "temperature"), Positive),
    **dict.fromkeys(("max_completion_length", "num_generations_eval"), PositiveInt),
    "num_generations": Annotated[int, Field(ge=2)],
    "train_sampling_strategy": Literal["random", "sequential"],
    "seed": Annotated[int, Field(ge=0, lt=2**32)],
    "eval_strategy": Literal["no", "steps", "epoch"],
    "save_strategy": Literal["no", "steps", "epoch", "best"],
}

# The prefixes of TRL's keys that are not part of a run's identity. Ours are declared with `free_key`.
TRL_KEYS_FREE_TO_CHANGE = (
    *("save_", "eval_", "log", "report_to", "run_name", "project", "trackio_", "disable_tqdm", "debug"),
    *("activation_", "ddp_", "torch_", "use_cpu", "skip_", "vllm_", "num_completions_to_print"),
)

# Key prefixes -> (switch, required value, default value). For example, `lora_*` needs `use_peft: true`.
SWITCHES: dict[tuple[str, ...], tuple[str, Any, Any]] = {
    ("lora_", "use_rslora", "use_dora"): ("use_peft", True, False),
    ("bnb_4bit_", "use_bnb_nested_quant"): ("load_in_4bit", True, False),
    ("vllm_",): ("use_vllm", True, False),
    ("eval_steps",): ("eval_strategy", "steps", TRL_DEFAULTS["eval_strategy"]),
    ("save_steps", "save_state_steps"): ("save_strategy", "steps", "steps"),
}

ALIASES = {
    "activation_checkpointing": "gradient_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}

# Advice -> the keys that are refused with it.
REFUSED = {
    "Use `loss`.": "loss_type",
    "Use `dataset`, with a folder that `reward-recipes prep` wrote.": "dataset_name dataset_config",
    "Use `dtype`.": "torch_dtype bnb_4bit_quant_storage",
    "Use `bf16`: fp16 overflows, and skips the steps in which it does.": "fp16 fp16_full_eval bf16_full_eval",
    "Use `warmup_steps`, which takes a share of the run too.": "warmup_ratio",
    "Use `global_batch_size` for the step, and `micro_batch_tokens` for memory.": (
        "gradient_accumulation_steps per_device_train_batch_size per_device_eval_batch_size auto_find_batch_size "
        "pad_to_multiple_of average_tokens_across_devices generation_batch_size steps_per_generation num_iterations"
    ),
    "Use `accelerate_config`, or the launcher's --config_file.": (
        "deepspeed fsdp fsdp_config parallelism_config accelerator_config local_rank ddp_static_graph"
    ),
    "Use the model keys, such as `dtype` and `model_revision`.": "model_init_kwargs",
    "Use `torch_compile`.": "torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config",
    "Use `chat_template_path`.": "eos_token",
    "Rerunning the command resumes from the last complete checkpoint, which every node must be able to read.": (
        "resume_from_checkpoint ignore_data_skip save_only_model save_on_each_node"
    ),
    "Every run saves on SIGTERM. Remove it, or use `time_limit`.": "enable_jit_checkpoint",
    "Use --overwrite.": "overwrite_output_dir",
    "Run `reward-recipes export`, then `hf upload`.": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "The reference is always the model that the run starts from. Remove it.": (
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"
    ),
    "It has no effect on this trainer: remove it.": (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order dataset_num_proc remove_unused_columns label_names "
        "length_column_name label_smoothing_factor prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "eval_accumulation_steps include_for_metrics batch_eval_metrics include_num_input_tokens_seen use_cache "
        "logging_nan_inf_filter neftune_noise_alpha do_train do_eval do_predict"
    ),
}


def key(default: Any, meaning: str) -> Any:
    """Declare a field of a `Recipe` that is part of a run's identity: a stopped run resumes only if it is unchanged.

    Args:
        default: The value of a key that the recipe leaves out.
        meaning: What `reward-recipes docs keys` says about it.
    """
    return field(default=default, metadata={"meaning": meaning})


def free_key(default: Any, meaning: str) -> Any:
    """Declare a key with another value of which a stopped run may resume."""
    return field(default=default, metadata={"meaning": meaning, "is_free": True})


def path_key(default: Any, meaning: str) -> Any:
    """Declare a key that names a file, a folder or a model. A run's identity has the content, and not the name."""
    return field(default=default, metadata={"meaning": meaning, "is_free": True, "is_path": True})


class TrlKey(NamedTuple):
    hint: Any
    default: Any


@cache
def trl_keys(config: str) -> dict[str, TrlKey]:
    """Read the fields of an installed config of TRL's from its source. A test compares them with the class's.

    Importing the class takes three seconds, for which a mistake in a recipe should not have to wait.
    """
    # Any other name in a type is an enum of texts, or belongs to a key that is refused.
    names = defaultdict(lambda: str, vars(builtins) | vars(typing), default_optim="adamw_torch_fused")
    keys = {}
    for name, file in compat.trl_config_source(config).items():
        definition: Any = next(node for node in ast.parse(file.read_bytes()).body if getattr(node, "name", "") == name)
        for node in definition.body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):  # name: type = field(default=...)
                arguments = {argument.arg: ast.unparse(argument.value) for argument in node.value.keywords}
                hint = eval(ast.unparse(node.annotation), {}, names)
                keys[ast.unparse(node.target)] = TrlKey(hint, eval(arguments.get("default", "None"), {}, names))
    return keys


def by_key(*tables: dict[str, str]) -> dict[str, str]:
    """Turn tables such as `REFUSED` into each key's advice."""
    return {name: advice for table in tables for advice, names in table.items() for name in names.split()}


def unmet_switch(name: str, values: dict[str, Any]) -> tuple[str, list[Any]] | None:
    """Return the switch, and the values of it that the key `name` needs, if `values` has none of them."""
    for prefixes, (switch, needed, default) in SWITCHES.items():
        if name.startswith(prefixes) and values.get(switch, default) != needed:
            return switch, [needed]
    return None
