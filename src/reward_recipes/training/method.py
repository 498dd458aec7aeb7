"""What a method declares beyond its keys, and the one way from its data to tokenised examples."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from reward_recipes.backends.base import Backend
from reward_recipes.backends.hardware import Hardware
from reward_recipes.data.prepared import PreparedSplit, open_split, read_manifest
from reward_recipes.data.trained_on import TrainedOn, conversations_of, read_trained_on
from reward_recipes.errors import UserError, printable
from reward_recipes.models.source import ModelSource
from reward_recipes.planning.plan import Plan
from reward_recipes.planning.spec import RunSpec, measure_shape
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.scoring.protocols import PairJudge, Scorer
from reward_recipes.scoring.reward_model import RewardModel
from reward_recipes.storage.earlier_runs import DataRules
from reward_recipes.tokens import encoding
from reward_recipes.tokens.examples import Inputs, Split, without_equal_pairs


@dataclass(frozen=True)
class Method(Recipe):
    """A recipe with the hooks that training calls. Each module in `methods/` subclasses it."""

    # Its data.
    @property
    def fingerprints(self) -> dict[str, str]:
        """By key, a hash of each input's content. Reading it checks the inputs, and needs no model."""
        raise NotImplementedError

    def load_data(self, tokenizer: Any, position_limit: float) -> Inputs:
        raise NotImplementedError

    # Its model.
    @property
    def head_labels(self) -> list[str]:
        """The names of the reward head's outputs. Empty for a single reward."""
        return []

    def keeps_head(self, source: ModelSource) -> bool:
        return source.has_head and self.head_labels in ([], source.metadata.attributes)

    def initial_head(self, source: ModelSource, tokenizer: Any) -> dict[str, torch.Tensor] | None:
        """Return the values of a new head, or None to draw them at random."""
        return None

    # Its part in the plan.
    def memory_terms(self, job: RunSpec, backend: Backend, tokens: int) -> dict[str, float]:
        """Return the bytes that each GPU needs besides the trained model, for a micro-batch of `tokens`."""
        return {}

    def launch_problems(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        """Yield what stops it from training this model on this data and hardware."""
        if plan.job.steps == 0:
            yield "`dataloader_drop_last` leaves no step. Lower `global_batch_size`, or remove the key."

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        """Yield what a user might not expect of this run."""
        yield from ()

    # Its trainer.
    @property
    def validates_before_saving(self) -> bool:
        return False

    def trainer_arguments(self, plan: Plan) -> dict[str, Any]:
        """Return the settings of `trl_config` that the plan decides. A packed step is one batch to the Trainer."""
        return {"max_length": self.max_length, "per_device_train_batch_size": 1}

    def build_trainer(self, model: Any, args: Any, plan: Plan, inputs: Inputs) -> Any:
        raise NotImplementedError

    # Its output.
    @property
    def description(self) -> str:
        """The end of the model card's sentence "trained ... with"."""
        raise NotImplementedError

    def headline(self, metrics: dict[str, float]) -> str:
        """Return a validation's main figures as one line."""
        accuracies = [name for name in metrics if name.startswith("accuracy")]
        labels = [re.sub(r"^accuracy_([a-z]+)_", r"\1 ", name) for name in accuracies]
        shares = [f"{printable(label)} {metrics[name]:.1%}" for label, name in zip(labels, accuracies, strict=True)]
        return ", ".join([*shares, f"loss {metrics['loss']:.3f}"])

    @staticmethod
    def load_scorer(path: str | Path, **loading: Any) -> Scorer | PairJudge:
        return RewardModel.load(path, **loading)


def method_of(plan: Plan) -> Method:
    """Return the recipe as the plan runs it, with any optimiser that the plan chose."""
    return cast(Method, plan.job.recipe)


def prepared_manifest(recipe: Recipe, key: str, kind: str) -> dict[str, Any]:
    """Return the manifest of the folder that `key` names, which must hold `kind`: pairs, ratings or binary."""
    folder = Path(recipe.setting(key))
    manifest = read_manifest(folder)
    if manifest["kind"] != kind:
        raise UserError(
            f"{folder} holds {manifest['kind']} data, and `{key}` needs {kind} for `method: {recipe.method}`. "
            f"Name a folder of {kind}, or another `method`."
        )
    return manifest


def prepared_splits(recipe: Recipe, kind: str) -> Iterator[tuple[str, PreparedSplit, str]]:
    """Yield the name and rows of the training and the validation split, with the words by which an error names it."""
    prepared_manifest(recipe, "dataset", kind)
    for name in ("train", "validation"):
        yield name, open_split(Path(recipe.dataset), name), f"The {name} split of {recipe.dataset}"


def training_tokenizer(recipe: Recipe, source: ModelSource) -> Any:
    tokenizer = encoding.load_tokenizer(source, recipe.chat_template_path, recipe.chat_template_kwargs)
    if not source.has_head:
        encoding.check_template_ends_with_response(tokenizer)
    embeddings = source.config.get_text_config().vocab_size
    tokenizer.pad_token = encoding.choose_pad_token(tokenizer, embeddings, recipe.pad_token)
    return tokenizer


def tokenize(recipe: Method, source: ModelSource, rules: DataRules) -> Inputs:
    """Return the method's examples, less those that teach nothing and those that would flatter validation."""
    tokenizer = training_tokenizer(recipe, source)
    limit = encoding.position_limit(source.config, tokenizer) or math.inf
    inputs = recipe.load_data(tokenizer, limit)
    longest = max(split.longest for split in inputs.splits.values())
    if longest > limit:
        raise UserError(f"{source.name} takes {limit} tokens, and a row has {longest}. Set `max_length: {limit}`.")

    trained_on = inputs.trained_on | TrainedOn.of(inputs.splits["train"].rows) | read_trained_on(source.folder)
    splits, is_held_out = {}, True
    for name, split in inputs.splits.items():
        if not rules.keeps_equal_pairs:
            split = without_equal_pairs(split, f"The {name} split of {recipe.dataset}")
        if name != "train":
            unseen = _without_trained_on(split, trained_on)
            if unseen.examples and not rules.keeps_trained_on:
                split = unseen
            elif len(unseen.examples) < len(split.examples):
                is_held_out = False  # every row is trained on, or the run began in a release that kept such rows
        splits[name] = split
    return replace(inputs, splits=splits, rules=rules, trained_on=trained_on, is_held_out=is_held_out)


def _without_trained_on(split: Split, trained_on: TrainedOn) -> Split:
    seen = {number for number, row in enumerate(split.rows) if trained_on.has_any(conversations_of(row))}
    return split.without(lambda example: example.row in seen, "with a response that is trained on")


def make_job(recipe: Method, source: ModelSource, hardware: Hardware, inputs: Inputs | None) -> RunSpec:
    return RunSpec(recipe, source, measure_shape(source, recipe), hardware, inputs, type(recipe).memory_terms)
