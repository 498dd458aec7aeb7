"""What the scoring server and the labelling page share: where they listen, whom they answer, and how much they read."""

import base64
import hmac
import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from reward_recipes.clients.http import TOKEN_VARIABLE, is_loopback
from reward_recipes.errors import UserError, describe_validation_error

SHORTEST_TOKEN = 16
SHUTDOWN_SECONDS = 10  # for the requests under way, since a stalled upload would never end
Body = TypeVar("Body", bound=BaseModel)


def token_for(host: str, other_fix: str = "") -> str | None:
    """Return the token that clients must send. Only a server on loopback may have none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    make = f"`export {TOKEN_VARIABLE}=$(openssl rand -hex 16)`"
    if token and not (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE} should have {SHORTEST_TOKEN} or more ASCII characters. Run {make}.")
    if not token and not is_loopback(host):
        raise UserError(f"Other machines can reach {host or 'this port'}, so it needs a token. Run {make}{other_fix}.")
    return token or None


def guarded_app(host: str, token: str | None, public: Collection[str], max_body_size: int) -> FastAPI:
    """Return an app that refuses other sites' pages, and whoever lacks `token`. `public` paths hold no data."""

    async def admit(request: Request) -> None:
        if request.url.path in public:
            return
        headers = request.headers
        asked_host = headers.get("host", "")
        site = headers.get("sec-fetch-site")
        origin = headers.get("origin", asked_host).rpartition("://")[2]
        if site not in ("same-origin", "none") and (site or origin != asked_host):
            raise HTTPException(403, "Requests from another site's page are refused.")
        if token and not hmac.compare_digest(_offered(headers.get("authorization", "")), token.encode()):
            raise HTTPException(401, "Send the token as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        # Another site can point a name of its own at 127.0.0.1, and its pages then count as ours.
        if not token and is_loopback(host) and not _names_loopback(asked_host):
            raise HTTPException(403, f"Ask for localhost or 127.0.0.1. Behind a proxy, set {TOKEN_VARIABLE}.")

    # FastAPI's documentation pages are off, since they load scripts from the network.
    app = FastAPI(dependencies=[Depends(admit)], openapi_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_size)
    return app


async def read_body(request: Request, shape: type[Body]) -> Body:
    """Return the body as a `shape`, whatever its content type, or answer 422 with the field's name."""
    try:
        return shape.model_validate_json((await request.body()).decode("utf-8-sig"))
    except (ClientDisconnect, UnicodeDecodeError):
        raise HTTPException(422, "`body`: it is incomplete, or is not UTF-8.") from None
    except ValidationError as error:
        details = [detail | {"loc": detail["loc"] or ("body",)} for detail in error.errors(include_input=False)[:3]]
        raise HTTPException(422, " ".join(map(describe_validation_error, details))) from None


def reserve(host: str, port: int) -> socket.socket:
    """Bind the port at once, so that one in use is found before a model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    return listener


def run(app: FastAPI, listener: socket.socket, announcement: str) -> None:
    """Serve until Ctrl-C or SIGTERM, then finish the requests under way. `announcement` holds `{url}`."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(2048)
    except OSError:
        raise UserError(f"Another server has taken port {port} meanwhile. Choose another --port.") from None
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    print(announcement.replace("{url}", f"http://{host}:{port}"), flush=True)
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _offered(authorization: str) -> bytes:
    """Return the bearer token, or the password of http://x:TOKEN@host, for clients that take only an address."""
    scheme, _, value = authorization.partition(" ")
    with suppress(ValueError):
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.strip().encode()
    return b""


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False
