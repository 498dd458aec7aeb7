"""Models that the real TRL and PEFT trained and saved give the rewards that they gave in training."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from runs import ADAM, CONVERSATIONS, LORA
from tiny import TEMPLATE, chat, plain_rewards, tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer

from reward_recipes import RewardModel, UserError

PAIRS = [(chat("Is it?", "It is good"), chat("Is it?", "not")), (chat("Why?", "for you"), chat("Why?", "zebra"))]
CHATS = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in PAIRS]
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def trained_by_trl(base, folder, lora=None, rows=CHATS, **settings):
    """Train and save, and return the conversations with the rewards that the trainer's own model gives them."""
    config = RewardConfig(str(folder), max_steps=3, learning_rate=0.02, **QUIET, **settings)
    trainer = RewardTrainer(str(base), config, train_dataset=Dataset.from_list(rows), peft_config=lora)
    trainer.train()
    trainer.save_model()
    model = trainer.model.eval()
    rewards = [model(input_ids=torch.tensor([row["chosen_ids"]])).logits.item() for row in trainer.train_dataset]
    return [chosen for chosen, _ in PAIRS], pytest.approx(rewards, abs=1e-4)


def assert_scores_and_exports(cli, folder, conversations, expected, *options):
    assert RewardModel.load(folder, chat_template=options[-1] if options else None).score(conversations) == expected
    cli("export", folder, "--out", export := folder.with_name("export"), *options)
    assert plain_rewards(export, conversations) == expected


def test_the_adapter_of_trls_docs_is_scored_exported_and_trained_on(tmp_path, cli, train, language_model):
    folder = tmp_path / "adapter"
    lora = LoraConfig(modules_to_save=["score"])
    conversations, expected = trained_by_trl(language_model, folder, lora, pad_token="<|reserved|>")
    assert_scores_and_exports(cli, folder, conversations, expected)
    same_lora = {"use_peft": True, "lora_r": 8, "lora_alpha": 8, "lora_target_modules": ["q_proj", "v_proj"]}
    for name, keys in (("adapted", same_lora), ("merged", {})):
        run = train(name, model_name_or_path=folder, learning_rate=1e-9, **keys)
        assert RewardModel.load(run).score(conversations) == expected


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_on_the_head_of_a_reward_model(tmp_path, cli, reward_model, use_dora):
    lora = LoraConfig(target_modules=["q_proj", "score"], use_dora=use_dora)
    assert_scores_and_exports(cli, tmp_path / "adapter", *trained_by_trl(reward_model, tmp_path / "adapter", lora))


@pytest.mark.parametrize("embeddings", [384, 330])
def test_an_adapter_with_a_cloned_template(tmp_path, cli, embeddings):
    base = tiny_model(tmp_path / "base", vocab_size=embeddings)
    lender = tiny_tokenizer(TEMPLATE.replace("<|start|>", "<|turn|>"))
    lender.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    lender.save_pretrained(tmp_path / "lender")
    lora, template = LoraConfig(task_type="SEQ_CLS"), str(tmp_path / "lender")
    trained = trained_by_trl(base, tmp_path / "adapter", lora, chat_template_path=template)
    assert_scores_and_exports(cli, tmp_path / "adapter", *trained)


def test_a_model_that_was_trained_on_plain_text(tmp_path, cli, capsys, language_model):
    rows = [
        {"prompt": chosen[0]["content"], "chosen": chosen[1]["content"], "rejected": rejected[1]["content"]}
        for chosen, rejected in PAIRS
    ]
    conversations, expected = trained_by_trl(language_model, folder := tmp_path / "model", rows=rows)
    assert RewardModel.load(folder).score(conversations) != expected
    printed = capsys.readouterr().err
    assert "<|start|>user\\nIs it far?<|end|>" in printed and "`concatenate`" in printed
    assert_scores_and_exports(cli, folder, conversations, expected, "--chat-template", "concatenate")


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "score"]])
def test_an_adapter_that_lost_its_head_is_refused(tmp_path, cli, language_model, targets):
    trained_by_trl(language_model, folder := tmp_path / "adapter", LoraConfig(target_modules=targets))
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        RewardModel.load(folder)
    assert "lacks score.weight" in cli("export", folder, "--out", tmp_path / "export", status=2)
    torch.save({"weight": torch.ones(1, 32)}, folder / "linear.pt")
    with pytest.raises(UserError, match=r"It may be in linear\.pt"):
        RewardModel.load(folder)


@pytest.mark.parametrize(
    "other", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"family": "gpt2"}]
)
def test_an_adapter_on_the_wrong_base_is_refused(tmp_path, cli, language_model, other):
    trained_by_trl(language_model, folder := tmp_path / "adapter", LoraConfig(task_type="SEQ_CLS"))
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tiny_model(tmp_path / "other", **other))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"does not fit.*base_model_name_or_path"):
        RewardModel.load(folder)
    assert "does not fit" in cli("export", folder, "--out", tmp_path / "export", status=2)


def test_trl_cannot_load_a_lora_run_by_mistake_and_peft_still_can(tmp_path, train, language_model):
    run = train(**ADAM, **LORA, model_name_or_path=language_model)
    prompts = Dataset.from_dict({"prompt": ["Is it?"]})
    with pytest.raises(ValueError, match="reward_function"):
        GRPOTrainer(str(language_model), str(run), GRPOConfig(str(tmp_path / "policy"), **QUIET), prompts)
    base = AutoModelForSequenceClassification.from_pretrained(language_model, num_labels=1)
    ids = AutoTokenizer.from_pretrained(run).apply_chat_template(CONVERSATIONS[0], return_tensors="pt")["input_ids"]
    found = PeftModel.from_pretrained(base, run)(input_ids=ids).logits.item()
    assert [found] == pytest.approx(RewardModel.load(run).score(CONVERSATIONS[:1]), abs=1e-4)
