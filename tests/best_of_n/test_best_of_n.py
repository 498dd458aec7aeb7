import json
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from itertools import combinations, count
from statistics import fmean

import httpx2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import BIN, read_lines, write_rows
from servers import in_thread, wait_until
from tiny import TEMPLATE, chat, plain_rewards, tiny_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from reward_recipes import RewardModel
from reward_recipes.best_of_n.curves import kl_bound, measure_curves, value_of_pick, win_rate
from reward_recipes.best_of_n.pool import Candidate, Pool
from reward_recipes.best_of_n.report import conclude
from reward_recipes.data.prepared import load_split
from reward_recipes.serving.app import Limits, Service, build_app

POOLS = {
    f"Question {number}": [f"Quality {grade}, answer {number}" for grade in (3, 1, 5, 2, 4)] for number in range(4)
}


def picks(chooser, subset):
    return [index for index in subset if chooser[index] == max(chooser[each] for each in subset)]


def brute_win_rate(chooser, referee, n):
    return fmean(
        fmean(
            (referee[pick] > referee[other]) + (referee[pick] == referee[other]) / 2 for pick in picks(chooser, subset)
        )
        for subset in combinations(range(len(chooser)), n)
        for other in range(len(chooser))
        if other not in subset
    )


def results(folder):
    return json.loads((folder / "best_of_n.json").read_text())


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"id": number, "prompt": text} for number, text in enumerate(POOLS)])


@pytest.fixture
def candidates(tmp_path):
    return write_rows(
        tmp_path / "candidates.jsonl", [{"prompt": key, "responses": texts} for key, texts in POOLS.items()]
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=7))
def test_the_estimates_equal_brute_force_with_ties(pool):
    chooser, referee = np.array(pool, float).T
    for n in range(1, len(pool) + 1):
        subsets = combinations(range(len(pool)), n)
        assert value_of_pick(chooser, referee, n) == pytest.approx(
            fmean(fmean(referee[picks(chooser, each)]) for each in subsets)
        )
        if n < len(pool):
            assert win_rate(chooser, referee, n) == pytest.approx(brute_win_rate(chooser.tolist(), referee.tolist(), n))


def test_known_values():
    ranks = np.arange(1024.0)
    assert [win_rate(ranks, ranks, n) for n in (1, 512)] == pytest.approx([1 / 2, 512 / 513])
    assert [kl_bound(1), kl_bound(16)] == pytest.approx([0, 1.8350887])


MODELS = {"A": "old", "B": "new"}


def simulated(referee_of, sizes, seed=0, against=False):
    """Curves for A's and B's normal rewards, and a referee that is a function of A's, of noise and of B's."""
    rng, pools = np.random.default_rng(seed), []
    for size in sizes:
        draws = rng.normal(size=(size, 3))
        facts = [{"reward": a, "against": b, "referee": referee_of(a, noise, b)} for a, noise, b in draws]
        pools.append(Pool([], {}, [Candidate([], {}, each) for each in facts]))
    return measure_curves(pools, ["reward", "referee", *["against"] * against])


def checked_conclusion(curves):
    """The conclusion, which must name exactly the values of N at which the table's interval excludes a tie."""
    conclusion = conclude(curves, MODELS)
    claims = re.findall(r"([^.]*?) (?:are|may be) (better|worse) than ([\w' ]+?) at N = (.*?)[:.]", conclusion.sentence)
    named = {
        ("B" if "B" in subject else "A", relation, rival, int(n))
        for subject, relation, rival, counts in claims
        for n in re.findall(r"\d+", counts)
    }
    table = set()
    for point in curves.points[1:]:
        for letter in curves.win_rates:
            rate = point[letter]["win_rate"]
            if rate["low"] > 0.5 or rate["high"] < 0.5:
                table.add((letter, "better" if rate["low"] > 0.5 else "worse", "one sample", point["n"]))
        difference = point.get("B_minus_A", {"low": 0, "high": 0})
        if difference["low"] > 0 or difference["high"] < 0:
            winner, loser = "BA" if difference["low"] > 0 else "AB"
            table.add((winner, "better", f"{loser}'s", point["n"]))
    assert named == table
    if "B" not in curves.win_rates:
        assert ("within noise" in conclusion.sentence) == (not table)
    return conclusion


@pytest.mark.parametrize(
    ("sizes", "prompts", "largest"),
    [([2] * 15 + [8] * 85, 85, 7), ([2] * 60 + [8] * 40, 40, 7), ([4] * 99 + [200], 100, 3), ([2] * 9, 9, 1)],
)
def test_small_pools_are_left_out_and_do_not_cut_the_curve_short(sizes, prompts, largest):
    curves = simulated(lambda a, noise, b: noise, sizes)
    assert (len(curves.pools), curves.points[-1]["n"]) == (prompts, largest)


@pytest.mark.parametrize(
    ("referee_of", "best_n", "is_real", "words"),
    [
        (lambda a, noise, b: a + noise, 16, True, "still rising"),
        (lambda a, noise, b: -abs(a - 0.85), 4, True, "expect it to be worse than the best of 4"),
        (lambda a, noise, b: -abs(a - 0.45), 2, True, "expect it to be worse than one sample"),
        (lambda a, noise, b: noise - a, 1, False, "Do not use these picks"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_planted_gain_peak_or_regression_is_named(referee_of, best_n, is_real, words, seed):
    conclusion = checked_conclusion(simulated(referee_of, [17] * 200, seed))
    assert (conclusion.best, conclusion.is_real) == (best_n, is_real) and words in str(conclusion)


def test_a_faint_effect_is_stated_as_the_table_shows_it_and_never_with_the_wrong_sign():
    for seed in range(60):
        sign = (-1) ** seed
        curves = simulated(lambda a, noise, b, sign=sign: noise + sign * 0.15 * a, [9] * 20, seed)
        conclusion = checked_conclusion(curves)
        assert f"are {'worse' if sign > 0 else 'better'}" not in conclusion.sentence
        assert conclusion.is_real == ("are better" in conclusion.sentence)


def test_no_effect_seldom_shows_a_gain_a_loss_or_a_winner_and_its_intervals_hold():
    runs = [simulated(lambda a, noise, b: noise, [6] * 20, seed, against=True) for seed in range(200)]
    sentences = [checked_conclusion(curves).sentence for curves in runs]
    for claim in ("A's picks are better", "A's picks are worse", "(new) are better"):
        assert fmean(claim in sentence for sentence in sentences) <= 0.04
    intervals = [curves.points[-1]["A"]["referee_gain_interval"] for curves in runs]
    assert fmean(low < 0 < high for low, high in intervals) >= 0.92


@pytest.mark.parametrize(("weight_of_a", "winner"), [(0, "B (new)"), (0.3, "B (new)"), (-1, "B (new)"), (3, "A (old)")])
def test_the_model_that_picks_better_is_named_first(weight_of_a, winner):
    curves = simulated(lambda a, noise, b: weight_of_a * a + b + noise, [9] * 100, against=True)
    conclusion = checked_conclusion(curves)
    assert conclusion.sentence.startswith(f"The picks of {winner} are better")
    assert conclusion.next_step.startswith(f"Take {winner}.")
    assert ("holds A's picks" in conclusion.next_step) == (winner == "B (new)")


def test_where_the_curves_cross_the_opening_names_the_model_that_it_recommends():
    curves = simulated(lambda a, noise, b: 0.4 * b - abs(a - 0.6), [17] * 80, against=True)
    conclusion = checked_conclusion(curves)
    assert conclusion.sentence.startswith("The picks of B (new)") and "(old) are better" in conclusion.sentence
    assert conclusion.next_step.startswith("Take B")


def test_a_model_is_not_its_own_referee(tmp_path, cli, reward_model, candidates):
    copy = shutil.copytree(reward_model, tmp_path / "copy")
    with in_thread(build_app(Service(RewardModel.load(copy), Limits()), "127.0.0.1", None)) as url:
        for name, referee in (("same", reward_model), ("served", url)):
            printed = cli("best-of-n", reward_model, candidates, "--out", tmp_path / name, "--referee", referee)
            assert "The referee gives the same rewards as A" in printed and "%" not in printed


@pytest.mark.slow
def test_a_trained_referee_and_a_judge_both_see_that_one_model_picks_better(tmp_path, cli, endpoint):
    """Three tiny models are trained on the quality that each response states: A with the wrong sign."""
    pools = {f"Question {n}": [f"Quality {grade}" for grade in (3, 1, 5, 2, 4)] for n in range(12)}
    file = write_rows(tmp_path / "pools.jsonl", [{"prompt": key, "responses": texts} for key, texts in pools.items()])
    conversations = [chat(key, text) for key, texts in pools.items() for text in texts]
    grades = np.array([int(turns[1]["content"][-1]) for turns in conversations], float)
    worse = fitted(tmp_path / "worse", 1, conversations, -grades)
    better = fitted(tmp_path / "better", 2, conversations, grades)
    referee = fitted(tmp_path / "referee", 3, conversations, 2**grades)
    config = {"input": "unused", "output_dir": "unused", "filter": {"judge": "j"}}
    (judge := tmp_path / "judge.yaml").write_text(
        json.dumps(config | {"models": {"j": {"model": "judge", "url": endpoint.url}}})
    )

    a, b, c = (np.reshape(plain_rewards(model, conversations), (12, 5)).tolist() for model in (worse, better, referee))
    for flag, name, scores in (("--referee", referee, c), ("--judge", judge, grades.reshape(12, 5).tolist())):
        out = tmp_path / flag.strip("-") / "out"
        printed = cli("best-of-n", worse, file, "--out", out, "--against", better, flag, name)
        for point in results(out)["curves"]["points"]:
            rates = [fmean(map(brute_win_rate, rewards, scores, [point["n"]] * 12)) for rewards in (a, b)]
            assert [point[letter]["win_rate"]["value"] for letter in "AB"] == pytest.approx(rates)
            assert all(f"{rate:.1%} (" in printed for rate in rates)
        assert f"The picks of B ({better}) are better than A's at N = 2 and 4" in printed
        assert "expect it to be worse than one sample" in printed and f"Next: Take B ({better})" in printed


def fitted(folder, seed, conversations, targets):
    tiny_model(folder, head=True, seed=seed)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    batch = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    targets = torch.tensor((targets - targets.mean()) / targets.std()).float()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        (model(**batch).logits[:, 0] - targets).square().mean().backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def test_the_options_for_reading_a_model_apply_to_it_and_not_to_its_referee(tmp_path, cli, reward_model, candidates):
    referee = tiny_model(tmp_path / "referee", head=True, seed=1)
    (template := tmp_path / "fair.jinja").write_text(f"Be fair. {TEMPLATE}")
    cli(
        "best-of-n",
        reward_model,
        candidates,
        "--out",
        tmp_path / "out",
        "--referee",
        referee,
        "--chat-template",
        template,
    )
    changed = shutil.copytree(reward_model, tmp_path / "changed")
    shutil.copy(template, changed / "chat_template.jinja")
    rows = read_lines(tmp_path / "out" / "pool.jsonl")
    for column, model in (("reward", changed), ("referee", referee)):
        expected = plain_rewards(model, [chat(row["prompt"], row["response"]) for row in rows])
        assert [row[column] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_response_that_cannot_be_read_whole_cannot_win(tmp_path, cli, reward_model):
    rows = [{"prompt": f"Q{n}", "responses": ["No.", *(f"{letter} " * 60 for letter in "abcdefgh")]} for n in range(3)]
    printed = cli(
        "best-of-n",
        reward_model,
        write_rows(tmp_path / "rows.jsonl", rows),
        "--out",
        tmp_path / "out",
        "--max-length",
        40,
    )
    assert [row["response"] for row in read_lines(tmp_path / "out/winners.jsonl")] == ["No."] * 3
    assert "24 responses are too long" in printed


def test_a_served_model_a_generator_and_a_judge_make_a_page_that_leads_to_responses(
    tmp_path, cli, endpoint, reward_model, browser, monkeypatch
):
    models = {"j": {"model": "judge", "url": endpoint.url}}
    config = {"input": "unused", "output_dir": "unused", "models": models, "filter": {"judge": "j"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question <b>{n}</b>"} for n in range(10)])
    grade, numbers = endpoint.reply, count()

    def write():
        number = next(numbers)
        return f"Quality {number % 5 + 1}, **{number}**, $\\frac{{1}}{{2}}$"

    endpoint.reply = lambda body: grade(body) if body["model"] == "judge" else write()
    monkeypatch.setenv("REWARD_RECIPES_TOKEN", token := "0123456789abcdef")
    with in_thread(build_app(Service(RewardModel.load(reward_model), Limits()), "127.0.0.1", token)) as url:
        sampling = "--generator", "m", "--url", endpoint.url, "-n", 5
        cli("best-of-n", url, prompts, "--out", tmp_path / "out", *sampling, "--judge", tmp_path / "config.yaml")
    assert not any(token in str(headers) for headers in endpoint.headers)
    rows = read_lines(tmp_path / "out/pool.jsonl")
    rewards = np.reshape(plain_rewards(reward_model, [chat(row["prompt"], row["response"]) for row in rows]), (10, 5))
    grades = np.reshape([int(row["response"][8]) for row in rows], (10, 5))
    expected = fmean(map(brute_win_rate, rewards.tolist(), grades.tolist(), [4] * 10))

    page = browser.new_page(viewport={"width": 360, "height": 640})
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.locator(".conclusion").inner_text() == results(tmp_path / "out")["conclusion"]["sentence"]
    page.locator("table tr").last.get_by_role("link", name=f"{100 * expected:.1f}", exact=True).press("Enter")
    assert page.locator(".view:visible h3").inner_text() == "A's best of 4"
    assert page.locator(".row:visible").count() == 10
    row = page.locator(".row:visible").first
    row.locator("summary").press("Enter")
    pick, other = (int(text[8]) for text in row.locator(".side .text").all_inner_texts())
    assert f"{pick - other:+}" in row.locator("summary").inner_text() and "<b>" in row.locator("summary").inner_text()
    assert row.locator("mfrac").count() == 2 and page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.slow
def test_two_models_are_compared_on_one_pool(tmp_path, cli, reward_model, candidates):
    other, referee = (tiny_model(tmp_path / f"model{seed}", head=True, seed=seed) for seed in (1, 2))
    out = tmp_path / "out"
    cli("best-of-n", reward_model, candidates, "--out", out, "--referee", referee, "--against", other, "--pairs")
    a, b, c = (
        [plain_rewards(model, [chat(key, text) for text in texts]) for key, texts in POOLS.items()]
        for model in (reward_model, other, referee)
    )
    best, worst = (
        [texts[pick(rewards)] for texts, rewards in zip(POOLS.values(), a, strict=True)]
        for pick in (np.argmax, np.argmin)
    )
    assert [(row["prompt"], row["response"]) for row in read_lines(out / "winners.jsonl")] == list(
        zip(POOLS, best, strict=True)
    )
    points = results(out)["curves"]["points"]
    assert [point["n"] for point in points] == [1, 2, 4]
    for point in points:
        rates = [fmean(map(brute_win_rate, chooser, c, [point["n"]] * 4)) for chooser in (a, b)]
        assert [point[letter]["win_rate"]["value"] for letter in "AB"] == pytest.approx(rates)
        assert point["B_minus_A"]["value"] == pytest.approx(rates[1] - rates[0])
    assert (out / "report.html").read_text().count("data:image/svg") == 2
    cli("prep", out / "pairs.jsonl", "--out", tmp_path / "pairs")
    pairs = [row for split in ("train", "validation") for row in load_split(tmp_path / "pairs", split)]
    assert {(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in pairs} == set(
        zip(best, worst, strict=True)
    )


@pytest.mark.parametrize("layout", ["rows", "columns", "pool"])
@pytest.mark.slow
def test_every_layout_of_candidates_gives_the_same_winners(tmp_path, cli, reward_model, candidates, layout):
    cli("best-of-n", reward_model, candidates, "--out", tmp_path / "first")
    file = tmp_path / "first" / "pool.jsonl"
    if layout == "rows":
        file = write_rows(
            tmp_path / "rows.jsonl", [{"messages": chat(key, POOLS[key][at])} for at in range(5) for key in POOLS]
        )
    elif layout == "columns":
        lines = [
            "Prompt;Response A;Response B;Response C;Response D;Response E",
            *(";".join([key, *POOLS[key]]) for key in POOLS),
        ]
        (file := tmp_path / "sheet.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    cli("best-of-n", reward_model, file, "--out", tmp_path / "second")
    first, second = (
        [row["response"] for row in read_lines(tmp_path / name / "winners.jsonl")] for name in ("first", "second")
    )
    assert first == second


def test_it_resumes_and_a_larger_n_reuses_the_samples(tmp_path, cli, endpoint, reward_model, prompts):
    command = [
        "best-of-n",
        reward_model,
        prompts,
        "--out",
        tmp_path / "out",
        "--generator",
        "m4",
        "--url",
        endpoint.url,
    ]
    assert "cap of 7" in cli(*command, "-n", 3, "--max-calls", 7, status=2)
    assert len(endpoint.requests) == 7 and not (tmp_path / "out" / "winners.jsonl").exists()
    cli(*command, "-n", 3)
    cli(*command, "-n", 3)
    assert "--overwrite" in cli(*command, "-n", 5, status=2)
    assert len(endpoint.requests) == 2 + 4 * 3
    cli(*command, "-n", 5, "--overwrite")
    pool = read_lines(tmp_path / "out" / "pool.jsonl")
    assert (
        sorted(row["response"] for row in pool) == sorted(text for _, text in endpoint.answered[2:]) and len(pool) == 20
    )
    assert [row["id"] for row in read_lines(tmp_path / "out" / "winners.jsonl")] == [0, 1, 2, 3]


def test_the_judge_of_collect_can_referee(tmp_path, cli, endpoint, reward_model, candidates):
    config = {
        "input": "unused",
        "output_dir": "unused",
        "models": {"j": {"model": "judge", "url": endpoint.url}},
        "filter": {"judge": "j"},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    ordinary = endpoint.reply
    endpoint.reply = lambda body: "Hmm" if "Quality 4" in body["messages"][0]["content"] else ordinary(body)
    printed = cli("best-of-n", reward_model, candidates, "--out", tmp_path / "out", "--judge", tmp_path / "config.yaml")
    assert "4 responses got no readable grade" in printed
    rewards = [plain_rewards(reward_model, [chat(key, text) for text in texts[:4]]) for key, texts in POOLS.items()]
    last = results(tmp_path / "out")["curves"]["points"][-1]
    assert last["A"]["win_rate"]["value"] == pytest.approx(
        fmean(brute_win_rate(each, [3, 1, 5, 2], 3) for each in rewards)
    )


def test_a_local_generator_samples_and_flags_what_it_cuts_off(tmp_path, cli, reward_model, prompts):
    language_model = tiny_model(tmp_path / "narrow")
    GenerationConfig(do_sample=True, min_p=1.0).save_pretrained(language_model)
    prompts.write_text(prompts.read_text() * 2)
    printed = cli(
        "best-of-n",
        reward_model,
        prompts,
        "--out",
        tmp_path / "out",
        "--generator",
        language_model,
        "-n",
        4,
        "--max-tokens",
        6,
    )
    pool = read_lines(tmp_path / "out" / "pool.jsonl")
    assert len({row["response"] for row in pool}) == len(pool) == 16 and "4 rows repeat" in printed
    assert f"{sum(not row['finished'] for row in pool)} responses were cut off" in printed
    expected = plain_rewards(reward_model, [chat(row["prompt"], row["response"]) for row in pool])
    assert [row["reward"] for row in pool] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ([], "give --generator"),
        (["--temperature", 0.5], "only with --generator"),
        (["--generator", "m", "--url", "http://me:secret@127.0.0.1/v1"], "no password"),
        (["--generator", "m", "--timeout", 5], "only with `url`"),
        (["--generator", "m", "--temperature", 0], "every sample is the same"),
        (["--generator", "m", "--against", "b"], "--referee"),
    ],
)
def test_mistakes(tmp_path, cli, reward_model, prompts, options, message):
    printed = cli("best-of-n", reward_model, prompts, "--out", tmp_path / "out", *options, status=2)
    assert message in printed and "secret" not in printed and not (tmp_path / "out").exists()


@pytest.mark.exhaustive
def test_against_a_real_transformers_serve(tmp_path, cli, reward_model, language_model, prompts):
    """It ignores `n`, and is greedy until it is told otherwise in a field of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def is_up():
        assert server.poll() is None
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with subprocess.Popen(
        [BIN / "transformers", "serve", language_model, "--host", "127.0.0.1", "--port", str(port)]
    ) as server:
        try:
            wait_until(is_up)
            options = [
                "--generator",
                language_model,
                "--url",
                f"http://127.0.0.1:{port}/v1",
                "-n",
                3,
                "--max-tokens",
                8,
            ]
            cli("best-of-n", reward_model, prompts, "--out", tmp_path / "out", *options)
        finally:
            server.terminate()
    assert len({row["response"] for row in read_lines(tmp_path / "out" / "pool.jsonl")}) == 12
