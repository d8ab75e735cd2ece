"""MLX's CPU streams, across Python's threads and forks.

MLX gives each Python thread a stream with a native thread that never ends, not even at
`mx.clear_streams`. So threads borrow their streams here, and hand them back when they end.
"""

import os
import threading
import weakref
from contextlib import suppress

import mlx.core as mx

from specdec.errors import SpecdecError

# All are made at once, since MLX does not lock its table of them. A thread that finds none free
# gets a stream from MLX, for good.
SHARED_STREAMS = 8


class Loan:
    """Lives as long as its thread."""


class Streams:
    def __init__(self) -> None:
        self._lock, self._own = threading.Lock(), threading.local()
        self._free: list[mx.Stream] | None = None  # the most recently used last
        self._used = self._forked = False
        os.register_at_fork(after_in_child=self._after_fork)

    def claim(self) -> None:
        """Call it before work goes to MLX. Only a thread's first call does anything."""
        if self._forked:
            raise SpecdecError(
                "This process was forked after specdec had started, and MLX's threads do not "
                "survive a fork. Use multiprocessing.get_context('spawn'), and load the target "
                "in the worker."
            )
        if not hasattr(self._own, "loan"):
            self._used, self._own.loan = True, Loan()
            if threading.current_thread() is not threading.main_thread():
                self._lend(self._own.loan)

    def _lend(self, loan: Loan) -> None:
        with self._lock:
            if self._free is None:
                self._free = [mx.new_thread_unsafe_stream(mx.cpu) for _ in range(SHARED_STREAMS)]
            if not self._free:
                return
            stream = self._free.pop()
        weakref.finalize(loan, self._free.append, stream)
        with suppress(RuntimeError):  # an error that the last borrower never read
            mx.synchronize(stream)
        mx.set_default_stream(stream)

    def _after_fork(self) -> None:
        self._forked = self._used


claim_stream = Streams().claim
