"""A model's text as HTML that can run nothing, load nothing and hide nothing.

Each passage is rendered only if no character of it is lost, apart from the marks of its own structure. Any other one
is shown as it was typed.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from html import escape, unescape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from reward_recipes.reports.maths import to_mathml

LONGEST_MARKDOWN, MOST_LINES, LONGEST_HIGHLIGHTED = 100_000, 3000, 10_000

# A formula must be unlike a price, a shell's variable, a group in a regular expression and an escaped [1].
_MATH = re.compile(
    r"""
      \$\$ (?P<dollars> (?:\\\$|[^$]){1,3000} ) \$\$
    | \\\[ (?!\w+\\\]) (?P<brackets> .{1,3000}? ) \\\]
    | (?P<environment> \\begin\{ (?P<name> \w+\*? ) \} .{1,3000}? \\end\{ (?P=name) \} )
    | (?<!/) \\\( (?P<parentheses> .{1,3000}? ) \\\)
    | (?<![\w\\$]) \$ (?![^$\\]*[ ][a-z]{2,}[ ])  # between two prices there are words
      (?!\s) (?P<dollar> (?:\\\$|[^$`\n]){1,500}? ) (?<![\s\\]) \$ (?![\w${(])
    """,
    re.DOTALL | re.ASCII | re.VERBOSE,
)
# A sum in columns, with a rule above its result.
_SUM = re.compile(r"[\s\d.,+\-−×÷x*/=_()$%]*\n[ \t]*[-=_]{2,}[\s\d.,+\-−×÷x*/=_()$%]*")
# These reorder text, or do not show.
_UNSEEN = re.compile("[\u202a-\u202e\u2066-\u2069\u200b\u2060\ufeff\xad\0-\x08\x0b\x0c\x0e-\x1f]")
# Emphasis: the character before, the marks and the first one inside; and the last one inside with the one after.
_OPENS = re.compile(r"""[^!-~]\*+([^!-~]|[A-Za-z0-9"'(\[$+-])|(["':-]\*+|[(\[]\*\*)([^!-~]|[A-Za-z0-9])""")
_CLOSES = re.compile(r"[^/(][^A-Za-z0-9]")
_DISPLAYED = ("$$", "\\[", "\\begin{")
_DIRECTED = ("paragraph_open", "heading_open", "list_item_open", "blockquote_open", "table_open", "th_open", "td_open")


def as_typed(text: str) -> str:
    """Return the text as it is, in a fixed-width font."""
    lines = [f'<span class="line" dir="auto">{escape(line)}</span>' for line in _spelt_out(text).split("\n")]
    return '<div class="plain">' + "\n".join(lines) + "</div>"


def to_html(text: str) -> str:
    """Render Markdown, code and LaTeX."""
    lines = re.split(r"\r\n?|\n", _spelt_out(text))
    if len(text) > LONGEST_MARKDOWN or len(lines) > MOST_LINES:
        return as_typed(text)
    parts: list[str | slice] = []  # HTML, or the lines of neighbouring passages that are shown as typed
    for start, end, tokens in _passages(lines):
        source = "\n".join(lines[start:end])
        previous = parts[-1] if parts else ""
        is_comment = isinstance(previous, slice) and source.startswith("# ")  # in code, and so no heading
        html = None if is_comment else _rendered(source, tokens)
        if html is not None:
            parts.append(html)
        elif isinstance(previous, slice):
            parts[-1] = slice(previous.start, end)
        else:
            parts.append(slice(start, end))
    return "".join(as_typed("\n".join(lines[part])) if isinstance(part, slice) else part for part in parts)


def _spelt_out(text: str) -> str:
    return _UNSEEN.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", text)


def text_in(html: str) -> str:
    """Return the characters that HTML of ours shows."""
    return unescape(re.sub("<[^>]*>", "", html))


def _passages(lines: list[str]) -> Iterator[tuple[int, int, list[Token]]]:
    """Yield the first line, the end and the tokens of each run of blocks that no blank line or fence divides."""
    start = end = 0
    tokens: list[Token] = []
    for token in _PARSER.parse("\n".join(lines)):
        if token.level == 0 and token.map:
            is_apart = "fence" in (token.type, tokens[-1].type) if tokens else False
            if tokens and (is_apart or not lines[token.map[0] - 1].strip()):
                yield start, end, tokens
                tokens = []
            start = start if tokens else token.map[0]
            end = token.map[1]
        tokens.append(token)
    if tokens:
        yield start, len(lines), tokens


def _rendered(source: str, tokens: list[Token]) -> str | None:
    """Return a passage's HTML, or None if its layout or one of its characters would be lost."""
    if _depends_on_layout(source, tokens):
        return None
    state: dict[str, Any] = {"marks": Counter()}
    _set_directions(tokens)
    html = str(_PARSER.renderer.render(tokens, _PARSER.options, state))
    expected = Counter(source) - state["marks"] - _structure(source, tokens)
    lost = expected - Counter(text_in(html))
    return html if all(letter.isspace() for letter in lost) else None


def _depends_on_layout(source: str, tokens: list[Token]) -> bool:
    """Whether a passage is code without a fence, a session at a prompt, or a sum in columns."""
    paragraphs = [
        tokens[at + 1] for at, token in enumerate(tokens) if token.type == "paragraph_open" and not token.level
    ]
    if any(re.search(r"\n[ \t]", _MATH.sub("x", inline.content)) for inline in paragraphs):
        return True
    if tokens[0].type in ("paragraph_open", "code_block") and source.startswith(("  ", "\t")):
        return True
    has_fence = any(token.type == "fence" for token in tokens)
    if not has_fence and re.search(r"(?m)^ *(>>|>=|> *-?\d(?!\. ))", source):  # such a > opens no quotation
        return True
    return len(source) < 2000 and len(tokens) > 1 and bool(_SUM.fullmatch(source))


def _structure(source: str, tokens: list[Token]) -> Counter[str]:
    """Count the marks that the blocks and their emphasis are drawn in place of."""
    marks: Counter[str] = Counter()
    kinds = {token.type for token in tokens}
    for token in (each for block in tokens for each in [block, *(block.children or [])]):
        if token.type in ("em_open", "strong_open", "s_open", "code_inline", "fence"):
            marks.update(token.markup * 2)
        elif token.type == "hr" or (token.type == "heading_open" and token.tag != "h1"):
            marks.update(token.markup)
        elif token.type == "link_open":
            marks.update('[]""<>')
    if "table_open" in kinds and "||" not in source:
        marks.update("".join(re.findall(r"(?m)^[ \t>]*[|:-][ \t|:-]*$|\|", source)))
    if "blockquote_open" in kinds:
        marks.update("".join(re.findall(r"(?m)^(?:[ \t]*(?:[-+*]|\d+\.) )?([ \t>]+)", source)))
    return marks


def _set_directions(tokens: list[Token]) -> None:
    """Let the browser find the direction of each block and line, from its first letter outside code and formulas.

    It passes over an element that has a `dir` of its own, so a block's first line is left without one.
    """
    inherits = False
    for token in tokens:
        if token.type in _DIRECTED and not token.hidden and not inherits:
            token.attrSet("dir", "auto")
            inherits = True
        elif token.nesting != 1:
            inherits = False
        if token.children:
            _keep_literal(token.children)
            token.children = list(_in_lines(token.children))


def _in_lines(tokens: list[Token]) -> Iterator[Token]:
    """Put each line in an element. Emphasis or a link that spans a line break keeps its lines together."""
    depth = 0
    yield Token("line_open", "span", 1, attrs={"class": "line"})
    for token in tokens:
        if token.type == "text" and not depth:
            first, *others = token.content.split("\n")
            yield token.copy(content=first)
            for text in others:
                yield Token("line_close", "span", -1)
                yield token.copy(content="\n")
                yield Token("line_open", "span", 1, attrs={"class": "line", "dir": "auto"})
                yield token.copy(content=text)
        else:
            depth += token.nesting
            yield token.copy(attrs={"dir": "ltr"}) if token.type == "code_inline" else token
    yield Token("line_close", "span", -1)


def _keep_literal(tokens: Sequence[Token]) -> None:
    """Keep marks as text unless they stand round words: those of 2*3*4, a/*.o b/*.o and __init__ are not emphasis."""

    def text_at(index: int) -> str:
        return tokens[index].content if 0 <= index < len(tokens) and tokens[index].type == "text" else ""

    opened = []
    for at, token in enumerate(tokens):
        if token.type in ("em_open", "strong_open"):
            opened.append(at)
        elif token.type in ("em_close", "strong_close"):
            start = opened.pop()
            opening = f"{text_at(start - 1)[-1:] or ' '}{token.markup}{text_at(start + 1)[:1] or 'a'}"
            closing = f"{text_at(at - 1)[-1:] or 'a'}{text_at(at + 1)[:1] or ' '}"
            if not (_OPENS.fullmatch(opening) and _CLOSES.fullmatch(closing)):
                for mark in (tokens[start], token):
                    mark.type = "text"
                    mark.content = mark.markup
                    mark.nesting = 0


def _parse_math(state: Any, silent: bool) -> bool:
    if not (match := _MATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("math", "", 0).content = match[0]
    state.pos = match.end()
    return True


def _parse_math_block(state: Any, start: int, end: int, silent: bool) -> bool:
    """Take a displayed formula whole, or a line of it that begins with + or - would open a list."""
    if not state.src.startswith(_DISPLAYED, state.bMarks[start] + state.tShift[start]):
        return False
    text = state.getLines(start, min(end, start + 60), state.blkIndent, False).lstrip()
    if not (match := _MATH.match(text)) or text[match.end() :].partition("\n")[0].strip():
        return False
    if not silent:
        state.line = start + match[0].count("\n") + 1
        token = state.push("math", "", 0)
        token.content = match[0]
        token.map = [start, state.line]
    return True


def _math(_: Any, tokens: Sequence[Token], index: int, options: Any, state: dict[str, Any]) -> str:
    source = tokens[index].content
    match = _MATH.fullmatch(source)
    is_displayed = source.startswith(_DISPLAYED)
    mathml = match and to_mathml(match[str(match.lastgroup)], is_displayed)
    if not mathml:
        return f'<code class="typed" dir="ltr">{escape(source)}</code>'
    state["marks"].update(Counter(source) - Counter(text_in(mathml)))  # `to_mathml` has checked these
    kind = "math displayed" if is_displayed else "math"
    return f'<span class="{kind}" dir="ltr">{mathml}</span>'


def _fence(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    info = tokens[index].info.strip()
    code = tokens[index].content
    html = escape(code)
    with suppress(ClassNotFound):
        if len(code) <= LONGEST_HIGHLIGHTED:
            html = highlight(code, get_lexer_by_name(info, stripnl=False), HtmlFormatter(nowrap=True))
    label = f'<span class="language">{escape(info)}</span>' if info else ""
    return f'<pre dir="ltr">{label}<code>{html}</code></pre>'


def _marked(renderer: Any, tokens: Sequence[Token], index: int, options: Any, state: dict[str, Any]) -> str:
    """Show an item's marker as it was typed, since + and - may be signs, and a lone # too, which may be a comment."""
    token = tokens[index]
    marker = token.info + token.markup if token.tag in ("li", "h1") else ""
    opening = str(renderer.renderToken(tokens, index, options, state))
    return f'{opening.rstrip()}<span class="marker">{escape(marker)} </span>' if marker else opening


def _link_open(_: Any, tokens: Sequence[Token], index: int, options: Any, state: dict[str, Any]) -> str:
    state["target"] = " ".join(map(str, tokens[index].attrs.values()))
    return '<span class="link">'


def _link_close(_: Any, tokens: Sequence[Token], index: int, options: Any, state: dict[str, Any]) -> str:
    """Write out a link's address, to be judged and not followed."""
    return f'</span> <span class="target" dir="ltr">({escape(state["target"])})</span>'


# Without `reference`, a line that defines a link stays visible; without `escape`, backslashes do; without `lheading`,
# the rule under a sum does; and without `newline`, line breaks and indentation stay as they were typed.
_PARSER = MarkdownIt("js-default", {"maxNesting": 40})
_PARSER.disable(["image", "autolink", "reference", "escape", "entity", "lheading", "newline"])
_PARSER.inline.ruler.before("backticks", "math", _parse_math)
_PARSER.block.ruler.before("hr", "math", _parse_math_block, {"alt": ["paragraph", "list", "blockquote"]})
_RULES: dict[str, Any] = {
    "math": _math,
    "fence": _fence,
    "list_item_open": _marked,
    "heading_open": _marked,
    "link_open": _link_open,
    "link_close": _link_close,
}
for _name, _rule in _RULES.items():
    _PARSER.add_render_rule(_name, _rule)
