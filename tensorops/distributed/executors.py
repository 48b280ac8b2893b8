"""Handing a job's slices to a Dask client or a concurrent.futures executor, which schedules them."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from itertools import count, islice
from typing import Any

from tensorops.base.errors import DeviceError, InvalidTypeError
from tensorops.distributed import workers
from tensorops.distributed.parts import Part, Parts
from tensorops.distributed.workers import Answer, RemoteJob

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 1
"""The caller gets a turn this often, to save what has finished."""
_PENDING_A_WORKER = 16
"""A checkpoint lacks the sums that wait for an earlier one, so the workers must not get far ahead."""


def check_executor(executor: Any) -> None:
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise InvalidTypeError(f"executor must be a Dask client or a concurrent.futures executor, not {executor!r}")


def spread(job: RemoteJob, ranges: Iterator[range], executor: Any) -> Parts:
    """Run the ranges of slices on `executor`."""
    return _on_dask(job, ranges, executor) if hasattr(executor, "scatter") else _on_futures(job, ranges, executor)


def _most_pending(job: RemoteJob, worker_count: int) -> int:
    """How many ranges may have been sent and not yet added. A worker's own memory limit covers one sum."""
    fitting = min(job.spec.memory_limit / job.spec.part_bytes, _PENDING_A_WORKER * worker_count)
    return max(1, worker_count, int(fitting))


def _on_dask(job: RemoteJob, ranges: Iterator[range], client: Any) -> Parts:
    """Run on Dask. Every worker gets a copy of the job, so any of them can take over a lost worker's tasks."""
    if not client.nthreads():
        logger.warning("waiting for the Dask cluster's first worker")
        client.wait_for_workers(1)
    (placed,) = client.scatter([job], broadcast=True, hash=False)
    pending, most, next_count = deque[tuple[range, Any]](), 0, time.monotonic()
    try:
        while True:
            if time.monotonic() >= next_count:  # Workers come and go.
                most, next_count = _most_pending(job, sum(client.nthreads().values())), time.monotonic() + _WAIT_SECONDS
            for numbers in islice(ranges, max(0, most - len(pending))):
                pending.append((numbers, client.submit(RemoteJob.sum, placed, numbers, pure=False)))
            if not pending:
                return
            with suppress(TimeoutError):  # Unlike `result`, this never raises a task's own TimeoutError.
                pending[0][1].exception(_WAIT_SECONDS)
            yield (pending[0][0], pending.popleft()[1].result()) if pending[0][1].done() else None
    except CancelledError as error:
        raise DeviceError("Dask cancelled a slice, as it does when every worker with the operands is lost") from error
    finally:
        client.cancel([*(future for _, future in pending), placed])


def _on_futures(job: RemoteJob, ranges: Iterator[range], executor: Any) -> Parts:
    """Run on a concurrent.futures executor, which can neither address a worker nor say how many there are.

    Tasks are sent without the operands, and one more is kept running than the number of workers seen so far. A worker
    that lacks the operands says so. The task is then sent again with them. That worker is idle to take it, but if
    another is idle too, the executor may choose the other, and the first asks again.
    """
    pending, unsent = deque[range](), deque[range]()
    running, finished = dict[Future[Answer], tuple[int, range]](), dict[range, Part]()
    seen, serials = set[tuple[str, int]](), count()
    deliveries: dict[str, int] = {}  # For each process, the serial number of the last task that was meant to serve it.

    def send(numbers: range, *operands: RemoteJob) -> int:
        running[executor.submit(workers.answer, job.token, numbers, *operands)] = (serial := next(serials)), numbers
        return serial

    def receive() -> None:
        for future in wait(running, _WAIT_SECONDS, FIRST_COMPLETED).done:
            (serial, numbers), (process, thread, part) = running.pop(future), future.result()
            seen.add((process, thread))
            if part is not None:
                finished[numbers] = part
            elif serial < deliveries.get(process, 0):  # It asked before that task could reach it.
                unsent.appendleft(numbers)
            else:
                deliveries[process] = send(numbers, job)

    try:
        while True:
            for numbers in islice(ranges, _most_pending(job, len(seen) + 1) - len(pending)):
                pending.append(numbers)
                unsent.append(numbers)
            while unsent and len(running) <= len(seen):
                send(unsent.popleft())
            if not pending:
                return
            if pending[0] not in finished:
                receive()
            yield (pending[0], finished.pop(pending.popleft())) if pending[0] in finished else None
    finally:
        wait([future for future in running if not future.cancel()])
        workers.forget(job.token)  # A thread pool's workers have cached the job in this process.
