"""Our models in other programs' real code: Transformers 4, pipelines, and TRL's GRPO and RLOO trainers."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from families import family_model
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from runs import ADAM, CONVERSATIONS, LORA, logged, read_lines, run_command, write_rows
from servers import in_thread
from tiny import chat
from torch import tensor, testing
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, pipeline

import reward_recipes
from reward_recipes import RewardModel, UserError, reward_function
from reward_recipes.serving.app import Limits, Service, build_app

TRANSFORMERS4 = Path(sys.prefix) / "transformers4"
IN_TRANSFORMERS4 = """
import json, sys, transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

assert transformers.__version__ == "4.57.6"
conversations, rewards = json.loads(sys.argv[1]), {}
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    texts = tokenizer.apply_chat_template(conversations, tokenize=False)
    padded = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    classify = pipeline("text-classification", folder)
    piped = classify(texts, add_special_tokens=False)
    rewards[folder] = [model(**padded).logits[:, 0].tolist(), [row["score"] for row in piped]]
print(json.dumps(rewards))
"""
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
# Each RoPE differs from its family's default, which is what version 4 falls back on.
OLDER_FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
    "gemma3": {"rope_parameters": GEMMA3_ROPE},
    **{
        name: {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}
        for name in ("qwen2", "qwen3", "qwen3_moe", "gemma2", "mistral", "phi3", "deepseek_v3")
    },
    "gpt_oss": {},
    "modernbert": {},
}


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS4.is_dir(), reason="`make test` installs Transformers 4")
def test_exports_give_our_rewards_in_transformers_4_and_5_and_their_pipelines(tmp_path, cli, train):
    expected = {}
    for name, settings in OLDER_FAMILIES.items():
        keys = {"model_name_or_path": family_model(tmp_path / f"{name}_base", name, **settings), "max_steps": 1}
        keys |= {"chat_template_path": "plain"} if name == "modernbert" else {}
        run, export = train(name, **ADAM, **LORA, **keys, eval_strategy="no"), str(tmp_path / f"{name}_export")
        cli("export", run, "--out", export)
        expected[export] = RewardModel.load(run).score(CONVERSATIONS)
        classify = pipeline("text-classification", export)
        texts = classify.tokenizer.apply_chat_template(CONVERSATIONS, tokenize=False)
        piped = [row["score"] for row in classify(texts, add_special_tokens=False)]
        assert piped == pytest.approx(expected[export], abs=1e-4), name
    older = os.environ | {"PYTHONPATH": str(TRANSFORMERS4)}
    printed = run_command(sys.executable, "-c", IN_TRANSFORMERS4, json.dumps(CONVERSATIONS), *expected, env=older)
    rewards = json.loads(printed.splitlines()[0])
    assert {export: [pytest.approx(ours, abs=1e-4)] * 2 for export, ours in expected.items()} == rewards
    gemma = json.loads((tmp_path / "gemma3_export" / "config.json").read_text())
    assert gemma["architectures"] == ["Gemma3TextForSequenceClassification"] and "vision_config" not in gemma


@pytest.mark.parametrize(("algorithm", "conversational"), [("GRPO", True), ("GRPO", False), ("RLOO", True)])
@pytest.mark.slow
def test_trl_logs_the_rewards_that_score_gives(tmp_path, cli, train, language_model, algorithm, conversational):
    run = train(**ADAM, **LORA, model_name_or_path=language_model)  # an adapter whose base pads with its EOS
    prompts = [[{"role": "user", "content": text}] if conversational else text for text in ("What is it?", "Is it?")]
    seen = []

    def record(prompts, completions, **_):
        seen.append(
            [
                (one[0]["content"], other[0]["content"]) if conversational else (one, other)
                for one, other in zip(prompts, completions, strict=True)
            ]
        )
        return [0.0] * len(prompts)

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6, "max_steps": 2}
    plain = {"logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    trainer = getattr(trl, f"{algorithm}Trainer")(
        str(language_model),
        reward_funcs=[reward_function(run, "ours"), record],
        args=getattr(trl, f"{algorithm}Config")(str(tmp_path / "policy"), **sizes, **plain),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=AutoTokenizer.from_pretrained(language_model, pad_token="<|end|>"),
    )
    trainer.train()
    rows = [{"messages": chat(*exchange)} for step in seen for exchange in step]
    cli("score", run, write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "scored.jsonl")
    rewards = tensor([row["reward"] for row in read_lines(tmp_path / "scored.jsonl")]).view(2, 4)
    for name, values in (("mean", rewards.mean(dim=1)), ("std", rewards.std(dim=1))):
        key = f"rewards/ours/{name}"
        assert [logs[key] for logs in trainer.state.log_history if key in logs] == pytest.approx(
            values.tolist(), abs=1e-4
        )
    assert rewards.std() > 0.01


def test_a_reward_function_asks_a_server_and_refuses_a_rendered_prompt(reward_model):
    model = RewardModel.load(reward_model)
    with in_thread(build_app(Service(model, Limits()), "127.0.0.1", None)) as url:
        assert reward_function(url)(["Hello"], ["Hi"]) == pytest.approx(model.score([chat("Hello", "Hi")]), abs=1e-5)
    with pytest.raises(UserError, match="template twice"):
        reward_function(reward_model)(["<|start|>user\nHello<|end|><|start|>assistant\n"], ["Hi"])
    with pytest.raises(UserError, match="The assistant's turn is None"):
        reward_function(reward_model)(["Hello"], [None])


@pytest.mark.slow
def test_train_from_python_and_the_card_of_its_export(tmp_path, cli, recipe, prepared, language_model):
    class Count(TrainerCallback):
        steps = 0

        def on_step_end(self, *_, **__):
            self.steps += 1

    base = shutil.copytree(language_model, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: llama3.1\n---\n")
    keys = {"model_name_or_path": base, "dataset": prepared / "pairs", "output_dir": tmp_path / "run"} | ADAM | LORA
    result = reward_recipes.train(keys, [count := Count()], max_steps=2)
    assert (result.output_dir, result.finished, count.steps) == (tmp_path / "run", True, 2)
    assert result.metrics["loss"] == logged(result.output_dir, "eval_loss")[-1]
    assert reward_recipes.train(keys, max_steps=2) == result
    with pytest.raises(UserError, match="learning_rate"):
        reward_recipes.train(recipe(), learning_rat=1)

    results = reward_recipes.evaluate(result.output_dir, prepared / "pairs", tmp_path / "eval")
    assert results["accuracy"] == pytest.approx(result.metrics["accuracy"])
    cli("export", result.output_dir, "--out", tmp_path / "export", "--results", tmp_path / "eval")
    card = ModelCard.load(tmp_path / "export" / "README.md")
    assert (card.data.license, card.data.library_name) == ("llama3.1", "transformers")
    assert f"accuracy {results['accuracy']:.1%}" in card.text and "pairs.jsonl" in card.text
    (usage,), names = [part.partition("```")[0] for part in card.text.split("```python")[1:]], {}
    exec(usage.replace(repr("export"), repr(str(tmp_path / "export"))), names)
    assert [names["reward"]] == pytest.approx(
        RewardModel.load(result.output_dir).score([names["conversation"]]), abs=1e-4
    )
    other = cli("export", tmp_path / "export", "--out", tmp_path / "again", "--results", tmp_path / "eval", status=2)
    assert "does not hold an evaluation of" in other


def test_export_merges_a_policys_adapter(tmp_path, cli, train, language_model):
    run, ids = train(**ADAM, **LORA, method="dpo", model_name_or_path=language_model), tensor([[0, 9, 80, 7]])
    cli("export", run, "--out", tmp_path / "export")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "export")(ids).logits
    testing.assert_close(merged, AutoPeftModelForCausalLM.from_pretrained(run)(ids).logits, atol=1e-4, rtol=0)
    assert (merged - AutoModelForCausalLM.from_pretrained(language_model)(ids).logits).abs().max() > 0.01
