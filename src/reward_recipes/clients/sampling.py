"""Samples for many prompts: those that are stored, and the rest made now and stored one by one."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from reward_recipes.chat.messages import Conversation, text_of
from reward_recipes.clients.cache import CallCache, cache_key
from reward_recipes.clients.endpoint import Endpoint
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.clients.http import Refused
from reward_recipes.storage.released_calls import released_replies, released_sampling_params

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
                endpoint.check_answers(params)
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
