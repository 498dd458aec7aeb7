"""`compare` on run folders."""

import json
from statistics import stdev

import numpy as np
import pytest
from runs import ADAM

from reward_recipes import UserError, compare
from reward_recipes.storage.outputs import write_versioned


def stored(data, correct):
    """The longer response wins three rows in five, whatever the data."""
    return {
        "correct": list(map(float, correct)),
        "keys": [[]] * len(correct),
        "digests": [f"{data} {n}" for n in range(len(correct))],
        "lengths": [[2, 1] if n % 5 < 3 else [1, 2] for n in range(len(correct))],
    }


@pytest.fixture
def run(tmp_path):
    """Write the record of a run that was right on these validation pairs."""

    def write(name, correct, finished=True, fingerprint="data", outcomes=True, more=None, **settings):
        data = {"fingerprint": fingerprint, "splits": {"validation": {"kept": len(correct)}}}
        record = {
            "finished": finished,
            "identity": settings,
            "data": data,
            "validation": {"accuracy": np.mean(correct)},
        }
        write_versioned(tmp_path / name / "run.json", 1, record)
        if outcomes:
            write_versioned(tmp_path / name / "validation.json", 1, stored(fingerprint, correct) | (more or {}))
        return tmp_path / name

    return write


def first(count):
    return np.arange(1000) < count


def test_seeds_are_grouped_and_the_best_setting_is_named(run, tmp_path, cli):
    counts = {1e-5: (700, 705, 710), 1e-4: (800, 790, 810)}
    folders = [
        run(f"{rate}_{seed}", first(n), learning_rate=rate, seed=seed)
        for rate in counts
        for seed, n in enumerate(counts[rate])
    ]
    folders.append(run("stopped", first(1), finished=False, learning_rate=1, seed=0))
    results = compare(folders, tmp_path / "compared")
    assert [(group["name"], group["mean"], group["deviation"]) for group in results["groups"]] == [
        ("learning_rate 0.0001", pytest.approx(0.8), pytest.approx(stdev([0.8, 0.79, 0.81]))),
        ("learning_rate 1e-05", pytest.approx(0.705), pytest.approx(0.005)),
    ]
    assert results["best"] == "0.0001_2" and "stopped is left out" in results["conclusion"]
    assert "80.0% ± 1.0 over 3 seeds: learning_rate 0.0001" in cli("compare", *folders)


def test_a_lead_that_the_seeds_explain_is_noise(run):
    counts = {"a": (650, 750, 700), "b": (790, 690, 740)}
    folders = [
        run(f"{loss}{seed}", first(n), loss=loss, seed=seed) for loss in counts for seed, n in enumerate(counts[loss])
    ]
    assert compare([folders[2], folders[5]])["best"] == "b2"  # by the rows alone, 4 points would be a real lead
    results = compare(folders)
    assert results["best"] is None and "within noise" in results["conclusion"]


def test_the_table_of_a_sweep_shows_the_loss_that_its_conclusion_names(run, cli):
    """No single run's loss would stand out among six runs, but the mean of three seeds does."""
    folders = []
    for rate, (right, safe) in enumerate([(700, 270), (800, 225)]):
        for seed in range(3):
            sets = {"safety": stored("safety", np.roll(first(safe + 5 * seed)[:300], 40 * seed))}
            folders.append(run(f"{rate}_{seed}", first(right + seed), more={"sets": sets}, rate=rate, seed=seed))
    printed = cli("compare", *folders)
    assert "D+E+F (rate 1) is significantly worse than A+B+C (rate 0) on the validation set safety (-15.0" in printed
    row = printed.partition("Validation set safety\n")[2].splitlines()[1].split()
    assert (row[0], row[5], row[-1]) == ("D+E+F", "-15.0", "worse")


def test_runs_without_stored_outcomes_get_the_unpaired_interval(run):
    folders = [run(name, first(n), outcomes=False, loss=name) for name, n in (("a", 700), ("b", 730), ("c", 800))]
    assert (compare(folders[:2])["best"], compare(folders)["best"]) == (None, "c")
    with pytest.raises(UserError, match="validated on different rows"):
        compare([folders[0], run("other", first(900), fingerprint="other")])


def test_a_sweep_below_length_says_so(run):
    results = compare([run("a", first(500), loss="a"), run("b", first(502), loss="b")])
    assert "None of them beats length, which alone gets 60.0%" in results["conclusion"]
    assert "Significantly below length: A, B" in results["conclusion"] and "Do not" in results["next_step"]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_that_was_trained_on_its_validation_rows_is_left_out(run, is_released):
    leaky = run("leaky", first(1000), more={} if is_released else {"held_out": False}, loss="c")
    if is_released:
        (leaky / "README.md").write_text("The model was trained on its validation rows, so there is no verdict.")
    results = compare([run("a", first(700), loss="a"), leaky, run("b", first(800), loss="b")])
    assert results["best"] == "b" and "leaky is left out, since it was trained on" in results["conclusion"]


def test_runs_on_different_rows_of_equal_lengths_are_refused(run):
    with pytest.raises(UserError, match="validated on different rows"):
        compare([run("a", first(400), fingerprint="one"), run("b", first(940), fingerprint="another")])


def test_the_gate_sees_each_validation_set_and_last_months_own_split(run, cli):
    old = run("old", first(700), fingerprint="jan", more={"sets": {"safety": stored("safety", first(270)[:300])}})

    def new(name, safe):
        sets = {"january": stored("jan", first(760)), "safety": stored("safety", first(safe)[:300])}
        return run(name, first(900), fingerprint="feb", more={"sets": sets}, dataset="feb")

    printed = cli("compare", old, new("worse", 183), "--fail-if-worse", status=1)
    assert "significantly worse than A (old) on the validation set safety (-29.0 points)" in printed
    assert "accuracy is 76.0% against 70.0%" in printed and "Use worse" not in printed
    assert "Use better" in cli("compare", old, new("better", 269), "--fail-if-worse")
    assert "two folders" in cli("compare", old, old, old, "--fail-if-worse", status=2)


def test_real_runs_are_compared_as_they_are(train, cli):
    runs = [
        train(f"run{rate}_{seed}", **ADAM | {"learning_rate": rate}, seed=seed)
        for rate in (0.01, 0.02)
        for seed in (1, 2)
    ]
    accuracies = [json.loads((run / "run.json").read_text())["validation"]["accuracy"] for run in runs]
    means = {group["name"]: group["mean"] for group in compare(runs)["groups"]}
    assert means == pytest.approx(
        {"learning_rate 0.01": np.mean(accuracies[:2]), "learning_rate 0.02": np.mean(accuracies[2:])}
    )
