"""The planned activations of every family, against what autograd keeps when the real trainer's model runs."""

from types import SimpleNamespace

import pytest
import torch
from families import FAMILIES, family_model
from grids import exhaustive
from runs import LORA, plan_of

from reward_recipes.methods import method_for
from reward_recipes.packing.check import switch_to_packed
from reward_recipes.packing.row import head_outputs
from reward_recipes.training.model import load_trainable

TOKENS = 333


def deeper(name):
    """Three times the layers, so that the embeddings and the last norm weigh as little as in a real model."""
    settings = FAMILIES[name].settings
    lists = {key: value * 3 for key, value in settings.items() if isinstance(value, list)}
    return lists | {"num_hidden_layers": 3 * settings.get("num_hidden_layers", 2)}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [exhaustive({"bf16": False}), LORA | {"bf16": True}], ids=["full", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
def test_planned_activations_are_within_a_tenth_of_autograds(tmp_path, recipe, name, keys, monkeypatch):
    # The plan counts the last layer in full, which errs on the safe side by under one layer.
    monkeypatch.setattr("reward_recipes.packing.pooling._LastLayer", lambda *_, **__: None)
    base = family_model(tmp_path / "base", name, **deeper(name))
    plan = plan_of(recipe(model_name_or_path=base, dataset="absent", max_length=TOKENS, **keys))
    model = load_trainable(
        method_for(plan.recipe), plan, SimpleNamespace(pad_token_id=3, chat_template=""), torch.device("cpu")
    ).train()
    packs = FAMILIES[name].packs
    if packs:
        switch_to_packed(model)

    def kept_bytes(tokens):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
            torch.autocast("cpu", enabled=plan.precision.bf16),
        ):
            ids = torch.randint(4, 384, (tokens,), dtype=torch.int32).numpy()
            head_outputs(model, [ids], packed=packs, pad_id=3, device=torch.device("cpu"))
        weights = {weight.numel() for weight in model.parameters()}
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values() if tensor.numel() not in weights)

    assert not plan.activations.is_guess
    assert TOKENS * sum(plan.activations.layers) == pytest.approx(kept_bytes(TOKENS), rel=0.1)
