"""The accuracy promise, for the methods that run single precision on tensor cores."""

import itertools

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.candidates import each_candidate

pytestmark = pytest.mark.gpu

# Rows, columns and terms; and the engine whose candidates must include that name.
SHAPES = [
    ((700, 300, 8), "kernels", "tiled"),
    ((2000, 900, 81), "kernels", "tiled"),
    ((900, 200, 40), "kernels", "tiled"),
    ((16, 24, 1_000_000), "kernels", "tiled"),
    ((3001, 2903, 2051), "gemm", "split"),
    ((3000, 3000, 9000), "gemm", "split"),
]


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    from tensorops.engines import kernels

    monkeypatch.setattr(kernels, "SHORT_LIST", 1)
    monkeypatch.setattr(kernels, "NEAR_LOWER_BOUND", 0)
    monkeypatch.setattr(kernels, "PRUNING_RATIO", np.inf)


def results(a, b, engine, name):
    """a @ b.T by each of the engine's candidates."""
    explanations = []
    for _ in each_candidate():
        with to.Contraction("ik,jk->ij", a, b, engine=engine, workspace="max") as operation:
            yield operation.execute(a, b), operation.explain()
            explanations.append(str(operation.explain()))
    assert any(f"({name}" in explanation for explanation in explanations)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("draw", ["normal", "positive", "wide"])
@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES, ids=str)
def test_the_error_is_at_most_twice_that_of_cublas(shape, engine, name, draw, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    a, b = (torch.randn(rows, shape[2], dtype=getattr(torch, dtype), device="cuda") for rows in shape[:2])
    if draw == "positive":
        a, b = (x.abs() * (1 + 1j if x.is_complex() else 1) for x in (a, b))
    elif draw == "wide":
        a, b = (x * 10 ** (30 * torch.rand(x.shape, device="cuda") - 15) for x in (a, b))
    wide = torch.complex128 if a.is_complex() else torch.float64
    exact, scale = a.to(wide) @ b.to(wide).T, a.to(wide).abs() @ b.to(wide).abs().T

    def error(result):
        return ((result - exact).abs() / scale).max().item()

    allowed = max(2 * error(a @ b.T), 4 * np.finfo(np.float32).eps)
    for result, explanation in results(a, b, engine, name):
        assert error(result) <= allowed, explanation


def test_the_longest_sum_that_is_split_for_cublas():
    for dtype, draw in itertools.product(["float32", "complex64"], ["normal", "positive", "wide"]):
        # In turn, as each takes a third of the GPU.
        test_the_error_is_at_most_twice_that_of_cublas((2944, 2944, 100_000), "gemm", "split", draw, dtype)
    pytest.importorskip("torch").cuda.empty_cache()


@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES[2:5], ids=str)
def test_infinities_nans_and_the_ends_of_the_range(shape, engine, name):
    import cupy

    rng = np.random.default_rng(0)
    a, b = (cases.values(rng, (rows, shape[2]), "float32") for rows in shape[:2])
    a[0, 3], a[1, 5], b[2, 7], b[3, 3], b[4, 3] = np.inf, np.nan, -np.inf, 0, 1
    a[5], b[:, 9], a[5, 9] = 0, b[:, 9] / 100, np.finfo(np.float32).max
    a[6] *= 1e-38  # Mostly subnormal.
    a[7] *= 1e-35
    a[7, 7] = 1e-43  # Meets an infinity.
    a[8], b[10] = a[8] * 1e-20, b[10] * 1e-20
    b[11], b[11, 9] = b[11] * 1e30, 0
    with np.errstate(all="ignore"):
        exact, scale = a[:12].astype(float) @ b[:12].T, np.abs(a[:12]).astype(float) @ np.abs(b[:12]).T
    finite, underflow = np.isfinite(exact), shape[2] * np.finfo(np.float32).smallest_subnormal
    for result, explanation in results(cupy.asarray(a), cupy.asarray(b), engine, name):
        corner = result.get()[:12, :12]
        np.testing.assert_array_equal(corner[~finite], exact[~finite], str(explanation))
        assert (np.abs(corner[finite] - exact[finite]) <= 2e-6 * scale[finite] + underflow).all(), explanation
