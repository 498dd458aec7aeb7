"""The text that a reward model reads: a conversation in its chat template, and any question about a principle.

Training, validation, probes, scoring and export all take it from `reward_input`. The question is that of NVIDIA's
Reward-Principle models, and the reward is read where the answer would begin.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from reward_recipes.chat.messages import DEFAULT_PRINCIPLE, Conversation, Tools, ToolsList
from reward_recipes.chat.spellings import Message, normalize_messages
from reward_recipes.tokens.encoding import encode, render
from reward_recipes.tokens.prefixes import Ids
from reward_recipes.tokens.templates import ANSWERED, ASKED, PRINCIPLE_END, dialect_of, shows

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
