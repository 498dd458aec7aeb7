"""What every scorer does around its model: place it, cut over-length rows, and batch by shared prompt."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from reward_recipes.chat.messages import Conversation, has_content
from reward_recipes.errors import UserError
from reward_recipes.models.loading import dtype_name, parse_dtype
from reward_recipes.models.source import ModelSource, is_decoder
from reward_recipes.packing.budget import fill_batches, group_by, padded_batches, split_to_fit
from reward_recipes.packing.check import Run, depends_on_length, try_enable_packing
from reward_recipes.scoring.devices import Placement, auto_dtype, choose_placement
from reward_recipes.scoring.options import DEFAULT_OPTIONS, LoadOptions
from reward_recipes.tokens.encoding import (
    SAMPLE_CONVERSATION,
    choose_pad_token,
    encode,
    load_tokenizer,
    position_limit,
    template_hash,
)
from reward_recipes.tokens.omissions import turn_markers
from reward_recipes.tokens.prefixes import Ids, packed_length

UNSTATED_CONTEXT = 131072
"""The longest conversation for a model whose config states no limit."""
USUAL_LENGTH = 4096
"""Where RoPE changes with the length of a batch, longer conversations than this are scored alone."""
CPU_TOKENS = 1024
GPU_TOKENS = 16384
LONGEST_ROW = 16384
"""Responses to one prompt share a row up to this many tokens, even where the budget is smaller."""
MAX_RESPONSES = 64
"""Each response takes a copy of its prompt's keys and values, one layer at a time."""


@dataclass(frozen=True)
class ScorerConfig:
    source: ModelSource
    tokenizer: Any
    dtype: torch.dtype
    placement: Placement
    quantization: dict[str, Any] | None
    max_length: int
    packing: bool | str

    @classmethod
    def from_options(cls, source: ModelSource, options: LoadOptions = DEFAULT_OPTIONS) -> "ScorerConfig":
        """Settle the options that every scorer has. A model without a reward head takes none of the others."""
        if not source.has_head:
            reason = f"is for a reward model, and {source.name} is not read as one here. Leave it out."
            options.refuse(reason, "reward_logit", "principle", "normalise")
        packing = _parse_packing(options.packing)
        tokenizer = load_tokenizer(source, options.chat_template)
        max_length = _choose_max_length(source, tokenizer, options.max_length)
        quantization = _choose_quantization(source, options.load_in_4bit, options.load_in_8bit)
        dtype = _choose_dtype(source, options.dtype, options.device)
        has_separate_reference = (options.reference or source.metadata.reference) and not source.adapter
        placement = choose_placement(options.device, source, dtype, quantization, 2 if has_separate_reference else 1)
        return cls(source, tokenizer, dtype, placement, quantization, max_length, packing)

    @cached_property
    def markers(self) -> list[str]:
        return turn_markers(self.tokenizer)

    @property
    def runs_own_forward(self) -> bool:
        """Whether the rewards come from someone else's code, which then runs untouched."""
        source = self.source
        return source.has_own_forward and source.trust_remote_code and not (source.adapter or source.metadata.method)

    @cached_property
    def batched_length(self) -> int:
        """The longest sequence that may share a batch."""
        if depends_on_length(self.source.config, self.max_length):
            return min(self.max_length, USUAL_LENGTH)
        return self.max_length

    def cut(self, ids: Ids) -> Ids:
        """Cut a sequence from the left to `max_length`."""
        if len(ids) <= self.max_length:
            return ids
        kept = 0 if is_decoder(self.source.config) else 1  # an encoder pools at its first token, so that one stays
        return np.concatenate([ids[:kept], ids[len(ids) - self.max_length + kept :]])

    def token_budget(self, device: torch.device) -> int:
        if self.runs_own_forward or depends_on_length(self.source.config, self.batched_length):
            return 0  # one sequence at a time, or a long neighbour might change its reward
        return CPU_TOKENS if device.type == "cpu" else GPU_TOKENS

    def batches(
        self, sequences: Sequence[Ids], prompts: Sequence[str], device: torch.device, packed: bool, unpacks: bool
    ) -> list[list[int]]:
        """Return indices into `sequences`, batch by batch."""
        alone = [[index] for index, ids in enumerate(sequences) if len(ids) > self.batched_length]
        others = [index for index, ids in enumerate(sequences) if len(ids) <= self.batched_length]
        together = batches(
            [sequences[index] for index in others],
            [prompts[index] for index in others],
            self.token_budget(device),
            packed,
            unpacks,
        )
        return alone + [[others[place] for place in batch] for batch in together]

    def try_packing(self, model: Any, run: Run) -> bool:
        """Put `model` on the packed path if that is exact. Otherwise say why not, and return False."""
        reason = try_enable_packing(model, self.packing, self.batched_length, run, self.dtype)
        if reason and self.packing == "auto":
            print(f"Using padded batches for {self.source.name}: {reason}.", file=sys.stderr)
        return reason is None

    @cached_property
    def _identity(self) -> dict[str, str]:
        source = self.source
        return {"model": source.name, "fingerprint": source.fingerprint(), "settings": source.settings_hash()}

    def describe(self, model: Any) -> dict[str, Any]:
        bits = None
        if self.quantization:
            bits = "4bit" if self.quantization.get("load_in_4bit") else "8bit"
        return self._identity | {
            "dtype": dtype_name(self.dtype),
            "quantization": bits,
            "attention": model.config._attn_implementation,
            "max_length": self.max_length,
            "chat_template": f"sha256:{template_hash(self.tokenizer)}",
        }


def _choose_max_length(source: ModelSource, tokenizer: Any, max_length: int | None) -> int:
    context = position_limit(source.config, tokenizer)
    if max_length is None:
        return context or UNSTATED_CONTEXT
    limit = context or math.inf
    if not 2 <= max_length <= limit:
        raise UserError(f"max_length is {max_length}, but {source.name} takes from 2 to {limit} tokens.")
    return max_length


def _choose_quantization(source: ModelSource, load_in_4bit: bool, load_in_8bit: bool) -> dict[str, Any] | None:
    if load_in_4bit and load_in_8bit:
        raise UserError("Choose one of --load-in-4bit and --load-in-8bit.")
    if trained := source.metadata.quantization:
        trained_bits, other_bits = (4, 8) if trained.get("load_in_4bit") else (8, 4)
        if {4: load_in_4bit, 8: load_in_8bit}[other_bits]:
            raise UserError(
                f"{source.name} was trained on a {trained_bits}-bit base, and you asked for {other_bits}-bit. "
                f"Remove --load-in-{other_bits}bit."
            )
        return trained
    if load_in_4bit:
        return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return {"load_in_8bit": True} if load_in_8bit else None


def _choose_dtype(source: ModelSource, dtype: str, device: str) -> torch.dtype:
    if dtype != "auto":
        return parse_dtype(dtype)
    if source.metadata.quantization and source.metadata.base_dtype:
        return parse_dtype(source.metadata.base_dtype)  # another dtype could round to other 4-bit values
    return auto_dtype(source.config.dtype, device)


def pad_id(source: ModelSource, tokenizer: Any) -> int:
    """Return the id that Transformers skips when it looks for the token to read. Others' models keep theirs."""
    configured = getattr(source.config.get_text_config(), "pad_token_id", None)
    if source.foreign_head:  # those programs read the very last token, whichever it is
        vocabulary = source.config.get_text_config().vocab_size
        return tokenizer.convert_tokens_to_ids(choose_pad_token(tokenizer, vocabulary))
    if source.adapter and source.owns_tokenizer and tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id  # an adapter has no config of its own, and trainers pad with this
    if configured is not None and configured >= 0:
        return configured
    # With no pad id Transformers reads the very last token, so any id but that token's will do.
    last_token = encode(tokenizer, [SAMPLE_CONVERSATION])[0][-1]
    return 1 if last_token == 0 else 0


def skips_last_token(source: ModelSource, tokenizer: Any) -> bool:
    return pad_id(source, tokenizer) == encode(tokenizer, [SAMPLE_CONVERSATION])[0][-1]


def _parse_packing(packing: bool | str) -> bool | str:
    choices: dict[str, bool | str] = {"auto": "auto", "true": True, "false": False}
    if str(packing).lower() not in choices:
        raise UserError(f"`packing` is {packing!r}. Use auto, true or false.")
    return choices[str(packing).lower()]


def check_conversations(conversations: Sequence[Conversation]) -> None:
    for index, conversation in enumerate(conversations):
        is_list = isinstance(conversation, list | tuple) and len(conversation) > 0
        if not is_list or not all(isinstance(message, dict) and "role" in message for message in conversation):
            raise UserError(f"Conversation {index} is not a list of messages, each with a `role` and a `content`.")
        for message in conversation:
            if not has_content(message):
                raise UserError(f"A message of conversation {index} has no text in `content`.")


def prompt_key(conversation: Conversation) -> str:
    return json.dumps(list(conversation[:-1]), sort_keys=True, default=str)


def batches(
    sequences: Sequence[Ids], prompts: Sequence[str], budget: int, packed: bool, unpacks: bool
) -> list[list[int]]:
    """Return indices into `sequences`, batch by batch. Packed rows keep a prompt's responses together.

    If the model `unpacks` the row for some layers, the budget is for that padded batch.
    """

    def width(group: list[int]) -> int:
        return max(len(sequences[index]) for index in group)

    def tokens(group: list[int]) -> int:
        return len(group) * width(group) if unpacks else packed_length([sequences[index] for index in group])

    def fits(group: list[int]) -> bool:
        return len(group) <= MAX_RESPONSES and tokens(group) <= LONGEST_ROW

    groups = [[index] for index in range(len(sequences))]
    if packed:
        by_prompt = group_by(sorted(range(len(sequences)), key=prompts.__getitem__), prompts.__getitem__)
        groups = [part for group in by_prompt for part in split_to_fit(group, fits)]
    if packed and not unpacks:
        rows = list(fill_batches(groups, tokens, budget))
    else:
        rows = padded_batches(groups, width, len, budget)
    return [[index for group in row for index in group] for row in rows]
