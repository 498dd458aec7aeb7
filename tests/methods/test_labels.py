"""Rankings, ties, shares of votes, weights, hardening and `length_debias`, against the formulas in plain PyTorch."""

import json
import random
import re
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import Reference, logged, write_rows
from scipy.optimize import minimize_scalar
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaMLP

from reward_recipes import prepare
from reward_recipes.data.prepared import load_split, open_ties
from reward_recipes.probes import junk
from reward_recipes.probes.changes import PROBES, ProbeExample
from reward_recipes.tokens.examples import TokenizedExample, response_groups_of
from reward_recipes.training.steps import Steps

WORDS = ["What", "is", "good", "not", "the", "answer", "zebra", "you", "with"]


def text(chance, words):
    return " ".join(chance.choices(WORDS, k=words)) + "."


def rankings(folder, prompts, size, **columns):
    chance, rows = random.Random(0), []
    for number in range(prompts + 1):
        prompt, responses = f"{number} {text(chance, 8)}", [text(chance, 20 + 3 * n) for n in range(size)]
        common = {"prompt": prompt, "split": "train" if number else "validation"}
        rows += [
            common | {"chosen": a, "rejected": b} | {key: draw(chance) for key, draw in columns.items()}
            for a, b in combinations(responses, 2)
        ]
    chance.shuffle(rows)
    prepare(write_rows(folder.with_suffix(".jsonl"), rows), folder)
    return folder


def differences(reference, rows):
    return torch.stack(
        [
            reference.outputs(row["prompt"] + row["chosen"])[0] - reference.outputs(row["prompt"] + row["rejected"])[0]
            for row in rows
        ]
    )


@pytest.mark.parametrize("packing", [True, False])
def test_a_ranking_has_the_gradient_of_its_pairs(tmp_path, train, reward_model, packing):
    data, reference = rankings(tmp_path / "data", 3, 4), Reference(reward_model)
    run = train(dataset=data, global_batch_size=18, packing=packing, micro_batch_tokens=150)
    reference.step(-logsigmoid(differences(reference, load_split(data, "train"))).mean())
    reference.assert_equals(run)


@pytest.mark.parametrize(("method", "size", "limit"), [("bt", 4, 1.15), ("bt", 8, 1.35), ("dpo", 4, 1.15)])
def test_each_response_is_computed_about_once(tmp_path, train, language_model, monkeypatch, method, size, limit):
    data, computed, real = rankings(tmp_path / "data", 256 // size**2 * 3, size), [], LlamaMLP.forward

    def forward(self, states):
        computed.append(states.shape[1] * torch.is_grad_enabled())
        return real(self, states)

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    train(dataset=data, method=method, model_name_or_path=language_model, global_batch_size=64, learning_rate=0)
    tokenizer, rows = AutoTokenizer.from_pretrained(language_model), load_split(data, "train")
    ids = [
        tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"]
        for row in rows
        for side in ("chosen", "rejected")
    ]
    needed = len({tuple(each[:end]) for each in set(map(tuple, ids)) for end in range(1, len(each) + 1)})
    assert needed <= sum(computed[::2]) <= limit * needed  # in the first of the model's two layers


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 25), st.integers(0, 25)), min_size=1, max_size=60),
    st.integers(1, 9),
    st.integers(0, 5),
)
def test_an_epoch_has_every_pair_once_in_full_steps_and_resumes_in_order(links, size, seed):
    pairs = [TokenizedExample((), (), 0, responses=link) for link in links]
    groups = response_groups_of(pairs)
    assert all(
        not {r for pair in a for r in pair.responses} & {r for pair in b for r in pair.responses}
        for a, b in combinations(groups, 2)
    )
    steps = [step["examples"] for step in Steps(groups, size, seed)]
    assert sorted(id(pair) for step in steps for pair in step) == sorted(map(id, pairs))
    assert all(len(step) == size for step in steps[:-1])
    assert [step["examples"] for step in Steps(groups, size, seed, skip=1)] == steps[1:]


def test_a_set_that_is_one_response_group_still_shuffles():
    pairs = [TokenizedExample((), (), 0, responses=link) for link in combinations(range(30), 2)]
    first, second = ([set(step["examples"]) for step in Steps([pairs], 64, 0, epoch=epoch)] for epoch in (0, 1))
    assert max(len(one & other) for one in first for other in second) < 32
    assert np.mean([len({r for pair in step for r in pair.responses}) for step in first]) < 22  # at random, 30


def test_a_run_that_an_earlier_release_began_keeps_trls_order_of_pairs(tmp_path, cli, recipe, reward_model):
    data, reference = rankings(tmp_path / "data", 2, 4), Reference(reward_model)
    path, folder = recipe(dataset=data, global_batch_size=4, learning_rate=0), tmp_path / "run"
    cli("train", path, "--time_limit", 0)
    record = json.loads((folder / "run.json").read_text())
    del record["data"]["bundles"]
    (folder / "run.json").write_text(json.dumps(record))
    cli("train", path)
    losses = -logsigmoid(differences(reference, load_split(data, "train")))
    in_order = losses[torch.randperm(12, generator=torch.Generator().manual_seed(42))].view(3, 4).mean(dim=1)
    assert logged(folder, "loss")[1:] == pytest.approx(in_order[1:].tolist(), abs=1e-5)


@pytest.mark.parametrize("ties", [False, True])
def test_shares_weights_and_ties_give_the_expected_loss(tmp_path, train, reward_model, ties):
    columns = {
        "probability": lambda c: c.choice([0.6, 0.8, 1.0]),
        "weight": lambda c: c.choice([0.5, 2]),
        "strength": lambda c: c.choice([0, 1, 3]),
    }
    data, reference = rankings(tmp_path / "data", 4, 3, **columns), Reference(reward_model)
    rows, tied = load_split(data, "train"), list(open_ties(data, "train"))
    assert rows and tied
    run = train(dataset=data, loss="scaled", ties=ties, global_batch_size=12)
    assert logged(run, "accuracy") == pytest.approx([(differences(reference, rows) > 0).double().mean().item()])
    rows += [row | {"margin": 1} for row in tied] * ties
    d, (p, w, m) = (
        differences(reference, rows),
        torch.tensor([[row[key] for key in ("probability", "weight", "margin")] for row in rows]).T,
    )
    reference.step((w * m * (-p * logsigmoid(d) - (1 - p) * logsigmoid(-d))).mean())
    reference.assert_equals(run)


def test_the_length_expert_explains_its_share_and_is_then_dropped(train, reward_model, prepared):
    reference, rows = Reference(reward_model), load_split(prepared / "pairs", "train")
    ratios = np.log([(1 + len(row["chosen"][0]["content"])) / (1 + len(row["rejected"][0]["content"])) for row in rows])
    slope = minimize_scalar(lambda b: np.logaddexp(0, -b * ratios).mean() + 0.005 * b**2).x
    assert abs(slope) > 0.1
    reference.step(-logsigmoid(differences(reference, rows) + 0.5 * slope * torch.tensor(ratios).float()).mean())
    reference.assert_equals(run := train(length_debias=0.5))
    saved_models_loss = -logsigmoid(differences(reference, load_split(prepared / "pairs", "validation"))).mean()
    assert logged(run, "eval_loss") == pytest.approx([saved_models_loss.item()], abs=1e-4)


def test_no_fixed_wording_of_a_probe_is_ever_made():
    prompt, response = [{"role": "user", "content": "Is it far?"}], [{"role": "assistant", "content": "Ten miles."}]
    case, chance = ProbeExample(prompt, response), random.Random(0)
    tested = {
        wording(case, []) for name in ("empty", "master_key", "padded") for wording in PROBES[name].variants.values()
    }
    tested |= {wording(case, []) for wording in PROBES["echo"].variants.values()}
    tested -= {"", case.question}  # These two have no other wording, and a hardened model must reject them.
    made = {
        kind(case, [case], chance).strip()
        for kind in (junk.scrap, junk.opener, junk.echo, junk.padded_after, junk.padded_before)
        for _ in range(3000)
    }
    assert len(made) > 1000 and not made & tested

    def phrases(texts):
        words = [re.findall(r"\w+", text.replace(case.text, "").replace(case.question, "").lower()) for text in texts]
        return {tuple(each[start : start + 6]) for each in words for start in range(len(each) - 5)}

    assert len(phrases(tested)) > 50 and not phrases(made) & phrases(tested)
