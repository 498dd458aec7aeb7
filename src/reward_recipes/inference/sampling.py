"""Samples for many prompts: those that are stored, and the rest made now and stored one by one."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from reward_recipes.errors import UserError
from reward_recipes.inference.calls import Calls, key_of
from reward_recipes.inference.endpoint import Endpoint
from reward_recipes.inference.generator import Generator, Reply
from reward_recipes.inference.http import Refused
from reward_recipes.modeling.scores import Conversation

MOST_REFUSALS = 20
"""A model that has refused this many requests and answered none is wrongly set up."""

Work = list[tuple[Conversation, list[str]]]
"""Each prompt, with the keys of the samples that it still needs."""
Keep = Callable[[list[str], list[Reply]], None]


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
        allowed = list(missing)[: calls.allow(len(missing))]
        work: dict[str, tuple[Conversation, list[str]]] = {}
        for key in allowed:
            work.setdefault(key_of(missing[key]), (_with_system(missing[key], generator.system), []))[1].append(key)
        with tqdm(total=len(allowed), desc=name, unit=" calls", leave=False, disable=None) as progress:

            def keep(done: list[str], replies: list[Reply]) -> None:
                results = dict(zip(done, map(asdict, replies), strict=True))
                calls.put(results)
                stored.update(results)
                progress.update(len(done))

            if generator.url:
                refusals = _run_remote(generator, way, list(work.values()), keep, stored)
            else:
                refusals = _run_here(generator, list(work.values()), keep) if work else []
        if refusals and not stored:
            raise UserError(f"{generator.model} answered none of {len(refusals)} requests: {refusals[0]}")
        if refusals:
            print(
                f"{generator.model} did not answer {len(refusals)} requests. The first: {refusals[0]}", file=sys.stderr
            )
        if len(allowed) < len(missing):
            raise calls.cap_reached()

    replies = [
        Reply(**stored[key]) if key in stored else Reply(key, pending=True) if calls.dry else None for key in keys
    ]
    for key, reply in zip(keys, replies, strict=True):
        calls.count(key, key in missing, *((reply.prompt_tokens, reply.completion_tokens) if reply else ()))
    return replies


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


def _run_remote(generator: Generator, way: dict[str, Any], work: Work, keep: Keep, stored: dict[str, Any]) -> list[str]:
    """Returns the refusals. After an error or Ctrl-C, the requests in flight still finish and are stored."""
    endpoint, refusals = Endpoint(generator), []

    def run(messages: Conversation, keys: list[str]) -> None:
        try:
            for replies in endpoint.replies(messages, len(keys), way):
                keep(keys[: len(replies)], replies)
                keys = keys[len(replies) :]
        except Refused as error:
            refusals.append(str(error))

    pool = ThreadPoolExecutor(generator.concurrency)
    try:
        for future in as_completed([pool.submit(run, *each) for each in work]):
            future.result()
            if len(refusals) >= MOST_REFUSALS and not stored:
                break
    finally:
        endpoint.client.stopping.set()
        pool.shutdown(cancel_futures=True)
    return refusals


def _run_here(generator: Generator, work: Work, keep: Keep) -> list[str]:
    from reward_recipes.inference.local import LocalModel

    model = LocalModel(generator)
    encoded = [(model.encode(messages), keys) for messages, keys in work]
    rows = sorted(
        ((key, ids) for ids, keys in encoded if ids is not None for key in keys), key=lambda row: -len(row[1])
    )
    for start in range(0, len(rows), generator.concurrency):
        keys, prompts = zip(*rows[start : start + generator.concurrency], strict=True)
        keep(list(keys), model.replies(prompts, seed=int(keys[0][:8], 16)))
    too_long = f"the prompt and `max_tokens` take more than its {model.positions} positions."
    return [too_long for ids, _ in encoded if ids is None]
