"""How long prepared rows are in one model's tokens, counted by the encoder that training uses."""

import math
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from reward_recipes.data.prepared import SPLITS, stream_split
from reward_recipes.data.trained_on import conversations_of
from reward_recipes.errors import UserError, first_line
from reward_recipes.tokens.encoding import DEFAULT_PRINCIPLE, change_template, encode_for_reward
from reward_recipes.tokens.templates import fix_date

PERCENTILES = (50, 90, 99, 100)


def load_tokenizer(model: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)  # A tokenizer without a model will do.
    except (OSError, ValueError) as error:
        raise UserError(f"--tokenizer: cannot load {model} ({first_line(error)}). Name a model.") from None
    if not tokenizer.chat_template:
        raise UserError(f"--tokenizer: {model} has no chat template. Name the instruction-tuned model.")
    tokenizer.chat_template = change_template(tokenizer.chat_template, fix_date)
    return tokenizer


def count_tokens(folder: Path, tokenizer: Any, max_length: int | None) -> dict[str, Any]:
    """Return each split's percentiles of an example's longest conversation, which training holds to its limit."""
    counts = {}
    for split in SPLITS:
        lengths = sorted(_longest(record, tokenizer) for record in stream_split(folder, split))
        summary: dict[str, float] = {f"p{p}": lengths[math.ceil(p * len(lengths) / 100) - 1] for p in PERCENTILES}
        if max_length is not None:
            summary["share_lost"] = sum(length > max_length for length in lengths) / len(lengths)
        counts[split] = summary
    return counts


def _longest(record: dict[str, Any], tokenizer: Any) -> int:
    conversations = list(conversations_of(record))
    tools = [record.get("tools")] * len(conversations)
    principle = (record.get("principle") or DEFAULT_PRINCIPLE) if isinstance(record.get("label"), bool) else None
    return max(map(len, encode_for_reward(tokenizer, conversations, tools, principle)))
