"""Samples from an OpenAI-compatible endpoint, which may ignore `n` and the temperature without saying so."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.http import Client, Failed, Refused
from reward_recipes.data.rows import drop_nulls
from reward_recipes.errors import UserError
from reward_recipes.modeling.scores import Conversation

PROBE = [{"role": "user", "content": "Invent one short, odd sentence about anything you like."}]
# Without the second, `transformers serve` stays greedy at any temperature. Other servers may refuse the field.
SAMPLING_PARAMS: list[dict[str, Any]] = [{}, {"generation_config": json.dumps({"do_sample": True, "top_k": 0})}]
STOPPED = ("length", "content_filter")


class Endpoint:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.client = Client(str(generator.url), generator.api_key_env, generator.timeout, generator.retries)

    def replies(self, messages: Conversation, count: int, params: dict[str, Any]) -> Iterator[list[Reply]]:
        """Yield `count` replies, request by request. What a server leaves out is asked for again."""
        settings = self.generator.model_dump(include={"model", "temperature", "top_p", "max_tokens"})
        body = settings | params | self.generator.extra | {"messages": list(messages)}
        body, max_n = drop_nulls(body, nested=False), count
        while count and not self.client.stopping.is_set():
            n = min(count, max_n)
            try:
                replies = self._ask(body, n)[:count]
            except Refused:
                if n == 1:
                    raise
                max_n = 1  # some servers refuse `n`
                continue
            count -= len(replies)
            yield replies

    def _ask(self, body: dict[str, Any], count: int) -> list[Reply]:
        ask = partial(self.client.request, "/chat/completions", read=_read)
        request = body | ({"n": count} if count > 1 else {})
        try:
            return ask(request)
        except Failed:
            if body["messages"] == PROBE or self.client.stopping.is_set():
                raise
        ask(body | {"messages": PROBE})  # if this fails too, the server is down
        try:
            return ask(request)
        except Failed as error:
            raise Refused(f"It answers other prompts, but {error}") from None

    def check_answers(self, params: dict[str, Any]) -> None:
        try:
            next(self.replies(PROBE, 1, params), None)
        except Refused as error:
            raise UserError(f"{self.generator.model} answers no prompt at all: {error}") from None

    def probe_sampling_params(self, pay: Callable[[int], None]) -> tuple[dict[str, Any], list[Reply]]:
        """Return the fields that make this server sample, and the probes' replies. `pay` may raise at the cap."""
        pay(2)
        probes: list[Reply] = []
        for params in SAMPLING_PARAMS:
            try:
                texts = set()
                for _ in range(3):
                    pay(int(len(probes) >= 2))
                    probes += next(
                        self.replies(PROBE, 1, params | {"temperature": max(self.generator.temperature, 1.0)})
                    )
                    if not probes[-1].text.strip():
                        raise UserError(f"{self.generator.model} wrote nothing within `max_tokens`. Raise it.")
                    texts.add(probes[-1].text)
                    if len(texts) > 1:
                        return params, probes
            except Refused:
                if not params:
                    raise
        raise UserError(
            f"{self.generator.model} at {self.client.url} does not sample: it gave the same reply three times at "
            "temperature 1. Turn sampling on in the server, and any cache or fixed seed off."
        )


def _read(reply: Any) -> list[Reply]:
    # One that was stopped before its first word, as a model that thinks may be, has been paid for like any other.
    choices = [choice for choice in reply["choices"] if _text(choice).strip() or choice.get("finish_reason") in STOPPED]
    if not choices:
        raise Refused("an empty reply")
    usage = reply.get("usage") or {}
    tokens = [int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")]
    # Usage is given for the whole request, so the first reply carries it.
    return [
        Reply(_text(choice), choice.get("finish_reason") not in STOPPED, *(tokens if index == 0 else ()))
        for index, choice in enumerate(choices)
    ]


def _text(choice: Any) -> str:
    content = choice["message"].get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return content.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
