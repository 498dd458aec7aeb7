"""Samples from an OpenAI-compatible endpoint, which may ignore `n` and the temperature without saying so."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reward_recipes.chat.messages import Conversation
from reward_recipes.chat.spellings import drop_nulls
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.http import Client, Failed, Refused
from reward_recipes.clients.keys import endpoint_key
from reward_recipes.errors import UserError

PLAIN_PROMPT = [{"role": "user", "content": "Invent one short, odd sentence about anything you like."}]
# Without the second, `transformers serve` stays greedy at any temperature. Other servers may refuse the field.
SAMPLING_PARAMS: list[dict[str, Any]] = [{}, {"generation_config": json.dumps({"do_sample": True, "top_k": 0})}]
# Values of `finish_reason`. Any other, such as a filter's or `repetition`, is stored as cut off, and not repeated.
FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
INTERRUPTED = ("abort", "error", "server_interrupted", "insufficient_system_resource")


class Endpoint:
    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        key_for = partial(endpoint_key, variable=generator.api_key_env)
        self.client = Client(str(generator.url), key_for, generator.timeout, generator.retries, check=_read)
        self.settings: dict[str, Any] = {"model": generator.model} | generator.sampling

    def replies(self, messages: Conversation, count: int, params: dict[str, Any]) -> Iterator[list[Reply]]:
        """Yield `count` replies, request by request. What a server leaves out is asked for again."""
        max_n = count
        while count and not self.client.stopping.is_set():
            n = min(count, max_n)
            settings = self.settings
            body = drop_nulls(settings | params | self.generator.extra | {"messages": list(messages)}, nested=False)
            try:
                replies = self._ask(body, n)[:count]
            except Refused as error:
                if (adapted := self._adapted(settings, str(error))) != settings:
                    self.settings = adapted
                    continue
                if n == 1:
                    raise
                max_n = 1  # some servers refuse `n`
                continue
            count -= len(replies)
            yield replies

    def _adapted(self, settings: dict[str, Any], refusal: str) -> dict[str, Any]:
        """Return the settings under the name that the server asks for, or without a default of ours that it refuses."""
        settings = dict(settings)
        if "max_tokens" in settings and re.search("(use|instead).*max_completion_tokens", refusal, re.IGNORECASE):
            settings["max_completion_tokens"] = settings.pop("max_tokens")
        elif "temperature" in refusal and "temperature" not in self.generator.model_fields_set:
            settings.pop("temperature", None)
        return settings

    def _ask(self, body: dict[str, Any], count: int) -> list[Reply]:
        """Make one request. If it fails, a plain prompt tells a server that is down from a prompt that it fails on."""
        ask = partial(self.client.request, "/chat/completions", read=_read)
        request = body | ({"n": count} if count > 1 else {})
        try:
            return ask(request)
        except Failed:
            if body["messages"] == PLAIN_PROMPT or self.client.stopping.is_set():
                raise
            ask(body | {"messages": PLAIN_PROMPT})  # if this fails too, the server is down
        try:
            return ask(request)
        except Failed as error:
            raise Refused(f"It answers other prompts, but {error}") from None

    def check_answers(self, params: dict[str, Any]) -> None:
        try:
            next(self.replies(PLAIN_PROMPT, 1, params), None)
        except Refused as error:
            raise UserError(f"{self.generator.model} answers no prompt at all: {error}") from None

    def find_sampling_params(self, reserve_calls: Callable[[int], None]) -> tuple[dict[str, Any], list[Reply]]:
        """Return the fields that make this server sample, and the replies that show it. `reserve_calls` may raise."""
        reserve_calls(2)
        replies: list[Reply] = []
        hotter = {"temperature": 1.0} if self.settings.get("temperature", 1) < 1 else {}
        for params in SAMPLING_PARAMS:
            try:
                texts = set()
                for _ in range(3):
                    reserve_calls(int(len(replies) >= 2))
                    replies += next(self.replies(PLAIN_PROMPT, 1, params | hotter))
                    if not replies[-1].text.strip():
                        raise UserError(f"{self.generator.model} wrote nothing within `max_tokens`. Raise it.")
                    texts.add(replies[-1].text)
                    if len(texts) > 1:
                        return params, replies
            except Refused:
                if not params:
                    raise
        raise UserError(
            f"{self.generator.model} at {self.client.url} does not sample: it gave the same reply three times at "
            "temperature 1, or at its own. Set `temperature`, turn sampling on in the server, "
            "and turn any cache or fixed seed off."
        )


def _read(reply: Any) -> list[Reply]:
    replies = list(map(_reply, reply["choices"]))
    # One that was stopped before its first word, as a model that thinks may be, is a call like any other.
    kept = [one for one in replies if one.cut_off_by not in INTERRUPTED and (one.text.strip() or not one.finished)]
    if not kept:
        raise Refused(next((f"interrupted ({one.cut_off_by})" for one in replies if one.cut_off_by), "an empty reply"))
    usage = reply.get("usage") or {}
    prompt_tokens, completion_tokens = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    # Usage is given for the whole request, so the first reply carries it.
    return [replace(kept[0], prompt_tokens=prompt_tokens, completion_tokens=completion_tokens), *kept[1:]]


def _reply(choice: Any) -> Reply:
    message = choice.get("message") or {}  # a provider's filter may leave it out
    reason = "refusal" if message.get("refusal") else str(choice.get("finish_reason") or "").lower()
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning"))
    cut_off_by = "" if reason in (*FINISHED, "length", "max_tokens") else reason[:60]
    return Reply(_text(message.get("content")), reason in FINISHED, reasoning=reasoning, cut_off_by=cut_off_by)


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return (content or "").encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
