"""Each operator on each kind of element, special values included."""

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.oracle import ALL_TYPES, BINARY, UNARY, assert_close, widened

REALS = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, 1e-6, -1e-6, 0.3, -0.9, 1, -1, 1.5, -2.5, 20, -20, 70, -70, 3e4]
PARTS = [0, -0.0, 1e-6, -0.3, 0.8, 1.5, -4, 30]
REAL_ONLY = {"relu", "ceil", "floor", "sigmoid", "swish", "mish", "soft_plus", "soft_sign"}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_unary_on_reals(backend, name, dtype):
    a = np.array(REALS, dtype)
    with np.errstate(all="ignore"):
        expected = UNARY[name](widened(a))
    for _ in each_candidate():
        assert_close(
            backend.get(to.Permutation("i", backend.put(a), op_a=name).execute(backend.put(a))), expected, dtype
        )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", sorted(UNARY.keys() - REAL_ONLY))
def test_unary_on_complex_numbers_and_their_branch_cuts(backend, name, dtype):
    a = np.array([complex(re, im) for re in PARTS for im in PARTS if re or im], dtype)
    expected = UNARY[name](widened(a))
    result = backend.get(to.permute("i", backend.put(a), op_a=name))
    assert_close(result, expected, a.real.dtype if name == "abs" else dtype)


@pytest.mark.parametrize("name", sorted(REAL_ONLY))
def test_real_operators_refuse_complex_numbers(name):
    with pytest.raises(TypeError, match=f"'{name}' is not defined for complex128"):
        to.permute("i", np.ones(2, complex), op_a=name)


@pytest.mark.parametrize(("dtype", "lifted"), [("bool", "float16"), ("int16", "float32"), ("uint32", "float64")])
def test_float_operators_lift_integers_as_numpy_does(backend, dtype, lifted):
    a = np.array([0, 1, 4, 90]).astype(dtype)
    assert_close(backend.get(to.permute("i", backend.put(a), op_a="sqrt")), np.sqrt(a.astype(float)), lifted)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_and_reductions_propagate_nan_and_infinity(backend, name, dtype):
    pairs = np.array([(x, y) for x in REALS for y in REALS], dtype)
    x, y = pairs[:, 0].copy(), pairs[:, 1].copy()
    with np.errstate(all="ignore"):
        expected = BINARY[name](widened(x), widened(y))
    x, y, pairs = map(backend.put, (x, y, pairs))
    for _ in each_candidate():
        assert_close(backend.get(to.ElementwiseBinary("i,i", x, y, op_ac=name).execute(x, y)), expected, dtype)
        assert_close(backend.get(to.Reduction("ij->i", pairs, op=name).execute(pairs)), expected, dtype)


def test_the_largest_magnitude_of_complex_numbers_is_real(backend):
    a = cases.values(np.random.default_rng(0), (9, 300), "complex64")
    result = to.reduce("ij->i", backend.put(a), op="max", op_a="abs", alpha=2)
    assert_close(backend.get(result), 2 * np.abs(widened(a)).max(axis=1), "float32")


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_transpose_leaves_infinities_as_they_are(backend, dtype):
    a = np.array([[complex(np.inf, 1), complex(2, -np.inf), 3], [complex(np.nan, 4), 5j, 6]], dtype)
    for _ in each_candidate():
        result = backend.get(to.Permutation("ij->ji", backend.put(a)).execute(backend.put(a)))
        np.testing.assert_array_equal([result.real, result.imag], [a.T.real, a.T.imag])


def test_a_zero_scalar_drops_its_term(backend):
    a, c = backend.put(np.array([np.nan, np.inf, 1])), backend.put(np.array([1.0, 2, 3]))
    for _ in each_candidate():
        result = to.ElementwiseBinary("i,i", a, c).execute(a, c, alpha=0, gamma=2)
        np.testing.assert_array_equal(backend.get(result), [2, 4, 6])


@pytest.mark.parametrize("length", [8, 100_000])
def test_with_alpha_zero_the_operands_do_not_matter(backend, length):
    a, c = backend.put(np.full((8, length), np.nan)), backend.put(np.ones((8, 8)))
    for _ in each_candidate():
        assert (backend.get(to.Contraction("ik,jk", a, a).execute(a, a, alpha=0, beta=2, c=c)) == 2).all()
        assert (backend.get(to.Permutation("ik->ki", a).execute(a, 0)) == 0).all()
        for name in BINARY:
            assert (backend.get(to.Reduction("ik->i", a, op=name).execute(a, 0, 2, c[0])) == 2).all()


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", ALL_TYPES, ids=str)
def test_every_cast_follows_numpy(backend, source):
    a = np.array([0, 1, 2.75, 100.5, 127]).astype(source)
    for target in ALL_TYPES:
        result = backend.get(to.einsum("i->i", backend.put(a), dtype=target, casting="unsafe"))
        assert result.dtype == target
        np.testing.assert_array_equal(result, (a if target.kind == "c" else a.real).astype(target))
