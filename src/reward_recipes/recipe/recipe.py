"""A recipe is data: the keys that every method shares, and the figures that follow from them."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

from reward_recipes.recipe import keys
from reward_recipes.recipe.keys import NonNegative, Positive, free_key, key, path_key

Auto = Literal["auto"]
COMPACT_ADAMW = "compact_adamw"


@dataclass(frozen=True)
class Workload:
    """The figures from which the planner works out a method's memory and time."""

    sequences_per_example: int = 1
    reference_passes: int = 0  # forward passes over the data before training, or by a second model
    drops_last_step: bool = False  # whether an epoch leaves out a last step that is not full
    samples: int = 1  # responses that are generated for each example
    generated_tokens: int = 0  # the most tokens in a generated response
    holds_reference: bool = False  # whether a frozen copy of the model is in memory, where no adapter can be turned off
    reward_model: str | None = None  # a reward model that every rank loads


@dataclass(frozen=True)
class Recipe:
    """Each field is a key. A method's recipe adds its own, and gives `method` the method's name as its default.

    Every key is read as an attribute, those of `trl_config` too: `recipe.max_length`, `recipe.learning_rate`.
    """

    model_name_or_path: str = path_key("", "The base model: a folder or a hub id. A reward model keeps its head")
    dataset: str = path_key("", "A folder that `prep` wrote")
    output_dir: str = path_key("", "The run's folder")
    method: str = key("", "What is trained, and on which kind of label")
    validation_sets: dict[str, str] | None = path_key(None, "Names for other prepared folders to validate on")

    global_batch_size: PositiveInt = key(64, "Pairs, responses or prompts in a step, on any number of ranks")
    max_length: PositiveInt = key(4096, "Tokens in a conversation. Longer rows are dropped and counted")
    micro_batch_tokens: PositiveInt | Auto = free_key("auto", "Tokens in a pass. The gradient is the same for any")
    packing: bool | Auto = free_key("auto", "`true` insists on the packed path, and `false` pads")
    gradient_checkpointing: bool | Auto = free_key("auto", "`auto` recomputes as few layers as memory allows")
    accelerate_config: str = path_key("auto", "`auto` takes the first sharding that fits. Or `none`, or a config file")
    torch_compile: bool | Auto = free_key("auto", "Fuse small operations. `auto` does for long bf16 runs on a GPU")
    bf16: bool | Auto = free_key("auto", "Compute in bf16. `auto` does on GPUs that have it")
    dtype: Literal["auto", "float32", "bfloat16"] = free_key("auto", "The weights' type. `auto` loses no update")

    model_revision: str | None = free_key(None, "A branch, tag or commit of the hub model")
    trust_remote_code: bool = free_key(False, "Run the code that comes with the model")
    attn_implementation: str | None = free_key(None, "Transformers' attention, with `packing: false`")
    chat_template_path: str | None = path_key(None, "A Jinja file, another model, `plain`, `plain_full` or `pair`")
    chat_template_kwargs: dict[str, JsonValue] | None = free_key(None, "Variables for the template, saved with it")
    pad_token: str | None = key(None, "By default, a special token that does not end the template")
    disable_dropout: bool = key(True, "Turn off all dropout but `lora_dropout`")
    head_init_std: NonNegative | None = key(None, "The standard deviation of a new head. By default, the model's own")
    trained_layers: PositiveInt | None = key(None, "Train only this many top layers, and any head. By default, all")

    use_peft: bool = key(False, "Train a LoRA adapter, and any reward head")
    lora_r: PositiveInt = key(16, "The adapter's rank")
    lora_alpha: PositiveInt = key(32, "The adapter's scale is this over its rank")
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = key(0.0, "Dropout on the adapter's input")
    lora_target_modules: list[str] | str = key("all-linear", "Names or a pattern of the linear layers to adapt")
    lora_target_parameters: list[str] | None = key(None, "Parameters to adapt, such as fused experts")
    lora_modules_to_save: list[str] | None = key(None, "Modules to train in full beside the adapter")
    lora_task_type: Literal["SEQ_CLS", "CAUSAL_LM"] | None = free_key(None, "As in PEFT. The method decides it")
    use_rslora: bool = key(False, "Divide the scale by the square root of the rank")
    use_dora: bool = key(False, "Train each row's magnitude too")

    load_in_4bit: bool = key(False, "Quantise the base to 4 bits (QLoRA)")
    load_in_8bit: bool = key(False, "Quantise the base to 8 bits")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = key("nf4", "The 4-bit format")
    use_bnb_nested_quant: bool = key(False, "Quantise the 4-bit scales too")

    early_stopping_patience: PositiveInt | None = key(None, "Stop after this many validations without a new best")
    save_total_limit: PositiveInt = free_key(2, "Checkpoints to keep. The newest and the best always stay")
    save_state_steps: NonNegativeInt | None = free_key(None, "Save optimiser state only this often (0: by the clock)")
    save_minutes: Positive | Auto = free_key("auto", "Also save this often. `auto` is 30, or more on a slow disk")
    time_limit: str | None = free_key(None, "Minutes, or hours:minutes:seconds, within which to save and exit")
    skip_plan: bool = free_key(False, "Start even if the plan says that memory or disk is short")
    overwrite: bool = free_key(False, "Replace the run in `output_dir`. It is a flag only: `--overwrite`")

    upstream: dict[str, Any] = field(default_factory=dict)
    """The other keys that the recipe sets, which pass through to TRL."""

    # What a method's recipe declares.
    trl_config: ClassVar[str] = "RewardConfig"  # the class of TRL's whose keys pass through
    trl_defaults: ClassVar[dict[str, Any]] = keys.TRL_DEFAULTS
    refused_keys: ClassVar[dict[str, str]] = {}  # advice -> the keys of `trl_config` that are refused with it
    unused_keys: ClassVar[tuple[str, ...]] = ()  # keys that take effect only with other methods
    best_metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy")  # for `metric_for_best_model`, the default first
    trains_policy: ClassVar[bool] = False  # whether the model is a language model, rather than a reward model

    def problems(self) -> Iterator[str]:
        """Yield what is wrong with the values of the method's own keys, each with its fix."""
        yield from ()

    @property
    def workload(self) -> Workload:
        """The size of the method's work, for the planner."""
        return Workload(drops_last_step=self.dataloader_drop_last)

    @property
    def validates_before_saving(self) -> bool:
        """Whether a checkpoint is usable only if its weights have been validated."""
        return False

    # The rest is the same for every method.
    def __getattr__(self, name: str) -> Any:
        """Return the value in force for a key of TRL's."""
        if name not in keys.trl_keys(self.trl_config):
            raise AttributeError(f"{type(self).__name__} has no key `{name}`")
        return self.passed_on.get(name, keys.trl_keys(self.trl_config)[name].default)

    @classmethod
    @cache
    def accepted_keys(cls) -> dict[str, Any]:
        """Return each key's type. TRL's are read from the installed version, which is what will run."""
        refused = keys.by_key(keys.REFUSED, cls.refused_keys) | keys.ALIASES
        passed = {name: each.hint for name, each in keys.trl_keys(cls.trl_config).items() if name not in refused}
        types = {name: keys.NARROWER_TYPES.get(name, hint) for name, hint in passed.items()} | cls.own_keys()
        return {name: hint for name, hint in types.items() if name not in cls.unused_keys}

    @classmethod
    @cache
    def own_keys(cls) -> dict[str, Any]:
        hints = get_type_hints(cls, include_extras=True)
        return {each.name: hints[each.name] for each in fields(cls) if each.name != "upstream"}

    @classmethod
    def path_keys(cls) -> set[str]:
        return {each.name for each in fields(cls) if each.metadata.get("is_path")}

    def identity(self) -> dict[str, Any]:
        """Return the keys that must be unchanged for a stopped run to resume, with their values."""
        is_free = {name: name.startswith(keys.TRL_KEYS_FREE_TO_CHANGE) for name in self.accepted_keys()}
        is_free |= {each.name: each.metadata.get("is_free", False) for each in fields(self)}
        return {name: getattr(self, name) for name in self.accepted_keys() if not is_free[name]}

    def with_keys(self, values: dict[str, Any]) -> Self:
        """Return a copy with other values, unchecked, for keys of ours or of TRL's. None unsets a key."""
        ours = {name: value for name, value in values.items() if name in self.own_keys()}
        trls = {name: value for name, value in (self.upstream | values).items() if name not in ours}
        return replace(self, upstream={name: value for name, value in trls.items() if value is not None}, **ours)

    @property
    def passed_on(self) -> dict[str, Any]:
        return self.trl_defaults | self.upstream

    def flat(self) -> dict[str, Any]:
        """Return every setting that takes effect, as a recipe file would hold it."""
        values = {name: value for name, value in (asdict(self) | self.passed_on).items() if value is not None}
        accepted = self.accepted_keys()
        return {name: values[name] for name in values if name in accepted and not keys.unmet_switch(name, values)}

    @property
    def task_type(self) -> str:
        return "CAUSAL_LM" if self.trains_policy else "SEQ_CLS"

    @property
    def packs(self) -> bool:
        """Whether the run takes the packed path, if the model allows it."""
        return self.packing is not False and "packing" in self.accepted_keys()

    @property
    def uses_compact_adamw(self) -> bool:
        return self.upstream.get("optim") == COMPACT_ADAMW

    @property
    def lora_settings(self) -> dict[str, Any]:
        """The arguments of PEFT's `LoraConfig` that do not depend on the model."""
        same = {name: getattr(self, name) for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
        return same | {"r": self.lora_r, "target_parameters": self.lora_target_parameters}

    @property
    def quantized(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The arguments of Transformers' `BitsAndBytesConfig`."""
        if self.load_in_4bit:
            options = {"bnb_4bit_quant_type": self.bnb_4bit_quant_type}
            return {"load_in_4bit": True, **options, "bnb_4bit_use_double_quant": self.use_bnb_nested_quant}
        return {"load_in_8bit": True} if self.load_in_8bit else None

    @property
    def time_limit_seconds(self) -> float:
        """`time_limit` is written as Slurm writes it: minutes, hours:minutes:seconds, or days-hours:minutes:seconds."""
        if self.time_limit is None:
            return math.inf
        days, _, clock = self.time_limit.rpartition("-")
        hours, minutes, seconds = clock.split(":") if ":" in clock else (0, clock, 0)
        return round(((int(days or 0) * 24 + int(hours)) * 60 + float(minutes)) * 60 + int(seconds))
