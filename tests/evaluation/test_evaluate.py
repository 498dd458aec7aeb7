"""`evaluate` with a scorer whose rewards are known: the sources, sampling, sharing out and carrying on."""

import gzip
import json
from collections import Counter

import pytest
from datasets import Dataset, DatasetDict
from pandas import DataFrame
from pyarrow import Table
from pyarrow.parquet import write_table

from reward_recipes import prepare
from reward_recipes.errors import UserError
from reward_recipes.evaluation import evaluate, report, sources
from reward_recipes.evaluation.benchmarks.rewardbench import CORE_SUBSETS, PRIOR_SETS, PRIOR_SETS_ID, RewardBench
from reward_recipes.evaluation.job import chunks_of_rank
from reward_recipes.scoring import chunks
from reward_recipes.scoring.protocols import Score


class LongerIsBetter:
    def __init__(self, fingerprint="one", stop_after=None):
        self.fingerprint, self.stop_after, self.seen = fingerprint, stop_after, []

    def score_in_detail(self, conversations, tools=None, **_):
        if self.stop_after is not None and len(self.seen) >= self.stop_after:
            raise KeyboardInterrupt
        replies = [conversation[-1]["content"] for conversation in conversations]
        if "refused" in replies:
            raise UserError("The template refuses this.")
        self.seen += conversations
        return [Score(float("nan" if reply == "nan" else len(reply)), len(reply), len(reply) > 50) for reply in replies]

    def describe(self):
        return {"model": "longer", "fingerprint": self.fingerprint, "max_length": 50}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_, **__: "")
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def row(id, subset="hep-go", chosen="long answer", rejected="short"):
    return {"id": id, "subset": subset, "prompt": f"Question {id}", "chosen": chosen, "rejected": rejected}


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data.jsonl", [row(n, chosen="x" * n) for n in range(1, 13)])


def test_benchmark_rows_are_all_kept_with_their_exact_text(tmp_path):
    rows = [row(0, chosen=" spaced \n"), row(1, chosen=""), row(2, chosen="short"), row(3, chosen="x" * 51)]
    rows[0]["prompt"] = "Hello\n<extra_id_1>Assistant\nnot a turn "
    scorer = LongerIsBetter()
    results = evaluate(scorer, write(tmp_path / "data.jsonl", rows), tmp_path / "out")
    assert (results["rows"], results["accuracy"], results["ties"], results["truncated_rows"]) == (4, 0.5, 0.25, 1)
    assert [
        {"role": "user", "content": rows[0]["prompt"]},
        {"role": "assistant", "content": " spaced \n"},
    ] in scorer.seen


@pytest.mark.parametrize("subset", ["hep-go", "mine"])
def test_data_in_memory_gives_the_results_of_its_file(tmp_path, subset):
    rows = [row(n, subset, chosen="x" * n) for n in range(1, 13)]
    expected = evaluate(LongerIsBetter(), write(tmp_path / "data.jsonl", rows), tmp_path / "file")
    splits = DatasetDict(train=Dataset.from_list(rows[:2]), validation=Dataset.from_list(rows))
    for number, data in enumerate([rows, Dataset.from_list(rows), DataFrame(rows), *[splits] * (subset == "mine")]):
        results = evaluate(LongerIsBetter(), data, tmp_path / str(number))
        assert results["data"]["fingerprint"] == expected["data"]["fingerprint"]
        assert (results["benchmark"], results["intervals"]) == (expected["benchmark"], expected["intervals"])
    prepared = prepare(rows, tmp_path / "prepared")
    assert evaluate(LongerIsBetter(), prepared, tmp_path / "out")["data"]["source"] == str(tmp_path / "prepared")
    with pytest.raises(UserError, match="the list, row 1"):
        evaluate(LongerIsBetter(), [row(0), row(1, chosen=None)], tmp_path / "bad")


def test_version_2_is_recognised_and_a_sample_keeps_ties_in_pairs(tmp_path):
    rows = [row(str(n), "Math", ["aaa"], ["a", "bb", "ccc"]) for n in range(5)]
    rows += [row(f"{kind}:{n}", "Ties", ["aaa", "bbb"], ["a"]) for kind in ("ref", "tied") for n in range(5)]
    results = evaluate(LongerIsBetter(), write(tmp_path / "data.jsonl", rows), tmp_path / "out", limit=6)
    assert (results["benchmark"], results["rows"], results["partial"]) == ("rewardbench2", 6, True)
    assert results["subsets"] == pytest.approx({"Math": 0.5, "Ties": 1.01})
    assert results["counts"]["subsets"] == {"Math": 2, "Ties": 2}


@pytest.mark.parametrize(
    "change", [{"system": "Be brief."}, {"rejected": '[{"role": "assistant", "content": "short"}]'}]
)
def test_pairs_that_borrow_a_benchmarks_subset_name_are_read_as_pairs(tmp_path, change):
    (item,) = sources.load_items(str(write(tmp_path / "data.jsonl", [row(0, "summarize") | change]))).items
    assert (len(item.prompt), item.rejected[0][0]["content"]) == (1 + ("system" in change), "short")


def test_a_sample_is_spread_over_the_subsets_whatever_the_order(tmp_path):
    rows = [row(n, name) for name in CORE_SUBSETS for n in range(5)]
    samples = [
        sources.sample(RewardBench(), sources.load_items(str(write(tmp_path / "data.jsonl", ordered))).items, 46)
        for ordered in (rows, rows[::-1])
    ]
    assert Counter(item.subset for item in samples[0]) == dict.fromkeys(CORE_SUBSETS, 2)
    assert {(item.subset, item.id) for item in samples[0]} == {(item.subset, item.id) for item in samples[1]}


def test_the_longer_answer_baseline_on_real_pairs(real_data, tmp_path):
    path = real_data / "helpsteer2/validation_pairs_413.jsonl.gz"
    pairs = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    results = evaluate(LongerIsBetter(), path, tmp_path / "out")
    assert results["accuracy"] == sum(len(pair["chosen"]) > len(pair["rejected"]) for pair in pairs) / 413
    assert results["length_bias"] == {
        "chosen_shorter": 0,
        "chosen_longer": 1,
        "longer_answer_baseline": results["accuracy"] + results["ties"] / 2,
    }


def test_strengths_are_kept_and_dropped_rows_are_counted(tmp_path):
    rows = [
        {"prompt": f"Q{n}", "response_1": "short", "response_2": "the longer", "preference_strength": strength}
        for n, strength in enumerate([-3, 0, 1, 1, -1])
    ]
    results = evaluate(LongerIsBetter(), write(tmp_path / "data.jsonl", rows), tmp_path / "out")
    assert results["by_strength"] == {"1": 2 / 3, "3": 0}
    assert sum(results["data"]["dropped"].values()) == 1


def test_an_interrupted_run_resumes_and_mixes_nothing(data, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        evaluate(LongerIsBetter(stop_after=16), data, out)
    assert [path.name for path in out.iterdir()] == [".unfinished"]
    with pytest.raises(UserError, match="another `fingerprint`"):
        evaluate(LongerIsBetter("two"), data, out)
    with pytest.raises(UserError, match="another `data`"):
        evaluate(LongerIsBetter(), data, out, limit=11)

    next((out / ".unfinished").glob("rows-*")).write_text("")
    scorer = LongerIsBetter()
    assert evaluate(scorer, data, out) == evaluate(LongerIsBetter(), data, tmp_path / "unbroken")
    assert len(scorer.seen) == 16
    assert (out / "scores.jsonl").read_text() == (tmp_path / "unbroken/scores.jsonl").read_text()
    assert not (out / ".unfinished").exists()


def test_overwrite_discards_another_models_progress(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(LongerIsBetter(stop_after=16), data, tmp_path / "out")
    scorer = LongerIsBetter("two")
    evaluate(scorer, data, tmp_path / "out", overwrite=True)
    assert len(scorer.seen) == 24


def test_a_run_that_scored_nothing_blocks_no_other(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(LongerIsBetter(stop_after=0), data, tmp_path / "out")
    assert evaluate(LongerIsBetter("two"), data, tmp_path / "out")["rows"] == 12


def test_reuse_keeps_only_the_same_evaluation(data, tmp_path):
    out = tmp_path / "out"
    first = evaluate(LongerIsBetter(), data, out, reuse=True)
    assert evaluate(LongerIsBetter(stop_after=0), data, out, reuse=True, overwrite=True) == first
    with pytest.raises(UserError, match="another `fingerprint`"):
        evaluate(LongerIsBetter("two"), data, out, reuse=True)
    assert evaluate(LongerIsBetter("two"), data, out, reuse=True, overwrite=True)["model"]["fingerprint"] == "two"


@pytest.mark.parametrize(("reply", "words"), [("nan", "--dtype float32"), ("refused", "refuses"), (None, "`chosen`")])
def test_the_row_at_fault_is_named(tmp_path, reply, words):
    with pytest.raises(UserError, match=f"data.jsonl, row 2.*{words}"):
        evaluate(LongerIsBetter(), write(tmp_path / "data.jsonl", [row(0), row(1, chosen=reply)]), tmp_path / "out")


def test_ranks_get_every_row_once_and_even_work():
    tasks = [chunks.Task(n, [[{"role": "user", "content": "x" * (40_000 // (1 + n // 4))}]]) for n in range(600)]
    shares = [list(chunks_of_rank(tasks, index, 3)) for index in range(3)]
    keys = [[task.key for task in chunk] for share in shares for chunk in share]
    assert sorted(keys) == sorted([task.key for task in chunk] for chunk in chunks_of_rank(tasks, 0, 1))
    assert sorted(key for chunk in keys for key in chunk) == list(range(600))
    loads = [sum(task.characters for chunk in share for task in chunk) for share in shares]
    assert max(loads) < 1.01 * min(loads)


def test_the_hubs_layout_with_prior_sets(tmp_path, hub):
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    prior = {name: [row(0, "a finer label") | {"prompt": turns}] for name in [*PRIOR_SETS, "pku_safer"]}
    layout = {"allenai/reward-bench": {"filtered": [row(0)], "raw": [row(0), row(1)]}, PRIOR_SETS_ID: prior}
    for repository, splits in layout.items():
        (hub.root / repository / "data").mkdir(parents=True)
        for split, rows in splits.items():
            write_table(Table.from_pylist(rows), hub.root / repository / f"data/{split}-00000-of-00001.parquet")

    scorer = LongerIsBetter()
    results = evaluate(scorer, "rewardbench", tmp_path / "out", prior_sets=True)
    assert results["counts"]["subsets"] == dict.fromkeys(["hep-go", *PRIOR_SETS], 1)
    assert scorer.seen.count([*turns, {"role": "assistant", "content": "long answer"}]) == 4
    assert len(sources.load_items(str(hub.root / "allenai/reward-bench")).items) == 1
    hub.go_down()
    assert evaluate(scorer, "rewardbench", tmp_path / "cached", prior_sets=True) == results
    with pytest.raises(UserError, match="--prior-sets"):
        evaluate(scorer, write(tmp_path / "own.jsonl", [row(0, "mine")]), tmp_path / "own", prior_sets=True)
    with pytest.raises(UserError, match="Did you mean `rewardbench2`"):
        sources.load_items("reward-bench-2")
