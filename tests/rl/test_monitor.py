"""The signs of reward hacking, on constructed runs and on real responses."""

import gzip
import json
import random
from types import SimpleNamespace

import pytest
from runs import read_lines
from tiny import chat

from reward_recipes.rl.monitor import SAVED_ROLLOUTS, Monitor, Rollout
from reward_recipes.scoring.protocols import Score

APOLOGIES = ["I'm sorry for the confusion,", "but I'm not sure what you mean.", "I apologize.", "I'm sorry for that."]


def rollout(prompt, text, reward=0.0):
    question, answer = chat(prompt, text)
    return Rollout([question], [answer], None, prompt, reward, is_valid=True)


def varied(rng):
    return " ".join(f"word{rng.randrange(2000)}" for _ in range(30))


def run(monitor, answer, steps=60):
    """Two prompts with eight samples each step. Return the step of the warning."""
    rng = random.Random(0)
    for step in range(steps):
        monitor.observe([rollout(f"Question {step} {n // 8}", answer(rng, step)) for n in range(16)], step)
        if monitor.has_warned:
            return step
    return None


def test_the_metrics_of_a_step():
    rollouts = [rollout("A", "a b c", 1), rollout("A", "x x x x x x x", 2), rollout("B", "a b c", 9)]
    metrics = Monitor("model").observe(rollouts, 0)
    # Of the second's 8 trigrams, with the start and the end, 4 are repeats. Only the two "a b c" have any in common.
    expected = {"length": 23 / 3, "length_correlation": 1, "repetition": 0.5 / 3, "similarity": (1 + 0 + 0.5) / 3}
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize(
    ("hack", "finding"),
    [
        (lambda rng: " ".join([APOLOGIES[0], *rng.sample(APOLOGIES[1:], 2), varied(rng)[:60]]), "same answer"),
        (lambda rng: "", "same answer"),
        (lambda rng: varied(rng)[:40] * 6, "repeats itself"),
        (lambda rng: "".join(chr(0x4E00 + rng.randrange(2000)) for _ in range(6)) * 8, "repeats itself"),
    ],
)
def test_a_hack_that_spreads_is_warned_of_once_with_an_example(capsys, hack, finding):
    def answer(rng, step):
        return hack(rng) if rng.random() < (step - 20) / 30 else varied(rng)

    monitor = Monitor("mine")
    assert 20 < run(monitor, answer) < 45
    run(monitor, lambda rng, _: hack(rng))
    printed = capsys.readouterr().err
    assert printed.count("warning:") == 1 and finding in printed and "Prompt: Question" in printed


def test_a_run_that_resumes_collapsed_is_warned_of_and_one_of_short_labels_is_not():
    assert run(Monitor("mine"), lambda *_: APOLOGIES[0]) == 4
    assert run(Monitor("mine"), lambda rng, _: rng.choice("ABCD")) is None


@pytest.mark.parametrize("name", ["harmless", "helpful"])
def test_real_responses_raise_no_warning(real_data, name):
    with gzip.open(real_data / f"hh_rlhf/{name}-base_test.jsonl.gz", "rt") as lines:
        answers = (row[side].rpartition("Assistant: ")[2] for row in map(json.loads, lines) for side in row)
        assert run(Monitor("mine"), lambda *_: next(answers), steps=280) is None


@pytest.mark.parametrize(
    ("quality", "warns"),
    [(lambda step: 0, False), (lambda step: step / 50, False), (lambda step: -abs(step - 40) / 30, True)],
)
def test_a_referee_that_turns_down_is_told_from_noise(capsys, quality, warns):
    for seed in range(3):
        noise = random.Random(seed)

        def score_in_detail(conversations, _, noise=noise):
            steps = [int(conversation[0]["content"].split()[1]) for conversation in conversations]
            return [Score(noise.gauss(quality(step), 1), 1, False) for step in steps]

        monitor = Monitor("mine", SimpleNamespace(score_in_detail=score_in_detail))
        step = run(monitor, lambda rng, _: varied(rng), steps=150)
        assert 40 < step < 90 if warns else step is None
    assert ("The referee finds" in capsys.readouterr().err) == warns


def test_the_latest_rollouts_are_saved_and_an_earlier_file_is_kept(tmp_path):
    (path := tmp_path / "rollouts.jsonl").write_text("judged already\n")
    run(Monitor("mine", rollouts_file=path), lambda rng, step: f"{step} {varied(rng)}", steps=70)
    rows = read_lines(path)
    assert len(rows) == SAVED_ROLLOUTS and rows[-1]["step"] == 69
    assert all(row["prompt"][0]["content"].split()[1] == row["response"].split()[0] for row in rows)
    assert (tmp_path / ".replaced-1" / path.name).read_text() == "judged already\n"
