"""The operators that cuTENSOR lacks, the ufuncs that can be traced, and the table in the docs, against NumPy."""

import itertools
import math
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import tensorops as to
from tensorops.scalar import numpy_forms
from tensorops.scalar.tracing import UFUNCS
from tests.support.oracle import ALL_TYPES, BFLOAT16, assert_close, is_exact

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMPY_TYPES = [dtype for dtype in ALL_TYPES if dtype != BFLOAT16]
NUMPY_UFUNCS = [getattr(np, name) for name in UFUNCS if hasattr(np, name)]
UNARY = {"log10": np.log10, "cbrt": np.cbrt, "sign": np.sign, "trunc": np.trunc, "square": np.square}
UNARY |= {"round": lambda x: x if is_exact(x.dtype) else np.round(x), "isfinite": np.isfinite, "not": np.logical_not}
BINARY = {"sub": np.subtract, "div": np.divide, "mod": np.mod, "pow": np.power, "logaddexp": np.logaddexp}
BINARY |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
BINARY |= {"ge": np.greater_equal, "and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
BINARY |= {"safe_div": lambda x, y: np.where(y == 0, 0, x / y)}


def samples(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        return np.concatenate([np.array([0, 1, 2, 3, 7, 8, 64, 100, -1, -2, -7]).astype(dtype), ends])
    if dtype.kind == "c":
        return np.array([0, 1, -2, 3, 0.5j, 0.5 + 2j, 0.5 - 1j, -1.5 + 0.25j, complex(np.nan, 1)], dtype)
    return np.array([np.nan, np.inf, -np.inf, 0, -0.0, 2**-10, 0.5, -0.75, 1, -1, 1.5, 2.5, -2.5, 3, 7, -20], dtype)


def arguments(function, dtypes):
    """Every combination of samples, but for the negative integer exponents that NumPy refuses."""
    columns = [grid.ravel() for grid in np.meshgrid(*map(samples, dtypes))]
    if function is np.power and is_exact(np.result_type(*dtypes)):
        return [column[columns[1] >= 0] for column in columns]
    return columns


def reference(function, columns):
    """NumPy's result, with inexact ones recomputed in double precision; None if NumPy has none."""
    try:
        result = function(*columns)
    except TypeError:
        return None, None
    if is_exact(result.dtype):
        return result, result.dtype
    return function(*(x.astype(np.result_type(x, np.float64)) for x in columns)), result.dtype


def assert_matches(actual, expected, dtype):
    if dtype.kind == "c":  # Which part of a complex result is NaN or infinite is left open.
        finite = np.isfinite(expected.astype(dtype))
        assert not np.isfinite(actual[~finite]).any()
        actual, expected = actual[finite], expected[finite]
    assert_close(actual, expected, dtype, ulps=16)


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_a_named_operator_follows_numpy_on_every_type(name):
    function = (UNARY | BINARY)[name]
    for dtype in NUMPY_TYPES:
        columns = arguments(function, [dtype] * (1 if name in UNARY else 2))
        expected, result_dtype = reference(function, columns)

        def run(columns=columns):
            if name in UNARY:
                return to.permute("i", *columns, op_a=name.upper())
            return to.elementwise_binary("i,i", *columns, op_ac=name.title())

        if expected is None:
            with pytest.raises(TypeError, match=f"'{name}' is not defined for {dtype}"):
                run()
        else:
            assert_matches(run(), expected, result_dtype)


def is_left_out(ufunc, dtypes):
    kind = np.result_type(*dtypes).kind
    if ufunc in (np.exp2, np.expm1, np.log2, np.log1p):
        return kind == "c"
    return (ufunc is np.reciprocal and kind in "biu") or (ufunc in (np.conjugate, np.positive) and kind == "b")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float32", "float64", "complex64"])
def test_every_traced_ufunc_follows_numpy(backend, dtype):
    """One kernel for each type of result, in which a coordinate picks the ufunc."""
    x, y = arguments(None, [dtype, dtype])
    ufuncs = [ufunc for ufunc in NUMPY_UFUNCS if not is_left_out(ufunc, [dtype])]
    if x.dtype.kind == "c":  # The branch points of these are tested elsewhere.
        ufuncs = [ufunc for ufunc in ufuncs if not ufunc.__name__.startswith("arc")]
    functions = [
        lambda x, y, ufunc=ufunc: (
            ufunc(x, y & 7) if ufunc is np.power and dtype[0] == "i" else ufunc(*(x, y)[: ufunc.nin])
        )
        for ufunc in ufuncs
    ]
    groups = defaultdict(list)
    for ufunc, function in zip(ufuncs, functions, strict=True):
        expected, result_dtype = reference(function, [x, y])
        if expected is not None:
            groups[result_dtype].append((ufunc, function, expected))
    for result_dtype, group in groups.items():

        def picked(k, x, y, group=group):
            value = group[0][1](x, y)
            for number, (_, function, _) in enumerate(group):
                value = np.where(k == number, function(x, y), value)
            return value

        results = backend.get(to.map("k,i,i->ki", picked, to.Coordinate(len(group)), backend.put(x), backend.put(y)))
        for result, (ufunc, _, expected) in zip(results, group, strict=True):
            try:
                assert_matches(result, expected, result_dtype)
            except AssertionError as error:
                error.add_note(ufunc.__name__)
                raise


@pytest.mark.parametrize("ufunc", [np.add, np.divide, np.less, np.equal, np.hypot, np.left_shift], ids=str)
def test_mixed_types_promote_as_in_numpy(ufunc):
    for dtypes in itertools.product(NUMPY_TYPES, repeat=2):
        columns = arguments(ufunc, dtypes)
        expected, result_dtype = reference(ufunc, columns)
        if expected is None:
            with pytest.raises(TypeError, match="not defined"):
                to.map("i,i", ufunc, *columns)
        else:
            assert_matches(to.map("i,i", ufunc, *columns), expected, result_dtype)


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_the_error_functions(backend, name, monkeypatch):
    a = samples("float64")
    expected = np.array([getattr(math, name)(x) for x in a])
    assert_close(backend.get(to.permute("i", backend.put(a), op_a=name)), expected, "float64")
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    monkeypatch.setattr(numpy_forms, "_special_function", numpy_forms._special_function.__wrapped__)
    assert_close(to.permute("i", a.astype("float32"), op_a=name), expected, "float32")


def test_a_negative_integer_power_drops_its_fraction(backend):
    base, exponent = backend.put(np.array([1, -1, -1, 2, 0, 3])), backend.put(np.array([-3, -3, -2, -1, -1, 2]))
    assert backend.get(to.elementwise_binary("i,i", base, exponent, op_ac="pow")).tolist() == [1, -1, 1, 0, 0, 9]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint64", "float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("number", [2, 0.1, 1j])
def test_a_python_number_takes_the_arrays_type(backend, dtype, number):
    array = np.array([0.1, 2, 255]).astype(dtype)
    placed, expected = backend.put(array), to.map("i", lambda x, y: x * y, array, number)
    assert dtype == "bfloat16" or expected.dtype == (array * number).dtype
    with to.ElementwiseBinary(",i", type(number)(1), placed, op_ac="mul") as operation:
        results = [operation.execute(number, placed), to.elementwise_binary("i,", placed, number, op_ac="mul")]
    results.append(to.elementwise_trinary(",i,", number, placed, 0, op_ab="mul"))
    for result in results:
        np.testing.assert_array_equal(backend.get(result), expected, strict=True)


def test_a_python_number_at_the_edges_of_the_arrays_type():
    tenth, pixels = np.array([0.1], "float32"), np.array([128], "uint8")
    assert to.elementwise_binary("i,", tenth, 0.1, op_ac="eq").tolist() == [True]
    assert to.elementwise_binary("i,", tenth * 0, 0.1, out=np.empty(1)).tolist() == [0.1]
    assert to.elementwise_binary("i,", pixels, 256, op_ac="div").tolist() == [0.5]
    assert to.elementwise_binary("i,", pixels, -1, op_ac="gt").tolist() == [True]
    assert to.elementwise_binary("i,", np.array([2**64 - 2], "uint64"), 1).tolist() == [2**64 - 1]
    assert to.elementwise_binary("i,", pixels, 2, op_c="sqrt", op_ac="mul").tolist() == [128 * np.sqrt(2)]
    assert to.ElementwiseTrinary("i,,", pixels, 1, 0, op_b="neg").execute(pixels, 200, 0).tolist() == [-72]
    assert to.ElementwiseBinary("i,", pixels, np.int64(0)).execute(pixels, 256).tolist() == [384]
    with pytest.raises(TypeError, match=r"operand 1 is 0\.5, which does not fit uint8"):
        to.ElementwiseBinary("i,", pixels, 1).execute(pixels, 0.5)
    with pytest.raises(OverflowError, match="'i,': the integer 256 is out of the range of uint8"):
        to.ElementwiseBinary("i,", pixels, 1).execute(pixels, 256)


def test_safe_div_keeps_the_sign_of_a_stated_zero():
    for zero in (0.0, -0.0):
        assert np.signbit(to.elementwise_binary(",", 1.0, 0.0, op_ac="safe_div", on_zero=zero)) == np.signbit(zero)


def test_safe_div_gives_the_stated_value(backend):
    a, c = backend.put(np.array([1, 0, 6], "float32")), backend.put(np.array([0, -0.0, 4], "float32"))
    assert backend.get(to.elementwise_binary("i,i", a, c, op_ac="safe_div")).tolist() == [0, 0, 1.5]
    result = backend.get(to.elementwise_binary("i,i", a, c, op_ac="safe_div", on_zero=-9, alpha=2))
    assert (result.tolist(), result.dtype) == ([-9, -9, 3], "float32")
    whole = np.array([100, 100], "int8"), np.array([0, 8], "int8")
    assert to.elementwise_binary("i,i", *whole, op_ac="safe_div", on_zero=np.inf, alpha=3).tolist() == [np.inf, 37.5]
    with pytest.raises(ValueError, match="on_zero is for 'safe_div'"):
        to.elementwise_binary("i,i", a, c, op_ac="div", on_zero=1)


def test_operators_that_do_not_commute_keep_their_order(backend):
    a, b, c = (np.array(values, "float32") for values in ([8, 9], [2, 3], [1, 2]))
    placed = [backend.put(x) for x in (a, b, c)]
    for nest, expected in [("left", a / b - 2 * c), ("right", a - b / (2 * c))]:
        result = to.elementwise_trinary("i,i,i", *placed, op_ab="div", op_abc="sub", gamma=2, nest=nest)
        np.testing.assert_array_equal(backend.get(result), expected)


def test_a_test_inside_arithmetic_counts_as_zero_or_one(backend):
    a = backend.put(np.array([1, np.inf]))
    result = to.elementwise_binary("i,i", a, a, op_a="isfinite", op_c="isfinite", dtype=float)
    assert backend.get(result).tolist() == [2, 0]
    assert backend.get(to.reduce("i->", a, op_a="isfinite", dtype="int32", alpha=3)) == 3


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_a_permutation_converts_between_any_two_types():
    for source, target in itertools.product(ALL_TYPES, repeat=2):
        a = np.array([[0, 1], [2.75, 127]]).astype(source)
        expected = (a if target.kind == "c" else a.real).astype(target).T
        for result in (
            to.permute("ij->ji", a, dtype=target),
            to.map("ij->ji", "identity", a, out=np.empty((2, 2), target)),
        ):
            assert result.dtype == target
            np.testing.assert_array_equal(result, expected)


def test_conversions_of_integers_lose_no_digits(backend):
    assert backend.get(to.permute("i", backend.put(np.array([2**62 + 1, -1])), dtype="uint64")).tolist() == [
        2**62 + 1,
        2**64 - 1,
    ]
    assert backend.get(to.permute("i", backend.put(np.array([-2.75, 1e3])), dtype="int16")).tolist() == [-2, 1000]


@pytest.mark.gpu
def test_a_permutation_transfers_both_ways():
    import cupy

    a, there, back = np.arange(6.0).reshape(2, 3), cupy.empty((3, 2), "float32"), np.empty((2, 3), "float64")
    assert to.permute("ij->ji", a, out=there, device="cuda:0") is there
    assert to.permute("ji->ij", there, out=back, device="cuda:0") is back
    np.testing.assert_array_equal(back, a)


def test_the_table_in_the_docs_is_true():
    section = (Path(__file__).parents[2] / "docs/api.md").read_text().partition("## Operators")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
    table = {name: cells for names, *cells in rows for name in re.findall(r"`(\w+)`", names)}
    assert set(table) == {*to.UnaryOperator, *to.BinaryOperator}
    for (name, cells), dtype in itertools.product(table.items(), ALL_TYPES):
        a, cell = np.ones(1, dtype), cells[{"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)]
        meanings = {"same": dtype, "real": a.real.dtype, "float": {1: "f2", 2: "f4"}.get(dtype.itemsize, "f8")}
        try:
            if name in list(to.UnaryOperator):
                result = to.permute("i", a, op_a=name)
            else:
                result = to.elementwise_binary("i,i", a, a, op_ac=name)
        except TypeError:
            assert cell == "\N{EN DASH}", (name, dtype)
        else:
            assert result.dtype == meanings.get(cell, cell), (name, dtype)
