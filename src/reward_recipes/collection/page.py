"""The labelling page's server. The browser is told neither origins, grades nor which side is which."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from reward_recipes import reports
from reward_recipes.clients.cache import cache_key
from reward_recipes.collection.ballots import Ballots, Mark, NeverShownError, OutdatedError, Vote
from reward_recipes.data.layouts.votes import NEITHER
from reward_recipes.errors import UserError
from reward_recipes.reports.conversation import prompt_html, response_html, responses_html
from reward_recipes.serving import web

MAX_BODY_SIZE = 2**16
STATIC = Path(__file__).parent / "static"
FILES = {
    "/": (STATIC / "index.html", "text/html"),
    "/page.js": (STATIC / "page.js", "text/javascript"),
    "/keys.js": (STATIC / "keys.js", "text/javascript"),
    "/page.css": (STATIC / "page.css", "text/css"),
    "/conversation.css": (Path(reports.__file__).parent / "templates" / "conversation.css", "text/css"),
}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Attribute = Literal["helpfulness", "correctness", "coherence", "complexity", "verbosity"]
SCALES = {  # what 0 and 4 mean
    "helpfulness": ("useless", "fully helps"),
    "correctness": ("wrong", "correct and complete"),
    "coherence": ("makes no sense", "perfectly clear"),
    "complexity": ("basic", "expert"),
    "verbosity": ("terse", "wordy"),
}


def _normalize_name(name: str) -> str:
    visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    name = " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
    if not name or not name.isprintable():
        raise ValueError("it should be a name, in characters that can be seen")
    return name


def _check_strength(strength: int) -> int:
    if abs(strength) not in (1, 2, 3) and strength != NEITHER:
        raise ValueError(f"it should be -3 to -1 for the left, 1 to 3 for the right, or {NEITHER} for neither")
    return strength


Name = Annotated[str, Field(max_length=60), AfterValidator(_normalize_name)]


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    name: Name


class Return(Person):
    drafted: str = ""  # a pair for which the browser holds a draft
    former_name: Name | None = None  # under which this tab has labelled until now


class Choice(Person):
    pair: str
    seen: dict[str, str] = Field({}, max_length=2)  # by pair, the revision that this tab shows


class Ballot(Choice):
    """As the pair was shown."""

    strength: Annotated[int, AfterValidator(_check_strength)]
    justification: str = Field("", max_length=5000)
    ratings: list[dict[Attribute, Annotated[int, Field(ge=0, le=4)]]] = Field([{}, {}], min_length=2, max_length=2)


def build_app(ballots: Ballots, host: str, token: str | None) -> FastAPI:
    app = web.guarded_app(host, token, public=FILES, max_body_size=MAX_BODY_SIZE)

    def add_action(path: str, shape: type[Person], act: Callable[[Any], None]) -> None:
        async def answer(request: Request) -> dict[str, Any]:
            body = await web.read_body(request, shape)
            try:
                await run_in_threadpool(act, body)
                return await run_in_threadpool(_view, ballots, body.name, getattr(body, "drafted", ""))
            except NeverShownError:
                raise HTTPException(404, "`pair`: it has not been shown to this person. Reload the page.") from None
            except OutdatedError:
                raise HTTPException(409, "Another tab, or an earlier try, had changed this pair.") from None
            except UserError as error:
                raise HTTPException(503, str(error)) from None

        app.post(path)(answer)

    def resume(body: Return) -> None:
        if body.former_name and body.former_name != body.name:
            ballots.reopen(body.former_name, "open")

    def cast(body: Ballot) -> None:
        as_shown = Vote(body.strength, body.justification.strip(), body.model_dump()["ratings"])
        vote = as_shown.mirrored(ballots.is_swapped(body.pair, body.name))
        ballots.mark(body.pair, body.name, "voted", vote, body.seen)

    add_action("/api/next", Return, resume)
    add_action("/api/vote", Ballot, cast)
    add_action("/api/skip", Choice, lambda body: ballots.mark(body.pair, body.name, "skipped", None, body.seen))
    add_action("/api/undo", Choice, lambda body: ballots.mark(body.pair, body.name, "open", None, body.seen))
    add_action("/api/skipped", Person, lambda body: ballots.reopen(body.name, "skipped"))

    def static(request: Request) -> Response:
        path, kind = FILES[request.url.path]
        return Response(path.read_bytes(), headers=HEADERS, media_type=kind)

    for path in FILES:
        app.get(path)(static)
    return app


def open_page(folder: Path, host: str, port: int) -> None:
    token = web.token_for(host)
    ballots = Ballots(folder)
    progress = ballots.progress()
    # What follows the # stays in the browser. The token itself is not printed, since this output may be logged.
    link = f"{{url}}/#token=TOKEN, with the value of {web.TOKEN_VARIABLE}" if token else "{url}"
    with web.reserve(host, port) as listener:
        counts = f"{progress['votes']:,} of {progress['wanted']:,} votes are in."
        web.run(build_app(ballots, host, token), listener, f"{counts} Open {link} (Ctrl-C stops the server)")
    print(f"The votes are stored. Write them out with: reward-recipes label {folder} --export FILE")


def _view(ballots: Ballots, name: str, drafted: str) -> dict[str, Any]:
    """Return the answer to every action: the pair to look at next, what was stored last, and the progress."""

    def as_shown(mark: Mark) -> dict[str, Any]:
        vote = mark.vote and vars(mark.vote.mirrored(ballots.is_swapped(mark.pair, name)))
        return {"id": mark.pair, "state": mark.state, "vote": vote, "revision": mark.revision}

    shown = None
    if taken := ballots.take(name, drafted):
        pair, mark = taken
        texts = pair.responses[::-1] if ballots.is_swapped(pair.id, name) else pair.responses
        shown = as_shown(mark) | {
            "draft": cache_key(name, pair.id, texts),  # a draft holds only for the sides as they are shown
            "prompt": {"html": prompt_html(pair.prompt), "plain": prompt_html(pair.prompt, plain=True)},
            "responses": _responses(texts),
        }
    last = ballots.last(name)
    return {"pair": shown, "last": last and as_shown(last), "progress": ballots.progress(name), "scales": SCALES}


def _responses(texts: list[str]) -> list[dict[str, str]]:
    responses = [[{"role": "assistant", "content": text}] for text in texts]
    return [
        {"text": text, "html": html, "plain": response_html(response, plain=True)}
        for text, response, html in zip(texts, responses, responses_html(responses), strict=True)
    ]
