"""The keys of a recipe: ours, and those that pass through to TRL."""

from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field, PositiveInt
from trl import DPOConfig, RewardConfig, RLOOConfig

Auto = Literal["auto"]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
CONFIGS: dict[str, Any] = {"bt": RewardConfig, "regression": RewardConfig, "dpo": DPOConfig, "rloo": RLOOConfig}


@dataclass(frozen=True)
class Recipe:
    model_name_or_path: str
    dataset: str
    output_dir: str

    method: Literal["bt", "regression", "dpo", "rloo"] = "bt"
    loss: Literal["regular", "margin", "scaled"] = "regular"
    attributes: list[str] | None = None
    attribute_weights: dict[str, Annotated[float, Field(allow_inf_nan=False)]] | Literal["fit"] | None = None
    validation_pairs: str | None = None
    reward_model: str | None = None
    missing_eos_penalty: NonNegative | None = None

    global_batch_size: PositiveInt = 64
    max_length: PositiveInt = 4096
    micro_batch_tokens: PositiveInt | Auto = "auto"
    packing: bool | Auto = "auto"
    gradient_checkpointing: bool | Auto = "auto"
    accelerate_config: str | None = None
    torch_compile: bool = False
    bf16: bool | Auto = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    model_revision: str | None = None
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    chat_template_path: str | None = None
    pad_token: str | None = None
    disable_dropout: bool = True

    use_peft: bool = False
    lora_r: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    lora_target_modules: list[str] | str = "all-linear"
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: Literal["SEQ_CLS", "CAUSAL_LM"] | None = None
    use_rslora: bool = False
    use_dora: bool = False

    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    use_bnb_nested_quant: bool = False

    save_total_limit: PositiveInt = 2
    time_limit: str | None = None
    skip_plan: bool = False
    overwrite: bool = False

    upstream: dict[str, Any] = field(default_factory=dict)
    """The other keys that the recipe sets, of TRL's config for its method."""

    def setting(self, key: str) -> Any:
        """The value in force for a key that passes through."""
        return self.passed_on.get(key, getattr(CONFIGS[self.method], key))

    @property
    def passed_on(self) -> dict[str, Any]:
        """The recipe's keys for TRL, over those of our defaults that differ from TRL's."""
        return UPSTREAM_DEFAULTS | ({"num_generations": 4} if self.method == "rloo" else {}) | self.upstream

    def flat(self) -> dict[str, Any]:
        """Every setting that takes effect, as a recipe file would hold it."""
        values = {key: value for key, value in asdict(self).items() if key != "upstream"} | self.passed_on
        return {key: value for key, value in values.items() if value is not None and not unmet_switch(key, values)}

    @property
    def trains_policy(self) -> bool:
        """Whether the model is a language model, not a reward model."""
        return self.method in ("dpo", "rloo")

    @property
    def task_type(self) -> str:
        return "CAUSAL_LM" if self.trains_policy else "SEQ_CLS"

    @property
    def quantized(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    @property
    def time_limit_seconds(self) -> int | None:
        """Written as Slurm writes it: minutes, hours:minutes:seconds, or days-hours:minutes:seconds."""
        if self.time_limit is None:
            return None
        days, _, clock = self.time_limit.rpartition("-")
        hours, minutes, seconds = clock.split(":") if ":" in clock else (0, clock, 0)
        return round(((int(days or 0) * 24 + int(hours)) * 60 + float(minutes)) * 60 + int(seconds))


UPSTREAM_DEFAULTS: dict[str, Any] = {"num_train_epochs": 1, "eval_strategy": "epoch", "seed": 42}

# A key on the left takes effect only while the switch on the right has one of those values.
SWITCHES: dict[tuple[str, ...], tuple[str, tuple[Any, ...]]] = {
    ("lora_", "use_rslora", "use_dora"): ("use_peft", (True,)),
    ("bnb_4bit_", "use_bnb_nested_quant"): ("load_in_4bit", (True,)),
    ("center_rewards_coefficient",): ("method", ("bt",)),
    ("loss",): ("method", ("bt", "dpo")),
    ("attribute", "validation_pairs"): ("method", ("regression",)),
    ("reward_model", "missing_eos_penalty"): ("method", ("rloo",)),
    ("packing", "torch_compile", "train_sampling_strategy", "data_seed", "dataloader_drop_last"): (
        "method",
        ("bt", "regression", "dpo"),
    ),
    ("vllm_",): ("use_vllm", (True,)),
    ("eval_steps",): ("eval_strategy", ("steps",)),
    ("save_steps",): ("save_strategy", ("steps",)),
}

ALIASES = {
    "activation_checkpointing": "gradient_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}

_REFUSED = {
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
    "Use `chat_template_path`.": "eos_token chat_template_kwargs",
    "Rerunning the command resumes from the last whole checkpoint, which every node must be able to read.": (
        "resume_from_checkpoint ignore_data_skip save_only_model save_on_each_node"
    ),
    "Use `time_limit`.": "enable_jit_checkpoint",
    "Use --overwrite.": "overwrite_output_dir",
    "Run `reward-recipes export`, then `hf upload`.": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "DPO here has the losses that `loss` names, against a fixed reference that is computed once. Remove it.": (
        "loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing use_weighting discopop_tau "
        "precompute_ref_log_probs precompute_ref_batch_size truncation_mode padding_free"
    ),
    "The reference is always the model that the run starts from. Remove it.": (
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"
    ),
    "It would round the weights that are being trained. Use `use_vllm`.": (
        "use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged"
    ),
    "It has no effect on this trainer: remove it.": (
        "reward_weights epsilon epsilon_high log_multimodal "
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order dataset_num_proc remove_unused_columns label_names "
        "length_column_name label_smoothing_factor prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "eval_accumulation_steps include_for_metrics batch_eval_metrics include_num_input_tokens_seen use_cache "
        "logging_nan_inf_filter neftune_noise_alpha do_train do_eval do_predict"
    ),
}
REFUSED = {key: advice for advice, keys in _REFUSED.items() for key in keys.split()}


def unmet_switch(key: str, values: dict[str, Any]) -> tuple[str, tuple[Any, ...]] | None:
    """The switch and the values of it without which `key` does nothing, if `values` has none of them."""
    methods = tuple(method for method in CONFIGS if key in upstream_keys(method))
    for prefixes, (switch, needed) in [((key,) if methods else (), ("method", methods)), *SWITCHES.items()]:
        default = getattr(Recipe, switch, None) or getattr(RewardConfig, switch, None)
        if key.startswith(prefixes) and values.get(switch, default) not in needed:
            return switch, needed
    return None


@cache
def own_keys() -> dict[str, Any]:
    hints = get_type_hints(Recipe, include_extras=True)
    return {key: hint for key, hint in hints.items() if key != "upstream"}


@cache
def upstream_keys(method: str | None = None) -> dict[str, Any]:
    """Of one method, or of all. Read from the installed TRL, so that a recipe is checked against what will run."""
    if method is None:
        return {key: hint for each in CONFIGS for key, hint in upstream_keys(each).items()}
    taken = own_keys().keys() | REFUSED.keys() | ALIASES.keys()
    taken |= {"router_aux_loss_coef"} if method == "dpo" else set()  # a packed row has no per-pair balance to add
    hints = {each.name: each.type for each in fields(CONFIGS[method]) if each.init and each.name not in taken}
    positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
    narrower = {
        **dict.fromkeys(("learning_rate", "beta"), NonNegative),
        **dict.fromkeys(("num_train_epochs", "save_steps", "temperature"), positive),
        **dict.fromkeys(("max_completion_length", "num_generations_eval"), PositiveInt),
        "num_generations": Annotated[int, Field(ge=2)],
        "train_sampling_strategy": Literal["random", "sequential"],
        "seed": Annotated[int, Field(ge=0, lt=2**32)],
        "eval_strategy": Literal["no", "steps", "epoch"],
        "save_strategy": Literal["no", "steps", "epoch", "best"],
    }
    return {key: narrower.get(key, hint) for key, hint in hints.items()}
