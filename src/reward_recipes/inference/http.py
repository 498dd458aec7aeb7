"""The one HTTP client: JSON in and out, with time-outs, retries and a key that is never written out."""

import ipaddress
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2

from reward_recipes.errors import UserError

TOKEN_VARIABLE = "REWARD_RECIPES_TOKEN"
LARGEST_REPLY = 2**26
FIRST_PAUSE, LONGEST_PAUSE, LONGEST_RETRY_AFTER = 0.5, 30.0, 600.0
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
    """The address itself is not repeated, since it may hold a secret."""
    with suppress(ValueError, httpx2.InvalidURL):
        parts = urlsplit(url)
        if is_address(url) and httpx2.URL(url).host and parts.port != 0 and not (parts.query or "@" in parts.netloc):
            return
    raise UserError(
        "Write the address as http://HOST:PORT/PATH, with no password or query. Keys go in the environment."
    )


class Client:
    """May be shared among threads. Setting `stopping` ends every wait for a retry."""

    def __init__(self, url: str, key_variable: str, timeout: float, retries: int) -> None:
        check_address(url)
        self.url, self.key_variable, self.timeout, self.retries = url.rstrip("/"), key_variable, timeout, retries
        self.key = os.environ.get(key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"{key_variable} holds characters that no key has. Set it again.")
        self.stopping = threading.Event()
        self.http = httpx2.Client(
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            timeout=timeout,
            limits=httpx2.Limits(max_connections=None),
            trust_env=not is_loopback(urlsplit(url).hostname or ""),  # a proxy cannot reach this machine's servers
        )

    def ask(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Value]) -> Value:
        """POST `body`, or without one GET. A reply that `read` fails on, or finds `Refused`, is asked for again."""
        for attempt in range(self.retries + 1):
            kind: type[UserError] = Failed
            pause = min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE) * random.uniform(0.75, 1.25)
            try:
                reply = self._exchange(path, body)
            except httpx2.HTTPError as error:
                cause = f"no reply within {self.timeout:g} s" if isinstance(error, httpx2.TimeoutException) else error
            else:
                cause = f"status {reply.status_code}: {self._masked(reply.text)[:300].strip() or 'no body'}"
                self._check_worth_retrying(reply.status_code, path, cause)
                kind = UserError if reply.status_code == 429 else kind
                try:
                    if reply.is_success:
                        return read(reply.json())
                except Refused as error:
                    kind, cause = Refused, str(error)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    cause = f"a malformed reply, with {cause}"
                pause = max(pause, _retry_after(reply))
            if pause > LONGEST_RETRY_AFTER:
                raise UserError(f"{self.url} asks for a wait of {pause:.0f} s ({cause}). Run the command again then.")
            if attempt == self.retries or self.stopping.wait(pause):
                break
        tries = f"{attempt + 1} attempt{'s' * bool(attempt)}"
        raise kind(f"{self.url}{path} failed in {tries} ({self._masked(str(cause))}). Check the server, and run again.")

    def _exchange(self, path: str, body: dict[str, Any] | None) -> httpx2.Response:
        deadline, content = time.monotonic() + self.timeout, bytearray()
        with self.http.stream("GET" if body is None else "POST", self.url + path, json=body) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > LARGEST_REPLY:
                    raise UserError(f"{self.url}{path} sends more than {LARGEST_REPLY >> 20} MiB. Check the address.")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the reply trickles")
        wait = {"Retry-After": reply.headers.get("Retry-After", "0")}
        return httpx2.Response(reply.status_code, headers=wait, content=bytes(content))

    def _check_worth_retrying(self, status: int, path: str, cause: str) -> None:
        if status in (400, 413, 422):
            raise Refused(f"{self.url}{path} refuses the request ({cause}).")
        if status in (401, 403):
            state = "holds a key that it does not take" if self.key else "is not set"
            kind = Failed if status == 403 else UserError  # some providers moderate prompts with a 403
            raise kind(f"{self.url} wants a key ({cause}), and {self.key_variable} {state}.")
        if 300 <= status < 500 and status not in (408, 409, 425, 429):
            hint = " An OpenAI-compatible address mostly ends in /v1." * ("completions" in path)
            raise UserError(f"{self.url}{path} gives {cause}. Check the address and the model's name.{hint}")

    def _masked(self, text: str) -> str:
        return text.replace(self.key, "[the key]") if self.key else text


def _retry_after(reply: httpx2.Response) -> float:
    """Seconds, given as a number or a date."""
    value = reply.headers["Retry-After"]
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
