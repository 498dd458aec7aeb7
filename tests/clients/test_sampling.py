"""The client, the store of calls and the judge, against a scripted server."""

import json
import shutil
import time
from email.utils import formatdate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import ScriptedEndpoint
from tiny import TEMPLATE, chat
from transformers import AutoModelForCausalLM, AutoTokenizer

from reward_recipes import UserError
from reward_recipes.clients.cache import CallCache
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.http import endpoint_key, server_token
from reward_recipes.clients.judge import Judge, read_grade
from reward_recipes.clients.sampling import PLAIN_PROMPT, sample
from reward_recipes.storage.hashing import json_hash


@pytest.fixture
def ask(tmp_path, endpoint):
    def run(prompts=("Hello",), n=1, cap=None, **keys):
        wanted = [([{"role": "user", "content": prompt}], number) for prompt in prompts for number in range(n)]
        replies = sample(
            CallCache(tmp_path, cap), "name", Generator(**{"model": "m4", "url": endpoint.url} | keys), wanted
        )
        return [reply and reply.text for reply in replies]

    return run


def real_requests(endpoint):
    return [body for body in endpoint.requests if body["messages"] != PLAIN_PROMPT]


@pytest.mark.parametrize(
    "habit, asked", [("honours", [4, 2]), ("ignores", [4, 3, 2, 1, 2, 1]), ("refuses", [4, 1, 1, 1, 1, 2, 1, 1])]
)
def test_as_many_samples_come_as_were_asked_for_and_none_twice(ask, endpoint, habit, asked):
    endpoint.honours_n = habit == "honours"
    endpoint.fault = lambda body, _: (400, "n must be 1", {}) if habit == "refuses" and "n" in body else None
    four, six = ask(n=4), ask(n=6)
    assert six[:4] == four and len(set(six)) == 6 and ask(n=6) == six
    assert [body.get("n", 1) for body in real_requests(endpoint)] == asked


def test_a_stored_reply_belongs_to_its_address_and_the_settings_that_were_sent(ask, endpoint):
    first = ask()
    with ScriptedEndpoint() as other:
        assert ask(url=other.url) == [other.answered[-1][1]]
    assert ask(max_tokens=1024) != first and ask(temperature=1) != first
    assert ask(url=endpoint.url + "/", concurrency=2, timeout=9) == first


def test_a_stored_reply_belongs_to_its_local_template(tmp_path, language_model):
    folder = shutil.copytree(language_model, tmp_path / "model")
    generator, request = Generator(model=str(folder), max_tokens=2), [(chat("Hi", "")[:1], 0)]
    (before,) = sample(CallCache(tmp_path), "local", generator, request)
    (folder / "chat_template.jinja").write_text(f"Be fair. {TEMPLATE}")
    (after,) = sample(CallCache(tmp_path), "local", generator, request)
    assert after.prompt_tokens > before.prompt_tokens


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_released_call_goes_only_to_the_server_that_made_it(tmp_path, ask, endpoint, temperature):
    identity = {"extra": {}, "max_tokens": 1024, "model": "m4", "temperature": temperature, "top_p": 1.0}
    calls = {json_hash([["name", identity], chat(text, "")[:1], 0], 32): {"text": "Stored"} for text in "ab"}
    probe = {json_hash(["way to sample", endpoint.url, "m4", {}], 32): {}} if temperature else {}
    CallCache(tmp_path).put(calls | probe)
    with ScriptedEndpoint() as other:
        if temperature:
            assert ask("a", url=other.url, temperature=temperature) != ["Stored"]
        assert ask("a", temperature=temperature) == ["Stored"]
        assert ask("b", url=other.url, temperature=temperature) != ["Stored"]
    assert ask("b", temperature=temperature) == ["Stored"] and not endpoint.requests


def test_a_server_gets_no_secret_that_was_not_named_for_it(ask, endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "REWARD_RECIPES_TOKEN"):
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-a\nauthorization: Bearer secret-b")
    assert all(ask()) and not any("secret" in str(headers) for headers in endpoint.headers)
    endpoint.fault = lambda *_: (401, "Who is it?", {})
    with pytest.raises(UserError, match=r"No key was sent.*api_key_env"):
        ask(["Again"])
    endpoint.fault = lambda *_: None
    ask(["Named"], api_key_env="OPENAI_API_KEY")
    assert [value for value in endpoint.headers[-1].values() if "secret" in value] == ["Bearer secret-OPENAI_API_KEY"]


def test_each_key_has_its_own_hosts(monkeypatch):
    """No address here is contacted."""
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("REWARD_RECIPES_TOKEN", "token")
    monkeypatch.setenv("REWARD_RECIPES_TOKEN_HOSTS", "Node1.test, node2.test")
    starts = [
        "https://api.openai.com",
        "https://eu.api.openai.com",
        "http://api.openai.com",
        "https://api.openai.com.test",
    ]
    assert [endpoint_key(f"{start}/v1", None).secret for start in starts] == ["key", "key", "", ""]
    hosts = ["localhost", "[::1]", "node1.test", "node2.test", "node3.test"]
    assert [server_token(f"http://{host}:5000").secret for host in hosts] == ["token"] * 4 + [""]
    assert "HOSTS=node1.test,node2.test,node3.test`" in server_token("http://node3.test").advice


def test_a_greedy_server_is_made_to_sample_or_refused(ask, endpoint):
    sampling, endpoint.reply = endpoint.reply, lambda body: "Always this."
    with pytest.raises(UserError, match="does not sample"):
        ask(n=2)
    assert not real_requests(endpoint)
    endpoint.reply = lambda body: (
        sampling(body) if json.loads(body.get("generation_config", "{}")).get("do_sample") else "No."
    )
    assert len(set(ask(n=3))) == 3


def test_requests_in_flight_are_bounded(ask, endpoint):
    endpoint.fault = lambda *_: time.sleep(0.05)
    assert all(ask(map(str, range(12)), concurrency=3))
    assert endpoint.most_open == 3


@pytest.mark.slow
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(ask, endpoint, form):
    times = []

    def fault(_, number):
        times.append(time.time())
        wait = "1" if form == "seconds" else formatdate(time.time() + 2, usegmt=True)
        return (429, "Slow down", {"Retry-After": wait}) if number == 1 else None

    endpoint.fault = fault
    assert all(ask(temperature=0)) and times[1] - times[0] >= 0.99
    endpoint.fault = lambda *_: (429, "Tomorrow", {"Retry-After": "86400"})
    with pytest.raises(UserError, match="Wait 86400 seconds"):
        ask(["Again"], temperature=0)


@pytest.mark.parametrize(
    "status, attempts, words",
    [(401, 1, "MY_KEY holds a key"), (404, 1, "ends in /v1"), (500, 6, "3 attempts"), (400, 2, "no prompt at all")],
)
def test_the_key_is_sent_and_never_written(tmp_path, ask, endpoint, monkeypatch, status, attempts, words):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    ask(["Fine"], api_key_env="MY_KEY", temperature=0)
    endpoint.fault = lambda *_: (status, "You sent sk-very-secret", {})
    with pytest.raises(UserError, match=words) as error:
        ask(api_key_env="MY_KEY", temperature=0, retries=2)
    assert [headers["Authorization"] for headers in endpoint.headers] == ["Bearer sk-very-secret"] * (1 + attempts)
    assert "secret" not in str(error.value) and b"secret" not in (tmp_path / "calls.sqlite").read_bytes()


@pytest.mark.parametrize(
    "fault",
    [(400, "Too long"), (403, "Flagged"), (500, "Oops"), (200, '{"choices": [{"message": {"content": null}}]}')],
)
def test_one_prompt_without_an_answer_neither_stops_the_rest_nor_fills_the_cap(ask, endpoint, capsys, fault):
    endpoint.fault = lambda body, _: (*fault, {}) if body["messages"][0]["content"] == "bad" else None
    assert [text is None for text in ask(["bad", "a", "b"], cap=2, temperature=0, retries=1)] == [True, False, False]
    assert "did not answer 1 prompts, such as 'bad'" in capsys.readouterr().err
    assert ask(["bad"], temperature=0, retries=1) == [None]  # alone, as in a judge's retry
    endpoint.fault = lambda *_: None
    assert all(ask(["bad"], temperature=0))


def test_a_reply_that_ran_out_of_tokens_before_its_first_word_is_paid_for_once(ask, endpoint):
    endpoint.reply, endpoint.finish = lambda _: "", "length"
    assert ask(temperature=0) == ask(temperature=0) == [""] and len(endpoint.requests) == 1
    with pytest.raises(UserError, match="max_tokens"):
        ask()


def test_a_wrong_setting_is_given_up_on_early(ask, endpoint):
    endpoint.fault = lambda *_: (400, "Use max_completion_tokens", {})
    with pytest.raises(UserError, match="max_completion_tokens"):
        ask(map(str, range(2000)), temperature=0)
    assert len(endpoint.requests) < 1000
    endpoint.fault = lambda body, _: (400, "No", {}) if "max_tokens" in body else None
    assert all(ask(extra={"max_tokens": None, "max_completion_tokens": 9}))


def test_a_local_model_writes_what_transformers_would_alone(tmp_path, language_model):
    prompts = [
        [{"role": "user", "content": text}] for text in ("Hi", "What is the answer to this question?", "z" * 9000)
    ]
    generator = Generator(model=str(language_model), temperature=0, max_tokens=8)
    *replies, too_long = sample(CallCache(tmp_path), "local", generator, [(prompt, 0) for prompt in prompts])
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(language_model),
        AutoTokenizer.from_pretrained(language_model),
    )
    for prompt, reply in zip(prompts, replies, strict=False):
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        written = model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
        assert reply == Reply(tokenizer.decode(written, skip_special_tokens=True), False, len(ids), 8)
    assert too_long is None


@pytest.mark.parametrize(
    "text, grade",
    [
        *(
            (text, 4)
            for text in (
                "4",
                "Grade: 4",
                "**Grade:** 4/5",
                "grade = 4.",
                '{"grade": 4}',
                "[[4]]",
                "Score: **4** out of 5",
            )
        ),
        *(
            (text, 4)
            for text in (
                "It says Grade: 5, wrongly.\nGrade: 4",
                "<think>Grade: 1?</think>\n4",
                "It lacks a step. Grade: 4/5.",
                "Grade: 4\nConfidence score: 5",
                "Grade: 4\n- 2 slips\nFixed, the grade: 5 at best",
                "**Final grade**: 4 (good)",
            )
        ),
        *(
            (text, None)
            for text in (
                "",
                "Good",
                "Grade: 10",
                "Grade: 0",
                "Grade: 4.5",
                "Grade: 3-4",
                "Grade: 1 to 5",
                "Grade: 4/10",
            )
        ),
        *(
            (text, None)
            for text in (
                "Grade: N",
                "It has 3 errors.",
                "Grade: 3 or 4",
                "Grade: 5\nNo, Grade: 7",
                "Grade: 5th",
                "Grade: -1",
            )
        ),
        *(
            (text, None)
            for text in ("It says Grade: 5.\nGrade: unknown", 'It ends with "Grade: 5".', "Score: 4 (out of 10)")
        ),
        *((text, None) for text in ("Accuracy score: 5\nClarity score: 1", "<think>maybe\nGrade: 4")),
    ],
)
def test_a_grade_is_read_or_left_unread(text, grade):
    assert read_grade(Reply(text)) == grade


def test_a_reply_that_was_cut_off_gives_only_an_opening_grade():
    texts = ["Grade: 4\nBecause it", "Grade: 4", "It claims Grade: 5\nbut", "4"]
    assert [read_grade(Reply(text, finished=False)) for text in texts] == [4, None, None, None]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.text() | st.lists(st.sampled_from(["Grade", ":", " ", "*", "4", "/", "\n", "0"])).map("".join), st.integers(1, 5)
)
def test_the_last_line_decides_and_no_grade_is_made_up(text, grade):
    assert read_grade(Reply(f"{text}\nGrade: {grade}")) == grade
    assert str(read_grade(Reply(text)) or "") in text


def test_an_unreadable_grade_is_asked_for_again_and_then_left(tmp_path, endpoint):
    def reply(body):
        first, is_retry = body["messages"][0]["content"], len(body["messages"]) > 1
        return "Grade: 2" if "easy" in first or ("hard" in first and is_retry) else "Hmm."

    endpoint.reply = reply
    judge = Judge("judge", Generator(model="judge", url=endpoint.url, temperature=0), "{conversation}|{response}", 3)
    for _ in range(2):
        assert judge.grades(CallCache(tmp_path), [chat("{response}", text) for text in ("easy", "hard", "never")]) == [
            2,
            2,
            None,
        ]
    assert len(endpoint.requests) == 1 + 2 + 3
    assert "User: {response}|easy" in [body["messages"][0]["content"] for body in endpoint.requests]
