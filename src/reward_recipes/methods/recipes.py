"""Each method's own keys. Nothing here imports torch, so a mistake in a recipe is reported at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from reward_recipes.chat.messages import DEFAULT_PRINCIPLE
from reward_recipes.methods.pairwise import LOSSES
from reward_recipes.recipe.keys import TRL_DEFAULTS, NonNegative, key, path_key
from reward_recipes.recipe.recipe import Recipe, Workload

Weights = dict[str, Annotated[float, Field(allow_inf_nan=False)]]


@dataclass(frozen=True)
class PairwiseRecipe(Recipe):
    loss: Literal[*LOSSES] = key("regular", "`margin` and `scaled` use each pair's strength")  # type: ignore[valid-type]
    ties: bool = key(False, "Train on the data's ties too, as pairs that either side wins half of the time")

    @property
    def workload(self) -> Workload:
        return replace(super().workload, sequences_per_example=2)


@dataclass(frozen=True)
class BradleyTerryRecipe(PairwiseRecipe):
    method: str = "bt"
    harden: bool = key(False, "After training, harden the model against junk, as `reward-recipes harden` does")
    length_debias: Annotated[float, Field(ge=0, le=1)] = key(0.0, "The share of the length bias to remove, from 0 to 1")


@dataclass(frozen=True)
class RegressionRecipe(Recipe):
    method: str = "regression"
    attributes: list[str] | None = key(None, "The ratings to predict. By default, all")
    attribute_weights: Weights | Literal["fit"] | None = key(None, "Each attribute's weight in the reward, or `fit`")
    validation_pairs: str | None = path_key(None, "Prepared pairs on which to measure accuracy and fit weights")

    unused_keys = ("center_rewards_coefficient",)

    @property
    def validates_before_saving(self) -> bool:
        return self.attribute_weights == "fit"  # validation is what fits them

    def problems(self) -> Iterator[str]:
        if self.attribute_weights == "fit" and (not self.validation_pairs or self.eval_strategy == "no"):
            yield "`attribute_weights: fit` needs `validation_pairs` (a prepared folder), and validation turned on."


@dataclass(frozen=True)
class BinaryRecipe(Recipe):
    method: str = "binary"
    principle: str = key(DEFAULT_PRINCIPLE, "For rows without their own. If all rows share one, that is the default")

    unused_keys = ("center_rewards_coefficient",)


@dataclass(frozen=True)
class HardenRecipe(Recipe):
    method: str = "harden"
    global_batch_size: PositiveInt = key(24, "Responses in a step, real and junk together")
    junk: str | None = path_key(None, "More junk: a YAML file of probes, or rows of `prompt` and `response`")

    trl_defaults = TRL_DEFAULTS | {"warmup_steps": 0.05, "adam_beta2": 0.98, "logging_steps": 10}
    unused_keys = ("center_rewards_coefficient", "head_init_std")


@dataclass(frozen=True)
class DpoRecipe(PairwiseRecipe):
    method: str = "dpo"

    trl_config = "DPOConfig"
    trains_policy = True
    unused_keys = ("router_aux_loss_coef",)  # a packed row has no balance of experts for each pair
    refused_keys = {
        "DPO here has the losses that `loss` names, against a fixed reference that is computed once. Remove it.": (
            "loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing use_weighting "
            "discopop_tau precompute_ref_log_probs precompute_ref_batch_size truncation_mode padding_free"
        )
    }

    def problems(self) -> Iterator[str]:
        if not self.beta:
            yield "`beta` is 0, with which DPO has no gradient. Raise it: 0.1 is usual."

    @property
    def workload(self) -> Workload:
        return replace(super().workload, reference_passes=1)


@dataclass(frozen=True)
class JustifierRecipe(Recipe):
    method: str = "justifier"
    verdict_only: bool = key(False, "Train on the verdicts alone, without the justifications")

    trl_config = "SFTConfig"
    trains_policy = True
    unused_keys = ("router_aux_loss_coef",)
    refused_keys = {
        "The justifier builds and packs its own text, with the loss on the target alone. Remove it.": (
            "dataset_text_field dataset_kwargs truncation_mode shuffle_dataset packing_strategy padding_free "
            "eval_packing completion_only_loss assistant_only_loss"
        )
    }

    @property
    def workload(self) -> Workload:
        return replace(super().workload, sequences_per_example=2 if self.packs or self.verdict_only else 4)


@dataclass(frozen=True)
class RlooRecipe(Recipe):
    method: str = "rloo"
    reward_model: str | None = path_key(None, "A folder, a hub id, or the address of `reward-recipes serve`")
    missing_eos_penalty: NonNegative | None = key(None, "Taken off the reward of a cut-off completion. By default, 1")

    trl_config = "RLOOConfig"
    trl_defaults = TRL_DEFAULTS | {"num_generations": 4}
    trains_policy = True
    best_metrics = ("reward",)
    unused_keys = (
        *("packing", "torch_compile", "validation_sets"),
        *("train_sampling_strategy", "data_seed", "dataloader_drop_last"),  # it has a sampler of its own
    )
    refused_keys = {
        "It would round the weights that are being trained. Use `use_vllm`.": (
            "use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged"
        ),
        "It has no effect on this trainer: remove it.": "reward_weights epsilon epsilon_high log_multimodal",
    }

    @property
    def workload(self) -> Workload:
        return Workload(
            reference_passes=1,
            drops_last_step=True,
            samples=self.num_generations,
            generated_tokens=self.max_completion_length,
            holds_reference=bool(self.beta),
            reward_model=None if "://" in str(self.reward_model) else self.reward_model,
        )

    def problems(self) -> Iterator[str]:
        if not self.reward_model:
            yield "`method: rloo` needs `reward_model`: a folder, a hub id or the address of `reward-recipes serve`."
        if self.max_completion_length >= self.max_length:
            yield "`max_completion_length` leaves no room for a prompt within `max_length`. Change either."
        if self.lora_dropout or not self.disable_dropout:
            yield "With dropout, RLOO would weigh its samples by noise. Remove `lora_dropout` and `disable_dropout`."
        if self.mask_truncated_completions and self.missing_eos_penalty is not None:
            yield "`mask_truncated_completions` leaves nothing for `missing_eos_penalty` to act on. Keep one."
