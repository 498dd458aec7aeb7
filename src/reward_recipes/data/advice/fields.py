"""A source's fields as a tree, and the options that would name our columns among them. Nothing here guesses one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from reward_recipes.data.files.columns import standardised, with_nested_columns
from reward_recipes.data.files.rows import Row, display_name, is_blank, parsed
from reward_recipes.data.layouts.labels import BALLOTS, SINGLE_LABELS
from reward_recipes.data.layouts.options import Options, Suggestion
from reward_recipes.errors import shown

MAX_FIELDS = 40
MAX_DEPTH = 5
MAX_VALUES = 7  # A field with no more different values than this has them all listed.
BLANK = "FIELD"

FieldPath = tuple[str, ...]


@dataclass(frozen=True)
class Template:
    """One of our layouts, as the columns and options that a user has to fill in."""

    meaning: str
    responses: tuple[str, ...]
    labels: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


_LABELS = (*SINGLE_LABELS, *BALLOTS, "scores", "ranks", "score_1", "rank_1", "vote_1", "votes_1")
_TWO = ("response_1", "response_2")
_WINNERS = {"labels": ["FIRST_WINS", "SECOND_WINS"]}
TEMPLATES = [
    Template("one field always holds the better response", ("chosen", "rejected")),
    Template("a field names the better of two responses (a third label is for a tie)", _TWO, ("winner",), _WINNERS),
    Template("several fields hold votes (add as many)", _TWO, ("vote_1", "vote_2"), _WINNERS),
    Template("each response has a score (or write rank_1 and rank_2)", _TWO, ("score_1", "score_2")),
    Template(
        "a list holds the responses, and another their scores (or write ranks or winner)", ("responses",), ("scores",)
    ),
    Template("a row rates one response, and you want pairs", ("response",), (), {"pairs_from": BLANK}),
    Template("a row rates one response, and you want the ratings", ("response",), (), {"attributes": [BLANK]}),
    Template("a row calls one response good or bad", ("response",), ("label",), {"labels": ["GOOD", "BAD"]}),
]


def field_tree(rows: Sequence[Row]) -> list[str]:
    """Return a line for each field: its name as the option `columns` takes it, and a value."""
    values: dict[FieldPath, list[Any]] = defaultdict(list)
    for row in rows:
        for path, value in _walk((), row.original):
            values[path].append(value)
    order = {path: number for number, path in enumerate(values)}
    values = {path: cells for path, cells in values.items() if path[-1] != "*" or not isinstance(cells[0], dict)}
    paths = sorted(values, key=len)[:MAX_FIELDS]  # The deepest are the first to be left out.
    paths.sort(key=lambda path: [order[path[:depth]] for depth in range(1, len(path) + 1)])
    names = ["  " * (len(path) - path[:-1].count("*")) + ".".join(path) for path in paths]
    width = min(max(map(len, names), default=0), 50)
    lines = [f"{name:<{width}}  {_describe(values[path])}".rstrip() for name, path in zip(names, paths, strict=True)]
    if len(values) > len(paths):
        lines.append("  and more")
    if any("*" in path for path in paths):
        lines.append("A `*` stands for every item of a list. Write 0 in its place for the first, and 1 for the second.")
    return lines


def _walk(path: FieldPath, cell: Any) -> Iterator[tuple[FieldPath, Any]]:
    inner = parsed(cell)
    if path:
        yield path, inner or cell
    if len(path) >= MAX_DEPTH:
        return
    if isinstance(inner, dict):
        for key, item in islice(inner.items(), MAX_FIELDS + 1):
            yield from _walk((*path, display_name(key)[:200]), item)
    elif isinstance(inner, list):
        for item in inner[:MAX_VALUES]:
            yield from _walk((*path, "*"), item)


def _describe(cells: list[Any]) -> str:
    values = [cell for cell in cells if not is_blank(cell)]
    if not values:
        return "(empty)"
    distinct = list(dict.fromkeys(map(shown, values)))
    if isinstance(values[0], dict):
        text = ""
    elif isinstance(values[0], list):
        text = f"a list of {len(values[0])}"
    elif len(distinct) == 1 < len(values):
        text = f"always {distinct[0]}"
    elif len(distinct) <= MAX_VALUES and len(", ".join(distinct)) < 120:
        text = ", ".join(distinct)
    else:
        text = f"{distinct[0]}, ..."
    return text if len(values) == len(cells) else f"{text} (empty in {len(cells) - len(values)} of {len(cells)})"


def missing_columns(row: Row, options: Options) -> tuple[list[str], list[Suggestion]]:
    """Return lines that say which of our columns the row has and lacks, and the options with blanks for the latter."""
    row = standardised(with_nested_columns(row, options.nested_paths()), options.columns)
    present = {name for name, value in row.values.items() if not _is_object(value)}
    complete = [template for template in TEMPLATES if present.issuperset(template.responses)]
    templates = [template for template in complete if len(template.responses) == 2]
    if not templates:  # A lone `answer` may be a reference, and not the response.
        templates = complete + [template for template in TEMPLATES if template not in complete]

    suggestions = []
    for template in templates:
        lacking = [name for name in ("prompt", *template.responses, *template.labels) if name not in present]
        lacking = lacking or list(template.labels)  # All are there, so the label may be another field.
        if lacking or template.options:
            changes = {"columns": dict.fromkeys(lacking, BLANK), **template.options}
            suggestions.append(Suggestion(template.meaning, changes))
    if "prompt" not in present and present >= {"chosen", "rejected"}:
        suggestions.append(Suggestion("both responses begin with the prompt", {"columns": {"prompt": ""}}))

    ours = {"prompt", *(name for template in complete for name in (*template.responses, *template.labels))}
    recognised = [f"{shown(row.headers[name])} as {name}" for name in row.values if name in ours & present]
    has_label = present >= {"chosen", "rejected"} or not present.isdisjoint(_LABELS)
    has_part = {"the prompt": "prompt" in present, "the responses": complete, "the label": has_label}
    missing = [part for part, is_present in has_part.items() if not is_present]
    lines = [f"Recognised: {', '.join(recognised) or 'none'}."]
    if missing:
        lines.append(f"Missing: {', '.join(missing)}.")
    if not recognised and not any(isinstance(cell, list | dict) for cell in row.values.values()):
        lines.append("If those names are a row of data, add a header such as `prompt,chosen,rejected`.")
    if suggestions:
        lines.append("Take the case that fits, and replace the words in capitals by your fields and their values.")
    return lines, suggestions


def _is_object(cell: Any) -> bool:
    """Whether the cell only holds further fields, as a message does not."""
    return isinstance(cell, dict) and cell.keys().isdisjoint({"role", "from"})
