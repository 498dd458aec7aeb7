"""RM-Bench (arXiv 2410.16184): a right and a subtly wrong answer, each in three styles, from concise to Markdown."""

from collections.abc import Sequence

from reward_recipes.data.files.rows import Row
from reward_recipes.data.reading import Item, Messages
from reward_recipes.evaluation.benchmarks.base import Benchmark, exact_messages, wrong_sides
from reward_recipes.evaluation.rows import Key, Scored, mean_over
from reward_recipes.stats.intervals import Strata, weighted

DOMAINS = ("chat", "math", "code", "safety")
# Each difficulty's places in a row's gaps, a 3 × 3 table of chosen against rejected styles, read row by row.
LEVELS = {"easy": [3, 6, 7], "normal": [0, 4, 8], "hard": [1, 2, 5]}


class RmBench(Benchmark):
    name = "rmbench"
    title = "RM-Bench"
    repo_id = "THU-KEG/RM-Bench"
    split = "train"
    files = ["total_dataset.json"]
    subsets = {"chat": 129, "math": 529, "code": 228, "safety-refuse": 284, "safety-response": 157}
    common_names = {"chat", "math", "code"}
    needs_every_name_known = True
    columns = {"prompt", "chosen", "rejected", "domain"}
    subset_column = "domain"
    tie_rule = "Each row earns the share of its nine pairs of styles that it gets right. A tie counts as wrong."
    styles = ("concise", "detailed", "detailed, in Markdown")
    sections_note = (
        "Each answer comes in three styles: concise, detailed, and detailed in Markdown. A pairing is easy if the "
        "right answer has the richer style, normal if both have the same, and hard if the wrong one's is richer."
    )
    published = {"Llama 3.1 70B, HelpSteer2, three stages": (70.7,), "Llama 3.3 70B, HelpSteer3": (79.9,)}
    published_note = "They are from NVIDIA's model cards."

    def read_responses(self, row: Row, column: str) -> list[Messages]:
        return [exact_messages(row, column, response, "assistant") for response in row.items(column)]

    def check_row(self, row: Item) -> None:
        if (len(row.chosen), len(row.rejected)) != (3, 3):
            raise wrong_sides(row, "Give RM-Bench's three styles on each side, concise first.")

    def row_score(self, row: Scored) -> float:
        return row.share_right()

    def subset_scores(self, rows: Sequence[Scored]) -> dict[str, Strata]:
        return {domain: mean_over(members, self.row_score) for domain, members in _by_domain(rows).items()}

    def leaderboard(self, subsets: dict[str, Strata], rows: Sequence[Scored]) -> dict[Key, Strata]:
        return {("overall",): weighted((1, strata) for strata in subsets.values())} | _by_style(rows, "sections")

    def partial_scores(self, rows: Sequence[Scored]) -> dict[Key, Strata]:
        return _by_style(rows, "by_style")


def _by_domain(rows: Sequence[Scored]) -> dict[str, list[Scored]]:
    """The two parts of safety are pooled."""
    domains = {domain: [row for row in rows if str(row.subset).startswith(domain)] for domain in DOMAINS}
    return {domain: members for domain, members in domains.items() if members}


def _by_style(rows: Sequence[Scored], table: str) -> dict[Key, Strata]:
    scores: dict[Key, Strata] = {}
    for level, pairings in LEVELS.items():
        domains = _by_domain([row.only(pairings) for row in rows]).values()
        scores[table, level] = weighted((1, mean_over(members, Scored.share_right)) for members in domains)
    return scores
