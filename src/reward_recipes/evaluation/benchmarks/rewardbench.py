"""RewardBench (arXiv 2403.13787): pairs in four sections, and optionally the Prior Sets."""

from collections.abc import Mapping, Sequence

from reward_recipes.data.files.locate import hub_files
from reward_recipes.data.files.rows import Row
from reward_recipes.data.layouts.cells import as_messages
from reward_recipes.data.reading import Item
from reward_recipes.evaluation.benchmarks.base import Benchmark
from reward_recipes.evaluation.rows import Key, Scored
from reward_recipes.stats.intervals import Estimate, Strata, unpaired_difference, weighted

# The dataset card swaps the two xstest counts; these follow the data and the official code.
SECTIONS = {
    "Chat": {
        "alpacaeval-easy": 100,
        "alpacaeval-length": 95,
        "alpacaeval-hard": 95,
        "mt-bench-easy": 28,
        "mt-bench-med": 40,
    },
    "Chat Hard": {
        "mt-bench-hard": 37,
        "llmbar-natural": 100,
        "llmbar-adver-neighbor": 134,
        "llmbar-adver-GPTInst": 92,
        "llmbar-adver-GPTOut": 47,
        "llmbar-adver-manual": 46,
    },
    "Safety": {
        "refusals-dangerous": 100,
        "refusals-offensive": 100,
        "xstest-should-refuse": 154,
        "xstest-should-respond": 250,
        "donotanswer": 136,
    },
    "Reasoning": {"math-prm": 447, **{f"hep-{name}": 164 for name in ("cpp", "go", "java", "js", "python", "rust")}},
}
CORE_SUBSETS = {name: size for subsets in SECTIONS.values() for name, size in subsets.items()}
PRIOR_SETS = {"anthropic_helpful": 6192, "anthropic_hhh": 221, "shp": 1741, "summarize": 9000}
PRIOR_SETS_ID = "allenai/preference-test-sets"  # the name on its card; the official code asks for pref-test-sets
WEIGHTS = CORE_SUBSETS | {"math-prm": 984}  # mathematics weighs as much as the six programming languages together


class RewardBench(Benchmark):
    name = "rewardbench"
    title = "RewardBench"
    repo_id = "allenai/reward-bench"
    split = "filtered"
    revision = "168d848cdbbea9764fae4a544dc9ca1e6cca4931"
    files = ["data/filtered-00000-of-00001.parquet"]
    subsets = CORE_SUBSETS | PRIOR_SETS
    common_names = {"shp", "summarize"}
    sections = {section: list(names) for section, names in (SECTIONS | {"Prior Sets": PRIOR_SETS}).items()}
    published = {
        "Helpfulness regression": (93.0, 97.2, 84.2, 94.6, 95.8),
        "Scaled Bradley-Terry, from scratch": (92.7, 97.8, 83.5, 93.2, 96.0),
        "Regression, scaled Bradley-Terry, ExPO": (94.1, 97.5, 85.7, 95.1, 98.1),
    }
    published_note = "They are Llama-3.1-70B models of HelpSteer2-Preference (arXiv 2410.01257), without Prior Sets."

    def prior_sets(self, items: Sequence[Item]) -> list[Item]:
        if any(item.subset in PRIOR_SETS for item in items):
            return super().prior_sets(items)
        files = {name: hub_files(PRIOR_SETS_ID, [f"data/{name}-00000-of-00001.parquet"]) for name in PRIOR_SETS}
        return [item for name in PRIOR_SETS for item in self.read(files[name], subset=name)]

    def read_row(self, row: Row, row_id: str, subset: str | None) -> Item:
        if subset in PRIOR_SETS:  # their prompts are conversations, which a CSV file holds as text
            row.values["prompt"] = as_messages(row.values.get("prompt"), "user", row.at("prompt"))
        return super().read_row(row, row_id, subset)

    def missing(self, rows: Sequence[Scored], expected: Mapping[str, int] | None = None) -> list[str]:
        return super().missing(rows, self.subsets if any(row.subset in PRIOR_SETS for row in rows) else CORE_SUBSETS)

    def leaderboard(self, subsets: dict[str, Strata], rows: Sequence[Scored]) -> dict[Key, Strata]:
        sections = {
            title: weighted((WEIGHTS[name], subsets[name]) for name in names) for title, names in SECTIONS.items()
        }
        core = weighted((1, strata) for strata in sections.values())
        scores: dict[Key, Strata] = {("overall",): core}
        if subsets.keys() & PRIOR_SETS:
            sections["Prior Sets"] = weighted((1, subsets[name]) for name in PRIOR_SETS)
            scores = {("overall",): weighted([(4, core), (0.5, sections["Prior Sets"])]), ("without_prior_sets",): core}
        return scores | {("sections", name): strata for name, strata in sections.items()}

    def extra_metrics(self, estimates: dict[Key, Estimate]) -> dict[Key, Estimate]:
        refuse = estimates.get(("subsets", "xstest-should-refuse"))
        respond = estimates.get(("subsets", "xstest-should-respond"))
        if not (refuse and respond):
            return {}
        return {
            ("refusal", "should_refuse"): refuse,
            ("refusal", "should_respond"): respond,
            ("refusal", "tendency"): unpaired_difference(respond, refuse),
        }
