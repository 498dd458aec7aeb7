import json
import os
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from ranks import forked
from runs import ADAM, CONVERSATIONS, LORA, assert_same_weights, logged, weights
from tiny import plain_rewards, tiny_model
from transformers import AutoModel, AutoModelForSequenceClassification

from reward_recipes import RewardModel
from reward_recipes.data.prepared import load_split
from reward_recipes.export import writing


def validation_conversations(prepared):
    rows = load_split(prepared / "pairs", "validation")
    return [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {}),
        ("llama", LORA),
        ("llama", LORA | {"use_rslora": True, "lora_target_modules": ["q_proj"], "lora_modules_to_save": ["norm"]}),
        ("llama", LORA | {"use_dora": True}),
        ("gpt2", LORA),
        ("gemma3", {}),
        ("gemma3", LORA),
        ("bert", {}),
        ("bert", LORA),
    ],
)
@pytest.mark.slow
def test_the_run_and_its_export_give_the_rewards_of_training(tmp_path, train, cli, prepared, family, keys):
    base = tiny_model(tmp_path / "base", family, dtype=torch.bfloat16)
    run = train(model_name_or_path=base, **ADAM, **keys)
    torch.manual_seed(123)
    cli("export", run, "--out", tmp_path / "export")
    conversations = validation_conversations(prepared)
    rewards = RewardModel.load(run).score(conversations)
    assert [min(rewards), max(rewards)] == pytest.approx(
        logged(run, "eval_min_reward") + logged(run, "eval_max_reward"), abs=1e-4
    )
    assert plain_rewards(tmp_path / "export", conversations) == pytest.approx(rewards, abs=1e-4)
    assert not [name for name in weights(tmp_path / "export") if "lm_head" in name or "lora" in name]


def test_a_base_saved_without_its_prefix_exports_in_several_shards(tmp_path, train, cli, monkeypatch):
    base = tiny_model(tmp_path / "base")
    AutoModel.from_pretrained(base).save_pretrained(base)
    run = train(model_name_or_path=base, **ADAM, **LORA)
    monkeypatch.setattr(writing, "SHARD_PARAMETERS", 5000)
    cli("export", run, "--out", tmp_path / "export")
    assert len(list((tmp_path / "export").glob("*.safetensors"))) > 3
    expected = RewardModel.load(run).score(CONVERSATIONS)
    assert plain_rewards(tmp_path / "export", CONVERSATIONS) == pytest.approx(expected, abs=1e-4)


def test_peft_itself_reads_our_adapter(train, language_model):
    run = train(model_name_or_path=language_model, **ADAM, **LORA)
    scorer = RewardModel.load(run)
    base = AutoModelForSequenceClassification.from_pretrained(language_model, num_labels=1)
    ids = scorer.tokenizer.apply_chat_template(CONVERSATIONS[0], return_tensors="pt")["input_ids"]
    found = PeftModel.from_pretrained(base, run)(input_ids=ids).logits.item()
    assert found == pytest.approx(scorer.score(CONVERSATIONS[:1])[0], abs=1e-4)


@pytest.mark.slow
def test_a_fresh_process_under_another_seed_gives_the_trained_rewards(tmp_path, train, cli, language_model, prepared):
    run = train(model_name_or_path=language_model, **ADAM, **LORA)
    cli("export", run, "--out", tmp_path / "export")
    program = (
        "import sys, torch, reward_recipes; torch.manual_seed(999)\n"
        f"conversations = {validation_conversations(prepared)}\n"
        "for path in sys.argv[1:]: print('max', max(reward_recipes.RewardModel.load(path).score(conversations)))"
    )
    printed = forked(sys.executable, "-c", program, run, tmp_path / "export", cwd="/")
    found = [float(line.split()[1]) for line in printed.splitlines() if line.startswith("max ")]
    assert found == pytest.approx(logged(run, "eval_max_reward") * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"load_in_4bit": True}, 1e-4),
        ({"load_in_4bit": True, "use_bnb_nested_quant": True}, 1e-4),
        ({"load_in_8bit": True}, 0.05),
    ],
)
@pytest.mark.slow
def test_qlora_is_scored_as_trained_and_merged_into_the_dequantised_base(
    tmp_path, train, cli, prepared, keys, tolerance
):
    base = tiny_model(tmp_path / "base", hidden_size=64, head_dim=16)
    run, conversations = train(model_name_or_path=base, **ADAM, **LORA, **keys), validation_conversations(prepared)
    assert {value.dtype for value in weights(run).values()} == {torch.float32}
    rewards = RewardModel.load(run).score(conversations)
    assert [max(rewards)] == pytest.approx(logged(run, "eval_max_reward"), abs=tolerance)
    assert "Drift in rewards from the trained model: at most" in cli("export", run, "--out", tmp_path / "export")
    assert plain_rewards(tmp_path / "export", conversations) == pytest.approx(rewards, abs=tolerance)

    if keys.get("load_in_4bit"):  # the fault: the same adapter on the original weights
        notes = json.loads((run / "reward_model.json").read_text()) | {"quantization": None}
        (run / "reward_model.json").write_text(json.dumps(notes))
        assert RewardModel.load(run).score(conversations) != pytest.approx(rewards, abs=0.01)


def test_export_in_bf16_keeps_a_change_that_is_smaller_than_its_steps(tmp_path, train, cli):
    base = tiny_model(tmp_path / "base", dtype=torch.bfloat16)
    run = train(model_name_or_path=base, **ADAM | {"learning_rate": 1e-4}, **LORA)
    cli("export", run, "--out", tmp_path / "exact")
    cli("export", run, "--out", tmp_path / "export", "--dtype", "bfloat16")
    dtypes = {name: value.dtype for name, value in weights(tmp_path / "export").items()}
    assert dtypes.pop("score.weight") == torch.float32
    assert set(dtypes.values()) == {torch.bfloat16}
    before, exact, saved = (
        torch.cat([value.double().flatten() for name, value in weights(folder).items() if "_proj" in name])
        for folder in (base, tmp_path / "exact", tmp_path / "export")
    )
    change = exact - before
    assert ((exact.bfloat16() - before) @ change / (change @ change)).item() < 0.7  # to the nearest value
    assert ((saved - before) @ change / (change @ change)).item() == pytest.approx(1, abs=0.1)


def test_a_disk_that_is_too_small_is_found_before_anything_is_written(tmp_path, cli, reward_model, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "GB free" in cli("export", reward_model, "--out", tmp_path / "export", status=2)
    assert not (tmp_path / "export").exists()


def test_a_fully_trained_policy_exports(tmp_path, cli, train, language_model):
    run = train(**ADAM, method="dpo", model_name_or_path=language_model)
    assert "as a language model" in cli("export", run, "--out", tmp_path / "export")
    assert_same_weights(tmp_path / "export", run, tolerance=0)
    assert json.loads((tmp_path / "export" / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_export_replaces_neither_its_input_nor_finished_work(tmp_path, train, cli, language_model):
    run = train()
    assert "made from" in cli("export", run, "--out", run, "--overwrite", status=2)
    assert "holds other files" in cli("export", run, "--out", train("other"), "--overwrite", status=2)
    assert "not a trained reward model" in cli("export", language_model, "--out", tmp_path / "export", status=2)
    assert not list(tmp_path.glob("*export*"))
    cli("export", run, "--out", tmp_path / "export")
    assert "--overwrite" in cli("export", run, "--out", tmp_path / "export", status=2)


def test_a_check_that_runs_out_of_memory_leaves_the_export(tmp_path, cli, reward_model, monkeypatch):
    def fail(*_):
        assert (tmp_path / "export/export.json").exists()  # or the system's own kill would still cost it
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(RewardModel, "__init__", fail)
    assert "could not be measured: CUDA out" in cli("export", reward_model, "--out", tmp_path / "export", "--check")
    assert plain_rewards(tmp_path / "export", CONVERSATIONS) == plain_rewards(reward_model, CONVERSATIONS)


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_weights_can_be_read_by_whoever_can_read_the_other_files(tmp_path, cli, train, tuning):
    previous = os.umask(0o027)
    try:
        run = train(**tuning)
        cli("export", run, "--out", tmp_path / "export")
        cli("expo", run, run, "--factor", 1, "--out", tmp_path / "expo")
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors")] == [0o640] * 4
