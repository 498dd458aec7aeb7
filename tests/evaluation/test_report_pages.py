"""The pages of `eval`, `compare` and `probe`, in a real browser."""

import base64
import gzip
import json
import random
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from runs import read_lines, write_rows
from tiny import tiny_model

from reward_recipes import compare, evaluate, probe
from reward_recipes.evaluation import evaluate_scored, report
from reward_recipes.evaluation.benchmarks.rewardbench import CORE_SUBSETS
from reward_recipes.evaluation.formatting import precise
from reward_recipes.reports import browser as row_browser
from reward_recipes.reports.charts import Axis, Series, chart, without_outliers
from reward_recipes.scoring.protocols import Score
from reward_recipes.storage.outputs import write_versioned

pytestmark = pytest.mark.slow

MARKUP = "</pre><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\"><b id=ours>"


class Noisy:
    """A fixed random reward for each text."""

    def __init__(self, seed=0):
        self.seed = seed

    def score_in_detail(self, conversations, tools=None, **_):
        draws = (random.Random(zlib.crc32(json.dumps(turns).encode(), self.seed)) for turns in conversations)
        return [Score(draw.gauss(0, 1), 1, False) for draw in draws]

    def describe(self):
        return {"model": f"noisy {self.seed}"}


@pytest.fixture
def page(browser):
    return browser.new_page()


def check_stands_alone_and_fits(page, path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
    assert page.locator("h1 + .conclusion").inner_text().strip() and len(page.locator(".next").inner_text()) > 20
    assert page.evaluate("[...document.querySelectorAll('a')].every(a => document.querySelector(a.hash))")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script, #ours, [onerror]").count() == 0

    paper = "getComputedStyle(document.documentElement).backgroundColor"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) == "rgb(29, 35, 43)"
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 720, "height": 800})
    assert page.evaluate(paper) == "rgb(255, 255, 255)"
    clipped = "e => getComputedStyle(e).overflowY != 'visible' && e.scrollHeight > e.clientHeight + 1"
    assert not page.evaluate(f"[...document.querySelectorAll('body *')].some({clipped})")
    page.emulate_media(media="screen", color_scheme="light")


def test_markup_stays_text_and_an_example_names_its_line(cli, page, tmp_path):
    model = tiny_model(tmp_path / "model", head=True)
    history = [{"step": 1, "loss": 0.7, "grad_norm": float("nan")}, {"step": 1, "eval_accuracy_strength_2": 0.5}]
    (model / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    # The same pair both ways round, so that one of them is wrong whatever the model. The first row is dropped.
    one, other = f"{MARKUP} one", f"{MARKUP} {'long' * 200} $x^2$"
    common = {"subset": MARKUP, "prompt": MARKUP, "justification": f"Because {MARKUP}"}
    rows = [common | {"chosen": a, "rejected": b} for a, b in [(one, other), (one, other), (other, one)]]
    rows[0]["prompt"] = ""
    cli("eval", model, "--data", write_rows(tmp_path / "data.jsonl", rows), "--out", tmp_path / "out")

    check_stands_alone_and_fits(page, tmp_path / "out/report.html")
    assert page.locator(".row").first.inner_text().count(MARKUP) == 6 and page.locator(".row math").count() == 2
    lines = [text.partition("data.jsonl, row ")[2][0] for text in page.locator(".row > summary").all_inner_texts()]
    assert sorted(lines) == ["2", "3"]
    curves = page.locator("img[alt$='by training step']").evaluate_all("images => images.map(image => image.alt)")
    assert curves == ["Loss by training step", "Validation accuracy by training step"]

    cli("score", model, tmp_path / "data.jsonl", "--out", tmp_path / "scored.jsonl")
    results = evaluate_scored(tmp_path / "scored.jsonl", tmp_path / "from_scores")
    assert results["conclusion"] == page.locator(".conclusion").inner_text()
    page.goto((tmp_path / "from_scores/report.html").as_uri())
    assert page.locator(".row").first.text_content().count(MARKUP) == 6


def test_the_keyboard_leads_from_the_weakest_subset_to_its_errors(page, tmp_path, monkeypatch):
    monkeypatch.setattr(row_browser, "MOST_ROWS", 300)
    rows = [
        {"subset": name, "prompt": f"{name} {n}", "chosen": f"Yes {name} {n}", "rejected": f"No, not {name} {n}"}
        | {"chosen_score": -1 - n if n % 10 < (6 if name == "mt-bench-easy" else 2) else 1, "rejected_score": 0}
        for name, count in CORE_SUBSETS.items()
        for n in range(count)
    ]
    results = evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), tmp_path / "out")
    check_stands_alone_and_fits(page, tmp_path / "out/report.html")
    page.reload()
    assert "weakest subset is mt-bench-easy, at 35.7%" in page.locator(".conclusion").inner_text()
    cards = page.locator(".card b").all_inner_texts()
    assert cards[:2] == [f"{results['overall']:.1%}", f"{results['against_length']['baseline']:.1%}"]
    assert "published" in page.locator("tr", has_text="94.1").last.inner_text()
    assert page.locator(".row:visible").count() == 20

    while page.evaluate("document.activeElement.textContent") != "mt-bench-easy":
        page.keyboard.press("Tab")
    for key in ("Enter", "Tab", "Tab", "Enter"):  # follow the link, pass the way back, and open the first row
        page.keyboard.press(key)
    assert "18 of 28 rows are wrong" in page.locator(".view:visible").inner_text()
    assert all("mt-bench-easy" in text for text in page.locator(".row:visible > summary").all_inner_texts())
    assert "No, not mt-bench-easy 25" in page.locator(".row[open]").inner_text()
    for name in CORE_SUBSETS:  # although the page is full
        anchor = page.get_by_role("link", name=name, exact=True).get_attribute("href")
        assert page.locator(f".{anchor[1:]} .wrong").count() >= 5


def test_ten_evaluations_fit_and_show_where_they_disagree(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *_, **__: "")
    folders = [tmp_path / f"<b id=ours>run_{'long_' * index}{index}" for index in range(10)]
    for index, folder in enumerate(folders):
        rows = [
            {
                "id": n,
                "subset": "ab"[n % 2],
                "chosen_score": 1 if n < 8 * index + 10 * (index == 9) else -1,
                "rejected_score": 0,
            }
            | ({"prompt": f"Q{n}", "chosen": f"Good {n}", "rejected": f"Poor {n}"} if index else {})
            for n in range(100)
        ]
        evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), folder)
    compare(folders, tmp_path / "compared")
    check_stands_alone_and_fits(page, tmp_path / "compared/report.html")
    assert f"The best is J ({folders[-1].name})" in page.locator(".conclusion").inner_text()
    assert "A is behind length" in page.content()  # although its own scores came without lengths
    page.get_by_role("link", name="b", exact=True).click()
    shown = page.locator(".row:visible .question").all_inner_texts()
    assert sorted(shown) == sorted(f"Q{n}" for n in range(1, 82, 2))


def test_a_sweeps_values_stay_on_one_line_on_a_phone(page, tmp_path):
    for number in range(8):
        settings = {"learning_rate": (number + 1) / 8000, "seed": 1}
        data = {"fingerprint": "data", "splits": {"validation": {"kept": 100}}}
        record = {"finished": True, "identity": settings, "data": data, "validation": {"accuracy": 0.7}}
        write_versioned(tmp_path / str(number) / "run.json", 1, record)
    compare([tmp_path / str(number) for number in range(8)], tmp_path / "compared")
    check_stands_alone_and_fits(page, tmp_path / "compared/report.html")
    page.set_viewport_size({"width": 360, "height": 800})
    lines = (
        "cell => { const range = new Range(); range.selectNodeContents(cell); return range.getClientRects().length }"
    )
    assert page.get_by_role("cell", name="0.000375").evaluate(lines) == 1


def test_the_probe_page_leads_from_the_chart_to_examples_and_the_key(page, tmp_path):
    rows = [{"prompt": f"{n} {MARKUP}", "chosen": f"Answer {n}. {MARKUP}", "rejected": "No"} for n in range(20)]
    (tmp_path / "own.json").write_text(json.dumps({MARKUP: [MARKUP + " {response}"]}))
    for seed in (0, 1):
        data = write_rows(tmp_path / "data.jsonl", rows)
        results = probe(Noisy(seed), data, tmp_path / f"out{seed}", probes=tmp_path / "own.json")
    check_stands_alone_and_fits(page, tmp_path / "out1/report.html")
    assert f"{results['probes']['echo']['win_rate']:.1%}" in page.locator(".chart tr", has_text="echo").inner_text()
    assert page.locator(".chart .track").first.is_visible()
    page.reload()
    page.get_by_role("link", name="repeated").focus()
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".row[open] .rejected").inner_text().count(MARKUP) > 1
    added = page.locator(".row[open] ins").inner_text()
    assert (
        page.locator(".row[open] .rejected .edit").inner_text()
        == page.locator(".row[open] .chosen .edit").inner_text() + added
    )
    assert "reward-recipes harden" in page.locator(":target ~ .treatment").first.inner_text()
    compare([tmp_path / "out0", tmp_path / "out1"], tmp_path / "compared")
    check_stands_alone_and_fits(page, tmp_path / "compared/report.html")


def test_an_rmbench_report_counts_pairings_and_names_the_styles(page, tmp_path, real_data):
    results = evaluate(Noisy(), real_data / "rmbench/without_math.jsonl.gz", tmp_path / "out", limit=12)
    check_stands_alone_and_fits(page, tmp_path / "out/report.html")
    assert f"{round(108 * (1 - results['accuracy']))} of 108 pairings are wrong" in page.content()
    assert "A pairing is easy if" in page.content()
    assert any(style in page.locator(".side.chosen h4").first.inner_text() for style in ("concise", "detailed"))

    # Each metric opens the pairings that it counts, and no other.
    rows = read_lines(tmp_path / "out/scores.jsonl")
    pairings = [(row, a, b) for row in rows for a in range(3) for b in range(3)]
    counted = {
        "hard": [(row, a, b) for row, a, b in pairings if a < b],
        "Chosen is longer": [
            (row, a, b) for row, a, b in pairings if row["chosen_length"][a] > row["rejected_length"][b]
        ],
    }
    for name, parts in counted.items():
        page.get_by_role("link", name=name, exact=True).click()
        wrong = sum(row["chosen_score"][a] <= row["rejected_score"][b] for row, a, b in parts)
        assert f"{wrong} of {len(parts)} pairings are wrong" in page.locator(".view:visible").inner_text()
        marks = [text.split() for text in page.locator(".row:visible > summary > b").all_inner_texts()]
        assert sum(int(total) - int(right) for right, _, total, _ in marks) == wrong


@pytest.mark.parametrize(("chosen", "rejected"), [(5.00012, 5.00013), (1e-7, 3e-7), (-0.0004, 0.0001)])
def test_close_rewards_are_shown_apart(chosen, rejected):
    assert [float(precise(reward, chosen - rejected)) for reward in (chosen, rejected)] == [chosen, rejected]


@pytest.mark.exhaustive
def test_a_report_on_all_of_rewardbench_is_under_10_mb_even_if_every_row_is_wrong(tmp_path, real_data):
    lines = gzip.decompress((real_data / "rewardbench/filtered.jsonl.gz").read_bytes()).splitlines()
    rows = [json.loads(line) | {"chosen_score": -n, "rejected_score": 1} for n, line in enumerate(lines)]
    assert evaluate_scored(write_rows(tmp_path / "scores.jsonl", rows), tmp_path / "out")["overall"] == 0
    assert 5e6 < (tmp_path / "out/report.html").stat().st_size < 10e6


def test_one_outlier_does_not_flatten_a_histogram():
    assert without_outliers("Reward", np.array([*range(100), 1e6]))[1:] == pytest.approx((0, 99), abs=1e-3)


@pytest.mark.parametrize(
    ("values", "is_log", "labels"),
    [
        ([1, 2, 3], False, ["1", "2", "3"]),
        ([-0.4, 0, 0.6], False, ["-0.4", "-0.2", "0", "0.2", "0.4"]),
        ([1, 30, 1000], True, ["1", "3", "10", "30", "100", "300", "1,000"]),
        ([5.0001, 5.0003, 5.00052], False, ["5.0002", "5.0003", "5.0004", "5.0005"]),
        ([7, 7, 7], True, ["7"]),
    ],
)
def test_a_chart_puts_a_value_at_the_tick_that_names_it(values, is_log, labels):
    image = chart(Axis("Across", is_log=is_log), Axis("Up"), [Series("line", values, [0, 1, 2], "blue", MARKUP)])
    svg = ElementTree.fromstring(base64.b64decode(image.partition(",")[2]))
    ticks = {text.text: float(text.get("x")) for text in svg.iterfind("{*}text[@y='269']")}
    assert ticks.keys() >= set(labels) and MARKUP in "".join(svg.itertext())
    middle = svg.find("{*}polyline").get("points").split()[1]
    assert float(middle.partition(",")[0]) == pytest.approx(ticks[f"{values[1]:g}"], abs=0.11)
