import datetime
import json
from pathlib import Path

import pytest
import torch
import trl
from runs import CONVERSATIONS, LORA, write_rows
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, chat, plain_rewards, tiny_model
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from reward_recipes import RewardModel, UserError
from reward_recipes.data.prepared import load_split
from reward_recipes.methods import method_for, read_recipe
from reward_recipes.models.source import find_model
from reward_recipes.storage.earlier_releases import DataRules
from reward_recipes.tokens.encoding import encode
from reward_recipes.training.method import tokenize


def real_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.parametrize("keys", [{}, LORA])
@pytest.mark.slow
def test_a_model_trained_from_pad_equals_eos_is_read_at_its_final_token(tmp_path, train, cli, keys):
    base = tiny_model(tmp_path / "base", pad_token_id=1)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(base)
    run = train(model_name_or_path=base, **keys)
    cli("export", run, "--out", tmp_path / "export")

    awkward = [*CONVERSATIONS, chat("q", "a <|end|> b"), chat("q", "a<|reserved|>"), chat("q", "<|reserved|> b")]
    scorer, merged = RewardModel.load(run), RewardModel.load(tmp_path / "export", packing=False).model
    rows = [torch.tensor(ids)[None].long() for ids in encode(scorer.tokenizer, awkward)]
    final = [merged.score(merged.model(row).last_hidden_state[0, -1]).item() for row in rows]
    assert scorer.score(awkward) == pytest.approx(final, abs=1e-4)
    assert plain_rewards(tmp_path / "export", awkward) == pytest.approx(final, abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "export").pad_token == "<|reserved|>"


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("pad_id", [1, None])
def test_someone_elses_model_is_read_where_transformers_reads_it(tmp_path, pad_id, packing):
    folder = tiny_model(tmp_path, head=True, pad_token_id=pad_id)
    found = RewardModel.load(folder, packing=packing).score(CONVERSATIONS)
    assert found == pytest.approx(plain_rewards(folder, CONVERSATIONS), abs=1e-4)


def test_training_and_scoring_use_the_same_ids_with_one_bos(recipe, reward_model, prepared):
    inputs = tokenize(method_for(read_recipe(recipe())), find_model(reward_model), DataRules())
    row = load_split(prepared / "pairs", "train")[0]
    scorer, seen = RewardModel.load(reward_model), []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0][0].tolist()))
    scorer.score([row["prompt"] + row["chosen"]])
    expected = AutoTokenizer.from_pretrained(reward_model).apply_chat_template(row["prompt"] + row["chosen"])[
        "input_ids"
    ]
    assert inputs.splits["train"].examples[0].sequences[0].tolist() == seen[0] == expected
    assert expected.count(0) == 1


@pytest.mark.parametrize("packing", [True, False])
def test_alone_batched_and_reordered_agree_whatever_the_padding_side(tmp_path, packing):
    folder = tiny_model(tmp_path, "gpt2", head=True)  # absolute positions, which left padding would shift
    AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    scorer = RewardModel.load(folder, packing=packing)
    alone = [scorer.score([conversation])[0] for conversation in CONVERSATIONS]
    assert scorer.score(CONVERSATIONS) == pytest.approx(alone, abs=1e-4)
    assert scorer.score(CONVERSATIONS[::-1] * 2) == pytest.approx(alone[::-1] * 2, abs=1e-4)


@pytest.mark.parametrize("packing", [True, False])
def test_a_row_whose_mlps_run_in_parts_gets_the_plain_rewards(tmp_path, monkeypatch, packing):
    monkeypatch.setattr("reward_recipes.scoring.config.CPU_MLP_TOKENS", 7)
    folder = tiny_model(tmp_path, head=True)
    scorer, widths = RewardModel.load(folder, packing=packing), []
    scorer.model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[-2]))
    assert scorer.score(CONVERSATIONS) == pytest.approx(plain_rewards(folder, CONVERSATIONS), abs=1e-4)
    assert max(widths) == 7


def test_a_dated_template_gives_the_same_ids_on_another_day(tmp_path, train, cli, monkeypatch):
    base = tiny_model(tmp_path / "base", template=real_template("llama3_2"))
    cli("export", train(model_name_or_path=base, max_length=1024, **LORA), "--out", tmp_path / "export")

    def ids():
        folders = base, tmp_path / "run", tmp_path / "export"
        return [
            AutoTokenizer.from_pretrained(each).apply_chat_template(CONVERSATIONS[0])["input_ids"] for each in folders
        ]

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

    today = ids()
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    later = ids()
    assert later[0] != today[0]
    assert later[1] == later[2] == today[1] == today[2]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), (TEMPLATE + "<|start|>assistant\n", "appends an assistant header")],
)
def test_an_unusable_template_is_refused_by_name_and_can_be_replaced(tmp_path, cli, recipe, template, message):
    path = recipe(model_name_or_path=tiny_model(tmp_path / "base", template=template))
    assert message in cli("train", path, status=2)
    cli("train", path, "--chat_template_path", "plain")
    text = AutoTokenizer.from_pretrained(tmp_path / "run").apply_chat_template(chat("a", "b"), tokenize=False)
    assert text == "<|bos|>User: a<|end|>\nAssistant: b<|end|>\n"


def test_a_template_that_refuses_a_system_message_says_so(tmp_path):
    scorer = RewardModel.load(tiny_model(tmp_path, head=True, template=real_template("gemma")))
    with pytest.raises(UserError, match=r"Be brief.*System role not supported"):
        scorer.score([[{"role": "system", "content": "Be brief."}, *chat("a", "b")]])


def test_rewards_near_16_do_not_tie_in_bf16(tmp_path):
    folder = tiny_model(tmp_path, head=True)
    conversations = [chat("What is the answer to this question?", f"It is good{'!' * n}") for n in range(20, 60)]
    tensors = load_file(folder / "model.safetensors")
    tensors["score.weight"] *= 24 / plain_rewards(folder, conversations)[-1]
    save_file(tensors, folder / "model.safetensors")
    rewards = torch.tensor(RewardModel.load(folder, dtype="bfloat16").score(conversations))
    assert len(rewards.unique()) == len(rewards) > len(rewards.bfloat16().unique())


def test_a_language_model_is_refused_even_when_its_config_claims_a_head(tmp_path):
    folder = tiny_model(tmp_path)
    with pytest.raises(UserError, match="not a trained reward model"):
        RewardModel.load(folder)
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["LlamaForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        RewardModel.load(folder)


def test_an_adapter_without_its_head_or_with_another_base_is_refused(tmp_path, train):
    base = tiny_model(tmp_path / "base")
    run = train(model_name_or_path=base, **LORA)
    tensors = load_file(run / "adapter_model.safetensors")
    save_file(
        {name: value for name, value in tensors.items() if "score" not in name}, run / "adapter_model.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks score\.weight"):
        RewardModel.load(run)
    tiny_model(base, seed=1)
    with pytest.raises(UserError, match="no longer holds the weights"):
        RewardModel.load(run)


def test_score_keeps_rows_in_order_and_flags_those_cut_from_the_left(tmp_path, cli, reward_model):
    rows = [{"prompt": "b", "response": "x" * 90, "reward": 7}, {"prompt": "a", "response": "007", "note": "é"}]
    command = "score", reward_model, write_rows(tmp_path / "in.jsonl", rows), "--out", tmp_path / "out.jsonl"
    assert "1 were cut" in cli(*command, "--max-length", 40)
    long, short = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    scorer = RewardModel.load(reward_model, packing=False)
    ending = torch.tensor(encode(scorer.tokenizer, [chat("b", "x" * 90)])[0][-40:])[None].long()
    expected = scorer.model(ending).logits.item(), plain_rewards(reward_model, [chat("a", "007")])[0]
    assert long == rows[0] | {"previous_reward": 7, "reward": pytest.approx(expected[0], abs=1e-4), "truncated": True}
    assert short == rows[1] | {"reward": pytest.approx(expected[1], abs=1e-4), "truncated": False}
    assert "--overwrite" in cli(*command, status=2)


@pytest.mark.parametrize("conversations", [["text"], chat("a", "b"), [[]], [[{"role": "user", "content": None}]]])
def test_malformed_conversations_are_named(reward_model, conversations):
    with pytest.raises(UserError, match="onversation 0"):
        RewardModel.load(reward_model).score(conversations)


def test_onednn_gives_the_rewards_of_torchs_own_linear_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": True}, raising=False)
    folder = tiny_model(tmp_path, head=True, attention_bias=True)
    model = RewardModel.load(folder)
    with torch.profiler.profile() as profile:
        rewards = model.score(CONVERSATIONS)
    operations = {event.key for event in profile.events()}
    assert ("mkldnn::_linear_pointwise" in operations) == torch.backends.mkldnn.is_available()
    assert rewards == pytest.approx(plain_rewards(folder, CONVERSATIONS), abs=1e-5)
