"""Checked by mypy and never run. mypy also reports an ignore that is not needed, so each one asserts an error."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import tensorops as to


class Tensor:
    """Stands for the array of any other library."""

    shape: tuple[int, ...]
    ndim: int


async def types_come_out_as_they_went_in(t: Tensor, untyped: Any) -> None:
    matrix, vector = np.ones((2, 3)), np.ones(3, np.float32)
    assert_type(to.einsum("ij,j", matrix, vector), NDArray[Any])
    assert_type(to.einsum("ij->i", matrix, dtype="float32"), NDArray[Any])
    assert_type(to.einsum("i,i", [1, 2], [3, 4]), NDArray[Any])
    assert_type(to.einsum("ij,jk", t, t, precision="tf32", engine=to.Engine.GEMM), Tensor)
    assert_type(to.einsum("ij,jk", untyped, untyped), Any)
    assert_type(to.einsum(t, [0, 1], 2.0, [], [1]), Tensor)
    assert_type(to.contract("ij,jk", matrix, matrix, out=t), Tensor)
    assert_type(await to.contract_async("ij,jk", t, t, alpha=np.float32(2)), Tensor)
    assert_type(to.ncon([t, t], [[-1, 1], [1, -2]], alpha=2), Tensor)
    assert_type(to.map("ij,j->i", lambda x, j: x * j, t, to.Coordinate(3), reduce="add"), Tensor)
    assert_type(to.tensordot(t, t, axes=([0], [1])), Tensor)
    assert_type(to.transpose(t), Tensor)
    assert_type(to.fill.uniform(t, seed=0), Tensor)
    assert_type(to.compare.bit_equal(t, t), Tensor)
    assert_type(to.indexing.gather("ij,n->nj", t, np.arange(2)), Tensor)
    assert_type(to.linalg.svd("ij->ix,xj", t), tuple[Tensor, Tensor, Tensor])

    op = to.Contraction("ij,j", to.TensorSpec((2, 3), "float64"), vector, autotune="measure")
    assert_type(op.execute(matrix, vector), NDArray[Any])
    assert_type(await op.execute_async(t, t), Tensor)
    assert_type(op.execute_scaled(t, t), tuple[Tensor, int])
    assert_type(op.bind(matrix, vector, out=t)(), Tensor)


def mistakes_are_errors(t: Tensor) -> None:
    to.einsum("ij,jk", t, t, precison="tf32")  # type: ignore[call-arg]
    to.einsum("ij,jk", t, t, precision="tf33")  # type: ignore[arg-type]
    to.reduce("ij->i", t, op_ac="max")  # type: ignore[call-arg]
    to.set_defaults(auto_tune="measure")  # type: ignore[call-arg]
    to.Permutation("ij->ji", t).bind(t, gamma=2)  # type: ignore[call-arg]
