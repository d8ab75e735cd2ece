"""The routes."""

import asyncio
import io
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar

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
from specdec.serving.privacy import prefix_scope, public_name
from specdec.serving.replies import ChatReply, CompletionReply, Json, Reply
from specdec.serving.worker import STOPPING, Event, Job, Worker
from specdec.target import Target

ROUTES = "/v1/chat/completions, /v1/completions, /v1/models, /health or /metrics"
KEEP_ALIVE_SECONDS = 10
KEEP_ALIVE = ": keep-alive\n\n"  # a comment, which clients pass over

Choices = AsyncIterator[Json | None]  # None for each wait of KEEP_ALIVE_SECONDS
Result = TypeVar("Result")


class Routes:
    """`defaults` has the settings of a request that names none."""

    def __init__(self, target: Target, defaults: Request, worker: Worker, metrics: Metrics) -> None:
        self._target, self._defaults, self._name = target, defaults, public_name(target.name)
        self._worker, self._metrics, self._started = worker, metrics, int(time.time())
        # Texts and images are read apart, so that a slow vision tower holds up no text.
        self._for_text = ThreadPoolExecutor(2)
        self._for_images = ThreadPoolExecutor(1, initializer=claim_stream)
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds them only weakly

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/v1/chat/completions", self.chat, ["POST"])
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/v1/models/{name:path}", self.model)
        app.add_route("/health", self.health)
        app.add_route("/metrics", self.metrics)
        for kind in (SpecdecError, HTTPException, Exception):
            app.add_exception_handler(kind, self._explain)
        return app

    async def health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(
            generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def models(self, http: HttpRequest) -> Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, http: HttpRequest) -> Response:
        self._check_model(http.path_params["name"])
        return _json(self._model_card())

    async def chat(self, http: HttpRequest) -> Response:
        return await self._answer(http, ChatBody, ChatReply)

    async def completions(self, http: HttpRequest) -> Response:
        return await self._answer(http, CompletionBody, CompletionReply)

    def _model_card(self) -> Json:
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "specdec",
            "root": self._name,
            "max_model_len": self._target.context_length,
        }

    def _check_model(self, asked: str | None) -> None:
        name = self._target.name
        if asked not in (None, self._name, name, PurePath(name).name):
            raise Refusal(404, f"This server has only the model {self._name}. Name that.", "model")

    async def _answer(
        self, http: HttpRequest, kind: type[Body], make_reply: Callable[..., Reply]
    ) -> Response:
        arrival = time.perf_counter()
        in_thread = asyncio.get_running_loop().run_in_executor
        body = await in_thread(self._for_text, kind.parse, await read_body(http))
        self._check_model(body.model)
        has_images = isinstance(body, ChatBody) and body.image_urls
        pool = self._for_images if has_images else self._for_text
        defaults = replace(self._defaults, prefix_scope=prefix_scope(http, body.identity))

        async def start() -> tuple[Reply, Choices]:
            try:
                reply = await in_thread(pool, make_reply, body, self._target, defaults)
            except asyncio.CancelledError:
                if body.stream:  # its client has left
                    raise
                raise Refusal(503, STOPPING) from None
            return reply, await self._submit(http, reply, arrival)

        if not body.stream:
            reply, choices = await start()
            whole = [choice async for choice in choices if choice is not None]
            whole.sort(key=lambda choice: choice["index"])
            return await asyncio.to_thread(_json, reply.body(whole, with_usage=True))
        starting = self._spawn(start())
        if await _is_done_soon(starting):
            starting.result()  # so that a refusal gets its status
        events = self._events(starting, body.stream_options)
        return StreamingResponse(events, media_type="text/event-stream")

    async def _events(
        self, starting: asyncio.Task[tuple[Reply, Choices]], options: StreamOptions
    ) -> AsyncIterator[str]:
        try:
            while not starting.done():  # a vision tower may take minutes
                yield KEEP_ALIVE
                await _is_done_soon(starting)
            reply, choices = starting.result()
            async for choice in choices:
                if choice is None:
                    yield KEEP_ALIVE
                else:
                    yield _event(reply.body([choice], options.continuous_usage_stats))
            if options.include_usage:
                yield _event(reply.body([], with_usage=True))
        except Exception as error:  # the status has been sent
            yield _event(error_body(error, self._target.name))
        finally:
            starting.cancel()
        yield "data: [DONE]\n\n"

    async def _submit(self, http: HttpRequest, reply: Reply, arrival: float) -> Choices:
        """Returns once the engine has taken it, so that a refusal still gets its status."""
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        job = Job(reply.id, reply.requests, reply.streams, deliver, arrival)
        self._worker.submit(job)
        self._spawn(self._cancel_once_gone(http, job))
        if isinstance(error := await events.get(), BaseException):
            raise error
        return _choices(reply, events)

    async def _cancel_once_gone(self, http: HttpRequest, job: Job) -> None:
        """After the body, the next message comes when the client leaves or the response ends."""
        try:
            await http.receive()
        finally:
            self._worker.cancel(job)

    def _spawn(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _explain(self, http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}. Use {ROUTES}.")
        return error_response(error, self._target.name)


async def _is_done_soon(task: asyncio.Task[Any]) -> bool:
    await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
    return task.done()


async def _choices(reply: Reply, events: asyncio.Queue[Event]) -> Choices:
    unfinished = sum(request.n for request in reply.requests)
    while unfinished:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                event = await events.get()
        except TimeoutError:
            yield None
            continue
        if not isinstance(event, tuple):
            raise event or AssertionError("A job is taken only once.")
        index, chunk = event
        if chunk.prompt_logprobs or chunk.result:  # these can be large, or have calls to read
            choice = await asyncio.to_thread(reply.choice, index, chunk)
        else:
            choice = reply.choice(index, chunk)
        unfinished -= choice["finish_reason"] is not None
        yield choice


def _event(data: Json) -> str:
    """In ASCII, since some clients split lines at Unicode's separators too."""
    return f"data: {json.dumps(data)}\n\n"


def _json(data: Any) -> Response:
    json.dump(data, text := io.StringIO())  # unlike `dumps`, this lets other threads run meanwhile
    return Response(text.getvalue(), media_type="application/json")
