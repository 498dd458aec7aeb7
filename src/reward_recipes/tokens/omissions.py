"""Whether the model sees what a conversation holds: the parts that its template leaves out, and faked turn markers."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reward_recipes.chat.messages import TURN_MARKERS, Conversation, Tools, fakes_a_turn
from reward_recipes.chat.spellings import Message, normalize_messages, normalize_tools
from reward_recipes.tokens.encoding import SAMPLE_CONVERSATION, render
from reward_recipes.tokens.principles import render_for_reward

TOOL_CALLS = "tool calls"
TRAINING_FIX = "`chat_template_path: plain_full` keeps every part."
SCORING_FIX = (
    "Rewards ignore that part. Use a model that was trained with a template that keeps it, such as `plain_full`."
)


def turn_markers(tokenizer: Any) -> list[str]:
    """Return the text with which the template opens and closes turns and tool results, but not thoughts."""
    text = render(tokenizer, SAMPLE_CONVERSATION * 2)
    added = [token for token in tokenizer.get_added_vocab() if token.strip()]
    markers = {token for token in added if token in text or re.search("(?i)tool.(response|result|output)", token)}
    markers.add(tokenizer.eos_token)
    # Some templates part their turns with ordinary text, such as `[/INST]` or a line that begins `Human:`.
    separators = re.split("|".join(re.escape(message["content"]) for message in SAMPLE_CONVERSATION), text)[1:-1]
    for separator in separators:
        if separator.strip() and not any(token in separator for token in added):
            markers.update(re.findall(r"<\|[^<>]+\|>|\[/?[A-Z_]+\]", separator) or [separator.rstrip()])
    return sorted(marker for marker in markers if marker and "think" not in marker.lower())


def dropped_parts(
    tokenizer: Any, conversation: Conversation, tools: Tools, markers: Sequence[str], principle: str | None = None
) -> list[str]:
    """Return the kinds of part that the template leaves out, and `TURN_MARKERS` if the response fakes a turn.

    Each part is tagged and the conversation rendered again, since its own text may be reformatted or occur elsewhere.
    """
    messages, schemas = normalize_messages(conversation), normalize_tools(tools)
    faked = [TURN_MARKERS] if fakes_a_turn(messages, markers) else []
    if not schemas and len(messages) == 2 and all(map(_is_plain, messages)):
        return faked  # `load_tokenizer` has checked that such a conversation is kept
    messages, schemas = copy.deepcopy((messages, schemas))
    tags: dict[str, str] = {}
    for kind, owner, key in _parts(messages, schemas or []):
        tag = f"zq{len(tags)}qz"
        tags[tag] = kind
        # Inside any opening tag, so that the text still begins as the template expects.
        owner[key] = re.sub(r"\A(\s*<\w+>)?", rf"\g<0>{tag}", owner[key], count=1)
    text = render_for_reward(tokenizer, messages, schemas, principle)
    dropped = dict.fromkeys(kind for tag, kind in tags.items() if tag not in text)
    return [*dropped, *faked]


def _is_plain(message: Message) -> bool:
    return (
        message.keys() == {"role", "content"}
        and message["role"] in ("user", "assistant")
        and "</" not in message["content"]
    )


def _parts(messages: list[Message], schemas: list[Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each part's kind, and the object and key that hold its text."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    kinds = {
        "system": "system messages",
        "developer": "system messages",
        "tool": "tool results",
        "ipython": "tool results",
    }
    for index, message in enumerate(messages):
        reasoning = "reasoning" if index > last_user else "the reasoning of earlier turns"
        if message.get("reasoning_content"):
            yield reasoning, message, "reasoning_content"
        if message["content"].strip():
            if message["role"] == "assistant" and "</think>" in message["content"]:
                kind = reasoning
            elif message.get("tool_calls"):
                kind = "text beside tool calls"
            else:
                kind = kinds.get(message["role"], "the text of messages")
            yield kind, message, "content"
        for call in message.get("tool_calls") or ():
            if isinstance(call, dict) and isinstance(call.get("function", {}).get("name"), str):
                yield TOOL_CALLS, call["function"], "name"
    for schema in schemas:
        if isinstance(schema, dict) and isinstance(schema.get("function", schema).get("name"), str):
            yield "`tools`", schema.get("function", schema), "name"


def describe_dropped_parts(counts: Mapping[str, int], rows: str, fix: str = SCORING_FIX) -> Iterator[str]:
    """Yield a line for what the template leaves out of so many `rows`, and one for faked turn markers."""
    if left_out := [f"{kind} in {count:,}" for kind, count in counts.items() if kind != TURN_MARKERS]:
        yield f"The chat template leaves out {', '.join(left_out)} {rows}. {fix}"
    if count := counts.get(TURN_MARKERS):
        yield (
            f"In {count:,} {rows}, a response spells out the template's turn markers, and so reads as a longer "
            "conversation. It is flagged under `losses`, and RL never rewards it."
        )


losses = dropped_parts
describe_losses = describe_dropped_parts
