"""A source's fields as a tree, and the options that would name our columns among them. Nothing here guesses one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from reward_recipes.data.files.rows import Row, display_name, is_blank, parsed, standardised, with_nested_columns
from reward_recipes.data.layouts.cells import is_message
from reward_recipes.data.layouts.labels import BALLOTS, SINGLE_LABELS
from reward_recipes.data.layouts.options import Options, Suggestions
from reward_recipes.errors import shown

MAX_FIELDS = 40
MAX_DEPTH = 5
MAX_VALUES = 7  # A field with no more different values than this has them all listed.
BLANK = "FIELD"

FieldPath = tuple[str, ...]

_LABELS = (*SINGLE_LABELS, *BALLOTS, "scores", "ranks", "score_1", "rank_1", "vote_1", "votes_1")
_TWO = ("response_1", "response_2")
_WINNERS = {"labels": ["FIRST_WINS", "SECOND_WINS"]}
# What a user says of the data -> the columns of its responses, those of its labels, and further options.
_LAYOUTS: dict[str, tuple[Sequence[str], Sequence[str], dict[str, Any]]] = {
    "one field always holds the better response": (("chosen", "rejected"), [], {}),
    "a field names the better of two responses": (_TWO, ["winner"], _WINNERS),
    "several fields hold votes (add as many)": (_TWO, ["vote_1", "vote_2"], _WINNERS),
    "each response has a score (or write rank_1 and rank_2)": (_TWO, ["score_1", "score_2"], {}),
    "a list holds the responses, and another their scores (or write ranks or winner)": (["responses"], ["scores"], {}),
    "a row rates one response, and you want pairs": (["response"], [], {"pairs_from": BLANK}),
    "a row rates one response, and you want the ratings": (["response"], [], {"attributes": [BLANK]}),
    "a row calls one response good or bad": (["response"], ["label"], {"labels": ["GOOD", "BAD"]}),
}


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


def missing_columns(row: Row, options: Options) -> tuple[list[str], Suggestions]:
    """Return lines that say which of our columns the row has and lacks, and the options with blanks for the latter."""
    row = standardised(with_nested_columns(row, options.nested_paths()), options.columns)
    objects = {name for name, cell in row.values.items() if isinstance(cell, dict) and not is_message(cell)}
    present = row.values.keys() - objects  # Those only hold further fields.
    fitting = [meaning for meaning, (responses, *_) in _LAYOUTS.items() if present.issuperset(responses)]
    # A lone `answer` may be a reference, and not the response, so only two responses rule the other layouts out.
    meanings = [meaning for meaning in fitting if len(_LAYOUTS[meaning][0]) == 2] or [*fitting, *_LAYOUTS]
    suggestions: Suggestions = {}
    for meaning in meanings:
        responses, labels, more = _LAYOUTS[meaning]
        lacking = [name for name in ("prompt", *responses, *labels) if name not in present]
        if lacking or labels or more:  # If all are there, the label may be another field.
            suggestions[meaning] = {"columns": dict.fromkeys(lacking or labels, BLANK), **more}
    has_chosen = present >= {"chosen", "rejected"}
    if has_chosen and "prompt" not in present:
        suggestions["both responses begin with the prompt"] = {"columns": {"prompt": ""}}

    ours = {"prompt", *(name for responses, labels, _ in _LAYOUTS.values() for name in (*responses, *labels))}
    recognised = [f"{shown(row.headers[name])} as {name}" for name in row.values if name in ours & present]
    has_label = has_chosen or not present.isdisjoint(_LABELS)
    has_part = {"the prompt": "prompt" in present, "the responses": fitting, "the label": has_label}
    lines = [f"Recognised: {', '.join(recognised) or 'none'}."]
    if missing := [part for part, is_present in has_part.items() if not is_present]:
        lines.append(f"Missing: {', '.join(missing)}.")
    if not recognised:
        lines.append("If this is a table without a header, add one, such as `prompt,chosen,rejected`.")
    if "prompt" not in present:
        lines.append("If there is no prompt at all, give every row the same one in the script below.")
    lines.append("Take the case that fits, and replace the words in capitals. A third value of the labels marks a tie.")
    return lines, suggestions
