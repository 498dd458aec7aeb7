"""Conversations: their text, their length, and the hashes by which prompts are matched."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from reward_recipes.chat.spellings import REASONING_KEYS, Message, normalize_messages

Conversation = Sequence[dict[str, Any]]
Tools = Sequence[dict[str, Any]] | None
ToolsList = Sequence[Tools] | None  # an entry for each conversation

DEFAULT_PRINCIPLE = "overall quality"
TURN_MARKERS = "turn markers"  # how a response that fakes a turn is flagged


def length_of(response: Sequence[Message]) -> int:
    """Return the length in characters, so that every model is held to the same baseline."""
    return sum(len(text_of([turn], readable=True)) for turn in response)


def has_content(message: Message) -> bool:
    """Whether it has text or blocks, or in their place a tool call, reasoning or a refusal."""
    if message.get("content") is None:
        return any(message.get(key) for key in ("tool_calls", "function_call", "refusal", *REASONING_KEYS))
    return isinstance(message["content"], str | list)


def text_of(messages: Sequence[Message], readable: bool = False) -> str:
    """Return the messages' contents and tool calls, and if `readable` their reasoning too.

    Stored splits and cache keys hash the form that is not `readable`, so that one must never change.
    """
    texts = []
    for message in normalize_messages(messages) if readable else messages:
        parts = [message.get("reasoning_content") if readable else None, message.get("content")]
        if message.get("tool_calls"):
            parts.append(json.dumps(message["tool_calls"], sort_keys=True, ensure_ascii=not readable))
        separator = "\n" if readable else ""
        texts.append(separator.join(filter(None, parts)))
    return "\n".join(texts)


def fakes_a_turn(conversation: Sequence[Message], markers: Sequence[str]) -> bool:
    """Whether the response spells out a turn marker, which the model cannot tell from a real one."""
    response = takewhile(lambda message: message["role"] != "user", reversed(conversation))
    text = text_of([message for message in response if message["role"] == "assistant"], readable=True)
    return any(marker in text for marker in markers)


def prompt_key(messages: list[Message]) -> bytes:
    """Return a hash that is equal for prompts that differ only in case, white space and Unicode form."""
    return digest(" ".join(unicodedata.normalize("NFC", text_of(messages)).casefold().split()))


def _as_seen(text: str) -> str:
    """Return text without what differs unseen between two copies: Unicode form, and spacing other than indentation."""
    text = unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").strip()
    lines = [" " * (len(line) - len(line.lstrip())) + " ".join(line.split()) for line in text.splitlines()]
    return "\n".join(line.rstrip() for line in lines)


def copy_key(messages: Sequence[Message]) -> bytes:
    """Return a hash that is equal for copies of the messages, such as those in two annotators' rows."""
    return digest(json.dumps([(turn["role"], _as_seen(text_of([turn], readable=True))) for turn in messages]))


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def with_response(prompt: Conversation, text: str) -> list[dict[str, Any]]:
    return [*prompt, {"role": "assistant", "content": text}]
