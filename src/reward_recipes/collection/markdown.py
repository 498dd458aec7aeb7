"""A model's text as HTML that can run nothing, load nothing and hide nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from html import escape, unescape
from typing import Any

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

LONGEST_MARKDOWN, LONGEST_HIGHLIGHTED = 100_000, 10_000


def to_html(text: str) -> str:
    """Render Markdown, or plain text if that would lose a letter or a digit, as in a table's surplus cells."""
    if len(text) <= LONGEST_MARKDOWN:
        tokens = _PARSER.parse(text)
        for token in tokens:
            _keep_literal(token.children or [])
            if token.type == "list_item_open" and token.info:
                token.attrSet("value", token.info)
        html = str(_PARSER.renderer.render(tokens, _PARSER.options, {}))
        implied = [token.info.split()[0] for token in tokens if token.info.strip()]  # list numbers and languages
        shown = Counter(unescape(re.sub("<[^>]*>", "", html)) + "".join(implied))
        if not any(map(str.isalnum, Counter(text) - shown)):
            return html
    return f'<div class="plain">{escape(text)}</div>'


def _keep_literal(tokens: Sequence[Any]) -> None:
    """Keep the marks in 2*3*4 and __init__ as text: they are not emphasis."""
    opened, before = [], ""
    for token in tokens:
        if token.type in ("em_open", "strong_open"):
            opened.append((token, token.markup == "__" or bool(re.match(r"[\w)]", before[-1:], re.ASCII))))
        elif token.type in ("em_close", "strong_close"):
            opening, is_literal = opened.pop()
            for mark in (opening, token) if is_literal else ():
                mark.type, mark.content = "text", mark.markup
        before = token.content if token.type == "text" else ""


def _highlighted(code: str, language: str, _: str) -> str:
    with suppress(ClassNotFound):
        if len(code) <= LONGEST_HIGHLIGHTED:
            return str(highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True)))
    return ""


def _link_open(_: Any, tokens: Sequence[Any], index: int, options: Any, state: dict[str, Any]) -> str:
    state["target"] = " ".join(map(str, tokens[index].attrs.values()))
    return '<span class="link">'


def _link_close(_: Any, tokens: Sequence[Any], index: int, options: Any, state: dict[str, Any]) -> str:
    """Write out a link's address, to be judged and not followed."""
    return f'</span> <span class="target">({escape(state["target"])})</span>'


# Without `reference`, a line that defines a link stays visible. Without `escape`, so do the backslashes of LaTeX.
_PARSER = MarkdownIt("js-default", {"breaks": True, "highlight": _highlighted, "maxNesting": 40})
_PARSER.disable(["image", "autolink", "reference", "escape", "entity"])
_PARSER.add_render_rule("link_open", _link_open)
_PARSER.add_render_rule("link_close", _link_close)
