"""The cost of `tensordot` and `svd` on the CPU, on arrays so small that the call is most of the work."""

from collections.abc import Callable
from functools import partial
from timeit import timeit

import numpy as np

import tensorops as to
from bench.programs import common

CALLS, ROUNDS = 200, 15


def run() -> list[dict]:
    rng = np.random.default_rng(0)
    (a, b), matrix = rng.standard_normal((2, 16, 2, 16)), rng.standard_normal((8, 8))
    rows = []
    for title, axes in [("tensordot, one pair", ([2], [0])), ("tensordot, two pairs", ([0, 1], [2, 1]))]:
        ours, theirs = partial(to.tensordot, a, b, axes), partial(np.tensordot, a, b, axes)
        rows.append(_race(title, ours, theirs, lambda result, expected: [common.relative_error(result, expected)]))
    ours, theirs = partial(to.linalg.svd, "ij->ix,xj", matrix), partial(np.linalg.svd, matrix, full_matrices=False)
    return [*rows, _race("svd", ours, theirs, _svd_errors)]


def _svd_errors(result: tuple, expected: tuple) -> list[float]:
    """The signs of singular vectors are free, so they are compared through their product."""
    products = [(u * s) @ vh for u, s, vh in (result, expected)]
    return [common.relative_error(*products), common.relative_error(result[1], expected[1])]


def _race(title: str, ours: Callable, theirs: Callable, errors_of: Callable) -> dict:
    calls = {"tensorops": ours, "numpy": theirs}
    rounds = [{name: timeit(call, number=CALLS) / CALLS for name, call in calls.items()} for _ in range(ROUNDS)]
    seconds = {name: min(each[name] for each in rounds) for name in calls}
    difference = seconds["tensorops"] - seconds["numpy"]
    report = f"{title:22}{common.columns(seconds, 'us')}  | {difference * 1e6:+.1f} us"
    verdict = common.verdict(errors_of(ours(), theirs()), 1e-12)
    return {"report": report, "call": title, "seconds": seconds, "difference": difference, **verdict}
