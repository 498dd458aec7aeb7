"""Conversation to token ids: the one encoder behind training, evaluation and scoring."""

import datetime
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer

from reward_recipes.errors import UserError, first_line
from reward_recipes.hashing import json_hash
from reward_recipes.modeling.batches import Ids, common_prefix
from reward_recipes.modeling.scores import Conversation, Tools, ToolsList
from reward_recipes.modeling.source import ModelSource, find_model, is_decoder

# For models that have none. An encoder gets [CLS] and [SEP]; the closing line keeps a pad token from ending the text.
PLAIN_TEMPLATE = (
    "{{ cls_token or bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ sep_token or eos_token or '' }}"
    "{{ '' if sep_token else '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
FIXED_DATE = datetime.datetime(2024, 7, 26)  # the date that Llama 3.1's template prints
PROBE = [{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "Ten miles"}]
ENCODE_AT_ONCE = 512


def load_tokenizer(source: ModelSource, chat_template: str | None = None) -> Any:
    """Return the model's tokenizer, with a template that gives the same text on any day.

    `chat_template` is `plain`, a Jinja file, or a model whose template to borrow.
    """
    owner = source if source.owns_tokenizer else source.root
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.name, **owner.hub_options)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load a tokenizer from {source.name}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{source.name} has no tokenizer files. Save the model's tokenizer into that folder.")
    if chat_template:
        tokenizer.chat_template = _read_template(chat_template, tokenizer)
    elif not tokenizer.chat_template and not is_decoder(source.config) and not source.has_head:
        tokenizer.chat_template = PLAIN_TEMPLATE
    elif not tokenizer.chat_template:
        raise UserError(
            f"{source.name} has no chat template. Give `chat_template_path` in a recipe, or --chat-template: "
            "a .jinja file, a model to borrow the template from, or `plain`."
        )
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: _fix_date(text) for name, text in tokenizer.chat_template.items()}
    else:
        tokenizer.chat_template = _fix_date(tokenizer.chat_template)
    if PROBE[-1]["content"] not in render(tokenizer, PROBE):
        raise UserError(f"The chat template used for {source.name} leaves out the response. Give another template.")
    return tokenizer


def render(tokenizer: Any, conversation: Conversation, tools: Tools = None, generation_prompt: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            list(conversation), tools=tools or None, tokenize=False, add_generation_prompt=generation_prompt
        )
    except (TemplateError, TypeError, ValueError) as error:
        roles = ", ".join(str(message.get("role")) for message in conversation[:8])
        opening = str(conversation[0].get("content"))[:60]
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} refuses the conversation that begins {opening!r} "
            f"(roles: {roles}): {error}. Change those messages (a system message can join the first user turn), "
            "or give another template."
        ) from None


def encode(
    tokenizer: Any, conversations: Sequence[Conversation], tools: ToolsList = None, generation_prompt: bool = False
) -> list[Ids]:
    rows = list(zip(conversations, tools or [None] * len(conversations), strict=True))
    encoded: list[Ids] = []
    for start in range(0, len(rows), ENCODE_AT_ONCE):
        texts = [render(tokenizer, *row, generation_prompt) for row in rows[start : start + ENCODE_AT_ONCE]]
        encoded += encode_rendered(tokenizer, texts)
    return encoded


def encode_rendered(tokenizer: Any, texts: Sequence[str]) -> list[Ids]:
    # The template has written the special tokens already: adding them here would double the BOS.
    batch = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [np.array(ids, dtype=np.int32) for ids in batch["input_ids"]]


def response_start(tokenizer: Any, prompt: Conversation, tools: Tools, sequences: Sequence[Ids]) -> int:
    """Return the position at which the encoded conversations part from their prompt and its generation header."""
    (prompt_ids,) = encode(tokenizer, [prompt], [tools], generation_prompt=True)
    return max(min(common_prefix(prompt_ids, ids) for ids in sequences), 1)


def choose_pad_token(tokenizer: Any, requested: str | None = None) -> str:
    """Return a pad token that does not end the template, since Transformers would read the reward before it."""
    ids = encode(tokenizer, [PROBE])[0].tolist()
    if requested:
        if tokenizer.get_vocab().get(requested, ids[-1]) == ids[-1]:
            raise UserError(
                f"`pad_token` {requested!r} is not in the vocabulary, or ends the template. Remove the key."
            )
        return requested
    added = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    named = [token for token in added if "pad" in token.lower() and not re.search("image|video|vision", token)]
    candidates = [token for token in (tokenizer.pad_token, *named, *added) if token]
    for taken in (ids, ids[-1:]):  # one that the template never writes is best
        for token in candidates:
            if tokenizer.convert_tokens_to_ids(token) not in taken:
                return token
    raise UserError(
        f"The only special token of {tokenizer.name_or_path} ends its chat template, so none can pad. "
        "Set `chat_template_path` to `plain`, or to a template that ends in a line break."
    )


def check_template_ends_with_response(tokenizer: Any) -> None:
    ending = render(tokenizer, PROBE).rpartition(PROBE[-1]["content"])[2]
    if re.search(r"(?<![/\w])assistant", ending, flags=re.IGNORECASE):
        raise UserError(
            f"The chat template of {tokenizer.name_or_path} appends an assistant header after the response "
            f"({ending!r}). Set `chat_template_path` to the publisher's template, which honours add_generation_prompt."
        )


def template_hash(tokenizer: Any) -> str:
    return json_hash(tokenizer.chat_template, sort_keys=False)


def position_limit(config: Any, tokenizer: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not is_decoder(config) and limit:  # RoBERTa's first two positions are not for tokens
        return min(limit, tokenizer.model_max_length)
    return limit


def _fix_date(template: str) -> str:
    call = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
    fixed = call.sub(lambda match: f"{match[1]}{FIXED_DATE.strftime(match[2])}{match[1]}", template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise UserError("The chat template prints the date (strftime_now) in a way that cannot be fixed. Give another.")
    return fixed


def _read_template(name: str, tokenizer: Any) -> str:
    if name == "plain":
        return PLAIN_TEMPLATE
    if Path(name).is_file():
        return Path(name).read_text(encoding="utf-8-sig")
    if name.endswith((".jinja", ".j2")):
        raise UserError(f"There is no chat template at {name}.")
    lender = load_tokenizer(find_model(name))
    text, vocabulary = render(lender, PROBE), tokenizer.get_vocab()
    if lacking := [token for token in lender.get_added_vocab() if token in text and token not in vocabulary]:
        raise UserError(f"The template of {name} uses {', '.join(lacking)}, which this model lacks. Try `plain`.")
    return lender.chat_template
