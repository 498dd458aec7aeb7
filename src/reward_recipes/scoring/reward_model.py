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
from reward_recipes.packing.prefix_cache import PrefixCache
from reward_recipes.packing.row import head_outputs, pad, up_to_last_read
from reward_recipes.scoring.config import LoadedModel, ScorerConfig, check_conversations, pad_id, prompt_key
from reward_recipes.scoring.protocols import (
    LoadOptions,
    Principles,
    Rubric,
    Rubrics,
    Score,
    one_for_each,
    parse_rubrics,
    weighted_reward,
)
from reward_recipes.scoring.scale import LOW_STDS, SAMPLES, choose_scale, stored_scale
from reward_recipes.tokens import encoding
from reward_recipes.tokens.encoding import render_for_reward
from reward_recipes.tokens.omissions import describe_dropped_parts, dropped_parts
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.templates import mark_second_segment


@dataclass(frozen=True)
class ModelInput:
    """One conversation as the model reads it."""

    texts: list[str]  # one, or one for each criterion of `rubric`
    prompt: str  # equal for conversations that should share a row
    dropped: list[str]  # its `Score.losses`
    rubric: Rubric | None


class RewardModel(LoadedModel):
    """`RewardModel.load(path).score(conversations)` gives one reward per conversation."""

    def __init__(self, path: str | Path, options: LoadOptions) -> None:
        reason = f"is not for a reward model, and {path} is read as one here. Leave it out."
        options.refuse(reason, "dpo", "reference", "fast")
        source = find_reward_model(path, options.trust_remote_code, options.reward_logit, options.principle)
        self.scale = choose_scale(source, options.normalise)
        config = ScorerConfig.from_options(source, options)
        model = _load_model(config)
        self.name = source.name
        self.tokenizer = config.tokenizer
        self.turn_markers = config.markers  # the text with which a response could fake a turn
        self.principle = source.metadata.principle
        self.bias = reward_bias(source)
        self.device = model.get_input_embeddings().weight.device
        self.pad_id = model.config.get_text_config().pad_token_id
        self.prefix_cache: PrefixCache | None = None  # the server sets one
        super().__init__(model, config, partial(last_token_states, model, self.pad_id, self.device))
        if not source.metadata.method and not options.chat_template and os.environ.get("RANK", "0") == "0":
            print(encoding.describe_input(source, self.render(encoding.SAMPLE_CONVERSATION)), file=sys.stderr)

    @classmethod
    def load(cls, path: str | Path, **options: Any) -> "RewardModel":
        """Load a run's output, a checkpoint, an adapter, an export, or someone else's reward model.

        Args:
            dtype: `auto` is float32 on a CPU, and the model's own on a GPU.
            device: `auto` is one GPU, or all of them for a model that does not fit one.
            max_length: Longer conversations are cut from the left, and flagged. By default, the model's context.
            reward_logit: For a language model, the token whose logit after the conversation is the reward.
            principle: What responses are judged by, for a model that is asked whether they meet a principle.
            normalise: Subtract the mean of the model's validation rewards, and divide by their standard deviation.
            chat_template: A .jinja file, a model to borrow the template from, or a built-in one such as `plain`.
            load_in_4bit, load_in_8bit, packing, trust_remote_code: As in a recipe.
        """
        return cls(path, LoadOptions.from_keywords(**options))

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
            print(f"{cut} of {len(scores)} conversations were cut to {self.config.max_length} tokens.", file=sys.stderr)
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
            except encoding.TemplateRefusal as refusal:
                if len(conversations) <= 2:  # its opening words name it well enough
                    raise
                raise UserError(f"Conversation {index}: {refusal}") from None
        texts = [text for each in inputs for text in each.texts]
        sequences: list[Ids] = []
        for start in range(0, len(texts), encoding.ENCODE_AT_ONCE):
            sequences += encoding.encode_rendered(self.tokenizer, texts[start : start + encoding.ENCODE_AT_ONCE])
        prompts = [each.prompt for each in inputs for _ in each.texts]
        return self.combine(inputs, self.score_ids(sequences, prompts))

    def prepare(
        self, conversation: Conversation, tools: Tools, principle: str | None, rubric: Rubric | None
    ) -> ModelInput:
        """Render a conversation once, or for a rubric once with each criterion as its principle."""
        if (principle or rubric) and not self.principle:
            raise UserError(
                f"{self.name} was not trained to follow a principle. Leave out `principles` and `rubrics`, or take a "
                "`method: binary` model or an instruct model."
            )
        principles = [entry.criterion for entry in rubric] if rubric else [principle or self.principle]
        texts = [render_for_reward(self.tokenizer, conversation, tools, each) for each in principles]
        dropped = dropped_parts(self.tokenizer, conversation, tools, self.turn_markers, principles[0])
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
        description = self.config.describe(self.model)
        if self.principle:
            description["principle"] = self.principle
        if self.scale:
            description |= {"mean": self.scale.mean, "deviation": self.scale.std}
        return description

    @cached_property
    def low_reward(self) -> float:
        """A reward below those that this model gives to real responses and to junk, but on the same scale."""
        rewards = [score.reward for score in self.score_in_detail(SAMPLES)]
        spread = pstdev(rewards) or 1.0
        low = fmean(rewards) - LOW_STDS * spread
        if measured := stored_scale(self.config.source) or self.scale:
            low = measured.undo(-LOW_STDS)
            low = self.scale.apply(low) if self.scale else low
        return min(low, min(rewards) - spread)

    @torch.no_grad()
    def score_ids(self, uncut: Sequence[Ids], prompts: Sequence[str]) -> list[Score]:
        """Score encoded conversations. Those with equal `prompts` share a row, which only saves time."""
        if not uncut:
            return []
        sequences = [self.config.cut(ids) for ids in uncut]
        metadata = self.config.source.metadata
        outputs = torch.empty(len(sequences), len(metadata.weights) or 1)
        batches = self.batches(sequences, prompts)
        parts = [self._outputs([sequences[index] for index in batch]) for batch in batches]
        outputs[[index for batch in batches for index in batch]] = torch.cat(parts).cpu() + self.bias
        if not outputs.isfinite().all():
            raise UserError(f"{self.name} gave a reward that is not a number. Try --dtype float32.")
        rewards = (outputs @ torch.tensor(metadata.weights or [1.0])).tolist()
        if self.scale:
            rewards = list(map(self.scale.apply, rewards))
        ratings = (outputs + torch.tensor(metadata.offsets or [0.0])).tolist()
        attributes = [dict(zip(metadata.attributes, row, strict=False)) for row in ratings]
        return [
            Score(reward, len(ids), len(ids) > self.config.max_length, named)
            for reward, ids, named in zip(rewards, uncut, attributes, strict=True)
        ]

    def _outputs(self, sequences: list[Ids]) -> torch.Tensor:
        # A longer sequence may have another RoPE, and so other keys for the same prefix.
        if self.prefix_cache and max(map(len, sequences)) <= self.config.batched_length:
            return self.prefix_cache.head_outputs([up_to_last_read(ids, self.pad_id) for ids in sequences])
        if not self.config.runs_own_forward:
            return head_outputs(self.model, sequences, packed=self.packed, pad_id=self.pad_id, device=self.device)
        logits = getattr(self.model(**pad(sequences, self.pad_id, self.device)), "logits", None)
        if logits is None or logits.numel() != len(sequences):
            raise UserError(f"The code of {self.name} does not give one reward as `logits`. {SCORED}")
        return logits.float().view(-1, 1)


def _load_model(config: ScorerConfig) -> Any:
    source = config.source
    model, missing = load_classifier(source, config.dtype, config.quantization, **config.placement)
    model.config.get_text_config().pad_token_id = pad_id(source, config.tokenizer)
    if config.runs_own_forward:
        if missing:
            raise missing_tensors(source, missing)
        return model
    mark_second_segment(model, config.tokenizer)
    model = attach_trained_head(model, missing, source)
    if source.adapter and config.dtype == torch.float32 and not config.quantization:
        return model.merge_and_unload()  # quicker, and only in fp32 does merging round nothing away
    return model
