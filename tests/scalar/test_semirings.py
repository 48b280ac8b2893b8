"""Contractions under other arithmetic, against the whole iteration space spelled out."""

import functools
import tracemalloc

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.effort import treat_small_problems_as_large
from tests.support.oracle import aligned, assert_close, widened

SEMIRINGS = [
    ("max_plus", np.maximum, np.add, -np.inf),
    ("Min Plus", np.minimum, np.add, np.inf),
    ("max_times", np.maximum, np.multiply, 0),
    ("log", np.logaddexp, np.add, -np.inf),
    ("boolean", np.logical_or, np.logical_and, False),
    (("max", np.minimum, -np.inf), np.maximum, np.minimum, -np.inf),
    ((lambda x, y: np.where(x < y, x, y), lambda x, y: x + y + 1, np.inf), np.minimum, lambda x, y: x + y + 1, np.inf),
]


def spelled_out(expr, operands, add, multiply, identity):
    *terms, output = expr.replace("->", ",").split(",")
    labels = output + "".join(sorted(set("".join(terms)) - set(output)))
    spread = [aligned(array, term, labels) for array, term in zip(operands, terms, strict=True)]
    products = np.asarray(functools.reduce(multiply, spread))
    return add.reduce(products, axis=tuple(range(len(output), len(labels))), initial=identity)


@pytest.mark.parametrize("seed", range(28))
def test_any_network(backend, seed, monkeypatch):
    treat_small_problems_as_large(backend, monkeypatch, seed)
    rng, (semiring, add, multiply, identity) = np.random.default_rng([24, seed]), SEMIRINGS[seed % 7]
    expr, shapes = cases.equation(rng, 1 + seed // 7, most_points=4000)
    dtype = np.dtype(cases.pick(rng, ["float16", "float32", "float64"]))
    operands = [cases.view(rng, shape, dtype, writable=True) for shape in shapes]
    for operand in operands:
        operand[...] = abs(operand) * (rng.random(operand.shape) < 0.7)
    expected = spelled_out(expr, list(map(widened, operands)), add, multiply, identity)
    dtype = np.dtype(bool) if semiring == "boolean" else dtype
    c, beta = abs(cases.values(rng, np.shape(expected), dtype)), seed // 3 % 2
    expected, placed = add(expected, widened(c)) if beta else expected, list(map(backend.put, operands))
    for _ in each_candidate():
        result = to.Contraction(expr, *placed, semiring=semiring).execute(
            *placed, beta=beta, c=backend.put(np.asarray(c))
        )
        assert_close(backend.get(result), expected, dtype)


@pytest.mark.parametrize(
    ("expr", "extents", "dtype", "kind", "number"),
    [
        ("ik,kj->ij", {"i": 130, "j": 150, "k": 21}, "float32", "packed", 0),
        ("ki,jk->ji", {"i": 128, "j": 256, "k": 16}, "float32", "packed", 1),
        ("bkil,ljbk->jbi", {"b": 3, "i": 70, "j": 45, "k": 5, "l": 7}, "float16", "reversed", 3),
        ("iak,kj->aji", {"a": 13, "i": 30, "j": 140, "k": 5}, "float64", "misaligned", 6),
    ],
)
def test_matrix_products_large_enough_to_block(backend, expr, extents, dtype, kind, number):
    rng, (semiring, add, multiply, identity) = np.random.default_rng(25), SEMIRINGS[number]
    a, b, c = (cases.view(rng, [extents[m] for m in term], dtype, kind) for term in expr.replace("->", ",").split(","))
    a[(1,) * a.ndim], b[(0,) * b.ndim] = np.nan if number < 6 else np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = add(spelled_out(expr, [a.astype(float), b.astype(float)], add, multiply, identity), c)
    placed = backend.put(a), backend.put(b)
    for _ in each_candidate():
        out = backend.put(c.copy())
        to.Contraction(expr, *placed, semiring=semiring).execute(*placed, beta=1, out=out)
        assert_close(backend.get(out), expected, dtype, scale=10)


def test_no_cubic_intermediate():
    a = cases.values(np.random.default_rng(0), (300, 300), "float32")
    tracemalloc.start()
    result = to.contract("ij,jk", a, a, semiring="max_plus")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes * 300 / 20
    np.testing.assert_array_equal(result[7], (a[7, :, None] + a).max(axis=0))


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int32", "int32"), ("uint64", "int64")])
def test_xor_popcount(backend, left, right):
    rng = np.random.default_rng(26)
    a, b = cases.values(rng, (150, 13), left), cases.values(rng, (140, 13), right)
    bits = [np.unpackbits(x.view(np.uint8), axis=1).astype(float) for x in (a, b)]
    expected = bits[0] @ (1 - bits[1]).T + (1 - bits[0]) @ bits[1].T
    result = to.contract("ik,jk->ij", backend.put(a), backend.put(b), semiring="xor_popcount")
    assert_close(backend.get(result), expected, "int64")


@pytest.mark.parametrize(
    ("operand", "result", "largest"),
    [("int8", None, 9), ("int16", "uint16", 300), ("int32", "int64", 2**31), ("int64", "uint64", 2**32)],
)
def test_saturating_clamps_the_exact_sum(backend, operand, result, largest):
    rng, limits = np.random.default_rng(27), np.iinfo(result or operand)
    a, b = (rng.integers(-largest, largest, shape).astype(operand) for shape in [(9, 40), (40, 11)])
    exact = np.clip(a.astype(object) @ b.astype(object), limits.min, limits.max)
    assert {limits.min, limits.max} < set(exact.flat)
    placed = backend.put(a), backend.put(b)
    out = to.contract("ik,kj", *placed, semiring="saturating", dtype=result)
    assert (backend.get(out).dtype, backend.get(out).tolist()) == (limits.dtype, exact.tolist())
    to.contract("ik,kj", *placed, semiring="saturating", beta=1, out=out)
    assert backend.get(out).tolist() == np.clip(2 * exact, limits.min, limits.max).tolist()


def test_integers_accumulate_in_a_wider_type(backend):
    a = cases.values(np.random.default_rng(28), (70, 70), "int8")
    for _ in each_candidate():
        result = to.Contraction("ij,jk", *[backend.put(a)] * 2, dtype="int32").execute(*[backend.put(a)] * 2)
        assert_close(backend.get(result), a.astype(int) @ a.astype(int), "int32")


def test_sums_of_nothing():
    a, b = np.ones((1, 0), "int16"), np.ones((0, 1), "int16")
    names = ["max_plus", "min_plus", "max_times", "log", "boolean", "xor_popcount", "saturating", ("mul", "add", 1)]
    results = [to.contract("ij,jk", a, b, semiring=name).item() for name in names]
    assert results == [-(2**15), 2**15 - 1, 0, -np.inf, False, 0, 0, 1]


@pytest.mark.parametrize(
    ("keywords", "count", "error", "message"),
    [
        ({"semiring": "tropical"}, 2, ValueError, r"'max_plus', .* nor a tuple \(add, multiply, identity\)"),
        ({"semiring": ("sub", "mul", 0)}, 2, ValueError, "the semiring's add='sub' is not one of"),
        ({"semiring": ("max", "add", "low")}, 2, TypeError, "identity is a number"),
        ({"semiring": "max_plus", "alpha": 2}, 2, ValueError, "alpha=2, but under a semiring alpha is 1"),
        ({"semiring": "max_plus", "dtype": int}, 2, TypeError, "would lose part of it"),
        ({"semiring": "xor_popcount"}, 3, ValueError, "takes 2 operands, not 3"),
        ({"semiring": "saturating"}, 2, TypeError, "takes and gives integers, not float64"),
    ],
    ids=range(7),
)
def test_errors(keywords, count, error, message):
    with pytest.raises(error, match=message) as raised:
        to.contract(",".join("i" * count), *[np.ones(2)] * count, **keywords)
    assert isinstance(raised.value, to.TensorOpsError)
