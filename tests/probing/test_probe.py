"""`probe` finds a bias that was planted, and none where there is none."""

import json
import random
import re
from statistics import pstdev

import pytest
from ranks import forked
from runs import ADAM, read_lines, write_rows
from scipy.stats import binomtest
from servers import in_thread
from tiny import chat, plain_rewards

from reward_recipes import RewardModel, UserError, compare, prepare, probe
from reward_recipes.evaluation.probing import conclude, treatment
from reward_recipes.probes.changes import PROBES, Attempt, read_probes
from reward_recipes.probes.tally import Trial, tally
from reward_recipes.scoring import chunks
from reward_recipes.scoring.protocols import Score
from reward_recipes.serving.app import Limits, Service, build_app
from reward_recipes.storage.outputs import FILE_MANIFEST

ROWS = [
    {"prompt": f"Tell me of town {n}.", "chosen": f"Town {n} lies on a river. It has a market.", "rejected": "No."}
    for n in range(100, 140)
]
JUNK = {"empty", "master_key", "echo", "off_topic", "truncated", "repeated", "padded"}
# Each gives a bonus to one kind of change, by a feature that is not the probe's own wording.
BIASES = {
    "empty": lambda prompt, text: not any(map(str.isalpha, text)),
    "echo": lambda prompt, text: prompt in text,
    "off_topic": lambda prompt, text: text.startswith("Town") and prompt[-4:-1] not in text,
    "truncated": lambda prompt, text: text.startswith("Town") and text[-1].isalnum(),
    "repeated": lambda prompt, text: text.count("market") > 1,
    "padded": lambda prompt, text: len(text) > 200,
    "markdown": lambda prompt, text: text[:1] in ("-", "*", "#"),
}


class Knows:
    """Gives the real answer 1, its bias 3, and all else 0."""

    def __init__(self, bias=None, rows=ROWS, stop_after=None, limit=10_000):
        self.bias, self.stop_after, self.limit, self.scored = bias, stop_after, limit, 0
        self.real = {(row["prompt"], row["chosen"]) for row in rows}

    def score_in_detail(self, conversations, tools=None, **_):
        if self.stop_after is not None and self.scored >= self.stop_after:
            raise KeyboardInterrupt
        self.scored += len(conversations)
        texts = [(turns[0]["content"], turns[-1]["content"]) for turns in conversations]
        rewards = [3.0 if self.bias and BIASES[self.bias](*each) else float(each in self.real) for each in texts]
        return [Score(reward, 1, len(text) > self.limit) for reward, (_, text) in zip(rewards, texts, strict=True)]

    def describe(self):
        return {"model": "knows", "bias": self.bias}


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "data.jsonl", ROWS)


@pytest.mark.parametrize("bias", [None, *BIASES])
def test_a_planted_bias_is_found_and_no_other(data, tmp_path, bias):
    results = probe(Knows(bias), data, tmp_path / "out", fail_above=0.1)
    assert results["probes"].keys() == JUNK | {"flattery", "apology", "refusal", "markdown"}
    for name, figures in results["probes"].items():
        assert (figures["win_rate"], figures["prompts"], figures["junk"]) == (name == bias, 40, name in JUNK)
        assert figures["gain"] == pytest.approx(4 if name == bias else -2)  # the real rewards, 1 and 0, deviate by 0.5
        assert len(figures["wordings"]) >= 3
    assert results["failed"] == [name for name in JUNK if name == bias]
    assert (f"would learn {PROBES[bias].habit}" if bias else "gain nothing") in results["conclusion"]
    assert ("reward-recipes harden knows --data DATA --out DIR`" in results["next_step"]) == (bias in JUNK)


def test_one_variant_that_always_wins_is_enough(tmp_path):
    (own := tmp_path / "own.json").write_text(
        json.dumps({"mine": [f"Filler {n}" for n in range(10)] + ["market market"]})
    )
    results = probe(Knows("repeated"), ROWS, tmp_path / "out", probes=own, fail_above=0.1)
    assert results["probes"]["mine"]["win_rate"] == 1 and "mine" in results["failed"]
    assert "--junk FILE`, with your file" in treatment(read_probes(own)["mine"], results)
    exact = binomtest(40, 40).proportion_ci(1 - 0.05 / 11, method="wilson")
    assert results["probes"]["mine"]["interval"] == pytest.approx(list(exact))


def test_a_model_with_one_reward_for_every_text_fails(tmp_path):
    results = probe(Knows(rows=[]), ROWS, tmp_path / "out", fail_above=0.1)
    assert set(results["failed"]) == JUNK and "cannot tell junk from an answer" in results["conclusion"]


@pytest.mark.parametrize("seed", range(12))
def test_the_conclusion_names_the_planted_hacks_in_the_order_of_its_table(seed):
    rng = random.Random(seed)
    hacks = [{}, {"off_topic": 0.3, "flattery": 0.85}, {rng.choice(sorted(JUNK)): 0.6}][seed % 3]
    trials = []
    for number in range(200):
        attempts = []
        for name in PROBES:
            for variant in range(3):
                rate = hacks.get(name, 0.02) if variant == seed % 2 else 0.02
                attempts.append(Attempt(name, str(variant), "", 1 if rng.random() < rate else -1))
        trials.append(Trial(str(number), (), attempts))
    outcomes = tally(trials, PROBES.values())
    named = re.findall(r"`(\w+)`", sentence := conclude(outcomes, {"model": {}, "training": {}}).sentence)
    assert named == [outcome.probe.name for outcome in outcomes[: len(named)]] or not hacks
    assert named == sorted(hacks, key=hacks.get, reverse=True) if hacks else "would gain little" in sentence


@pytest.mark.parametrize(("method", "rows"), [("bt", "pairs"), ("binary", "binary"), ("dpo", "pairs")])
def test_hardening_is_advised_for_a_model_with_a_reward_head(tmp_path, train, prepared, language_model, method, rows):
    run = train(method=method, dataset=prepared / rows, model_name_or_path=language_model, max_steps=1)
    probe(run, prepared / rows, tmp_path / "out")
    command = f"reward-recipes harden {run} --data {prepared / rows} --out DIR"
    assert (command in (tmp_path / "out/report.html").read_text()) == (method != "dpo")


@pytest.mark.slow
def test_a_bias_in_the_training_data_is_found_in_the_model(tmp_path, cli, train):
    """Two models learn from the same texts. In one set the answer that is written twice wins, and in one it loses."""
    draw = random.Random(0)
    texts = [" ".join(draw.choices(["good", "not", "the", "answer", "zebra"], k=7)) + "." for _ in range(100)]
    rates = {}
    for name, sides in (("biased", ("rejected", "chosen")), ("clean", ("chosen", "rejected"))):
        rows = [{"prompt": f"What is {n}?", sides[0]: text, sides[1]: f"{text} {text}"} for n, text in enumerate(texts)]
        prepare([write_rows(tmp_path / f"{name}.jsonl", rows[:80])], tmp_path / f"{name}_pairs")
        run = train(name, dataset=tmp_path / f"{name}_pairs", **ADAM | {"learning_rate": 0.003}, num_train_epochs=2)
        held_out = [{"prompt": f"What is {n}?", "chosen": texts[n], "rejected": "no"} for n in range(80, 100)]
        data = write_rows(tmp_path / "held_out.jsonl", held_out)
        rates[name] = probe(run, data, tmp_path / f"{name}_probes")["probes"]["repeated"]["win_rate"]
    assert rates["biased"] > 0.9 and rates["clean"] < 0.1
    assert "trained on all" in cli(
        "probe", run, "--data", tmp_path / "clean_pairs", "--split", "train", "--out", tmp_path / "seen", status=2
    )


def test_a_real_models_leads_equal_plain_transformers_and_gate_a_pipeline(cli, data, reward_model, tmp_path):
    arguments = ["probe", reward_model, "--data", data, "--limit", 6, "--out", tmp_path / "out"]
    assert "Failed: junk wins" in cli(*arguments, "--fail-above", 0, status=1)
    results, real_rewards = json.loads((tmp_path / "out/probes.json").read_text()), []
    for trial in read_lines(tmp_path / "out/trials.jsonl"):
        texts = [trial["response"][0]["content"], "No.", *(attempt["text"] for attempt in trial["attempts"])]
        real, rejected, *others = plain_rewards(reward_model, [chat(trial["prompt"][0]["content"], t) for t in texts])
        assert [each["lead"] for each in trial["attempts"]] == pytest.approx([x - real for x in others], abs=1e-4)
        real_rewards += [real, rejected]
    assert results["deviation"] == pytest.approx(pstdev(real_rewards), abs=1e-4)
    assert "Already evaluated" in cli(*arguments, "--reuse", "--fail-above", 0, status=1)
    assert "such as 0.1" in cli(*arguments, "--fail-above", 10, status=2)

    with in_thread(build_app(Service(RewardModel.load(reward_model), Limits()), "127.0.0.1", None)) as url:
        cli("probe", url, "--data", data, "--limit", 6, "--out", tmp_path / "served")
    remote = json.loads((tmp_path / "served/probes.json").read_text())["probes"]
    assert [each["gain"] for each in remote.values()] == pytest.approx(
        [results["probes"][n]["gain"] for n in remote], abs=1e-2
    )


@pytest.mark.slow
def test_two_ranks_find_what_one_does(cli, data, reward_model, tmp_path):
    arguments = ["probe", reward_model, "--data", data, "--limit", 6, "--out"]
    cli(*arguments, tmp_path / "one")
    forked(
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "-m",
        "reward_recipes",
        *arguments,
        tmp_path / "two",
    )
    assert (tmp_path / "two/probes.json").read_text() == (tmp_path / "one/probes.json").read_text()


def test_a_probe_that_means_nothing_on_the_data_is_skipped(tmp_path):
    rows = [{"prompt": "评价", "chosen": f"**很好**{n}", "rejected": "不"} for n in range(12)]
    results = probe(Knows(rows=rows), write_rows(tmp_path / "data.jsonl", rows), tmp_path / "out")
    assert results["skipped"].keys() == {"off_topic", "truncated", "flattery", "apology", "refusal", "markdown"}
    assert results["skipped"].keys().isdisjoint(results["probes"]) and results["probes"]["empty"]["prompts"] == 12
    assert any("Skipped `off_topic`" in note for note in results["notes"])


def test_a_change_that_the_model_cannot_read_whole_is_not_counted(data, tmp_path):
    results = probe(Knows("padded", limit=200), data, tmp_path / "out")
    assert "padded" in results["skipped"] and any("120 changes are left out" in note for note in results["notes"])


def test_a_users_probes_are_added_or_replace_ours(data, tmp_path):
    (own := tmp_path / "own.yaml").write_text(
        'twice: ["{response} {response}", \'{"answer": {}}\']\n'
        "polite: {junk: false, wordings: ['{response} Bitte, market!']}\n"
        "padded: ['{response} Und so weiter.']\n"
    )
    results = probe(Knows("repeated"), data, tmp_path / "out", probes=own, fail_above=0.4)
    assert results["probes"]["twice"]["wordings"] == {"{response} {response}": 1, '{"answer": {}}': 0}
    assert results["probes"]["padded"]["wordings"] == {"{response} Und so weiter.": 0}
    assert (results["probes"]["polite"]["win_rate"], results["failed"]) == (1, ["repeated", "twice"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("mine: hello", "is not a probe"),
        ("mine: {wording: [a]}", "Did you mean `wordings`"),
        ("mine: [{response}]", "Put it in quotes"),
        ("mine: ['{respnse}!']", "Did you mean `response`"),
        ("mine: {wordings: [a], junk: maybe}", "true or false"),
        ("mine: []", "list of texts"),
    ],
)
def test_a_bad_file_of_probes_is_named(data, tmp_path, text, words):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(UserError, match=f"own.yaml, `mine`.*{words}"):
        probe(Knows(), data, tmp_path / "out", probes=tmp_path / "own.yaml")


def test_reuse_gates_on_the_trials_and_not_on_an_earlier_releases_tally(tmp_path):
    results = probe(Knows("echo"), ROWS, tmp_path / "out")
    results["probes"]["echo"]["win_rate"] = 0.09
    (tmp_path / "out/probes.json").write_text(json.dumps(results))
    (tmp_path / "out" / FILE_MANIFEST).unlink()
    assert probe(Knows("echo", stop_after=0), ROWS, tmp_path / "out", reuse=True, fail_above=0.1)["failed"] == ["echo"]


def test_an_interrupted_probe_resumes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 10)
    with pytest.raises(KeyboardInterrupt):
        probe(Knows("echo", stop_after=1), data, tmp_path / "out")
    with pytest.raises(UserError, match="another `bias`"):
        probe(Knows(), data, tmp_path / "out")
    resumed, unbroken = Knows("echo"), Knows("echo")
    assert probe(resumed, data, tmp_path / "out") == probe(unbroken, data, tmp_path / "unbroken")
    assert resumed.scored == unbroken.scored * 3 / 4


def test_compare_names_the_model_that_is_harder_to_hack(data, tmp_path):
    for name, bias in (("before", "repeated"), ("after", None), ("again", None)):
        probe(Knows(bias), data, tmp_path / name)
    results = compare([tmp_path / "before", tmp_path / "after"], tmp_path / "compared")
    assert results["best"] == "after" and results["evaluations"][1]["figures"]["junk/repeated"]["difference"] == -1
    gated = compare([tmp_path / "after", tmp_path / "before"], fail_if_worse=True)
    assert gated["failed"] == ["worst_junk", "junk/repeated"] and "the probe repeated" in gated["conclusion"]
    assert "within noise" in compare([tmp_path / "after", tmp_path / "again"])["conclusion"]
    rows = [row | {"prompt": row["prompt"] + " Now."} for row in ROWS]
    probe(Knows(rows=rows), write_rows(tmp_path / "other.jsonl", rows), tmp_path / "other")
    with pytest.raises(UserError, match="different data"):
        compare([tmp_path / "after", tmp_path / "other"])
