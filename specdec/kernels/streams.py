"""MLX's CPU streams, across Python's threads and forks.

MLX gives each Python thread a stream with a native thread that never ends, not even at
`mx.clear_streams`. So threads borrow their streams here, and hand them back when they end.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx

from specdec.errors import SpecdecError

# All are made at once, since MLX does not lock its table of them. A thread that finds none free
# gets a stream from MLX, for good.
SHARED_STREAMS = 8


class Loan:
    """A thread-local marker. Its finaliser returns the thread's stream when the thread ends."""


class Streams:
    def __init__(self) -> None:
        self._lock, self._local = threading.Lock(), threading.local()
        self._free: list[mx.Stream] = []  # the most recently used last
        self._made = self._used = self._forked = False
        os.register_at_fork(after_in_child=self._after_fork)

    def claim(self) -> None:
        """Call it before work goes to MLX. Only a thread's first call does anything."""
        if self._forked:
            raise SpecdecError(
                "This process was forked after specdec had started, and MLX's threads do not "
                "survive a fork. Use multiprocessing.get_context('spawn'), and load the target "
                "in the worker."
            )
        if not hasattr(self._local, "loan"):
            self._used = True
            self._local.loan = Loan()
            if threading.current_thread() is not threading.main_thread():
                taken = self._take(1)
                for stream in taken:
                    mx.set_default_stream(stream)
                weakref.finalize(self._local.loan, self._end_thread, threading.get_ident(), taken)

    @contextmanager
    def borrow(self, count: int) -> Iterator[list[mx.Stream]]:
        """Lends up to `count` more streams. Evaluate their work inside the block."""
        taken = self._take(count) if count else []
        try:
            yield taken
        finally:
            self._free.extend(reversed(taken))

    def _take(self, count: int) -> list[mx.Stream]:
        with self._lock:
            if not self._made:
                self._free += [mx.new_thread_unsafe_stream(mx.cpu) for _ in range(SHARED_STREAMS)]
                self._made = True
            taken = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for stream in taken:
            with suppress(RuntimeError):  # an error that the last borrower never read
                mx.synchronize(stream)
        return taken

    def _end_thread(self, owner: int, taken: list[mx.Stream]) -> None:
        if threading.get_ident() == owner:  # not so at exit, or after a fork
            # Left to MLX, the thread's compiled functions are freed after it has been joined,
            # which aborts the process if Python is exiting by then.
            with suppress(RuntimeError):
                mx.clear_streams()
        self._free += taken

    def _after_fork(self) -> None:
        self._forked = self._used


_streams = Streams()
claim_stream, borrow_streams = _streams.claim, _streams.borrow
