"""The keys under which releases up to 51d7d28 stored model calls, so that none of those is made again.

They leave out the server's address and a local model's template, and hold defaults that were never sent. So a
stored call is handed only to the generator that made it, as far as the store can show which that was.
"""

from collections.abc import Callable, Iterable
from typing import Any

from reward_recipes.storage.hashing import json_hash

Json = dict[str, Any]
Get = Callable[[Iterable[str]], Json]
_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "max_tokens": 1024}


def released_identity(identity: Json) -> Json:
    """Return what those releases made of a generator's identity."""
    kept = {key: value for key, value in identity.items() if key not in ("url", "template")}
    return _DEFAULTS | kept


def released_sampling_params(get: Get, identity: Json) -> Json | None:
    """Return the fields that were found to make this server sample. That record alone is keyed by the address."""
    spellings = (identity["url"], identity["url"] + "/")
    stored = get(json_hash(("way to sample", url, identity["model"], identity["extra"]), 32) for url in spellings)
    return next(iter(stored.values()), None)


def released_replies(get: Get, name: str, identity: Json, requests: dict[str, tuple[Any, int]]) -> Json:
    """Return the entries to add to the store: the replies to `requests` under today's keys, and a claim to them.

    The check that a server samples shows its address. Other calls go to the first generator that asks.
    """
    released = released_identity(identity)
    is_greedy = not released["temperature"]
    claim = {json_hash(("claimed by", name, released), 32): json_hash(identity)}
    if get(claim) not in ({}, claim):
        return {}
    if "url" in identity and not is_greedy and released_sampling_params(get, identity) is None:
        return {}
    released_keys = {
        key: json_hash(([name, released], messages, 0 if is_greedy else number), 32)
        for key, (messages, number) in requests.items()
    }
    stored = get(released_keys.values())
    replies = {key: stored[released_key] for key, released_key in released_keys.items() if released_key in stored}
    return replies | claim if replies else {}
