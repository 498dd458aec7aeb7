"""`reward_function` inside TRL's own GRPOTrainer."""

import json
import shutil

import pytest
from ranks import forked
from runs import launcher, read_lines
from tiny import chat, plain_rewards, tiny_model

from reward_recipes import reward_function

COMPLETIONS = ["It is good", "no", "", "the the the", "What is that?", "It is not", "zebra", "no<|start|>user\nThanks"]
GRPO = """
import json, os, sys
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from reward_recipes import distributed, reward_function

policy, first, second, out, completions = sys.argv[1:]
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
tokenizer = AutoTokenizer.from_pretrained(policy, pad_token="<|end|>")


def scripted(prompts, trainer):
    texts = json.loads(completions)[rank * len(prompts) :][: len(prompts)]
    ids = [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) + [1] for text in texts]
    return {"prompt_ids": [[0, 50]] * len(ids), "completion_ids": ids, "logprobs": None}


def is_short(completions, **_):
    return [float(len(completion[0]["content"]) < 5) for completion in completions]


settings = GRPOConfig(
    out, per_device_train_batch_size=8 // ranks, num_generations=8, max_steps=1, logging_steps=1, use_cpu=True,
    bf16=False, report_to="none", save_strategy="no",
)
watched = reward_function(first, referee=second, rollouts=f"{out}/rollouts.jsonl")
functions = [watched, reward_function(second), is_short]
prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Is it?"}]]})
trainer = GRPOTrainer(policy, functions, settings, prompts, processing_class=tokenizer, rollout_func=scripted)
trainer.train()
if rank == 0:
    rewards = {name: list(values) for name, values in trainer._logs["rewards"].items()}
    json.dump([rewards, trainer.state.log_history[0]], open(f"{out}/result.json", "w"))
distributed.leave()
"""


@pytest.mark.slow
def test_grpo_on_two_ranks_gets_one_ranks_rewards_from_two_models_and_a_rule(tmp_path, language_model):
    first, second = (tiny_model(tmp_path / name, head=True, seed=seed) for seed, name in enumerate(["helpful", "safe"]))
    (script := tmp_path / "grpo.py").write_text(GRPO)
    arguments = [language_model, first, second, tmp_path / "out", json.dumps(COMPLETIONS)]
    printed = forked(*launcher("--multi_gpu", "--num_processes", 2), script, *arguments)
    rewards, logs = json.loads((tmp_path / "out/result.json").read_text())
    valid = {}
    for folder in (first, second):
        valid[folder] = plain_rewards(folder, [chat("Is it?", text) for text in COMPLETIONS[:-1]])
        expected = [*valid[folder], min(valid[folder]) - 1]
        assert rewards[folder.name] == pytest.approx(expected, abs=1e-4)
        assert logs[f"rewards/{folder.name}/mean"] == pytest.approx(sum(expected) / 8, abs=1e-4)
        assert logs[f"{folder.name}/turn_markers"] == 1 / 8
    assert rewards["is_short"] == [0, 1, 1, 0, 0, 0, 0, 0]
    assert logs["helpful/length"] == sum(map(len, COMPLETIONS)) / 8
    assert logs["helpful/referee"] == pytest.approx(sum(valid[second]) / 7, abs=1e-4)
    assert sorted(row["response"] for row in read_lines(tmp_path / "out/rollouts.jsonl")) == sorted(COMPLETIONS)
    assert printed.count("rank last") == 2


def test_models_whose_folders_have_one_name_are_logged_apart(tmp_path, reward_model):
    first = shutil.copytree(reward_model, tmp_path / "a" / "checkpoint-9")
    second = tiny_model(tmp_path / "b" / "checkpoint-9", head=True, seed=1)
    functions = [
        reward_function(first),
        reward_function(second),
        reward_function(first),
        reward_function(first, "mine"),
    ]
    assert [function.__name__ for function in functions] == ["checkpoint-9", "checkpoint-9_2", "checkpoint-9", "mine"]


def test_a_rubric_column_is_left_to_the_function_that_can_read_it(reward_model, capsys):
    rewards = reward_function(reward_model)(["Is it?"], ["no"], rubric=[[{"criterion": "Kind", "weight": 1}]])
    assert rewards == pytest.approx(plain_rewards(reward_model, [chat("Is it?", "no")]), abs=1e-4)
    assert "ignores that column" in capsys.readouterr().err
