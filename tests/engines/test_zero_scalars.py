"""A zero alpha, beta or gamma hides the NaNs and infinities of its term, whichever way the operation runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorops as to
from tests.support.candidates import each_candidate

ZEROS = [0, -0.0, np.float32(0), np.zeros(())]


def spoiled(shape, dtype):
    array = np.ones(shape, dtype)
    array.flat[::3], array.flat[1::7] = np.nan, np.inf
    return array


def zeros_for(dtype):
    """With the numbers that round to zero in its scalars."""
    tiny = [1e-60, np.float64(-1e-60)] if np.finfo(dtype).bits < 64 else []
    return [*ZEROS, *tiny, *([0j] if np.dtype(dtype).kind == "c" else [])]


def assert_all(backend, result, value, operation):
    assert (backend.get(result) == value).all(), operation.explain()


def check_contraction(backend, operation, operands, shape, dtype, **keywords):
    ones, nans = backend.put(np.ones(shape, dtype)), backend.put(spoiled(shape, dtype))
    for zero in zeros_for(dtype):
        out = backend.put(spoiled(shape, dtype))
        assert_all(backend, operation.execute(*operands, alpha=zero, out=out, **keywords), 0, operation)
        assert_all(backend, operation.execute(*operands, alpha=zero, beta=2, c=ones, **keywords), 2, operation)
        assert_all(backend, operation.execute(*operands, alpha=zero, beta=zero, c=nans, **keywords), 0, operation)


@pytest.mark.parametrize(
    ("expr", "shapes", "dtype"),
    [
        ("ik,kj->ij", [(40, 24), (24, 32), (40, 32)], "float64"),
        ("kil,ljk->ji", [(5, 9, 3), (3, 7, 5), (7, 9)], "complex64"),
        ("i,j->ij", [(9,), (7,), (9, 7)], "float32"),
    ],
)
def test_every_candidate_for_a_contraction(backend, expr, shapes, dtype):
    operands = [backend.put(spoiled(shape, dtype)) for shape in shapes[:2]]
    for _ in each_candidate():
        check_contraction(backend, to.Contraction(expr, *operands), operands, shapes[2], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("extents", "dtype", "engine", "name"),
    [
        ((64, 48, 32), "float64", "gemm", "rank"),
        ((64, 48, 32), "complex64", "gemm", "widened"),
        ((65, 47, 33), "float16", "gemm", "padded"),
        ((3001, 2903, 2051), "float32", "gemm", "split"),
        ((2000, 512, 256), "float32", "kernels", "tiled"),
    ],
    ids=str,
)
def test_the_methods_for_large_products(extents, dtype, engine, name):
    import cupy

    a, b = (cupy.asarray(spoiled((rows, extents[2]), dtype)) for rows in extents[:2])
    c, explanations = cupy.ones(extents[:2], dtype), []
    for _ in each_candidate():
        with to.Contraction("ik,jk->ij", a, b, engine=engine, workspace="max") as operation:
            assert not operation.execute(a, b, alpha=0).get().any(), operation.explain()
            assert (operation.execute(a, b, alpha=0, beta=2, c=c).get() == 2).all(), operation.explain()
            explanations.append(str(operation.explain()))
    assert name == "widened" or any(f"({name}" in explanation for explanation in explanations)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_every_candidate_for_the_other_operations(backend, dtype):
    bad, ones = backend.put(spoiled((6, 6), dtype)), backend.put(np.ones((6, 6), dtype))
    for _ in each_candidate():
        permutation, reduction = to.Permutation("ij->ji", bad), to.Reduction("ij->i", bad)
        binary, trinary = to.ElementwiseBinary("ji,ij->ij", bad, bad), to.ElementwiseTrinary("ij,ji,ij", bad, bad, bad)
        for zero in zeros_for(dtype):
            assert_all(backend, permutation.execute(bad, zero), 0, permutation)
            assert_all(backend, reduction.execute(bad, zero, 2, ones[0]), 2, reduction)
            assert_all(backend, reduction.execute(ones, 1, zero, bad[0]), 6, reduction)
            assert_all(backend, binary.execute(bad, ones, zero, 2), 2, binary)
            assert_all(backend, binary.execute(ones, bad, 2, zero), 2, binary)
            assert_all(backend, trinary.execute(bad, ones, bad, zero, 2, zero), 2, trinary)
            assert_all(backend, trinary.execute(ones, bad, ones, 1, zero, 1), 2, trinary)


@pytest.mark.parametrize("keywords", [{}, {"constants": (0, 1)}, {"memory_limit": 2**13}], ids=str)
def test_networks_slices_constants_and_executors(backend, keywords):
    operands = [backend.put(spoiled((40, 40), "float32"))] * 4
    operation = to.Contraction("ab,bc,cd,de->ae", *operands, **keywords)
    operands = operands[len(keywords.get("constants", ())) :]
    check_contraction(backend, operation, operands, (40, 40), "float32")
    with ThreadPoolExecutor(2) as executor:
        check_contraction(backend, operation, operands, (40, 40), "float32", executor=executor)
    assert (operation.explain().slices > 1) == ("memory_limit" in keywords)
    for zero in ZEROS:
        mantissa, exponent = operation.execute_scaled(*operands, alpha=zero)
        assert (backend.get(mantissa).any(), exponent) == (False, 0)


def test_steps_that_may_be_fused(backend):
    operands = [backend.put(spoiled(shape, "float32")) for shape in [(2048, 2), (2, 2048), (2048, 2)]]
    for _ in each_candidate():
        operation = to.Contraction("ab,bc,cd->ad", *operands, optimize=[(0, 1), (0, 1)])
        assert_all(backend, operation.execute(*operands, alpha=0), 0, operation)


def test_a_scaled_result_keeps_an_alpha_that_is_too_small_for_its_type(backend):
    a = backend.put(np.ones(2, "float32"))
    mantissa, exponent = to.Contraction("i,i", a, a).execute_scaled(a, a, alpha=1e-60)
    assert (backend.get(mantissa), exponent) == (2, -60)
