"""Seeing tensors as batches of matrices, and choosing layouts that allow it. Nothing here calls cuBLASLt."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorops.base.dtypes import DType, arithmetic
from tensorops.base.sizes import round_up
from tensorops.engines.decision import DeclinedError
from tensorops.problem.pairing import pairing_of
from tensorops.problem.problem import Access, Problem, fusable_runs
from tensorops.scalar.operators import UnaryOperator

_LARGEST_EXTENT = 2**31 - 1
_LINE_ALIGNMENT = 16
_CACHE_LINE = 128


class Matrix(NamedTuple):
    """A matrix as BLAS takes it: column-major, measured in elements, and before any transposition."""

    rows: int
    columns: int
    leading: int
    batch_stride: int
    alignment: int
    dtype: DType
    transposed: bool = False
    conjugated: bool = False


@dataclass(frozen=True)
class Gemm:
    dtype: DType
    a: Matrix
    b: Matrix
    d: Matrix
    inner: int
    batch: int
    swapped: bool
    """Whether `a` is the second operand."""


def as_gemm(problem: Problem) -> Gemm:
    """Describe the problem as a GEMM. It may have one mode each for the rows, the columns, the sum and the batch."""
    pairing, product = pairing_of(problem), problem.product
    if pairing is None or product is None or len(pairing.inner) > 1 or max(problem.extents) > _LARGEST_EXTENT:
        raise DeclinedError("it is not one batched matrix product")
    output = problem.output
    if pairing.columns and output.strides[pairing.columns[-1]] == output.dtype.itemsize:
        pairing = pairing.transposed()
    rows, columns, batch = (
        pairing.rows[-1:],
        pairing.columns[-1:],
        (*pairing.batch, *pairing.rows[:-1], *pairing.columns[:-1]),
    )
    if len(batch) > 1:
        raise DeclinedError("it has more than one batch mode")

    def matrix(index: int, down: Sequence[int], across: Sequence[int]) -> Matrix:
        access = problem.tensors[index]
        conjugated = index < 2 and product.factors[index].operator is UnaryOperator.CONJ
        for transposed in (True,) if conjugated else (False, True) if index < 2 else (False,):
            first, second = (across, down) if transposed else (down, across)
            if (leading := _leading(problem, access, first, second)) is not None:
                batch_stride = sum(access.element_strides[mode] for mode in batch)
                if batch_stride >= 0:
                    alignment = (
                        min(other.alignment for other in problem.tensors[2:]) if index >= 2 else access.alignment
                    )
                    shape = problem.volume(first), problem.volume(second)
                    return Matrix(*shape, leading, batch_stride, alignment, access.dtype, transposed, conjugated)
        raise DeclinedError("BLAS cannot address one of the tensors")

    return Gemm(
        dtype=problem.dtype,
        a=matrix(pairing.left, rows, pairing.inner),
        b=matrix(pairing.right, pairing.inner, columns),
        d=matrix(len(problem.inputs), rows, columns),
        inner=problem.volume(pairing.inner),
        batch=problem.volume(batch),
        swapped=pairing.left == 1,
    )


def _leading(problem: Problem, access: Access, down: Sequence[int], across: Sequence[int]) -> int | None:
    """Return the leading dimension, or None unless the tensor is contiguous along `down`. Each side must be fusable."""
    strides = access.element_strides
    if not access.is_regular or (down and strides[down[-1]] != 1):
        return None
    leading = strides[across[-1]] if across else problem.volume(down)
    return leading if problem.volume(down) <= leading <= _LARGEST_EXTENT else None


def gemm_layouts(problem: Problem, dtype: DType) -> Iterator[tuple[Access, ...]]:
    """Yield layouts of both factors and the result that make one GEMM. A tensor keeps its own layout if it can."""
    pairing, product = pairing_of(problem), problem.product
    assert pairing is not None and product is not None  # noqa: PT018
    a, b, d = *problem.inputs[:2], problem.output

    def orders(modes: Sequence[int], *tensors: Access) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(tuple(sorted(modes, key=lambda mode: -abs(t.strides[mode]))) for t in tensors))

    def target(
        access: Access, batch: Sequence[int], sides: Sequence[Sequence[int]], contiguous: Sequence[int] | None
    ) -> Access:
        """Return the layout for one tensor. If `contiguous` is given, that side must have the unit stride."""
        # cuBLASLt may round a half-precision product before it adds C. A wider result must not pass through a half.
        stored = arithmetic(dtype) if access is d and (product.addend or d.dtype != dtype) else dtype
        batch = batch if access is d or any(access.strides[mode] for mode in batch) else ()
        runs = all(len(fusable_runs(modes, problem.extents, [access.strides])) <= 1 for modes in (batch, *sides))
        ways = [(down, across) for down, across in (sides, sides[::-1]) if contiguous in (None, down)]
        addressable = any(_leading(problem, access, *way) for way in ways) and min(access.strides) >= 0
        # Tensor cores need each column of a half-precision matrix to be aligned.
        aligned = stored.itemsize > 2 or all(
            s % _LINE_ALIGNMENT == 0 for s in (access.alignment, *_outer_strides(access, batch, sides))
        )
        if access.dtype == stored and runs and addressable and aligned:
            return access
        down, across = min(ways, key=lambda way: min((abs(access.strides[mode]) for mode in way[0]), default=2**63))
        return _padded_access(problem, stored, (batch, across, down))

    conjugated = [factor.operator is UnaryOperator.CONJ for factor in product.factors]
    found: dict[tuple[Access, ...], None] = {}
    for rows, columns, inner, batch in itertools.product(
        orders(pairing.rows, a, d),
        orders(pairing.columns, b, d),
        orders(pairing.inner, a, b),
        orders(pairing.batch, a, b, d),
    ):
        groupings = [(batch, rows, columns)]
        if not batch:  # If a side's modes cannot all be fused, its slower ones can serve as the batch.
            groupings += [(rows[:n], rows[n:], columns) for n in range(1, len(rows))]
            groupings += [(columns[:n], rows, columns[n:]) for n in range(1, len(columns))]
        for group, down, across in groupings:
            result = target(d, group, (down, across), None)
            swapped = bool(across) and result.strides[across[-1]] == result.dtype.itemsize
            # BLAS conjugates only what it transposes.
            left = target(a, group, (down, inner), (down if swapped else inner) if conjugated[0] else None)
            right = target(b, group, (across, inner), (inner if swapped else across) if conjugated[1] else None)
            found[left, right, result] = None
    return iter(found)


def _padded_access(problem: Problem, dtype: DType, groups: Sequence[Sequence[int]]) -> Access:
    """Lay out groups of modes, slowest first. Each is packed, and padded to the alignment of the fastest kernels."""
    strides, stride = [0] * len(problem.extents), dtype.itemsize
    for group in filter(None, reversed(groups)):
        for mode in reversed(group):
            strides[mode] = stride
            stride *= problem.extents[mode]
        stride = round_up(stride, _CACHE_LINE if stride >= 8 * _CACHE_LINE else _LINE_ALIGNMENT)
    return Access(dtype, tuple(strides))


def _outer_strides(access: Access, batch: Sequence[int], sides: Sequence[Sequence[int]]) -> list[int]:
    strides = [access.strides[modes[-1]] for modes in (batch, *sides) if modes]
    return [stride for stride in strides if stride != access.dtype.itemsize]
