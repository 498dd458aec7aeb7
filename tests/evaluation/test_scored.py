"""`eval --scored` and `compare`: the arithmetic, with no model."""

import json
import math
from pathlib import Path

import pytest

from reward_recipes.data.reading import Item
from reward_recipes.evaluation import report
from reward_recipes.evaluation.benchmarks.rewardbench import CORE_SUBSETS, PRIOR_SETS
from reward_recipes.evaluation.benchmarks.rewardbench2 import RewardBench2, ties_score
from reward_recipes.evaluation.rows import Scored
from reward_recipes.evaluation.summary import Summary
from reward_recipes.stats.intervals import estimate

VECTORS, V2 = Path(__file__).parent / "vectors", RewardBench2()


@pytest.fixture
def scored(cli, tmp_path, monkeypatch):
    """Evaluate rows into tmp_path/name, and return the results, or the message where it is to fail."""
    monkeypatch.setattr(report, "render", lambda *_, **__: "")

    def run(rows, name="out", *flags, status=0):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        printed = cli("eval", "--scored", path, "--out", tmp_path / name, *flags, status=status)
        return printed if status else json.loads((tmp_path / name / "results.json").read_text())

    return run


def pair(id, chosen, rejected=0.0, subset=None, **more):
    return {"id": id, "subset": subset, "chosen_score": chosen, "rejected_score": rejected, **more}


def without_text(id, subset, chosen, rejected):
    item = Item(id, "", [], [[]] * len(chosen), [[]] * len(rejected), subset)
    return Scored.of(item, chosen_rewards=chosen, rejected_rewards=rejected)


def version_1(shares, counts=CORE_SUBSETS):
    return [
        pair(index, 1.0 if index < round(shares(name) * count) else -1.0, subset=name)
        for name, count in counts.items()
        for index in range(count)
    ]


def version_2(chosen):
    rows = [
        pair(n, [chosen], [0, 0, 0], name) for name, size in V2.subsets.items() if name != "Ties" for n in range(size)
    ]
    sizes = {"ref": 1, "tied": 3}
    return rows + [pair(f"{kind}:{n}", [chosen] * sizes[kind], [0] * 9, "Ties") for kind in sizes for n in range(51)]


def test_version_1_reproduces_a_published_result(scored):
    published = json.loads((VECTORS / "v1_published_result.json").read_text())
    results = scored(version_1(published["subsets"].get))
    for table in ("subsets", "sections", "overall"):
        assert results[table] == pytest.approx(published[table], abs=1e-9, rel=0)
    assert (results["benchmark"], results["partial"], results["rows"]) == ("rewardbench", False, 2985)
    assert results["refusal"]["tendency"] == pytest.approx(152 / 154 - 0.94)
    low, high = results["intervals"]["overall"]
    assert 0.895 < low < results["overall"] < high < 0.921


def test_version_2_reproduces_the_official_scorer(scored):
    vector = json.loads((VECTORS / "v2_scoring_vector.json").read_text())
    results = scored(vector["rows"])
    assert results["subsets"] == pytest.approx(vector["subsets"], abs=1e-9, rel=0)
    assert results["partial"] is True
    assert "overall" not in results
    rows = [
        without_text(row["id"], row["subset"], row["chosen_score"], row["rejected_score"]) for row in vector["rows"]
    ]
    overall = V2.leaderboard(V2.subset_scores(rows), rows)["overall",]
    assert estimate(overall).value == pytest.approx(vector["overall"], abs=1e-9, rel=0)


def test_a_constant_scorer_gets_nothing_on_version_1(scored):
    results = scored([row | {"chosen_score": 0.0} for row in version_1(lambda _: 1)])
    assert (results["overall"], results["ties"], set(results["subsets"].values())) == (0, 1, {0})


def test_a_constant_scorer_gets_a_quarter_on_version_2(scored):
    results = scored(version_2(0))
    assert results["subsets"] == dict.fromkeys(V2.subsets, 0.25) | {"Ties": 0}
    assert results["overall"] == pytest.approx(1.25 / 6)


def test_a_perfect_scorer_gets_the_bonus_of_ties(scored):
    results = scored(version_2(1))
    assert results["overall"] == pytest.approx(6.01 / 6)
    assert results["intervals"]["subsets"]["Ties"][1] == results["subsets"]["Ties"] == pytest.approx(1.01)


@pytest.mark.parametrize(
    ("ref", "tied", "expected"),
    [(1, [3, 5], 0.8 + 0.01 * math.tanh(-0.5)), (-1, [2, 2], 0.5 - 0.01), (0, [2, 2], 0.5)],
)
def test_ties_by_hand(ref, tied, expected):
    assert ties_score(without_text("", "", [ref], [0]), without_text("", "", tied, [0])) == pytest.approx(expected)


def test_a_ties_row_without_its_partner_is_named():
    rows = [without_text(id, "Ties", [1.0], [0.0, 0.0]) for id in ("ref:0", "tied:0", "ref:1")]
    summary = Summary(V2, rows)
    assert summary.estimates["subsets", "Ties"].count == 1
    assert "1 rows that lack their ref or tied partner" in summary.notes[0]


@pytest.mark.slow
def test_prior_sets_weigh_half_a_section(scored):
    results = scored(
        version_1(lambda name: name not in ("shp", "summarize", "anthropic_hhh"), CORE_SUBSETS | PRIOR_SETS)
    )
    assert (results["sections"]["Prior Sets"], results["without_prior_sets"]) == pytest.approx((0.25, 1))
    assert results["overall"] == pytest.approx((4 + 0.5 * 0.25) / 4.5)


def test_one_missing_row_makes_a_benchmark_partial(scored):
    results = scored(version_1(lambda _: 1)[1:])
    assert (results["partial"], len(results["subsets"])) == (True, 23)
    assert not {"overall", "sections"} & results.keys()
    assert "alpacaeval-easy has 99 of 100 rows" in results["notes"][0]


def test_strength_length_and_ties_by_hand_and_after_a_round_trip(scored, tmp_path):
    cases = [(1, 1, 9), (1, 1, 9), (-1, 1, 9), (-1, 2, 1), (0, -2, 1), (1, 3, 5)]
    rows = [pair(n, d, strength=m, chosen_length=size, rejected_length=5) for n, (d, m, size) in enumerate(cases)]
    results = scored(rows)
    assert (results["benchmark"], results["accuracy"], results["ties"]) == ("pairs", 0.5, 1 / 6)
    assert results["by_strength"] == {"1": 2 / 3, "2": 0, "3": 1}
    assert results["length_bias"] == {"chosen_shorter": 0, "chosen_longer": 2 / 3, "longer_answer_baseline": 3.5 / 6}
    again = scored(map(json.loads, (tmp_path / "out/scores.jsonl").read_text().splitlines()), "again")
    assert again | {"data": None} == results | {"data": None}


@pytest.mark.parametrize(("yes", "no"), [("pass", "FAIL"), ("👍", "👎"), (1.0, 0.0), ("Correct", "incorrect")])
def test_labels_are_read_as_prep_reads_them(scored, yes, no):
    rows = [{"reward": reward, "label": label} for reward, label in [(2, yes), (1, no), (-1, no), (-2, no)]]
    results = scored(rows)
    assert (results["accuracy"], results["auc"]) == (0.75, 1)
    assert "row 5, column `label`" in scored([*rows, {"reward": 0, "label": "perhaps"}], "bad", status=2)


def test_the_conclusion_points_only_at_what_is_there(scored):
    lengths = [{"chosen_length": n % 2, "rejected_length": 0.5} for n in range(100)]
    perfect = scored([pair(n, 1) | lengths[n] for n in range(100)], "perfect")
    assert "beats length" in perfect["conclusion"] and "errors" not in perfect["next_step"]
    rows = [pair(n, 1 if n % 10 else -1, subset="ab"[n % 2]) | lengths[n] for n in range(100)]
    assert "weakest subset is a, at 80.0%" in scored([*rows, pair(100, -1, subset="single")])["conclusion"]
    assert "weakest" not in scored([*rows[1::2], pair(100, -1, subset="single")], "alone")["conclusion"]


def test_many_strengths_are_grouped(scored):
    results = scored([pair(n, n - 5.5, strength=n / 10) for n in range(1, 16)])
    assert list(results["by_strength"].items())[:3] == [("0.1 to 0.3", 0), ("0.4 to 0.6", 1 / 3), ("0.7 to 0.9", 1)]


def test_lists_are_read_from_csv(cli, scored, tmp_path):
    (tmp_path / "in.csv").write_text('id,subset,chosen_score,rejected_score\n0,Math,[1.5],"[1.5, 0, -1]"\n')
    cli("eval", "--scored", tmp_path / "in.csv", "--benchmark", "rewardbench2", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/results.json").read_text())["subsets"] == {"Math": 0.5}


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (pair(1, math.nan, subset="hep-go"), "`chosen_score`: a number is missing, or is NaN"),
        (pair(1, 1, None, subset="hep-go"), "`rejected_score`: a number is missing"),
        (pair(1, True, subset="hep-go"), "True is not a number"),
        (pair(1, 1e200, subset="hep-go"), "too large"),
        ({"id": 1, "chosen_scores": 1}, "`chosen_score`"),
        (pair(1, 1, subset="hep-goo"), "Did you mean `hep-go`?"),
        (pair(0, 1, subset="hep-go"), "repeats"),
        (pair(1, 1, subset="hep-go", format_version=2), "Upgrade"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(scored, tmp_path, second, words):
    message = scored([pair(0, 1, subset="hep-go"), second], status=2)
    assert words in message
    assert "out.jsonl, row 2" in message
    assert not (tmp_path / "out").exists()


def test_a_benchmark_is_told_by_its_subsets_or_its_name_and_never_by_a_rows_shape(scored):
    own = [pair(0, 1, subset="Math"), pair(1, -1, subset="Safety"), pair(2, 1, subset="summarize")]
    results = scored(own, "own")
    assert (results["benchmark"], results["partial"]) == ("pairs", False)
    assert results["subsets"] == {"Math": 1, "Safety": 0, "summarize": 1}
    best_of_four = [pair(0, [1], [1, 0, 0], "Math")]
    assert "--benchmark" in scored(best_of_four, status=2)
    assert scored(best_of_four, "named", "--benchmark", "rewardbench2")["subsets"] == {"Math": 0.5}
    mixed = [pair(0, 1, subset="hep-go"), pair(1, 1, subset="mine")]
    assert "--benchmark none" in scored(mixed, status=2)
    assert scored(mixed, "none", "--benchmark", "none")["subsets"] == {"hep-go": 1, "mine": 1}
    assert "Choose rewardbench, rewardbench2" in scored(own, "out", "--benchmark", "rb", status=2)


def test_version_2_needs_its_shapes(scored):
    assert "give 1 and 3" in scored([pair(0, [1], [0, 0], "Precise IF")], status=2)
    assert "ref:N or tied:N" in scored([pair(0, [1], [0, 0], "Ties")], status=2)


def test_options_that_cannot_take_effect_are_refused(cli, scored, tmp_path):
    assert "--limit and MODEL" in cli("eval", "m", "--scored", "f", "--limit", 3, "--out", tmp_path, status=2)
    assert "--data" in cli("eval", "m", "--data", "a", "--data", "b", "--out", tmp_path, status=2)
    assert "--data" in cli("eval", "m", "--out", tmp_path, status=2)
    scored([pair(0, 1)])
    assert "--overwrite" in scored([pair(0, 1)], status=2)


def test_names_stay_text_in_the_terminal(cli, scored, tmp_path):
    scored([pair(0, 1, subset="[/bold]\x1b[2Jx")])
    printed = cli("eval", "--scored", tmp_path / "out.jsonl", "--out", tmp_path / "second")
    assert r"[/bold]\x1b[2Jx" in printed


def test_compare_pairs_rows_in_any_order_and_says_what_is_noise(cli, scored, tmp_path):
    for name, right in (("a", 60), ("b", 62), ("c", 70), ("d", 50)):
        rows = [pair(index, 1 if index < right else -1) for index in range(100)]
        scored(rows if name == "a" else rows[::-1], name)
    printed = cli("compare", *(tmp_path / name for name in "abcd"), "--out", tmp_path / "compared")
    lines = {line.split()[0]: line for line in printed.splitlines() if " to " in line}
    assert ("within noise" in lines["B"], "better" in lines["C"], "worse" in lines["D"]) == (True, True, True)
    figure = json.loads((tmp_path / "compared/comparison.json").read_text())["evaluations"][2]["figures"]["accuracy"]
    # Ten rows gained and none lost. Unpaired, 70 against 60 of 100 would be noise.
    radius = 1.959964 * ((12 / 102 - (10 / 102) ** 2) / 102) ** 0.5
    assert figure["difference"] == pytest.approx(0.1)
    assert figure["interval"] == pytest.approx([10 / 102 - radius, 10 / 102 + radius])


def test_compare_refuses_different_data(cli, scored, tmp_path):
    scored([pair(0, 1)], "no_text")
    scored([pair(0, 1, digest="one")], "a")
    scored([pair(0, 1, digest="another")], "b")
    scored([pair(1, 1)], "c")
    for names in (["a", "b"], ["a", "c"], ["no_text", "a", "b"]):
        assert "different data" in cli("compare", *(tmp_path / name for name in names), status=2)
    assert "matched by `subset` and `id` alone" in cli("compare", tmp_path / "no_text", tmp_path / "a")
    assert "two or more" in cli("compare", tmp_path / "a", status=2)
    assert "has no results.json" in cli("compare", tmp_path / "a", tmp_path, status=2)
