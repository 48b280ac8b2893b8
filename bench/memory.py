"""Whether memory stays flat over many build-plan-execute-close cycles."""

import itertools

import numpy as np
import psutil

import tensorops as to
from bench import devices

CHECKPOINTS = 5


def run(device: str, cycles: int) -> list[dict]:
    xp = devices.arrays_for(device)
    a, b, whole = xp.asarray(np.ones((16, 16, 16))), xp.asarray(np.ones((16, 16))), xp.asarray(np.ones((16, 16), int))
    kinds = itertools.cycle(
        [
            (to.Contraction, "abc,cd->abd", (a, b)),
            (to.Contraction, "ab,bc,cd->da", (b, b, b)),
            (to.Contraction, "ab,bc->ac", (whole, whole)),
            (to.Permutation, "abc->cab", (a,)),
            (to.Reduction, "abc->b", (a,)),
            (to.ElementwiseBinary, "ab,ba->ab", (b, b)),
            (to.ElementwiseTrinary, "ab,bc,abc->abc", (b, b, a)),
        ]
    )

    def used_after(count: int) -> dict[str, int]:
        for kind, expr, operands in itertools.islice(kinds, count):
            with kind(expr, *operands) as operation:
                operation.plan()
                operation.execute(*operands)
        free, total = xp.cuda.runtime.memGetInfo() if device == "cuda" else (0, 0)
        return {"host": psutil.Process().memory_info().rss, "device": total - free}

    start, growth = used_after(max(7, cycles // 50)), []
    print("\ngrowth in KiB since the warm-up")
    for checkpoint in range(1, CHECKPOINTS + 1):
        now = used_after(cycles // CHECKPOINTS)
        growth.append(
            {"cycles": checkpoint * (cycles // CHECKPOINTS)} | {side: now[side] - start[side] for side in now}
        )
        print(
            f"=> {growth[-1]['cycles']:7,} cycles: "
            f"host {growth[-1]['host'] // 1024}, device {growth[-1]['device'] // 1024}"
        )
    return growth
