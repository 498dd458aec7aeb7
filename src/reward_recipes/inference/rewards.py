"""A reward model by name: a folder, a hub id, or the address of `reward-recipes serve`."""

import gc
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from tqdm import tqdm

from reward_recipes.errors import UserError
from reward_recipes.inference.calls import Calls, key_of
from reward_recipes.inference.http import TOKEN_VARIABLE, Client, is_address
from reward_recipes.modeling.scores import Conversation, Score, Scorer, Tools

STORED_AT_ONCE = 64
CONVERSATIONS_A_REQUEST, BYTES_A_REQUEST = 64, 2**20


class RemoteScorer:
    def __init__(self, url: str) -> None:
        self.client = Client(url, TOKEN_VARIABLE, timeout=600, retries=2)
        self.info = self.client.ask("/info", None, lambda info: {key: info[key] for key in ("rewards", "limits")})
        self.client.retries = 10  # once it has been found, it is worth waiting out a restart

    def describe(self) -> dict[str, Any]:
        return dict(self.info["rewards"])

    def score_in_detail(
        self, conversations: Sequence[Conversation], tools: Sequence[Tools] | None = None
    ) -> list[Score]:
        scores: list[Score] = []
        for part in self._parts(conversations):
            body = {"conversations": conversations[part], "tools": tools and tools[part]}
            scores += self.client.ask("/score", body, partial(self._read, part.stop - part.start))
        return scores

    def _read(self, count: int, reply: Any) -> list[Score]:
        if reply["fingerprint"] != key_of(self.info["rewards"]):
            raise UserError(
                f"{self.client.url} now gives other rewards than when this run began. Serve the same model."
            )
        rows = zip(range(count), reply["rewards"], reply["tokens"], reply["truncated"], strict=True)
        return [Score(float(reward), tokens, truncated) for _, reward, tokens, truncated in rows]

    def _parts(self, conversations: Sequence[Conversation]) -> Iterator[slice]:
        most = min(CONVERSATIONS_A_REQUEST, self.info["limits"]["queue"])
        room = min(BYTES_A_REQUEST, self.info["limits"]["body_bytes"] // 2)
        start = used = 0
        for index, conversation in enumerate(conversations):
            size = len(json.dumps(conversation))
            if index > start and (index - start == most or used + size > room):
                yield slice(start, index)
                start, used = index, 0
            used += size
        if conversations:
            yield slice(start, len(conversations))


class Rewards:
    """Checked at once, and loaded only if a reward is not stored. `options` are those of `RewardModel.load`."""

    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        self.name, self.options = name, options or {}
        self.remote = RemoteScorer(name) if is_address(name) else None
        if self.remote:
            self.identity = key_of(self.remote.describe())
            return
        from reward_recipes.modeling.loading import random_head
        from reward_recipes.modeling.source import find_model

        source = find_model(name, None, self.options.get("trust_remote_code", False))
        if not source.has_head:
            raise random_head(source)
        changes = {key: value for key, value in self.options.items() if key not in ("device", "trust_remote_code")}
        self.identity = key_of(source.fingerprint(), changes)

    def load(self) -> Scorer:
        if self.remote:
            return self.remote
        from reward_recipes.modeling.reward_model import RewardModel

        gc.collect()  # the model before this one, whose layers refer to each other
        return RewardModel.load(self.name, **self.options)

    def stored(self, calls: Calls, conversations: Sequence[Conversation]) -> list[Score | None]:
        """Their scores. In a dry run, None for those that are not stored."""
        keys = [key_of("reward", self.identity, conversation) for conversation in conversations]
        found = calls.get(keys)
        missing = [(key, each) for key, each in dict(zip(keys, conversations, strict=True)).items() if key not in found]
        if missing and not calls.dry:
            scorer = self.load()
            for start in tqdm(range(0, len(missing), STORED_AT_ONCE), "Scoring", leave=False, disable=None):
                part, texts = zip(*missing[start : start + STORED_AT_ONCE], strict=True)
                results = dict(zip(part, map(asdict, scorer.score_in_detail(texts)), strict=True))
                calls.put(results)
                found |= results
        return [Score(**found[key]) if key in found else None for key in keys]
