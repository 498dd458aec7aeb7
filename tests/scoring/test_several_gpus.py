"""A model that is spread over devices gives what it gives on one."""

import pytest
import torch
from families import family_model
from pretend_gpus import spread_over_two_gpus
from runs import ADAM, CONVERSATIONS, LORA
from tiny import chat, tiny_model

from reward_recipes import RewardModel
from reward_recipes.clients.generator import Generator
from reward_recipes.clients.local import LocalModel
from reward_recipes.models.source import find_model
from reward_recipes.scorers import load_scorer
from reward_recipes.scoring.config import choose_placement
from reward_recipes.scoring.protocols import LoadOptions


def on_one_and_on_two(work):
    expected = work()
    with spread_over_two_gpus():
        return expected, work()


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("kind", ["classifier", "adapter", "hybrid"])
def test_a_reward_model(tmp_path, train, reward_model, kind, packing):
    folder, options = reward_model, {}
    if kind == "adapter":
        folder, options = train(**ADAM, **LORA), {"dtype": "bfloat16"}  # which is not merged
    elif kind == "hybrid":
        folder, options = family_model(tmp_path, "lfm2"), {"reward_logit": 0}
    expected, found = on_one_and_on_two(
        lambda: RewardModel.load(folder, packing=packing, **options).score(CONVERSATIONS)
    )
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("is_tied", [True, False])
def test_an_implicit_reward(tmp_path, packing, is_tied):
    policy, reference = (tiny_model(tmp_path / f"{seed}", seed=seed, tie_word_embeddings=is_tied) for seed in (0, 1))

    def rewards():
        return [
            score.reward
            for score in load_scorer(
                policy, LoadOptions(dpo=True, reference=reference, packing=packing)
            ).score_in_detail(CONVERSATIONS)
        ]

    expected, found = on_one_and_on_two(rewards)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_a_justifier(train, language_model, fast):
    run = train(**ADAM, method="justifier", model_name_or_path=language_model, max_steps=1, eval_strategy="no")
    pair = chat("Is it far?", "Ten miles."), chat("Is it far?", "No.")
    (expected,), (found,) = on_one_and_on_two(lambda: load_scorer(run, LoadOptions(fast=fast)).judge([pair]))
    assert found.explanations == expected.explanations
    assert found.leads == pytest.approx(expected.leads, abs=1e-4)


def test_a_local_generator(language_model):
    def replies():
        model = LocalModel(Generator(model=str(language_model), max_tokens=4))
        return model.replies([model.encode(conversation[:-1]) for conversation in CONVERSATIONS[-2:]], seed=0)

    expected, found = on_one_and_on_two(replies)
    assert found == expected


@pytest.mark.parametrize(
    ("free", "expected"),
    [((2, 2), {"": "cuda:0"}), ((0.5, 2), {"": "cuda:1"}), ((0.9, 0.9), "balanced")],
)
def test_only_a_model_that_fits_no_gpu_is_spread(reward_model, monkeypatch, free, expected):
    size = (reward_model / "model.safetensors").stat().st_size
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[index] * size, 2 * size))
    assert choose_placement("auto", find_model(reward_model), torch.float32, None)["device_map"] == expected
