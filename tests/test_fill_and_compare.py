"""Fills of any view, and comparisons."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorops as to
from tests.support import cases
from tests.support.oracle import ALL_TYPES, BFLOAT16


def blank(backend, shape, dtype, kind="reversed"):
    out = cases.view(np.random.default_rng(0), shape, dtype, kind)
    out[...] = 7
    return backend.put(out)


def test_constants_of_every_type_touch_only_their_view():
    for dtype in ALL_TYPES:
        whole = np.zeros((4, 6), dtype)
        view = whole[::-2, 1::2]
        assert to.fill.constant(view, 1) is view
        assert (view == 1).all()
        assert np.count_nonzero(whole) == 6


def test_patterns(backend):
    shape, (i, j, k) = (3, 5, 4), np.indices((3, 5, 4))
    on, flat = (i == j) & (j == k), np.arange(60).reshape(3, 5, 4)
    for function, arguments, dtype, expected in [
        (to.fill.constant, [2 - 1j], "complex64", np.full(shape, 2 - 1j)),
        (to.fill.sequential, [0.5, -2], "float16", 0.5 - 2 * flat),
        (to.fill.sequential, [2**63 + 1, 3], "uint64", 2**63 + 1 + 3 * flat.astype("uint64")),
        (to.fill.sequential, [100, -9], "int8", (100 - 9 * flat).astype("int8")),
        (to.fill.linear, [(1j, -3, 0.25), 2], "complex128", 2 + 1j * i - 3 * j + 0.25 * k),
        (to.fill.identity, [], "bool", on),
        (to.fill.diagonal, [2, -1], BFLOAT16, np.where(on, 2, -1)),
        (to.fill.diagonal_only, [2], "int32", np.where(on, 2, 7)),
        (to.fill.off_diagonal_only, [2], "float32", np.where(on, 7, 2)),
        (to.fill.copy_diagonal_in, [[4, 5, 6]], "float64", np.where(on, 4 + i, 7)),
    ]:
        out = blank(backend, shape, dtype)
        assert function(out, *arguments) is out
        assert_array_equal(backend.get(out), expected, err_msg=function.__name__)


def test_a_diagonal_is_copied_out(backend):
    a = np.arange(12).reshape(3, 4)
    assert backend.get(to.fill.copy_diagonal_out(backend.put(a.T))).tolist() == [0, 5, 10]


@pytest.mark.parametrize("shape", [(), (0, 3), (3,)])
def test_small_ranks_and_empty_views(shape):
    assert (to.fill.identity(np.zeros(shape)) == 1).all()
    assert (to.fill.diagonal_only(np.zeros(shape), 2) == 2).all()
    assert (to.fill.off_diagonal_only(np.zeros(shape), 2) == 0).all()
    assert (to.fill.linear(np.zeros(shape), [0] * len(shape), 2) == 2).all()
    assert (to.fill.uniform(np.zeros(shape), 1, 2, seed=0) >= 1).all()


def test_random_numbers_depend_on_seed_and_position_alone(backend):
    for fill in to.fill.uniform, to.fill.gaussian:
        expected = fill(np.empty((40, 30)), seed=5)
        out = blank(backend, (40, 30), float, "transposed")
        np.testing.assert_allclose(backend.get(fill(out, seed=5)), expected, rtol=0, atol=1e-14)
        assert not np.isin(backend.get(fill(out, seed=6)), expected).any()


def test_the_distributions(backend):
    count = 100_000
    flat = backend.get(to.fill.uniform(blank(backend, [count], "complex64"), -2, 6, seed=1))
    bell = backend.get(to.fill.gaussian(blank(backend, [count], "complex128"), 3, 2, seed=1))
    for values, edges, shares in [
        (flat, [-2, 0, 1, 5, 6], [0.25, 0.125, 0.5, 0.125]),
        (bell, [-np.inf, -1, 1, 3, 5, 7, np.inf], [0.02275, 0.13591, 0.34134, 0.34134, 0.13591, 0.02275]),
    ]:
        for part in values.real, values.imag:
            counts = np.histogram(part, edges)[0]
            assert counts.sum() == count
            np.testing.assert_allclose(counts / count, shares, atol=0.006)
        correlations = np.corrcoef([values.real[1:], values.imag[1:], values.real[:-1], values.imag[:-1]])
        np.testing.assert_allclose(correlations, np.eye(4), atol=0.015)


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16], ids=str)
def test_rounding_does_not_leave_the_range(dtype):
    values = to.fill.uniform(np.empty(20_000, dtype), 0.1, 1, seed=2).astype(float)
    assert 0.1 <= values.min() < 0.101
    assert 0.99 < values.max() < 1


def test_random_integers_and_fractional_bits(backend):
    assert set(backend.get(to.fill.uniform(blank(backend, [500], "int8"), -3, 2, seed=3))) == {-3, -2, -1, 0, 1}
    assert set(to.fill.uniform(np.empty(50, bool), 0, 2, seed=3)) == {False, True}
    assert len(set(to.fill.uniform(np.empty(50, "uint64"), 0, 2**64, seed=3) >> 62)) == 4
    exact = to.fill.gaussian(np.empty(500), 0, 100, seed=3)
    assert_array_equal(to.fill.gaussian(np.empty(500, "int8"), 0, 100, seed=3), np.rint(exact).clip(-128, 127))
    short = to.fill.gaussian(blank(backend, [500], "float32"), 0, 100, seed=3, bits=2)
    assert_array_equal(backend.get(short), np.trunc(exact * 4) / 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: to.fill.constant([0.0], 1), TypeError, "out must be an array"),
        (lambda: to.fill.constant(np.broadcast_to(0.0, 3), 1), ValueError, "read-only"),
        (lambda: to.fill.constant(np.ones(2), 1j), TypeError, "value is 1j, which is complex"),
        (lambda: to.fill.constant(np.ones(2, int), 0.5), TypeError, "does not fit int64"),
        (lambda: to.fill.constant(np.ones(2, "uint8"), 256), OverflowError, "out of the range of uint8"),
        (lambda: to.fill.sequential(np.ones(2, int), step=0.5), TypeError, "step is 0.5"),
        (lambda: to.fill.linear(np.ones((2, 2)), [1]), ValueError, "one step for each axis"),
        (lambda: to.fill.uniform(np.ones(2), 1, 1, seed=0), ValueError, "no float64 is at least low=1.0 and below"),
        (lambda: to.fill.uniform(np.ones(2), seed=-1), ValueError, "seed=-1"),
        (lambda: to.fill.gaussian(np.ones(2), seed=0, bits=0.5), ValueError, "bits=0.5"),
        (lambda: to.fill.copy_diagonal_in(np.ones((2, 3)), [1, 2, 3]), ValueError, r"diagonal of out has shape \(2,\)"),
        (lambda: to.compare.bit_equal(np.ones(2), np.ones(1)), ValueError, r"operand 1 has shape \(1,\)"),
        (lambda: to.compare.bit_equal(np.ones(2), np.ones(2, int)), TypeError, "float64 and int64"),
        (lambda: to.compare.relatively_equal(np.ones(2), np.ones(2), -1, 0), ValueError, "epsilon=-1"),
    ],
    ids=range(14),
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, to.TensorOpsError)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_bit_equality(backend, dtype):
    a = cases.view(np.random.default_rng(0), (5, 60), dtype, "reversed")
    a[0, :2] = np.nan, 0

    def after_flipping(element, byte, bit):
        b = a.copy()
        b[0, element : element + 1].view(np.uint8)[byte] ^= bit
        answer = backend.get(to.compare.bit_equal(backend.put(a), backend.put(b)))
        assert (answer.shape, answer.dtype) == ((), bool)
        return answer

    assert after_flipping(0, 0, 0)
    assert not after_flipping(0, 0, 1)  # Another NaN.
    assert not after_flipping(1, -1, 128)  # A negative zero.


def test_relative_equality(backend):
    for x, y, expected in [
        (100, 100.19, True),
        (100, 100.21, False),
        (0, 0.9e-5, True),
        (0, 1.1e-5, False),
        (np.inf, np.inf, True),
        (np.inf, 1e308, False),
        (1.7e308, 1.6e308, False),
        (np.nan, np.nan, False),
    ]:
        a, b = backend.put(np.array([1.0, x])), backend.put(np.array([1.0, y]))
        assert backend.get(to.compare.relatively_equal(a, b, 1e-3, 1e-2)) == expected, (x, y)
    assert not to.compare.relatively_equal(np.array([2**60]), np.array([2**60 + 1]), 0, 0)
    assert to.compare.relatively_equal(np.array([3], "uint8"), np.array([3 + 1e-4j], "complex64"), 1e-3, 0)
    assert to.compare.relatively_equal(np.ones(0), np.ones(0), 0, 0)
