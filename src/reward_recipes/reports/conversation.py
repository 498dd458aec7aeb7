"""Conversations as HTML, for the reports and the labelling page alike.

The HTML needs no script, and none of the users' own markup is active in it. `templates/conversation.css` styles it.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup, escape

from reward_recipes.chat.messages import Conversation, Message, Tools, normalize_messages, split_reasoning, text_of
from reward_recipes.reports.markdown import as_typed, text_in, to_html


def prompt_html(messages: Conversation, tools: Tools = None, plain: bool = False) -> Markup:
    """Show each turn under its role, after the tools on offer. With `plain`, the text is shown as it was typed."""
    turns = [_folded(f"Tools ({len(tools)})", _as_json(tools))] if tools else []
    turns += [_turn(message, plain) for message in normalize_messages(messages)]
    return Markup(f'<div class="chat">{"".join(turns)}</div>')


def response_html(messages: Conversation, plain: bool = False) -> Markup:
    """Show a response. Its roles are named only if it has several turns, as one that calls a tool may."""
    normalized = normalize_messages(messages)
    if len(normalized) != 1:
        return prompt_html(messages, plain=plain)
    return Markup(f'<div class="chat">{_content(normalized[0], plain)}</div>')


def responses_html(responses: Sequence[Conversation]) -> list[Markup]:
    """Show responses that are to be compared, all rendered or all as typed.

    They are shown as typed if two different ones would look alike, or if only some of their formulas can be typeset.
    """
    rendered = [response_html(response) for response in responses]
    texts = {text_of(response, readable=True) for response in responses}
    look_alike = len({_visible_characters(html) for html in rendered}) < len(texts)
    is_uneven = any("<math" in html for html in rendered) and any(map(_has_raw_latex, rendered))
    if look_alike or is_uneven:
        return [response_html(response, plain=True) for response in responses]
    return rendered


def text_html(text: str) -> Markup:
    """Show a text that is no message, such as a judge's explanation."""
    return response_html([{"role": "assistant", "content": text}])


def last_question(messages: Conversation, length: int = 140) -> str:
    """Return the start of the user's last turn as one line of plain text, to head a conversation in a list."""
    questions = [message for message in messages if message["role"] == "user"] or messages
    line = " ".join(text_of(questions[-1:], readable=True).split())
    return line if len(line) <= length else line[: length - 1] + "…"


def _turn(message: Message, plain: bool) -> str:
    kind = "turn user" if message["role"] == "user" else "turn"
    return f'<div class="{kind}"><div class="role">{escape(message["role"])}</div>{_content(message, plain)}</div>'


def _content(message: Message, plain: bool) -> str:
    if plain or message["role"] == "tool":
        return f'<div class="text">{as_typed(text_of([message], readable=True))}</div>'
    thought, answer = "", message["content"]
    if message["role"] == "assistant":
        thought, answer = split_reasoning(answer)
    parts = [_folded("Reasoning", to_html(text)) for text in (message.get("reasoning_content"), thought) if text]
    parts.append(to_html(answer))
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else call
        parts.append(f'<div class="role">Tool call</div>{_as_json(function)}')
    return f'<div class="text">{"".join(parts)}</div>'


def _folded(title: str, html: str) -> str:
    return f'<details class="folded"><summary>{title}</summary>{html}</details>'


def _as_json(value: Any) -> str:
    return as_typed(json.dumps(value, indent=2, ensure_ascii=False))


def _has_raw_latex(html: str) -> bool:
    outside_code = re.sub(r"<pre.*?</pre>|<code dir.*?</code>|<details.*?</details>", "", html, flags=re.DOTALL)
    return 'class="typed"' in outside_code or bool(re.search(r"\\[a-zA-Z]{2}", text_in(outside_code)))


def _visible_characters(html: str) -> str:
    """Return what can be read without unfolding anything, less the white space."""
    unfolded = re.sub(r"<details.*?</details>", "", html, flags=re.DOTALL)
    return "".join(unicodedata.normalize("NFKC", text_in(unfolded)).split())
