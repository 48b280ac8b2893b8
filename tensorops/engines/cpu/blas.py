"""Running products that BLAS may spread over its own threads.

Each threaded BLAS call waits for all of its threads, and on a busy machine that takes tens of milliseconds. So during a
run of short calls BLAS is kept on one thread. Our own threads share out the tiles, and wait for each other only once.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from threadpoolctl import ThreadpoolController

from tensorops.base.forking import delaying_forks, new_lock
from tensorops.engines.cpu.threads import despite_interrupts
from tensorops.runtime.executable import Executable, Launch, Scalars

_lock = new_lock()
"""The number of BLAS threads is a setting of the whole process, so only one caller at a time may change it."""


@cache
def _controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True)
class WithBlasThreads:
    """Runs `inner`, and limits BLAS to one thread meanwhile if `one_thread` is set.

    If another caller has already set a limit, this call runs under it. But the number of threads can change the last
    bits of a product, so a `deterministic` call waits until that caller has finished.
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
        original_limits: list[Any] = []
        try:
            locked = (self.one_thread or self.deterministic) and _lock.acquire(blocking=self.deterministic)
            with delaying_forks():  # OpenBLAS hangs if the process forks while its threads are at work.
                if locked and self.one_thread:
                    # Recording the limits and lowering them are two steps, so that an interrupt cannot lose the record.
                    original_limits.append(_controller().limit())
                    _controller().limit(limits=1)
                launch()
                if locked:
                    _release(original_limits)
        except BaseException:
            despite_interrupts(partial(_release, original_limits))
            raise


def _release(original_limits: Sequence[Any]) -> None:
    for limits in original_limits:
        with limits:  # Leaving the block restores them, and lets other threads set them again.
            pass
    with suppress(RuntimeError):  # This thread did not get the lock.
        _lock.release()
