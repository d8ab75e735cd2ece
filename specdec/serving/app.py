"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from specdec.engine import Request
from specdec.errors import SpecdecError
from specdec.kernels import claim_stream
from specdec.serving.bodies import Body, ChatBody, CompletionBody, StreamOptions
from specdec.serving.errors import Refusal, error_body, error_response
from specdec.serving.guard import read_body
from specdec.serving.metrics import Metrics
from specdec.serving.replies import ChatReply, CompletionReply, Json, Reply
from specdec.serving.worker import Event, Job, Worker
from specdec.target import Target

ROUTES = "/v1/chat/completions, /v1/completions, /v1/models, /health or /metrics"


class Routes:
    """`defaults` has the settings of a request that names none."""

    def __init__(self, target: Target, defaults: Request, worker: Worker, metrics: Metrics) -> None:
        self._target, self._defaults = target, defaults
        self._worker, self._metrics, self._started = worker, metrics, int(time.time())
        # Texts and images are read apart, so that a slow vision tower holds up no text.
        self._for_text = ThreadPoolExecutor(2)
        self._for_images = ThreadPoolExecutor(1, initializer=claim_stream)
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/v1/chat/completions", self.chat, ["POST"])
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/health", self.health)
        app.add_route("/metrics", self.metrics)
        for kind in (SpecdecError, HTTPException, Exception):
            app.add_exception_handler(kind, _explain)
        return app

    async def health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(
            generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def models(self, http: HttpRequest) -> Response:
        name, length = self._target.name, self._target.context_length
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "specdec"}
        return _json({"object": "list", "data": [model | {"root": name, "max_model_len": length}]})

    async def chat(self, http: HttpRequest) -> Response:
        return await self._answer(http, ChatBody, ChatReply)

    async def completions(self, http: HttpRequest) -> Response:
        return await self._answer(http, CompletionBody, CompletionReply)

    async def _answer(
        self, http: HttpRequest, kind: type[Body], make_reply: Callable[..., Reply]
    ) -> Response:
        arrival, in_thread = time.perf_counter(), asyncio.get_running_loop().run_in_executor
        body = await in_thread(self._for_text, kind.parse, await read_body(http))
        if body.model not in (None, name := self._target.name, PurePath(name).name):
            raise Refusal(404, f"This server has only the model {name}. Name that.", "model")
        has_images = isinstance(body, ChatBody) and body.has_images
        pool = self._for_images if has_images else self._for_text
        reply = await in_thread(pool, make_reply, body, self._target, self._defaults)
        choices = await self._submit(http, reply, arrival)
        if body.stream:
            events = _events(reply, choices, body.stream_options)
            return StreamingResponse(events, media_type="text/event-stream")
        whole = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
        return _json(reply.body(whole, with_usage=True))

    async def _submit(self, http: HttpRequest, reply: Reply, arrival: float) -> AsyncIterator[Json]:
        """Returns once the engine has taken it, so that a refusal still gets its status."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._worker.submit(job := Job(reply.id, reply.requests, reply.streams, deliver, arrival))
        self._watchers.add(watcher := asyncio.create_task(self._cancel_once_gone(http, job)))
        watcher.add_done_callback(self._watchers.discard)
        if isinstance(error := await events.get(), BaseException):
            raise error
        return _choices(reply, events)

    async def _cancel_once_gone(self, http: HttpRequest, job: Job) -> None:
        """After the body, the next message comes when the client leaves or the response ends."""
        try:
            await http.receive()
        finally:
            self._worker.cancel(job)


async def _choices(reply: Reply, events: asyncio.Queue[Event]) -> AsyncIterator[Json]:
    unfinished = sum(request.n for request in reply.requests)
    while unfinished:
        if not isinstance(event := await events.get(), tuple):
            raise event or AssertionError("A job is taken only once.")
        choice = reply.choice(*event)
        unfinished -= choice["finish_reason"] is not None
        yield choice


async def _events(
    reply: Reply, choices: AsyncIterator[Json], options: StreamOptions
) -> AsyncIterator[str]:
    try:
        async for choice in choices:
            yield _event(reply.body([choice], options.continuous_usage_stats))
        if options.include_usage:
            yield _event(reply.body([], with_usage=True))
    except Exception as error:  # the status has been sent
        yield _event(error_body(error))
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    """In ASCII, since some clients split lines at Unicode's separators too."""
    return f"data: {json.dumps(data)}\n\n"


def _json(data: Any) -> Response:
    return Response(json.dumps(data), media_type="application/json")


async def _explain(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}. Use {ROUTES}.")
    return error_response(error)
