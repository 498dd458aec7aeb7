"""The labelling page in a real browser, and the whole chain through it."""

import re

import pytest
from runs import ADAM, logged, read_lines
from servers import in_process, in_thread

from reward_recipes.collection.page import build_app
from reward_recipes.data import load_split

pytestmark = pytest.mark.slow
MARKUP = " </div><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\"> ![a](/b.png)"


def enter(browser, url, name):
    page = browser.new_context().new_page()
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
        then_wait(page, lambda: press("Enter"))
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
