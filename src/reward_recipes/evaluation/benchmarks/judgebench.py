"""JudgeBench (arXiv 2410.12784): a correct and an incorrect answer of GPT-4o to each of 350 hard questions."""

from collections.abc import Sequence

from reward_recipes.data.files.rows import Row
from reward_recipes.data.reading import Item
from reward_recipes.evaluation.benchmarks.base import Benchmark, exact_messages
from reward_recipes.evaluation.rows import Key, Scored, cell_text, mean_over, required
from reward_recipes.stats.intervals import Strata

_MMLU_FIELDS = (
    *("biology", "business", "chemistry", "computer science", "economics", "engineering", "health", "history"),
    *("law", "math", "other", "philosophy", "physics", "psychology"),
)
SECTIONS = {
    "knowledge": {f"mmlu-pro-{field}": 11 for field in _MMLU_FIELDS},
    "reasoning": {"livebench-reasoning": 98},
    "math": {"livebench-math": 56},
    "coding": {"livecodebench": 42},
}
WINNER_FIRST = {"A>B": ("response_a", "response_b"), "B>A": ("response_b", "response_a")}


class JudgeBench(Benchmark):
    name = "judgebench"
    title = "JudgeBench"
    repo_id = "ScalerLab/JudgeBench"
    split = "gpt"
    revision = "57dd5e0b9817d07f05ec8f45a91b2ce1e310e308"
    files = ["data/gpt-00000-of-00001.jsonl"]
    subsets = {name: size for subsets in SECTIONS.values() for name, size in subsets.items()}
    common_names = {"livebench-reasoning", "livebench-math", "livecodebench"}
    needs_every_name_known = True
    sections = {section: list(names) for section, names in SECTIONS.items()}
    columns = {"question", "response_a", "response_b", "label", "source"}
    subset_column = "source"
    published = {"Llama 3.1 70B, HelpSteer2, three stages": (66.9,), "Llama 3.3 70B, HelpSteer3": (73.7,)}
    published_note = "They are from NVIDIA's model cards."

    def read_row(self, row: Row, row_id: str, subset: str | None) -> Item:
        if not (sides := WINNER_FIRST.get((cell_text(row, "label") or "").upper().replace(" ", ""))):
            raise row.invalid("label", "it is neither A>B nor B>A. Restore the benchmark's own label.")
        prompt = exact_messages(row, "question", required(row, "question"), "user")
        chosen, rejected = (self.read_responses(row, side) for side in sides)
        return Item(cell_text(row, "pair_id") or row_id, row.where, prompt, chosen, rejected, subset=subset)

    def leaderboard(self, subsets: dict[str, Strata], rows: Sequence[Scored]) -> dict[Key, Strata]:
        return {("overall",): mean_over(rows, self.row_score)} | {
            ("sections", section): mean_over((row for row in rows if row.subset in names), self.row_score)
            for section, names in SECTIONS.items()
        }
