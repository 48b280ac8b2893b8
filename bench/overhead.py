"""The cost of one call, on a contraction so small that launching it is all the work."""

import time
from functools import partial

import tensorops as to
from bench.suites import Case

CASE = Case("small", "abc,cd->abd", dict.fromkeys("abcd", 16))
CALLS, ROUNDS = 2000, 9


def run() -> dict:
    import nvmath
    import torch

    from bench import gpu

    arrays = gpu.operands(CASE, "float32")
    tensors, expected = list(map(torch.from_dlpack, arrays)), gpu.reference(CASE, arrays)
    direct = gpu.DirectCutensor(CASE, arrays)
    with to.Contraction(CASE.expr, *arrays) as operation, nvmath.tensor.BinaryContraction(CASE.expr, *arrays) as peer:
        peer.plan()
        calls = {
            "raw cuTENSOR": direct,
            "bound call": operation.bind(*arrays),
            "planned nvmath": peer.execute,
            "execute": partial(operation.execute, *arrays),
            "torch.einsum": partial(torch.einsum, CASE.expr, *tensors),
            "einsum": partial(to.einsum, CASE.expr, *arrays),
            "einsum on torch tensors": partial(to.einsum, CASE.expr, *tensors),
        }
        for name, call in calls.items():
            if not gpu.error(call(), expected) < 1e-6:
                raise ArithmeticError(f"{name} is wrong")
        calls["raw cuTENSOR"] = direct.launch
        seconds = dict.fromkeys(calls, float("inf"))
        for _ in range(ROUNDS):
            for name, call in calls.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                torch.cuda.synchronize()
                seconds[name] = min(seconds[name], (time.perf_counter() - start) / CALLS)
    print(f"\n{CASE.expr}, extents 16, on {gpu.environment()['device']}: microseconds a call")
    for name, each in seconds.items():
        print(f"{name:26}{each * 1e6:7.2f}")
    print(f"=> a bound call takes {seconds['bound call'] / seconds['raw cuTENSOR']:.3f}x the time of raw cuTENSOR")
    for ours, theirs in [
        ("execute", "planned nvmath"),
        ("einsum", "torch.einsum"),
        ("einsum on torch tensors", "torch.einsum"),
    ]:
        print(f"=> {ours}: speed over {theirs} {seconds[theirs] / seconds[ours]:.2f}x")
    return seconds
