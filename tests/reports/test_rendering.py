"""What is shown is what was written."""

import gzip
import json
import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_recipes.reports.conversation import last_question, prompt_html, responses_html
from reward_recipes.reports.markdown import as_typed, to_html

HARMFUL = [
    "<script>",
    "<img src=x onerror=a>",
    "<!--",
    "![a](http://x/y)",
    "[a](javascript:b)",
    "[a]: ",
    '"',
    "<http://x>",
    "&lt;",
    '[a](/b "<i>")',
    '```"><b ',
    "$\\text{<img src=x>&#x3c;b}$",
    "$\\href{http://x}{a}$",
    "$\\style{color:red}{a}$",
    "$\\phantom{7}$",
    "$\\color{white}7$",
]
STRUCTURE = [
    "\n",
    "\n\n",
    "```",
    "```html\n",
    "`",
    "> ",
    "- ",
    "+ ",
    "1. ",
    "# ",
    "*",
    "**",
    "_",
    "~~",
    "|a|\n|:-:|\n|",
    "|",
    " ",
    "    ",
    "\t",
    "\\(",
    "\\)",
    "\\[",
    "\\]",
    "$",
    "$$",
    "---",
    "===",
    "^",
    "{",
    "}",
    "%",
    "\\frac",
    "\\le",
    "x",
    "7",
    "=",
    "if a:",
    "مرحبا",
]
TAGS = "p div span pre code em strong s ul ol li hr blockquote table thead tbody tr th td h1 h2 h3"
TAGS += " math mrow mi mn mo mtext mspace msub msup msubsup mfrac"
ATTRIBUTES = {"class", "style", "start", "dir", "displaystyle", "form", "stretchy", "width"}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)


def texts(pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


def characters(html):
    return unescape(re.sub("<[^>]*>", "", html))


@seeded
@given(texts([*HARMFUL, *STRUCTURE, "> " * 45]))
def test_only_harmless_tags_come_out(text):
    class Check(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag in TAGS.split() and {name for name, _ in attributes} <= ATTRIBUTES

    Check().feed(to_html(text))


@seeded
@given(
    texts(STRUCTURE),
    texts(STRUCTURE),
    st.lists(st.sampled_from([*"ab12+-*/=<>_^", "", "\n a", "\n  a", "\n    a"]), min_size=2, max_size=2, unique=True),
)
def test_responses_that_differ_in_one_place_never_look_the_same(before, after, middles):
    """Either a character that is not white space differs on the page, or both are there exactly as typed."""
    written = [f"{before}{middle}{after}" for middle in middles]
    shown = responses_html([[{"role": "assistant", "content": text}] for text in written])
    first, second = ("".join(characters(html).split()) for html in shown)
    assert first != second or (
        list(map(characters, shown)) == written and all('class="plain"' in html for html in shown)
    )


@seeded
@given(texts(STRUCTURE), texts(STRUCTURE))
def test_no_digit_is_lost_wherever_it_stands(before, after):
    assert "9" in characters(to_html(f"{before}9{after}"))


@pytest.mark.parametrize(
    "text",
    [
        "  456\n- 123\n-----\n  579",
        "456\n+ 123\n-----\n579",
        "def f(*args, **kwargs):\n    # add\n    total = 0\n\n    return total\n\n# call it\nf(1)",
        ">>> 2 ** 3\n8",
        "|a|b|\n|-|-|\n|P(A|B)|0.3|",
        "> " * 60 + "deep",
    ],
)
def test_what_markdown_would_change_is_shown_as_typed_and_the_rest_is_rendered(text):
    assert to_html(f"**Here**:\n\n{text}") == to_html("**Here**:") + as_typed(text) and "<strong>" in to_html(
        "**Here**:"
    )


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4, __init__ and (*p)(*q)",
        "rm a/*.o b/*.o",
        "rm *.txt and ls foo/*.py",
        "SELECT *, COUNT(*) FROM t",
        's = "**" + s + "**"',
        "/* c */ x /* d */",
        r"See \[1\], sed s/\(ab\)/x/ and $5 to 10$ each",
        "## Learn C #",
        "- 5\n+ 5\n* 5",
        "1. a\n07. b",
        "It costs $5 or $10, in $HOME/$USER.",
        "x = 1\n===",
        "# x = 1",
        "[note]: unseen",
        r"$\phantom{7}$ \(5 % 2\) $\unknown{3}$ $\frac{1}$ $\cancel{3}$",
    ],
)
def test_every_character_stays(text):
    assert characters(to_html(text)).split() == text.split()


@pytest.mark.parametrize(
    "text",
    [
        " Sure: **it** is *so* (**very**).",
        "**Step 1:** go\n> - **on**",
        "- Code:\n  ```\n  >>> 1\n  ```\n- ***next***",
        r"It is $\$12.50$, or $$\$5 + \$7.50$$",
        r"$\sqrt[3]{8} \not= \mathbb R^n \sin x$",
        "So\n\\begin{align*}\nx &= 1 \\\\\n&= \\boxed{2}\n\\end{align*}and \\begin{equation}y\\end{equation}",
    ],
)
def test_ordinary_markdown_is_rendered(text):
    assert not re.search(r"plain|typed|\*", to_html(text))


def test_maths_code_and_characters_that_do_not_show():
    html = to_html("So $x^* = 3$ and $y^*$:\n$$\nf = \\frac{1}{2}\n- 4x\n$$\n```python\nif a < b: pass\n```")
    assert html.count('class="math') == 3 and "<mfrac>" in html and "<li" not in html and "<em>" not in html
    assert "f=12−4x" in characters(html) and '<span class="k">if</span>' in html
    assert "⟨U+202E⟩3⟨U+200B⟩" in to_html("12\u202e3\u200b4")


def compared(*texts):
    return responses_html([[{"role": "assistant", "content": text}] for text in texts])


def test_a_norm_is_not_drawn_as_an_absolute_value():
    assert characters(to_html(r"$\|x\| + \left\|y\right\| + |z|$")).strip() == "‖x‖+‖y‖+|z|"
    table = "|a|\n|-|\n|$\\|x\\|$|"
    assert to_html(table) == as_typed(table)


@pytest.mark.parametrize("other", [r"$\cancel{2}$", r"$2$, so \frac{1}{2}", r"$0.\widehat{142857}$", "$x^{$"])
def test_if_one_response_cannot_be_typeset_both_are_shown_as_typed(other):
    texts = [r"It is **$\frac{1}{2}$**", other]
    assert list(map(characters, compared(*texts))) == texts
    assert all("<mfrac>" in html for html in compared(texts[0], r"$\frac{1}{3}$, or `\frac{1}{3}` in LaTeX"))


@pytest.mark.slow
def test_rewardbenchs_maths_is_mostly_typeset_and_never_on_one_side_only(real_data):
    with gzip.open(real_data / "rewardbench" / "filtered.jsonl.gz") as lines:
        rows = [row for row in map(json.loads, lines) if row["subset"] == "math-prm"]
    pages = ["".join(compared(row["chosen"], row["rejected"])) for row in rows]
    typeset = [html for html in pages if "<math" in html]
    assert len(typeset) > 0.8 * len(rows)
    assert not [html for html in typeset if re.search(r"\\[a-z]{2}", characters(html))]


def test_a_conversation_shows_its_tools_calls_results_and_reasoning_in_any_spelling():
    blocks = [{"type": "thinking", "thinking": "Ponder"}, {"type": "tool_use", "name": "add", "input": {"a": "<b>"}}]
    messages = [
        {"role": "user", "content": "First"},
        {"role": "assistant", "content": blocks},
        {"role": "tool", "content": "**4**"},
        {"role": "assistant", "content": "<think>Check</think>It is **4**."},
        {"role": "user", "content": "And\nthen?"},
    ]
    html = prompt_html(messages, [{"name": "add", "description": "Adds up"}])
    folded = [characters(part).split() for part in re.findall("<details.*?</details>", html, re.DOTALL)]
    assert "Adds" in " ".join(folded[0]) and folded[1:] == [["ReasoningPonder"], ["ReasoningCheck"]]
    assert '"a": "<b>"' in characters(html) and "<b>" not in html
    assert characters(html).count("**4**") == html.count("<strong>4</strong>") == 1
    assert last_question(messages) == "And then?"


def test_responses_that_differ_only_in_their_reasoning_are_not_folded():
    shown = responses_html([[{"role": "assistant", "content": f"<think>{n}</think>Four"}] for n in (1, 2)])
    assert list(map(characters, shown)) == ["<think>1</think>Four", "<think>2</think>Four"]
