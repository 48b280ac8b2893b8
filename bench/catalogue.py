"""Fused maps and the further reductions against the memory floor, and products under a semiring. All in float32."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

import tensorops as to
from bench import devices, suites

TENSOR_BYTES = 4 * 7168**2
PRODUCT_SIDE = 4096
CHECKED_ROWS = 4


class Case(NamedTuple):
    name: str
    build: Callable
    """Takes the options, and gives the operation."""
    operands: tuple
    expected: Callable
    """Gives the result, or its first rows, by plain array code."""
    pairs: int = 0
    """For a product, the points of its iteration space."""


def _logsumexp(x, axis):
    return np.log(np.exp(x.astype(float)).sum(axis=axis))


_REDUCTIONS = {
    "any": lambda x, axis: (x != 0).any(axis=axis),
    "all": lambda x, axis: (x != 0).all(axis=axis),
    "count_nonzero": lambda x, axis: (x != 0).sum(axis=axis),
    "argmax": lambda x, axis: x.argmax(axis=axis),
    "argmin": lambda x, axis: x.argmin(axis=axis),
    "first_nonzero": lambda x, axis: np.where((x != 0).any(axis=axis), (x != 0).argmax(axis=axis), -1),
    "logaddexp": _logsumexp,
}


def _gate(x, y):
    return np.where(x > 0, np.exp(x), y)


def _blend(x, y, weight):
    return weight * np.tanh(x) + (1 - weight) * y


def _causal(x, i, j):
    return np.where(j <= i, x, -1)


def _squared_difference(x, y):
    return (x - y) ** 2


def _cases(xp: ModuleType, side: int, product_side: int) -> Iterator[Case]:
    def random(seed: int, *shape: int):
        return to.fill.gaussian(xp.empty(shape, "float32"), seed=seed, bits=6)  # Few bits, so some are zero.

    def mapping(name: str, expr: str, function: Callable, operands: tuple, expected: Callable, **keywords) -> Case:
        return Case(name, partial(to.Map, expr, function, *operands, **keywords), operands, expected)

    a, b, row, index, at = (
        random(0, side, side),
        random(1, side, side),
        random(2, side),
        xp.arange(side),
        to.Coordinate(side),
    )
    yield mapping("map-blend", "ij,ij->ij", _blend, (a, b, 0.25), lambda: _blend(a, b, 0.25))
    yield mapping("map-blend-transposed", "ij,ji->ij", _blend, (a, b, 0.25), lambda: _blend(a, b.T, 0.25))
    yield mapping("map-gate-transposed", "ji,j->ij", _gate, (a, row), lambda: _gate(a.T, row))
    yield mapping("map-coordinates", "ij,i,j->ij", _causal, (a, at, at), lambda: _causal(a, index[:, None], index))
    yield mapping("map-max", "ij,j->i", _gate, (a, row), lambda: _gate(a, row).max(axis=1), reduce="max")
    distance = partial(mapping, function=_squared_difference, operands=(a, b), reduce="add")
    yield distance("map-sum", "ij,ij->i", expected=lambda: _squared_difference(a, b).sum(axis=1, dtype=float))
    yield distance(
        "map-sum-transposed", "ij,ji->i", expected=lambda: _squared_difference(a, b.T).sum(axis=1, dtype=float)
    )
    for name, reference in _REDUCTIONS.items():
        for shape, expr, axis in [("rows", "ij->i", 1), ("columns", "ij->j", 0), ("all", "ij->", None)]:
            yield Case(f"{name}-{shape}", partial(to.Reduction, expr, a, op=name), (a,), partial(reference, a, axis))

    left, right = random(3, product_side, product_side), random(4, product_side, product_side)
    for name, add in [("max_plus", np.max), ("min_plus", np.min), ("log", _logsumexp)]:
        build = partial(to.Contraction, "ik,kj->ij", left, right, semiring=name)
        yield Case(
            name,
            build,
            (left, right),
            lambda add=add: add(left[:CHECKED_ROWS, :, None] + right, axis=1),
            product_side**3,
        )


def run(arguments: Namespace) -> list[dict]:
    machine = devices.machine_for(arguments.device)
    xp = devices.arrays_for(arguments.device)
    side = math.isqrt(min(arguments.shrink or TENSOR_BYTES, TENSOR_BYTES) // 4) - arguments.odd
    bandwidth, rows = machine.ceilings("float32")[0], []
    print(f"\ncatalogue on {machine.environment()['device']}: {side} x {side}, floor at {bandwidth / 1e9:,.0f} GB/s")
    for case in _cases(xp, side, min(side, PRODUCT_SIDE - arguments.odd)):
        if suites.matches(case.name, arguments.only):
            rows += [_measured(case, machine, xp, autotune, bandwidth) for autotune in arguments.autotune]
    return rows


def _measured(case: Case, machine: ModuleType, xp: ModuleType, autotune: str, bandwidth: float) -> dict:
    with case.build(autotune=autotune) as operation:
        call = operation.bind(*case.operands)
        result = call()
        wrong = not xp.allclose(result[:CHECKED_ROWS] if case.pairs else result, case.expected(), rtol=2e-5, atol=1e-6)
        seconds = min(machine.seconds(call) for _ in range(machine.ROUNDS))
    floor = sum(getattr(array, "nbytes", 0) for array in (*case.operands, result)) / bandwidth
    figure = f"{case.pairs / seconds / 1e12:.3f} T pairs/s" if case.pairs else f"{seconds / floor:.2f}x the floor"
    print(f"{case.name:24} {autotune:12} {seconds * 1e3:9.3f} ms  {figure}{'  WRONG' * wrong}")
    return {
        "name": case.name,
        "autotune": autotune,
        "seconds": seconds,
        "floor": floor,
        "pairs": case.pairs,
        "wrong": wrong,
    }
