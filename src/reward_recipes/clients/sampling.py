"""Samples for many prompts: those that are stored, and the rest made now and stored one by one."""

import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from reward_recipes.chat.messages import Conversation, drop_nulls, text_of
from reward_recipes.clients.cache import CallCache, cache_key
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.http import Client, Failed, Refused, endpoint_key
from reward_recipes.errors import UserError
from reward_recipes.storage.earlier_releases import released_replies, released_sampling_params

PLAIN_PROMPT = [{"role": "user", "content": "Invent one short, odd sentence about anything you like."}]
# Without the second, `transformers serve` stays greedy at any temperature. Other servers may refuse the field.
SAMPLING_PARAMS: list[dict[str, Any]] = [{}, {"generation_config": json.dumps({"do_sample": True, "top_k": 0})}]
# Values of `finish_reason`. Any other, such as a filter's or `repetition`, is stored as cut off, and not repeated.
FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
INTERRUPTED = ("abort", "error", "server_interrupted", "insufficient_system_resource")
CHECK_EVERY = 20
"""At the first refusal and after this many more, a plain prompt shows whether the server refuses everything."""

Work = list[tuple[Conversation, list[str]]]
"""Each prompt, with the keys of the samples that it still needs."""
Keep = Callable[[list[str], list[Reply]], None]
Refuse = Callable[[Conversation, str], None]


def sample(
    cache: CallCache, name: str, generator: Generator, requests: Sequence[tuple[Conversation, int]]
) -> list[Reply | None]:
    """Return the reply for each prompt and sample number, or None where the model has none for that prompt.

    In a dry run, a reply that is not stored is a stand-in, unlike any other.
    """
    identity = generator.identity()
    # At temperature 0, every sample is the same one.
    keys = [cache_key(name, identity, messages, 0 if generator.is_greedy else number) for messages, number in requests]
    stored = cache.get(keys)
    unstored = {key: request for key, request in zip(keys, requests, strict=True) if key not in stored}
    released = released_replies(cache.get, name, identity, unstored)
    if not cache.dry:
        cache.put(released)
    stored |= released
    missing = {key: messages for key, (messages, _) in unstored.items() if key not in stored}

    params = {}
    if missing and generator.url and not generator.is_greedy:
        params = _sampling_params(cache, generator)
    if missing and not cache.dry:
        _make(cache, name, generator, params, missing)
        stored |= cache.get(missing)

    replies: list[Reply | None] = []
    for key in keys:
        reply = Reply(**stored[key]) if key in stored else Reply(key, pending=True)
        cache.count(key, key in missing, reply.prompt_tokens, reply.completion_tokens)
        replies.append(reply if key in stored or cache.dry else None)
    return replies


def _make(
    cache: CallCache, name: str, generator: Generator, params: dict[str, Any], missing: dict[str, Conversation]
) -> None:
    waiting = list(missing)
    refusals: list[str] = []
    answered: set[str] = set()

    def keep(keys: list[str], replies: list[Reply]) -> None:
        cache.put(dict(zip(keys, map(asdict, replies), strict=True)))
        answered.update(keys)
        progress.update(len(keys))

    def refuse(messages: Conversation, cause: str) -> None:
        refusals.append(f"{text_of(messages[-1:])[:60]!r}: {cause}")

    with tqdm(total=len(missing), desc=name, unit=" calls", leave=False, disable=None) as progress:
        while allowed := waiting[: cache.allow(len(waiting))]:
            work: dict[str, tuple[Conversation, list[str]]] = {}
            for key in allowed:
                messages = _with_system(missing[key], generator.system)
                work.setdefault(cache_key(missing[key]), (messages, []))[1].append(key)
            try:
                if generator.url:
                    _run_remote(generator, params, list(work.values()), keep, refuse)
                else:
                    _run_here(generator, list(work.values()), keep, refuse)
            finally:
                cache.made -= len(set(allowed) - answered)  # or prompts without an answer would fill every run's cap
            waiting = waiting[len(allowed) :]
    if refusals:
        print(f"{generator.model} did not answer {len(refusals)} prompts, such as {refusals[0]}", file=sys.stderr)
    if waiting:
        raise cache.cap_reached()


def _sampling_params(cache: CallCache, generator: Generator) -> dict[str, Any]:
    """Return the fields that make a server sample. They are found once, by two to six calls, and cached."""
    identity = generator.identity()
    key = cache_key("sampling fields", identity["url"], generator.model, generator.extra)
    known = cache.get([key]).get(key, released_sampling_params(cache.get, identity))
    if known is not None:
        return dict(known)
    params: dict[str, Any] = {}
    replies = [Reply("")] * 2  # what a dry run counts
    if not cache.dry:
        params, replies = Endpoint(generator).find_sampling_params(cache.require)
        cache.put({key: params})
    for number, reply in enumerate(replies):
        cache.count(f"{key} {number}", True, reply.prompt_tokens, reply.completion_tokens)
    return params


def _with_system(messages: Conversation, system: str | None) -> Conversation:
    if not system:
        return messages
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


def _run_remote(generator: Generator, params: dict[str, Any], work: Work, keep: Keep, refuse: Refuse) -> None:
    """Send the requests. After an error or Ctrl-C, those in flight still finish and are stored."""
    endpoint = Endpoint(generator)
    refused = itertools.count()

    def run(messages: Conversation, keys: list[str]) -> None:
        try:
            for replies in endpoint.replies(messages, len(keys), params):
                keep(keys[: len(replies)], replies)
                keys = keys[len(replies) :]
        except Refused as error:
            if next(refused) % CHECK_EVERY == 0:
                try:
                    next(endpoint.replies(PLAIN_PROMPT, 1, params), None)
                except Refused as refusal:
                    raise UserError(f"{generator.model} answers no prompt at all: {refusal}") from None
            refuse(messages, str(error))

    pool = ThreadPoolExecutor(generator.concurrency)
    try:
        for future in as_completed([pool.submit(run, *job) for job in work]):
            future.result()
    except KeyboardInterrupt:
        print("\nWaiting for the requests in flight, to store them. Ctrl-C again gives them up.", file=sys.stderr)
        raise
    finally:
        endpoint.client.stopping.set()
        try:
            pool.shutdown(cancel_futures=True)
        except KeyboardInterrupt:
            os._exit(130)  # a plain exit would wait for those threads again


def _run_here(generator: Generator, work: Work, keep: Keep, refuse: Refuse) -> None:
    from reward_recipes.clients.local import LocalModel

    model = LocalModel(generator)
    rows = []
    for messages, needed in work:
        if (ids := model.encode(messages)) is None:
            refuse(messages, f"with `max_tokens`, it takes more than the model's {model.positions} positions.")
        else:
            rows += [(key, ids) for key in needed]
    rows.sort(key=lambda row: -len(row[1]))
    for start in range(0, len(rows), generator.concurrency):
        keys, prompts = zip(*rows[start : start + generator.concurrency], strict=True)
        keep(list(keys), model.replies(prompts, seed=int(keys[0][:8], 16)))


class Endpoint:
    """An OpenAI-compatible endpoint, which may ignore `n` and the temperature without saying so."""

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
