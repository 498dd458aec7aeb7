"""What only a GPU runs, on a fake one. A tensor on the wrong device, or a wait inside a micro-batch, fails."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from runs import ROOT, run_command

from reward_recipes.methods import RECIPES

LAYERS = 2


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda) or sys.platform != "linux", reason="it needs torch's CPU build for Linux")
def test_every_method_and_scoring_keep_to_the_gpu_and_never_wait_for_it(recipe, prepared, reward_model, language_model):
    common = {"bf16": True, "optim": "compact_adamw", "model_name_or_path": language_model}
    methods = {
        "bt": {"loss": "scaled", "length_debias": 0.5},
        "regression": {"dataset": prepared / "ratings", "attribute_weights": {"helpfulness": 1}},
        "binary": {"dataset": prepared / "binary"},
        "harden": {"model_name_or_path": reward_model},
        "dpo": {},
        "justifier": {"max_length": 1024},
    }
    assert methods.keys() == RECIPES.keys() - {"rloo"}  # whose micro-batches are TRL's own, and whose reward is scoring
    recipes = [recipe(name, method=name, **common | keys) for name, keys in methods.items()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    printed = run_command(
        sys.executable, Path(__file__).with_name("fake_cuda.py"), reward_model, *recipes, env=environment
    )
    cases = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))

    for name in methods:
        trained_layers = 1 if name == "harden" else LAYERS
        assert (cases[name]["_varlen_attn"], cases[name]["_varlen_attn_backward"]) == (LAYERS, trained_layers), name
    assert "_varlen_attn" not in cases["padded"]
    assert (cases["offloaded"]["_varlen_attn"], cases["offloaded"]["copy to cpu"]) == (2 * LAYERS, LAYERS)
    assert cases["scoring"]["_varlen_attn"] == LAYERS
    for name in ("training on a T4", "scoring on a T4"):
        assert "_varlen_attn" not in cases[name] and cases[name]["sdpa"] >= 2 * LAYERS

    assert "on the same device" in cases["left on the host"]
    assert "it waits for a copy" in cases["a blocking copy"]
    assert "it waits for a value" in cases["a value is read"]
