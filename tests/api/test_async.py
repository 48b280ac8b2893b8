"""Awaiting, on each device. Work is held at a gate, so nothing here depends on timing."""

import asyncio
import threading

import numpy as np
import pytest

import tensorops as to

rng = np.random.default_rng(0)
A, B, C = rng.random((20, 30)), rng.random((30, 10)), rng.random((10, 5))


def test_the_awaitable_forms(backend):
    a, b, c = map(backend.put, (A, B, C))

    async def main():
        async with to.Contraction("ij,jk,kl->il", a, b, c, autotune="measure", tune_seconds=0.1) as operation:
            await operation.plan_async()
            results = await asyncio.gather(*(operation.execute_async(a, b, c, alpha=n) for n in range(50)))
            await operation.synchronize_async()
        for n, result in enumerate(results):
            np.testing.assert_allclose(backend.get(result), n * A @ B @ C)
        with pytest.raises(to.TensorOpsError, match="is closed"):
            await operation.execute_async(a, b, c)
        np.testing.assert_allclose(backend.get(await to.einsum_async("ij,ij", a, a)), (A * A).sum())
        out = backend.put(np.ones((20, 10)))
        assert await to.contract_async("ij,jk", a, b, beta=3, out=out) is out
        np.testing.assert_allclose(backend.get(out), A @ B + 3)
        with pytest.raises(ValueError, match="'ij,ij': mode 'i' has extent 20"):
            await to.einsum_async("ij,ij", a, b)

    asyncio.run(main())


class Gate:
    """Holds an operation's launches, on whatever thread makes them, until it is opened."""

    def __init__(self, operation, monkeypatch):
        operation.plan()
        self.reached, self.open = threading.Event(), threading.Event()
        executable = operation._plans.first.plan.executable
        launcher = executable.launcher

        def gated(*arguments):
            self.reached.set()
            assert self.open.wait(30)
            return launcher(*arguments)

        monkeypatch.setattr(executable, "launcher", gated)


def test_a_cancelled_await_finishes_its_work_and_leaves_the_operation_usable(backend, monkeypatch):
    a, b, out = backend.put(A), backend.put(B), backend.put(np.zeros((20, 10)))

    async def main():
        async with to.Contraction("ij,jk", a, b) as operation:
            gate = Gate(operation, monkeypatch)
            task = asyncio.create_task(operation.execute_async(backend.put(A.copy()), b, out=out))
            await asyncio.to_thread(gate.reached.wait)  # The loop runs while the work is held.
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            waiting = asyncio.create_task(operation.synchronize_async())
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
            gate.open.set()
            await waiting
            np.testing.assert_allclose(backend.get(out), A @ B)
            np.testing.assert_allclose(backend.get(await operation.execute_async(a, b)), A @ B)

    asyncio.run(main())


def test_aclose_waits_for_every_accepted_call_without_holding_the_loop(backend, monkeypatch):
    a, b = backend.put(A), backend.put(B)

    async def main():
        operation = to.Contraction("ij,jk", a, b)
        gate = Gate(operation, monkeypatch)
        calls = [asyncio.create_task(operation.execute_async(a, b)) for _ in range(40)]  # More than the workers.
        await asyncio.to_thread(gate.reached.wait)
        closing = asyncio.create_task(operation.aclose())
        assert not (await asyncio.wait([closing], timeout=0.05))[0]
        gate.open.set()
        await closing
        for result in await asyncio.gather(*calls):
            np.testing.assert_allclose(backend.get(result), A @ B)

    asyncio.run(main())
