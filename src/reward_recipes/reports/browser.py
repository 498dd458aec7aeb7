"""The rows behind a report's metrics.

Each row stands on the page once. A metric links to a view, and the style sheet then shows only that view's
rows, so the page needs no script.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

from markupsafe import Markup

MOST_BYTES = 8_000_000
MOST_ROWS = 3000


@dataclass
class View:
    anchor: str
    title: str
    description: str
    rows: Sequence[Any]
    shown: int = 0  # how many of the rows fit the page


@dataclass
class ShownRow:
    html: Markup
    anchors: list[str] = field(default_factory=list)  # of the views that hold it


class RowBrowser:
    """The page opens with the first view. The rows stand in the order in which views first name them."""

    def __init__(self, as_html: Callable[[Any], Markup], file: str = "scores.jsonl") -> None:
        self.as_html = as_html
        self.file = file  # where the rows are that the page has no room for
        self.views: list[View] = []
        self.anchors: dict[Hashable, str] = {}

    def add(self, metrics: Iterable[Hashable], title: str, rows: Sequence[Any], description: str) -> None:
        """Add a view, to which these metrics link. Metrics with the same rows share one."""
        if not rows:
            return
        identities = list(map(id, rows))
        view = next((view for view in self.views if list(map(id, view.rows)) == identities), None)
        if view is None:
            view = View(f"rows-{len(self.views)}", title, description[0].upper() + description[1:], rows)
            self.views.append(view)
        self.anchors |= dict.fromkeys(metrics, view.anchor)

    @cached_property
    def rows(self) -> list[ShownRow]:
        """The views take turns until the page is full, so that each keeps its first rows."""
        fitting: dict[int, ShownRow | None] = {}
        room = MOST_BYTES
        count = 0
        for turn in zip_longest(*(view.rows for view in self.views)):
            for row in turn:
                if row is None or id(row) in fitting or count == MOST_ROWS or room < MOST_BYTES // 200:
                    continue
                html = self.as_html(row)
                size = len(html.encode(errors="replace")) + 100
                fitting[id(row)] = None
                if size <= min(room, MOST_BYTES // 8):
                    fitting[id(row)] = ShownRow(html)
                    room -= size
                    count += 1
        ordered = {}
        for view in self.views:
            for row in view.rows:
                if shown := fitting.get(id(row)):
                    shown.anchors.append(view.anchor)
                    view.shown += 1
                    ordered[id(row)] = shown
        return list(ordered.values())
