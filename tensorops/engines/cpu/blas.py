"""Keeping BLAS on one thread during a run of short calls.

Each threaded BLAS call waits for all of its threads, and on a busy machine that takes tens of milliseconds.
Our own threads share out tiles instead, and wait for each other only once.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from threading import get_ident
from typing import Any

from threadpoolctl import ThreadpoolController

from tensorops.engines.cpu.threads import despite_interrupts
from tensorops.problem.forking import at_fork, loading, new_lock
from tensorops.runtime.executable import Executable, Launch, Scalars

_lock = new_lock()
"""The number of BLAS threads belongs to the whole process, so one caller at a time changes it."""
_original_limits: dict[int, Any] = {}
"""By the thread that has lowered them."""


@cache
def _controller() -> Any:
    with loading:
        return ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True)
class WithBlasThreads:
    """Runs `inner`, with BLAS on `one_thread` if that is asked for. A limit that another caller has set is shared.

    The number of threads can change the last bits of a product, so a `deterministic` run waits for that caller.
    """

    inner: Executable
    one_thread: bool
    deterministic: bool

    @property
    def workspace_bytes(self) -> int:
        return self.inner.workspace_bytes

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._run, self.inner.launcher(pointers, scalars, workspace, stream))

    def _run(self, launch: Launch) -> None:
        try:
            if _lock.acquire(blocking=self.deterministic) and self.one_thread:
                # Recording the limits and lowering them are two steps, so that an interrupt cannot lose the record.
                _original_limits[get_ident()] = _controller().limit()
                _controller().limit(limits=1)
            launch()
            _release()
        except BaseException:
            despite_interrupts(_release)
            raise


def _release() -> None:
    _restore(get_ident())
    with suppress(RuntimeError):  # This thread did not get the lock.
        _lock.release()


def _restore(*threads: int) -> None:
    for thread in _original_limits.keys() & threads:
        _original_limits[thread].restore_original_limits()
        del _original_limits[thread]


at_fork(after_in_child=lambda: _restore(*_original_limits))
