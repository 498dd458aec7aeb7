"""What the reports share. Each is one HTML file without scripts, and everything in it from the user is escaped."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from reward_recipes.reports import conversation

_CONVERSATION_HELPERS = ("prompt_html", "response_html", "responses_html", "text_html", "last_question")


@cache
def _environment() -> Environment:
    loader = PackageLoader(__name__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals |= {name: getattr(conversation, name) for name in _CONVERSATION_HELPERS}
    environment.filters |= {"thousands": "{:,}".format, "with_code": _with_code}
    return environment


def _with_code(sentence: str) -> Markup:
    """Show the parts of one of our sentences that stand in backticks as code."""
    parts = sentence.split("`")
    return Markup("").join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part) for index, part in enumerate(parts)
    )


def render(path: Path, template: str, **values: Any) -> None:
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    path.write_text(_environment().get_template(template).render(values), encoding="utf-8", errors="replace")


def render_macro(template: str, macro: str, *arguments: Any) -> Markup:
    return Markup(getattr(_environment().get_template(template).module, macro)(*arguments))
