"""The crossed and blocked kernels, on extents that leave ragged tiles. Random problems seldom reach them."""

import numpy as np
import pytest

import tensorops as to
from tensorops.engines import kernels
from tests.support.backends import Gpu
from tests.support.candidates import each_candidate

pytestmark = pytest.mark.gpu

CROSSED = [
    ("ij->ji", [(1027, 1031)]),
    ("ij,ji->ij", [(1027, 1031), (1031, 1027)]),
    ("ij,ji->", [(1027, 1031), (1031, 1027)]),
    ("abc,cba->abc", [(101, 103, 107), (107, 103, 101)]),
    ("bij,bji->b", [(7, 389, 397), (7, 397, 389)]),
]
BLOCKED = [("ik,kj->ij", [(261, 135), (135, 197)]), ("bki,bjk->jbi", [(3, 77, 133), (3, 150, 77)])]


def check_family(family, expr, shapes, dtype, expected_of, monkeypatch, **keywords):
    gpu, rng, offered = Gpu(), np.random.default_rng(0), kernels.candidates
    monkeypatch.setattr(kernels, "PRUNING_RATIO", np.inf)
    monkeypatch.setattr(kernels, "candidates", lambda *given: [c for c in offered(*given) if family in c.name])
    operands = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    placed, expected = list(map(gpu.put, operands)), expected_of(*operands)
    for _ in each_candidate():
        with to.Contraction(expr, *placed, engine="kernels", **keywords) as operation:
            np.testing.assert_array_equal(gpu.get(operation.execute(*placed)), expected)
            assert family in str(operation.explain())


@pytest.mark.parametrize("dtype", ["int16", "float32", "complex128"])
@pytest.mark.parametrize(("expr", "shapes"), CROSSED)
def test_crossed(expr, shapes, dtype, monkeypatch):
    check_family("crossed", expr, shapes, dtype, lambda *operands: np.einsum(expr, *operands), monkeypatch)


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
@pytest.mark.parametrize(("expr", "shapes"), BLOCKED)
def test_blocked(expr, shapes, dtype, monkeypatch):
    def max_plus(a, b):
        spread = expr.replace("->", "->k")
        return (np.einsum(spread, a, np.ones_like(b)) + np.einsum(spread, np.ones_like(a), b)).max(axis=0)

    check_family("blocked", expr, shapes, dtype, max_plus, monkeypatch, semiring="max_plus")
