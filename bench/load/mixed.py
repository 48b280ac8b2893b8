"""Operations of every class, called in every way, from threads, streams and an event loop at once."""

import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import Any

import tensorops as to
from bench.load.rig import Rig, require, require_flat
from bench.load.workload import KINDS, Sample, samples_of
from tensorops.base.sizes import ceil_div

THREADS, STREAMS, TASKS = 8, 4, 8
_AWAITED_SHARE = 0.1
_IN_FLIGHT = 10
"""The calls that a thread queues before it looks at their results."""
_WAYS = {"function": 200, "execute": 200, "out": 75, "bound": 24, "new operation": 1}
_CANCELLED_SHARE = 0.25


def check(rig: Rig, operations: int) -> str:
    """The first half fills the caches and pools. Memory must not grow over the second."""
    with ExitStack() as stack:
        traffic = _Traffic(rig, stack)
        counts = asyncio.run(traffic.run(ceil_div(operations, 2)))
        halfway = rig.usage()
        counts += asyncio.run(traffic.run(ceil_div(operations, 2)))
        growth = require_flat(halfway, rig.usage())
    require(counts["cancelled"], "no await was cancelled")
    streams = f", {STREAMS} streams" if rig.on_gpu else ""
    return (
        f"{counts['called'] + counts['awaited']:,} exact results from {THREADS} threads{streams} and an event loop "
        f"({counts['awaited']:,} awaited, and {counts['cancelled']:,} more cancelled); over the second half, {growth}"
    )


class _Traffic:
    def __init__(self, rig: Rig, stack: ExitStack) -> None:
        self._rig, self._seeds = rig, random.Random(0)
        self._samples = [sample for kind in KINDS for sample in samples_of(kind, rig)]
        for sample in self._samples:
            stack.enter_context(sample.shared)
        self._streams = [rig.xp.cuda.Stream(non_blocking=True) if rig.on_gpu else None for _ in range(STREAMS)]
        self._threads = stack.enter_context(ThreadPoolExecutor(THREADS))

    async def run(self, operations: int) -> Counter[str]:
        loop, awaited = asyncio.get_running_loop(), int(_AWAITED_SHARE * operations)
        calls = ceil_div(operations - awaited, THREADS)
        threads = [loop.run_in_executor(self._threads, self._thread, n, calls, self._rng()) for n in range(THREADS)]
        tasks = [self._task(ceil_div(awaited, TASKS), self._rng()) for _ in range(TASKS)]
        return sum(await asyncio.gather(*threads, *tasks), Counter())

    def _rng(self) -> random.Random:
        return random.Random(self._seeds.random())

    def _thread(self, number: int, calls: int, rng: random.Random) -> Counter[str]:
        """Two threads share a stream. It is the current one of the first, and an argument of the second."""
        stream, counts = self._streams[number % STREAMS], Counter[str]()
        is_current = stream is not None and number < STREAMS
        with stream if is_current else nullcontext():
            while counts["called"] < calls:
                ways = rng.choices(list(_WAYS), list(_WAYS.values()), k=min(_IN_FLIGHT, calls - counts["called"]))
                batch = [(way, rng.choice(self._samples)) for way in ways]
                results = [self._call(way, sample, None if is_current else stream) for way, sample in batch]
                for (way, sample), result in zip(batch, results, strict=True):
                    self._rig.compare(result, sample.expected, (sample.kind.expr, way), stream)
                    counts["called"] += 1
        return counts

    def _call(self, way: str, sample: Sample, stream: Any) -> Any:
        kind, shared, operands, alpha, expected = sample
        match way:
            case "function":
                return kind.function(kind.expr, *operands, alpha=alpha, stream=stream, **kind.keywords)
            case "execute":
                return shared.execute(*operands, alpha=alpha, stream=stream)
            case "out":
                out = self._rig.xp.empty(expected.shape, expected.dtype)
                shared.execute(*operands, alpha=alpha, out=out, stream=stream)
                return out
            case "bound":
                return shared.bind(*operands, alpha=alpha, stream=stream)()
        with kind.operation(kind.expr, *operands, autotune="incremental", **kind.keywords) as operation:
            return operation.execute(*operands, alpha=alpha, stream=stream)

    async def _task(self, awaits: int, rng: random.Random) -> Counter[str]:
        counts = Counter[str]()
        while counts["awaited"] < awaits:
            kind, shared, operands, alpha, expected = rng.choice(self._samples)
            if kind.operation is to.Contraction and rng.getrandbits(1):
                call = asyncio.create_task(to.contract_async(kind.expr, *operands, alpha=alpha, **kind.keywords))
            else:
                call = asyncio.create_task(shared.execute_async(*operands, alpha=alpha))
            if rng.random() < _CANCELLED_SHARE:
                for _ in range(rng.randint(1, 3)):  # So that some have not begun, some are running and some are done.
                    await asyncio.sleep(0)
                call.cancel()
            await asyncio.wait([call])
            if call.cancelled():
                await shared.synchronize_async()
                counts["cancelled"] += 1
            else:
                self._rig.compare(call.result(), expected, (kind.expr, "awaited"))
                counts["awaited"] += 1
        return counts
