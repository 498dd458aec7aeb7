"""Score conversations by a DPO model's implicit reward."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import add_fused_lm_head

from reward_recipes.chat.messages import Conversation, ToolsList
from reward_recipes.errors import UserError
from reward_recipes.models.loading import load_policy
from reward_recipes.models.lora import unwrapped
from reward_recipes.models.source import ModelSource, find_model, is_decoder
from reward_recipes.packing.row import FUSED_OUTPUTS, ResponseLogprobs
from reward_recipes.scoring.config import LoadedModel, ScorerConfig, check_conversations, choose_placement, prompt_key
from reward_recipes.scoring.protocols import LoadOptions, Principles, Rubrics, Score, one_for_each
from reward_recipes.tokens.encoding import encode, load_tokenizer, response_start
from reward_recipes.tokens.omissions import dropped_parts
from reward_recipes.tokens.prefixes import Ids


class Policy(LoadedModel):
    """A language model that gives the log-probability of responses."""

    def __init__(self, config: ScorerConfig) -> None:
        source = config.source
        if source.has_head or not is_decoder(source.config):
            raise UserError(f"{source.name} is not a language model, so it has no implicit reward. Leave out --dpo.")
        model = load_policy(source, config.dtype, config.quantization, **config.placement)
        add_fused_lm_head(unwrapped(model), outputs=FUSED_OUTPUTS)
        self.reader = ResponseLogprobs(model, model.get_input_embeddings().weight.device, torch.float64)
        super().__init__(model, config, partial(self.reader.last_states, model))

    @torch.no_grad()
    def logprobs(self, sequences: Sequence[Ids], starts: Sequence[int], prompts: Sequence[str]) -> np.ndarray:
        """Return each sequence's sum of log p over its tokens from `start` on."""
        sums = np.zeros(len(sequences))
        for batch in self.batches(sequences, prompts):
            members = [sequences[index] for index in batch]
            member_starts = [starts[index] for index in batch]
            sums[batch] = self.reader.sums(self.model, members, member_starts, self.packed).logprob.tolist()
        return sums


class ImplicitReward:
    """The sum of log π - log π_ref over the response's tokens; without a reference, the mean of log π."""

    def __init__(self, path: str | Path, options: LoadOptions) -> None:
        """Load both models, which read the policy's template. One that DPO trained here knows its reference."""
        options.refuse(f"is for a justifier, and {path} gives rewards here. Leave it out.", "fast")
        config = ScorerConfig.from_options(find_model(path, trust_remote_code=options.trust_remote_code), options)
        reference: ModelSource | None
        if options.reference:
            reference = find_model(options.reference, trust_remote_code=options.trust_remote_code)
        else:
            reference = _recorded_reference(config.source)
        vocabulary = config.tokenizer.get_vocab().items()
        if reference and not vocabulary <= load_tokenizer(reference, "plain").get_vocab().items():
            raise UserError(f"{reference.name} has another vocabulary than {path}. Name the one DPO started from.")
        self.reference = reference
        self.policy = Policy(config)
        self.reference_policy = None  # stays None for an adapter's own base, which is in memory already
        base = config.source.base
        if reference and (base is None or base.fingerprint() != reference.fingerprint()):
            placement = choose_placement(options.device, reference, config.dtype, config.quantization)
            self.reference_policy = Policy(replace(config, source=reference, placement=placement))

    def score_in_detail(
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        rubrics: Rubrics = None,
        row_sizes: Sequence[int] | None = None,
    ) -> list[Score]:
        """Score each row's conversations from the token at which training would start their responses."""
        check_conversations(conversations)
        if any(rubrics or ()):
            raise UserError("An implicit reward follows no rubric. Leave it out.")
        tools = one_for_each(conversations, tools, "tools")
        config = self.policy.config
        uncut: list[Ids] = []
        starts: list[int] = []
        dropped: list[list[str]] = []
        for size in row_sizes or [1] * len(conversations):
            row = conversations[len(uncut) : len(uncut) + size]
            schemas = tools[len(uncut)]
            encoded = encode(config.tokenizer, row, [schemas] * size)
            start = response_start(config.tokenizer, _prompt_of(row), schemas, encoded)
            uncut += encoded
            starts += [max(start - max(len(ids) - config.max_length, 0), 1) for ids in encoded]
            dropped += [dropped_parts(config.tokenizer, conversation, schemas, config.markers) for conversation in row]
        sequences = [config.cut(ids) for ids in uncut]
        keys = list(map(prompt_key, conversations))
        rewards = self.policy.logprobs(sequences, starts, keys)
        if self.reference:
            with nullcontext() if self.reference_policy else self.policy.model.disable_adapter():
                rewards -= (self.reference_policy or self.policy).logprobs(sequences, starts, keys)
        else:
            rewards /= [max(len(ids) - start, 1) for ids, start in zip(sequences, starts, strict=True)]
        if not np.isfinite(rewards).all():
            raise UserError(f"{config.source.name} gave a reward that is not a number. Try --dtype float32.")
        return [
            Score(reward, len(ids), len(ids) > config.max_length, losses=kinds)
            for reward, ids, kinds in zip(rewards.tolist(), uncut, dropped, strict=True)
        ]

    def describe(self) -> dict[str, Any]:
        description = self.policy.config.describe(self.policy.model) | {"reward": "implicit", "reference": None}
        if self.reference:
            description |= {"reference": self.reference.name, "reference_fingerprint": self.reference.fingerprint()}
        return description


def _prompt_of(row: Sequence[Conversation]) -> Conversation:
    """Return the messages that a row's conversations share. A lone one's prompt ends with the user's last message."""
    first = row[0]
    length = min(map(len, row)) - 1
    if len(row) == 1:
        user_turns = [index + 1 for index in range(length) if first[index]["role"] == "user"]
        length = max(user_turns, default=length)
    while any(list(conversation[:length]) != list(first[:length]) for conversation in row):
        length -= 1
    if length < 1:
        raise UserError("An implicit reward needs a prompt before the response.")
    return first[:length]


def _recorded_reference(policy: ModelSource) -> ModelSource | None:
    metadata = policy.metadata
    if metadata.reference is None:
        return None
    if policy.base:
        return policy.base
    fix = f"Give --reference the model that {policy.name} started from."
    try:
        source = find_model(metadata.reference, metadata.reference_revision, policy.trust_remote_code)
    except UserError as error:
        raise UserError(f"{error} {fix}") from None
    if source.fingerprint() != metadata.reference_fingerprint:
        raise UserError(f"{source.name} has changed since DPO used it as the reference. {fix}")
    return source
