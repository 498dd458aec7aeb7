"""A method is behaviour: the hooks that a run calls, and the one way from its data to tokenised examples."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from reward_recipes.data.prepared import PreparedSplit, open_split, read_manifest
from reward_recipes.data.trained_on import TrainedOn, conversations_of, read_trained_on
from reward_recipes.errors import UserError, printable
from reward_recipes.models.source import ModelSource
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.recipe import Recipe
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.tokens import encoding
from reward_recipes.tokens.examples import VALIDATION_SET, Inputs, Split, without_equal_pairs
from reward_recipes.training.validation import conclusion


@dataclass(frozen=True)
class Method:
    """What a run does with a recipe. Each module in `methods/` has a trainer and a subclass of this.

    A subclass names its `trainer_class` and its `data_kind`, and implements `load_data` and `description`.
    """

    recipe: Recipe

    trainer_class: ClassVar[Any]
    """It is built as `trainer_class(model, args, run)`."""
    data_kind: ClassVar[str]
    """The kind of prepared folder that it trains on: `pairs`, `ratings` or `binary`."""

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Self:
        """Return the method for a recipe. A subclass may fill in keys whose defaults depend on the model."""
        return cls(recipe)

    # Its data.
    def fingerprints(self) -> dict[str, str]:
        """Hash the content of the run's inputs, so that a stopped run does not resume on other data.

        Returns:
            A hash for each key that names an input, `dataset` among them.
        """
        return {"dataset": prepared_manifest(self.recipe, "dataset", self.data_kind)["fingerprint"]}

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        """Read and tokenise the data. `tokenize` then removes the rows that would flatter validation.

        Args:
            tokenizer: The base model's, with the run's chat template and pad token.
            position_limit: The most tokens that the model can read, or infinity.
            principle: What `principle` returned, for `tokenize_split`.

        Returns:
            The tokenizer, with a split for each name of `prepared_splits`.
        """
        raise NotImplementedError

    # Its model.
    @property
    def head_labels(self) -> list[str]:
        """The names of the reward head's outputs. It is empty for a single reward."""
        return []

    def keeps_head(self, source: ModelSource) -> bool:
        """Return whether training starts from the reward head of `source`, rather than from a new one."""
        return source.has_head and self.head_labels in ([], source.metadata.attributes)

    def principle(self, source: ModelSource, rules: DataRules) -> str | None:
        """Decide what the model reads after a conversation, in training and ever after.

        Returns:
            The principle that it is asked about by default, or None if it is asked nothing. A head that is kept goes
            on reading what it was trained to read.
        """
        return source.metadata.principle if self.keeps_head(source) and rules.keeps_principle else None

    def initial_head(self, source: ModelSource, tokenizer: Any) -> dict[str, torch.Tensor] | None:
        """Choose the values of a new head.

        Args:
            source: The base model.
            tokenizer: Its tokenizer.

        Returns:
            The `weight`, (outputs, hidden size), and any `bias`. None draws them at random.
        """
        return None

    # Its checks, which `plan` and `train` make before any weights are read.
    def launch_problems(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        """Find what stops the run. All problems are refused together, with exit status 2.

        Args:
            plan: The base model, the hardware and the choices that were made for them.
            inputs: The tokenised data.

        Yields:
            A sentence for each problem, and one for its fix.
        """
        yield from ()

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        """Find what a user might not expect of a run that can start. The arguments are those of `launch_problems`.

        Yields:
            The lines to print before training.
        """
        yield from ()

    # Its trainer.
    def trainer_arguments(self, plan: Plan) -> dict[str, Any]:
        """Return the settings of `trl_config` that follow from `plan`. A packed step is one batch to the Trainer."""
        return {"max_length": self.recipe.max_length, "per_device_train_batch_size": 1}

    # Its output.
    def next_stage(self, checkpoint: Path, output_dir: Path) -> "Method | None":
        """Name a second run, whose result is published in place of this one's.

        Args:
            checkpoint: The weights that this run would publish.
            output_dir: Where the second run keeps its checkpoints until it has finished.
        """
        return None

    def conclusions(self, metrics: dict[str, float], notes: dict[str, Any]) -> list[str]:
        """Write the lines that end a run, and that its model card repeats.

        Args:
            metrics: The validation of the published weights. It is empty if there was none.
            notes: What the trainer's `notes` returned for those weights.
        """
        return [line for line in (conclusion(metrics), notes.get("probe")) if line]

    @property
    def description(self) -> str:
        """The end of the model card's sentence "trained ... with"."""
        raise NotImplementedError

    def headline(self, metrics: dict[str, float]) -> str:
        """Summarise a validation in one line.

        Args:
            metrics: The `loss`, and what the trainer's `summarise` returned, without the prefix `eval_`.
        """
        accuracies = [name for name in metrics if name.startswith("accuracy")]
        labels = [re.sub(r"^accuracy_([a-z]+)_", r"\1 ", name) for name in accuracies]
        shares = [f"{printable(label)} {metrics[name]:.1%}" for label, name in zip(labels, accuracies, strict=True)]
        return ", ".join([*shares, f"loss {metrics['loss']:.3f}"])


def prepared_manifest(recipe: Recipe, key: str, kind: str, folder: str | None = None) -> dict[str, Any]:
    """Return the manifest of the folder that `key` names, which must hold `kind`: pairs, ratings or binary."""
    folder = folder or getattr(recipe, key)
    manifest = read_manifest(Path(folder))
    if manifest["kind"] != kind:
        raise UserError(
            f"{folder} holds {manifest['kind']} data, and `{key}` needs {kind} for `method: {recipe.method}`. "
            f"Name a folder of {kind}, or another `method`."
        )
    return manifest


def prepared_splits(recipe: Recipe, kind: str) -> Iterator[tuple[str, PreparedSplit, str]]:
    """Yield `train`, `validation` and each of `validation_sets`: its name, its rows, and what an error calls it."""
    prepared_manifest(recipe, "dataset", kind)
    for name in ("train", "validation"):
        yield name, open_split(Path(recipe.dataset), name), f"The {name} split of {recipe.dataset}"
    for name, folder in (recipe.validation_sets or {}).items():
        prepared_manifest(recipe, "validation_sets", kind, folder)
        yield VALIDATION_SET + name, open_split(Path(folder), "validation"), f"The validation split of {folder}"


def training_tokenizer(recipe: Recipe, source: ModelSource) -> Any:
    tokenizer = encoding.load_tokenizer(source, recipe.chat_template_path, recipe.chat_template_kwargs)
    if not source.has_head:
        encoding.check_template_ends_with_response(tokenizer)
    embeddings = source.config.get_text_config().vocab_size
    tokenizer.pad_token = encoding.choose_pad_token(tokenizer, embeddings, recipe.pad_token)
    return tokenizer


def tokenize(method: Method, source: ModelSource, rules: DataRules) -> Inputs:
    """Return the method's examples, less those that teach nothing and those that would flatter validation."""
    tokenizer = training_tokenizer(method.recipe, source)
    limit = encoding.position_limit(source.config, tokenizer) or math.inf
    principle = method.principle(source, rules)
    inputs = method.load_data(tokenizer, limit, principle)
    longest = max(split.longest for split in inputs.splits.values())
    if longest > limit:
        raise UserError(f"{source.name} takes {limit} tokens, and a row has {longest}. Set `max_length: {limit}`.")

    trained_on = inputs.trained_on | TrainedOn.of(inputs.splits["train"].rows) | read_trained_on(source.folder)
    splits = {}
    for name, split in inputs.splits.items():
        if not rules.keeps_equal_pairs:
            split = without_equal_pairs(split, f"The {name} split")
        splits[name] = split if name == "train" else _held_out(split, trained_on, rules)
    return replace(inputs, splits=splits, rules=rules, trained_on=trained_on, principle=principle)


def _held_out(split: Split, trained_on: TrainedOn, rules: DataRules) -> Split:
    """Drop the rows that the model is trained on. If that is all of them, or the rules keep them, mark the split."""
    seen = {number for number, row in enumerate(split.rows) if trained_on.has_any(conversations_of(row))}
    unseen = split.without(lambda example: example.row in seen, "with a response that is trained on")
    if unseen.examples and not rules.keeps_trained_on:
        return unseen
    return replace(split, is_held_out=len(unseen.examples) == len(split.examples))
