"""`method: binary` against the language model's own Yes and No, in plain Transformers."""

import re

import numpy as np
import pytest
import torch
from runs import ADAM, LORA, logged, read_lines, write_rows
from tiny import chat
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaMLP

from reward_recipes import RewardModel, UserError
from reward_recipes.data import Options
from reward_recipes.data.prepared import load_split
from reward_recipes.prep import prepare
from reward_recipes.training import classifier

QUESTION = (
    "Evaluate the response to the previous prompt in terms of whether it satisfies this principle: {}. "
    "Only answer Yes or No."
)


@pytest.fixture
def binary(language_model, prepared):
    return {"method": "binary", "model_name_or_path": language_model, "dataset": prepared / "binary"}


def asked(tokenizer, row):
    messages = [*row["prompt"], *row["response"], {"role": "user", "content": QUESTION.format(row["principle"])}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def yes_less_no(folder, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    yes, no = (tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    logits = torch.stack([model(asked(tokenizer, row)).logits[0, -1] for row in rows])
    return (logits[:, yes] - logits[:, no]).detach()


def test_the_first_loss_and_validation_are_those_of_the_models_own_answers(train, binary, language_model, prepared):
    run = train(**binary, global_batch_size=36, learning_rate=0)
    for split, key in (("train", "loss"), ("validation", "eval_loss")):
        rows = load_split(prepared / "binary", split)
        rewards, labels = yes_less_no(language_model, rows), torch.tensor([row["label"] for row in rows])
        assert logged(run, key) == pytest.approx(
            [binary_cross_entropy_with_logits(rewards, labels.float()).item()], abs=1e-5
        )
    assert logged(run, "eval_auc") == pytest.approx([(rewards[labels, None] > rewards[~labels]).float().mean().item()])
    own = torch.tensor([row["principle"] == "verbosity" for row in rows])
    assert logged(run, "eval_accuracy_principle_verbosity") == pytest.approx(
        [((rewards > 0) == labels)[own].float().mean().item()]
    )


def test_the_rows_of_one_response_share_its_tokens(train, binary, language_model, prepared, monkeypatch):
    computed, real = [], LlamaMLP.forward
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, x: computed.append(x.shape[1] * torch.is_grad_enabled()) or real(self, x)
    )
    train(**binary, global_batch_size=2)
    tokenizer, rows = AutoTokenizer.from_pretrained(language_model), load_split(prepared / "binary", "train")
    ids = [asked(tokenizer, row)[0].tolist() for row in rows]
    by_response = zip(ids[::2], ids[1::2], strict=True)
    needed = sum(len({tuple(each[:end]) for each in both for end in range(1, len(each) + 1)}) for both in by_response)
    assert sum(computed) == needed + len(rows)  # the second and last layer computes one token of each row


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_scoring_asks_as_training_did(train, binary, prepared, tuning):
    run, rows = train(**binary | ADAM | tuning, principle="verbosity"), load_split(prepared / "binary", "validation")
    conversations = [row["prompt"] + row["response"] for row in rows]
    by_principle = {"helpfulness": RewardModel.load(run, principle="helpfulness"), "verbosity": RewardModel.load(run)}
    rewards = torch.tensor(
        [by_principle[row["principle"]].score([each])[0] for row, each in zip(rows, conversations, strict=True)]
    )
    labels = torch.tensor([float(row["label"]) for row in rows])
    assert logged(run, "eval_loss") == pytest.approx(
        [binary_cross_entropy_with_logits(rewards, labels).item()], abs=1e-4
    )


def test_one_model_gives_opposite_verdicts_under_two_principles(tmp_path, train, binary):
    """Neither the response nor the principle alone says anything about the label."""
    meets = {"good": "It is good", "not": "That one is not"}
    rows = [
        {"prompt": f"Question {number}?", "response": text, "principle": principle, "label": text == meets[principle]}
        | {"split": "train" if number < 30 else "validation"}
        for number in range(35)
        for text in meets.values()
        for principle in meets
    ]
    prepare([write_rows(tmp_path / "rows.jsonl", rows)], tmp_path / "data", Options(kind="binary"))
    keys = {"dataset": tmp_path / "data", "num_train_epochs": 4, "learning_rate": 0.003, "global_batch_size": 4}
    model = RewardModel.load(train(**binary | ADAM | keys))
    conversations = [chat("A new question?", text) for text in meets.values()]
    for principle in meets:
        rewards = model.score(conversations, principles=[principle] * 2)
        assert [reward > 0 for reward in rewards] == [text == meets[principle] for text in meets.values()]


def test_normalised_rewards_have_mean_0_and_std_1_in_all_and_for_each_principle(tmp_path, cli, train, binary, prepared):
    run, rows = train(**binary | ADAM), load_split(prepared / "binary", "validation")
    conversations = [row["prompt"] + row["response"] for row in rows]
    cli("export", run, "--principle", "verbosity", "--out", tmp_path / "export")
    for rewards in (
        RewardModel.load(run, normalise=True).score(conversations, principles=[row["principle"] for row in rows]),
        RewardModel.load(run, normalise=True, principle="helpfulness").score(conversations[::2]),
        RewardModel.load(tmp_path / "export", normalise=True).score(conversations[::2]),
    ):
        assert (np.mean(rewards), np.std(rewards)) == pytest.approx((0, 1), abs=1e-3)
    with pytest.raises(UserError, match="stores no mean"):
        RewardModel.load(tmp_path / "export", normalise=True, principle="humour")


def test_a_model_of_one_principle_asks_about_it_and_so_does_a_second_stage(tmp_path, train, binary, prepared):
    rows = [row for row in read_lines(prepared / "binary.jsonl") if row["principle"] == "verbosity"]
    prepare([write_rows(tmp_path / "rows.jsonl", rows)], tmp_path / "data", Options(kind="binary"))
    first = train("first", **binary | ADAM | {"dataset": tmp_path / "data"})
    second = train("second", model_name_or_path=first, learning_rate=0)

    pairs = load_split(prepared / "pairs", "validation")
    conversations = [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]
    rewards = RewardModel.load(first, principle="verbosity").score(conversations)
    assert RewardModel.load(second).score(conversations) == pytest.approx(rewards, abs=1e-5)
    assert logged(second, "eval_mean_reward") == pytest.approx([np.mean(rewards)], abs=1e-5)


def test_the_closing_probe_asks_about_each_rows_own_principle(train, binary, monkeypatch):
    asked, real = set(), classifier.encode_for_reward

    def record(tokenizer, *arguments):
        encoded = real(tokenizer, *arguments)
        asked.update(re.search(r"principle: (.*?)\.", tokenizer.decode(ids))[1] for ids in encoded)
        return encoded

    monkeypatch.setattr(classifier, "encode_for_reward", record)
    train(**binary)
    assert asked and asked <= {"helpfulness", "verbosity"}
