"""The Pairwise Justifier against plain PyTorch and stock TRL, and how its verdicts are counted."""

import json
import re

import pytest
import torch
from datasets import Dataset
from ranks import forked
from runs import ADAM, LORA, ROOT, assert_same_weights, launcher, logged, read_lines, weights, write_rows
from tiny import chat
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from reward_recipes import compare, evaluate, prepare
from reward_recipes.chat.justifications import with_responses_swapped
from reward_recipes.clients.generator import Reply
from reward_recipes.clients.local import LocalModel
from reward_recipes.data.prepared import load_split
from reward_recipes.methods.justifier.judging import Justifier
from reward_recipes.scoring.protocols import LoadOptions

ROWS = [
    {
        "preference_strength": -1,
        "preference_statement": "@Response 1 is slightly better.",
        "preference_elaboration": "@Response 2 is not.",
    },
    {"preference_strength": 3, "justification": "Response 2 is good, and the first is not."},
    {"preference_strength": 2},
]
# What each row teaches: with the chosen response first and with it second, any explanation, and the verdict's degree.
TAUGHT = [
    (
        "It is",
        "no",
        "@Response 2 is not. @Response 1 is slightly better.",
        "@Response 1 is not. @Response 2 is slightly better.",
        "slightly ",
    ),
    ("no", "It is", None, "Response 2 is good, and the first is not.", "much "),
    ("no", "It is", None, None, ""),
]


def question(prompt, first, second, request="Give only your verdict."):
    return f"{prompt}\n\n@Response 1:\n{first}\n\n@Response 2:\n{second}\n\nWhich response is better? {request}"


def texts(explain=True):
    for number, (chosen, rejected, *reasons, degree) in enumerate(TAUGHT):
        for winner, shown in ((1, (chosen, rejected)), (2, (rejected, chosen))):
            verdict = f"Verdict: @Response {winner} is {degree}better."
            yield chat(question(f"train {number}", *shown), verdict)
            if explain and (reason := reasons[winner - 1]):
                yield chat(
                    question(f"train {number}", *shown, "Explain, then give your verdict."), f"{reason}\n\n{verdict}"
                )


@pytest.fixture
def keys(tmp_path, language_model):
    rows = [
        {"prompt": f"{split} {number}", "response_1": "It is", "response_2": "no", "split": split} | row
        for split in ("train", "validation")
        for number, row in enumerate(ROWS)
    ]
    prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "pairs")
    paths = {"model_name_or_path": language_model, "dataset": tmp_path / "pairs"}
    return paths | {"method": "justifier", "learning_rate": 0.1, "num_train_epochs": 2}


@pytest.mark.parametrize("more", [{"micro_batch_tokens": 100}, {"packing": False}, {"verdict_only": True}])
@pytest.mark.slow
def test_the_loss_is_the_mean_over_the_targets_tokens(train, keys, language_model, more):
    run, tokenizer = train(**keys | more), AutoTokenizer.from_pretrained(language_model)
    model, expected = AutoModelForCausalLM.from_pretrained(language_model), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        losses = []
        for messages in texts(explain="verdict_only" not in more):
            start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
            ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][0]
            losses.append(
                torch.nn.functional.cross_entropy(
                    model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"
                )
            )
        optimiser.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        optimiser.step()
        expected.append(loss.item())
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_stock_trl_reaches_the_same_weights_on_the_same_text(tmp_path, cli, recipe, keys, language_model):
    assert re.search(
        "1 pairs are explained in both orders, 1 in their own order only, .* and 1 train on",
        cli("train", recipe(**keys)),
    )
    rows = [{"prompt": messages[:1], "completion": messages[1:]} for messages in texts()]
    settings = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1, "bf16": False}
    args = SFTConfig(tmp_path / "stock", len(rows), num_train_epochs=2, learning_rate=0.1, use_cpu=True, **settings)
    (stock := SFTTrainer(str(language_model), args=args, train_dataset=Dataset.from_list(rows))).train()
    torch.testing.assert_close(weights(tmp_path / "run"), dict(stock.model.state_dict()), atol=1e-5, rtol=1e-4)
    for key in ("loss", "grad_norm", "mean_token_accuracy"):
        assert logged(tmp_path / "run", key) == pytest.approx(
            [logs[key] for logs in stock.state.log_history if key in logs], abs=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, LORA | ADAM | {"accelerate_config": ROOT / "accelerate_configs" / "zero3.yaml"}])
def test_two_ranks_stop_resume_and_match_one(tmp_path, train, recipe, keys, more):
    keys |= more | {"global_batch_size": 2, "learning_rate": 0.003}  # the last step leaves a rank without work
    command = [*launcher("--multi_gpu", "--num_processes", 2), recipe(**keys)]
    if more:
        assert "stopped at step 1" in forked(*command, "--time_limit", 0)
    forked(*command)
    alone = train("alone", **keys | {"accelerate_config": "none"})
    assert_same_weights(tmp_path / "run", alone, tolerance=1e-3)
    for key in ("loss", "grad_norm", "eval_loss", "eval_order_agreement"):
        assert logged(tmp_path / "run", key) == pytest.approx(logged(alone, key), abs=1e-4, rel=1e-4) != []


@pytest.mark.slow
def test_pairs_that_do_not_say_which_was_which_train_on_verdicts(tmp_path, cli, recipe, keys):
    rows = [row | {"split": split} for split in ("train", "validation") for row in load_split(keys["dataset"], split)]
    assert [row.get("chosen_position") for row in rows[:3]] == [1, 2, None]
    prepare(write_rows(tmp_path / "again.jsonl", rows), tmp_path / "again")
    assert load_split(tmp_path / "again", "train") == load_split(keys["dataset"], "train")
    older = [{key: value for key, value in row.items() if key != "chosen_position"} for row in rows]
    prepare(write_rows(tmp_path / "older.jsonl", older), tmp_path / "older")
    assert "2 justifications are not used" in cli("train", recipe(**keys | {"dataset": tmp_path / "older"}))
    cli("train", recipe("verdicts", **keys, verdict_only=True))
    assert_same_weights(tmp_path / "run", tmp_path / "verdicts")


@pytest.mark.parametrize(
    ("text", "swapped"),
    [
        ("@Response 1 beats response 2's 12 steps, by 2.5.", "@Response 2 beats response 1's 12 steps, by 2.5."),
        ("Response #2 is right. A list helps.", "Response #1 is right. A list helps."),
        *(
            (f"Response 1 is better than {words}.", None)
            for words in ("2", "R2", "the second", "B", "the one on the right", "the 2nd")
        ),
        ("Response 1 is better. Left is right.", None),
        ("Response 1 is better. A is concise.", None),
        ("Responses 1 and 2 differ, and Response 1 wins.", None),
        ("La première est meilleure.", None),
    ],
)
def test_references_are_all_turned_round_or_none(text, swapped):
    assert with_responses_swapped(text) == swapped
    assert swapped is None or with_responses_swapped(swapped) == text


@pytest.mark.slow
def test_the_fast_mode_reads_the_odds_that_validation_did(tmp_path, cli, train, keys):
    run, pairs = train(**keys | ADAM | LORA), keys["dataset"]
    cli("export", run, "--out", export := tmp_path / "export")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)

    def odds_of_one(*case):
        text = tokenizer.apply_chat_template(chat(question(*case), "")[:1], add_generation_prompt=True, tokenize=False)
        logits = model(**tokenizer(f"{text}Verdict: @Response ", add_special_tokens=False, return_tensors="pt")).logits[
            0, -1
        ]
        return (logits[tokenizer.convert_tokens_to_ids("1")] - logits[tokenizer.convert_tokens_to_ids("2")]).item()

    for judge in (run, export):
        cli("score", judge, pairs, "--split", "validation", "--fast", "--out", tmp_path / "scored.jsonl", "--overwrite")
        expected = [odds_of_one("validation 0", "It is", "no"), -odds_of_one("validation 0", "no", "It is")]
        assert read_lines(tmp_path / "scored.jsonl")[0]["log_odds"] == pytest.approx(expected, abs=1e-4)
    results = evaluate(run, pairs, tmp_path / "eval", fast=True)
    assert [results["accuracy"], results["verdicts"]["order_agreement"]] == [
        logged(run, f"eval_{key}")[-1] for key in ("accuracy", "order_agreement")
    ]
    for words in (["score", run, ROOT / "recipes" / "demo_answers.jsonl", "--out", tmp_path / "s"], ["serve", run]):
        assert "no reward for one alone" in cli(*words, status=2)


@pytest.mark.slow
def test_it_writes_what_plain_transformers_does_and_shortens_both_responses(train, keys):
    run, pair = train(**keys), (chat("Why?", "It is"), chat("Why?", "no"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    judge = Justifier.from_options(run, LoadOptions(max_length=300))
    short, long = judge.judge([pair, (chat("Why?", "a" * 900), chat("Why?", "b" * 900))])
    messages = chat(question("Why?", "no", "It is", "Explain, then give your verdict."), "")[:1]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=150, do_sample=False)[0, ids.shape[1] :]
    assert short.explanations[1] == tokenizer.decode(written, skip_special_tokens=True)
    assert (short.truncated, long.truncated, short.verdicts, short.gap < 0) == (False, True, [None, None], True)


@pytest.fixture
def scripted(train, keys, monkeypatch):
    """Return a run whose model writes what `answer(first, second)` gives."""

    def use(answer):
        def replies(self, prompts, seed):
            shown = [
                re.search("Response 1:\n(.*)\n\n@Response 2:\n(.*)\n", self.tokenizer.decode(ids)) for ids in prompts
            ]
            return [Reply(answer(*match.groups()), True, 0, 0) for match in shown]

        monkeypatch.setattr(LocalModel, "replies", replies)
        return train(**keys)

    return use


BENCHMARK_ROWS = {
    "none": {"chosen": "good", "rejected": "bad"},
    "rewardbench2": {"subset": "Precise IF", "chosen": ["good"], "rejected": ["bad", "worse", "worst"]},
    "rmbench": {"domain": "chat", "chosen": ["good", "good!", "good!!"], "rejected": ["bad", "worse", "worst"]},
}


@pytest.mark.parametrize("benchmark", BENCHMARK_ROWS)
@pytest.mark.slow
def test_always_naming_response_1_earns_nothing(tmp_path, scripted, benchmark):
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": "Why?"} | BENCHMARK_ROWS[benchmark]])
    results = evaluate(
        scripted(lambda *_: "Verdict: @Response 1 is better."), data, tmp_path / "first", benchmark=benchmark
    )
    assert (results["accuracy"], results["verdicts"]) == (
        0,
        {"order_agreement": 0, "unreadable": 0, "first_position": 1},
    )
    right = scripted(lambda first, _: f"Verdict: @Response {1 if 'good' in first else 2} is much better.")
    assert evaluate(right, data, tmp_path / "right", benchmark=benchmark)["accuracy"] == 1


@pytest.mark.slow
def test_verdicts_are_counted_shown_and_compared_with_a_scalar_model(tmp_path, cli, scripted, reward_model):
    def answer(first, second):
        if first == "mumble":
            return "Verdict: @Response 2 is better. Or is it?"
        return f"<b>{first} it is.\n\nVerdict: @Response {1 if 'good' in first else 2} is better."

    sides = [("good", "bad"), ("bad", "good"), ("good", "mumble"), ("good", "good too")]
    data = write_rows(
        tmp_path / "data.jsonl", [{"prompt": "Why?", "chosen": one, "rejected": other} for one, other in sides]
    )
    results = evaluate(run := scripted(answer), data, tmp_path / "judge")
    assert (results["accuracy"], results["ties"]) == (1 / 4, 2 / 4)
    assert results["verdicts"] == {"order_agreement": 2 / 4, "unreadable": 1 / 8, "first_position": 5 / 8}
    assert "&lt;b&gt;bad it is." in (tmp_path / "judge" / "report.html").read_text()
    cli("eval", "--scored", tmp_path / "judge" / "scores.jsonl", "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again" / "results.json").read_text())["verdicts"] == results["verdicts"]

    scalar = evaluate(reward_model, data, tmp_path / "scalar")
    judged = compare([tmp_path / "scalar", tmp_path / "judge"])["evaluations"][1]["figures"]["accuracy"]
    assert judged["difference"] == 1 / 4 - scalar["accuracy"]
    assert "2 have no verdict" in cli("score", run, data, "--out", tmp_path / "scored.jsonl")
    rows = read_lines(tmp_path / "scored.jsonl")
    assert [row["verdict"] for row in rows] == ["chosen", "rejected", None, None]
    assert rows[0]["explanation"] == answer("good", "bad")
    assert "--fast is not for" in cli("eval", reward_model, "--data", data, "--fast", "--out", tmp_path / "x", status=2)


def test_a_pairs_weight_and_probability_give_its_expected_loss(tmp_path, train, language_model):
    pairs = [(3.0, 0.75), (0.5, 1.0)]
    rows = [
        {"prompt": f"{split} {number}", "chosen": "It is", "rejected": "no", "split": split}
        | {"weight": weight, "probability": probability}
        for split in ("train", "validation")
        for number, (weight, probability) in enumerate(pairs)
    ]
    prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "pairs")
    run = train("a $(touch X)", method="justifier", model_name_or_path=language_model, dataset=tmp_path / "pairs")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(language_model),
        AutoTokenizer.from_pretrained(language_model),
    )

    def loss_and_tokens(asked, winner):
        conversation = chat(asked, f"Verdict: @Response {winner} is better.")
        start = len(tokenizer.apply_chat_template(conversation[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(conversation, return_tensors="pt")["input_ids"]
        logits = model(ids).logits[0, start - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum").item(), len(logits)

    total = tokens = 0
    for number, (weight, probability) in enumerate(pairs):
        for winner, shown in ((1, ("It is", "no")), (2, ("no", "It is"))):
            asked = question(f"train {number}", *shown)
            loss, count = loss_and_tokens(asked, winner)
            total += weight * (probability * loss + (1 - probability) * loss_and_tokens(asked, 3 - winner)[0])
            tokens += count
    assert logged(run, "loss") == pytest.approx([total / tokens], abs=1e-4)
    assert "reward-recipes score 'a $(touch X)' pairs.jsonl" in (run / "README.md").read_text()
