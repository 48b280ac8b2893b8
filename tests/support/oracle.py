"""The right answers: unoptimised numpy.einsum and ufuncs, in wider precision."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")]
BLAS_TYPES = [np.dtype(name) for name in ("float32", "float64", "complex64", "complex128")]
INEXACT = [np.dtype("float16"), BFLOAT16, *BLAS_TYPES]
ALL_TYPES = [np.dtype(bool), *INTEGERS, *INEXACT]


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


UNARY = {
    **{
        name: getattr(np, name)
        for name in ["sqrt", "tanh", "exp", "log", "abs", "sin", "cos", "tan", "sinh", "cosh", "ceil", "floor"]
    },
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "identity": lambda x: x,
    "conj": lambda x: x.conj() if x.dtype.kind == "c" else x,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "rcp": lambda x: 1 / x,
    "sigmoid": _sigmoid,
    "swish": lambda x: x * _sigmoid(x),
    "soft_plus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "soft_sign": lambda x: x / (1 + abs(x)),
}
BINARY = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def promoted(operands):
    """NumPy's promotion, where bfloat16 holds the one-byte types and otherwise counts as float32."""
    dtypes = [operand.dtype for operand in operands]
    if BFLOAT16 in dtypes and all(dtype == BFLOAT16 or dtype.itemsize == 1 for dtype in dtypes):
        return BFLOAT16
    return np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def is_exact(dtype):
    return np.dtype(dtype).kind in "biu"


def widened(array, dtype=None):
    """`array` converted to `dtype`, and then held in the widest type of that kind. Integers stay as they are."""
    array = np.asarray(array).astype(dtype or np.asarray(array).dtype)
    if is_exact(array.dtype):
        return array
    return array.astype(np.clongdouble) if array.dtype.kind == "c" else array.astype(np.float64).astype(np.longdouble)


def aligned(array, term, labels):
    """A view with an axis for each of `labels`, ready to broadcast. A label that repeats in `term` takes a diagonal."""
    own = "".join(label for label in labels if label in term)
    return np.einsum(f"{term}->{own}", array)[(*(slice(None) if label in own else None for label in labels), ...)]


def assert_close(actual, expected, dtype, scale=None, ulps=8):
    """Within `ulps` of the arithmetic's precision, relative to `scale`, plus the result's own rounding."""
    dtype, expected = np.dtype(dtype), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    if is_exact(dtype):
        np.testing.assert_array_equal(actual, expected.astype(dtype))
        return
    stored, working = ml_dtypes.finfo(dtype), np.finfo(np.float32 if dtype.itemsize == 2 else dtype)
    with np.errstate(all="ignore"):
        scale = np.abs(expected) if scale is None else scale
        bound = (
            ulps * float(working.eps) * scale + float(stored.eps) * np.abs(expected) + float(stored.smallest_subnormal)
        )
        got, rounded = widened(actual), widened(expected.astype(np.float64) if dtype == BFLOAT16 else expected, dtype)
        wrong = ~((np.abs(got - expected) <= bound) | (got == rounded) | (np.isnan(got) & np.isnan(expected)))
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} wrong: {got[wrong][:4]} for {expected[wrong][:4]}"


def check_contraction(actual, expr, operands, dtype=None, alpha=1, beta=0, c=None, conj=(), ulps=8):
    dtype = np.dtype(dtype or promoted(operands))
    wide = [widened(operand, dtype) for operand in operands]
    wide = [UNARY["conj"](operand) if position in conj else operand for position, operand in enumerate(wide)]
    scalar = (lambda value: np.array(value).astype(dtype)) if is_exact(dtype) else (lambda value: value)
    with np.errstate(all="ignore"):
        expected = np.einsum(expr, *wide) * scalar(alpha)
        scale = None if is_exact(dtype) else np.einsum(expr, *map(np.abs, wide)) * abs(alpha)
        if beta:
            expected = expected + widened(c, dtype) * scalar(beta)
            scale = None if scale is None else scale + np.abs(widened(c) * beta)
    assert_close(actual, expected, dtype, scale, ulps)
