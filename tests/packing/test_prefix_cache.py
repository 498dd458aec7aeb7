"""The prefix cache, against each sequence scored alone on the padded path."""

import numpy as np
import pytest
import torch
from families import FAMILIES, family_model
from tiny import chat, plain_rewards, tiny_model
from transformers import CONFIG_MAPPING

from reward_recipes import RewardModel, UserError
from reward_recipes.serving.app import Limits, Service

HYBRIDS = ("llama4", "qwen3_5", "qwen3_5_moe", "qwen4", "lfm2", "nemotron_h")


def branching_batches(count):
    """Sequences that continue, repeat and cut earlier ones, at any place in a block."""
    rng = np.random.default_rng(0)
    sequences = [rng.integers(4, 300, 70, dtype=np.int32)]
    for _ in range(count):
        for _ in range(3):
            earlier = sequences[rng.integers(len(sequences))]
            kept = rng.choice([len(earlier), 32, 48, rng.integers(1, len(earlier) + 1)])
            sequences.append(np.concatenate([earlier[:kept], rng.integers(4, 300, rng.choice([0, 5, 40]), np.int32)]))
        yield sequences[-3:]


def rewards_of(model, batch):
    return [score.reward for score in model.score_ids(batch, ["one prompt"] * len(batch))]


def served(folder, **options):
    return Service(RewardModel.load(folder, **options), Limits()).model


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gets_its_own_rewards_or_has_no_cache(tmp_path, name):
    if name not in CONFIG_MAPPING:
        pytest.skip("this Transformers is older than the family")
    if not FAMILIES[name].packs:
        assert served(tiny_model(tmp_path / "encoder", "bert", head=True)).prefix_cache is None
        return
    # One of the language model's logits stands in for a head, which rules out Gemma 2's cap on them.
    folder = family_model(tmp_path, name, tie_word_embeddings=True, final_logit_softcapping=None)
    model = served(folder, reward_logit=7, chat_template="plain")
    assert (model.prefix_cache is None) == (name in HYBRIDS)
    if model.prefix_cache:
        padded = RewardModel.load(folder, reward_logit=7, chat_template="plain", packing=False)
        for batch in branching_batches(5):
            assert rewards_of(model, batch) == pytest.approx([rewards_of(padded, [ids])[0] for ids in batch], abs=1e-4)
        assert model.prefix_cache.reused_tokens > 100


@pytest.mark.parametrize("tokens", [0, 16, 100, 400])
def test_a_full_cache_stays_within_its_size_and_stays_right(reward_model, tokens):
    size = tokens * 2 * 2 * 16 * 4 + 1  # two layers, each with a key and a value of 16 floats
    model = Service(RewardModel.load(reward_model), Limits(cache_bytes=size)).model
    cache, uncached = model.prefix_cache, RewardModel.load(reward_model)
    for batch in branching_batches(40):
        assert rewards_of(model, batch) == pytest.approx(rewards_of(uncached, batch), abs=1e-4)
        assert sorted([*cache.free, *cache.blocks.values()]) == list(range(tokens // 16))
    assert sum(pool.nbytes for pair in cache.pools for pool in pair) == cache.bytes <= size
    assert cache.stored_tokens == cache.capacity and (cache.reused_tokens > 0) == (tokens > 0)


def test_a_growing_transcript_costs_only_its_new_turns(reward_model):
    model, computed, transcript, length = served(reward_model), [], [], 0
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    for turn in range(6):
        transcript += chat(f"What is {turn}? " * 10, "It is good. " * 10)
        (score,) = model.score_in_detail([transcript])
        assert [score.reward] == pytest.approx(plain_rewards(reward_model, [transcript]), abs=1e-4)
        assert computed[-1] == score.tokens - length // 16 * 16
        length = score.tokens


def test_a_row_that_fails_leaves_nothing_in_the_cache(reward_model):
    model, prompt = served(reward_model), "What is the answer? " * 10
    with torch.no_grad():
        model.model.get_input_embeddings().weight[model.tokenizer.convert_tokens_to_ids("~")] = torch.nan
    with pytest.raises(UserError, match="not a number"):
        model.score([chat(prompt, "~")])
    assert model.score([chat(prompt, "no")]) == pytest.approx(
        plain_rewards(reward_model, [chat(prompt, "no")]), abs=1e-4
    )


def test_keys_of_one_rope_are_not_reused_with_another(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 4096}
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 2.0, **factors}
    folder = tiny_model(tmp_path, head=True, rope_parameters=rope)
    conversations = [chat("Is it?", "~" * length) for length in (2000, 4200, 3000)]
    model = served(folder)
    rewards = [model.score([conversation])[0] for conversation in conversations]
    assert rewards == pytest.approx(plain_rewards(folder, conversations), abs=1e-4)
