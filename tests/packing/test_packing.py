import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import CONVERSATIONS, ROOT, run_command
from tiny import chat, plain_rewards, tiny_model
from transformers import AttentionInterface, AttentionMaskInterface

from reward_recipes import RewardModel, UserError
from reward_recipes.packing import attention
from reward_recipes.packing.row import head_outputs, pack
from reward_recipes.scoring import config as scoring
from reward_recipes.tokens.encoding import encode
from reward_recipes.tokens.prefixes import packed_length

CPU = torch.device("cpu")
seeded = settings(derandomize=True, deadline=None, max_examples=100)
sequences = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=9), min_size=1, max_size=7)


def arrays(lists):
    return [np.array(ids, np.int32) for ids in lists]


@seeded
@given(sequences)
def test_a_row_holds_each_distinct_prefix_once_and_gives_every_sequence_back(lists):
    inputs, places = pack(arrays(lists), CPU)
    prefixes = {tuple(ids[:end]) for ids in lists for end in range(1, len(ids) + 1)}
    assert inputs["input_ids"].shape[1] == len(prefixes) == packed_length(arrays(lists))
    for ids, path, end in zip(lists, places, inputs["layout"].ends, strict=True):
        assert inputs["input_ids"][0, path].tolist() == ids
        assert inputs["position_ids"][0, path].tolist() == list(range(len(ids)))
        assert end == path[-1]


@seeded
@given(sequences, st.sampled_from([None, 1, 3]))
def test_attention_over_a_row_equals_the_formula_on_each_sequence(lists, window):
    inputs, places = pack(arrays(lists), CPU)
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, inputs["input_ids"].shape[1], 8) for heads in (4, 2, 2))
    mask = attention.LocalMask(window) if window else None
    found, _ = attention.packed_attention(None, query, key, value, mask, layout=inputs["layout"], scaling=0.5)
    for path in places:
        for index, place in enumerate(path):
            visible = path[max(index + 1 - window, 0) if window else 0 : index + 1]
            for head in range(4):
                shares = (key[0, head // 2, visible] @ query[0, head, place] * 0.5).softmax(0)
                assert torch.allclose(found[0, place, head], shares @ value[0, head // 2, visible], atol=1e-5)


@seeded
@given(sequences, st.integers(0, 30), st.booleans())
def test_scoring_batches_hold_everything_once_within_the_budget(lists, budget, packed):
    prompts = [str(ids[0]) for ids in lists]
    batches = list(scoring.batches(arrays(lists), prompts, budget, packed, unpacks=False, longest=30))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lists)))
    for batch in batches:
        members = [lists[index] for index in batch]
        if packed:
            assert packed_length(arrays(members)) <= budget or len({prompts[index] for index in batch}) == 1
        else:
            assert len(batch) * max(map(len, members)) <= budget or len(batch) == 1
    if packed:
        assert sum(len({prompts[index] for index in batch}) for batch in batches) == len(set(prompts))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma3_text"])
def test_packed_and_padded_give_the_same_rewards_and_gradients(tmp_path, family, checkpointing):
    folder, found = tiny_model(tmp_path, family, head=True), {}
    for packing in (True, False):
        scorer = RewardModel.load(folder, packing=packing)
        model = scorer.model.train()
        if checkpointing:
            model.activation_checkpointing_enable()
        ids = encode(scorer.tokenizer, CONVERSATIONS)
        ids.append(ids[0][:-3])  # a true prefix of another
        # Two passes before one backward: a layout kept as shared state would be stale for the first.
        rewards = torch.cat(
            [head_outputs(model, part, packed=packing, pad_id=3, device=CPU) for part in (ids, ids[3:])]
        )
        (rewards[:, 0] * torch.linspace(-1, 2, len(rewards))).sum().backward()
        found[packing] = rewards, {name: parameter.grad for name, parameter in model.named_parameters()}
    assert found[True][0][:5, 0].tolist() == pytest.approx(plain_rewards(folder, CONVERSATIONS), abs=1e-4)
    torch.testing.assert_close(found[True], found[False], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("bert", {}, "encoder"),
        ("bloom", {}, "attention cannot be replaced"),
    ],
)
def test_auto_falls_back_and_says_why_while_true_refuses(tmp_path, capsys, family, config, reason):
    folder = tiny_model(tmp_path, family, head=True, **config)
    scorer = RewardModel.load(folder)
    assert not scorer.packed
    assert reason in capsys.readouterr().err
    assert scorer.score(CONVERSATIONS) == pytest.approx(plain_rewards(folder, CONVERSATIONS), abs=1e-4)
    with pytest.raises(UserError, match=reason):
        RewardModel.load(folder, packing=True)


def test_the_start_up_check_crosses_the_window(tmp_path, capsys, monkeypatch):
    folder = tiny_model(tmp_path, "phi3", head=True, sliding_window=200)
    assert RewardModel.load(folder).packed
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, attention.PACKED, lambda **_: None)  # no window
    assert RewardModel.load(folder, max_length=200).packed
    assert not RewardModel.load(folder).packed
    assert "start-up check" in capsys.readouterr().err


def test_a_long_neighbour_does_not_change_a_reward_under_length_dependent_rope(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 30}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    folder = tiny_model(tmp_path, head=True, rope_parameters=rope)
    conversations = [chat("a", "b"), chat("a", "no " * 40)]
    assert RewardModel.load(folder).score(conversations) == pytest.approx(
        plain_rewards(folder, conversations), abs=1e-4
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_start_up_check_catches_attention_that_sees_its_neighbours(reward_model, capsys, monkeypatch, dtype):
    def leaky(module, query, key, value, mask, **_):
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2), None

    assert RewardModel.load(reward_model, dtype=dtype).packed
    monkeypatch.setitem(AttentionInterface._global_mapping, attention.PACKED, leaky)
    scorer = RewardModel.load(reward_model, dtype=dtype)
    assert "start-up check" in capsys.readouterr().err
    assert scorer.score(CONVERSATIONS) == pytest.approx(plain_rewards(reward_model, CONVERSATIONS), abs=0.05)


def test_the_packed_path_never_offers_cudnn(reward_model, monkeypatch):
    offered, real = [], attention.scaled_dot_product_attention

    def spy(*arguments, **keywords):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **keywords)

    torch.backends.cuda.enable_cudnn_sdp(True)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    RewardModel.load(reward_model).score(CONVERSATIONS)
    assert set(offered) == {False}


def test_a_flat_list_has_its_prompt_computed_once(reward_model):
    scorer, counts = RewardModel.load(reward_model), []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    prompts = ["x" * 1500, "y" * 1500]
    scorer.score([chat(prompts[index % 2], f"{index}") for index in range(16)])
    assert 3000 < sum(counts) < 3100


def test_the_variable_length_kernel_equals_sdpa_on_a_gpu(with_gpus):
    program = "import torch; from benchmarks.gpu.agreement import windows; assert torch.cuda.is_available(); windows()"
    assert run_command(sys.executable, "-c", program, cwd=ROOT, env=with_gpus).count("are within") == 3
