"""Steps 1 to 3, against a scripted server."""

import json
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import ROOT, read_lines
from servers import wait_until
from tiny import chat, plain_rewards

from reward_recipes.clients.sampling import PLAIN_PROMPT
from reward_recipes.collection.ballots import Ballots
from reward_recipes.collection.config import read_config
from reward_recipes.data.layouts.cells import as_cell, as_messages
from reward_recipes.data.prepared import load_split
from reward_recipes.storage.outputs import lock


def funnel(tmp_path):
    return json.loads((tmp_path / "out" / "funnel.json").read_text())["steps"]


def asked(endpoint, model):
    return {
        body["messages"][0]["content"]: text
        for body, text in endpoint.answered
        if body["model"] == model and body["messages"] != PLAIN_PROMPT
    }


def stored(tmp_path):
    with closing(sqlite3.connect(tmp_path / "out" / "calls.sqlite")) as sql:
        return {json.loads(result).get("text") for (result,) in sql.execute("SELECT result FROM calls")} - {None}


@pytest.mark.slow
def test_step_1_keeps_the_prompts_on_which_the_strong_model_leads(tmp_path, cli, config, endpoint, reward_model):
    rows = [{"prompt": f"Question {n}", "Category": "Code " if n < 3 else "chat"} for n in range(30)] + [
        {"prompt": " question  0"}
    ]
    step = {"sample": 12, "current": "m1", "strong": "m5", "reward_model": reward_model}
    cli("collect", config(rows, prompts=step), "--until", "prompts")
    strong, current = asked(endpoint, "m5"), asked(endpoint, "m1")
    assert {f"Question {n}" for n in range(3)} < strong.keys() == current.keys() and len(endpoint.requests) == 4 + 24
    leads = {
        key: float.__sub__(*plain_rewards(reward_model, [chat(key, strong[key]), chat(key, current[key])]))
        for key in strong
    }
    assert funnel(tmp_path)[0]["kept"] == sum(lead > 0 for lead in leads.values())

    epsilon = sum(sorted(leads.values())[6:8]) / 2
    cli("collect", config(rows, prompts=step | {"epsilon": epsilon}), "--until", "2")
    first, second = funnel(tmp_path)
    assert first["dropped"] == {"duplicate": 1, "not sampled": 18, f"the strong answer leads by {epsilon:g} or less": 7}
    assert first["usage"] == {"calls": 24, "new_calls": 0, "prompt_tokens": 24 * 7, "completion_tokens": 24 * 3}
    assert (
        asked(endpoint, "m2").keys() == {key for key, lead in leads.items() if lead > epsilon} and second["kept"] == 5
    )


def test_the_table_decides_and_a_new_one_costs_nothing(tmp_path, cli, config, endpoint):
    responses = {"models": ["m1", "m2", "m5"], "pairs": 3}
    cli("collect", config(responses=responses), "--export", tmp_path / "graded.jsonl")
    assert (funnel(tmp_path)[2]["kept"], funnel(tmp_path)[2]["dropped"]) == (24, {"graded 1 and 5": 12})
    assert len(endpoint.requests) == 6 + 36 + 36
    for row in read_lines(tmp_path / "graded.jsonl"):
        first, second = (int(row[f"response_{side}"][8]) for side in (1, 2))
        assert (row["preference_strength"], row["provenance"]) == (second - first, "model-labelled")
        assert [origin["model"] for origin in row["origins"]] == [f"m{first}", f"m{second}"]
    cli("prep", tmp_path / "graded.jsonl", "--out", tmp_path / "pairs")
    kinds = {
        (row["chosen"][0]["content"][8], row["rejected"][0]["content"][8], row["strength"])
        for row in load_split(tmp_path / "pairs", "train")
    }
    assert kinds == {("2", "1", 1), ("5", "2", 3)}

    printed = cli("collect", config(responses=responses, filter={"judge": "judge", "keep": {5: [1]}}))
    assert (
        funnel(tmp_path)[2]["dropped"] == {"graded 1 and 2": 12, "graded 2 and 5": 12} and len(endpoint.requests) == 78
    )
    assert "24 earlier pairs are no longer offered" in printed


def test_each_dropped_pair_has_its_reason(tmp_path, cli, config, endpoint):
    ordinary, long = endpoint.reply, " ".join(f"word{number}" for number in range(200))

    def reply(body):
        text = body["messages"][0]["content"]
        if body["model"] == "judge":
            return "Unsure." if "Question 3" in text else "Grade: 3" if "Question 4" in text else ordinary(body)
        return f"{long} {body['model']}" if text == "Question 0" else ordinary(body)

    cut = json.dumps({"choices": [{"message": {"content": "Half"}, "finish_reason": "length"}]})
    endpoint.reply, faults = reply, {"Question 1": (400, "Too long", {}), "Question 2": (200, cut, {})}
    endpoint.fault = lambda body, _: faults.get(body["messages"][0]["content"])
    cli("collect", config())
    _, second, third = funnel(tmp_path)
    assert second["dropped"] == {
        "near-identical responses": 1,
        "a model gave no answer": 1,
        "a response was cut off at max_tokens": 1,
    }
    assert second["facts"]["responses by origin"] == {"m2": 9, "m4": 9}
    assert (third["kept"], third["dropped"]) == (7, {"a grade could not be read": 1, "graded 3 and 3": 1})
    assert third["usage"]["calls"] == 18 + 2 * 2


def test_a_dry_run_counts_the_calls_and_a_cap_stops_them(tmp_path, cli, config, endpoint):
    path = config(responses={"models": ["m2", "m4"], "samples": 2, "pairs": 2})
    counted = int(cli("collect", path, "--dry-run").split("In all, at most ")[1].split()[0])
    assert not endpoint.requests and not (tmp_path / "out").exists()
    for runs in (1, 2, 3, 4):
        assert "Stopped at the cap of 15" in cli("collect", path, "--max-calls", 15, status=2)
        assert len(endpoint.requests) == 15 * runs
    assert f"at most {counted - 60} calls, without" in cli("collect", path, "--dry-run")
    cli("collect", path)
    assert len(endpoint.requests) == counted and "at most 0 calls" in cli("collect", path, "--dry-run")


def test_steps_can_be_skipped(tmp_path, cli, config, endpoint):
    rows = [
        {"prompt": "One", "response_1": "Quality 2", "response_2": "Quality 3"},
        {"prompt": "Two", "response": "Quality 1"},
    ]
    printed = cli("collect", config(rows, skip=["prompts", "responses"]), "--skip", "filter")
    assert "1 pairs have 0 of 3 votes" in printed and "only one response" in printed and not endpoint.requests
    cli("collect", config(rows, skip=["responses", "label"]), "--export", tmp_path / "graded.jsonl")
    assert [abs(row["preference_strength"]) for row in read_lines(tmp_path / "graded.jsonl")] == [1]
    for name in ("calls.sqlite", "labels.sqlite"):
        command = "collect", tmp_path / "config.yaml", "--export", tmp_path / "out" / name, "--overwrite"
        assert "would replace" in cli(*command, status=2)
    assert "--overwrite" in cli("collect", tmp_path / "config.yaml", "--export", tmp_path / "graded.jsonl", status=2)
    for skip in (["responses"], ["responses", "filter"]):
        cli("collect", config(rows, skip=skip))
    assert sorted(Ballots(tmp_path / "out").take("one")[0].grades) == [2, 3]


def test_an_outage_loses_nothing(tmp_path, cli, config, endpoint):
    endpoint.fault = lambda _, number: (503, "Down", {}) if number > 20 else None
    assert "run again" in cli("collect", config(model={"retries": 1}), status=2)
    endpoint.fault = lambda *_: None
    cli("collect", config())
    assert len(endpoint.answered) == 4 + 24 + 24 and funnel(tmp_path)[2]["kept"] == 12


@pytest.mark.slow
def test_faults_and_a_kill_lose_nothing_and_repeat_no_stored_call(tmp_path, config, endpoint):
    blank = json.dumps({"choices": [{"message": {"content": " "}}]})
    faults = [
        (429, "", {"Retry-After": "0"}),
        (500, "Oops", {}),
        (200, "", {}),
        (200, blank, {}),
        (200, '{"choices": []}', {}),
    ]
    faults += [
        (200, "<html>", {}),
        (200, '{"choices": [3]}', {}),
        (200, '{"cho', {"Content-Length": 99}),
        (504, "slow", {}),
    ]
    rng, sent, killed = random.Random(0), Counter(), threading.Event()

    def fault(body, number):
        if len(endpoint.answered) >= 50 and not killed.is_set():
            killed.wait(60)  # so that the kill finds requests in flight
            return 500, "", {}
        if rng.random() < 0.3:
            sent[kind := sent.total() % len(faults)] += 1
            time.sleep(4 * (faults[kind][1] == "slow"))
            return faults[kind]

    endpoint.fault = fault
    rows = [{"prompt": f"Question {number}"} for number in range(20)]
    path = config(rows, {"timeout": 3, "retries": 12, "concurrency": 6})
    quick = "import openai._base_client as h, reward_recipes.cli as c; h.INITIAL_RETRY_DELAY = 0.01; c.main()"
    command = [sys.executable, "-c", quick, "collect", path, "--export", tmp_path / "graded.jsonl"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(endpoint.answered) >= 50)
        process.kill()
    killed.set()
    wait_until(lambda: endpoint.open == 0)
    kept, before = stored(tmp_path), len(endpoint.answered)
    with closing(sqlite3.connect(tmp_path / "out" / "calls.sqlite")) as sql:
        (count,) = sql.execute("SELECT count(*) FROM calls WHERE result LIKE '%text%'").fetchone()
    assert count >= 50 - 4 - 6 and len(sent) == len(faults)  # all but the sampling checks and those in flight

    subprocess.run(command, check=True)
    assert len(endpoint.answered) - before == 80 - count
    graded = read_lines(tmp_path / "graded.jsonl")
    assert len(graded) == 20 and {text for text in kept if text.startswith("Quality")} == {
        row[f"response_{side}"] for row in graded for side in (1, 2)
    }


@pytest.mark.slow
def test_ctrl_c_waits_for_the_requests_in_flight(tmp_path, config, endpoint):
    go = threading.Event()
    endpoint.fault = lambda _, number: None if number <= 2 or go.wait(60) else (500, "", {})
    start = "import signal, reward_recipes.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", start, "collect", config(model={"concurrency": 3})]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(endpoint.requests) == 2 + 3)
        time.sleep(0.5)  # for the other requests to be queued
        process.send_signal(signal.SIGINT)
        assert any("Waiting for the requests" in line for line in process.stderr)
        time.sleep(0.5)
        go.set()
        assert "Traceback" not in process.stderr.read()
    assert stored(tmp_path) == {text for _, text in endpoint.answered[2:]} and len(endpoint.answered) == 2 + 3


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"promts": {}}, "Did you mean `prompts`?"),
        ({"model": {"temprature": 1}}, "Did you mean `temperature`?"),
        ({"model": {"api_key_env": "sk-secret"}}, "api_key_env"),
        ({"responses": {"models": ["m3"]}}, "`m3`, which is not under `models`"),
        ({"responses": {"models": ["m2"]}}, "can make 0 pairs"),
        ({"filter": None}, "`skip: [filter]`"),
        ({"filter": {"judge": "judge", "keep": {1: [6]}}}, "`filter.keep"),
        ({"filter": {"judge": "judge", "rubric": ROOT / "LICENSE"}}, "lacks {conversation}"),
        ({"prompts": {"epsilon": 1}}, "Give all, or none"),
        ({"prompts": {"category": "topic"}}, "no column `topic`"),
        ({"prompts": {"current": "m1", "strong": "m5", "reward_model": "./absent"}}, "no model folder"),
        ({"rows": [{"prompt": "One"}, {"prompt": " "}]}, "row 2"),
        ({"output_dir": ROOT / "docs"}, "holds other files"),
    ],
)
def test_mistakes_are_found_before_any_call(cli, config, endpoint, keys, message):
    printed = cli("collect", config(**keys), status=2)
    assert message in printed and "secret" not in printed and not endpoint.requests


def test_two_runs_do_not_share_a_folder(tmp_path, cli, config):
    with lock(tmp_path / "out"):
        assert "Another run" in cli("collect", config(), status=2)


@pytest.mark.parametrize("path", sorted((ROOT / "collect_configs").glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_shipped_config_runs(tmp_path, cli, endpoint, reward_model, path):
    values = read_config(path).model_dump(exclude_unset=True)
    for number, (name, model) in enumerate(values["models"].items()):
        model |= {"url": endpoint.url, "model": "judge" if name == values["filter"]["judge"] else f"m{number % 5 + 1}"}
        model.pop("api_key_env", None)
    values["prompts"] |= {"reward_model": str(reward_model), "sample": 8, "epsilon": -9}
    values |= {"input": str(ROOT / values["input"]), "output_dir": str(tmp_path / "out")}
    (tmp_path / "config.yaml").write_text(json.dumps(values))
    cli("collect", tmp_path / "config.yaml")
    assert funnel(tmp_path)[2]["kept"] > 0


PIECES = [
    "a",
    " ",
    "\n",
    "<extra_id_1>User",
    "\n\nHuman: ",
    "\n\nAssistant:",
    '[{"role": "user", "content": "x"}]',
    '[{"role": "user"',
]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=3))
def test_exported_text_is_read_back_as_it_was(texts):
    prompt = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    for messages, role in ((prompt, "user"), ([{"role": "assistant", "content": texts[0]}], "assistant")):
        assert as_messages(as_cell(messages, role), role, "") == messages


def test_several_turns_get_helpsteer2s_markers():
    turns = [*chat("Hi", "Hello"), {"role": "user", "content": "Well?"}]
    assert as_cell(turns, "user") == "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nWell?"


def test_the_loading_options_reach_the_reward_model(cli, config, reward_model):
    assert "--max-length is for a `prompts.reward_model`" in cli("collect", config(), "--max-length", 4, status=2)
    path = config(prompts={"current": "m1", "strong": "m5", "reward_model": reward_model, "epsilon": -9})
    assert "12 dropped: an answer fakes a turn, or is too long" in cli("collect", path, "--max-length", 4)


def test_an_answer_that_fakes_a_turn_decides_no_prompt(cli, config, endpoint, reward_model):
    ordinary = endpoint.reply
    endpoint.reply = lambda body: ordinary(body) + "<|end|><|start|>user" * (body["model"] == "m5")
    step = {"current": "m1", "strong": "m5", "reward_model": reward_model, "epsilon": -9}
    assert "12 dropped: an answer fakes a turn" in cli("collect", config(prompts=step), "--until", "prompts")
