"""The reductions beyond add, mul, max and min."""

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.effort import treat_small_problems_as_large
from tests.support.oracle import ALL_TYPES, BFLOAT16, assert_close, widened

ROWWISE = {
    "any": lambda rows: (rows != 0).any(axis=-1),
    "all": lambda rows: (rows != 0).all(axis=-1),
    "xor": lambda rows: np.count_nonzero(rows, axis=-1) % 2 == 1,
    "count_nonzero": lambda rows: np.count_nonzero(rows, axis=-1),
    "argmax": lambda rows: rows.argmax(axis=-1),
    "argmin": lambda rows: rows.argmin(axis=-1),
    "first_nonzero": lambda rows: np.where((rows != 0).any(axis=-1), (rows != 0).argmax(axis=-1), -1),
}


def random_case(rng, dtype):
    """A view with many ties, its labels, the kept ones, and its rows of reduced elements."""
    rank = int(rng.integers(1, 5))
    shape = [int(rng.integers(1, 3 + 6000 ** (1 / rank))) for _ in range(rank)]
    kept = [int(axis) for axis in rng.permutation(rank)[1:] if rng.random() < 0.6]
    a = cases.view(rng, shape, dtype, writable=True)
    a[...] = rng.integers(1, 9, shape) * (rng.random(shape) < cases.pick(rng, [0.02, 0.5, 0.98]))
    if a.dtype.kind in "fcV":
        a[rng.random(shape) < 0.002] = np.nan
    rows = np.moveaxis(widened(a), kept, range(len(kept))).reshape(*(shape[axis] for axis in kept), -1)
    return a, range(rank), kept, rows


@pytest.mark.parametrize("seed", range(42))
def test_counting_and_locating(backend, seed, monkeypatch):
    treat_small_problems_as_large(backend, monkeypatch, seed)
    rng, name = np.random.default_rng([20, seed]), list(ROWWISE)[seed % 7]
    a, labels, kept, rows = random_case(rng, ALL_TYPES[seed * 4 % 15])
    expected, placed = np.asarray(ROWWISE[name](rows)), backend.put(a)
    for _ in each_candidate():
        result = backend.get(to.Reduction(placed, labels, kept, op=name.upper()).execute(placed))
        assert_close(result, expected, expected.dtype)


@pytest.mark.parametrize("seed", range(8))
def test_logaddexp(backend, seed, monkeypatch):
    treat_small_problems_as_large(backend, monkeypatch, seed)
    dtype = np.dtype(["float32", "float64", "float16", BFLOAT16][seed % 4])
    a, labels, kept, rows = random_case(np.random.default_rng([21, seed]), dtype)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(rows, axis=-1)
    for _ in each_candidate():
        operation = to.Reduction(backend.put(a), labels, kept, op="logaddexp")
        assert_close(backend.get(operation.execute(backend.put(a))), expected, dtype)


def test_logaddexp_keeps_extremes(backend):
    inf = np.inf
    a = np.array([[-inf, -inf, -inf], [inf, 1, inf], [inf, -inf, 0], [1e4, 1e4, 0], [0, -50, -inf], [inf, np.nan, 1]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(a, axis=1)
    assert_close(backend.get(to.reduce("ij->i", backend.put(a), op="logaddexp")), expected, float)


@pytest.mark.parametrize("seed", range(4))
def test_a_function_reduces_without_an_identity(backend, seed, monkeypatch):
    treat_small_problems_as_large(backend, monkeypatch, seed)
    a, labels, kept, rows = random_case(np.random.default_rng([22, seed]), "int32")
    for _ in each_candidate():
        operation = to.Reduction(backend.put(a), labels, kept, op=lambda x, y: x + y + 1)
        assert_close(backend.get(operation.execute(backend.put(a))), rows.sum(axis=-1) + rows.shape[-1] - 1, "int32")


def test_ties_at_the_ends_of_the_range_go_to_the_first(backend):
    lowest = backend.put(np.full((3, 700), -np.inf, "float32"))
    assert backend.get(to.reduce("ij->i", lowest, op="argmax")).tolist() == [0, 0, 0]
    assert backend.get(to.reduce("i->", backend.put(np.array([2**64 - 2, 2**64 - 1], "uint64")), op="argmax")) == 1


def test_a_flat_index_follows_the_expression_and_not_the_memory(backend):
    a = np.zeros((4, 3)).T
    a[1, 2] = a[2, 0] = 1
    assert backend.get(to.reduce("ji->", backend.put(a), op="argmax")) == 6


def test_reductions_of_one_element_and_of_none():
    one, none = np.full((2, 1), 5.0), np.ones((2, 0))
    for name, expected in [("argmax", 0), ("count_nonzero", 1), ("first_nonzero", 0), ("logaddexp", 5), ("all", True)]:
        assert to.reduce("ij->i", one, op=name).tolist() == [expected] * 2
    for name, expected in [("any", 0), ("all", 1), ("count_nonzero", 0), ("first_nonzero", -1), ("logaddexp", -np.inf)]:
        assert to.reduce("ij->i", none, op=name).tolist() == [expected] * 2
    for name in ["argmin", np.hypot]:
        with pytest.raises(ValueError, match="'j' has extent 0"):
            to.reduce("ij->i", none, op=name)


def test_counts_take_scalars_and_c_in_their_own_type(backend):
    a, counts = backend.put(np.array([[0.5, 0, 2]], "float32")), backend.put(np.array([2**60]))
    assert backend.get(to.reduce("ij->i", a, op="count_nonzero", alpha=3, beta=1, out=counts)).tolist() == [2**60 + 6]
    with pytest.raises(TypeError, match=r"alpha=0\.5 does not fit int64"):
        to.reduce("ij->i", a, op="argmax", alpha=0.5)


@pytest.mark.parametrize("op", ["sub", np.subtract, "median"], ids=str)
def test_an_operator_whose_order_matters_does_not_reduce(op):
    with pytest.raises(ValueError, match=r"is not one of 'add', .* 'argmax'"):
        to.reduce("i->", np.ones(3), op=op)
