"""The irregular suite under `jax.jit(jax.grad(...))`, beside `jnp.einsum(precision="highest")`."""

import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np

import tensorops as to
from bench import suites
from bench.compare import TOLERANCES
from bench.suites import Case

ROUNDS, SECONDS_IN_A_ROUND = 5, 5e-3
MOST_AXES_FOR_XLA = 20


def run(arguments: Namespace) -> list[dict]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    device = jax.devices(arguments.device)[0]
    print(f"\nirregular, float32, value and gradients under jax.jit on {device.device_kind}: milliseconds")
    deadline, rows = time.monotonic() + arguments.time_limit, []
    for case in suites.load("irregular", arguments.only):
        if time.monotonic() > deadline:
            print(f"stopped at the time limit, after {len(rows)} cases")
            break
        with jax.default_device(device):
            row = _race(case.shrunk(arguments.shrink // 4) if arguments.shrink else case, arguments.autotune[:1])
        rows.append(row)
        ours, theirs = row["seconds"].values()
        print(
            f"{case.name:26}tensorops {ours * 1e3:8.3f}  jax {theirs * 1e3:8.3f}  | {row['speed']:5.2f}x  "
            f"on {row['engines']}" + f"  WRONG ({row['error']:.1e})" * row["wrong"],
            flush=True,
        )
    if speeds := [row["speed"] for row in rows]:
        print(f"=> speed over jax {statistics.geometric_mean(speeds):.2f}x over {len(rows)}, worst {min(speeds):.2f}x")
    return rows


def _race(case: Case, autotunes: list[str]) -> dict:
    """The loss is the result's dot product with an array, so that both passes have all their work to do."""
    import jax

    def both_passes(einsum: Callable, own: Case) -> Callable:
        def loss(operands: list, weights: jax.Array) -> jax.Array:
            result = einsum(own.expr, *map(jax.numpy.reshape, operands, own.shapes))
            return (result.reshape(weights.shape) * weights).sum()

        return jax.jit(jax.value_and_grad(loss))

    # XLA takes minutes and tens of gigabytes to compile a product with two dozen axes.
    fused = case.fused() if len(case.terms[0]) > MOST_AXES_FOR_XLA else case
    *operands, weights = map(jax.random.normal, jax.random.split(jax.random.key(0), len(case.shapes)), fused.shapes)
    functions = {
        "tensorops": both_passes(partial(to.einsum, **{"autotune": one for one in autotunes}), case),  # noqa: B035
        "jax": both_passes(partial(jax.numpy.einsum, precision="highest"), fused),
    }
    calls = {name: partial(function, operands, weights) for name, function in functions.items()}
    pairs = zip(calls["tensorops"]()[1], calls["jax"]()[1], strict=True)
    norm = jax.numpy.linalg.vector_norm
    error = max(float(np.nan_to_num(norm(ours - theirs) / norm(theirs), nan=np.inf)) for ours, theirs in pairs)
    samples = [{name: _seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    seconds = {name: min(sample[name] for sample in samples) for name in calls}
    takes_callback = "callback" in functions["tensorops"].lower(operands, weights).as_text()
    return {
        "name": case.name,
        "seconds": seconds,
        "speed": seconds["jax"] / seconds["tensorops"],
        "engines": "our engines" if takes_callback else "XLA's operations",
        "error": error,
        "wrong": error > TOLERANCES["float32"],
    }


def _seconds(call: Callable) -> float:
    """The mean over calls that are queued one behind another."""
    import jax

    def mean_of(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    return mean_of(max(1, min(50, int(SECONDS_IN_A_ROUND / mean_of(1)))))
