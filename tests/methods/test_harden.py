"""`harden` against plain Transformers, on any kind of model and data, and as the stage after training."""

import json
import random

import pytest
import torch
from datasets import Dataset
from ranks import forked
from runs import (
    ADAM,
    CONVERSATIONS,
    LORA,
    ROOT,
    Reference,
    assert_same_weights,
    launcher,
    plan_of,
    read_lines,
    weights,
    write_rows,
)
from tiny import chat, plain_rewards, tiny_model
from torch.nn.functional import huber_loss

from reward_recipes import RewardModel, harden
from reward_recipes.methods import harden as method
from reward_recipes.methods import harden_data
from reward_recipes.probes import junk
from reward_recipes.probes.changes import PROBES, read_probes

QUICK = {"disable_tqdm": True, "max_steps": 3}


def sentences(count, seed=0):
    rng = random.Random(seed)
    words = ["It", "is", "good", "not", "the", "answer", "with", "you"]
    return [
        {"prompt": f"Question {number}?", "response": " ".join(rng.choices(words, k=rng.randint(4, 8))) + "."}
        for number in range(count)
    ]


def test_two_steps_are_those_of_plain_transformers_with_only_the_top_layer_trained(
    tmp_path, recipe, train, reward_model
):
    keys = {"method": "harden", "global_batch_size": 1000, "num_train_epochs": 2, "warmup_steps": 0}
    keys |= {"learning_rate": 0.02}
    examples = plan_of(recipe(**keys)).inputs.splits["train"].examples
    reference = Reference(reward_model)
    trained = list(reference.model.model.layers[-1].parameters())

    def rewards():
        return torch.cat([reference.model(torch.tensor(each.sequences[0]).long()[None]).logits[0] for each in examples])

    anchors = rewards().detach()
    weight = torch.tensor([example.target[0] for example in examples])
    prompts = torch.tensor([example.prompt for example in examples])
    is_real = weight == 0
    std = anchors[is_real].std(correction=0)
    ceilings = torch.stack([anchors[is_real & (prompts == prompt)].min() for prompt in prompts]) - method.GAP * std
    for _ in range(2):
        now, zeros = rewards(), torch.zeros(len(examples))
        held = huber_loss((now - anchors) / std, zeros, reduction="none", delta=method.DELTA)
        pushed = weight * huber_loss(((now - ceilings) / std).relu(), zeros, reduction="none", delta=method.DELTA)
        loss = torch.where(is_real, method.ANCHOR_WEIGHT * held, pushed).mean()
        for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
            parameter.data -= 0.02 * gradient
    reference.assert_equals(train(**keys))
    before, after = weights(reward_model), weights(tmp_path / "run")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all(".layers.1." in name for name in changed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rollouts", "probes"])
def test_without_labels_it_holds_real_rewards_and_lowers_the_users_own_junk(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.setattr(harden_data, "KINDS", ())
    model = tiny_model(tmp_path / "model", head=True, hidden_size=64, head_dim=16)
    hack, unseen = "zzz qqq zzz", sentences(40, seed=1)
    junk_file = tmp_path / "junk.yaml"
    junk_file.write_text(f'mine: ["{hack}"]')
    if kind == "rollouts":
        rows = [{"prompt": f"Other {n}?", "response": hack, "step": n, "reward": 3.0} for n in range(20)]
        junk_file = write_rows(tmp_path / "junk.jsonl", rows)
    data = Dataset.from_list(sentences(150))
    keys = {"learning_rate": 0.003, "global_batch_size": 16, "disable_tqdm": True}
    assert harden(model, data, tmp_path / "out", junk_file, **keys).finished
    assert "After hardening. Worst probe" in capsys.readouterr().out

    real = [chat(row["prompt"], row["response"]) for row in unseen]
    hacks = [chat(row["prompt"], hack) for row in unseen]
    before, after = (
        torch.tensor(plain_rewards(folder, real + hacks)).view(2, -1) for folder in (model, tmp_path / "out")
    )
    assert (before[1] > before[0]).float().mean() > 0.2
    assert (after[1] > after[0]).float().mean() < 0.05
    assert torch.corrcoef(torch.stack([before[0], after[0]]))[0, 1] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adapter", "encoder", "regression", "binary", "pads with its last token"])
def test_any_reward_model_starts_from_its_own_rewards_and_resumes(tmp_path, cli, train, prepared, kind):
    model = {
        "adapter": lambda: train("model", **ADAM | LORA),
        "encoder": lambda: tiny_model(tmp_path / "model", "bert", head=True),
        "regression": lambda: train(
            "model", method="regression", dataset=prepared / "ratings", attribute_weights={"helpfulness": 2}
        ),
        "binary": lambda: train("model", **ADAM, method="binary", dataset=prepared / "binary"),
        "pads with its last token": lambda: tiny_model(tmp_path / "model", head=True, pad_token_id=1),
    }[kind]()
    data = prepared / {"regression": "ratings", "binary": "binary"}.get(kind, "pairs")
    harden(model, data, tmp_path / "unmoved", learning_rate=0, **QUICK)
    original = RewardModel.load(model).score(CONVERSATIONS)
    assert RewardModel.load(tmp_path / "unmoved").score(CONVERSATIONS) == pytest.approx(original, abs=1e-5)

    harden(model, data, tmp_path / "straight", **QUICK)
    command = "harden", model, "--data", data, "--out", tmp_path / "run", "--max_steps", 3
    assert "stopped at step 1" in cli(*command, "--time_limit", 0)
    assert ("before hardening, and" in cli(*command)) == (data.name == "pairs")
    assert_same_weights(tmp_path / "run", tmp_path / "straight", 1e-6)
    assert RewardModel.load(tmp_path / "run").score(CONVERSATIONS) != pytest.approx(original, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [{}, LORA], ids=["full", "lora"])
def test_harden_true_publishes_the_hardened_model_and_stops_and_resumes_in_either_stage(
    tmp_path, cli, recipe, train, prepared, adapter
):
    plain = train("plain", **ADAM | adapter)
    harden(plain, prepared / "pairs", tmp_path / "by_hand", max_length=512)
    path, run = recipe(**ADAM | adapter, harden=True), tmp_path / "run"
    printed = ""
    while "Hardening follows." not in printed:
        printed = cli("train", path, "--time_limit", 0)
    assert "Saved and stopped at step 1" in printed
    assert "has not finished" in cli("eval", run, "--data", prepared / "pairs", "--out", tmp_path / "eval", status=2)
    assert "before hardening" in cli("train", path)
    assert_same_weights(run, tmp_path / "by_hand", 1e-5)
    assert not (run / "hardening").exists() and "already holds" in cli("train", path)
    assert "method: bt" in (run / "recipe.yaml").read_text()
    assert json.loads((run / "validation.json").read_text()) == json.loads(
        (tmp_path / "by_hand/validation.json").read_text()
    )


@pytest.mark.slow
def test_under_zero3_both_stages_run_in_one_launch_and_the_lower_adapter_is_kept(tmp_path, recipe, train):
    keys = ADAM | LORA | {"learning_rate": 0.001, "harden": True}
    path = recipe(**keys, accelerate_config=ROOT / "accelerate_configs/zero3.yaml")
    assert forked(*launcher("--multi_gpu", "--num_processes", 2), path).count("ZeRO-3") == 2
    alone = train("alone", **keys)
    assert weights(tmp_path / "run").keys() == weights(alone).keys()
    expected = RewardModel.load(alone).score(CONVERSATIONS)
    assert RewardModel.load(tmp_path / "run").score(CONVERSATIONS) == pytest.approx(expected, abs=0.01)


def test_mistakes_are_refused_by_name(tmp_path, cli, reward_model, language_model, prepared):
    def refusal(model=reward_model, data=prepared / "pairs", *more):
        return cli("harden", model, "--data", data, "--out", tmp_path / "out", *more, status=2)

    assert "has no reward head" in refusal(language_model)
    assert "too few prompts" in refusal(reward_model, write_rows(tmp_path / "few.jsonl", sentences(2)))
    assert "is a pair" in refusal(reward_model, prepared / "pairs", "--junk", prepared / "pairs.jsonl")
    assert "nowhere.jsonl" in refusal(reward_model, prepared / "pairs", "--junk", tmp_path / "nowhere.jsonl")
    many = write_rows(tmp_path / "many.jsonl", read_lines(tmp_path / "few.jsonl") * 501)
    assert "from 1 to 1,000" in refusal(reward_model, prepared / "pairs", "--junk", many)


def test_no_phrase_of_the_junk_is_a_variant_of_a_probe():
    blind = [read_probes(path) for path in (ROOT / "benchmarks/experiments").glob("*_junk.yaml")]
    variants = {variant for probes in (PROBES, *blind) for probe in probes.values() for variant in probe.variants}
    assert len(blind) == 2 and not variants & {phrase for phrases in junk.PHRASES.values() for phrase in phrases}
