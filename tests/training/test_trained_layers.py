"""`trained_layers` gives the top layers the gradients that they get anyway, and does no work below them."""

import pytest
import torch
from runs import ADAM, LORA, Reference, plan_of, weights
from tiny import tiny_model
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks.contenders import trainer_of

LAYERS = 4


@pytest.fixture
def base(tmp_path):
    return tiny_model(tmp_path / "base", head=True, num_hidden_layers=LAYERS, hidden_size=128, intermediate_size=256)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_full_training_moves_only_the_top_layers_and_the_head(train, base, prepared, checkpointing):
    run = train(model_name_or_path=base, trained_layers=2, gradient_checkpointing=checkpointing)
    reference = Reference(base)
    reference.step(torch.log(1 + torch.exp(-reference.pairs(prepared / "pairs", "train")[0])).mean())
    stepped, original = dict(reference.model.state_dict()), weights(base)
    is_trained = ("model.layers.2.", "model.layers.3.", "score.")
    expected = {name: stepped[name] if name.startswith(is_trained) else original[name] for name in original}
    torch.testing.assert_close(weights(run), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("adapter", [{}, LORA], ids=["full", "lora"])
def test_nothing_below_is_differentiated_recomputed_or_given_state_and_the_plan_knows(
    tmp_path, recipe, base, monkeypatch, adapter
):
    keys = ADAM | adapter | {"model_name_or_path": base, "trained_layers": 1, "gradient_checkpointing": True}
    plan = plan_of(recipe(**keys, max_steps=1, eval_strategy="no", micro_batch_tokens=9999))
    trainer = trainer_of(plan)
    needs_gradient, real = [], LlamaMLP.forward

    def forward(self, states):
        if self.training:
            needs_gradient.append(states.requires_grad)
        return real(self, states)

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    trainer.train()
    assert needs_gradient == [False] * (LAYERS - 1) + [True, True]
    state = [value for each in trainer.optimizer.state.values() for value in each.values()]
    assert plan.memory.host["optimiser"] == pytest.approx(sum(value.nbytes for value in state), rel=0.01)
    if not adapter:
        written = sum(path.stat().st_size for path in (tmp_path / "run").glob("checkpoint-1/*"))
        assert plan.memory.checkpoint == pytest.approx(written, rel=0.02)


def test_what_it_cannot_mean_is_refused(cli, recipe):
    assert "has 2 layers" in cli("train", recipe(trained_layers=3), status=2)
    keys = LORA | {"trained_layers": 1, "lora_modules_to_save": ["embed_tokens"]}
    assert "which `trained_layers` freezes" in cli("train", recipe(**keys), status=2)
