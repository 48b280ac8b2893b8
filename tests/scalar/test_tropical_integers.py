"""Max-plus and min-plus on integers, against Python's numbers with real infinities."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorops as to
from tests.support.candidates import each_candidate
from tests.support.oracle import INTEGERS

INFINITIES = {"max_plus": -math.inf, "min_plus": math.inf}
SUMS = {"max_plus": np.maximum, "min_plus": np.minimum}
each_semiring = pytest.mark.parametrize("semiring", INFINITIES)


def meant(array, semiring):
    """The numbers that the elements stand for. An unsigned type has no minus infinity."""
    numbers = array.astype(object)
    end = np.iinfo(array.dtype).max if semiring == "min_plus" else np.iinfo(array.dtype).min
    return np.where(array == end, INFINITIES[semiring], numbers) if end else numbers


def stored(numbers, dtype):
    if np.dtype(dtype).kind != "f":
        numbers = np.clip(numbers, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return numbers.astype(dtype)


def product(semiring, a, b):
    return SUMS[semiring].reduce(a[:, :, None] + b, axis=1)


def weights(seed, shape, dtype, semiring, largest=20, infinite=0.6):
    """Small numbers and infinities. The first row and column are all infinite, so that some results are."""
    rng = np.random.default_rng(seed)
    numbers = rng.integers(-largest * (np.dtype(dtype).kind == "i"), largest, shape).astype(object)
    numbers[rng.random(shape) < infinite] = numbers[0] = numbers[:, 0] = INFINITIES[semiring]
    return stored(numbers, dtype)


@each_semiring
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_infinity_absorbs_and_finite_products_saturate(backend, semiring, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = stored(np.array([low, low + 1, low // 2, -3, 0, 1, 5, high // 2 + 1, high - 1, high], object), dtype)
    result = to.contract("i,j->ij", backend.put(edges), backend.put(edges), semiring=semiring)
    expected = stored(np.add.outer(meant(edges, semiring), meant(edges, semiring)), dtype)
    np.testing.assert_array_equal(backend.get(result), expected, strict=True)
    for position in 0, -1:
        alone = backend.put(edges[position, ...].copy())
        assert backend.get(to.contract(",", alone, alone, semiring=semiring)) == expected[position, position]


@pytest.mark.parametrize("semiring", [("max", "add", -np.inf), (np.maximum, lambda x, y: x + y, -128)], ids=range(2))
def test_the_same_semiring_as_a_tuple(backend, semiring):
    a, b = backend.put(np.array([-128, 3], "int8")), backend.put(np.array([-1, -9], "int8"))
    assert backend.get(to.contract("i,i", a, b, semiring=semiring)) == -6


@each_semiring
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int8", "int32", "int32"),
        ("int8", "int8", "int64"),
        ("uint8", "int8", "int16"),
        ("int32", "int32", "int8"),
        ("int64", "int64", "uint64"),
        ("uint64", "uint16", "int64"),
        ("int8", "uint8", "float32"),
        ("uint64", "int64", "float64"),
    ],
)
def test_an_infinity_survives_conversion(backend, semiring, left, right, result):
    a, b = weights(0, (7, 4), left, semiring, 100), weights(1, (4, 6), right, semiring, 100)
    c = weights(2, (7, 6), left, semiring, 100)
    expected = SUMS[semiring](product(semiring, meant(a, semiring), meant(b, semiring)), meant(c, semiring))
    a, b, c = map(backend.put, (a, b, c))
    actual = to.contract("ij,jk", a, b, semiring=semiring, dtype=result, beta=1, c=c)
    np.testing.assert_array_equal(backend.get(actual), stored(expected, result), strict=True)


def test_byte_order_and_empty_sums():
    a = np.array([2**15 - 1, 4], ">i2")
    assert to.contract("i,->i", a, np.int32(-1), semiring="min_plus").tolist() == [2**31 - 1, 3]
    assert to.contract("i,i", a[:0], a[:0], semiring="min_plus", dtype="int8") == 127


@pytest.mark.parametrize(("semiring", "left"), [("max_plus", "int32"), ("min_plus", "int8")])
def test_every_candidate_for_a_product_large_enough_to_block(backend, semiring, left):
    a, b = weights(3, (130, 21), left, semiring), weights(4, (21, 150), "int32", semiring)
    expected = stored(product(semiring, meant(a, semiring), meant(b, semiring)), "int32")
    placed = backend.put(a), backend.put(b)
    for _ in each_candidate():
        result = to.Contraction("ij,jk", *placed, semiring=semiring).execute(*placed)
        np.testing.assert_array_equal(backend.get(result), expected)


@each_semiring
@pytest.mark.parametrize("keywords", [{}, {"constants": (0, 1)}, {"memory_limit": 2**12}], ids=str)
def test_networks_slices_constants_and_executors(backend, semiring, keywords):
    types, extent = ["int8", "int16", "int32", "int8"] * 2, 40 if "memory_limit" in keywords else 6
    arrays = [weights(n, (extent, extent), dtype, semiring, 10) for n, dtype in enumerate(types)]
    expected = meant(arrays[0], semiring).astype(float)
    for array in arrays[1:]:
        expected = product(semiring, expected, meant(array, semiring).astype(float))
    c = weights(9, expected.shape, "int8", semiring, infinite=0.9)
    expected = stored(SUMS[semiring](expected, meant(c, semiring)), "int8")
    placed, expr = list(map(backend.put, arrays)), "ab,bc,cd,de,ef,fg,gh,hi->ai"
    operation = to.Contraction(expr, *placed, semiring=semiring, dtype="int8", **keywords)
    with ThreadPoolExecutor(2) as pool:
        for executor in None, pool:
            out = backend.put(c.copy())
            operation.execute(*placed[len(keywords.get("constants", ())) :], beta=1, out=out, executor=executor)
            np.testing.assert_array_equal(backend.get(out), expected)
    assert (operation.explain().slices > 1) == ("memory_limit" in keywords)
