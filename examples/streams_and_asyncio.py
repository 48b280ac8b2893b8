"""Several contractions in flight at once. Pass --gpu to run them on CuPy arrays and streams."""

import asyncio
import sys

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

rng = np.random.default_rng(0)
batches = [xp.asarray(rng.random((64, 200, 50))) for _ in range(4)]
weights = xp.asarray(rng.random((50, 30)))


async def main() -> None:
    async with to.Contraction("bij,jk->bik", batches[0], weights) as project:
        await project.plan_async()

        # Each await runs on a pooled stream or thread, so these overlap, and the loop stays free.
        results = await asyncio.gather(*(project.execute_async(batch, weights) for batch in batches))

        # On a stream of your own, `execute` returns at once. A bound call only launches.
        stream = None if xp is np else xp.cuda.Stream(non_blocking=True)
        total = xp.zeros_like(results[0])
        accumulate = project.bind(batches[0], weights, beta=1, out=total, stream=stream)
        for _ in range(3):
            accumulate()
        await project.synchronize_async()

    assert all(xp.allclose(result, batch @ weights) for result, batch in zip(results, batches, strict=True))
    assert xp.allclose(total, 3 * results[0])
    print("The results agree.")


asyncio.run(main())
