"""DPO against plain PyTorch and stock TRL."""

import json
import math

import pytest
import torch
from datasets import Dataset
from grids import exhaustive
from ranks import forked
from runs import ADAM, LORA, ROOT, assert_same_weights, launcher, logged, read_lines, weights
from tiny import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from reward_recipes.data.prepared import load_split

TRL_LOGS = ["loss", "grad_norm", "entropy", "mean_token_accuracy", "rewards/accuracies", "rewards/margins"]
TRL_LOGS += [f"{name}/{side}" for name in ("logits", "logps", "rewards") for side in ("chosen", "rejected")]


@pytest.fixture
def dpo(language_model):
    return {"method": "dpo", "model_name_or_path": language_model, "beta": 0.3, "learning_rate": 0.02}


def log_probabilities(model, tokenizer, rows):
    """Of each pair's two responses, one unpadded conversation at a time."""
    sums = []
    for row in rows:
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        for side in ("chosen", "rejected"):
            ids = tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")["input_ids"]
            each = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            sums.append(each[start - 1 :].sum())
    return torch.stack(sums).view(-1, 2)


@pytest.mark.parametrize(
    "loss, at_start, formula, keys",
    [
        ("regular", math.log(2), lambda x, m: torch.log(1 + torch.exp(-x)), {}),
        (
            "margin",
            (1.3132617 + 2.1269280 + 3.0485874) / 3,
            lambda x, m: torch.log(1 + torch.exp(m - x)),
            {"packing": False},
        ),
        (
            "scaled",
            2 * math.log(2),
            lambda x, m: m * torch.log(1 + torch.exp(-x)),
            {"micro_batch_tokens": 100, "gradient_checkpointing": True},
        ),
    ],
)
@pytest.mark.slow
def test_each_loss_and_its_gradient_match_the_formula(
    train, dpo, language_model, prepared, loss, at_start, formula, keys
):
    run = train(**dpo | keys, loss=loss, num_train_epochs=2)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(language_model),
        AutoTokenizer.from_pretrained(language_model),
    )
    rows = load_split(prepared / "pairs", "train")
    reference, expected = log_probabilities(model, tokenizer, rows).detach(), []
    optimiser = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(2):
        chosen, rejected = (log_probabilities(model, tokenizer, rows) - reference).T
        value = formula(0.3 * (chosen - rejected), torch.tensor([row["margin"] for row in rows])).mean()
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        expected.append(value.item())
    assert expected[0] == pytest.approx(at_start) and expected[1] < expected[0] - 0.1
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_regular_loss_gives_stock_trls_weights_and_logs(tmp_path, train, dpo, language_model, prepared):
    run = train(**dpo, num_train_epochs=3, micro_batch_tokens=150)
    settings = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1, "bf16": False}
    args = DPOConfig(tmp_path / "stock", 9, num_train_epochs=3, beta=0.3, learning_rate=0.02, use_cpu=True, **settings)
    stock = DPOTrainer(
        str(language_model), args=args, train_dataset=Dataset.from_list(load_split(prepared / "pairs", "train"))
    )
    stock.train()
    torch.testing.assert_close(weights(run), dict(stock.model.state_dict()), atol=1e-5, rtol=1e-4)
    theirs = [entry for entry in stock.state.log_history if "loss" in entry]
    assert all(logged(run, key) for key in theirs[0])
    for key in TRL_LOGS:  # at the first step, accuracy hangs on rounding
        assert logged(run, key)[1:] == pytest.approx([entry[key] for entry in theirs[1:]], abs=2e-4, rel=1e-4), key


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [{}, LORA, LORA | {"load_in_4bit": True}], ids=["full", "lora", "qlora"])
def test_eval_gives_the_implicit_reward_that_training_validated(tmp_path, cli, train, dpo, prepared, tuning):
    base = tiny_model(tmp_path / "base", hidden_size=64)
    run = train(**dpo | ADAM | tuning | {"model_name_or_path": base})
    assert not (run / "ref").exists() and not (run / "reference.json").exists()
    cli("eval", run, "--data", prepared / "pairs", "--out", tmp_path / "eval")
    gaps = torch.tensor(
        [row["chosen_score"] - row["rejected_score"] for row in read_lines(tmp_path / "eval" / "scores.jsonl")]
    )
    assert 0.3 * gaps.mean() == pytest.approx(logged(run, "eval_rewards/margins")[-1], abs=1e-3)
    assert json.loads((tmp_path / "eval" / "results.json").read_text())["accuracy"] == pytest.approx(
        logged(run, "eval_accuracy")[-1]
    )
    cli("score", run, prepared / "pairs", "--split", "validation", "--out", tmp_path / "scored.jsonl")
    scored = [row["chosen_reward"] - row["rejected_reward"] for row in read_lines(tmp_path / "scored.jsonl")]
    assert scored == pytest.approx(gaps.tolist(), abs=1e-3)
    assert "is a policy" in cli("serve", run, "--port", 0, status=2)
    if "load_in_4bit" not in tuning:
        rows, tokenizer = load_split(prepared / "pairs", "validation"), AutoTokenizer.from_pretrained(run)
        trained, start = (
            log_probabilities(AutoModelForCausalLM.from_pretrained(each), tokenizer, rows) for each in (run, base)
        )
        assert gaps.abs().min() > 0.01
        torch.testing.assert_close(gaps, (trained - start) @ torch.tensor([1.0, -1.0]), atol=1e-3, rtol=1e-3)
    tiny_model(base, hidden_size=64, seed=1)
    assert str(base) in cli("eval", run, "--data", prepared / "pairs", "--out", tmp_path / "again", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_a_resumed_run_keeps_its_reference(train, dpo, tuning):
    keys = dpo | ADAM | tuning | {"loss": "margin", "num_train_epochs": 2}
    assert not (train(**keys, time_limit="0.0001") / "trainer_state.json").exists()
    resumed, straight = train(**keys), train("straight", **keys)
    assert_same_weights(resumed, straight, 1e-6)
    assert logged(resumed, "eval_loss") == pytest.approx(logged(straight, "eval_loss"))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"loss_type": "ipo"}, "Use `loss`"),
        ({"label_smoothing": 0.1}, "the losses that `loss` names"),
        ({"beta": 0}, "no gradient"),
        ({"method": "bt"}, "`beta` takes effect only with `method: dpo` or `method: rloo`"),
        ({"num_generations": 4}, "`method: rloo`"),
        (LORA | {"lora_task_type": "SEQ_CLS"}, "CAUSAL_LM"),
        (LORA | {"lora_modules_to_save": ["lm_head"]}, "would not train"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(cli, recipe, dpo, keys, message):
    assert message in cli("train", recipe(**dpo | keys), status=2)


def test_a_reward_model_is_no_policy(cli, recipe):
    assert "is not a language model" in cli("train", recipe(method="dpo"), status=2)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [exhaustive({}), LORA], ids=["full", "lora"])
def test_two_ranks_under_zero3_equal_one_process(tmp_path, train, recipe, dpo, tuning):
    keys = (
        dpo
        | ADAM
        | tuning
        | {"loss": "scaled", "micro_batch_tokens": 110, "learning_rate": 0.001, "adam_epsilon": 1e-4}
    )
    sharded = recipe(**keys, accelerate_config=ROOT / "accelerate_configs" / "zero3.yaml", gradient_checkpointing=True)
    assert "Using the packed path" in forked(*launcher("--multi_gpu", "--num_processes", 2), sharded)
    alone = train("alone", **keys)
    assert_same_weights(tmp_path / "run", alone)
    for key in [*TRL_LOGS[:2], "eval_loss", "eval_logps/chosen"]:
        assert logged(tmp_path / "run", key) == pytest.approx(logged(alone, key), abs=1e-3, rel=1e-3)
