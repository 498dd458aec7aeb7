"""Samples for many prompts: those that are stored, and the rest made now and stored one by one."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from reward_recipes.data.messages import text_of
from reward_recipes.inference.calls import Calls, key_of
from reward_recipes.inference.endpoint import Endpoint
from reward_recipes.inference.generator import Generator, Reply
from reward_recipes.inference.http import Refused
from reward_recipes.modeling.scores import Conversation

CHECK_EVERY = 20
"""At the first refusal and after this many more, a plain prompt shows whether the server refuses everything."""

Work = list[tuple[Conversation, list[str]]]
"""Each prompt, with the keys of the samples that it still needs."""
Keep = Callable[[list[str], list[Reply]], None]
Refuse = Callable[[Conversation, str], None]


def sample(
    calls: Calls, name: str, generator: Generator, wanted: Sequence[tuple[Conversation, int]]
) -> list[Reply | None]:
    """For each prompt and sample number, the reply, or None where the model has none for that prompt.

    In a dry run, a reply that is not stored is a stand-in, unlike any other.
    """
    identity = [name, generator.identity()]
    # At temperature 0, every sample is the same one.
    keys = [key_of(identity, messages, number if generator.temperature else 0) for messages, number in wanted]
    stored = calls.get(keys)
    missing = {key: messages for key, (messages, _) in zip(keys, wanted, strict=True) if key not in stored}

    way = _way_to_sample(calls, generator) if missing and generator.url and generator.temperature else {}
    if missing and not calls.dry:
        _make(calls, name, generator, way, missing)
        stored |= calls.get(missing)

    replies = [
        Reply(**stored[key]) if key in stored else Reply(key, pending=True) if calls.dry else None for key in keys
    ]
    for key, reply in zip(keys, replies, strict=True):
        calls.count(key, key in missing, *((reply.prompt_tokens, reply.completion_tokens) if reply else ()))
    return replies


def _make(calls: Calls, name: str, generator: Generator, way: dict[str, Any], missing: dict[str, Conversation]) -> None:
    waiting, refusals, answered = list(missing), list[str](), set[str]()

    def keep(keys: list[str], replies: list[Reply]) -> None:
        calls.put(dict(zip(keys, map(asdict, replies), strict=True)))
        answered.update(keys)
        progress.update(len(keys))

    def refuse(messages: Conversation, cause: str) -> None:
        refusals.append(f"{text_of(messages[-1:])[:60]!r}: {cause}")

    with tqdm(total=len(missing), desc=name, unit=" calls", leave=False, disable=None) as progress:
        while allowed := waiting[: calls.allow(len(waiting))]:
            work: dict[str, tuple[Conversation, list[str]]] = {}
            for key in allowed:
                work.setdefault(key_of(missing[key]), (_with_system(missing[key], generator.system), []))[1].append(key)
            try:
                if generator.url:
                    _run_remote(generator, way, list(work.values()), keep, refuse)
                else:
                    _run_here(generator, list(work.values()), keep, refuse)
            finally:
                calls.made -= len(set(allowed) - answered)  # or prompts without an answer would fill every run's cap
            waiting = waiting[len(allowed) :]
    if refusals:
        print(f"{generator.model} did not answer {len(refusals)} prompts, such as {refusals[0]}", file=sys.stderr)
    if waiting:
        raise calls.cap_reached()


def _way_to_sample(calls: Calls, generator: Generator) -> dict[str, Any]:
    """Found once for each server and model, by two calls, or up to six where the first replies are the same."""
    key = key_of("way to sample", generator.url, generator.model, generator.extra)
    if found := calls.get([key]):
        return dict(found[key])
    way, spent = dict[str, Any](), [Reply("")] * 2
    if not calls.dry:
        way, spent = Endpoint(generator).way_to_sample(calls.require)
        calls.put({key: way})
    for number, reply in enumerate(spent):
        calls.count(f"{key} {number}", True, reply.prompt_tokens, reply.completion_tokens)
    return way


def _with_system(messages: Conversation, system: str | None) -> Conversation:
    if not system:
        return messages
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


def _run_remote(generator: Generator, way: dict[str, Any], work: Work, keep: Keep, refuse: Refuse) -> None:
    """After an error or Ctrl-C, the requests in flight still finish and are stored."""
    endpoint, refused = Endpoint(generator), itertools.count()

    def run(messages: Conversation, keys: list[str]) -> None:
        try:
            for replies in endpoint.replies(messages, len(keys), way):
                keep(keys[: len(replies)], replies)
                keys = keys[len(replies) :]
        except Refused as error:
            if next(refused) % CHECK_EVERY == 0:
                endpoint.check_answers(way)
            refuse(messages, str(error))

    pool = ThreadPoolExecutor(generator.concurrency)
    try:
        for future in as_completed([pool.submit(run, *each) for each in work]):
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
    from reward_recipes.inference.local import LocalModel

    model, rows = LocalModel(generator), []
    for messages, wanted in work:
        if (ids := model.encode(messages)) is None:
            refuse(messages, f"with `max_tokens`, it takes more than the model's {model.positions} positions.")
        else:
            rows += [(key, ids) for key in wanted]
    rows.sort(key=lambda row: -len(row[1]))
    for start in range(0, len(rows), generator.concurrency):
        keys, prompts = zip(*rows[start : start + generator.concurrency], strict=True)
        keep(list(keys), model.replies(prompts, seed=int(keys[0][:8], 16)))
