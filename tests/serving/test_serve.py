"""The scoring server, over real sockets."""

import json
import random
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import fmean, pstdev

import httpx2
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from runs import CONVERSATIONS, read_lines, write_rows
from servers import in_process, in_thread, wait_until
from tiny import TEMPLATE, chat, plain_rewards, tiny_model
from transformers import AutoTokenizer

from reward_recipes import RewardModel, UserError
from reward_recipes.clients.rewards import RemoteScorer
from reward_recipes.data.prepared import load_split
from reward_recipes.serving.app import Limits, Service, build_app

TOKEN = "0123456789abcdef"
GOOD = {"conversations": [chat("Hello", "Hi")]}


@pytest.fixture
def serve(reward_model):
    with ExitStack() as stack:

        def start(model=reward_model, token=None, max_length=None, **limits):
            service = Service(RewardModel.load(model, max_length=max_length), Limits(**limits))
            url = stack.enter_context(in_thread(build_app(service, "127.0.0.1", token)))
            return stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=60)), service

        yield start


def hold(service):
    """Keep the model busy with its next round until the second event is set."""
    entered, go, real = threading.Event(), threading.Event(), service.model.score_ids

    def score_ids(*arguments):
        entered.set()
        assert go.wait(60)
        return real(*arguments)

    service.model.score_ids = score_ids
    return entered, go


@pytest.mark.slow
def test_32_clients_get_scores_rewards_with_none_lost_or_swapped(tmp_path, cli, serve, reward_model):
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(reward_model)
    rows = [{"prompt": f"Question {n % 20}", "response": f"{n} {'is not ' * rng.randint(0, 30)}"} for n in range(384)]
    cli("score", reward_model, write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "scores.jsonl")
    expected = [row["reward"] for row in read_lines(tmp_path / "scores.jsonl")]
    client, service = serve()

    def ask(start):
        conversations = [chat(**row) for row in rows[start : start + 2]]
        if start % 8 == 0:
            assert client.post("/score", json={"conversations": [*conversations, []]}).status_code == 422
        if start % 4:
            return client.post("/score", json={"conversations": conversations}).json()["rewards"]
        body = {
            "query": tokenizer.apply_chat_template(conversations, tokenize=False),
            "prompts": ["a", "b"],
            "labels": None,
        }
        return client.post("/get_reward", json=body).json()["rewards"]

    with ThreadPoolExecutor(32) as pool:
        rewards = [reward for reply in pool.map(ask, range(0, 384, 2)) for reward in reply]
    assert rewards == pytest.approx(expected, abs=1e-4) and pstdev(expected) > 0.05
    assert service.batcher.rounds < 192 == service.counts["scored"] / 2


def test_a_malformed_request_is_told_its_field(tmp_path, serve):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE
    client, _ = serve(tiny_model(tmp_path, head=True, template=refusing))
    good = chat("Hello", "Hi")
    for path, body, field in [
        ("/score", "{", "`body`"),
        ("/score", "[" * 100_000, "`body`"),
        ("/score", b"\xff\xfe", "`body`"),
        ("/score", [], "`body`"),
        ("/score", {}, "`conversations`"),
        ("/score", {"conversations": good}, "`conversations[0]`"),
        ("/score", {"conversations": [good, [{"role": "user", "content": 3}]]}, "`conversations[1][0]`: its `content`"),
        ("/score", {"conversations": [[{"role": "robot", "content": ""}]]}, "`conversations[0][0].role`"),
        ("/score", {"conversations": [[{"role": "assistant"}]]}, "`content`"),
        ("/score", {"conversations": [good, good[:1]]}, "`conversations[1]`"),
        ("/score", {"conversations": [good, [{"role": "system", "content": "x"}, *good]]}, "`conversations[1]`"),
        ("/score", {"conversations": [good], "tools": [None, None]}, "`tools`"),
        ("/score", {"conversations": [good], "principles": ["accuracy"]}, "`principles`"),
        ("/score", {"conversations": [good], "rubrics": [[{"criterion": "Kind"}]]}, "`rubrics`"),
        ("/score", {"conversations": [good], "rubrics": [[{"criterion": " "}]]}, "`rubrics[0][0].criterion`"),
        ("/score", {"conversations": [good], "rubrics": [[{"criterion": "a", "weight": "2"}]]}, "[0].weight`"),
        ("/score", {"conversations": [good], "rubrics": [[{"criterion": "a"}] * 65]}, "`rubrics[0]`"),
        *(
            ("/score", {"conversations": [good, [good[0], good[1] | part]]}, "`conversations[1]`")
            for part in (
                *({"tool_calls": calls} for calls in (5, "x", [5], [{"function": "x"}], {"a": 1})),
                {"function_call": 5},
                {"reasoning_content": 5},
                {"content": [{"type": "image"}]},
            )
        ),
        ("/get_reward", {"query": "text"}, "`query`"),
        ("/get_reward", {"query": ["a", None]}, "`query[1]`"),
        ("/get_reward", {"query": [""]}, "`query[0]`"),
        ("/get_reward", {"query": ["\ud800"]}, "`body`"),
        ("/get_reward", {"query": ["a"], "prompts": ["a", "b"]}, "`prompts`"),
    ]:
        reply = client.post(path, content=body if isinstance(body, str | bytes) else json.dumps(body))
        assert reply.status_code == 422 and field in reply.json()["detail"], (body, reply.text)
    assert client.post("/score", json=GOOD).status_code == 200


def test_a_request_that_breaks_the_model_fails_alone(serve, reward_model):
    client, service = serve()
    with torch.no_grad():
        service.model.model.get_input_embeddings().weight[service.model.tokenizer.convert_tokens_to_ids("~")] = (
            torch.nan
        )
    entered, go = hold(service)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(client.post, "/score", json=GOOD)
        assert entered.wait(60)
        later = [pool.submit(client.post, "/score", json={"conversations": [chat("Hello", text)]}) for text in "a~b"]
        wait_until(lambda: service.batcher.jobs.qsize() == 3)
        go.set()
    assert [each.result().status_code for each in (first, *later)] == [200, 200, 500, 200]
    rewards = [each.result().json()["rewards"][0] for each in later[::2]]
    assert rewards == pytest.approx(plain_rewards(reward_model, [chat("Hello", text) for text in "ab"]), abs=1e-4)


def test_the_limits_are_stated_and_kept(serve):
    client, service = serve(body_bytes=1000, queue=2)
    assert client.get("/info").json()["limits"] == {"body_bytes": 1000, "queue": 2}
    for body in (b" " * 1001, iter([b" " * 600] * 2), json.dumps({"query": ["a"] * 3})):
        assert client.post("/get_reward", content=body).status_code == 413
    entered, go = hold(service)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.post, "/get_reward", json={"query": ["a!", "b!"], "prompts": ["a", "b"]})
        assert entered.wait(60)
        full = client.post("/score", json=GOOD)
        assert (full.status_code, full.headers["Retry-After"], client.get("/health").status_code) == (429, "1", 200)
        go.set()
    assert waiting.result().status_code == client.post("/score", json=GOOD).status_code == 200


def test_who_is_answered(serve, monkeypatch, reward_model):
    client, _ = serve()
    for headers in ({"Origin": "http://other.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "other.example"}):
        assert client.post("/score", json=GOOD, headers=headers).status_code == 403
    client, _ = serve(token=TOKEN)
    assert [client.get(path).status_code for path in ("/health", "/info", "/metrics")] == [200, 401, 401]
    assert client.post("/score", json=GOOD, headers={"Authorization": f"Bearer {TOKEN}x"}).status_code == 401
    assert client.post("/score", json=GOOD, auth=("x", TOKEN)).status_code == 200
    with pytest.raises(UserError, match="REWARD_RECIPES_TOKEN is not set"):
        RemoteScorer(str(client.base_url))
    monkeypatch.setenv("REWARD_RECIPES_TOKEN", TOKEN)
    rewards = [score.reward for score in RemoteScorer(str(client.base_url)).score_in_detail(CONVERSATIONS)]
    assert rewards == pytest.approx(plain_rewards(reward_model, CONVERSATIONS), abs=1e-4)


def test_a_client_notices_that_the_rewards_have_changed(serve):
    client, service = serve()
    scorer = RemoteScorer(str(client.base_url))
    service.description["mean"] = 1.0
    with pytest.raises(UserError, match="other rewards"):
        scorer.score_in_detail(CONVERSATIONS)


def test_one_fingerprint_is_served_and_a_client_knows_the_model_as_a_local_scorer_does(serve):
    client, service = serve()
    assert (
        client.get("/info").json()["rewards"]["fingerprint"] == client.post("/score", json=GOOD).json()["fingerprint"]
    )
    assert RemoteScorer(str(client.base_url)).describe()["fingerprint"] == service.model.describe()["fingerprint"]


def test_metrics_count_the_tokens_that_the_prefix_cache_spares(serve, reward_model):
    client, _ = serve()
    conversations = [chat("What is the answer to this question? " * 40, f"It is {n}") for n in range(16)]
    replies = [client.post("/score", json={"conversations": [each]}).json() for each in conversations]
    rewards = [reply["rewards"][0] for reply in replies]
    assert rewards == pytest.approx(plain_rewards(reward_model, conversations), abs=1e-4)
    families = text_string_to_metric_families(client.get("/metrics").text)
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    tokens = [reply["tokens"][0] for reply in replies]
    assert metrics["reward_conversations_total"] == metrics["reward_request_seconds_count"] == 16
    assert metrics["reward_tokens_total"] == sum(tokens)
    assert metrics["reward_computed_tokens_total"] + metrics["reward_cache_hit_tokens_total"] == sum(tokens)
    assert metrics["reward_computed_tokens_total"] < 2 * tokens[0]


def test_mistakes_are_found_before_the_model_loads(cli):
    assert "--no-token" in cli("serve", "./absent", "--host", "0.0.0.0", status=2)
    assert "above 0" in cli("serve", "./absent", "--deviation", 0, status=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", "./absent", "--port", taken.getsockname()[1], status=2)


@pytest.mark.parametrize(
    "flags", ["--normalise DATA", "--normalise", "--normalize --max-queue 99", "--mean 3 --deviation 2"]
)
def test_the_command_normalises(tmp_path, cli, reward_model, prepared, monkeypatch, flags):
    rows = load_split(prepared / "pairs", "validation")
    conversations = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    raw, rewards = plain_rewards(reward_model, conversations), []
    mean, deviation = (fmean(raw), pstdev(raw)) if "DATA" in flags else (3, 2)
    model = shutil.copytree(reward_model, tmp_path / "model")
    if flags == "--normalise":
        assert "stores no mean" in cli("serve", model, "--port", 0, flags, status=2)
    if "--mean" not in flags:
        (model / "reward_model.json").write_text('{"format_version": 1, "reward_mean": 3, "reward_deviation": 2}')

    def ask_once(app, *_):
        with in_thread(app) as url:
            rewards.extend(score.reward for score in RemoteScorer(url).score_in_detail(conversations))

    monkeypatch.setattr("reward_recipes.serving.web.run", ask_once)
    cli("serve", model, "--port", 0, *(prepared / "pairs" if word == "DATA" else word for word in flags.split()))
    assert rewards == pytest.approx([(each - mean) / deviation for each in raw], abs=1e-4)


def test_of_a_huge_conversation_only_the_end_is_tokenised(serve, reward_model):
    client, _ = serve(max_length=64)
    huge = chat("What is the answer? " * 30_000, "It is good")
    reply = client.post("/score", json={"conversations": [huge]}).json()
    whole = RewardModel.load(reward_model, max_length=64).score_in_detail([huge])[0]
    assert reply["rewards"] == pytest.approx([whole.reward], abs=1e-5) and reply["truncated"] == [True]
    assert reply["tokens"][0] < whole.tokens / 5


@pytest.mark.exhaustive
def test_a_stalled_upload_does_not_outlive_sigterm(reward_model):
    with in_process("serve", reward_model) as (url, _, process), socket.socket() as client:
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n{")
        assert httpx2.get(f"{url}/health", trust_env=False).status_code == 200
        process.terminate()
        process.wait(30)
        assert process.returncode == -signal.SIGTERM
