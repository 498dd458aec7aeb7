"""A row with its rewards."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import Any

from reward_recipes.chat.messages import length_of, text_of
from reward_recipes.data.files.rows import Row
from reward_recipes.data.reading import Item
from reward_recipes.errors import UserError, suggestion
from reward_recipes.stats.intervals import Keys, Strata, key_of, plain, prompt_cluster

Key = tuple[str, ...]
"""Where a metric stands in `results.json`: ("accuracy",) or ("subsets", "math-prm")."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scored(Item):
    """An item with a reward for each response. Scores from elsewhere may lack the text, and the lengths too."""

    chosen_rewards: list[float]
    rejected_rewards: list[float]
    chosen_lengths: Sequence[float] = ()
    rejected_lengths: Sequence[float] = ()
    keys: Keys = ()  # for clustering
    truncated: bool | None = None
    trained_on: bool = False
    tie_score: float = 0.0  # what equal rewards earn: nothing for a model, and half for a rule of length
    predicted: dict[str, float] | None = None  # the ratings that a regression model predicts
    pairings: Sequence[int] = ()  # if a metric counts only some pairs of a chosen and a rejected response: their places

    # From a judge, for each pair of a chosen and a rejected response: its gap, and then its judgement in each order.
    judged_gaps: list[float] | None = None
    judgements: list[str | None] | None = None
    explanations: list[str] | None = None

    @classmethod
    def of(cls, item: Item, **scores: Any) -> "Scored":
        """Join an item with its scores. Its text gives the clusters, and the lengths unless `scores` has them."""
        values = {field.name: getattr(item, field.name) for field in fields(Item)}
        if item.has_text:
            responses = (text_of(response, readable=True) for response in item.chosen[:1] + item.rejected[:1])
            values["keys"] = (prompt_cluster(text_of(item.prompt, readable=True)), *map(key_of, responses))
        if item.has_text and "chosen_lengths" not in scores:
            values["chosen_lengths"] = [length_of(response) for response in item.chosen]
            values["rejected_lengths"] = [length_of(response) for response in item.rejected]
        return cls(**values | scores)

    @cached_property
    def gaps(self) -> list[float]:
        """Each chosen reward minus each rejected one. For a binary label, how far the reward agrees with it."""
        if self.label is not None:
            return [self.reward if self.label else -self.reward]
        pairings = product(self.chosen_rewards, self.rejected_rewards)
        gaps = self.judged_gaps or [chosen - rejected for chosen, rejected in pairings]
        return [gaps[place] for place in self.pairings] or gaps

    @property
    def gap(self) -> float:
        return min(self.gaps)

    @property
    def reward(self) -> float:
        """The reward of a single response."""
        return self.chosen_rewards[0]

    def score_for(self, gap: float) -> float:
        return self.tie_score if gap == 0 else float(gap > 0)

    def share_right(self) -> float:
        return fmean(map(self.score_for, self.gaps))

    def only(self, pairings: Sequence[int]) -> "Scored":
        """Return the row with only the gaps at these places."""
        return self if len(pairings) == len(self.gaps) else replace(self, pairings=pairings)


def mean_over(rows: Iterable[Scored], row_score: Callable[[Scored], float]) -> Strata:
    """Return a metric that knows its rows, so that a report opens exactly those that it counts."""
    rows = list(rows)
    return plain(map(row_score, rows), (row.keys for row in rows), rows)


def rows_of(metric: Strata) -> list[Scored]:
    return [row for stratum in metric for row in stratum.rows]


def group_rows(rows: Iterable[Scored], name_of: Callable[[Scored], str | None]) -> dict[str, list[Scored]]:
    """Return the rows under their names, in alphabetical order, without those that have none."""
    groups = defaultdict(list)
    for row in rows:
        groups[name_of(row)].append(row)
    return {name: groups[name] for name in sorted(filter(None, groups))}


def cell_text(row: Row, column: str) -> str | None:
    """Return an id or a name as text. Spreadsheets turn 7 into 7.0."""
    value = row.values.get(column)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value).strip()
    return re.sub(r"^(\d+)\.0$", r"\1", text) or None


def required(row: Row, column: str) -> Any:
    if column not in row.values:
        columns = ", ".join(f"`{name}`" for name in row.values)
        raise UserError(f"{row.where}: no `{column}` among {columns}. Add it.{suggestion(column, row.values)}")
    return row.values[column]
