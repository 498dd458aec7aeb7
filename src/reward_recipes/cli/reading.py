"""The options for reading a user's file, which `prep`, `score` and `eval` share."""

from typing import Annotated, Any

import typer

from reward_recipes.cli.options import adding, assignments, listed


def _option(kind: Any, text: str, *names: str) -> Any:
    return Annotated[kind, typer.Option(*names, help=text, rich_help_panel="Reading a file", show_default=False)]


_LABELS = "What the labels mean: FIRST,SECOND[,TIE]; if binary GOOD,BAD; or each as VALUE=STRENGTH, negative for FIRST."
_READING = {
    "column": (_option(list[str] | None, "OURS=YOURS, such as prompt=Frage or prompt=info.post. Repeatable."), None),
    "ignore": (_option(list[str] | None, "A column to leave unread. Repeatable."), None),
    "labels": (_option(str, _LABELS), ""),
    "positive": (_option(str | None, "first or second: the response that a positive or high number favours."), None),
    "order": (_option(str | None, "best-first or worst-first, for a list of responses without scores."), None),
    "best": (_option(str | None, "highest or lowest: the better end of a column of ratings."), None),
    "encoding": (_option(str | None, "The encoding of text that is not UTF-8, UTF-16 or Windows-1252."), None),
    "skip_invalid": (_option(bool, "Set rows that cannot be read aside, and count them.", "--skip-invalid"), False),
}
with_reading_options = adding(_READING)


def pop_reading(keywords: dict[str, Any]) -> dict[str, Any]:
    """Take the flags for reading a file out of `keywords`, and return them as arguments for `Options`."""
    values = {name: keywords.pop(name) for name in _READING}
    values["columns"] = assignments(values.pop("column") or [], "--column")
    values["ignore"] = tuple(values["ignore"] or ())
    values["labels"] = tuple(listed(values["labels"]))
    return values | {"from_flags": True}
