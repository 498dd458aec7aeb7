"""A model's text as HTML that can run nothing, load nothing and hide nothing."""

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

LONGEST_MARKDOWN, LONGEST_HIGHLIGHTED, DEEPEST = 100_000, 10_000, 40


def to_html(text: str) -> str:
    tokens = _PARSER.parse(text) if len(text) <= LONGEST_MARKDOWN else []
    if not tokens or any(token.level >= DEEPEST - 2 for token in tokens):  # the parser drops what lies deeper
        return f'<div class="plain">{escape(text)}</div>'
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _highlighted(code: str, language: str, _: str) -> str:
    with suppress(ClassNotFound):
        if len(code) <= LONGEST_HIGHLIGHTED:
            return str(highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True)))
    return ""


def _link_open(_: Any, tokens: Sequence[Any], index: int, options: Any, state: dict[str, Any]) -> str:
    state["target"] = " ".join(map(str, tokens[index].attrs.values()))
    return '<span class="link">'


def _link_close(_: Any, tokens: Sequence[Any], index: int, options: Any, state: dict[str, Any]) -> str:
    """Its address is written out, to be judged and not followed."""
    return f'</span> <span class="target">({escape(state["target"])})</span>'


# Without `reference`, a line that defines a link stays visible. Without `escape`, so do the backslashes of LaTeX.
_PARSER = MarkdownIt("js-default", {"breaks": True, "highlight": _highlighted, "maxNesting": DEEPEST})
_PARSER.disable(["image", "autolink", "reference", "escape"])
_PARSER.add_render_rule("link_open", _link_open)
_PARSER.add_render_rule("link_close", _link_close)
