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
    ((16, 24, 2**20), "kernels", "tiled"),
    ((3001, 2903, 2051), "gemm", "split into float16"),
    ((1000, 500, 384), "kernels", "tiled"),
    ((128, 128, 2**20), "kernels", "tiled"),
    ((3000, 3000, 9000), "gemm", "split into float16"),
]
DRAWS = ["normal", "positive", "wide", "wide on one side", "one term", "one huge term", "disjoint", "graded"]


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    from tensorops.engines import kernels

    def one_of_each_method(found, _):
        """The best of each family, and of the warpgroup kernel the best for each way to bring in the operands."""
        return list(
            {getattr(getattr(getattr(one, "layout", 0), "tiling", 0), "packed", 0): one for one in found[::-1]}.values()
        )

    monkeypatch.setattr(kernels, "diverse_short_list", one_of_each_method)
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


def drawn(torch, shape, draw, dtype):
    torch.manual_seed(0)
    a, b = (torch.randn(rows, shape[2], dtype=getattr(torch, dtype), device="cuda") for rows in shape[:2])

    def spread(x):
        return x * 10 ** (30 * torch.rand(x.shape, device="cuda") - 15)

    terms = torch.arange(shape[2], device="cuda")
    match draw:
        case "positive":
            return (x.abs() * (1 + 1j if x.is_complex() else 1) for x in (a, b))
        case "wide":
            return spread(a), spread(b)
        case "wide on one side":
            return spread(a), b
        case "one term" | "one huge term":
            return a * (terms == torch.randint(shape[2], (shape[0], 1), device="cuda")), b * 1e26 ** ("huge" in draw)
        case "disjoint":  # Each has many elements, but they meet only in the first term.
            return a * (terms % 2 == 0), b * ((terms % 2 == 1) | (terms == 0))
        case "graded":  # The tiny elements of each meet the huge ones of the other.
            return a * 10.0 ** (terms % 25 - 12), b * 10.0 ** (12 - terms % 25)
    return a, b


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES, ids=str)
def test_the_error_is_at_most_twice_that_of_cublas(shape, engine, name, dtype):
    for draw in DRAWS:
        check_error(shape, engine, name, draw, dtype)
    pytest.importorskip("torch").cuda.empty_cache()


def check_error(shape, engine, name, draw, dtype):
    torch = pytest.importorskip("torch")
    a, b = drawn(torch, shape, draw, dtype)
    wide = torch.complex128 if a.is_complex() else torch.float64
    exact, scale = a.to(wide) @ b.to(wide).T, a.to(wide).abs() @ b.to(wide).abs().T

    def error(result):
        return ((result - exact).abs() / scale.clamp(min=1e-300)).max().item()

    allowed = max(2 * error(a @ b.T), 4 * np.finfo(np.float32).eps)
    for result, explanation in results(a, b, engine, name):
        assert error(result) <= allowed, f"{draw}: {explanation}"


def test_the_longest_sum_that_is_split_for_cublas():
    for dtype, draw in itertools.product(["float32", "complex64"], ["normal", "positive", "wide"]):
        # In turn, as each takes a third of the GPU.
        check_error((2944, 2944, 100_000), "gemm", "split", draw, dtype)
    pytest.importorskip("torch").cuda.empty_cache()


@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES[2:6], ids=str)
def test_infinities_nans_and_the_ends_of_the_range(shape, engine, name):
    rng = np.random.default_rng(0)
    a, b = (cases.values(rng, (rows, shape[2]), "float32") for rows in shape[:2])
    a[0, 3], a[1, 5], b[2, 7], b[3, 3], b[4, 3] = np.inf, np.nan, -np.inf, 0, 1
    a[5], b[:, 9], a[5, 9] = 0, b[:, 9] / 100, np.finfo(np.float32).max
    a[6] *= 1e-38  # Mostly subnormal.
    a[7] *= 1e-35
    a[7, 7] = 1e-43  # Meets an infinity.
    a[8], b[10] = a[8] * 1e-20, b[10] * 1e-20
    b[11], b[11, 9] = b[11] * 1e30, 0
    check_corner(a, b, engine, name)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES[2:6], ids=str)
def test_unusual_rows_one_kind_at_a_time(shape, engine, name, side):
    """A stage with one kind must not depend on another kind to be noticed."""
    rng = np.random.default_rng(1)
    for value, rest, other in [(1e20, 1, 0), (1e9, 1, 0), (np.inf, 1, 1), (np.nan, 1, 1), (0, 1e-41, 1), (0, 1e30, 1)]:
        operands = [cases.values(rng, (rows, shape[2]), "float32") for rows in shape[:2]]
        operands[side][3] *= rest
        operands[side][3, 5], operands[1 - side][:, 5] = value, other
        operands[1 - side] *= 1e10 if rest < 1 else 1
        check_corner(*operands, engine, name)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("shape", "engine", "name"), SHAPES[1:6], ids=str)
def test_small_integers_are_exact(shape, engine, name, dtype):
    import cupy

    rng = np.random.default_rng(2)
    most = int(np.sqrt(2**22 / shape[2]))
    a, b = (rng.integers(-most, most + 1, (rows, shape[2], 2)).astype(float).view(complex) for rows in shape[:2])
    a, b = (cupy.asarray(x[..., 0] if dtype == "complex64" else x[..., 0].real) for x in (a, b))
    for result, explanation in results(a.astype(dtype), b.astype(dtype), engine, name):
        assert (result == a @ b.T).all(), explanation


def check_corner(a, b, engine, name):
    import cupy

    with np.errstate(all="ignore"):
        exact, scale = a[:12].astype(float) @ b[:12].T, np.abs(a[:12]).astype(float) @ np.abs(b[:12]).T
    finite, underflow = np.isfinite(exact), a.shape[1] * np.finfo(np.float32).smallest_subnormal
    for result, explanation in results(cupy.asarray(a), cupy.asarray(b), engine, name):
        corner = result.get()[:12, :12]
        np.testing.assert_array_equal(corner[~finite], exact[~finite], str(explanation))
        assert (np.abs(corner[finite] - exact[finite]) <= 2e-6 * scale[finite] + underflow).all(), explanation
