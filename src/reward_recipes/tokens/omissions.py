"""Whether the model sees what a conversation holds: the parts that its template leaves out, and faked turn markers."""

import copy
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reward_recipes.chat.messages import (
    INVALID_FLAGS,
    TURN_MARKERS,
    UNREAD_TEXT,
    Conversation,
    Message,
    Tools,
    fakes_a_turn,
    normalize_messages,
    normalize_tools,
    reasoning_block_end,
)
from reward_recipes.tokens.encoding import SAMPLE_CONVERSATION, render, render_for_reward

TOOL_CALLS = "tool calls"
TRAINING_FIX = "`chat_template_path: plain_full` keeps every part."
SCORING_FIX = (
    "Rewards ignore that part. Use a model that was trained with a template that keeps it, such as `plain_full`."
)
_KINDS_BY_ROLE = {
    **dict.fromkeys(("system", "developer"), "system messages"),
    **dict.fromkeys(("tool", "ipython"), "tool results"),
}
_FLAGS = {
    UNREAD_TEXT: "the template leaves out a part of the response that is not its reasoning",
    TURN_MARKERS: "a response spells out the template's turn markers, and so reads as a longer conversation",
}
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")  # the places at which a template may cut a message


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
    """Return the kinds of part that the template leaves out, and then the flags that make a response invalid.

    `UNREAD_TEXT` says that the template leaves out more of the response than its reasoning, and `TURN_MARKERS` that
    the response fakes a turn. Each part gets a tracer and the conversation is rendered again, since the part's own text
    may be reformatted or occur elsewhere.
    """
    messages = normalize_messages(conversation)
    schemas = normalize_tools(tools)
    faked = [TURN_MARKERS] if fakes_a_turn(messages, markers) else []
    if not schemas and len(messages) == 2 and all(map(_is_plain, messages)):
        return faked  # `load_tokenizer` has checked that such a conversation is kept
    messages, schemas = copy.deepcopy((messages, schemas))
    tracers = _Tracers()
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    for index, message in enumerate(messages):
        if index > last_user and message["role"] == "assistant":
            _trace_response(message, tracers, tokenizer)
        else:
            _trace_context(message, tracers)
    for schema in schemas or ():
        if isinstance(schema, dict) and isinstance(schema.get("function", schema).get("name"), str):
            tracers.insert(schema.get("function", schema), "name", "`tools`")
    dropped = tracers.missing_from(render_for_reward(tokenizer, messages, schemas, principle))
    return [*dropped, *faked]


def describe_dropped_parts(counts: Mapping[str, int], rows: str, fix: str = SCORING_FIX) -> Iterator[str]:
    """Yield a line for what the template leaves out of so many `rows`, and one for each flag."""
    if left_out := [f"{kind} in {count:,}" for kind, count in counts.items() if kind not in INVALID_FLAGS]:
        yield f"The chat template leaves out {', '.join(left_out)} {rows}. {fix}"
    for flag, cause in _FLAGS.items():
        if count := counts.get(flag):
            yield f"In {count:,} {rows}, {cause}. It is flagged under `losses`, and RL never rewards it."


class _Tracers:
    """Unique words that are put into a conversation's parts, and looked for in its rendering."""

    def __init__(self) -> None:
        self.stem = f"zq{secrets.token_hex(4)}x"  # a response cannot spell out what it cannot guess
        self.kinds: dict[str, tuple[str, ...]] = {}

    def new(self, *kinds: str) -> str:
        tracer = f"{self.stem}{len(self.kinds)}x"
        self.kinds[tracer] = kinds
        return tracer

    def inside(self, text: str, *kinds: str) -> str:
        """Put a tracer after any opening tag, so that the text still begins as the template expects."""
        return re.sub(r"\A(\s*(<\w+>|\[THINK\]|<\|channel>thought))?", rf"\g<0>{self.new(*kinds)}", text, count=1)

    def insert(self, owner: dict[str, Any], key: str, *kinds: str) -> None:
        owner[key] = self.inside(owner[key], *kinds)

    def missing_from(self, text: str) -> list[str]:
        rendered = set(re.findall(rf"{self.stem}\d+x", text))
        missing = [kind for tracer, kinds in self.kinds.items() if tracer not in rendered for kind in kinds]
        return sorted(dict.fromkeys(missing), key=INVALID_FLAGS.__contains__)


def _is_plain(message: Message) -> bool:
    has_only_text = message.keys() == {"role", "content"} and not _TAG.search(message["content"])
    return has_only_text and message["role"] in ("user", "assistant")


def _trace_context(message: Message, tracers: _Tracers) -> None:
    reasoning = "the reasoning of earlier turns"
    if message.get("reasoning_content"):
        tracers.insert(message, "reasoning_content", reasoning)
    if message["content"].strip():
        if message["role"] == "assistant" and "</think>" in message["content"]:
            kind = reasoning
        elif message.get("tool_calls"):
            kind = "text beside tool calls"
        else:
            kind = _KINDS_BY_ROLE.get(message["role"], "the text of messages")
        tracers.insert(message, "content", kind)
    for call in message.get("tool_calls") or ():
        tracers.insert(call["function"], "name", TOOL_CALLS)


def _trace_response(message: Message, tracers: _Tracers, tokenizer: Any) -> None:
    """One reasoning block may be left out. A user would see all else, so that gets a tracer before each of its tags."""
    answer = message["content"]
    reasoning = ""
    if message.get("reasoning_content"):
        tracers.insert(message, "reasoning_content", "reasoning")
    elif end := reasoning_block_end(answer, is_open="</think>" in answer and _opens_a_thought(tokenizer)):
        reasoning = tracers.inside(answer[:end], "reasoning")
        answer = answer[end:]
    if answer.strip():
        kinds = ["text beside tool calls", UNREAD_TEXT] if message.get("tool_calls") else [UNREAD_TEXT]
        answer = _TAG.sub(lambda tag: tracers.new(*kinds) + tag[0], answer) + tracers.new(*kinds)
    message["content"] = reasoning + answer
    for call in message.get("tool_calls") or ():
        tracers.insert(call["function"], "name", TOOL_CALLS, UNREAD_TEXT)


def _opens_a_thought(tokenizer: Any) -> bool:
    return render(tokenizer, SAMPLE_CONVERSATION[:1], generation_prompt=True).rstrip().endswith("<think>")
