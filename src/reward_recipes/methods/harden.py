"""`method: harden`: hold a finished model's rewards on real responses, and push junk below them. It uses no label.

Before the first step, the model scores every real response, and those rewards are its anchors. A real response's loss
is its distance from its anchor. Junk has a loss only above its ceiling, which is a little below the lowest anchor of
its prompt. Both are measured in standard deviations of the anchors, so the settings suit a reward of any scale.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import huber_loss
from typing_extensions import override

from reward_recipes.errors import UserError
from reward_recipes.methods import harden_data
from reward_recipes.methods.recipes import HardenRecipe
from reward_recipes.models.foreign import reward_bias
from reward_recipes.models.head import Fp32Head
from reward_recipes.models.loading import meta_model
from reward_recipes.models.lora import text_layers
from reward_recipes.models.source import ModelSource, find_model
from reward_recipes.packing.row import send
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.scoring.config import pad_id, skips_last_token
from reward_recipes.storage.outputs import read_versioned, write_versioned
from reward_recipes.tokens.encoding import load_tokenizer
from reward_recipes.tokens.examples import Inputs, TokenizedExample
from reward_recipes.training.classifier import ClassifierTrainer
from reward_recipes.training.method import Method
from reward_recipes.training.saving.run_folder import REFERENCE, VERSION
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, gather_outputs
from reward_recipes.training.validation import Outcomes

DELTA = 0.25
"""Huber's loss turns linear at this distance, so a few real responses that look like junk cannot outweigh the rest."""
ANCHOR_WEIGHT = 2.0  # of a real response, where junk has 1
GAP = 0.75
"""How far the ceiling for junk lies below its prompt's lowest anchor."""
TRAINED_SHARE = 0.25  # of the layers
LORA_RATE, FULL_RATE = 1.7, 0.06
"""Each is divided by the model's width, since a wider model needs a lower rate for the same change."""
INHERITED_KEYS = (
    *("trust_remote_code", "max_length", "validation_sets", "seed", "pad_token", "packing", "attn_implementation"),
    *("bf16", "use_cpu", "accelerate_config", "micro_batch_tokens", "gradient_checkpointing", "ddp_", "skip_plan"),
    *("time_limit", "save_minutes", "disable_tqdm"),
)
"""How the keys begin that `harden: true` hands on from the run to its hardening."""


class HardenTrainer(ClassifierTrainer):
    recipe: HardenRecipe
    probes_every_prompt = True

    def __init__(self, model: Any, *arguments: Any) -> None:
        for module in model.modules():
            if isinstance(module, Fp32Head):  # at these rates, one step on the head would move every reward
                module.requires_grad_(False)
        super().__init__(model, *arguments)
        self.metadata = replace(self.metadata, bias=reward_bias(self.plan.source))
        self.anchors: dict[TokenizedExample, list[float]] = {}  # of the real responses, in every split
        self.before: dict[str, Any] = {}  # the accuracy and the worst probe of the model that it started from

    def before_first_step(self) -> None:
        super().before_first_step()
        if not self.anchors:
            self._measure_original()
        lowest: dict[int, float] = {}
        real = [example for example in self.examples_of("train") if example in self.anchors]
        for example in real:
            lowest[example.prompt] = min(lowest.get(example.prompt, math.inf), *self.anchors[example])
        self.std = float(np.std([self.anchors[example] for example in real])) or 1.0
        self.ceilings = {prompt: anchor - GAP * self.std for prompt, anchor in lowest.items()}
        self.low_ceiling = float(np.quantile(list(self.ceilings.values()), 0.25))  # for a prompt with no real response

    @torch.no_grad()
    def _measure_original(self) -> None:
        trained = [example for example in self.examples_of("train") if not harden_data.is_junk(example)]
        held_out = self.examples_of("validation")
        batches = self.own_batches(trained) + self.own_batches(held_out)
        computed = [(batch, self.outputs_or_dummy(self.model_wrapped, batch)) for batch in batches]
        outputs = gather_outputs(computed, trained + held_out)
        self.anchors = {example: rewards[:, 0].tolist() for example, rewards in outputs.items()}
        outcomes = self.outcomes({example: outputs[example] for example in self.inputs.splits["validation"].examples})
        self.before = {"accuracy": outcomes.accuracy if outcomes else None, "probe": self.worst_probe()}

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        """Validation has only real responses, so its loss says how far their rewards have moved."""
        targets, junk_weights = [], []
        for example in examples:
            if harden_data.is_junk(example):
                targets.append(self.ceilings.get(example.prompt, self.low_ceiling))
                junk_weights.append(example.target[0])
            else:
                targets += self.anchors[example]
                junk_weights += [0.0] * len(example.sequences)
        target, junk_weight = send(torch.tensor([targets, junk_weights]), outputs.device)
        distance = (outputs[:, 0] - target) / self.std
        is_junk = junk_weight > 0
        distance = torch.where(is_junk, distance.relu(), distance)
        weight = torch.where(is_junk, junk_weight, ANCHOR_WEIGHT)
        losses = weight * huber_loss(distance, torch.zeros_like(distance), reduction="none", delta=DELTA)
        return losses.view(len(examples), -1).mean(dim=1)

    def outcomes(self, outputs: Outputs) -> Outcomes | None:
        if any(len(example.sequences) != 2 for example in outputs):
            return None
        return Outcomes(list(outputs), [bool(chosen > rejected) for chosen, rejected in outputs.values()])

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        real = [example for example in outputs if example in self.anchors]
        if not real:
            return {}
        distances = torch.cat([outputs[example][:, 0] - torch.tensor(self.anchors[example]) for example in real])
        return {"drift": distances.square().mean().sqrt().item() / self.std}

    def good_responses(self) -> Iterator[dict[str, Any]]:
        for row in super().good_responses():
            if row.get("label", True):
                yield row if "chosen" in row else row | {"chosen": row["response"]}

    def notes(self) -> dict[str, Any]:
        return super().notes() | {"before_hardening": self.before}

    @override
    def train(self, resume_from_checkpoint: str | None = None) -> Any:
        if resume_from_checkpoint:
            stored = read_versioned(Path(resume_from_checkpoint) / REFERENCE, VERSION)
            anchors = zip(self.examples_of(""), stored["anchors"], strict=True)
            self.anchors = {example: rewards for example, rewards in anchors if rewards}
            self.before = stored["before"]
        return super().train(resume_from_checkpoint)

    def save_records(self, folder: Path) -> None:
        super().save_records(folder)
        anchors = [self.anchors.get(example) for example in self.examples_of("")]
        write_versioned(folder / REFERENCE, VERSION, {"anchors": anchors, "before": self.before})


class Harden(Method):
    recipe: HardenRecipe
    trainer_class = HardenTrainer
    description = "junk that is pushed below its own rewards for real responses"

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Self:
        """Fill in the two keys whose defaults depend on the model."""
        source = _find_reward_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
        rate = LORA_RATE if recipe.use_peft else FULL_RATE
        layers = len(text_layers(meta_model(source)))
        defaults = {
            "learning_rate": recipe.upstream.get("learning_rate", rate / source.config.get_text_config().hidden_size),
            "trained_layers": recipe.trained_layers or math.ceil(TRAINED_SHARE * layers) or None,
        }
        return cls(recipe.with_keys(defaults))

    @classmethod
    def following(cls, recipe: Recipe, checkpoint: Path, output_dir: Path) -> Self:
        """Return the stage that hardens a run's checkpoint, on that run's data and hardware."""
        inherited = {name: value for name, value in recipe.flat().items() if name.startswith(INHERITED_KEYS)}
        inherited |= keys_for_model(str(checkpoint), None, recipe.trust_remote_code)
        return cls.for_recipe(HardenRecipe(dataset=recipe.dataset, output_dir=str(output_dir)).with_keys(inherited))

    def fingerprints(self) -> dict[str, str]:
        return harden_data.fingerprints(self.recipe.dataset, self.recipe.junk)

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        recipe = self.recipe
        source = find_model(recipe.model_name_or_path, recipe.model_revision, recipe.trust_remote_code)
        stored = load_tokenizer(source, recipe.chat_template_path)
        if skips_last_token(source, stored):  # it goes on reading the token that it was trained to read
            tokenizer.pad_token = stored.convert_ids_to_tokens(pad_id(source, stored))
        max_length = int(min(recipe.max_length, position_limit))
        return Inputs(tokenizer, harden_data.splits(recipe, recipe.junk, tokenizer, max_length, principle))

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        examples = inputs.splits["train"].examples
        junk = sum(map(harden_data.is_junk, examples))
        yield f"Hardening holds the rewards of {len(examples) - junk:,} real responses, and lowers {junk:,} of junk."

    def headline(self, metrics: dict[str, float]) -> str:
        return f"{super().headline(metrics)}. Real responses moved by {metrics['drift']:.2f} standard deviations"

    def conclusions(self, metrics: dict[str, float], notes: dict[str, Any]) -> list[str]:
        before = notes["before_hardening"]
        lines = []
        if before["accuracy"] is not None and "accuracy" in metrics:
            lines.append(f"Accuracy: {before['accuracy']:.1%} before hardening, and {metrics['accuracy']:.1%} after.")
        if before["probe"]:
            lines.append(f"Before hardening. {before['probe']}")
        if notes["probe"]:
            lines.append(f"After hardening. {notes['probe']}")
        return [*super().conclusions(metrics, notes | {"probe": None}), *lines]


def keys_for_model(model: str, revision: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """Return the keys that harden a model in the form that it has: an adapter stays one, and so does a full model."""
    source = _find_reward_model(model, revision, trust_remote_code)
    settings: dict[str, Any] = {"method": HardenRecipe.method, "model_name_or_path": model}
    if adapter := source.adapter:
        settings |= {"use_peft": True, "lora_r": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
        settings |= {name: bool(adapter.get(name)) for name in ("use_rslora", "use_dora")}
        settings["lora_target_modules"] = adapter.get("target_modules") or "all-linear"
    if quantization := source.metadata.quantization:
        renamed = {"bnb_4bit_use_double_quant": "use_bnb_nested_quant"}
        settings |= {renamed.get(name, name): value for name, value in quantization.items()}
    return settings


def _find_reward_model(model: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    source = find_model(model, revision, trust_remote_code)
    if not source.has_head:
        raise UserError(f"{source.name} has no reward head, so it has no rewards to hold. Name a trained reward model.")
    return source
