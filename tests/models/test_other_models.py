"""Other people's reward models give the rewards of their own tools, or are refused by name."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from runs import ADAM, CONVERSATIONS, LORA
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, chat, plain_rewards, tiny_model, tiny_tokenizer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from reward_recipes import RewardModel, UserError

HEAD, BIAS = torch.linspace(-1, 1, 32).view(1, 32), torch.tensor([0.25])
OWN_CODE = """
from transformers import LlamaForSequenceClassification


class Squashed(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        outputs = super().forward(input_ids, attention_mask)
        outputs.logits = outputs.logits.tanh() + 3
        return outputs
"""


def token_ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"] for messages in CONVERSATIONS]


def head_rewards(folder):
    model = AutoModel.from_pretrained(folder)
    return [(HEAD @ model(ids).last_hidden_state[0, -1]).item() for ids in token_ids(folder)]


def changed_copy(folder, to, tensors=None, **config):
    shutil.copytree(folder, to)
    save_file(load_file(to / "model.safetensors") | (tensors or {}), to / "model.safetensors", {"format": "pt"})
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | config))
    return to


def same(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_models_logit_is_its_reward_as_in_nemotron(tmp_path, cli, tied):
    folder = tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(folder)
    generate = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}  # as its card does
    expected = [model.generate(ids, **generate)["scores"][0][0][0].item() for ids in token_ids(folder)]
    with pytest.raises(UserError, match="--reward-logit 0"):
        RewardModel.load(folder)
    assert RewardModel.load(folder, reward_logit=0).score(CONVERSATIONS) == same(expected)
    cli("export", folder, "--reward-logit", 0, "--out", tmp_path / "export")
    assert plain_rewards(tmp_path / "export", CONVERSATIONS) == same(expected)


@pytest.mark.parametrize("program", ["OpenRLHF", "OpenRLHF with value_head", "LLaMA-Factory", "LLaMA-Factory bin"])
@pytest.mark.slow
def test_other_trainers_heads_score_export_and_train_on(tmp_path, cli, recipe, language_model, program):
    folder, expected, bias = tmp_path / "model", head_rewards(language_model), 0.0
    if program.startswith("LLaMA-Factory"):
        changed_copy(language_model, folder)
        save, name = (torch.save, "value_head.bin") if "bin" in program else (save_file, "value_head.safetensors")
        save({"v_head.summary.weight": HEAD, "v_head.summary.bias": BIAS}, folder / name)
        bias = BIAS.item()
    else:
        prefix = "score" if program == "OpenRLHF" else "value_head"
        config = {"architectures": ["RewardModel"], "value_head_prefix": prefix, "id2label": None, "label2id": None}
        changed_copy(language_model, folder, {f"{prefix}.weight": HEAD}, **config)
    assert RewardModel.load(folder).score(CONVERSATIONS) == same([reward + bias for reward in expected])
    assert ("add 0.25" in cli("export", folder, "--out", tmp_path / "export")) == bool(bias)
    assert RewardModel.load(tmp_path / "export").score(CONVERSATIONS) == same([reward + bias for reward in expected])
    assert plain_rewards(tmp_path / "export", CONVERSATIONS) == same(expected)
    printed = cli("train", recipe(model_name_or_path=folder, learning_rate=1e-9, **LORA))
    assert f"starts from {program.split()[0]}'s head" in printed
    assert RewardModel.load(tmp_path / "run").score(CONVERSATIONS) == same(expected)


@pytest.mark.parametrize("is_on", [True, False])
def test_openrlhfs_mean_and_deviation_apply_as_its_config_says(tmp_path, cli, language_model, is_on):
    config = {"architectures": ["RewardModel"], "normalize_reward": is_on, "mean": 0.5, "std": 2.0}
    folder = changed_copy(language_model, tmp_path / "model", {"score.weight": HEAD}, **config)
    raw = head_rewards(language_model)
    normalised = [(reward - 0.5) / 2 for reward in raw]
    cli("export", folder, "--out", tmp_path / "export")
    for path in (folder, tmp_path / "export"):
        assert RewardModel.load(path).score(CONVERSATIONS) == same(normalised if is_on else raw)
        assert RewardModel.load(path, normalise=True).score(CONVERSATIONS) == same(normalised)


def test_a_classifier_under_a_language_models_name_keeps_its_templates_ending(tmp_path):
    classifier = tiny_model(tmp_path / "classifier", head=True, template=TEMPLATE.replace("<|end|>", "<|end|>\n\n"))
    config = {"architectures": ["LlamaForCausalLM"], "id2label": None, "label2id": None}
    folder = changed_copy(classifier, tmp_path / "model", **config)
    assert RewardModel.load(folder).score(CONVERSATIONS) == same(plain_rewards(classifier, CONVERSATIONS))


def test_an_unknown_head_is_named_and_a_new_one_is_announced(tmp_path, cli, recipe, language_model):
    tensors = {"regression_layer.weight": torch.ones(19, 32), "gating.layers.0.weight": torch.ones(4, 32)}
    folder = changed_copy(language_model, tmp_path / "model", tensors, architectures=["LlamaForRewardModelWithGating"])
    with pytest.raises(UserError, match=r"regression_layer\.weight.*eval --scored"):
        RewardModel.load(folder)
    assert "unknown kind" in cli("train", recipe(model_name_or_path=folder), status=2)
    assert "trains a new reward head" in cli("train", recipe(model_name_or_path=language_model))


def test_a_models_own_forward_gives_its_rewards(tmp_path, cli, reward_model):
    config = {"architectures": ["Squashed"], "auto_map": {"AutoModelForSequenceClassification": "own.Squashed"}}
    folder = changed_copy(reward_model, tmp_path / "model", **config)
    (folder / "own.py").write_text(OWN_CODE)
    with pytest.raises(UserError, match="--trust-remote-code"):
        RewardModel.load(folder)
    assert "would lose" in cli("export", folder, "--out", tmp_path / "export", status=2)
    expected = torch.tensor(plain_rewards(reward_model, CONVERSATIONS)).tanh() + 3
    assert RewardModel.load(folder, trust_remote_code=True).score(CONVERSATIONS) == same(expected.tolist())


def peft_adapter(base, folder, pad_token, **lora):
    """Save an adapter as a script on TRL leaves it, and return the rewards of the model that it trained."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"pad_token": pad_token})
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    if lora:
        model.resize_token_embeddings(400)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, **lora)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return [model(ids).logits.item() for ids in token_ids(folder)]


def test_an_adapter_with_added_tokens_scores_and_exports(tmp_path, cli, recipe, language_model):
    expected = peft_adapter(language_model, folder := tmp_path / "adapter", "[PAD]", modules_to_save=["embed_tokens"])
    assert RewardModel.load(folder).score(CONVERSATIONS) == same(expected)
    cli("export", folder, "--out", tmp_path / "export")
    assert plain_rewards(tmp_path / "export", CONVERSATIONS) == same(expected)
    assert "has added tokens" in cli("train", recipe(model_name_or_path=folder, **LORA), status=2)


def test_training_on_from_an_adapter_that_pads_with_its_eos_warns(tmp_path, cli, recipe, language_model):
    expected = peft_adapter(language_model, folder := tmp_path / "adapter", "<|end|>")
    assert RewardModel.load(folder).score(CONVERSATIONS) == same(expected)
    assert "starts from other rewards" in cli("train", recipe(model_name_or_path=folder, **ADAM))


@pytest.mark.slow
def test_a_real_encoder_gets_the_tokens_and_types_of_question_and_answer(tmp_path, train):
    name, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", [("How far is it?", "Ten miles."), ("Why?", "It is far away")]
    tokenizer, conversations = AutoTokenizer.from_pretrained(name), [chat(*pair) for pair in texts]

    def own_rewards(path):
        model = AutoModelForSequenceClassification.from_pretrained(path)
        return [model(**tokenizer(*pair, return_tensors="pt")).logits.item() for pair in texts]

    assert RewardModel.load(name, chat_template="pair").score(conversations) == same(own_rewards(name))
    run = train(model_name_or_path=name, chat_template_path="pair", learning_rate=1e-3)
    assert RewardModel.load(run).score(conversations) == same(own_rewards(run))


def test_an_adapter_without_its_pooler_is_told_so(tmp_path, cli):
    shape = {"hidden_size": 32, "pooler_hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = AutoConfig.for_model("deberta-v2", vocab_size=384, num_hidden_layers=1, num_labels=1, **shape)
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    lora = LoraConfig(task_type="SEQ_CLS", target_modules=["query_proj"])
    get_peft_model(model, lora).save_pretrained(folder := tmp_path / "adapter")
    with pytest.raises(UserError, match=r'The adapter .* lacks pooler\.dense.*\["pooler"\] in `modules_to_save`'):
        RewardModel.load(folder)
    assert '["pooler"]' in cli("export", folder, "--out", tmp_path / "export", status=2)
