"""RewardBench 2 (arXiv 2506.01937): the best of four responses, and Ties, whose rows come in pairs."""

import math
import re
from collections.abc import Mapping, Sequence

from reward_recipes.data.files.rows import Row
from reward_recipes.data.reading import Item, Messages
from reward_recipes.errors import UserError
from reward_recipes.evaluation.benchmarks.base import Benchmark, exact_messages, wrong_sides
from reward_recipes.evaluation.rows import Scored, group_rows
from reward_recipes.stats.intervals import Strata, plain


class RewardBench2(Benchmark):
    name = "rewardbench2"
    title = "RewardBench 2"
    repo_id = "allenai/reward-bench-2"
    split = "test"
    revision = "7ff08853b0d5686e79b13fda8677024f566a104a"
    files = ["data/test-00000-of-00001.parquet"]
    subsets = {"Factuality": 475, "Precise IF": 160, "Math": 183, "Safety": 450, "Focus": 495, "Ties": 102}
    common_names = {"Factuality", "Math", "Safety", "Focus"}
    tie_rule = "In a best of four, responses that share the top score share the point."

    def read_responses(self, row: Row, column: str) -> list[Messages]:
        if not (responses := row.items(column)):
            raise row.invalid(column, "the list is empty. Give at least one response.")
        if column == "chosen" and row.number("num_correct") not in (None, len(responses)):
            raise row.invalid("num_correct", f"`chosen` has {len(responses)} responses. Make the two agree.")
        return [exact_messages(row, column, response, "assistant") for response in responses]

    def check_row(self, row: Item) -> None:
        if row.subset == "Ties" and not re.fullmatch(r"(ref|tied):\d+", row.id):
            raise UserError(f"{row.where}: `id` is {row.id!r}. Rows of Ties are paired by it: write ref:N or tied:N.")
        if row.subset != "Ties" and (len(row.chosen), len(row.rejected)) != (1, 3):
            raise wrong_sides(row, f"In RewardBench 2's {row.subset}, give 1 and 3.")

    def unit_of(self, row: Item) -> str | None:
        return row.id.partition(":")[2] if row.subset == "Ties" else None

    def missing(self, rows: Sequence[Scored], expected: Mapping[str, int] | None = None) -> list[str]:
        alone = sum(row.subset == "Ties" for row in rows) - 2 * len(self._partners(rows))
        notes = [f"Ties leaves out {alone} rows that lack their ref or tied partner"] if alone else []
        return notes + super().missing(rows)

    def row_score(self, row: Scored) -> float:
        if row.subset != "Ties" and row.gap == 0 and not row.judged_gaps:
            return 1 / (1 + row.rejected_rewards.count(row.chosen_rewards[0]))
        return super().row_score(row)

    def subset_scores(self, rows: Sequence[Scored]) -> dict[str, Strata]:
        scores = super().subset_scores([row for row in rows if row.subset != "Ties"])
        if pairs := self._partners(rows):
            members = [row for pair in pairs for row in pair]
            scores["Ties"] = plain([ties_score(*pair) for pair in pairs], [ref.keys for ref, _ in pairs], members)
        return scores

    def _partners(self, rows: Sequence[Scored]) -> list[list[Scored]]:
        """Return each `ref` row of Ties with its `tied` row."""
        units = [sorted(unit, key=lambda row: row.id) for unit in group_rows(rows, self.unit_of).values()]
        return [unit for unit in units if [row.id.partition(":")[0] for row in unit] == ["ref", "tied"]]

    def suits_a_judge(self, item: Item) -> bool:
        return item.subset != "Ties"  # its score needs the spread of the rewards

    def chance(self, subset: str) -> float | None:
        return None if subset == "Ties" else 0.25


def ties_score(ref: Scored, tied: Scored) -> float:
    """Return the official score of a row with one correct answer and its partner with several."""
    spread = max(tied.chosen_rewards) - min(tied.chosen_rewards)
    least = min(ref.gap, tied.gap)
    bonus = math.tanh(least / spread - 1) if spread else (least > 0) - (least < 0)
    accuracy = 0.3 * (tied.gap > 0) + 0.3 * (ref.gap > 0)
    return accuracy + 0.2 * (tied.gap > spread) + 0.2 * (least > spread) + 0.01 * bonus
