"""The labelling page in a real browser, and the whole chain through it."""

import os
import re
import shutil
import signal
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from firefox import ENTER, ESCAPE, TAB, running_firefox
from grids import exhaustive
from runs import ADAM, logged, read_lines
from servers import in_process, in_thread, wait_until

from reward_recipes.collection.ballots import Ballots, Vote
from reward_recipes.collection.page import build_app
from reward_recipes.collection.pairs import Pair
from reward_recipes.data.prepared import load_split

pytestmark = pytest.mark.slow
MARKUP = " </div><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\"> ![a](/b.png)"


def enter(browser, url, name, context=None):
    page = (context or browser.new_context()).new_page()
    page.goto(url)
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")
    page.wait_for_selector("#task:visible, #done:visible")
    return page


def then_wait(page, action):
    """For the server's answer to be on the page."""
    with page.expect_response("**/api/*"):
        action()
    while page.evaluate("state.busy"):
        page.wait_for_timeout(10)


def shown(page):
    return page.locator("#responses .text").all_inner_texts()


def test_from_prompts_through_clicked_votes_to_a_trained_model(tmp_path, cli, config, browser, train, reward_model):
    step = {"current": "m1", "strong": "m5", "reward_model": reward_model, "epsilon": -9}
    cli("collect", config(prompts=step, label={"validation_share": 0.3}), "--export", tmp_path / "graded.jsonl")
    with in_process("label", tmp_path / "out") as (url, *_):
        pages, sides = [enter(browser, url, name) for name in ("one", "two", "three")], set()
        for _ in range(12):
            for page, words in zip(pages, ("^much better", "^much better", "^better"), strict=True):
                sides.add(side := 1 if shown(page)[0].startswith("Quality 4") else 2)
                group = page.get_by_role("group", name=f"Response {side} is")
                group.get_by_role("button", name=re.compile(words)).click()
                then_wait(page, page.get_by_role("button", name="Save").click)
        assert sides == {1, 2} and pages[2].get_by_text("All done").is_visible()
    cli("label", tmp_path / "out", "--export", tmp_path / "votes.jsonl")
    held_out = [
        {row["prompt"] for row in read_lines(tmp_path / name) if row["split"] != "train"}
        for name in ("graded.jsonl", "votes.jsonl")
    ]
    assert held_out[0] == held_out[1] != set()
    cli("prep", tmp_path / "votes.jsonl", "--out", tmp_path / "pairs")
    pairs = [row for split in ("train", "validation") for row in load_split(tmp_path / "pairs", split)]
    assert [(row["chosen"][0]["content"][:9], row["strength"]) for row in pairs] == [("Quality 4", 3)] * 12
    losses = logged(train(**ADAM, dataset=tmp_path / "pairs", loss="scaled", num_train_epochs=12), "loss")
    assert losses[-1] < losses[0] / 4


def test_keys_undo_skip_and_markup(browser, offer):
    ballots, requests = offer(3, votes=1, more=MARKUP), []
    with in_thread(build_app(ballots, "127.0.0.1", "0123456789abcdef")) as url:
        page = enter(browser, f"{url}/#token=0123456789abcdef", "<b>one</b>")
        page.on("request", lambda request: requests.append(request.url))
        then_wait(page, page.reload)
        first, press = shown(page), page.keyboard.press
        assert all(MARKUP.strip()[:40] in text for text in first) and "token" not in page.url
        assert page.locator("main :is(script, img, a), header b b").count() == 0 and page.title() != "taken"
        press("Enter")  # nothing is chosen yet
        for key in ("5", "r", "j"):
            press(key)
        page.keyboard.type("Response 2 says 1 thing")
        page.locator("article").nth(1).get_by_label("coherence 3").click()
        assert ballots.voted() == []
        then_wait(page, lambda: press("Control+Enter"))
        ((pair, votes),) = ballots.voted()
        vote, side = votes["<b>one</b>"], [text[:4] for text in pair.responses].index(first[1][:4])
        assert (vote.strength, vote.justification, vote.ratings[side]) == (
            [-2, 2][side],
            f"Response {side + 1} says 1 thing",
            {"coherence": 3},
        )
        assert shown(page) != first and page.locator("#why").input_value() == ""

        then_wait(page, lambda: press("s"))
        for _ in range(2):
            then_wait(page, lambda: press("u"))
        assert shown(page) == first and ballots.voted() == []
        assert page.locator("#why").input_value() == "Response 2 says 1 thing"
        assert page.locator("[data-strength][aria-pressed=true]").get_attribute("data-key") == "5"
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(each.startswith(url) and ".png" not in each and not each.endswith("/x") for each in requests)

    press("Enter")  # with the server gone
    page.get_by_text("The server does not answer").wait_for()
    with in_thread(build_app(ballots, "127.0.0.1", "0123456789abcdef"), int(url.rpartition(":")[2])):
        then_wait(page, lambda: press("Enter"))
    assert [votes["<b>one</b>"] for _, votes in ballots.voted()] == [vote]


SIZES = {"desktop": (1280, 800), "phone": (360, 640), "phone on its side": (640, 330)}


@pytest.fixture(params=["desktop", "phone", exhaustive("phone on its side")])
def opened(request, browser):
    """Serve ballots, and return a page of this size, on which `one` has started."""
    with ExitStack() as stack:

        def start(ballots):
            url = stack.enter_context(in_thread(build_app(ballots, "127.0.0.1", None)))
            context = stack.enter_context(
                browser.new_context(viewport=dict(zip(("width", "height"), SIZES[request.param], strict=True)))
            )
            return enter(browser, url, "one", context)

        yield start


def current(page):
    return page.locator("#task").get_attribute("data-pair")


def stored(page):
    return page.locator("#stored").inner_text()


def choice(page):
    return page.evaluate("document.querySelector('[data-strength][aria-pressed=true]')?.dataset.key")


def test_hard_text_is_shown_as_it_was_written_and_most_of_the_screen_is_for_it(tmp_path, opened):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 456}}}
    prompt = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "reasoning_content": "Ponder", "tool_calls": [call]},
    ]
    rest = (
        "\n\n$\\frac{1}{2}$\n\nمرحبا بكم `f(x)`\n\n```\nif a:\n    b()\n```\n\n|"
        + "wide column|" * 30
        + "\n|"
        + "-|" * 30
    )
    texts = [f"Sum:\n\n  456\n{sign} 123\n-----\n  579{rest}" for sign in "+-"]
    (ballots := Ballots(tmp_path, create=True)).offer([Pair(prompt, texts, [{}, {}])], 1, 0)
    page = opened(ballots)
    assert sorted(re.search(r"  456\n(.) 123\n-----\n  579", text)[1] for text in shown(page)) == ["+", "-"]
    top, bottom = (page.locator("mfrac mn").nth(index).bounding_box() for index in (0, 1))
    assert top["y"] < bottom["y"] and abs(top["x"] - bottom["x"]) < 2
    directions = "elements => elements.map(element => getComputedStyle(element).direction)"
    assert page.locator("article").first.locator("p, code").evaluate_all(directions).count("rtl") == 1
    assert '"a": 456' in page.locator("#conversation").inner_text() and not page.get_by_text("Ponder").is_visible()
    overflows = "element => element.scrollWidth > element.clientWidth"
    assert [page.locator(part).first.evaluate(overflows) for part in ("table", "article .text", "main", "html")] == [
        True,
        False,
        False,
        False,
    ]
    box, size = page.locator("main").bounding_box(), page.viewport_size
    assert box["width"] * box["height"] > 0.65 * size["width"] * size["height"]
    boxes = [page.locator(f"[data-key='{key}']").bounding_box() for key in "123456"]
    along = [box["x"] for box in boxes]
    assert along == sorted(along) if boxes[0]["y"] == boxes[5]["y"] else along[:3] == pytest.approx(along[:2:-1], abs=1)


def test_typing_is_never_a_shortcut_and_a_draft_is_kept(offer, opened):
    page, words = opened(ballots := offer(3, votes=2)), "Response 1\nis sure, 5 uses 0 trust"
    press = page.keyboard.press
    press("1")
    then_wait(page, lambda: press("Enter"))
    pair = current(page)
    press("j")
    page.keyboard.type("Response 1\nis sure")
    page.locator("[data-key='2']").click()
    page.keyboard.type(", 5 uses")
    page.locator("#conversation").click()
    page.keyboard.type(" 0 trust")

    def is_kept():
        return (current(page), choice(page), page.locator("#why").input_value()) == (pair, "2", words)

    assert (
        is_kept() and ballots.progress("one")["yours"] == 1 and "2 left for you" in page.locator("#counts").inner_text()
    )
    then_wait(page, page.reload)
    page.keyboard.type("s")
    press("Backspace")
    assert is_kept()
    press("Escape")
    then_wait(page, lambda: press("u"))
    assert not is_kept()
    then_wait(page, lambda: press("Enter"))
    assert is_kept()
    for name in ("two", "One"):
        page.locator("#leave").click()
        page.get_by_label("Your name").fill(name)
        then_wait(page, lambda: press("Enter"))
        assert is_kept() == (name == "One")


def test_one_click_is_one_action_and_a_change_during_a_save_is_not_dropped(offer, opened, monkeypatch):
    page = opened(ballots := offer(3, votes=1))
    page.locator("#skip").dblclick(delay=120)
    page.locator("[data-key='1']").click()
    assert ballots.progress("one")["skipped"] == 1
    go, real, pair = threading.Event(), ballots.mark, current(page)
    monkeypatch.setattr(ballots, "mark", lambda *arguments: go.wait(60) and real(*arguments))
    page.locator("#save").click()
    assert page.get_by_text("Saving…").is_visible() and page.locator("#skip").is_disabled()
    page.locator("[data-key='5']").click()
    go.set()
    page.get_by_text("You changed this vote").wait_for()
    assert (current(page), choice(page)) == (pair, "5") and "Response 1 is much better" in stored(page)
    then_wait(page, page.locator("#save").click)
    page.locator("[data-key='1']").click()
    places = [page.locator(button).bounding_box() for button in ("#save", "#undo")]
    page.locator("#save").dblclick(delay=120)
    page.wait_for_selector("#done:visible")
    assert page.locator("#undo").bounding_box() == places[1] != places[0]
    assert [abs(votes["one"].strength) for _, votes in ballots.voted()] == [2, 3]


def test_tabs_keep_their_names_and_keys_rate_in_any_layout(browser, offer, opened):
    page = opened(ballots := offer(2, votes=2))
    other = enter(browser, page.url, "two", page.context)
    then_wait(page, page.reload)
    assert [tab.locator("#leave").inner_text() for tab in (page, other)] == ["one", "two"]
    russian = page.context.new_cdp_session(page)
    for key, code in (
        ("&", "Digit1"),
        ("к", "KeyR"),
        *((digit, f"Digit{digit}") for digit in "436"),
        ("ArrowDown", "ArrowDown"),
        *((digit, f"Digit{digit}") for digit in "102"),
    ):
        russian.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": key, "code": code})
    assert "0 terse · 4 wordy" in page.get_by_role("group", name="Response 2, verbosity").inner_text()
    side = int(ballots.is_swapped(current(page), "one"))
    then_wait(page, lambda: page.keyboard.press("Enter"))
    ((_, votes),) = ballots.voted()
    assert votes["one"].strength == [-3, 3][side]
    assert votes["one"].ratings[side] == {"helpfulness": 4, "correctness": 3, "complexity": 1, "verbosity": 0}
    assert votes["one"].ratings[1 - side] == {"helpfulness": 2}


def stored_votes(ballots):
    """Each of `one`'s votes, as its pair was shown."""
    votes = [(ballots.is_swapped(pair.id, "one"), votes.get("one")) for pair, votes in ballots.voted()]
    return [vote.mirrored(swapped) for swapped, vote in votes if vote]


def test_enter_saves_the_choice_that_has_the_focus(offer, opened):
    page = opened(ballots := offer(3, votes=1))
    for keys in (["Tab"] * 3, ["Tab", "6"]):
        page.locator("[data-key='2']").focus()
        for key in ["Space", *keys]:
            page.keyboard.press(key)
        then_wait(page, lambda: page.keyboard.press("Enter"))
    assert [vote.strength for vote in stored_votes(ballots)] == [2, 3]


def test_after_the_last_rating_a_digit_chooses_and_a_reload_shows_the_ratings(offer, opened):
    page = opened(ballots := offer(1, votes=1))
    page.keyboard.type("r" + "44444" + "11111" + "2")
    then_wait(page, page.reload)
    assert page.locator(".ratings [aria-pressed=true]:visible").all_inner_texts() == list("4444411111")
    page.keyboard.press("?")
    assert page.locator("#help").evaluate("guide => guide.open && guide.scrollTop") == 0
    page.keyboard.press("Escape")
    then_wait(page, lambda: page.keyboard.press("Enter"))
    (vote,) = stored_votes(ballots)
    assert (vote.strength, vote.ratings[1]["verbosity"]) == (-2, 1)


def test_formulas_that_differ_at_their_end_show_it(tmp_path, opened):
    formula = r"\[ \text{Total cost} = \text{price} \times \text{items} + \text{shipping} = 12 \times 40 + 15 = %d \]"
    prompt = [{"role": "user", "content": "How much?"}]
    (ballots := Ballots(tmp_path, create=True)).offer([Pair(prompt, [formula % 495, formula % 485], [{}, {}])], 1, 0)
    for article in opened(ballots).locator("article").all():
        frame, result = article.bounding_box(), article.locator("mn").last.bounding_box()
        assert frame["x"] < result["x"] < frame["x"] + frame["width"] - result["width"]


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    program = shutil.which("firefox-esr") or shutil.which("firefox") or pytest.skip("Firefox is not on PATH")
    with running_firefox(program, tmp_path_factory.mktemp("firefox") / "profile") as page:
        yield page


@pytest.fixture(params=["chromium", "firefox"])
def either_browser(request):
    """A page that has the methods of `Firefox`."""
    if request.param == "firefox":
        yield request.getfixturevalue("firefox")
        return
    with request.getfixturevalue("browser").new_context() as context:
        page = context.new_page()
        yield SimpleNamespace(
            goto=page.goto,
            evaluate=page.evaluate,
            text=page.inner_text,
            click=page.click,
            type=lambda keys: page.keyboard.type(keys.replace(ENTER, "\n")),
        )


def start(page, url):
    page.goto(url)
    page.type("one" + ENTER)
    wait_until(lambda: page.text("#conversation"))


LINES = {  # whether each is read from right to left
    "ما هو الذكاء الاصطناعي (AI)؟": True,
    "He said (AI) مرحبا بكم في المدينة الجميلة": False,
    "اشتريت Microsoft Surface Laptop Studio (AI) أمس": True,
}
LEFT_EDGES = """[...document.querySelectorAll("#conversation .line")].map(line => {
    const text = [...line.childNodes].at(-1), at = text.data.indexOf("(AI)"), range = new Range();
    return [0, 1, 2, 3].map(offset => {
        range.setStart(text, at + offset);
        range.setEnd(text, at + offset + 1);
        return range.getBoundingClientRect().x;
    });
})"""
DIRECTIONS = """[...document.querySelectorAll("#conversation .line")].map(line => getComputedStyle(line).direction)"""


def test_each_line_has_its_direction_a_key_flips_it_and_a_bar_covers_its_digits(tmp_path, either_browser):
    page, prompt = either_browser, [{"role": "user", "content": "\n".join(LINES)}]
    pair = Pair(prompt, [r"$0.\overline{142857}$", r"$0.14\overline{28}$"], [{}, {}])
    (ballots := Ballots(tmp_path, create=True)).offer([pair], 1, 0)
    with in_thread(build_app(ballots, "127.0.0.1", None)) as url:
        start(page, url)
        bars = page.evaluate("""[...document.querySelectorAll(".overline")].map(bar => [
            bar.textContent, bar.getBoundingClientRect().width, getComputedStyle(bar).borderTopStyle])""")
        (long, long_width, style), (short, short_width, _) = sorted(bars)
        assert (long, short, style) == ("142857", "28", "solid") and long_width == pytest.approx(3 * short_width, 0.1)
        for _ in ("rendered", "as typed"):
            assert [direction == "rtl" for direction in page.evaluate(DIRECTIONS)] == list(LINES.values())
            opening, a, i, closing = page.evaluate(LEFT_EDGES)[0]
            assert closing < a < i < opening
            opening, a, i, closing = page.evaluate(LEFT_EDGES)[1]
            assert opening < a < i < closing
            page.click("#raw")
        page.type("d")
        wait_until(lambda: [direction == "ltr" for direction in page.evaluate(DIRECTIONS)] == list(LINES.values()))


def test_after_a_stalled_save_and_a_reload_the_stored_vote_is_shown_beside_the_draft(tmp_path, offer, either_browser):
    page, ballots = either_browser, offer(2, votes=1)
    with in_process("label", tmp_path) as (url, _, process):
        start(page, url)
        process.send_signal(signal.SIGSTOP)
        page.type(f"1{ENTER}6jOn second thoughts")
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: "Stored for this pair: Response 1 is much better" in page.text("#stored"))
        page.goto(url)
        wait_until(lambda: "Stored for this pair: Response 1 is much better" in page.text("#stored"))
        assert "Question 0" in page.text("#conversation")
        page.click("#save")
        wait_until(lambda: page.text("#stored") == "Last pair, stored: Response 2 is much better.")
    assert stored_votes(ballots) == [Vote(3, "On second thoughts")]


def test_a_word_typed_outside_the_box_goes_into_it(offer, either_browser):
    page, ballots = either_browser, offer(5, votes=1)
    sentences = ["sure, 5 is wrong", "unsure", "it says so", "the sums differ"]
    with in_thread(build_app(ballots, "127.0.0.1", None)) as url:
        start(page, url)
        for number, words in enumerate(sentences, 1):
            page.type(f"2{words}")
            page.click("#save")
            wait_until(lambda number=number: f"Question {number}" in page.text("#conversation"))
        page.type("s")
        wait_until(lambda: page.text("#stored") == "Last pair: skipped.")
    assert stored_votes(ballots) == [Vote(-2, words) for words in sentences]


@pytest.mark.parametrize("opened", ["phone"], indirect=True)
def test_a_long_paste_is_not_cut_and_a_corrected_name_gets_its_pair(offer, opened):
    page = opened(ballots := offer(1, votes=1))
    page.locator("#leave").click()
    page.get_by_label("Your name").fill("Oona")
    then_wait(page, lambda: page.keyboard.press("Enter"))
    page.keyboard.type("1j")
    page.keyboard.insert_text("😀" * 5002)
    assert page.get_by_text("Take out 2 to save it").is_visible() and page.locator("#save").is_disabled()
    for _ in range(2):
        page.keyboard.press("Backspace")
    then_wait(page, page.locator("#save").click)
    assert [votes["oona"].justification for _, votes in ballots.voted()] == ["😀" * 5000]


@pytest.mark.parametrize("opened", ["desktop"], indirect=True)
def test_pairs_that_are_added_later_arrive(offer, opened):
    page = opened(offer(1, votes=1))
    page.keyboard.press("1")
    then_wait(page, lambda: page.keyboard.press("Enter"))
    assert page.get_by_text("All done").is_visible()
    offer(3, votes=1)
    page.get_by_text("Question 1").wait_for()
    assert "2 left for you" in page.locator("#counts").inner_text()


@pytest.mark.parametrize(
    ("then", "strengths", "words"),
    [
        ("save first", [-2, 3], "Last pair, stored: Response 2 is much better."),
        ("#save", [-2, -3], "Stored for this pair: Response 1 is much better."),
        ("#skip", [-2, -3], "Last pair, stored: Response 1 is much better."),
        ("#undo", [-2], "Your vote on this pair is undone."),
    ],
)
@pytest.mark.parametrize("opened", ["desktop"], indirect=True)
def test_after_a_save_that_lands_late_the_page_says_what_is_stored(offer, opened, then, strengths, words):
    page = opened(ballots := offer(3, votes=1))
    then_wait(page, lambda: page.keyboard.type("2\n"))
    stall = """() => {
        const send = fetch.bind(window);
        fetch = (...request) => {
            window.deliver ??= () => send(...request).then((reply) => reply.status);
            return Promise.reject();
        };
        window.recover = () => { fetch = send; };
    }"""
    page.evaluate(stall)
    page.keyboard.type("1\n")
    page.get_by_text("The server does not answer").wait_for()
    page.keyboard.press("6")
    assert page.locator("#skip").is_disabled() and page.locator("#undo").is_disabled()
    if then == "save first":
        page.evaluate("recover()")
        then_wait(page, page.locator("#save").click)
        assert page.evaluate("deliver()") == 409
    else:
        assert page.evaluate("deliver()") == 200
        page.evaluate("recover()" if then != "#save" else "recover(); $('save').click()")
        page.get_by_text("Stored for this pair").wait_for()
        assert choice(page) == "6"
        if then != "#save":
            then_wait(page, page.locator(then).click)
    assert [vote.strength for vote in stored_votes(ballots)] == strengths and stored(page).startswith(words)


@pytest.mark.parametrize("opened", ["phone"], indirect=True)
def test_a_stale_tab_is_shown_the_stored_vote_before_it_may_replace_it(browser, offer, opened):
    page = opened(ballots := offer(2, votes=1))
    stale = enter(browser, page.url, "one", page.context)
    stale.keyboard.press("5")
    page.keyboard.type("1jIt is right")
    then_wait(page, lambda: page.keyboard.press("Control+Enter"))
    then_wait(stale, lambda: stale.keyboard.press("Enter"))
    assert stored_votes(ballots) == [Vote(-3, "It is right")] and stale.get_by_text("That was not saved").is_visible()
    assert "Response 1 is much better, because “It is right”" in stored(stale) and choice(stale) == "5"
    then_wait(stale, lambda: stale.keyboard.press("Enter"))
    assert stored_votes(ballots) == [Vote(2, "It is right")]


@pytest.mark.parametrize("opened", ["desktop"], indirect=True)
def test_a_draft_comes_back_after_others_have_filled_its_pair(offer, opened, monkeypatch):
    page = opened(ballots := offer(2, votes=1))
    page.keyboard.type("5jHalf a thought")
    monkeypatch.setattr("reward_recipes.collection.ballots.HELD_SECONDS", 0)
    pair, _ = ballots.take("two")
    ballots.mark(pair.id, "two", "voted", Vote(1))
    then_wait(page, page.reload)
    assert (current(page), choice(page), page.locator("#why").input_value()) == (pair.id, "5", "Half a thought")


def test_two_people_label_with_a_token_at_another_address(tmp_path, cli, browser, offer):
    """The browser knows the server by a name that is not localhost, and so treats it as another machine."""
    ballots, token = offer(2, votes=2), "0123456789abcdef"
    with ExitStack() as stack:
        address, *_ = stack.enter_context(
            in_process("label", tmp_path, env=os.environ | {"REWARD_RECIPES_TOKEN": token})
        )
        rules = ["--host-resolver-rules=MAP labels.test 127.0.0.1, MAP * ~NOTFOUND", "--no-proxy-server"]
        browser = stack.enter_context(browser.browser_type.launch(executable_path=shutil.which("chromium"), args=rules))
        url = address.replace("127.0.0.1", "labels.test")
        (second := browser.new_context().new_page()).goto(url)
        second.get_by_label("Your name").fill("two")
        then_wait(second, lambda: second.keyboard.press("Enter"))
        second.get_by_label("The token").fill(token)
        then_wait(second, lambda: second.keyboard.press("Enter"))
        for page in [enter(browser, f"{url}/#token={token}", "one"), second] * 2:
            assert not page.evaluate("isSecureContext")
            page.keyboard.press("2")
            then_wait(page, page.locator("#save").click)
        assert "2 done, 0 left" in cli("label", tmp_path, "--status")
    assert [sorted(votes) for _, votes in ballots.voted()] == [["one", "two"]] * 2


def test_firefox_labels_by_pointer_and_by_keyboard(tmp_path, cli, offer, firefox):
    page, ballots = firefox, offer(4, votes=1, more=MARKUP + r" $\frac{1}{2}$")
    with in_thread(build_app(ballots, "127.0.0.1", None)) as url:
        page.goto(url)
        page.type("one" + ENTER)
        for number in range(4):
            wait_until(lambda number=number: f"Question {number}" in page.text("#conversation"))
            side = 1 if page.text(".response").startswith("good") else 2
            assert page.evaluate("document.querySelectorAll('.response mfrac').length") == 2
            page.type(f"r{'3' * 10}jResponse {side} is right{ESCAPE}")
            if number % 2:
                page.click(f"[data-key='{2 if side == 1 else 5}']")
                page.click("#save")
            else:
                page.evaluate("document.querySelector('[data-key]').focus()")
                page.type(" " + TAB * (1 if side == 1 else 4) + ENTER)
        wait_until(lambda: "All done" in page.text("#done"))
        assert page.evaluate("document.title") != "taken"
    cli("label", tmp_path, "--export", tmp_path / "votes.jsonl", "--export-ratings", tmp_path / "ratings.jsonl")
    rows = read_lines(tmp_path / "votes.jsonl")
    goods = [1 if row["response_1"].startswith("good") else 2 for row in rows]
    assert [row["preference_strength"] for row in rows] == [-2 if good == 1 else 2 for good in goods]
    assert [row["preference_statement"] for row in rows] == [f"Response {good} is right" for good in goods]
    assert [row["verbosity"] for row in read_lines(tmp_path / "ratings.jsonl")] == [3] * 8
