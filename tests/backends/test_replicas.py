"""Scoring under the launcher, where a model may need several GPUs; and cards that cannot run it as it is stored."""

import json

import pytest
import torch
from ranks import forked
from runs import launcher, read_lines

from reward_recipes import RewardModel
from reward_recipes.scoring import config

# Each rank is told of GPUs that hold 60% of the model. It reports its place, and then loads on the CPU.
SMALL_GPUS = """
import json, os, sys, types
from unittest.mock import patch
from reward_recipes.cli import main
from reward_recipes.scoring import config
choose_placement = config.choose_placement
def choose(*arguments):
    size = 0.6 / 0.8 * os.path.getsize(sys.argv[2] + "/model.safetensors")
    card = types.SimpleNamespace(total_memory=size)
    fakes = {"get_device_properties": lambda _: card, "mem_get_info": lambda _: (size, size)}
    with patch.multiple("torch.cuda", is_available=lambda: True, **fakes):
        placement = choose_placement(*arguments)
    print("GPUs", json.dumps([int(os.environ["RANK"]), list(placement["max_memory"])]), flush=True)
    return {"device_map": {"": "cpu"}}
config.choose_placement = choose
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_each_replica_takes_the_gpus_that_it_needs_and_the_other_ranks_leave(tmp_path, cli, reward_model, prepared):
    (script := tmp_path / "small_gpus.py").write_text(SMALL_GPUS)
    arguments = "eval", reward_model, "--data", prepared / "pairs", "--out"
    printed = forked(*launcher("--multi_gpu", "--num_processes", 5), script, *arguments, tmp_path / "five")
    places = sorted(json.loads(line[4:]) for line in printed.splitlines() if line.startswith("GPUs"))
    assert places == [[0, [0, 1]], [2, [2, 3]]]
    cli(*arguments, tmp_path / "one")
    five, one = (
        [row["chosen_score"] for row in read_lines(tmp_path / name / "scores.jsonl")] for name in ("five", "one")
    )
    assert five == pytest.approx(one, abs=1e-5)


@pytest.mark.parametrize(("major", "expected"), [(7, torch.float16), (8, torch.bfloat16)])
def test_a_card_without_bf16_scores_in_fp16(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"major": major}))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert config.auto_dtype(torch.bfloat16, "auto") == expected


def test_scoring_says_why_it_leaves_a_gpu_unused(tmp_path, reward_model, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54.15\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    RewardModel.load(reward_model)
    assert "Scoring on the CPU. There is a GPU here, with driver 550.54.15" in capsys.readouterr().err
