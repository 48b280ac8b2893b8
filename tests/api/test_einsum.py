"""What `einsum` adds to `Contraction`, beyond what NumPy's tests reach."""

import numpy as np
import opt_einsum
import pytest

import tensorops as to
from tests.support import cases
from tests.support.oracle import check_contraction

rng = np.random.default_rng(0)
A, B, C = rng.random((3, 4)), rng.random((4, 5)), rng.random((5, 2))


@pytest.mark.parametrize(
    "optimize",
    [
        *(True, False, None, "greedy", "optimal", " Random Greedy ", "dp", "auto-hq", ("greedy", 10), ["optimal", 1e6]),
        *(["einsum_path", (1, 2), (0, 1)], ["einsum_path", (0, 1, 2)], [(0,), (0, 2), (0, 1)], [[0, 2], [1, 0]]),
        opt_einsum.DynamicProgramming(),
    ],
    ids=lambda optimize: str(optimize).partition(" object")[0],
)
def test_every_form_of_optimize(backend, optimize):
    result = to.einsum("ij,jk,kl", *map(backend.put, (A, B, C)), optimize=optimize)
    check_contraction(backend.get(result), "ij,jk,kl", [A, B, C])


@pytest.mark.parametrize(
    ("optimize", "error", "message"),
    [
        ("fastest", ValueError, "'greedy', .*'optimal'"),
        (3.5, TypeError, "optimize=3.5"),
        ([(0, 1)], ValueError, "leaves 2 of 3"),
        ([(0, 3), (0, 1)], RuntimeError, r"step 0 of the path is \(0, 3\)"),
    ],
)
def test_a_wrong_optimize_is_named(optimize, error, message):
    with pytest.raises(error, match=message):
        to.einsum("ij,jk,kl", A, B, C, optimize=optimize)


@pytest.mark.parametrize(
    ("order", "inputs", "flag"),
    [("C", "F", "C"), ("f", "C", "F"), ("A", "F", "F"), ("A", "C", "C"), ("K", "F", "F"), ("K", "C", "C")],
)
def test_order(backend, order, inputs, flag):
    result = to.einsum("ij,jk", *(backend.put(np.asarray(x, order=inputs)) for x in (A, B)), order=order)
    assert (result.flags.c_contiguous, result.flags.f_contiguous) == (flag == "C", flag == "F")
    check_contraction(backend.get(result), "ij,jk", [A, B])


def test_the_result_is_never_a_view():
    result = to.einsum("ij->ji", A)
    assert not np.shares_memory(result, A)
    np.testing.assert_array_equal(result, A.T)


def test_only_einsum_returns_scalars():
    assert type(to.einsum("ij,ij", A, A)) is np.float64
    assert type(to.contract("ij,ij", A, A)) is np.ndarray


def test_lists_and_scalars_follow_the_arrays(backend):
    result = to.einsum(",ij,j->i", 2, backend.put(A), [1, 0, 0, 1])
    np.testing.assert_allclose(backend.get(result), 2 * (A[:, 0] + A[:, 3]))


def test_dtype_converts_the_operands_first(backend):
    halves = backend.put(np.array([0.5, 1.5, 2.5]))
    assert backend.get(to.einsum("i,i", halves, halves, dtype=np.int32, casting="unsafe")) == 0 + 1 + 4
    with pytest.raises(TypeError, match="operand 0 cannot be cast from float64 to int32 under casting='safe'"):
        to.einsum("i,i", halves, halves, dtype=np.int32)


def test_out_takes_part_in_promotion_and_is_not_narrowed_unasked(backend):
    hundreds, out = backend.put(np.full(2, 100, np.int8)), backend.put(np.zeros((), np.int64))
    assert backend.get(to.einsum("i,i", hundreds, hundreds, out=out)) == 20_000
    with pytest.raises(TypeError, match="result cannot be cast from float64 to float32"):
        to.einsum("ij->i", backend.put(A), out=backend.put(np.zeros(3, np.float32)))


def test_out_may_stretch_a_mode_of_extent_one(backend):
    out = backend.put(np.zeros((3, 5)))
    to.einsum("ij,jk->ik", backend.put(A[:1]), backend.put(B), out=out)
    np.testing.assert_allclose(backend.get(out), np.tile(A[:1] @ B, (3, 1)))


def test_swapped_bytes_and_fields_of_records():
    records = np.zeros((3, 4), [("flag", "i1"), ("value", "f8")])
    records["value"] = A
    out = np.zeros((3, 5), [("flag", "i1"), ("value", ">f8")])
    to.einsum("ij,jk", records["value"], B.astype(">f8"), out=out["value"])
    np.testing.assert_allclose(out["value"], A @ B)
    assert not out["flag"].any()


def test_more_than_52_labels_and_64_modes(backend):
    matrices = [cases.values(rng, (3, 3), float) / 2 for _ in range(70)]
    interleaved = [item for n, matrix in enumerate(matrices) for item in (backend.put(matrix), [n, n + 1])]
    np.testing.assert_allclose(backend.get(to.einsum(*interleaved)), np.linalg.multi_dot(matrices), rtol=1e-7)
    wide = rng.random((2,) * 10 + (1,) * 54)
    result = to.einsum(backend.put(wide), range(64), range(63, -1, -1))
    np.testing.assert_array_equal(backend.get(result), wide.T)


@pytest.mark.parametrize("operand", [np.array(["a"]), np.array([object()]), np.zeros(1, "M8[s]"), None])
def test_what_is_not_a_number_is_refused(operand):
    with pytest.raises(TypeError, match="dtype of operand 0"):
        to.einsum("...", operand)
