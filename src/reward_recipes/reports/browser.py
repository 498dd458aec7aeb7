"""The rows behind a report's metrics.

Each row stands on the page once. A metric links to a view, and the style sheet then shows only that view's
rows, so the page needs no script.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

MOST_BYTES = 8_000_000
MOST_ROWS = 3000


@dataclass
class View:
    anchor: str
    title: str
    description: str
    rows: Sequence[Hashable]
    shown: int = 0  # how many of the rows fit the page


class RowBrowser:
    """The page opens with the first view. The rows stand in the order in which views first name them."""

    def __init__(self) -> None:
        self.views: list[View] = []
        self.anchors: dict[Hashable, str] = {}

    def add(self, metrics: Iterable[Hashable], title: str, rows: Sequence[Hashable], description: str) -> None:
        """Add a view, to which these metrics link."""
        if rows:
            self.views.append(View(f"rows-{len(self.views)}", title, description, rows))
            self.anchors |= dict.fromkeys(metrics, self.views[-1].anchor)

    def fill(self, as_html: Callable[[Hashable], str]) -> list[tuple[str, list[str]]]:
        """Return the HTML of each row that fits the page, with the anchors of the views that hold it."""
        # The views take turns until the page is full, so that each keeps its first rows.
        turns = zip_longest(*(view.rows for view in self.views))
        fitting: dict[Hashable, str] = {}
        room = MOST_BYTES
        for row in dict.fromkeys(row for turn in turns for row in turn if row):
            if len(fitting) == MOST_ROWS or room < MOST_BYTES // 200:
                break
            html = as_html(row)
            size = len(html.encode(errors="replace")) + 100
            if size <= min(room, MOST_BYTES // 8):
                fitting[row] = html
                room -= size

        anchors = defaultdict(list)
        for view in self.views:
            for row in filter(fitting.__contains__, view.rows):
                anchors[row].append(view.anchor)
                view.shown += 1
        return [(fitting[row], anchors[row]) for row in anchors]
