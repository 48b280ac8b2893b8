"""Arrays that say more than their memory does: masked ones, and sparse ones."""

import asyncio
from collections import deque
from fractions import Fraction

import numpy as np
import pytest

import tensorops as to

A = np.array([[1.0, -999.0], [3.0, 4.0]])


class Variable:
    """As a variable of a netCDF file does, it reads as a masked array."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


ARRAY_USES = {
    "reduce": lambda m: to.reduce("ij->i", m),
    "einsum": lambda m: to.einsum("ij,jk", A, m),
    "awaited": lambda m: asyncio.run(to.einsum_async("ij,jk", A, m)),
    "tensordot": lambda m: to.tensordot(m, A, 1),
    "ncon": lambda m: to.ncon([m], [[1, 1]]),
    "c": lambda m: to.contract("ij->ij", A, beta=1, c=m),
    "out": lambda m: to.permute("ij->ji", A, out=m),
    "execute": lambda m: to.Permutation("ij->ji", A).execute(m),
    "bind": lambda m: to.Permutation("ij->ji", A).bind(m)(),
    "constant": lambda m: to.Contraction("ij,jk", m, A, constants=0).execute(A),
    "elementwise": lambda m: to.elementwise_binary("ij,ij->ij", A, m),
    "map": lambda m: to.map("ij->ij", np.negative, m),
    "list": lambda m: to.reduce("ij->i", [m[0], m[1]]),
    "nested": lambda m: to.reduce("bij->i", (deque([[m[0, 0], m[0, 1]], [1, 2]]),)),
    "objects": lambda m: to.einsum("i->", np.fromiter(m[0], object), dtype=float, casting="unsafe"),
    "__array__": lambda m: to.reduce("ij->i", Variable(m)),
    "array": lambda m: to.array([m]),
    "gather": lambda m: to.indexing.gather("ij,n->nj", m, [0]),
    "index": lambda m: to.indexing.gather("i,nm->nm", A[0], (m > 0).astype(int)),
    "mask": lambda m: to.indexing.masked_get("ij,ij->n", A, m > 0),
    "scatter": lambda m: to.indexing.scatter("nj,n->ij", A, [0, 1], out=m),
    "linalg": lambda m: to.linalg.inv("ij->ji", m),
    "compare": lambda m: to.compare.bit_equal(A, m),
    "fill": lambda m: to.fill.constant(m, 1),
    "steps": lambda m: to.fill.linear(np.empty((2, 2)), m[0]),
    "alpha": lambda m: to.contract("ij->ij", A, alpha=m[0, 1]),
    "0-d beta": lambda m: to.reduce("ij->ij", A, beta=m[0, 1, ...], c=A),
    "gamma": lambda m: to.elementwise_binary("ij,ij->ij", A, A, gamma=m[0, 1]),
    "on_zero": lambda m: to.elementwise_binary("ij,ij->ij", A, 0 * A, op_ac="safe_div", on_zero=m[0, 1]),
    "scalar operand": lambda m: to.map("ij,->ij", np.add, A, m[0, 1]),
    "fill value": lambda m: to.fill.constant(np.empty(2), m[0, 1]),
    "value to find": lambda m: to.indexing.find("ij->i", A, m[0, 1]),
}


@pytest.mark.parametrize("name", ARRAY_USES)
def test_masked_elements_are_refused_even_once_the_plan_is_cached(name):
    use = ARRAY_USES[name]
    for mask in (np.ma.nomask, False):
        np.testing.assert_array_equal(use(np.ma.array(A, mask=mask, copy=True)), use(A.copy()))
    with pytest.raises(to.TensorOpsError, match=r"masked elements.*numpy\.ma\.filled"):
        use(np.ma.masked_equal(A, -999.0))


def test_the_remedy_and_a_view_that_keeps_its_mask():
    masked = np.ma.masked_equal(A, -999.0)
    assert to.reduce("ij->i", np.ma.filled(masked, 0)).tolist() == [1, 7]
    assert to.transpose(masked).tolist() == [[1, 3], [None, 4]]


def test_a_list_that_contains_itself():
    items = [np.ma.array(1.0)]
    items.append(items)
    with pytest.raises(ValueError, match="operand 0 cannot be read as an array"):
        to.einsum("...", items)


def test_a_sparse_operand_is_named():
    sparse = pytest.importorskip("scipy.sparse").csr_array(A)
    for call in (
        lambda: to.einsum("ij,jk", A, sparse),
        lambda: to.tensordot(A, sparse, 1),
        lambda: to.Contraction("ij,jk", A, sparse),
        lambda: to.compare.bit_equal(A, sparse),
    ):
        with pytest.raises(TypeError, match=r"operand 1 is a scipy\.csr_array.*toarray\(\)"):
            call()


def test_other_objects_that_numpy_only_wraps_are_named():
    class BlockArray:
        shape = A.shape

        def to_dense(self):
            return A

    with pytest.raises(TypeError, match=r"operand 0 is a \w+\.BlockArray.*to_dense\(\)"):
        to.linalg.svd("ij->ix,xj", BlockArray())
    with pytest.raises(TypeError, match="operand 0 is a generator, which NumPy cannot read"):
        to.einsum("i", (x for x in A[0]))
    assert to.einsum(",", Fraction(1, 2), 3, dtype=float, casting="unsafe") == 1.5


def test_torchs_name_for_axes_is_corrected():
    with pytest.raises(TypeError, match=r"axes=.*dims="):
        to.tensordot(A, A, dims=1)
