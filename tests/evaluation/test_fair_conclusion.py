"""A conclusion rests on unseen rows, a fair baseline, and an interval that knows which rows belong together."""

import json
import random
import shutil
from itertools import combinations

import pytest
from runs import ADAM, read_lines, write_rows
from tiny import chat

from reward_recipes import UserError, compare, evaluate
from reward_recipes.data.prepared import load_split
from reward_recipes.data.trained_on import TRAINED_ON, read_trained_on, write_trained_on
from reward_recipes.evaluation import evaluate_scored, report
from reward_recipes.evaluation.benchmarks.rewardbench import CORE_SUBSETS


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_, **__: "")


@pytest.fixture
def scored(tmp_path):
    return lambda rows, name="out", **more: evaluate_scored(
        write_rows(tmp_path / f"{name}.jsonl", rows), tmp_path / name, **more
    )


@pytest.mark.parametrize("has_hashes", [True, False])
def test_rows_that_a_run_was_trained_on_are_counted_and_left_out(tmp_path, cli, train, prepared, has_hashes):
    run, pairs = train(**ADAM), prepared / "pairs"
    if not has_hashes:  # as release 51d7d28 left it
        (run / TRAINED_ON).unlink()
    seen = evaluate(run, pairs, tmp_path / "seen", split="train")
    assert (seen["trained_on_rows"], "against_length" in seen) == (9, False) and "No conclusion" in seen["conclusion"]

    both, unseen = evaluate(run, prepared / "pairs.jsonl", tmp_path / "both"), evaluate(run, pairs, tmp_path / "unseen")
    assert (both["rows"], both["trained_on_rows"], unseen["trained_on_rows"]) == (18, 9, 0)
    assert (both["accuracy"], both["against_length"]) == (unseen["accuracy"], unseen["against_length"])
    assert both["trained_on_accuracy"] == seen["accuracy"]

    assert "trained on 9 of them" in cli("score", run, prepared / "pairs.jsonl", "--out", tmp_path / "scored.jsonl")
    from_scores = evaluate_scored(tmp_path / "scored.jsonl", tmp_path / "from_scores")
    assert (from_scores["conclusion"], from_scores["trained_on_rows"]) == (both["conclusion"], 9)
    assert "9 rows are left out" in cli("compare", tmp_path / "both", tmp_path / "from_scores")


def test_a_run_whose_data_is_gone_says_that_it_cannot_tell(tmp_path, train, prepared):
    run = train(dataset=shutil.copytree(prepared / "pairs", tmp_path / "pairs"))
    (run / TRAINED_ON).unlink()
    (tmp_path / "pairs").rename(tmp_path / "moved")
    assert "cannot be left out" in evaluate(run, prepared / "pairs.jsonl", tmp_path / "a")["notes"][0]
    assert evaluate(run, tmp_path / "moved", tmp_path / "b", split="all")["trained_on_rows"] == 9


def test_hashes_are_inherited_and_ignore_case_and_spacing(tmp_path, prepared):
    first, second, *_ = load_split(prepared / "pairs", "train")
    write_trained_on(tmp_path / "one", [first])
    write_trained_on(tmp_path / "two", [second], inherited_from=[tmp_path / "one", tmp_path / "foreign"])
    trained_on = read_trained_on(tmp_path / "two" / "checkpoint-3")
    question, answer = first["prompt"][0]["content"], first["rejected"][0]["content"]
    assert chat(question.upper(), f" {answer}\n") in trained_on and second["prompt"] + second["chosen"] in trained_on
    assert chat(question, "Another answer") not in trained_on and chat("Another question", answer) not in trained_on


def test_a_reward_of_length_never_beats_length(scored):
    draw = random.Random(0)
    lengths = [
        (name, n, draw.randint(1, 3), draw.randint(1, 3)) for name, size in CORE_SUBSETS.items() for n in range(size)
    ]
    rows = [
        {"id": n, "subset": name, "chosen_length": a, "rejected_length": b}
        | {"chosen_score": -a / 100, "rejected_score": -b / 100}
        for name, n, a, b in lengths
    ]
    length = scored(rows)["against_length"]
    assert length["baseline"] >= 0.5 and length["interval"][1] < 0
    # A third of the rows have equal lengths, and get a coin's verdict here.
    coins = [row | {"chosen_score": row["chosen_score"] + (-1) ** row["id"] * 1e-6} for row in rows]
    assert "not shown to beat length" in scored(coins, "coins")["conclusion"]


def test_the_baseline_is_never_under_chance(scored):
    """The chosen response is neither the longest of the four nor the shortest, so both rules always lose."""
    sides = {"subset": "Math", "chosen_length": [2], "rejected_length": [1, 3, 4], "rejected_score": [0, 0, 0]}
    rows = [sides | {"id": n, "chosen_score": [1 if n % 4 == 0 else -1]} for n in range(100)]
    length = scored(rows, benchmark="rewardbench2")["against_length"]
    assert (length["baseline"], length["rule"], length["difference"]) == (0.25, "chance", 0)


def test_the_pairs_of_a_ranking_count_as_one_cluster(scored, tmp_path):
    def rankings(is_right):
        return [
            {
                "prompt": f"Q{p}",
                "chosen": f"{p} {a}",
                "rejected": f"{p} {b}",
                "chosen_score": is_right(p),
                "rejected_score": 0.5,
            }
            for p in range(10)
            for a, b in combinations(range(8), 2)
        ]

    low, high = scored(rankings(lambda p: int(p < 7)), "a")["intervals"]["accuracy"]
    assert low < 0.45 and high > 0.88  # 280 independent rows would give 0.64 to 0.75
    scored(rankings(lambda p: int(p < 8)), "b")
    assert compare([tmp_path / "a", tmp_path / "b"])["best"] is None
    textless = [
        {"prompt_id": row["prompt"], "chosen_score": row["chosen_score"], "rejected_score": 0.5}
        for row in rankings(lambda p: int(p < 7))
    ]
    assert scored(textless, "c")["intervals"]["accuracy"] == pytest.approx([low, high])
    assert scored(read_lines(tmp_path / "c/scores.jsonl"), "d")["intervals"]["accuracy"] == pytest.approx([low, high])


@pytest.mark.parametrize(
    "columns",
    [
        lambda name, n: {},
        lambda name, n: {"id": n, "prompt": f"{name} {n}", "chosen": "Yes", "rejected": "No"},
        lambda name, n: {"id": n, "chosen_length": len(name), "rejected_length": n},
    ],
)
def test_compare_refuses_scores_of_different_data_and_equal_size(scored, tmp_path, columns):
    for name, score in (("one", -1), ("another", 1)):
        scored([{"chosen_score": score, "rejected_score": 0} | columns(name, n) for n in range(30)], name)
    with pytest.raises(UserError, match="different data"):
        compare([tmp_path / "one", tmp_path / "another"])


def test_one_row_without_lengths_does_not_remove_the_comparison(scored):
    rows = [{"chosen_score": 1, "rejected_score": 0, "chosen_length": n % 3, "rejected_length": 1} for n in range(60)]
    results = scored([*rows, {"chosen_score": 1, "rejected_score": 0}])
    assert "beats length" in results["conclusion"] and "leaves out 1 row with" in results["notes"][0]


def test_reuse_does_not_trust_weights_that_were_written_again(tmp_path, cli, reward_model, prepared):
    model = shutil.copytree(reward_model, tmp_path / "model")
    arguments = ["eval", model, "--data", prepared / "pairs", "--out", tmp_path / "out", "--reuse"]
    cli(*arguments)
    assert "Already evaluated" in cli(*arguments)
    (model / "model.safetensors").touch()
    assert "another `weight_files`" in cli(*arguments, status=2)
    assert json.loads((tmp_path / "out/results.json").read_text())["rows"] == 9
