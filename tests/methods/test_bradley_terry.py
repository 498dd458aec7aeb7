import json
from itertools import combinations

import datasets
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from runs import ADAM, LORA, Reference, assert_same_weights, logged, weights, write_rows
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import tiny_model
from transformers import AutoTokenizer
from trl import RewardConfig, RewardTrainer

from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.prep import prepare
from reward_recipes.tokens.examples import TokenizedExample, tokens_needed
from reward_recipes.training.steps import cut_step

FORMULAS = {
    "regular": lambda d, m: torch.log(1 + torch.exp(-d)),
    "margin": lambda d, m: torch.log(1 + torch.exp(m - d)),
    "scaled": lambda d, m: m * torch.log(1 + torch.exp(-d)),
}


@pytest.mark.parametrize("loss", FORMULAS)
def test_each_loss_and_its_gradient_match_the_formula(train, reward_model, prepared, loss):
    run, reference = train(loss=loss), Reference(reward_model)
    expected = FORMULAS[loss](*reference.pairs(prepared / "pairs", "train")).mean()
    assert logged(run, "loss") == pytest.approx([expected.item()], abs=1e-5)
    reference.step(expected)
    reference.assert_equals(run)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("budget", [1, 250, 10_000])
@pytest.mark.slow
def test_any_micro_batches_give_the_same_steps_down_to_a_last_single_pair(
    train, reward_model, prepared, packing, budget
):
    keys = {"global_batch_size": 8, "train_sampling_strategy": "sequential", "gradient_checkpointing": budget == 250}
    run, reference = train(loss="scaled", packing=packing, micro_batch_tokens=budget, **keys), Reference(reward_model)
    for step in (slice(0, 8), slice(8, 9)):
        reference.step(FORMULAS["scaled"](*reference.pairs(prepared / "pairs", "train"))[step].mean())
    reference.assert_equals(run)
    assert json.loads((run / "run.json").read_text())["packed"] == packing


@pytest.mark.parametrize("lora", [False, True])
def test_the_margin_loss_curve_is_stock_trls(tmp_path, train, language_model, prepared, lora):
    shared = {"learning_rate": 0.003, "num_train_epochs": 3, "logging_steps": 1, "lr_scheduler_type": "linear"}
    shared |= {"center_rewards_coefficient": 0.01}
    tokenizer = AutoTokenizer.from_pretrained(language_model, pad_token="<|reserved|>")
    stock = RewardTrainer(
        str(language_model),
        RewardConfig(tmp_path / "stock", per_device_train_batch_size=4, bf16=False, save_strategy="no", **shared),
        train_dataset=datasets.load_dataset(str(prepared / "pairs"), cache_dir=tmp_path / "cache")["train"],
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules="all-linear") if lora else None,
    )
    stock.train()
    expected = [entry["loss"] for entry in stock.state.log_history if "loss" in entry]
    run = train(model_name_or_path=language_model, loss="margin", **ADAM | shared | (LORA if lora else {}))
    assert len(expected) == 9
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("budget", [1, 300, 10_000])
def test_validation_figures_are_those_of_the_nine_pairs(train, reward_model, prepared, budget):
    run = train(loss="scaled", learning_rate=0, micro_batch_tokens=budget)
    differences, margins = Reference(reward_model).pairs(prepared / "pairs", "validation")
    figures = {"loss": FORMULAS["scaled"](differences, margins), "accuracy": (differences > 0).float()}
    for name, values in figures.items():
        assert logged(run, f"eval_{name}") == pytest.approx([values.mean().item()], abs=1e-5)
        for strength in (1, 2, 3):
            expected = values[margins == strength].mean().item()
            assert logged(run, f"eval_{name}_strength_{strength}") == pytest.approx([expected], abs=1e-5)


@pytest.mark.exhaustive
def test_compiled_layers_train_the_same_adapter(train):
    keys = LORA | {"global_batch_size": 4, "learning_rate": 0.1, "gradient_checkpointing": True, "eval_strategy": "no"}
    assert_same_weights(train("compiled", torch_compile=True, **keys), train(**keys))


def test_ties_are_counted_and_wrong(tmp_path, train):
    blank = tiny_model(tmp_path / "blank", head=True)
    save_file(weights(blank) | {"score.weight": torch.zeros(1, 32)}, blank / "model.safetensors")
    run = train(model_name_or_path=blank, learning_rate=0)
    assert logged(run, "eval_ties") == [9]
    assert logged(run, "eval_accuracy") == [0]


def test_only_the_regular_loss_takes_pairs_without_strength(tmp_path, cli, recipe):
    rows = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(4)]
    prepare([write_rows(tmp_path / "plain.jsonl", rows)], tmp_path / "plain")
    path = recipe(dataset=tmp_path / "plain")
    for loss in ("margin", "scaled"):
        assert "needs strengths" in cli("train", path, "--loss", loss, status=2)
    cli("train", path)
    assert 0 < logged(tmp_path / "run", "loss")[0] < 2


def test_over_length_pairs_are_counted_per_split_and_an_empty_split_is_an_error(
    tmp_path, cli, recipe, reward_model, prepared
):
    assert "no usable row" in cli("train", recipe(max_length=10), status=2)
    printed, tokenizer = cli("train", recipe(max_length=60)), AutoTokenizer.from_pretrained(reward_model)
    for split, counts in json.loads((tmp_path / "run" / "run.json").read_text())["data"]["splits"].items():
        over = sum(
            any(
                len(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"]) > 60
                for side in ("chosen", "rejected")
            )
            for row in load_split(prepared / "pairs", split)
        )
        assert counts == {"kept": 9 - over, "dropped": {"over max_length": over}}
        assert f"{split}: {9 - over} of 9 rows kept; dropped {over} over max_length" in printed


@pytest.mark.parametrize(
    ("family", "keys", "agree"),
    [
        ("llama", {}, True),
        ("bert", {}, True),
        ("llama", {"disable_dropout": False}, False),
        ("llama", LORA | {"lora_dropout": 0.5}, False),
    ],
)
@pytest.mark.slow
def test_training_passes_agree_unless_the_recipe_asks_for_dropout(tmp_path, train, family, keys, agree):
    base = tiny_model(tmp_path / "base", family, head=True, attention_dropout=0.5)
    if keys.get("use_peft"):  # an adapter's dropout shows only once its factors are not zero
        base = train("first", model_name_or_path=base, **LORA)
    first, second = logged(train(model_name_or_path=base, learning_rate=0, num_train_epochs=2, **keys), "loss")
    assert (abs(first - second) < 1e-5) == agree


@pytest.mark.slow
def test_an_encoder_without_a_template_learns_on_padded_batches(tmp_path, cli, recipe):
    base = tiny_model(tmp_path / "bert", "bert", template=None)
    printed = cli(
        "train",
        recipe(model_name_or_path=base, **ADAM | {"learning_rate": 0.003, "global_batch_size": 9, "max_steps": 25}),
    )
    assert "Using padded batches: it is an encoder" in printed
    assert logged(tmp_path / "run", "accuracy")[-1] == 1


def test_the_output_describes_itself_and_repeats_the_run(tmp_path, train, cli, prepared):
    run = train(report_to="tensorboard", **ADAM)
    record, fingerprint = json.loads((run / "run.json").read_text()), read_manifest(prepared / "pairs")["fingerprint"]
    assert record["data"]["fingerprint"] == fingerprint
    assert record["versions"]["torch"] == torch.__version__
    assert fingerprint in (run / "README.md").read_text()
    assert yaml.safe_load((run / "recipe.yaml").read_text())["global_batch_size"] == 4
    events = EventAccumulator(str(next(run.rglob("events.out*")))).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(logged(run, "loss"))
    cli("train", run / "recipe.yaml", "--output_dir", tmp_path / "again")
    assert_same_weights(run, tmp_path / "again", tolerance=0)


@pytest.mark.parametrize("keys", [{}, LORA, LORA | {"load_in_4bit": True}])
@pytest.mark.slow
def test_bf16_training_keeps_updates_smaller_than_a_bf16_step(train, cli, recipe, reward_model, keys):
    trained = weights(train(bf16=True, **ADAM | keys | {"learning_rate": 1e-6, "max_steps": 1}))
    head = next(value for name, value in trained.items() if "score" in name)
    start = weights(reward_model)["score.weight"]
    assert (head - (start.bfloat16() if keys else start)).abs().median().item() == pytest.approx(1e-6, rel=0.05)
    assert "would lose every update" in cli("train", recipe("pure", dtype="bfloat16"), status=2)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=20),
    st.integers(1, 200),
    st.integers(1, 5),
    st.booleans(),
)
def test_a_step_is_cut_into_whole_rounds_within_the_budget(sizes, budget, ranks, packed):
    def ids(prompt, token, length):
        return torch.tensor([prompt] * 7 + [token] * length, dtype=torch.int32).numpy()

    examples = [
        TokenizedExample((ids(p, 10 + n, a), ids(p, 50 + n, b)), (1.0,), p) for n, (p, a, b) in enumerate(sizes)
    ]
    rounds = cut_step(examples, budget, ranks, packed)
    batches = [batch for batches in rounds for batch in batches]
    assert {len(batches) for batches in rounds} == {ranks}
    assert sorted(id(example) for batch in batches for example in batch) == sorted(map(id, examples))
    for batch in filter(lambda batch: len(batch) > 1, batches):
        widest = max(len(each) for example in batch for each in example.sequences)
        assert (tokens_needed(batch) if packed else 2 * len(batch) * widest) <= budget


@pytest.mark.parametrize(("rankings", "ranks", "most_responses"), [(1, 8, 5), (2, 8, 6), (3, 4, 8), (8, 8, 8)])
def test_rankings_are_split_between_ranks_only_where_the_slowest_rank_gains(rankings, ranks, most_responses):
    def ids(prompt, response):
        return torch.tensor([prompt] * 10 + [100 + response] * 100, dtype=torch.int32).numpy()

    cells = sorted(combinations(range(8), 2), key=lambda pair: (pair[0] // 4, pair[1] // 4, pair[0] // 2))
    examples = [
        TokenizedExample((ids(prompt, a), ids(prompt, b)), (1.0,), prompt, responses=(8 * prompt + a, 8 * prompt + b))
        for prompt in range(rankings)
        for a, b in cells
    ]
    (batches,) = cut_step(examples, 16384, ranks, packed=True)
    assert max(map(tokens_needed, batches)) <= 10 + 100 * most_responses
