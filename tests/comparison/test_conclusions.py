"""Simulated results with a planted gain, a planted regression or no effect. An opening must match truth and table."""

from itertools import product

import numpy as np
import pytest
from runs import write_rows

from reward_recipes import compare
from reward_recipes.comparison.table import Comparison, Entry, choose
from reward_recipes.evaluation import evaluate_scored, formatting, report
from reward_recipes.stats.intervals import estimate, plain

SIZES = {"helpfulness": 2000, "safety": 300, "code": 200, "maths": 100, "verse": 30, "law": 150}
SOURCES = np.repeat(list(SIZES), list(SIZES.values()))


def simulate(seed, *effects):
    """Return which rows each model gets right. They share the rows' difficulty, and each adds its effect to 70%."""
    rng = np.random.default_rng(seed)
    difficulty = rng.random(len(SOURCES))
    models = []
    for effect in effects:
        draws = np.where(rng.random(len(SOURCES)) < 0.6, difficulty, rng.random(len(SOURCES)))
        models.append(draws < 0.7 + np.array([effect.get(source, 0) for source in SOURCES]))
    return models


def compared(models):
    entries = []
    for letter, correct in zip("ABCDE", models, strict=False):
        scores = {("accuracy",): plain(correct)} | {
            ("by_source", name): plain(correct[name == SOURCES]) for name in SIZES
        }
        entries.append(Entry(letter, letter.lower(), {key: estimate(each) for key, each in scores.items()}, scores, {}))
    comparison = Comparison("", entries, ("accuracy",))
    choice = choose(comparison)

    # The opening names a loss against the baseline exactly where the table shows one.
    for entry in entries[1:]:
        named = choice.sentence.partition(f"{entry} is significantly worse than A (a) on ")[2].partition(").")[0]
        for key in comparison.keys:
            word = comparison.change(entry, entries[0], key).word
            assert (formatting.in_sentence(key) in named) == (word == "worse")
            assert not (word == "worse" and choice.best == entry.name)
    return comparison, choice


def fails_the_gate(comparison):
    old, new = comparison.entries
    return bool(comparison.regressions(new, old))


def test_a_planted_gain_is_named_and_passes_the_gate():
    results = [compared(simulate(seed, {}, dict.fromkeys(SIZES, 0.07))) for seed in range(30)]
    assert all(choice.best == "b" and choice.next_step == "Use b." for _, choice in results)
    assert not any(fails_the_gate(comparison) for comparison, _ in results)


@pytest.mark.parametrize("seed", range(20))
def test_a_planted_regression_is_named_beside_a_larger_gain_in_either_order(seed):
    old, new = simulate(seed, {}, {"helpfulness": 0.12, "safety": -0.29})
    for models, loser in (((old, new), "B (b)"), ((new, old), "A (a)")):
        _, choice = compared(models)
        assert (
            choice.sentence.startswith(f"{loser} is ahead of") and choice.best is None and "Use" not in choice.next_step
        )
        assert (
            "the source safety (-" in choice.sentence.partition(f"{loser} is significantly worse")[2].partition(").")[0]
        )
    assert fails_the_gate(compared((old, new))[0])


def test_equal_models_rarely_fail_the_gate_or_get_a_winner():
    results = [compared(simulate(seed, {}, {})) for seed in range(200)]
    # Each is at most 5% by design, and 17 of 200 is over two standard deviations above that.
    assert sum(fails_the_gate(comparison) for comparison, _ in results) < 17
    assert sum(choice.best is not None for _, choice in results) < 17


def test_more_equal_models_give_no_more_false_findings():
    choices = [compared(simulate(seed, *[{}] * 5))[1] for seed in range(40)]
    assert sum(choice.best is not None or "worse" in choice.sentence for choice in choices) <= 6


@pytest.mark.parametrize(("gain", "fewest", "most"), [(0.0, 0, 7), (0.12, 54, 60)])
def test_settings_with_noisy_seeds_get_a_winner_only_where_one_is_planted(gain, fewest, most):
    winners = 0
    for trial in range(60):
        rng, entries = np.random.default_rng(trial), []
        for letter, (setting, seed) in zip("ABCDEF", product((0, 1), range(3)), strict=True):
            scores = plain(rng.random(2000) < 0.7 + gain * setting + rng.normal(0, 0.02))
            key, recipe = ("accuracy",), {"setting": setting, "seed": seed}
            entries.append(Entry(letter, letter, {key: estimate(scores)}, {key: scores}, recipe))
        winners += choose(Comparison("", entries, key)).best is not None
    assert fewest <= winners <= most


def test_the_gate_on_evaluations(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_, **__: "")
    names = ("old", "mixed", "same")
    for name, correct in zip(names, simulate(0, {}, {"helpfulness": 0.12, "safety": -0.29}, {}), strict=True):
        rows = [
            {"id": n, "source": source, "chosen_score": int(correct[n]), "rejected_score": 0.5}
            for n, source in enumerate(SOURCES)
        ]
        evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), tmp_path / name)
    old, mixed, same = (tmp_path / name for name in names)
    assert "Failed" in cli("compare", old, mixed, "--fail-if-worse", "--out", tmp_path / "out", status=1)
    assert "the source safety" in (tmp_path / "out/report.html").read_text()
    assert compare([old, mixed], fail_if_worse=True)["failed"] == ["by_source/safety"]
    assert compare([old, same], fail_if_worse=True)["failed"] == []
