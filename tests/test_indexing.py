"""Gather, scatter and masks, against NumPy's indexing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorops as to
from tests.support import cases
from tests.support.oracle import BFLOAT16, assert_close, widened

A = np.arange(60.0).reshape(5, 3, 4)
ROWS, COLUMNS = np.array([4, 0, -1, 2], "int8"), np.array([3, 3, 0, 1], "uint64")
EACH_ROW = np.array([[0, 2], [1, 1], [2, -3], [0, 0], [-1, 1]])


@pytest.mark.parametrize(
    ("expr", "indices", "expected"),
    [
        ("ijk,n->njk", [ROWS], A[ROWS]),
        ("i...,n->...n", [ROWS], A[ROWS].transpose(1, 2, 0)),
        ("ijk,mn->kinm", [EACH_ROW], A[:, EACH_ROW].transpose(3, 0, 2, 1)),
        ("ijk,in->ink", [EACH_ROW], np.take_along_axis(A, EACH_ROW[..., None], axis=1)),
        ("ijk,n,n->jn", [ROWS, COLUMNS], A[ROWS, :, COLUMNS].T),
        ("ijk,m,n->mjn", [ROWS, COLUMNS], A[ROWS][:, :, COLUMNS]),
        ("ijk,,,->", [np.array(1), np.array(2), np.array(3)], A[1, 2, 3]),
        ("ijk,n->njk", [ROWS[:0]], A[:0]),
    ],
    ids=range(8),
)
def test_gather(backend, expr, indices, expected):
    result = backend.get(to.indexing.gather(expr, backend.put(A), *map(backend.put, indices)))
    assert_array_equal(result, expected, strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(("dtype", "kind"), [(BFLOAT16, "reversed"), ("int16", "misaligned"), ("complex64", "window")])
def test_gather_takes_any_view_and_indices_from_the_host(backend, dtype, kind):
    rng = np.random.default_rng(0)
    a, out = cases.view(rng, (5, 3), dtype, kind), backend.put(cases.view(rng, (3, 2), dtype, "transposed"))
    assert to.indexing.gather(backend.put(a), ["row", 0], [4, 1], ["n"], [0, "n"], out=out) is out
    assert_array_equal(backend.get(out), a[[4, 1]].T)
    assert_array_equal(backend.get(to.indexing.gather("ij,n->nj", backend.put(a), np.array([2]))), a[[2]], strict=True)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int64", "uint32", "float16", BFLOAT16, "float64", "complex64"], ids=str
)
def test_scatter_adds_duplicates(backend, dtype):
    rng = np.random.default_rng(1)
    start, values = cases.view(rng, (5, 3), dtype, "reversed"), cases.values(rng, (3, 40), dtype)
    index, expected, out = rng.integers(-4, 0, 40), widened(start), backend.put(start)
    np.add.at(expected, index, widened(values.T))
    assert to.indexing.scatter("jn,n->ij", backend.put(values), backend.put(index), out=out) is out
    assert_close(backend.get(out), expected, dtype, scale=10)


def test_scatter_with_batches_several_indices_and_a_scalar(backend):
    counts, expected = backend.put(np.zeros((5, 3), "int32")), np.zeros((5, 3), "int32")
    to.indexing.scatter(",in->ij", 2, backend.put(EACH_ROW), out=counts)
    to.indexing.scatter("n,n,n->ij", [1, 10, 100], [0, 0, 4], [1], out=counts)
    np.add.at(expected, (np.arange(5)[:, None], EACH_ROW), 2)
    np.add.at(expected, ([0, 0, 4], 1), [1, 10, 100])
    assert_array_equal(backend.get(counts), expected)


def test_values_and_indices_may_overlap_out(backend):
    a = backend.put(np.array([1, 2, 3, 0]))
    to.indexing.scatter("n,n->i", a, a, out=a)
    assert backend.get(a).tolist() == [1, 3, 5, 3]


@pytest.mark.parametrize(("index", "dtype"), [(5, "int32"), (-6, "int64"), (2**64 - 1, "uint64")])
def test_an_index_out_of_range_is_an_error_and_writes_nothing(backend, index, dtype):
    a, indices = backend.put(np.ones(5)), backend.put(np.array([0, index], dtype))
    for call in (
        lambda: to.indexing.gather("i,n->n", a, indices),
        lambda: to.indexing.scatter(",n->i", 1, indices, out=a),
    ):
        with pytest.raises(IndexError, match=f"operand 1 holds the index {index}, but mode 'i' has extent 5") as raised:
            call()
        assert isinstance(raised.value, to.TensorOpsError)
    assert (backend.get(a) == 1).all()


def test_masks(backend):
    mask, a, expected = A[:, 0] % 5 < 2, backend.put(A.copy()), A.transpose(0, 2, 1).copy()
    taken = to.indexing.masked_get("ijk,ik->jn", a, backend.put(mask))
    assert_array_equal(backend.get(taken), expected[mask].T)
    to.indexing.masked_set("jn,ik->ijk", backend.put(-expected[mask].T), backend.put(mask), out=a)
    expected[mask] *= -1
    to.indexing.masked_set(",j->ijk", 0, [False, True, False], out=a)
    expected[:, :, 1] = 0
    assert_array_equal(backend.get(a), expected.transpose(0, 2, 1))
    assert backend.get(to.indexing.masked_get("ijk,j->nik", a, [False] * 3)).shape == (0, 5, 4)


def test_a_mask_can_select_from_the_values_too(backend):
    a, mask = backend.put(A.copy()), A[:, 0] % 3 == 0
    to.indexing.masked_set("kj,ik->ijk", backend.put(-A[0].T), backend.put(mask), out=a)
    assert_array_equal(backend.get(a), np.where(mask[:, None], -A[0], A))


def test_argwhere_and_find(backend):
    a = A % 7
    assert_array_equal(backend.get(to.indexing.argwhere(backend.put(a.T))), np.argwhere(a.T), strict=True)
    assert backend.get(to.indexing.find("ijk->i", backend.put(a), 5)).tolist() == [5, 0, 2, 4, 6]
    assert backend.get(to.indexing.find("ij->i", backend.put(a[0]), 5)).tolist() == [-1, 1, -1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: to.indexing.gather("ijk,n", A, ROWS), ValueError, "must name 1 result"),
        (lambda: to.indexing.gather("ijk,n->nj", A, ROWS), ValueError, r"those modes are \['i', 'k'\], and 1 array"),
        (lambda: to.indexing.gather("ijk,n->jk", A, ROWS), ValueError, "'n' of an index is not in the result"),
        (lambda: to.indexing.gather("ijk,n->njkx", A, ROWS), ValueError, "'x' of the result is in no operand"),
        (lambda: to.indexing.gather("ijk,n->njk", A, [0.0]), TypeError, "indices are integers"),
        (lambda: to.indexing.gather("ijk,n->njk", A, [0], out=np.ones(3)), ValueError, r"out has shape \(3,\)"),
        (lambda: to.indexing.gather("ii,n->n", np.eye(2), [0]), ValueError, "'i' stands 2 times"),
        (lambda: to.indexing.gather("i,n->n", np.ones(0), [0]), IndexError, "extent 0"),
        (lambda: to.indexing.gather("i,n->n", np.ones(1), [0], stream=0), ValueError, "on the CPU"),
        (lambda: to.indexing.scatter("n,n->i", [0.5], [0], out=np.ones(2, int)), TypeError, "would lose part"),
        (lambda: to.indexing.scatter("m,n->i", [1], [0], out=np.ones(2)), ValueError, "'m' of the values"),
        (lambda: to.indexing.masked_get("ijk,i->njk", A, [1] * 5), TypeError, "a mask is bool"),
        (lambda: to.indexing.masked_get("ijk,i->jk", A, [True] * 5), ValueError, "one new label"),
        (lambda: to.indexing.masked_get("ijk,i->njk", A, [True] * 4), ValueError, "extent 5 in operand 0 but 4"),
        (lambda: to.indexing.masked_set("n,i->i", [1, 2], [True] * 3, out=np.ones(3)), ValueError, "has 3 true"),
    ],
    ids=range(15),
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, to.TensorOpsError)


def test_a_list_of_integers_must_fit():
    out = np.zeros(1, "uint8")
    with pytest.raises(OverflowError, match="out of the range of uint8"):
        to.indexing.masked_set("n,i->i", [300], [True], out=out)
    assert not out.any()
