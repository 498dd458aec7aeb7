"""Score conversations with a trained reward model."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from scipy.special import expit

from reward_recipes.chat.messages import Conversation, Tools, ToolsList
from reward_recipes.errors import UserError
from reward_recipes.models.foreign import SCORED, find_reward_model, missing_tensors, reward_bias
from reward_recipes.models.loading import attach_trained_head, load_classifier
from reward_recipes.packing.check import last_token_states
from reward_recipes.packing.mixers import unpacked_mixers
from reward_recipes.packing.prefix_cache import PrefixCache
from reward_recipes.packing.row import head_outputs, pad, up_to_last_read
from reward_recipes.scoring.config import ScorerConfig, check_conversations, pad_id, prompt_key
from reward_recipes.scoring.options import LoadOptions
from reward_recipes.scoring.protocols import Principles, Rubrics, Score, one_for_each
from reward_recipes.scoring.rubrics import Rubric, parse_rubrics, weighted_reward
from reward_recipes.scoring.scale import LOW_STDS, SCALE_SAMPLES, Scale, choose_scale, stored_scale
from reward_recipes.tokens.encoding import (
    ENCODE_AT_ONCE,
    SAMPLE_CONVERSATION,
    TemplateRefusal,
    describe_input,
    encode_rendered,
)
from reward_recipes.tokens.omissions import describe_dropped_parts, dropped_parts
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.principles import render_for_reward
from reward_recipes.tokens.templates import mark_second_segment

NOT_FOR_HEADS = ("dpo", "reference", "fast")


@dataclass(frozen=True)
class ModelInput:
    """One conversation as the model reads it."""

    texts: list[str]  # one, or one for each criterion of `rubric`
    prompt: str  # equal for conversations that should share a row
    dropped: list[str]  # its `Score.losses`
    rubric: Rubric | None


class RewardModel:
    """`RewardModel.load(path).score(conversations)` gives one reward per conversation."""

    def __init__(self, model: Any, setup: ScorerConfig, scale: Scale | None = None) -> None:
        self.model = model.eval()
        self.setup = setup
        self.scale = scale
        self.name = setup.source.name
        self.prefix_cache: PrefixCache | None = None  # the server sets one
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
            normalise: Subtract the mean of the model's validation rewards, and divide by their standard deviation.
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
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        rubrics: Rubrics = None,
    ) -> list[float]:
        """Return the reward of each conversation: a list of messages that ends with the response to be judged.

        Args:
            tools: The tool schemas of each conversation.
            principles: What each response is judged by, in place of the model's default principle.
            rubrics: For each conversation, a list of `{"criterion": TEXT, "weight": NUMBER}`. Its reward is then the
                weighted share of the criteria that it meets, which `normalise` leaves as it is.
        """
        scores = self.score_in_detail(conversations, tools, principles, rubrics=rubrics)
        if cut := sum(score.truncated for score in scores):
            print(f"{cut} of {len(scores)} conversations were cut to {self.setup.max_length} tokens.", file=sys.stderr)
        dropped = Counter(kind for score in scores for kind in score.losses)
        for line in describe_dropped_parts(dropped, "conversations"):
            print(line, file=sys.stderr)
        return [score.reward for score in scores]

    def score_in_detail(
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        rubrics: Rubrics = None,
        row_sizes: Sequence[int] | None = None,
    ) -> list[Score]:
        """Return what `score` does, each as a `Score`: with the length, the flags, and any ratings or criteria."""
        check_conversations(conversations)
        tools = one_for_each(conversations, tools, "tools")
        principles = one_for_each(conversations, principles, "principles")
        parsed_rubrics = parse_rubrics(one_for_each(conversations, rubrics, "rubrics"))
        inputs = []
        for index, row in enumerate(zip(conversations, tools, principles, parsed_rubrics, strict=True)):
            try:
                inputs.append(self.prepare(*row))
            except TemplateRefusal as refusal:
                if len(conversations) <= 2:  # its opening words name it well enough
                    raise
                raise UserError(f"Conversation {index}: {refusal}") from None
        texts = [text for each in inputs for text in each.texts]
        sequences: list[Ids] = []
        for start in range(0, len(texts), ENCODE_AT_ONCE):
            sequences += encode_rendered(self.tokenizer, texts[start : start + ENCODE_AT_ONCE])
        prompts = [each.prompt for each in inputs for _ in each.texts]
        return self.combine(inputs, self.score_ids(sequences, prompts))

    def prepare(
        self, conversation: Conversation, tools: Tools, principle: str | None, rubric: Rubric | None
    ) -> ModelInput:
        """Render a conversation once, or for a rubric once with each criterion as its principle."""
        if (principle or rubric) and not self.principle:
            raise UserError(
                f"{self.name} was not trained to follow a principle or a rubric. Leave it out, or take a "
                "`method: binary` model or an instruct model."
            )
        principles = [entry.criterion for entry in rubric] if rubric else [principle or self.principle]
        texts = [render_for_reward(self.tokenizer, conversation, tools, each) for each in principles]
        dropped = dropped_parts(self.tokenizer, conversation, tools, self.setup.markers, principles[0])
        return ModelInput(texts, prompt_key(conversation), dropped, rubric)

    def combine(self, inputs: Sequence[ModelInput], scores: Sequence[Score]) -> list[Score]:
        """Turn a score for each of the inputs' texts into one score for each input."""
        remaining = iter(scores)
        combined = []
        for each in inputs:
            parts = list(islice(remaining, len(each.texts)))
            score = replace(max(parts, key=lambda part: part.tokens), losses=each.dropped)
            if each.rubric:
                logits = [self.scale.undo(part.reward) if self.scale else part.reward for part in parts]
                probabilities = expit(logits).tolist()
                score = replace(score, reward=weighted_reward(each.rubric, probabilities), criteria=probabilities)
            combined.append(score)
        return combined

    def render(self, conversation: Conversation, tools: Tools = None, principle: str | None = None) -> str:
        """Return the text that the model reads."""
        return self.prepare(conversation, tools, principle, None).texts[0]

    def describe(self) -> dict[str, Any]:
        """Return everything that the rewards depend on."""
        description = self.setup.describe(self.model)
        if self.principle:
            description["principle"] = self.principle
        if self.scale:
            description |= {"mean": self.scale.mean, "deviation": self.scale.std}
        return description

    @property
    def turn_markers(self) -> list[str]:
        """The text with which a response could fake a turn."""
        return self.setup.markers

    @cached_property
    def low_reward(self) -> float:
        """A reward below those that this model gives to real responses and to junk, but on the same scale."""
        rewards = [score.reward for score in self.score_in_detail(SCALE_SAMPLES)]
        spread = pstdev(rewards) or 1.0
        low = fmean(rewards) - LOW_STDS * spread
        if measured := stored_scale(self.setup.source) or self.scale:
            low = measured.undo(-LOW_STDS)
            low = self.scale.apply(low) if self.scale else low
        return min(low, min(rewards) - spread)

    @torch.no_grad()
    def score_ids(self, uncut: Sequence[Ids], prompts: Sequence[str]) -> list[Score]:
        """Score encoded conversations. Those with equal `prompts` share a row, which only saves time."""
        if not uncut:
            return []
        sequences = [self.setup.cut(ids) for ids in uncut]
        metadata = self.setup.source.metadata
        outputs = torch.empty(len(sequences), len(metadata.weights) or 1)
        batches = self.setup.batches(sequences, prompts, self.device, self.packed, self.unpacks)
        parts = [self._outputs([sequences[index] for index in batch]) for batch in batches]
        outputs[[index for batch in batches for index in batch]] = torch.cat(parts).cpu() + self.bias
        if not outputs.isfinite().all():
            raise UserError(f"{self.name} gave a reward that is not a number. Try --dtype float32.")
        rewards = (outputs @ torch.tensor(metadata.weights or [1.0])).tolist()
        if self.scale:
            rewards = list(map(self.scale.apply, rewards))
        ratings = (outputs + torch.tensor(metadata.offsets or [0.0])).tolist()
        return [
            Score(reward, len(ids), len(ids) > self.setup.max_length, dict(zip(metadata.attributes, row, strict=False)))
            for reward, ids, row in zip(rewards, uncut, ratings, strict=True)
        ]

    def _outputs(self, sequences: list[Ids]) -> torch.Tensor:
        # A longer sequence may have another RoPE, and so other keys for the same prefix.
        if self.prefix_cache and max(map(len, sequences)) <= self.setup.batched_length:
            return self.prefix_cache.head_outputs([up_to_last_read(ids, self.pad_id) for ids in sequences])
        if not self.setup.runs_own_forward:
            return head_outputs(self.model, sequences, packed=self.packed, pad_id=self.pad_id, device=self.device)
        logits = getattr(self.model(**pad(sequences, self.pad_id, self.device)), "logits", None)
        if logits is None or logits.numel() != len(sequences):
            raise UserError(f"The code of {self.name} does not give one reward as `logits`. {SCORED}")
        return logits.float().view(-1, 1)


def _load_model(setup: ScorerConfig) -> Any:
    source = setup.source
    model, missing = load_classifier(source, setup.dtype, setup.quantization, **setup.placement)
    model.config.get_text_config().pad_token_id = pad_id(source, setup.tokenizer)
    if setup.runs_own_forward:
        if missing:
            raise missing_tensors(source, missing)
        return model
    mark_second_segment(model, setup.tokenizer)
    model = attach_trained_head(model, missing, source)
    if source.adapter and setup.dtype == torch.float32 and not setup.quantization:
        return model.merge_and_unload()  # quicker, and only in fp32 does merging round nothing away
    return model
