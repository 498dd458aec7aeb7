"""What a benchmark declares. These defaults score the user's own pairs, and each benchmark overrides what differs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from reward_recipes.data.files.locate import MemoryTable, hub_files
from reward_recipes.data.files.read import read_rows
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.cells import as_messages, tools_of, with_system
from reward_recipes.data.reading import Item, Messages
from reward_recipes.errors import UserError, shown, suggestion
from reward_recipes.evaluation.rows import Key, Scored, cell_text, group_rows, mean_over, required
from reward_recipes.stats.intervals import Estimate, Strata, weighted


class Benchmark:
    """Where a benchmark's rows are, and how they are read and scored.

    A subclass sets `name`, `title`, `repo_id`, `split` and `subsets`. By default its rows are `prompt`, `chosen`,
    `rejected` and `subset`, and its score is the mean of the subsets. Override a method for each thing that differs.
    """

    name = "pairs"  # what `--data`, `--benchmark` and `results.json` call it
    title = "Preference pairs"
    repo_id = revision = split = ""  # its data set on the hub
    files: ClassVar[list[str]] = []
    """Its files in that repository. Without them, the repository is listed for `data/SPLIT-*`."""
    subsets: ClassVar[dict[str, int]] = {}
    """Each subset's number of rows. Rows that use these names are recognised as this benchmark's."""
    common_names: ClassVar[set[str]] = set()
    """Subsets with names that anyone's data may have, which alone do not identify it."""
    needs_every_name_known = False
    """Whether a single subset that it does not have shows the rows to be someone else's."""
    sections: ClassVar[dict[str, Sequence[str]]] = {}  # the headings under which the reports group the subsets
    columns: ClassVar[set[str]] = {"prompt", "chosen", "rejected"}
    subset_column = "subset"
    tie_rule = "A tie counts as wrong."
    styles: ClassVar[Sequence[str]] = ()
    """What each of a side's responses is, where every pairing of them is scored."""
    sections_note = ""
    published: ClassVar[dict[str, tuple[float, ...]]] = {}
    """Other people's scores in per cent, overall and then by section. `published_note` says whose they are."""
    published_note = ""

    def download(self) -> list[Path]:
        return hub_files(self.repo_id, self.files or [f"data/{self.split}-*"], self.revision or None)

    def recognises(self, names: set[str | None]) -> bool:
        """Whether rows with these subsets are this benchmark's: one of the names is its own, or all are there."""
        if self.needs_every_name_known and not names <= self.subsets.keys():
            return False
        distinctive = self.subsets.keys() - self.common_names
        return bool(names & distinctive) or names == self.subsets.keys()

    def prior_sets(self, items: Sequence[Item]) -> list[Item]:
        """Return the rows that `--prior-sets` adds to `items`."""
        raise UserError("--prior-sets adds to RewardBench 1's four sections, and this data is not those. Leave it out.")

    def read(self, files: Iterable[Path | MemoryTable], subset: str | None = None) -> list[Item]:
        """Return every row with its exact text. The cleaning that `prep` does would change the benchmark."""
        rows = enumerate(row for file in files for row in read_rows(file))
        return [self.read_row(row, cell_text(row, "id") or str(n), subset or self.subset_of(row)) for n, row in rows]

    def subset_of(self, row: Row) -> str | None:
        """Return the row's subset. Scores of a benchmark may name it in `subset`, whatever the published column is."""
        column = self.subset_column if row.has(self.subset_column) else "subset"
        return cell_text(row, column)

    def read_row(self, row: Row, row_id: str, subset: str | None) -> Item:
        prompt = with_system(row, exact_messages(row, "prompt", required(row, "prompt"), "user"))
        chosen, rejected = (self.read_responses(row, side) for side in ("chosen", "rejected"))
        extras: dict[str, Any] = {"strength": row.number("strength"), "justification": row.text("justification")}
        return Item(row_id, row.where, prompt, chosen, rejected, subset, tools=tools_of(row), **extras)

    def read_responses(self, row: Row, column: str) -> list[Messages]:
        return [exact_messages(row, column, required(row, column), "assistant")]

    def check(self, rows: Sequence[Item]) -> None:
        """Refuse a row that does not belong, since the score would not be the benchmark's."""
        seen: dict[tuple[str | None, ...], Item] = {}
        for row in rows:
            if self.subsets and row.subset not in self.subsets:
                raise UserError(
                    f"{row.where}: `{self.subset_column}` is {row.subset!r}, which {self.title} does not have. Correct "
                    f"it, or for your own data pass --benchmark none.{suggestion(row.subset or '', self.subsets)}"
                )
            self.check_row(row)
            if self.subsets and (first := seen.setdefault((row.subset, row.id, row.digest), row)) is not row:
                raise UserError(f"{row.where} repeats {first.where} (`id` {row.id!r} in {row.subset}). Remove one.")

    def check_row(self, row: Item) -> None:
        if len(row.chosen) + len(row.rejected) > 2:
            raise wrong_sides(row, "Give one on each side, or name the rows' benchmark with --benchmark.")

    def unit_of(self, row: Item) -> str | None:
        """Return a name that rows share if they are sampled and scored together, or else None."""
        return None

    def missing(self, rows: Sequence[Scored], expected: Mapping[str, int] | None = None) -> list[str]:
        """Say how the rows fall short of the complete benchmark."""
        counts = Counter(row.subset for row in rows)
        sizes = (expected or self.subsets).items()
        return [f"{name} has {counts[name]} of {size} rows" for name, size in sizes if counts[name] != size]

    def row_score(self, row: Scored) -> float:
        """Return what the row earns, from 0 to 1."""
        return row.score_for(row.gap)

    def subset_scores(self, rows: Sequence[Scored]) -> dict[str, Strata]:
        groups = group_rows(rows, lambda row: row.subset)
        return {name: mean_over(groups[name], self.row_score) for name in self.subsets or groups if name in groups}

    def leaderboard(self, subsets: dict[str, Strata], rows: Sequence[Scored]) -> dict[Key, Strata]:
        """Return the overall score and any sections of a complete evaluation. By default, the subsets' mean."""
        return {("overall",): weighted((1, subsets[name]) for name in self.subsets)} if self.subsets else {}

    def partial_scores(self, rows: Sequence[Scored]) -> dict[Key, Strata]:
        """Return what a partial evaluation shows in place of the leaderboard's scores."""
        return {}

    def extra_metrics(self, estimates: dict[Key, Estimate]) -> dict[Key, Estimate]:
        """Return the metrics that follow from the others."""
        return {}

    def suits_a_judge(self, item: Item) -> bool:
        """Whether judgements of pairs of the row's responses are enough to score it."""
        return True

    def chance(self, subset: str) -> float | None:
        """Return the score of random rewards, which the report marks."""
        return 0.5


class BinaryLabels(Benchmark):
    """The user's own yes or no on single responses."""

    name = "verdicts"
    title = "Binary labels"
    tie_rule = "A reward above 0 counts as a yes. AUC is how often a yes has a higher reward than a no."


class Ratings(Benchmark):
    """The user's own ratings of single responses."""

    name = "ratings"
    title = "Ratings"
    tie_rule = "Two responses with different ratings are ordered rightly if the higher has the higher prediction."


def wrong_sides(row: Item, fix: str) -> UserError:
    return UserError(f"{row.where}: it has {len(row.chosen)} chosen and {len(row.rejected)} rejected. {fix}")


def exact_messages(row: Row, column: str, value: Any, role: str) -> Messages:
    """Return a list of messages as it is, and text as one message that is never split or trimmed."""
    if isinstance(value, list):
        return as_messages(value, role, row.at(column))
    if not isinstance(value, str | int | float):  # a spreadsheet stores the answer 42 as a number
        raise row.invalid(column, f"{shown(value)} is not text. Restore the benchmark's own text.")
    return [{"role": role, "content": str(value)}]
