"""Conversation to token ids: the one encoder behind training, validation, probes, scoring and export.

A reward model reads the conversation in its chat template, and then any question about a principle. That question is
the one of NVIDIA's Reward-Principle models, and the reward is read where the answer would begin.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from reward_recipes.chat.messages import (
    DEFAULT_PRINCIPLE,
    Conversation,
    Message,
    Tools,
    ToolsList,
    normalize_messages,
    normalize_tools,
)
from reward_recipes.errors import UserError, suggestion
from reward_recipes.models.head import HeadKind
from reward_recipes.models.source import ModelSource, find_model, is_decoder, read_tokenizer
from reward_recipes.storage.hashing import json_hash
from reward_recipes.tokens import templates
from reward_recipes.tokens.prefixes import Ids, common_prefix
from reward_recipes.tokens.templates import ANSWERED, ASKED, PRINCIPLE_END, dialect_of, shows

SAMPLE_CONVERSATION = [{"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "Ten miles"}]
_STAND_IN = "\ue000no response\ue000"
ENCODE_AT_ONCE = 512
FEWEST_CHARACTERS_TO_CUT = 100_000
QUESTION = (
    "Evaluate the response to the previous prompt in terms of whether it satisfies this principle: {principle}. "
    "Only answer Yes or No."
)
# `_with_reasoning_as_text` in Jinja, for an export's template.
_REASONING_AS_TEXT = (
    "{%- set response = namespace(messages=[], is_over=false) %}"
    "{%- for turn in messages | reverse %}"
    "{%- set response.is_over = response.is_over or turn.role == 'user' %}"
    "{%- if turn.role == 'assistant' and not response.is_over and (turn.content or '') is string %}"
    "{%- set thought = turn.reasoning_content or turn.thinking or turn.reasoning %}"
    "{%- set text = ('<think>\\n' ~ thought ~ '\\n</think>\\n\\n' if thought else '') ~ (turn.content or '') %}"
    "{%- set text = text.replace('<think>', '<thought>').replace('</think>', '</thought>') %}"
    "{%- set turn = dict(turn, content=text, reasoning_content='', thinking='', reasoning='') %}"
    "{%- endif %}"
    "{%- set response.messages = [turn] + response.messages %}"
    "{%- endfor %}"
    "{%- set messages = response.messages %}"
)


def load_tokenizer(source: ModelSource, chat_template: str | None = None, kwargs: dict[str, Any] | None = None) -> Any:
    """Return the model's tokenizer, with a template that gives the same text on any day.

    `chat_template` is a built-in one, a Jinja file, or a model whose template to borrow. `kwargs` are bound into it.
    """
    tokenizer = read_tokenizer(source)
    if chat_template:
        tokenizer.chat_template = _read_template(chat_template, tokenizer, source.trust_remote_code)
    elif not tokenizer.chat_template and not is_decoder(source.config) and not source.has_head:
        tokenizer.chat_template = templates.PLAIN_TEMPLATE
    elif not tokenizer.chat_template:
        raise UserError(
            f"{source.name} has no chat template. Give `chat_template_path` in a recipe, or --chat-template: "
            "a .jinja file, a model to borrow the template from, `plain`, `concatenate` for a model that TRL trained "
            "on plain text, or `pair` for an encoder that was trained on `tokenizer(question, answer)`."
        )
    _check_template_reads(str(tokenizer.chat_template), kwargs or {})

    def fixed(template: str) -> str:
        if source.metadata.principle:
            template = template.rpartition(templates.PRINCIPLE_END)[2]  # the question is added here, for any principle
        if source.foreign_head == HeadKind.OPENRLHF:
            template = templates.ending_as_openrlhf(template)
        template = templates.fix_date(template)
        return templates.bind_kwargs(template, kwargs) if kwargs else template

    tokenizer.chat_template = change_template(tokenizer.chat_template, fixed)
    if SAMPLE_CONVERSATION[-1]["content"] not in render(tokenizer, SAMPLE_CONVERSATION):
        raise UserError(f"The chat template used for {source.name} leaves out the response. Give another template.")
    return tokenizer


def describe_input(source: ModelSource, text: str) -> str:
    """Return the notice for someone else's model, whose folder does not say which text it was trained on."""
    return (
        f"{source.name} reads a conversation as {text!r}. If it was trained on other text, set --chat-template "
        "(`chat_template=` in Python) to `concatenate` (TRL on plain text), `pair`, `plain` or a .jinja file."
    )


def change_template(template: str | dict[str, str], change: Callable[[str], str]) -> str | dict[str, str]:
    """Apply `change` to a tokenizer's template, or to each of them if it has several."""
    if isinstance(template, dict):
        return {name: change(text) for name, text in template.items()}
    return change(template)


def _check_template_reads(template: str, kwargs: dict[str, Any]) -> None:
    words = re.findall(r"\w+", template)
    for name in kwargs:
        if not name.isidentifier() or name not in words:
            hint = suggestion(name, words)
            raise UserError(f"`chat_template_kwargs` has `{name}`, which the template does not read. Remove it.{hint}")


class TemplateRefusal(UserError):
    index = 0  # of the conversation, among those given to `encode`


def render(tokenizer: Any, conversation: Conversation, tools: Tools = None, generation_prompt: bool = False) -> str:
    messages, tools = normalize_messages(conversation), normalize_tools(tools)
    try:
        dialect = templates.dialect_of(tokenizer.get_chat_template(tools=tools))
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": generation_prompt}
        return tokenizer.apply_chat_template(list(map(dialect.spell, messages)), **options)
    except templates.RENDER_ERRORS as error:
        # Mistral's templates refuse an empty response, but a policy can write one: the turn's marks with no text.
        if messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            filled = [*messages[:-1], messages[-1] | {"content": _STAND_IN}]
            return render(tokenizer, filled, tools, generation_prompt).replace(_STAND_IN, "")
        roles = [str(message.get("role")) for message in messages]
        fix = "Change those messages"
        if any(first == second != "tool" for first, second in pairwise(roles)):
            fix = "Remove such rows with `prep --drop repeated-roles`"
        elif "mapping" in str(error) and any(message.get("tool_calls") for message in messages):
            fix = "It takes only tool calls whose arguments are a JSON object. Correct them"
        elif "system" in roles and "system" in str(error).lower():
            fix = "Join the system message to the first user turn"
        raise TemplateRefusal(
            f"The chat template of {tokenizer.name_or_path} refuses the conversation that begins "
            f"{messages[0]['content'][:60]!r} (roles: {', '.join(roles[:8])}): {str(error).rstrip('.')}. {fix}, or "
            "take another template: `plain_full` accepts any conversation."
        ) from None


def encode(
    tokenizer: Any, conversations: Sequence[Conversation], tools: ToolsList = None, generation_prompt: bool = False
) -> list[Ids]:
    rows = list(zip(conversations, tools or [None] * len(conversations), strict=True))
    encoded: list[Ids] = []
    for start in range(0, len(rows), ENCODE_AT_ONCE):
        texts: list[str] = []
        try:
            texts.extend(render(tokenizer, *row, generation_prompt) for row in rows[start : start + ENCODE_AT_ONCE])
        except TemplateRefusal as refusal:
            refusal.index = start + len(texts)
            raise
        encoded += encode_rendered(tokenizer, texts)
    return encoded


def encode_rendered(tokenizer: Any, texts: Sequence[str]) -> list[Ids]:
    # The template has written the special tokens already: adding them here would double the BOS.
    batch = tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [np.array(ids, dtype=np.int32) for ids in batch["input_ids"]]


def encode_end(tokenizer: Any, text: str, tokens: int) -> Ids:
    """Encode a rendered text, or enough of a huge one to cut it to `tokens`: its first token, and its end."""
    characters = max(FEWEST_CHARACTERS_TO_CUT, 8 * tokens)
    while characters < len(text):
        start, end = encode_rendered(tokenizer, [text[:200], text[-characters:]])
        if len(end) > tokens + 64:  # the cut may change the first few
            return np.concatenate([start[:1], end])
        characters *= 2
    return encode_rendered(tokenizer, [text])[0]


def response_start(tokenizer: Any, prompt: Conversation, tools: Tools, sequences: Sequence[Ids]) -> int:
    """Return the position of the responses' first token: where `sequences` stop agreeing with the prompt's encoding.

    That encoding includes the generation prompt. DPO's training and its implicit reward both start here.
    """
    (prompt_ids,) = encode(tokenizer, [prompt], [tools], generation_prompt=True)
    return max(min(common_prefix(prompt_ids, ids) for ids in sequences), 1)


def choose_pad_token(tokenizer: Any, embeddings: int, requested: str | None = None) -> str:
    """Return a token that has an embedding and does not end the template, where Transformers would skip it."""
    ids = encode(tokenizer, [SAMPLE_CONVERSATION])[0].tolist()
    # A reward is read at the end of a response, or after a question about it.
    endings = [ids[-1], *encode(tokenizer, [SAMPLE_CONVERSATION[:1]], generation_prompt=True)[0][-1:].tolist()]
    vocabulary = {token: index for token, index in tokenizer.get_vocab().items() if index < embeddings}
    if requested:
        if requested not in vocabulary or vocabulary[requested] in endings:
            raise UserError(f"`pad_token` {requested!r} has no embedding, or ends the template. Remove the key.")
        return requested
    added = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    named = [token for token in added if "pad" in token.lower() and not re.search("image|video|vision", token)]
    candidates = [token for token in (tokenizer.pad_token, *named, *added) if token in vocabulary]
    for taken in (ids + endings, endings):  # one that the template never writes is best
        for token in candidates:
            if vocabulary[token] not in taken:
                return token
    raise UserError(
        f"The only special token of {tokenizer.name_or_path} ends its chat template, so none can pad. "
        "Set `chat_template_path` to `plain`, or to a template that ends in a line break."
    )


def check_template_ends_with_response(tokenizer: Any) -> None:
    ending = render(tokenizer, SAMPLE_CONVERSATION).rpartition(SAMPLE_CONVERSATION[-1]["content"])[2]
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


def _read_template(name: str, tokenizer: Any, trust_remote_code: bool) -> str:
    if name in templates.BUILT_IN:
        return templates.BUILT_IN[name]
    if name == "concatenate":
        return templates.concatenating_template(tokenizer)
    if name == "pair":
        return templates.pair_template(tokenizer)
    if Path(name).is_file():
        return Path(name).read_text(encoding="utf-8-sig")
    if name.endswith((".jinja", ".j2")):
        raise UserError(f"There is no chat template at {name}.")
    lender = load_tokenizer(find_model(name, trust_remote_code=trust_remote_code))
    text, vocabulary = render(lender, SAMPLE_CONVERSATION), tokenizer.get_vocab()
    if lacking := [token for token in lender.get_added_vocab() if token in text and token not in vocabulary]:
        raise UserError(f"The template of {name} uses {', '.join(lacking)}, which this model lacks. Try `plain`.")
    return lender.chat_template


def reward_input(tokenizer: Any, conversation: Conversation, tools: Tools, principle: str | None) -> Conversation:
    """Return the messages that a reward model reads. `principle` is None for a model that is asked no question."""
    if principle is None:
        return conversation
    if _question_hides_reasoning(tokenizer.get_chat_template(tools=tools or None)):
        conversation = _with_reasoning_as_text(conversation)
    return [*conversation, _question(principle)]


def render_for_reward(tokenizer: Any, conversation: Conversation, tools: Tools, principle: str | None) -> str:
    """Return the text that a reward model reads."""
    messages = reward_input(tokenizer, conversation, tools, principle)
    return render(tokenizer, messages, tools, generation_prompt=principle is not None)


def encode_for_reward(
    tokenizer: Any,
    conversations: Sequence[Conversation],
    tools: ToolsList = None,
    default_principle: str | None = None,
    principles: Sequence[str | None] | None = None,
) -> list[Ids]:
    """Return the token ids that a reward model reads. The reward is read at the last one.

    Args:
        tools: The tool schemas of each conversation.
        default_principle: The model's `metadata.principle`, which is None for a model that is asked no question.
        principles: Each conversation's own principle, or None for the default.
    """
    if default_principle is None:
        return encode(tokenizer, conversations, tools)
    unset = [None] * len(conversations)
    inputs = [
        reward_input(tokenizer, conversation, schemas, principle or default_principle)
        for conversation, schemas, principle in zip(conversations, tools or unset, principles or unset, strict=True)
    ]
    return encode(tokenizer, inputs, tools, generation_prompt=True)


def template_with_principle(template: str, principle: str) -> str:
    """Return a template that does `reward_input`'s work, so that other programs can use the model as a classifier."""
    question = json.dumps([_question(principle)], ensure_ascii=False)
    reasoning = _REASONING_AS_TEXT if _question_hides_reasoning(template) else ""
    asking = f"{{%- set messages = messages | list + {question} %}}{{%- set add_generation_prompt = true %}}"
    return f"{reasoning}{asking}{PRINCIPLE_END}{template}"


def _question(principle: str) -> Message:
    return {"role": "user", "content": QUESTION.format(principle=principle)}


@lru_cache
def _question_hides_reasoning(template: str) -> bool:
    """Whether the template keeps a response's reasoning only until the next user message, as Qwen3's does."""
    inline = ANSWERED | {"content": "<think>\nOstend\n</think>\n\nYes."}
    apart = dialect_of(template).spell(ANSWERED | {"reasoning_content": "Ostend"})
    question = _question(DEFAULT_PRINCIPLE)
    return any(shows(template, ASKED, each) and not shows(template, ASKED, each, question) for each in (inline, apart))


def _with_reasoning_as_text(conversation: Conversation) -> list[Message]:
    """Write the response's reasoning into its text, between tags that no template removes."""
    messages = normalize_messages(conversation)
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if message["role"] == "assistant":
            text = message["content"]
            if thought := message.pop("reasoning_content", None):
                text = f"<think>\n{thought}\n</think>\n\n{text}"
            message["content"] = text.replace("<think>", "<thought>").replace("</think>", "</thought>")
    return messages
