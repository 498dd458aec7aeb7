"""What every scorer does around its model: place it on devices, cut over-length rows, and batch by shared prompt."""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import numpy as np
import torch

from reward_recipes import compat, distributed
from reward_recipes.chat.messages import Conversation, has_content
from reward_recipes.errors import UserError, warn
from reward_recipes.hardware import GIB, gpu_problems, host_memory, wants_cpu
from reward_recipes.models.loading import count_parameters, dtype_name, meta_model, parse_dtype, weight_bytes
from reward_recipes.models.lora import text_layers
from reward_recipes.models.source import ModelSource, is_decoder
from reward_recipes.packing.attention import unpacked_mixers
from reward_recipes.packing.budget import fill_batches, group_by, padded_batches, split_to_fit
from reward_recipes.packing.check import Run, depends_on_length, try_enable_packing
from reward_recipes.scoring.protocols import DEFAULT_OPTIONS, LoadOptions
from reward_recipes.tokens import encoding
from reward_recipes.tokens.omissions import turn_markers
from reward_recipes.tokens.prefixes import Ids, packed_length

UNSTATED_CONTEXT = 131072
"""The longest conversation for a model whose config states no limit."""
USUAL_LENGTH = 4096
"""Where RoPE changes with the length of a batch, longer conversations than this are scored alone."""
PACKING: dict[str, bool | str] = {"auto": "auto", "true": True, "false": False}
CPU_TOKENS = 2048
GPU_TOKENS = 16384
CPU_MLP_TOKENS = 1024
GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
"""The parts of Llama's MLP and its like, which treat each token apart."""
LONGEST_ROW = 16384
"""Responses to one prompt share a row up to this many tokens, even where the budget is smaller."""
MAX_RESPONSES = 64
"""Each response takes a copy of its prompt's keys and values, one layer at a time."""
Placement = dict[str, Any]
"""The arguments of `from_pretrained` that place a model."""
ACTIVATIONS_SHARE, ACTIVATIONS_BYTES = 0.2, 10 * GIB
"""The weights leave the smaller of these free on each GPU."""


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
        packing = PACKING.get(str(options.packing).lower())
        if packing is None:
            raise UserError(f"`packing` is {options.packing!r}. Use auto, true or false.")
        tokenizer = encoding.load_tokenizer(source, options.chat_template)
        context = encoding.position_limit(source.config, tokenizer)
        max_length = (context or UNSTATED_CONTEXT) if options.max_length is None else options.max_length
        if not 2 <= max_length <= (limit := context or math.inf):
            raise UserError(f"max_length is {max_length}, but {source.name} takes from 2 to {limit} tokens.")
        quantization = _choose_quantization(source, options)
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
            "attention": compat.attention_name(model.config),
            "max_length": self.max_length,
            "chat_template": f"sha256:{encoding.template_hash(self.tokenizer)}",
        }


class LoadedModel:
    """A model that is ready to score: on the packed path if that is exact, and otherwise on padded batches."""

    def __init__(self, model: Any, config: ScorerConfig, run: Run) -> None:
        """`run` gives the start-up check the model's final states."""
        self.model = model.eval()
        self.config = config
        if config.placement["device_map"] == {"": "cpu"} and not config.runs_own_forward:
            compat.use_onednn_on_amd(model)
            _run_mlps_in_parts(model)
        self.unpacks = bool(unpacked_mixers(model))
        reason = try_enable_packing(model, config.packing, config.batched_length, run, config.dtype)
        if reason and config.packing == "auto":
            print(f"Using padded batches for {config.source.name}: {reason}.", file=sys.stderr)
        self.packed = reason is None
        self.token_budget = CPU_TOKENS if model.get_input_embeddings().weight.is_cpu else GPU_TOKENS
        if config.runs_own_forward or depends_on_length(config.source.config, config.batched_length):
            self.token_budget = 0  # one sequence at a time, or a long neighbour might change its reward

    def batches(self, sequences: Sequence[Ids], prompts: Sequence[str]) -> list[list[int]]:
        return batches(sequences, prompts, self.token_budget, self.packed, self.unpacks, self.config.batched_length)


def _run_mlps_in_parts(model: Any) -> None:
    """A CPU gets fresh pages from the system for each large tensor, which takes a fifth of a long row's time."""

    def forward(mlp: Any, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([type(mlp).forward(mlp, part) for part in states.split(CPU_MLP_TOKENS, -2)], -2)

    for layer in text_layers(model):
        mlp = getattr(layer, "mlp", None)
        if mlp is not None and {name for name, _ in mlp.named_children()} == GATED_MLP:
            vars(mlp).setdefault("forward", MethodType(forward, mlp))


def _choose_quantization(source: ModelSource, options: LoadOptions) -> dict[str, Any] | None:
    if options.load_in_4bit and options.load_in_8bit:
        raise UserError("Choose one of --load-in-4bit and --load-in-8bit.")
    if trained := source.metadata.quantization:
        other = "load_in_8bit" if trained.get("load_in_4bit") else "load_in_4bit"
        options.refuse(f"is not how the base of {source.name} was quantised in training. Remove it.", other)
        return trained
    if options.load_in_4bit:
        return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return {"load_in_8bit": True} if options.load_in_8bit else None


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
        return tokenizer.convert_tokens_to_ids(encoding.choose_pad_token(tokenizer, vocabulary))
    if source.adapter and source.owns_tokenizer and tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id  # an adapter has no config of its own, and trainers pad with this
    if configured is not None and configured >= 0:
        return configured
    # With no pad id Transformers reads the very last token, so any id but that token's will do.
    return 1 if _last_token(tokenizer) == 0 else 0


def skips_last_token(source: ModelSource, tokenizer: Any) -> bool:
    return pad_id(source, tokenizer) == _last_token(tokenizer)


def _last_token(tokenizer: Any) -> int:
    return encoding.encode(tokenizer, [encoding.SAMPLE_CONVERSATION])[0][-1]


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
    sequences: Sequence[Ids], prompts: Sequence[str], budget: int, packed: bool, unpacks: bool, longest: float
) -> list[list[int]]:
    """Return indices into `sequences`, batch by batch. Packed rows keep a prompt's responses together.

    If the model `unpacks` the row for some layers, the budget is for that padded batch. A sequence of over `longest`
    tokens has a batch to itself.
    """

    def width(group: list[int]) -> int:
        return max(len(sequences[index]) for index in group)

    def tokens(group: list[int]) -> int:
        return len(group) * width(group) if unpacks else packed_length([sequences[index] for index in group])

    def fits(group: list[int]) -> bool:
        return len(group) <= MAX_RESPONSES and tokens(group) <= LONGEST_ROW

    alone = [[index] for index, ids in enumerate(sequences) if len(ids) > longest]
    others = [index for index, ids in enumerate(sequences) if len(ids) <= longest]
    groups = [[index] for index in others]
    if packed:
        by_prompt = group_by(sorted(others, key=prompts.__getitem__), prompts.__getitem__)
        groups = [part for group in by_prompt for part in split_to_fit(group, fits)]
    if packed and not unpacks:
        rows = list(fill_batches(groups, tokens, budget))
    else:
        rows = padded_batches(groups, width, len, budget)
    return alone + [[index for group in row for index in group] for row in rows]


def is_cpu(device: str) -> bool:
    return not torch.cuda.is_available() if device == "auto" else device.startswith("cpu")


def choose_placement(
    device: str, source: ModelSource, dtype: torch.dtype, quantization: dict[str, Any] | None, copies: int = 1
) -> Placement:
    """Place a model on `device`, which is `auto` or one of torch's names. There must be room for `copies` of it."""
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError):
            raise UserError(f"There is no device `{device}` here. Use auto, cpu or cuda:N.") from None
        return {"device_map": {"": device}}
    if is_cpu(device):
        _say_why_on_cpu()
        return {"device_map": {"": "cpu"}}
    model = meta_model(source, policy=not source.has_head)
    needed = weight_bytes(*count_parameters(model), dtype.itemsize, quantization)
    gpus = list(range(torch.cuda.device_count()))
    is_one_of_several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if is_one_of_several:
        card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")))
        gpus = distributed.take_gpus(math.ceil(copies * needed / _room(card.total_memory)))
    room = {}
    for index in gpus:
        free, _ = torch.cuda.mem_get_info(index)
        room[index] = _room(free)
        if needed <= room[index] or (len(gpus) == 1 and is_one_of_several):
            return {"device_map": {"": f"cuda:{index}"}}
    if needed > sum(room.values()):  # Transformers then keeps the rest on the host
        return {"device_map": "auto", "max_memory": room | {"cpu": host_memory()}}
    return {"device_map": "balanced", "max_memory": room}


def auto_dtype(stored: torch.dtype | None, device: str) -> torch.dtype:
    """Return the dtype in which `device` scores well: the stored one on a GPU that has it, and fp32 on a CPU."""
    if is_cpu(device):
        return torch.float32
    is_cuda = device == "auto" or device.startswith("cuda")
    if stored == torch.bfloat16 and is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return stored or torch.float32


def _room(free: float) -> int:
    return round(free - min(ACTIVATIONS_SHARE * free, ACTIVATIONS_BYTES))


def _say_why_on_cpu() -> None:
    if wants_cpu(False):
        return
    for problem in gpu_problems():
        warn(f"Scoring on the CPU. {problem}")
    if torch.backends.mps.is_available():
        warn("Scoring on the CPU, since Apple's GPU is not tested. To try it, pass --device mps.")
