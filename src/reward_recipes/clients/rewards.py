"""A reward model by name: a folder, a hub id, or the address of `reward-recipes serve`."""

import gc
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reward_recipes.chat.messages import Conversation, ToolsList
from reward_recipes.clients.cache import CallCache, cache_key
from reward_recipes.clients.http import Client, is_address, server_token
from reward_recipes.errors import UserError
from reward_recipes.packing.budget import fill_batches
from reward_recipes.scoring.chunks import Task, make_chunks, score_chunks
from reward_recipes.scoring.protocols import (
    DEFAULT_OPTIONS,
    LoadOptions,
    Principles,
    Rubrics,
    Score,
    one_for_each,
    parse_rubrics,
)

if TYPE_CHECKING:
    from reward_recipes.scoring.reward_model import RewardModel

CONVERSATIONS_PER_REQUEST = 64
BYTES_PER_REQUEST = 2**20


class RemoteScorer:
    def __init__(self, url: str) -> None:
        self.client = Client(url, server_token, timeout=600, retries=2)
        self.client.request("/info", None, self._read_info)
        self.client.api.max_retries = 22  # once it has been found, it is worth waiting out a restart of 2 minutes

    def _read_info(self, info: Any) -> None:
        self.name: str = info["model"]
        self.limits: dict[str, int] = info["limits"]
        self.turn_markers: list[str] = info["turn_markers"]
        self.low_reward: float = info["low_reward"]
        self.fingerprint: str = info["rewards"]["fingerprint"]
        # Stored results know a model by the fingerprint of its weights, as they do a local one.
        self.description = dict(info["rewards"])
        self.description["fingerprint"] = self.description.pop("weights")

    def describe(self) -> dict[str, Any]:
        return dict(self.description)

    def score_in_detail(
        self,
        conversations: Sequence[Conversation],
        tools: ToolsList = None,
        principles: Principles = None,
        rubrics: Rubrics = None,
        row_sizes: Sequence[int] | None = None,
    ) -> list[Score]:
        parsed_rubrics = parse_rubrics(one_for_each(conversations, rubrics, "rubrics"))
        columns = {
            "conversations": conversations,
            "tools": one_for_each(conversations, tools, "tools"),
            "principles": one_for_each(conversations, principles, "principles"),
            "rubrics": [[criterion.model_dump() for criterion in rubric or ()] for rubric in parsed_rubrics],
        }
        rows = zip(*columns.values(), strict=True)
        max_bytes = min(BYTES_PER_REQUEST, self.limits["body_bytes"] // 2)
        most_criteria = max([1, *map(len, columns["rubrics"])])  # each takes a place in the server's queue
        max_rows = min(CONVERSATIONS_PER_REQUEST, max(self.limits["queue"] // most_criteria, 1))
        scores: list[Score] = []
        for batch in fill_batches(rows, lambda row: len(json.dumps(row)), max_bytes, max_rows):
            body = {name: [row[place] for row in batch] for place, name in enumerate(columns)}
            scores += self.client.request("/score", body, self._read_scores)
        return scores

    def _read_scores(self, reply: Any) -> list[Score]:
        if reply["fingerprint"] != self.fingerprint:
            raise UserError(f"{self.client.url} gives other rewards than when this run began. Serve the same model.")
        names = ("rewards", "tokens", "truncated", "attributes", "losses", "criteria")
        rows = zip(*(reply[name] for name in names), strict=True)
        return [Score(float(reward), *details) for reward, *details in rows]


def load_reward_model(name: str | Path, options: LoadOptions = DEFAULT_OPTIONS) -> "RewardModel | RemoteScorer":
    """Load a model that gives a reward for one response: a folder, a hub id, or the address of a server."""
    if is_address(str(name)):
        options.refuse("has no effect on a server, which has loaded its model already. Give it to `serve`.")
        return RemoteScorer(str(name))
    from reward_recipes.scoring.reward_model import RewardModel

    gc.collect()  # the model before this one, whose layers refer to each other
    return RewardModel(name, options)


class Rewards:
    """A reward model that is checked at once, and loaded only if a reward is not stored. A server ignores `options`."""

    def __init__(self, name: str, options: LoadOptions = DEFAULT_OPTIONS) -> None:
        self.name = name
        self.options = options
        self.remote = RemoteScorer(name) if is_address(name) else None
        if self.remote:
            self.identity = cache_key(self.remote.describe())
            return
        from reward_recipes.models.foreign import find_reward_model

        self.source = find_reward_model(name, options.trust_remote_code, options.reward_logit, options.principle)
        changes = replace(options, device="auto", trust_remote_code=False).changed()
        self.identity = cache_key(self.source.fingerprint(), changes)

    def load(self) -> "RewardModel | RemoteScorer":
        return self.remote or load_reward_model(self.name, self.options)

    def cached_scores(self, cache: CallCache, conversations: Sequence[Conversation]) -> list[Score | None]:
        """Score the conversations that are not cached, and return all. A dry run returns None for those."""
        identity = self._identity_in(cache)
        keys = [cache_key("reward", identity, conversation) for conversation in conversations]
        cached = cache.get(keys)
        if not self.remote and not self.options.max_length:
            # Releases up to 51d7d28 cut at 4,096 tokens by default, and those rewards are not of the whole text.
            keys = [cache_key(key, "whole") if cached.get(key, {}).get("truncated") else key for key in keys]
            cached = cache.get(keys)
        missing = {key: Task(key, [conversations[n]]) for n, key in enumerate(keys) if key not in cached}
        if missing and not cache.dry:
            total = sum(task.characters for task in missing.values())
            for scores in score_chunks(self.load(), make_chunks(missing.values()), total):
                cache.put({key: asdict(score) for key, (score,) in scores.items()})
            cached |= cache.get(missing)
        return [Score(**cached[key]) if key in cached else None for key in keys]

    def _identity_in(self, cache: CallCache) -> str:
        """Return its identity, extended by whatever has changed since the cache first saw these weights."""
        if self.remote:
            return self.identity
        identity = self.identity
        for name, now in (("settings", self.source.settings_hash()), ("files", self.source.stamp())):
            key = cache_key(name, self.identity)
            if not cache.dry:
                cache.put({key: now})  # only the first value is kept
            if cache.get([key]).get(key, now) != now:
                identity = cache_key(identity, now)
        return identity
