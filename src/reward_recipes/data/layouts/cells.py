"""A row's cells as chat messages, whether they hold text, transcripts or other people's turn formats."""

import json
import re
from contextlib import suppress
from typing import Any

from reward_recipes.chat.formatted import is_formatted, is_transcript, prompt_turns, response_turns, without_ending
from reward_recipes.chat.messages import (
    Message,
    calls_in,
    check_message,
    copy_key,
    drop_nulls,
    has_content,
    split_blocks,
    text_of,
)
from reward_recipes.data.files.rows import FormattedNumber, NotAvailable, Row, Text, check_is_not_numpy, parse_literal
from reward_recipes.errors import InvalidRow, shown
from reward_recipes.storage.hashing import json_hash

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "chatgpt": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "function": "tool"},
    **{"tool_call": "assistant", "tool_response": "tool", "prompter": "user"},
}
_FOR_OTHER_TRAINERS = ("loss", "loss_scale", "loss_divisor")  # keys of a message that no template reads
_STORED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|name|tool_calls)["']\s*:""")
_BEGINS_AS_MESSAGES = re.compile(r"""(?s)\s*\[.*?["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)""")


class MissingResponseError(InvalidRow):
    """A row has a prompt, and nothing that answers it."""


def as_messages(value: Any, role: str, where: str) -> list[Message]:
    """Return a cell as messages. Text becomes one message from `role`; a user's text is split at turn markers."""
    if isinstance(value, NotAvailable | FormattedNumber):
        raise InvalidRow(f"{where}: the spreadsheet stores {value}, not text. Format it as text and type it again.")
    if isinstance(value, Text):
        return [{"role": role, "content": str(value)}]
    if isinstance(value, int | float):
        return [{"role": role, "content": json.dumps(value)}]
    if isinstance(value, str):
        stored = _stored_messages(value, where)
        if not stored:
            return prompt_turns(value, where) if role == "user" else response_turns(value, where)
        value = stored
    if value is None or value == []:
        raise InvalidRow(f"{where}: the value is missing. Give text or a list of messages.")
    messages: list[Message] = []
    for item in value if isinstance(value, list) else [value]:
        message = _message(item, where)
        # ms-swift gives each tool call a message of its own, also where they belong to one turn.
        continues_turn = messages and messages[-1]["role"] == "assistant"
        if continues_turn and isinstance(item, dict) and item.get("role") == "tool_call":
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages += split_blocks(message, where)
    return messages


def as_cell(messages: list[Message], role: str) -> str | list[Message]:
    """Return text with HelpSteer2's turn markers if `as_messages` reads that back unchanged, or else the list."""
    later = (f"\n<extra_id_1>{turn['role'].capitalize()}\n{turn.get('content')}" for turn in messages[1:])
    text = f"{messages[0].get('content')}{''.join(later)}"
    with suppress(InvalidRow):
        if not is_transcript(text) and as_messages(text, role, "") == messages:
            return text
    return messages


def looks_like_messages(value: Any) -> bool:
    """Whether a cell is more than plain text: it holds messages, or a chat template's tokens."""
    if isinstance(value, str):
        return bool(_STORED_MESSAGES.match(value)) or is_formatted(value) or without_ending(value) != value
    return isinstance(value, list | dict)


def _stored_messages(text: str, where: str) -> list[Any] | None:
    """Return the messages that a cell spells out. Other JSON is somebody's answer, and stays text."""
    if not _STORED_MESSAGES.match(text):
        return None
    parsed = parse_literal(text)
    if parsed is None and _BEGINS_AS_MESSAGES.match(text):
        check_is_not_numpy(text, where)
        raise InvalidRow(f"{where}: this begins as a list of messages but is not valid JSON. Was the cell cut short?")
    items = parsed if isinstance(parsed, list) else [parsed]
    keys = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    are_messages = all(isinstance(item, dict) and any(needed <= item.keys() for needed in keys) for item in items)
    return items if are_messages else None


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _message(item: Any, where: str) -> Message:
    if isinstance(item, str):  # Parquet keeps the `datasets` Json type as text.
        item = parse_literal(item) or item
    if not is_message(item):
        raise InvalidRow(f'{where}: {shown(item)} is not a message. Write {{"role": "user", "content": "..."}}.')
    # Templates test whether a key is there, so the nulls that Arrow pads messages with would mislead them.
    message = drop_nulls(item, keep="content", nested=False)
    if "role" not in message:
        message = {"role": message.pop("from", None), "content": message.pop("value", None), **message}
    role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise InvalidRow(f"{where}: unknown role {shown(message['role'])}. Use system, user, assistant or tool.")
    message = {key: item for key, item in message.items() if key not in _FOR_OTHER_TRAINERS}
    message["role"] = _ROLES[role]
    content = message.get("content")
    if isinstance(message.get("tool_calls"), str):  # A table's cell holds them as JSON.
        message["tool_calls"] = parse_literal(message["tool_calls"]) or message["tool_calls"]
    if role == "tool_call":
        text = content if isinstance(content, str) else json.dumps(content)
        message |= {"content": "", "tool_calls": calls_in(text, where)}
    elif role == "function_call" and (calls := parse_literal(str(content))):
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message |= {"content": "", "tool_calls": calls}
    elif not has_content(message):
        raise InvalidRow(f"{where}: a message's content is {shown(content)}. It must be text.")
    check_message(message, where)
    return message


def prompt_of(row: Row) -> list[Message]:
    """Return the prompt of a row with standard names, with its system message and an Alpaca-style `input`."""
    prompt = as_messages(row.values.get("prompt"), "user", row.at("prompt"))
    if is_alpaca(row) and row.has("input"):
        prompt[-1] = {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{row.text('input')}"}
    system = [turn for turn in prompt[:1] if turn["role"] == "system"]
    return with_system(row, [*system, *_history(row), *prompt[len(system) :]])


def _history(row: Row) -> list[Message]:
    """Return the earlier turns: messages, or LLaMA-Factory's pairs of a question and its answer."""
    turns: list[Any] = []
    for item in row.items("history") if row.has("history") else ():
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return as_messages(turns, "user", row.at("history")) if turns else []


def is_alpaca(row: Row) -> bool:
    return "input" in row.values and row.headers.get("prompt", "").strip().lower() == "instruction"


def with_system(row: Row, prompt: list[Message]) -> list[Message]:
    system = row.text("system")
    if system is None or (prompt and prompt[0] == {"role": "system", "content": system}):
        return prompt
    if prompt and prompt[0]["role"] == "system":
        raise row.invalid("system", "the prompt has another system message. Keep one of them.")
    return [{"role": "system", "content": system}, *prompt]


def holds_one_response(row: Row) -> bool:
    """Whether the row has a prompt and a `response`, or a conversation that ends with one."""
    try:
        exchange_of(row)
    except InvalidRow:
        return False
    return True


def exchange_of(row: Row) -> tuple[list[Message], list[Message]]:
    """Return the prompt and response of a row that has both, or has one whole conversation."""
    if "prompt" not in row.values:
        raise no_such_columns(row, "`prompt` and `response`, or `messages`")
    if "response" in row.values:
        response = as_messages(row.values["response"], "assistant", row.at("response"))
        prompt, (response,) = separated(row, prompt_of(row), [response])
        return prompt, response
    column = "messages" if "messages" in row.values else "prompt"
    turns = with_system(row, _history(row) + as_messages(row.values[column], "user", row.at(column)))
    if len(turns) < 2 or turns[-1]["role"] != "assistant":
        fix = "Add a `response` column, or end with the assistant's message."
        raise MissingResponseError(f"{row.at(column)}: there is no response. {fix}")
    return turns[:-1], turns[-1:]


def separated(row: Row, prompt: list[Message], sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt and the responses. The sides may repeat the prompt, or be the only place that has it."""
    if any(side[0]["role"] != "assistant" for side in sides):
        shared = 0  # the messages with which all sides begin, up to the last that is not the assistant's
        while all(len(side) > shared + 1 and side[shared] == sides[0][shared] for side in sides):
            shared += 1
        while shared and sides[0][shared - 1]["role"] == "assistant":
            shared -= 1
        opening = sides[0][:shared]
        if not opening:
            raise InvalidRow(f"{row.where}: the conversations begin differently. Compare responses to one prompt.")
        if prompt and text_of(prompt[-1:]).strip() not in [text_of([turn]).strip() for turn in opening]:
            raise row.invalid("prompt", "the responses hold a different prompt. Make the two agree.")
        sides_lack_its_system = prompt and prompt[0]["role"] == "system" and opening[0]["role"] != "system"
        system = prompt[:1] if sides_lack_its_system else []
        if row.has("history") and opening[len(opening) - len(prompt) :] != prompt:
            raise row.invalid("history", "the responses hold the conversation too. Keep only one of the two.")
        prompt = with_system(row, system + opening)
        sides = [side[shared:] for side in sides]
    if not prompt:
        raise no_such_columns(row, "a `prompt`")
    if prompt[-1]["role"] == "assistant":
        raise row.invalid("prompt", "it ends with the assistant's turn. End it with the turn that is being answered.")
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise InvalidRow(f"{row.where}: a response does not end with the assistant's message. Remove what follows it.")
    return prompt, sides


def no_such_columns(row: Row, expected: str) -> InvalidRow:
    present = ", ".join(map(shown, list(row.original)[:8]))
    return InvalidRow(f"{row.where}: expected {expected}; found {present}{', ...' if len(row.original) > 8 else ''}.")


def tools_of(row: Row) -> list[Any] | None:
    if not row.has("tools"):
        return None
    tools = [parse_literal(tool) if isinstance(tool, str) else tool for tool in row.items("tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise row.invalid("tools", "each tool must be a JSON object: its schema.")
    return tools or None


def extras(row: Row) -> dict[str, Any]:
    """Return the optional fields that travel with an example."""
    reasons = [row.text("justification"), row.text("preference_elaboration")]
    fields = {
        "id": row.text("id"),
        "subset": row.text("subset"),
        "justification": " ".join(filter(None, reasons)),
        "provenance": row.text("provenance"),
        "tools": tools_of(row),
    }
    return {name: value for name, value in fields.items() if value}


def weight_of(row: Row) -> dict[str, Any]:
    """Return the row's `weight` as a field of its record, if it has one."""
    weight = row.number("weight")
    if weight is None:
        return {}
    if weight < 0:
        raise row.invalid("weight", f"{weight} is negative. Give how much the row counts in the loss, such as 1.")
    return {"weight": float(weight)}


def context_key(record: dict[str, Any]) -> tuple[bytes, str]:
    """Return what is equal for the rows that answer one prompt with the same tools."""
    return copy_key(record["prompt"]), json_hash(record.get("tools"))
