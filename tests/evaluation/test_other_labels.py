"""`eval` on ties, verdicts and ratings."""

import random
from itertools import permutations

import numpy as np
import pytest
from runs import ADAM, logged, read_lines, write_rows
from scipy.special import log_expit
from scipy.stats import mannwhitneyu, pearsonr, somersd

from reward_recipes import compare, evaluate
from reward_recipes.evaluation import evaluate_scored
from reward_recipes.scoring.protocols import Score
from reward_recipes.stats.agreement import concordance
from reward_recipes.stats.intervals import estimate


class ReadsTheNumber:
    """The reward is the number that the response begins with. The principle `low` turns it round."""

    def score_in_detail(self, conversations, tools=None, principles=None, **_):
        signs = [-1 if principle == "low" else 1 for principle in principles or [None] * len(conversations)]
        return [
            Score(sign * float(turns[-1]["content"].split()[0]), 1, False)
            for sign, turns in zip(signs, conversations, strict=True)
        ]

    def describe(self):
        return {"model": "numbers", "principle": "high"}


def test_ties_are_measured_and_left_out_of_accuracy(tmp_path):
    cases = [("3 a", "1 b", 1), ("5 a", "1 b", 1), ("1 a", "2 b", 1), ("1 a", "1.5 b", 0), ("4 a", "2.5 b", 0)]
    rows = [
        {"prompt": f"Q{n}", "response_1": a, "response_2": b, "preference_strength": -s}
        for n, (a, b, s) in enumerate(cases)
    ]
    results = evaluate(ReadsTheNumber(), write_rows(tmp_path / "data.jsonl", rows), tmp_path / "out")
    assert (results["rows"], results["accuracy"]) == (3, 2 / 3)
    assert results["labelled_ties"] == pytest.approx({"gap": 1.0, "decided_gap": 7 / 3, "closer": 5 / 6})
    assert (
        len(read_lines(tmp_path / "out/ties.jsonl")) == 2
        and "A tie, 1.500 apart" in (tmp_path / "out/report.html").read_text()
    )


def test_verdicts_get_accuracy_auc_and_calibration_by_principle(tmp_path):
    draw, rows, rewards = random.Random(0), [], []
    for n in range(300):
        principle, value = ("high", "low")[n % 2], round(draw.gauss(0, 2), 1)
        rewards.append(value if principle == "high" else -value)
        label = rewards[-1] + draw.gauss(0, 2) > 0
        rows.append(
            {
                "prompt": f"Q{n}",
                "response": f"{value} {'x' * draw.randint(1, 50)}",
                "principle": principle,
                "label": label,
            }
        )
    results = evaluate(ReadsTheNumber(), write_rows(tmp_path / "data.jsonl", rows), tmp_path / "out")

    rewards, labels = np.array(rewards), np.array([row["label"] for row in rows])
    for figures, part in ((results, slice(None)), (results["by_principle"]["low"], slice(1, None, 2))):
        yes, no = rewards[part][labels[part]], rewards[part][~labels[part]]
        assert figures["auc"] == pytest.approx(mannwhitneyu(yes, no).statistic / len(yes) / len(no))
        assert figures["accuracy"] == pytest.approx(((yes > 0).sum() + (no < 0).sum()) / (len(yes) + len(no)))
    assert results["calibration"]["log_loss"] == pytest.approx(-log_expit(np.where(labels, rewards, -rewards)).mean())
    assert 0.5 <= results["length_baseline"]["auc"] == results["against_length"]["baseline"] < 0.62
    assert "(AUC), the model beats length" in results["conclusion"]

    again = evaluate_scored(tmp_path / "out/scores.jsonl", tmp_path / "again")
    assert (again["intervals"], again["conclusion"]) == (results["intervals"], results["conclusion"])
    assert "within noise" in compare([tmp_path / "out", tmp_path / "again"], tmp_path / "compared")["conclusion"]


def test_knowing_only_each_principles_share_of_yes_does_not_beat_length(tmp_path):
    draw = random.Random(0)
    rows = [
        {"principle": name, "reward": share - 0.5, "label": draw.random() < share, "length": draw.randint(1, 99)}
        for name, share in (("easy", 0.9), ("hard", 0.1))
        for _ in range(200)
    ]
    results = evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), tmp_path / "out")
    assert results["auc"] > 0.85 and results["against_length"]["interval"][0] < 0


@pytest.mark.parametrize("levels", [2, 5])
def test_concordance_equals_somers_d_and_its_interval_holds(levels):
    random, figures = np.random.default_rng(0), []
    for _ in range(400):
        labels = random.integers(levels, size=80)
        scores = np.round(labels / levels + random.normal(0, 0.5, 80), 1)
        figures.append(estimate(concordance(scores, labels, [()] * 80)))
    assert figures[-1].value == pytest.approx((somersd(labels, scores).statistic + 1) / 2)
    truth = np.mean([figure.value for figure in figures])
    assert 0.93 <= np.mean([figure.low <= truth <= figure.high for figure in figures]) < 0.99


def test_a_regression_model_is_measured_on_its_own_ratings(tmp_path, train, prepared):
    run = train(method="regression", dataset=prepared / "ratings", attribute_weights={"helpfulness": 1}, **ADAM)
    results = evaluate(run, prepared / "ratings", tmp_path / "out")
    rows = read_lines(tmp_path / "out/scores.jsonl")
    for name, figures in results["by_attribute"].items():
        ratings, predicted = ([row[column][name] for row in rows] for column in ("ratings", "attributes"))
        assert figures["rmse"] ** 2 == pytest.approx(logged(run, f"eval_mse_{name}")[-1], abs=1e-4)
        assert figures["correlation"] == pytest.approx(pearsonr(ratings, predicted).statistic)
        ordered = [predicted[i] > predicted[j] for i, j in permutations(range(18), 2) if ratings[i] > ratings[j]]
        assert figures["concordance"] == pytest.approx(np.mean(ordered)) and figures["length_concordance"] >= 0.5
    assert list(results["by_attribute"]) == ["helpfulness", "verbosity"]
    assert results["conclusion"].startswith("At ordering responses by helpfulness, the model")
