"""Who may ask, and for how much. It is all settled before a request's body is parsed."""

import asyncio
import re
import secrets
from collections.abc import Collection
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from specdec.serving.errors import Refusal, error_response

MAX_BODY_BYTES = 16 << 20
CLIENT_SECONDS = 60  # to send its headers, to send its body, or to read what it was sent
KEY_VARIABLE = "SPECDEC_API_KEY"


class Guard:
    """Middleware that refuses strangers, and requests past the queue's end.

    Args:
        hosts: that a Host header may name, or None for any. On a loopback address, a web page could
            otherwise reach the server by pointing its own name there. A page has no key, so with
            one the header is free.
        max_requests: in the batch and the queue together.
    """

    def __init__(
        self, app: ASGIApp, hosts: Collection[str] | None, key: str | None, max_requests: int
    ) -> None:
        self._app, self._hosts, self._key, self._free = app, hosts, key, max_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        places = int(scope["method"] == "POST")
        try:
            self._check_caller(Headers(scope=scope), scope["path"])
            if places > self._free:
                raise Refusal(429, "The queue is full. Try again later, or raise serve.queue.")
        except Refusal as refusal:
            return await error_response(refusal)(scope, receive, send)
        self._free -= places
        try:
            await self._app(scope, receive, send)
        finally:
            self._free += places

    def _check_caller(self, headers: Headers, path: str) -> None:
        if self._key is None:
            host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
            if self._hosts is not None and host not in self._hosts:
                raise Refusal(
                    400,
                    "The Host header names another machine. Connect to localhost, or start the "
                    f"server with a key in {KEY_VARIABLE}.",
                )
        elif path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.encode(), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise Refusal(401, "The API key is wrong. Send it as Authorization: Bearer KEY.")


class Connection(H11Protocol):
    """Drops a client that stalls. uvicorn would wait for ever, with its place and its reply."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses it
        self._restart_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        awaits_request = self.cycle is None or self.cycle.response_complete
        if awaits_request or self.flow.write_paused:
            self.transport.abort()


async def read_body(request: Request) -> bytearray:
    """Only of JSON, which a browser sends to another site only if CORS headers allow that."""
    if not re.match(r"application/json\s*(;|$)", request.headers.get("content-type", ""), re.I):
        raise Refusal(415, "The body must be JSON. Send Content-Type: application/json.")
    too_large = Refusal(413, f"The body is over {MAX_BODY_BYTES >> 20} MB. Make it smaller.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body took over {CLIENT_SECONDS} s. Send it again.") from None
    return body
