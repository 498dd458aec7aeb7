"""LaTeX to MathML, which browsers typeset by themselves. A formula that would lose anything is not typeset."""

import re
import unicodedata
from collections import Counter
from html import unescape
from xml.etree.ElementTree import Element, SubElement, tostring

from latex2mathml.converter import convert_to_element

LONGEST = 3000
# What can neither hide, move, load nor run anything, with the number of children that it must have.
_CHILDREN = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "munder": 2, "mover": 2, "msubsup": 3, "munderover": 3}
_TAGS = {"math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "msqrt", "mstyle", "mtable", "mtr", "mtd"}
_ATTRIBUTES = {
    **dict.fromkeys(("display", "displaystyle", "stretchy", "fence", "form", "accent", "movablelimits"), r"\w+"),
    **dict.fromkeys(("columnalign", "columnspacing", "rowspacing", "linethickness"), r"[\w. ]*"),
    **dict.fromkeys(("width", "minsize", "maxsize", "lspace", "rspace"), r"[0-2](\.\d+)?(em)?|negativethinmathspace"),
    "scriptlevel": "[01]",
    "class": "overline|underline|box",
    "mathvariant": "normal|bold|italic|bold-italic",
}
_NOT_DRAWN = re.compile(
    r"\\begin\{array\}\{[lcr]*\}|\\(begin|end)\{[a-zA-Z]+\*?\}|\\[a-zA-Z]+|\\[,;:! \\]|[{}^_&~'\s\\]"
)
_RESPELT = {  # as the converter knows them
    r"(\\(?:begin|end))\{(?:aligned|align|split|eqnarray\*?)\}": r"\1{align*}",
    r"\\(?:begin|end)\{equation\*?\}": "",
    r"(?<!\\)\\\|": r"\\Vert ",
    r"\\bar(?![a-zA-Z])": r"\\overline",
    r"(\\(?:sqrt|overline|underline|dot|boxed)) *(\d)": r"\1{\2}",  # LaTeX takes one digit, and not the number
    r"(?<=\d)\.(?=\\(?:overline|dot)\b)": r"\\text{.}",  # a decimal point, which is not spaced as an operator
    r"(\\math(?:bb|cal|bf|rm)) +(\w)": r"\1{\2}",
    r"\\not ?=": r"\\neq ",
    r"\\(?:(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|det)(?= +[\w\\])": r"\\,\g<0>\\,",
}
_BARS = {"mover": "overline", "munder": "underline"}
_AS_TYPED = str.maketrans("−∗·∣", "-*.|")
_BREAKS_BEFORE = set("=+−×÷<>≤≥≠≈≡→⇒⟹⇔±")


def to_mathml(latex: str, display: bool) -> str | None:
    """Return the formula as a series of `math` elements, or None if it cannot be typeset in full."""
    for pattern, replacement in _RESPELT.items():
        latex = re.sub(pattern, replacement, latex)
    if len(latex) > LONGEST or not latex.strip():
        return None
    try:
        math = convert_to_element(latex, display="block" if display else "inline")
    except Exception:  # the converter's errors share no base class
        return None
    math.attrib.clear()
    for element in math.iter():
        element.text = element.text and re.sub(r"&#x[0-9A-F]{4,5};", lambda code: unescape(code[0]), element.text)
    for element in list(math.iter()):
        _draw_as_border(element)
    latex = re.sub(r"\\sqrt\[([^]]*)\]", r" \1", latex)  # a root's brackets are not drawn
    drawn = unicodedata.normalize("NFKC", "".join(math.itertext())).translate(_AS_TYPED)
    lost = Counter(_NOT_DRAWN.sub("", unicodedata.normalize("NFKC", latex).translate(_AS_TYPED))) - Counter(drawn)
    is_understood = "\\" not in drawn and drawn.count("&") == latex.count("\\&")
    if lost or not is_understood or not all(map(_is_drawn_in_full, math.iter())):
        return None
    return "".join(tostring(piece, encoding="unicode", short_empty_elements=False) for piece in _pieces(math, display))


def _draw_as_border(element: Element) -> None:
    """Make a bar or a box a border. Browsers stretch an accent over all of its digits only with some fonts."""
    if element.tag in _BARS and len(element) == 2 and element[1].text == "―":
        element.attrib = {"class": _BARS[element.tag]}
        element.tag = "mrow"
        del element[1]
    elif element.tag == "menclose":
        element.attrib = {"class": element.attrib["notation"]}
        element.tag = "mrow"


def _pieces(math: Element, display: bool) -> list[Element]:
    """Split a formula before its outermost operators. Browsers never break a line within one `math` element."""
    pieces: list[Element] = []
    previous = None
    for element in (element for row in math for element in row):
        follows_a_term = previous is not None and (previous.tag != "mo" or previous.text in (")", "]", "!"))
        is_break = follows_a_term and element.tag == "mo" and element.text in _BREAKS_BEFORE
        if is_break:
            element.set("form", "infix")  # or it would be spaced as a sign
        if is_break or not pieces:
            pieces.append(Element("math", displaystyle=str(display).lower()))
            SubElement(pieces[-1], "mrow")  # outside which Firefox stretches no bracket
        pieces[-1][0].append(element)
        previous = element
    return pieces


def _is_drawn_in_full(element: Element) -> bool:
    is_accent = element.tag in _BARS and len(element) == 2 and element[1].tag == "mo"
    if is_accent and len("".join(element[0].itertext())) > 2:
        return False  # it would seem to belong to the middle alone
    is_known = element.tag in _TAGS or len(element) == _CHILDREN.get(element.tag)
    return is_known and all(re.fullmatch(_ATTRIBUTES.get(name, "(?!)"), value) for name, value in element.items())
