"""Score conversations with a trained reward model."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reward_recipes.chat.messages import Conversation, Tools, ToolsList
from reward_recipes.errors import UserError
from reward_recipes.models.foreign import SCORED, find_reward_model, random_head, reward_bias
from reward_recipes.models.loading import attach_trained_head, load_classifier
from reward_recipes.packing.check import last_token_states
from reward_recipes.packing.mixers import unpacked_mixers
from reward_recipes.packing.row import head_outputs, pad
from reward_recipes.scoring.config import ScorerConfig, check_conversations, pad_id, prompt_keys
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Principles, Score
from reward_recipes.scoring.scale import Scale, choose_scale
from reward_recipes.tokens import omissions
from reward_recipes.tokens.encoding import SAMPLE_CONVERSATION, TemplateRefusal, describe_input
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.principles import encode_for_reward, render_for_reward
from reward_recipes.tokens.segments import mark_second_segment

NOT_FOR_HEADS = ("dpo", "reference", "fast")


class RewardModel:
    """`RewardModel.load(path).score(conversations)` gives one reward per conversation."""

    def __init__(self, model: Any, setup: ScorerConfig, scale: Scale | None = None) -> None:
        self.model = model.eval()
        self.setup = setup
        self.scale = scale
        self.tokenizer = setup.tokenizer
        self.principle = setup.source.metadata.principle
        self.device = model.get_input_embeddings().weight.device
        self.pad_id = model.config.get_text_config().pad_token_id
        self.unpacks = bool(unpacked_mixers(model))
        self.bias = reward_bias(setup.source)
        self.packed = setup.try_packing(model, partial(last_token_states, model, self.pad_id, self.device))

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        dtype: str = "auto",
        device: str = "auto",
        max_length: int | None = None,
        packing: bool | str = "auto",
        load_in_4bit: bool = False,
        load_in_8bit: bool = False,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
        reward_logit: int | None = None,
        principle: str | None = None,
        normalise: bool | Scale = False,
    ) -> "RewardModel":
        """Load a run's output, a checkpoint, an adapter, an export, or someone else's reward model.

        Args:
            dtype: `auto` is float32 on a CPU, and the model's own on a GPU.
            device: `auto` is one GPU, or all of them for a model that does not fit one.
            max_length: Longer conversations are cut from the left, and flagged. By default, the model's context.
            reward_logit: For a language model, the token whose logit after the conversation is the reward.
            principle: What responses are judged by, for a model that is asked whether they meet a principle.
            normalise: Subtract the mean of the model's validation rewards, and divide by their deviation.
        """
        options = LoadOptions(
            dtype=dtype,
            device=device,
            max_length=max_length,
            packing=packing,
            load_in_4bit=load_in_4bit,
            load_in_8bit=load_in_8bit,
            chat_template=chat_template,
            trust_remote_code=trust_remote_code,
            reward_logit=reward_logit,
            principle=principle,
            normalise=normalise,
        )
        return cls.from_options(path, options)

    @classmethod
    def from_options(cls, path: str | Path, options: LoadOptions) -> "RewardModel":
        """Do what `load` does, with its keywords in one object."""
        options.refuse(f"is not for a reward model, and {path} is read as one here. Leave it out.", *NOT_FOR_HEADS)
        source = find_reward_model(path, options.trust_remote_code, options.reward_logit, options.principle)
        scale = choose_scale(source, options.normalise)
        setup = ScorerConfig.from_options(source, options)
        scorer = cls(_load_model(setup), setup, scale)
        if not source.metadata.method and not options.chat_template and os.environ.get("RANK", "0") == "0":
            print(describe_input(source, scorer.render(SAMPLE_CONVERSATION)), file=sys.stderr)
        return scorer

    def score(
        self, conversations: Sequence[Conversation], tools: ToolsList = None, principles: Principles = None
    ) -> list[float]:
        """Return the reward of each conversation: a list of messages that ends with the response to be judged."""
        scores = self.score_in_detail(conversations, tools, principles)
        if cut := sum(score.truncated for score in scores):
            print(f"{cut} of {len(scores)} conversations were cut to {self.setup.max_length} tokens.", file=sys.stderr)
        lost = Counter(kind for score in scores for kind in score.losses)
        for line in omissions.describe_dropped_parts(lost, "conversations"):
            print(line, file=sys.stderr)
        return [score.reward for score in scores]

    def score_in_detail(
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        row_sizes: Sequence[int] | None = None,
    ) -> list[Score]:
        """Return each reward with its conversation's length, whether it was cut, and any predicted ratings."""
        check_conversations(conversations)
        tools = _one_for_each(conversations, tools, "tools")
        principles = _one_for_each(conversations, principles, "principles")
        principles = list(map(self._principle, principles))
        try:
            encoded = encode_for_reward(self.tokenizer, conversations, tools, self.principle, principles)
        except TemplateRefusal as refusal:
            if len(conversations) <= 2:  # its opening words name it well enough
                raise
            raise UserError(f"Conversation {refusal.index}: {refusal}") from None
        scores = self.score_ids(encoded, prompt_keys(conversations))
        losses = map(self.losses, conversations, tools, principles)
        return [replace(score, losses=lost) for score, lost in zip(scores, losses, strict=True)]

    def render(self, conversation: Conversation, tools: Tools = None, principle: str | None = None) -> str:
        """Return the text that the model reads."""
        return render_for_reward(self.tokenizer, conversation, tools, self._principle(principle))

    def losses(self, conversation: Conversation, tools: Tools = None, principle: str | None = None) -> list[str]:
        """Return the kinds of part that the model does not see, and `TURN_MARKERS` if the response fakes a turn."""
        return omissions.dropped_parts(
            self.tokenizer, conversation, tools, self.setup.markers, self._principle(principle)
        )

    def describe(self) -> dict[str, Any]:
        """Return everything that the rewards depend on."""
        description = self.setup.describe(self.model)
        if self.principle:
            description["principle"] = self.principle
        if self.scale:
            description |= asdict(self.scale)
        return description

    @torch.no_grad()
    def score_ids(self, whole: Sequence[Ids], prompts: Sequence[str]) -> list[Score]:
        """Score encoded, uncut conversations. Those with equal `prompts` share a row, which only saves time."""
        if not whole:
            return []
        sequences = [self.setup.cut(ids) for ids in whole]
        metadata = self.setup.source.metadata
        outputs = torch.empty(len(sequences), len(metadata.weights) or 1)
        batches = self.setup.batches(sequences, prompts, self.device, self.packed, self.unpacks)
        parts = [self._outputs([sequences[index] for index in batch]) for batch in batches]
        outputs[[index for batch in batches for index in batch]] = torch.cat(parts).cpu() + self.bias
        if not outputs.isfinite().all():
            raise UserError(f"{self.setup.source.name} gave a reward that is not a number. Try --dtype float32.")
        rewards = (outputs @ torch.tensor(metadata.weights or [1.0])).tolist()
        if self.scale:
            rewards = list(map(self.scale.apply, rewards))
        ratings = (outputs + torch.tensor(metadata.offsets or [0.0])).tolist()
        return [
            Score(reward, len(ids), len(ids) > self.setup.max_length, dict(zip(metadata.attributes, row, strict=False)))
            for reward, ids, row in zip(rewards, whole, ratings, strict=True)
        ]

    def _principle(self, requested: str | None) -> str | None:
        """Return the principle to ask about, which is None for a model that is asked no question."""
        if requested and not self.principle:
            raise UserError(f"{self.setup.source.name} was not trained to follow a principle. Leave it out.")
        return requested or self.principle

    def _outputs(self, sequences: list[Ids]) -> torch.Tensor:
        if not self.setup.runs_own_forward:
            return head_outputs(self.model, sequences, packed=self.packed, pad_id=self.pad_id, device=self.device)
        logits = getattr(self.model(**pad(sequences, self.pad_id, self.device)), "logits", None)
        if logits is None or logits.numel() != len(sequences):
            raise UserError(f"The code of {self.setup.source.name} does not give one reward as `logits`. {SCORED}")
        return logits.float().view(-1, 1)


def _load_model(setup: ScorerConfig) -> Any:
    source = setup.source
    model, missing = load_classifier(source, setup.dtype, setup.quantization, device_map=setup.device_map)
    model.config.get_text_config().pad_token_id = pad_id(source, setup.tokenizer)
    if setup.runs_own_forward:
        if missing:
            raise random_head(source, min(missing))
        return model
    mark_second_segment(model, setup.tokenizer)
    model = attach_trained_head(model, missing, source)
    if source.adapter and setup.dtype == torch.float32 and not setup.quantization:
        return model.merge_and_unload()  # quicker, and only in fp32 does merging round nothing away
    return model


def _one_for_each(conversations: Sequence[Conversation], values: Sequence[Any] | None, name: str) -> Sequence[Any]:
    if not values:
        return [None] * len(conversations)
    if isinstance(values, str) or len(values) != len(conversations):
        raise UserError(f"`{name}` should be a list with an entry for each of the {len(conversations)} conversations.")
    return values
