"""A model that comes with its own config and classes: its true rewards in every command, or a refusal."""

import json
import shutil

import pytest
import torch
from runs import ADAM, CONVERSATIONS, LORA
from tiny import plain_rewards
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from reward_recipes import RewardModel, UserError

CODE = """
import torch
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class OwnConfig(LlamaConfig):
    model_type = "{name}"


class OwnForSequenceClassification(LlamaPreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.score = torch.nn.Linear(config.hidden_size, 1, bias=False)
        {buffer}
        self.post_init()

    def forward(self, input_ids=None, attention_mask=None, **_):
        states = self.model(input_ids, attention_mask).last_hidden_state
        ends = (input_ids != self.config.pad_token_id).sum(dim=1) - 1
        return SequenceClassifierOutput(logits=self.score(states[torch.arange(len(ends)), ends]) * self.factors.sum())
"""
UNSAVED = 'self.register_buffer("factors", torch.{}, persistent=False)'


def with_code(reward_model, folder, name, buffer):
    shutil.copytree(reward_model, folder)
    (folder / f"{name}.py").write_text(CODE.format(name=name, buffer=buffer))
    classes = {"AutoConfig": "OwnConfig", "AutoModelForSequenceClassification": "OwnForSequenceClassification"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": name, "architectures": ["OwnForSequenceClassification"]}
    config["auto_map"] = {auto: f"{name}.{own}" for auto, own in classes.items()}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_buffer_that_is_not_saved_gets_the_values_that_the_code_gives_it(tmp_path, reward_model):
    folder = with_code(reward_model, tmp_path / "fixed", "fixed", UNSAVED.format("arange(5.0)"))
    expected = [10 * reward for reward in plain_rewards(reward_model, CONVERSATIONS)]
    assert RewardModel.load(folder, trust_remote_code=True).score(CONVERSATIONS) == pytest.approx(expected, abs=1e-4)

    folder = with_code(reward_model, tmp_path / "drawn", "drawn", UNSAVED.format("randn(5)"))
    with pytest.raises(UserError, match="does not store its buffer factors"):
        RewardModel.load(folder, trust_remote_code=True)


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_a_run_on_it_exports_and_extrapolates(tmp_path, cli, train, reward_model, prepared, tuning):
    base = with_code(reward_model, tmp_path / "base", "doubled", "self.factors = torch.ones(2, device='cpu')")
    run = train(model_name_or_path=base, trust_remote_code=True, **ADAM | tuning)
    rewards = RewardModel.load(run, trust_remote_code=True).score(CONVERSATIONS)

    commands = {"export": ["export", run], "expo": ["expo", base, run, "--search", prepared / "pairs", "--factor", 1]}
    for name, command in commands.items():
        assert "pass --trust-remote-code" in cli(*command, "--out", tmp_path / name, status=2)
        cli(*command, "--out", tmp_path / name, "--trust-remote-code")
        model = AutoModelForSequenceClassification.from_pretrained(tmp_path / name, trust_remote_code=True)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / name, trust_remote_code=True)
        ids = [tokenizer.apply_chat_template(each, return_tensors="pt")["input_ids"] for each in CONVERSATIONS]
        with torch.no_grad():
            assert [model(each).logits.item() for each in ids] == pytest.approx(rewards, abs=1e-4)
