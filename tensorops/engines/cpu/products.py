"""Two ways to sum the products of a tile: a batch of BLAS calls, and NumPy's own einsum loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy import einsum  # Bound now, because programs replace numpy.einsum with ours.

from tensorops.base import dtypes
from tensorops.engines.cpu import ufuncs
from tensorops.engines.cpu.script import Gemms, Script, View, loop_seconds
from tensorops.engines.cpu_costs import LONGEST_PLAIN_SUM, SHORT_ROW, gemm_seconds
from tensorops.problem.problem import fusable_runs
from tensorops.scalar.formula import Factor
from tensorops.scalar.operators import BinaryOperator, UnaryOperator

EINSUM_LABELS = 52


class PackedTensors(NamedTuple):
    """Says which tensors are copied through a buffer. In a buffer, any modes can be joined into rows or columns."""

    a: bool
    b: bool
    result: bool

    @property
    def name(self) -> str:
        return (
            "packing " + "".join(name for name, packed in zip("abd", self, strict=True) if packed)
            if any(self)
            else "in place"
        )


@dataclass(frozen=True)
class Matmul:
    """result[rows, columns] = a[rows, inner] @ b[inner, columns], with every other mode a batch axis."""

    factors: tuple[Factor, ...]
    packs: PackedTensors
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    inner: tuple[int, ...]
    lone: tuple[tuple[int, ...], tuple[int, ...]]
    """For each factor, the reduced modes that the other lacks. They are summed first."""
    flops_per_second: float
    blas_threads: int
    transposed: bool = False
    """Whether the packed result is the transpose of the output."""

    @classmethod
    def lower(
        cls, script: Script, factors: tuple[Factor, ...], packs: PackedTensors, rate: float, threads: int
    ) -> Self | None:
        """Group the modes so that BLAS can address each tensor that is not packed, or return None if it cannot."""
        problem = script.problem
        tensors = factors[0].operand, factors[1].operand, len(problem.inputs)
        a, b, result = views = [script.tensor(index) for index in tensors]
        lone = (
            tuple(mode for mode in problem.reduced_modes if not b.strides[mode]),
            tuple(mode for mode in problem.reduced_modes if b.strides[mode] and not a.strides[mode]),
        )
        prepared = [
            bool(modes) or f.operator is not UnaryOperator.IDENTITY for modes, f in zip(lone, factors, strict=True)
        ]
        dtype = dtypes.arithmetic(problem.dtype)
        for view, packed, needs_buffer in zip(views, packs, [*prepared, False], strict=True):
            if not packed and (needs_buffer or view.dtype != dtype or not problem.tensors[view.slot].is_regular):
                return None

        def group(first: int, second: int, third: int) -> tuple[int, ...]:
            modes = [m for m in views[first].modes if views[second].strides[m] and not views[third].strides[m]]
            holders = sorted((first, second), key=lambda n: (packs[n], -views[n].size))
            return _longest_run(script.block, modes, views[holders[0]], [views[n] for n in holders if not packs[n]])

        rows, columns, inner = group(0, 2, 1), group(1, 2, 0), group(0, 1, 2)
        matrices = [a.grouped([rows, inner]), b.grouped([inner, columns]), result.grouped([rows, columns])]
        spills = any(
            a.strides[m] and b.strides[m] and script.block[m] > 1 and m not in inner for m in problem.reduced_modes
        )
        if (spills and not packs.result) or not all(p or _suits_blas(m) for p, m in zip(packs, matrices, strict=True)):
            return None
        strided = any(
            not p and m.strides[axis] != m.dtype.itemsize for p, m, axis in zip(packs, matrices, (1, 0), strict=False)
        )
        if strided and not rows and not columns and matrices[0].size > LONGEST_PLAIN_SUM:
            return None  # BLAS adds the terms of a strided dot product one by one, which is less accurate.
        return cls(factors, packs, rows, columns, inner, lone, rate, threads)

    def with_long_rows(self, script: Script) -> Self | None:
        """Return the same product transposed if the output's rows are short, since BLAS is faster along long rows."""
        along_rows = _fastest(script.tensor(len(script.problem.inputs)), [*self.rows, *self.columns]) in self.rows
        sides = (self.rows, self.columns) if along_rows else (self.columns, self.rows)
        length, count = (math.prod(script.block[mode] for mode in side) for side in sides)
        if not 1 < length < SHORT_ROW < count:
            return None
        return replace(self, packs=self.packs._replace(result=True), transposed=True)

    def write(self, script: Script, into: View | None) -> View:
        problem = script.problem
        a, b = self._factor(script, 0, self.rows), self._factor(script, 1, self.columns)
        grouped = {*self.rows, *self.columns, *self.inner}
        spilled = [mode for mode in problem.reduced_modes if mode not in grouped and a.shape[mode] > 1]
        output = script.tensor(len(problem.inputs))
        batch = spilled + [mode for mode in output.modes if mode not in grouped]
        rows, columns = self.rows, self.columns
        if (_fastest(output, [*rows, *columns]) in rows) != self.transposed:  # NumPy wants its result row-major.
            a, b, rows, columns = b, a, columns, rows
        result = script.buffer([*batch, *rows, *columns], a.dtype) if into is None or self.packs.result else into
        axes = [[mode] for mode in batch]
        left, right = a.grouped([*axes, rows, self.inner]), b.grouped([*axes, self.inner, columns])
        product = result.grouped([*axes, rows, columns])
        (*stack, m, n), k = product.shape, left.shape[-1]
        script.gemms = Gemms(math.prod(stack), m * n * k * (4 if product.dtype.kind == "c" else 1), 1 in (m, n))
        script.gemms = script.gemms._replace(seconds=self._seconds(script, product, k))
        script.emit(np.matmul, [_matrix(view) for view in (left, right, product)], script.gemms.seconds)
        return ufuncs.reduced(script, BinaryOperator.ADD, result, spilled, into) if spilled else result

    def _factor(self, script: Script, index: int, free: Sequence[int]) -> View:
        view = script.tensor(self.factors[index].operand)
        if not self.packs[index]:
            return view
        if self.factors[index].operator is not UnaryOperator.IDENTITY or self.lone[index]:
            view = ufuncs.evaluate(script, self.factors[index].node)
        if self.lone[index]:
            view = ufuncs.reduced(script, BinaryOperator.ADD, view, self.lone[index], None)
        matrix = [*self.inner, *free] if _fastest(view, [*free, *self.inner]) in free else [*free, *self.inner]
        return ufuncs.converted(script, view, [mode for mode in view.modes if mode not in matrix] + matrix)

    def _seconds(self, script: Script, product: View, k: int) -> float:
        *_, m, n = product.shape
        rate = self.flops_per_second / (1 if script.uses_blas_threads else self.blas_threads)
        return product.size / (m * n) * gemm_seconds(m, n, k, product.dtype, rate)


def _longest_run(block: Sequence[int], modes: list[int], leader: View, direct: Sequence[View]) -> tuple[int, ...]:
    """Return the longest run of `modes` that all the `direct` views step through as one. A contiguous run wins."""
    ordered = sorted(modes, key=lambda mode: -abs(leader.strides[mode]))
    runs = fusable_runs(ordered, block, [view.strides for view in direct])

    def merit(run: list[int]) -> tuple[int, int]:
        return sum(view.strides[run[-1]] == view.dtype.itemsize for view in direct), math.prod(block[m] for m in run)

    return tuple(max(runs, key=merit, default=[]))


def _fastest(view: View, modes: Sequence[int]) -> int | None:
    """Return the mode of least stride. Extents are ignored, so that a short last tile is laid out like the others."""
    return min(modes, key=lambda mode: abs(view.strides[mode]) or math.inf, default=None)


def _suits_blas(matrix: View) -> bool:
    """Whether NumPy can pass the matrix to BLAS. If not, it would make a hidden copy or fall back on slow loops."""
    size = matrix.dtype.itemsize
    axes = sorted((stride, extent) for stride, extent in zip(matrix.strides, matrix.shape, strict=True) if extent > 1)
    if any(not 0 < stride < 2**31 * size or extent >= 2**31 - 1 for stride, extent in axes):
        return False
    return len(axes) < 2 or (axes[0][0] == size and axes[1][0] >= size * axes[0][1])


def _matrix(view: View) -> View:
    """Give axes of extent 1 the strides that NumPy's test for BLAS expects."""
    (*_, m, n), (*batch, row, column) = view.shape, view.strides
    column = column if n > 1 else view.dtype.itemsize
    return view._replace(strides=(*batch, row if m > 1 else column * n, column))


class EinsumLoops(NamedTuple):
    """Sums the products with `numpy.einsum`, which takes any layout and any type."""

    factors: tuple[Factor, ...]

    def write(self, script: Script, into: View | None) -> View:
        problem = script.problem
        views = [ufuncs.evaluate(script, factor.node) for factor in self.factors]
        first, modes = views[0], list(range(len(script.block)))
        views[0] = script.spread(first, modes)  # The sum must also run over the modes that neither factor has.
        result = into or script.buffer(problem.kept_modes, first.dtype)
        fastest = (max(views[1], first, result, key=lambda view: view.size).modes or [0])[-1]
        call: Callable[..., object] = partial(_einsum, modes, modes[: problem.kept])
        seconds = loop_seconds([*views, result], fastest)
        script.emit(call, [*views, result.grouped([mode] for mode in problem.kept_modes)], 1.3 * seconds)
        return result


def _einsum(modes: list[int], kept: list[int], a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    einsum(a, modes, b, modes, kept, out=out)
