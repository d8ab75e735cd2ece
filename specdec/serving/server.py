"""Listens in one thread, and decodes in the caller's."""

import ipaddress
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Thread

import uvicorn

from specdec.chat.markers import BREAK
from specdec.engine import Engine, Request
from specdec.engine.grammar import token_bytes
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.serving.app import Routes
from specdec.serving.guard import KEY_VARIABLE, Connection, Guard
from specdec.serving.metrics import Metrics
from specdec.serving.privacy import public_name
from specdec.serving.worker import Served, Worker
from specdec.target import Target

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
FLUSH_SECONDS = 3  # for the last replies, after their sequences were cancelled


class Address:
    """Holds the port from the start, so that a taken one is refused before a model loads."""

    def __init__(self, host: str, port: int, key: str | None, allow_no_key: bool) -> None:
        check_integer("port", port, 0, 65535)
        self.key = key or None
        try:
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            is_loopback = ipaddress.ip_address(place[0]).is_loopback
            if not (is_loopback or key or allow_no_key):
                raise SpecdecError(
                    f"Other machines could reach {host}. Put a key in {KEY_VARIABLE}, "
                    "or let anyone in with serve.allow_no_key=true."
                )
            self.socket = socket.create_server(place, family=family)
        except (OSError, UnicodeError) as error:
            raise SpecdecError(
                f"Cannot listen on {host!r}, port {port}: {error}. Choose another host or port."
            ) from error
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        number, port = self.socket.getsockname()[:2]
        self.hosts = {host.lower(), number, *LOOPBACK_NAMES} if is_loopback else None
        self.url = f"http://[{number}]:{port}" if ":" in number else f"http://{number}:{port}"


class Server:
    """`defaults` has the settings of a request that names none."""

    def __init__(
        self,
        engine: Engine,
        address: Address,
        defaults: Request,
        queue: int,
        grace_seconds: float,
        observers: Sequence[Callable[[Served], None]] = (),
    ) -> None:
        check_integer("serve.queue", queue, 0)
        check_number("serve.grace_seconds", grace_seconds, 0, 86400)
        metrics = Metrics(public_name(engine.target.name))
        worker = self._worker = Worker(engine, [metrics.observe, *observers])
        metrics.follow("num_requests_running", "Sequences in the batch", lambda: worker.running)
        metrics.follow("num_requests_waiting", "Sequences in the queue", lambda: worker.waiting)
        metrics.follow("kv_cache_usage_perc", "Of the budget, up to 1", lambda: worker.cache_use)
        _build_tokenizers(engine.target)
        app = Routes(engine.target, defaults, worker, metrics).app()
        config = uvicorn.Config(
            Guard(app, address.hosts, address.key, engine.batch_size + queue),
            http=Connection,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="error",
            timeout_graceful_shutdown=round(grace_seconds) + FLUSH_SECONDS,
        )
        self._http, self._address, self._grace = uvicorn.Server(config), address, grace_seconds

    def run(self) -> None:
        """Until `stop`. Call it in the thread that made the engine, as Metal needs."""
        listener = Thread(target=self._http.run, args=([self._address.socket],), daemon=True)
        listener.start()
        try:
            self._worker.run(listener.is_alive)
        finally:
            self._http.should_exit = self._http.force_exit = True
            listener.join(FLUSH_SECONDS)

    def stop(self) -> None:
        """Takes no more requests, and lets those in flight finish. A second call cancels them."""
        self._worker.close(0 if self._http.should_exit else self._grace)
        self._http.should_exit = True


def _build_tokenizers(target: Target) -> None:
    """Those for grammars and for typed markers. At first use, each would stall every stream."""
    with suppress(SpecdecError):
        token_bytes(target)
    with suppress(SpecdecError):
        target.encode(f"Hi{BREAK}")
