"""Messages in the form that chat templates expect, with their text, their length and their hashes.

That form has text in `content`, reasoning in `reasoning_content`, and calls in `tool_calls`, with their arguments as an
object. A result is a message of its own, with the role `tool`. OpenAI's and Anthropic's forms are converted to it.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from reward_recipes.errors import InvalidRow, shown

Conversation = Sequence[dict[str, Any]]
Tools = Sequence[dict[str, Any]] | None
ToolsList = Sequence[Tools] | None  # an entry for each conversation

DEFAULT_PRINCIPLE = "overall quality"
TURN_MARKERS = "turn markers"  # how a response that fakes a turn is flagged
Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_ONLY = "Images are not supported, and nor are audio and video: the reward models read text only."
_CALL = '{"type": "function", "function": {"name": "...", "arguments": {...}}}'
UNREAD_TEXT = "unread text"  # how a response is flagged if the template leaves out more of it than its reasoning
INVALID_FLAGS = (UNREAD_TEXT, TURN_MARKERS)

_THOUGHT = re.compile(r"\s*<(think|thought)>(?P<thought>.*?)(</\1>\s*|\Z)", re.DOTALL)
_OPENED_BY_TEMPLATE = re.compile(r"(?P<thought>(?:(?!<think>|```).)*?)\n</think>\s*", re.DOTALL)
_TAGS = {"<think>": "</think>", "<thought>": "</thought>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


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


def prompt_key(messages: Sequence[Message]) -> bytes:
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


def normalize_messages(messages: Iterable[Message], where: str = "A message") -> list[Message]:
    """Return the messages in the templates' form. Those that are in it already stay as they are.

    A malformed message raises an InvalidRow that begins with `where`.
    """
    parts = []
    for message in messages:
        check_message(message, where)
        # Templates test whether a key is there, so the nulls that Arrow and API clients pad with would mislead them.
        parts += split_blocks(drop_nulls(message, nested=False), where)
    return _results_in_call_order([_normalized(part) for part in parts])


def check_message(message: Any, where: str) -> None:
    """Refuse a message whose role, content or tool calls have a type that no chat template takes."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRow(f'{where}: {shown(message)} is not a message. Write {{"role": "user", "content": "..."}}.')
    for key in ("content", "refusal", *REASONING_KEYS):
        if not isinstance(message.get(key), str | None if key == "refusal" else str | list | None):
            raise InvalidRow(f"{where}: a message's `{key}` is {shown(message[key])}. It must be text.")
    calls = message.get("tool_calls")
    if calls not in (None, "") and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise InvalidRow(f"{where}: `tool_calls` is {shown(calls)}. It must be a list of calls, each like {_CALL}.")
    call = message.get("function_call")
    if call is not None and not _is_call(call):
        raise InvalidRow(f"{where}: `function_call` is {shown(call)}. It must be a call, like {_CALL}.")


def _is_call(call: Any) -> bool:
    function = call.get("function") or call if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so only its place says which of several calls a result answers."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", []) if ordered else []
        call_ids = [call.get("id") for call in calls]
        if are_results and all(result.get("tool_call_id") in call_ids for result in run):
            run.sort(key=lambda result: call_ids.index(result.get("tool_call_id")))
        ordered += run
    return ordered


def normalize_tools(tools: Iterable[Any] | None) -> list[Any] | None:
    """Return the schemas as OpenAI's Chat Completions writes them, from Anthropic's form or that of its Responses."""
    normalized = []
    for tool in tools or ():
        if isinstance(tool, dict) and ("input_schema" in tool or (tool.get("type") == "function" and "name" in tool)):
            function = {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
            function |= {"parameters": tool["input_schema"]} if "input_schema" in tool else {}
            tool = {"type": "function", "function": function}
        normalized.append(tool)
    return normalized or None


def split_blocks(message: Message, where: str) -> list[Message]:
    """Turn a list of content blocks into text, reasoning and calls. Tool results become messages before it."""
    if not isinstance(message.get("content"), list):
        return [message]
    texts, thoughts, calls, results = [], [], [], []
    for block in message["content"]:
        match block:
            case {"type": "thinking", "thinking": thought} | {"type": "reasoning", "text": thought}:
                thoughts.append(_text_of(thought, where))
            case {"type": "reasoning", "value": thought}:  # LLaMA-Factory keeps every kind of block under `value`.
                thoughts.append(_text_of(thought, where))
            case {"type": "text", "value": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "tool_call", "value": str(text)}:
                calls += calls_in(text, where)
            case {"type": str(kind)} if re.search("image|video|audio", kind):
                raise InvalidRow(f"{where}: its content has a block of type `{kind}`. {TEXT_ONLY}")
            case {"type": "redacted_thinking"}:
                pass  # it is encrypted, and so has nothing that a model could read
            case {"type": "tool_use", "name": name, "input": arguments}:
                call = {"id": block.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}
                calls.append(drop_nulls(call, nested=False))
            case {"type": "tool_result"}:
                text = ("Error: " if block.get("is_error") else "") + _text_of(block.get("content") or "", where)
                results.append(drop_nulls({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}))
            case _:
                texts.append(_text_of([block], where))
    added = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    joined = message | {"content": "".join(texts)} | {key: value for key, value in added.items() if value}
    return results if results and not texts else [*results, joined]


def calls_in(text: str, where: str) -> list[Any]:
    """Return the tool calls that other trainers write as JSON text: one `name` with its `arguments`, or a list."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(map(_is_call, calls)):
        raise InvalidRow(f'{where}: {shown(text)} is not a tool call. Write {{"name": "...", "arguments": {{...}}}}.')
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _text_of(value: Any, where: str) -> str:
    blocks = value if isinstance(value, list) else [{"text": value}]
    if others := [block for block in blocks if not (isinstance(block, dict) and isinstance(block.get("text"), str))]:
        raise InvalidRow(f"{where}: its content has {shown(others[0])}. It must be text, reasoning or tool use.")
    return "".join(block["text"] for block in blocks)


def _normalized(message: Message) -> Message:
    message = message | {"content": message.get("content") or message.get("refusal") or ""}
    if message.get("role") == "function":
        message["role"] = "tool"
    for blocks in (message.get(name) for name in (*REASONING_KEYS, "reasoning_details")):
        if isinstance(blocks, list) and not isinstance(message.get("reasoning"), str):
            texts = [block.get("text") or block.get("summary") for block in blocks if isinstance(block, dict)]
            message["reasoning"] = "\n\n".join(text for text in texts if isinstance(text, str))
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str) and message[key]:
            message["reasoning_content"] = message.pop(key)
            break
    calls = message.get("tool_calls")
    if not calls and "function_call" in message:
        calls = [message.pop("function_call")]
    if calls:
        message["tool_calls"] = [_normalized_call(call) for call in calls]
    else:
        message.pop("tool_calls", None)
    return message


def _normalized_call(call: dict[str, Any]) -> dict[str, Any]:
    if not call.get("function"):
        function = {key: call[key] for key in ("name", "arguments") if key in call}
        call = {key: call[key] for key in call if key not in function} | {"type": "function", "function": function}
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(ValueError, RecursionError):  # a response may be bad because its arguments are not JSON
                if isinstance(arguments := json.loads(text or "{}"), dict):
                    return call | {"function": function | {"arguments": arguments}}
    return call


def drop_nulls(value: Any, keep: str = "", nested: bool = True) -> Any:
    """Remove the keys that are null, except `keep`. Arrow and API clients pad each object with the others' keys."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or key == keep}
        return {key: drop_nulls(item) for key, item in kept.items()} if nested else kept
    return [drop_nulls(item) for item in value] if isinstance(value, list) else value


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the thought that opens `text`, and the rest. Some templates write the opening tag themselves."""
    if match := _THOUGHT.match(text) or _OPENED_BY_TEMPLATE.match(text):
        return match["thought"].strip(), text[match.end() :]
    return "", text


def reasoning_block_end(text: str, is_open: bool) -> int:
    """Return the length of the well-formed reasoning block that opens `text`, tags included, or 0 if there is none.

    `is_open` says that the template's generation prompt has written the opening tag.
    """
    for opening, closing in _TAGS.items():
        if text.lstrip().startswith(opening) and closing in text:
            return text.index(closing) + len(closing)
    thought, closing, _ = text.partition("</think>")
    if is_open and closing and thought.endswith("\n") and "<think>" not in thought:
        return len(thought + closing)
    return 0
