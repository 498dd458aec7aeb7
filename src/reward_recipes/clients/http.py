"""The `openai` client, which retries and honours `Retry-After`, with its errors as messages that hold no key."""

import ipaddress
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import openai

from reward_recipes.errors import UserError

TOKEN_VARIABLE = "REWARD_RECIPES_TOKEN"
QUOTA_SECONDS = 70
"""A 429 is retried for this long at least, since many quotas are counted by the minute."""
Value = TypeVar("Value")


class Refused(UserError):
    """The server works, but has no answer to this one request."""


class Failed(UserError):
    """Either the server is down, or it fails on this one request."""


def is_address(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def check_address(url: str) -> None:
    """Refuse a malformed address without repeating it, since it may hold a secret."""
    with suppress(ValueError, httpx2.InvalidURL):
        parts = urlsplit(url)
        if is_address(url) and httpx2.URL(url).host and parts.port != 0 and not (parts.query or "@" in parts.netloc):
            return
    raise UserError("Write the address as http://HOST:PORT/PATH, with no password or query. Keys go in variables.")


def _is_out_of_credit(reply: httpx2.Response) -> bool:
    """OpenAI says so with a 429, and Anthropic with a 400."""
    return reply.status_code == 402 or any(words in reply.text for words in ("insufficient_quota", "credit balance"))


class Client:
    """It may be shared among threads. Once `stopping` is set, no further retry is scheduled."""

    def __init__(self, url: str, key_variable: str, timeout: float, retries: int) -> None:
        check_address(url)
        self.url, self.key_variable, self.key = url.rstrip("/"), key_variable, os.environ.get(key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"{key_variable} holds characters that no key has. Set it again.")
        self.stopping = threading.Event()
        omitted = ["OpenAI-Organization", "OpenAI-Project", *([] if self.key else ["Authorization"])]
        self.omitted_headers = dict.fromkeys(omitted, openai.omit)
        use_proxy = not is_loopback(urlsplit(url).hostname or "")  # a proxy cannot reach this machine's servers
        self.api = openai.OpenAI(
            base_url=url,
            api_key=self.key or "none",
            timeout=timeout,
            max_retries=retries,
            on_retry=self._cancel_if_stopping,
            http_client=httpx2.Client(trust_env=use_proxy, limits=httpx2.Limits(max_connections=None)),
        )

    def request(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Value]) -> Value:
        """POST `body`, or GET without one, and return `read(reply)`. A reply that it cannot use is asked for again."""
        send = self.api.get if body is None else partial(self.api.post, body=body)
        for _ in range(self.api.max_retries + 1):
            try:
                reply = self._within_quota(
                    partial(send, path, cast_to=bytes, options={"headers": self.omitted_headers})
                )
                return read(json.loads(reply))
            except openai.APIStatusError as error:
                raise self._status_error(path, error.response) from None
            except (openai.APIConnectionError, CancelledError) as error:
                cause = self._masked(f"{error} {error.__cause__ or ''}".strip())
                raise Failed(f"{self.url}{path} failed ({cause}). Check the server, and run again.") from None
            except Refused as error:
                failure: UserError = error
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                failure = Failed(f"{self.url}{path} gives malformed replies. Check the server, and run again.")
        raise failure

    def _within_quota(self, send: Callable[[], bytes]) -> bytes:
        deadline = time.monotonic() + (QUOTA_SECONDS if self.api.max_retries else 0)
        while True:
            try:
                return send()
            except openai.RateLimitError as error:
                asked = error.response.headers.get("Retry-After", "")
                is_hopeless = _is_out_of_credit(error.response) or (asked.isdecimal() and int(asked) > QUOTA_SECONDS)
                if is_hopeless or time.monotonic() > deadline or self.stopping.wait(QUOTA_SECONDS / 7):
                    raise

    def _status_error(self, path: str, reply: httpx2.Response) -> UserError:
        status = reply.status_code
        answer = f"{self.url}{path} gives status {status} ({self._masked(reply.text)[:300].strip() or 'no body'})"
        if _is_out_of_credit(reply):
            return UserError(f"{answer}: the account's credit is spent. Add some, and run again.")
        if status in (400, 413, 422):
            return Refused(f"{answer}: it refuses the request.")
        if status in (401, 403):  # some providers moderate prompts with a 403
            state = "holds a key that it does not take" if self.key else "is not set"
            return (Failed if status == 403 else UserError)(f"{answer}, and {self.key_variable} {state}.")
        if status == 429:
            return UserError(f"{answer}. Wait {reply.headers.get('Retry-After', 'some')} seconds, and run again.")
        if status < 500 and status not in (408, 409):
            hint = " An OpenAI-compatible address mostly ends in /v1." if "completions" in path else ""
            return UserError(f"{answer}. Check the address and the model's name.{hint}")
        return Failed(f"{answer} after {self.api.max_retries + 1} attempts. Check the server, and run again.")

    def _cancel_if_stopping(self, _: object) -> None:
        if self.stopping.is_set():
            raise CancelledError("stopped")

    def _masked(self, text: str) -> str:
        return text.replace(self.key, "[the key]") if self.key else text
