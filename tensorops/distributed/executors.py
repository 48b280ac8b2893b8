"""Handing a job's slices to a Dask client or a concurrent.futures executor, which schedules them."""

import logging
from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

from tensorops.base.errors import DeviceError, InvalidTypeError
from tensorops.distributed import workers
from tensorops.distributed.parts import Parts
from tensorops.distributed.workers import Answer, RemoteJob

logger = logging.getLogger(__name__)


def check_executor(executor: Any) -> None:
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise InvalidTypeError(f"executor must be a Dask client or a concurrent.futures executor, not {executor!r}")


def spread(job: RemoteJob, ranges: Iterable[range], executor: Any) -> Parts:
    """Run the ranges of slices on `executor`, and yield each with its sum as it finishes."""
    return _on_dask(job, ranges, executor) if hasattr(executor, "scatter") else _on_futures(job, ranges, executor)


def _on_dask(job: RemoteJob, ranges: Iterable[range], client: Any) -> Parts:
    """Run on Dask. Every worker gets a copy of the job, so any of them can take over a lost worker's tasks."""
    from distributed import as_completed

    if not client.nthreads():
        logger.warning("waiting for the Dask cluster's first worker")
        client.wait_for_workers(1)
    (placed,) = client.scatter([job], broadcast=True, hash=False)
    futures = {client.submit(RemoteJob.sum, placed, numbers, pure=False): numbers for numbers in ranges}
    try:
        for future in as_completed(list(futures), loop=client.loop):
            yield futures.pop(future), future.result()
    except CancelledError as error:
        raise DeviceError("Dask cancelled a slice, as it does when every worker with the operands is lost") from error
    finally:
        client.cancel([*futures, placed])


def _on_futures(job: RemoteJob, ranges: Iterable[range], executor: Any) -> Parts:
    """Run on a concurrent.futures executor, which can neither address a worker nor say how many there are.

    Tasks are sent without the operands, and one more is kept running than the number of workers seen so far. A worker
    that lacks the operands says so. The task is then sent again with them, and that worker is idle to take it.
    """
    waiting, running = deque(ranges), dict[Future[Answer], range]()
    seen: set[tuple[str, int]] = set()
    deliveries: dict[str, Future[Answer]] = {}
    try:
        while waiting or running:
            while waiting and len(running) <= len(seen):
                running[executor.submit(workers.answer, job.token, waiting[0])] = waiting[0]
                waiting.popleft()
            done = wait(running, return_when=FIRST_COMPLETED).done
            # In the order of sending, or a request for the operands could be read after the delivery that met it.
            for future in [future for future in running if future in done]:
                numbers, (process, thread, part) = running.pop(future), future.result()
                seen.add((process, thread))
                if part is not None:
                    yield numbers, part
                elif deliveries.get(process) in running:
                    waiting.appendleft(numbers)
                else:
                    deliveries[process] = executor.submit(workers.answer, job.token, numbers, job)
                    running[deliveries[process]] = numbers
    finally:
        wait([future for future in running if not future.cancel()])
        workers.forget(job.token)  # A thread pool's workers have cached the job in this process.
