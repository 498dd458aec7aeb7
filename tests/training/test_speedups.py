"""`gradient_checkpointing: auto` recomputes only the layers that the memory calls for, and changes no gradient."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from families import family_model
from grids import exhaustive
from runs import LORA, Reference, assert_same_weights, logged, plan_of
from tiny import tiny_model
from transformers.models.llama.modeling_llama import LlamaMLP

from reward_recipes.backends.compiling import compile_checked
from reward_recipes.hardware import Hardware
from reward_recipes.methods.bradley_terry import BradleyTerryTrainer
from reward_recipes.planning import plan as planning
from reward_recipes.planning.plan import ROOM
from reward_recipes.training import run, speedups

LAYERS = 6


@pytest.fixture
def leave_room_for(monkeypatch):
    """Give the machine just the memory that a recipe's longest row needs with so many layers checkpointed."""

    def limit(path, layers):
        plan = plan_of(path)
        needed = replace(plan, micro_batching=plan.micro_batching._replace(checkpointed_layers=layers)).memory.host_peak
        monkeypatch.setattr(run, "this_hardware", lambda _: Hardware(1, 1, None, needed / ROOM + 1, bf16=False))
        return path

    return limit


@pytest.fixture
def recomputed(monkeypatch):
    """The tokens of each backward pass that ran layers again, with the number of those layers."""
    passes, real = defaultdict(list), LlamaMLP.forward

    def forward(self, states):
        if (backward := torch._C._current_graph_task_id()) >= 0:
            passes[backward].append(states.shape[:2].numel())  # the last layer runs on only a few of the tokens
        return real(self, states)

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    return lambda: sorted((max(tokens), len(tokens)) for tokens in passes.values())


@pytest.mark.parametrize("packing", [True, False])
def test_longer_rows_recompute_more_layers_and_the_gradient_is_the_same(
    tmp_path, cli, recipe, prepared, leave_room_for, recomputed, packing
):
    base = tiny_model(tmp_path / "base", head=True, num_hidden_layers=LAYERS)
    path = leave_room_for(recipe(model_name_or_path=base, micro_batch_tokens=1, packing=packing), 4)
    assert f"checkpointing on for up to 4 of {LAYERS} layers" in cli("train", path)
    counts = [layers for _, layers in recomputed()]
    assert counts == sorted(counts) and counts[0] < counts[-1] <= 4
    reference = Reference(base)
    reference.step(torch.log(1 + torch.exp(-reference.pairs(prepared / "pairs", "train")[0])).mean())
    reference.assert_equals(tmp_path / "run")


@pytest.mark.parametrize(
    ("keys", "layers"),
    [({"gradient_checkpointing": True}, LAYERS), ({"activation_checkpointing_kwargs": {"every_n_layers": 2}}, 3)],
)
def test_a_recipes_own_choice_stands(tmp_path, cli, recipe, leave_room_for, recomputed, keys, layers):
    base = tiny_model(tmp_path / "base", head=True, num_hidden_layers=LAYERS)
    cli("train", leave_room_for(recipe(model_name_or_path=base, micro_batch_tokens=1, **keys), 4))
    assert [count for _, count in recomputed()] == [layers] * 9


@pytest.mark.parametrize("adapter", [{}, LORA], ids=["full", "lora"])
def test_layer_inputs_that_wait_on_the_host_give_the_same_weights(tmp_path, train, monkeypatch, adapter):
    keys = adapter | {"model_name_or_path": tiny_model(tmp_path / "base", head=True, num_hidden_layers=LAYERS)}
    plain = train("plain", **keys)
    buffers, real = [], speedups.host_buffer
    monkeypatch.setattr(speedups, "host_buffer", lambda size, pinned: buffers.append(size) or real(size, pinned))
    monkeypatch.setattr(planning, "_micro_batchings", lambda *_: [planning.MicroBatching(LAYERS, 1024, True)])
    assert_same_weights(train(**keys), plain, 1e-6)
    assert len(buffers) == LAYERS and len(set(buffers)) == 1


@pytest.mark.parametrize(("optim", "step"), [("compact_adamw", 1), ("adamw_torch", 2)])
def test_on_a_full_gpu_the_longest_example_is_tried_at_the_start_and_changes_nothing(
    tmp_path, cli, recipe, train, monkeypatch, optim, step
):
    keys = LORA | {"optim": optim, "learning_rate": 0.01, "lora_dropout": 0.2, "global_batch_size": 1}
    plain = train("plain", **keys)
    monkeypatch.setattr(planning.Plan, "is_tight", True)
    assert_same_weights(train("rehearsed", **keys), plain, 0)
    assert logged(tmp_path / "rehearsed", "accuracy") == logged(plain, "accuracy")

    real = BradleyTerryTrainer.outputs

    def outputs(self, model, examples):
        longest = max(self.examples_of("train"), key=lambda example: sum(map(len, example.sequences)))
        if longest in examples:
            assert self.optimizer.state
            raise torch.OutOfMemoryError
        return real(self, model, examples)

    monkeypatch.setattr(BradleyTerryTrainer, "outputs", outputs)
    assert f"ran out of memory in step {step}," in cli("train", recipe(**keys), status=2)


def test_each_set_of_compiled_kernels_is_checked_on_its_real_input(monkeypatch, capsys):
    """This compiler is right for one width, and wrong for another."""

    def compile_graph(graph, inputs, options):
        is_wide = any(isinstance(each, torch.Tensor) and each.shape[-1] > 8 for each in inputs)
        graphs.append(graph)
        return lambda *arguments: [output * (2 if is_wide else 1) for output in graph(*arguments)]

    graphs = []
    monkeypatch.setattr("reward_recipes.compat.compile_graph", compile_graph)
    sine = compile_checked(lambda values: values.sin(), "the sine")
    for rows, width, compilations in [(5, 8, 1), (700, 8, 1), (5, 16, 2)]:
        values = torch.randn(rows, width, requires_grad=True)
        torch.testing.assert_close(sine(values), values.sin())
        assert len(graphs) == compilations
    assert capsys.readouterr().err.count("so it runs uncompiled") == 1


@pytest.mark.slow
def test_rloo_keeps_to_the_plan_after_it_has_generated(tmp_path, cli, recipe, reward_model, leave_room_for, recomputed):
    base = tiny_model(tmp_path / "base", num_hidden_layers=LAYERS)
    keys = {"method": "rloo", "model_name_or_path": base, "reward_model": reward_model, "max_completion_length": 4}
    cli("train", leave_room_for(recipe(**keys, global_batch_size=2, max_steps=2, eval_strategy="no"), 4))
    assert recomputed() and max(layers for _, layers in recomputed()) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", exhaustive("qwen3_5_moe"), exhaustive("modernbert")])
def test_other_families_get_the_gradient_that_they_get_without_it(tmp_path, cli, recipe, train, leave_room_for, name):
    """Gemma 4's last layers read the keys of earlier ones, which reentrant checkpointing would leave untrained."""
    keys = LORA | {"model_name_or_path": family_model(tmp_path / "base", name), "eval_strategy": "no"}
    plain = train("plain", **keys, gradient_checkpointing=False)
    path = recipe(**keys, micro_batch_tokens=300, activation_checkpointing_kwargs={"use_reentrant": True})
    layers = plan_of(path).shape.layers
    assert "checkpointing on" in cli("train", leave_room_for(path, layers - 1))
    assert_same_weights(tmp_path / "run", plain, 1e-5)
