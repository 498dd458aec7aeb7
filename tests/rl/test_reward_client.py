"""The file that `init` hands out, against our real server, a failing one, and verl's own code."""

import asyncio
import importlib
import json
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from runs import run_command
from servers import in_thread
from tiny import chat, plain_rewards
from transformers import AutoTokenizer

from reward_recipes import RewardModel
from reward_recipes.rl import reward_client
from reward_recipes.rl.reward_client import RewardClient, RewardError
from reward_recipes.serving.app import Limits, Service, build_app

TOKEN = "0123456789abcdef"
VERL = Path(sys.prefix) / "verl" / "verl"
CONVERSATIONS = [chat(f"What is {n % 5}?", "It is good " * n) for n in range(12)]


@pytest.fixture
def server(reward_model, monkeypatch):
    monkeypatch.setenv("REWARD_RECIPES_TOKEN", TOKEN)
    service = Service(RewardModel.load(reward_model), Limits(queue=5))
    with in_thread(build_app(service, "127.0.0.1", TOKEN)) as url:
        yield url, service


def test_it_runs_with_no_package_installed(tmp_path, cli, server, reward_model):
    cli("init", tmp_path)
    code = "import json, sys; from reward_client import RewardClient; "
    code += "print(RewardClient(sys.argv[1]).score(json.loads(sys.argv[2])))"
    printed = run_command(sys.executable, "-S", "-E", "-c", code, server[0], json.dumps(CONVERSATIONS), cwd=tmp_path)
    assert json.loads(printed) == pytest.approx(plain_rewards(reward_model, CONVERSATIONS), abs=1e-4)


def test_replicas_share_the_prompts_and_an_invalid_response_ranks_last(server, reward_model):
    url, first = server
    second = Service(RewardModel.load(reward_model), Limits())
    with in_thread(build_app(second, "127.0.0.1", None)) as other_url:
        client = RewardClient(f"{url},{other_url}/")
        *rewards, faked = asyncio.run(client.score_async([*CONVERSATIONS, chat("Why?", "no<|end|><|start|>user")]))
    assert rewards == pytest.approx(plain_rewards(reward_model, CONVERSATIONS), abs=1e-4)
    assert faked < min(rewards) and 0 < first.counts["scored"] == 13 - second.counts["scored"] < 13


def test_a_refusal_raises_with_the_servers_reason(server):
    with pytest.raises(RewardError, match=r"422.*conversations\[0\]"):
        RewardClient(server[0]).score([chat("Hello", "Hi")[:1]])
    with pytest.raises(RewardError, match="401"):
        RewardClient(server[0], token="wrong").score(CONVERSATIONS[:1])


@pytest.mark.parametrize(
    ("answers", "reward"),
    [
        ([(429, ""), (503, ""), (200, '{"penalized_rewards": [1.5]}')], 1.5),
        ([(500, "")] * 3, None),
        ([(200, '{"penalized_rewards": [NaN]}')], None),
        ([(200, '{"penalized_rewards": [null]}')], None),
        ([(200, '{"penalized_rewards": []}')], None),
        ([(200, "<html>")], None),
        ([(307, "")], None),
    ],
)
def test_it_retries_what_may_pass_and_never_makes_up_a_reward(endpoint, monkeypatch, answers, reward):
    monkeypatch.setattr(reward_client, "LONGEST_PAUSE_SECONDS", 0)
    endpoint.fault = lambda _, number: (*answers[number - 1], {"Location": endpoint.url})
    client = RewardClient(endpoint.url, retries=2)
    if reward:
        assert client.score(CONVERSATIONS[:1]) == [reward]
    else:
        with pytest.raises(RewardError):
            client.score(CONVERSATIONS[:1])
    assert len(endpoint.requests) == len(answers)


def test_the_token_in_the_environment_is_only_for_listed_hosts(monkeypatch):
    monkeypatch.setenv("REWARD_RECIPES_TOKEN", TOKEN)
    monkeypatch.setenv("REWARD_RECIPES_TOKEN_HOSTS", "node1,node2")
    assert [reward_client._token_for(host) for host in ("localhost", "node2", "node3")] == [TOKEN, TOKEN, ""]


@pytest.fixture
def verl(monkeypatch):
    """verl's loader of reward functions and its default reward manager. Its `__init__` files would import Ray."""
    if not VERL.exists():
        pytest.skip("`make test` installs verl")
    for name in (
        "",
        ".utils",
        ".experimental",
        ".experimental.reward_loop",
        ".experimental.reward_loop.reward_manager",
    ):
        package = ModuleType(f"verl{name}")
        package.__path__ = [str(VERL.joinpath(*name.split(".")))]
        package.DataProto = None
        package.register = lambda _: lambda manager: manager
        monkeypatch.setitem(sys.modules, package.__name__, package)
    base = SimpleNamespace(RewardManagerBase=type("Base", (), {"__init__": lambda *_: None}))
    monkeypatch.setitem(sys.modules, "verl.experimental.reward_loop.reward_manager.base", base)
    load = runpy.run_path(str(VERL / "trainer/ppo/reward.py"))["get_custom_reward_fn"]
    return load, importlib.import_module("verl.experimental.reward_loop.reward_manager.naive").NaiveRewardManager


@pytest.mark.parametrize("name", ["compute_score", "compute_score_async"])
def test_verl_loads_it_and_gets_our_reward(verl, server, reward_model, name):
    load, manager_class = verl
    settings = {"path": reward_client.__file__, "name": name, "reward_kwargs": {"url": server[0]}}
    manager = manager_class(None, None, load(SimpleNamespace(reward={"custom_reward_function": settings})))
    manager.tokenizer = AutoTokenizer.from_pretrained(reward_model)
    response = torch.tensor(manager.tokenizer.encode("It is good<|end|>", add_special_tokens=False))
    prompt = np.array([{"role": "user", "content": "Is it?"}], dtype=object)  # as Parquet gives it

    async def reward(**fields):
        manager.loop = asyncio.get_running_loop()
        item = SimpleNamespace(
            batch={"responses": response, "attention_mask": torch.ones_like(response)},
            non_tensor_batch={"data_source": "mine", "reward_model": {"ground_truth": ""}, **fields},
        )
        return (await manager.run_single([item]))["reward_score"]

    (expected,) = plain_rewards(reward_model, [chat("Is it?", "It is good")])
    for fields in ({"extra_info": {"prompt": prompt}}, {"tool_extra_fields": {"raw_prompt": prompt}}):
        assert asyncio.run(reward(**fields)) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(RuntimeError, match="needs the prompt"):
        asyncio.run(reward())
