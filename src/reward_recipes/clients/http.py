"""The `openai` client, which retries and honours `Retry-After`, and which hosts it may send which key."""

import ipaddress
import json
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import openai

from reward_recipes.errors import UserError

TOKEN_VARIABLE, TOKEN_HOSTS_VARIABLE = "REWARD_RECIPES_TOKEN", "REWARD_RECIPES_TOKEN_HOSTS"
OPENAI_VARIABLE = "OPENAI_API_KEY"
QUOTA_PAUSE_SECONDS = 12
"""The pause after a 429 that names none. Many quotas are counted by the minute, which six retries then outlast."""
_UNUSABLE = 599  # our own status for a 200 whose body is of no use
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
Value = TypeVar("Value")


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)  # empty if nothing is to be sent
    advice: str  # for when the server does not let us in


def endpoint_key(url: str, variable: str | None) -> Key:
    """Return the key in the variable that the user named for this endpoint. Only OpenAI's own address has a default."""
    if variable:
        return _read(variable)
    address = urlsplit(url)
    if address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com"):
        return _read(OPENAI_VARIABLE)
    return Key("", "No key was sent. Name the variable that holds this server's key in `api_key_env` (--api-key-env).")


def server_token(url: str) -> Key:
    """Return the token for `reward-recipes serve`, if that is on this machine or on a host that the user has listed."""
    host = urlsplit(url).hostname or ""
    listed = os.environ.get(TOKEN_HOSTS_VARIABLE, "").lower().replace(",", " ").split()
    if is_loopback(host) or host in (socket.gethostname().lower(), *listed):
        return _read(TOKEN_VARIABLE)
    hosts = ",".join([*listed, host])
    return Key("", f"To send {TOKEN_VARIABLE} to another machine, run `export {TOKEN_HOSTS_VARIABLE}={hosts}`.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read(variable: str) -> Key:
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UserError(f"{variable} holds characters that no key has. Set it again.")
    return Key(secret, f"{variable} holds a key that it does not take." if secret else f"{variable} is not set.")


class Refused(UserError):
    """The server works, but has no answer to this one request."""


class Failed(UserError):
    """Either the server is down, or it fails on this one request."""


def is_address(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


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

    def __init__(
        self,
        url: str,
        key_for: Callable[[str], Key],
        timeout: float,
        retries: int,
        check: Callable[[Any], object] = dict,
    ) -> None:
        """A reply is asked for again if `check` raises on its JSON."""
        check_address(url)
        self.url = url.rstrip("/")
        self.key = key_for(url)
        self.check = check
        self.stopping = threading.Event()
        self.api = openai.OpenAI(
            base_url=url,
            api_key="unused",
            timeout=timeout,
            max_retries=retries,
            on_retry=self._cancel_if_stopping,
            http_client=httpx2.Client(
                trust_env=not is_loopback(urlsplit(url).hostname or ""),  # a proxy cannot reach this machine's servers
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [self._guide_retries]},
            ),
        )
        # The library adds headers from the OPENAI_* variables, and those may hold secrets that are for another host.
        self.headers: dict[str, Any] = dict.fromkeys(self.api.default_headers, openai.omit)
        self.headers |= {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": "reward-recipes",
        }
        self.headers["Authorization"] = f"Bearer {self.key.secret}" if self.key.secret else openai.omit

    def request(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Value]) -> Value:
        """POST `body`, or GET without one, and return `read(reply)`."""
        content = self._send(path, body)
        try:
            return read(json.loads(content))
        except _MALFORMED:
            raise Failed(f"{self.url}{path} gives malformed replies. Check the server, and run again.") from None

    def _send(self, path: str, body: dict[str, Any] | None) -> bytes:
        send = self.api.get if body is None else partial(self.api.post, body=body)
        try:
            return send(path, cast_to=bytes, options={"headers": self.headers})
        except openai.APIStatusError as error:
            if error.status_code == _UNUSABLE:
                return error.response.content  # reading it will say what is wrong with it
            raise self._status_error(path, error.response) from None
        except (openai.APIConnectionError, CancelledError) as error:
            cause = self._masked(f"{error} {error.__cause__ or ''}".strip())
            raise Failed(f"{self.url}{path} failed ({cause}). Check the server, and run again.") from None

    def _guide_retries(self, reply: httpx2.Response) -> None:
        """Tell the `openai` client what to retry and when, through the status and the headers that it reads."""
        reply.read()
        if reply.is_success:
            try:
                self.check(json.loads(reply.content))
            except (*_MALFORMED, Refused):
                reply.status_code = _UNUSABLE
                reply.headers["Retry-After"] = "0.05"
        elif _is_out_of_credit(reply):
            reply.headers["x-should-retry"] = "false"
        elif reply.status_code == 429:
            reply.headers.setdefault("Retry-After", str(QUOTA_PAUSE_SECONDS))

    def _status_error(self, path: str, reply: httpx2.Response) -> UserError:
        status = reply.status_code
        answer = f"{self.url}{path} gives status {status} ({self._masked(reply.text)[:300].strip() or 'no body'})"
        if _is_out_of_credit(reply):
            return UserError(f"{answer}: the account's credit is spent. Add some, and run again.")
        if status in (400, 413, 422):
            return Refused(f"{answer}: it refuses the request.")
        if status == 401:
            return UserError(f"{answer}. {self.key.advice}")
        if status == 403:  # some providers moderate single prompts with it
            return Failed(f"{answer}. {self.key.advice}")
        if status == 429:
            return UserError(f"{answer}. Wait {reply.headers['Retry-After']} seconds, and run again.")
        if status < 500 and status not in (408, 409):
            hint = " An OpenAI-compatible address mostly ends in /v1." if "completions" in path else ""
            return UserError(f"{answer}. Check the address and the model's name.{hint}")
        return Failed(f"{answer} after {self.api.max_retries + 1} attempts. Check the server, and run again.")

    def _cancel_if_stopping(self, _: object) -> None:
        if self.stopping.is_set():
            raise CancelledError("stopped")

    def _masked(self, text: str) -> str:
        return text.replace(self.key.secret, "[the key]") if self.key.secret else text
