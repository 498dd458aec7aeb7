"""A client for `reward-recipes serve` that needs only Python's standard library. Copy it into any environment.

    client = RewardClient("http://127.0.0.1:5000")
    rewards = client.score(conversations)             # or: await client.score_async(conversations)

A response that the reward model cannot read completely gets a low reward. A failed request raises `RewardError`, and
never becomes a reward. For verl, name this file as `reward.custom_reward_function.path`.
"""

import asyncio
import http.client
import json
import math
import os
import socket
import time
import zlib
from collections.abc import Sequence
from typing import Any, Optional
from urllib.parse import urlsplit

DEFAULT_URL = "http://127.0.0.1:5000"
CONVERSATIONS_PER_REQUEST = 64
LONGEST_PAUSE_SECONDS = 30
Conversations = Sequence[Sequence[dict[str, Any]]]


class RewardError(RuntimeError):
    """The server gave no reward. `status` is the HTTP status of its last answer, if there was one."""

    def __init__(self, message: str, status: Optional[int] = None) -> None:
        super().__init__(message)
        self.status = status


class RewardClient:
    """It keeps no connection, so it can be pickled, and shared among threads.

    Args:
        url: The server's address, or those of several replicas, separated by commas. A prompt always goes to the same
            replica, which has it in its prefix cache.
        token: By default REWARD_RECIPES_TOKEN, for this machine and the hosts in REWARD_RECIPES_TOKEN_HOSTS.
        timeout: Seconds to wait for the answer to one request.
        retries: Further tries after a 429, a 5xx or a lost connection. Ten outlast a restart of two minutes.
    """

    def __init__(self, url: str = DEFAULT_URL, token: Optional[str] = None, timeout: float = 600, retries: int = 10):
        self.urls = [each.strip().rstrip("/") for each in url.split(",")]
        for address in map(urlsplit, self.urls):
            if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc:
                raise ValueError("Write each address as http://HOST:PORT, and give a token as `token`.")
        self.token = token
        self.timeout = timeout
        self.retries = retries

    def score(self, conversations: Conversations, **columns: Optional[Sequence[Any]]) -> list[float]:
        """Return the reward of each conversation: a list of messages that ends with the response.

        `columns` are `tools`, `principles` or `rubrics`, each with an entry for every conversation.
        """
        fields = {name: values for name, values in columns.items() if values is not None}
        for name, values in fields.items():
            if len(values) != len(conversations):
                raise ValueError(f"`{name}` should have an entry for each of the {len(conversations)} conversations.")
        fields["conversations"] = conversations
        by_replica: dict[str, list[int]] = {}
        for index, conversation in enumerate(conversations):
            by_replica.setdefault(self._replica_for(conversation), []).append(index)
        rewards: dict[int, float] = {}
        for url, indices in by_replica.items():
            for start in range(0, len(indices), CONVERSATIONS_PER_REQUEST):
                rewards.update(self._score_batch(url, fields, indices[start : start + CONVERSATIONS_PER_REQUEST]))
        return [rewards[index] for index in range(len(conversations))]

    async def score_async(self, conversations: Conversations, **columns: Optional[Sequence[Any]]) -> list[float]:
        """Do what `score` does, without holding up the event loop."""
        return await asyncio.to_thread(self.score, conversations, **columns)

    def _replica_for(self, conversation: Sequence[dict[str, Any]]) -> str:
        question = next((message.get("content") for message in conversation if message.get("role") == "user"), None)
        return self.urls[zlib.crc32(ascii(question).encode()) % len(self.urls)]

    def _score_batch(self, url: str, fields: dict[str, Sequence[Any]], indices: list[int]) -> dict[int, float]:
        body = {name: [values[index] for index in indices] for name, values in fields.items()}
        try:
            content = self._post_with_retries(url, json.dumps(body, default=_plain).encode())
        except RewardError as error:
            if error.status != 413 or len(indices) == 1:
                raise
            middle = len(indices) // 2
            return self._score_batch(url, fields, indices[:middle]) | self._score_batch(url, fields, indices[middle:])
        try:
            rewards = json.loads(content)["penalized_rewards"]
            if len(rewards) == len(indices) and all(map(math.isfinite, rewards)):
                return {index: float(rewards[place]) for place, index in enumerate(indices)}
        except (ValueError, LookupError, TypeError):
            pass
        raise RewardError(f"{url}/score gave no reward for each conversation, but {content[:200]!r}.")

    def _post_with_retries(self, url: str, body: bytes) -> bytes:
        attempt = 0
        while True:
            try:
                status, content = self._post(url, body)
            except (OSError, http.client.HTTPException) as cause:
                error = RewardError(f"{url}/score failed: {cause!r}. Is `reward-recipes serve` running there?")
            else:
                if status == 200:
                    return content
                error = RewardError(f"{url}/score gave status {status}: {content[:500]!r}", status)
            is_transient = error.status is None or error.status == 429 or error.status >= 500
            if not is_transient or attempt >= self.retries:
                raise error
            time.sleep(min(0.5 * 2**attempt, LONGEST_PAUSE_SECONDS))
            attempt += 1

    def _post(self, url: str, body: bytes) -> tuple[int, bytes]:
        """`http.client` follows no redirect and uses no proxy, so the token goes to this host alone."""
        address = urlsplit(url)
        headers = {"Content-Type": "application/json"}
        if token := self.token or _token_for(str(address.hostname)):
            headers["Authorization"] = f"Bearer {token}"
        connect = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        connection = connect(address.netloc, timeout=self.timeout)
        try:
            connection.request("POST", f"{address.path}/score", body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Optional[dict[str, Any]] = None,
    url: str = DEFAULT_URL,
    **others: Any,
) -> float:
    """verl's custom reward function. Its `reward_kwargs` may hold `url`, `token`, `timeout` and `retries`.

    verl does not always pass the prompt, so the data set's `extra_info` should hold a copy of it, as `prompt`.
    It may also hold `tools`, a `principle` or a `rubric`.
    """
    row = extra_info or {}
    prompt = row.get("raw_prompt", row.get("prompt"))
    if prompt is None:
        raise RewardError("A reward needs the prompt. Copy each row's `prompt` into its `extra_info`, under that name.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    conversation = [*messages, {"role": "assistant", "content": solution_str}]
    settings = {name: others[name] for name in ("token", "timeout", "retries") if name in others}
    columns = {"tools": [row.get("tools")], "principles": [row.get("principle")], "rubrics": [row.get("rubric")]}
    return RewardClient(url, **settings).score([conversation], **columns)[0]


async def compute_score_async(*arguments: Any, **keywords: Any) -> float:
    """Do what `compute_score` does, without holding up the event loop."""
    return await asyncio.to_thread(compute_score, *arguments, **keywords)


def _token_for(host: str) -> str:
    listed = os.environ.get("REWARD_RECIPES_TOKEN_HOSTS", "").lower().replace(",", " ").split()
    is_trusted = host in ("localhost", "127.0.0.1", "::1", socket.gethostname().lower(), *listed)
    return os.environ.get("REWARD_RECIPES_TOKEN", "").strip() if is_trusted else ""


def _plain(value: Any) -> Any:
    """Data sets that were read from Parquet hold NumPy's arrays and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")
    return value.tolist()
