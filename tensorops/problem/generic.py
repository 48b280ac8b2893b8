"""A product of one or two factors whose extents are bound late, so that one decision serves many shapes.

A mode is a character here, and a run of modes is a string. That makes the tests of layout substring tests, which is
quick enough to plan between two small calls. Modes of extent 1 are left out.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorops.base.dtypes import DType

GAP = " "
_FIRST_MODE = ord("a")

SizeKey = str | tuple[int, str] | None
"""Names a number that follows from a call's shapes: the product of some modes' extents, the stride of an argument
along a mode, or zero."""


def spelled(modes: Iterable[int]) -> str:
    return "".join([chr(_FIRST_MODE + mode) for mode in modes])


class GenericTensor(NamedTuple):
    """How one tensor is stored, whatever its extents."""

    number: int
    """A call's inputs and then its outputs come first, and temporary tensors after them."""
    modes: str
    """From the slowest to the fastest."""
    order: str
    """The same, with a `GAP` after each mode whose stride is not the product of the next one's stride and extent."""
    dtype: DType
    conjugated: bool = False
    is_nested: bool = True
    """False if a stride is zero or negative, or if the tensor may overlap itself."""

    def stride(self, run: str) -> SizeKey:
        """The stride along a run of modes, in elements."""
        _, found, faster = self.order.partition(run[-1:] or "\0")
        return None if not found else (self.number, found) if GAP in faster else faster


class GenericProblem(NamedTuple):
    """output = alpha * sum(product of the factors) + beta * addend. Two factors share every mode that is summed."""

    factors: tuple[GenericTensor, ...]
    output: GenericTensor
    dtype: DType
    """Factors are converted to this type as they are read."""
    takes_scalars: bool = False
    """Whether it is given the call's scalars. Otherwise alpha is 1."""
    addend: GenericTensor | None = None

    @property
    def tensors(self) -> tuple[GenericTensor, ...]:
        return (*self.factors, self.addend, self.output) if self.addend else (*self.factors, self.output)

    def runs(self) -> tuple[list[str], list[str]]:
        """The kept modes and the summed modes, slowest first, in runs that every tensor steps through as one."""
        orders, kept = [tensor.order for tensor in self.tensors], self.output.modes
        summed = [mode for mode in self.factors[0].modes if mode not in kept]
        return _runs(kept, orders), _runs(summed, orders)


def _runs(modes: Iterable[str], orders: Sequence[str]) -> list[str]:
    runs: list[str] = []
    previous = ""
    for mode in modes:
        pair = previous + mode
        for order in orders:
            if not previous or (pair not in order and (previous in order or mode in order)):
                runs.append(mode)
                break
        else:
            runs[-1] += mode
        previous = mode
    return runs


class Sizes(dict[SizeKey, int]):
    """The numbers of one call. Each is worked out when it is first asked for."""

    __slots__ = ("layouts", "terms")

    def __init__(self, modes: str, extents: Sequence[int], terms: Sequence[str], layouts: Sequence[Any]) -> None:
        """`terms` has a mode for each axis of each of the call's `layouts`."""
        self.update(zip(modes, extents, strict=False))
        self[None], self[""] = 0, 1
        self.terms, self.layouts = terms, layouts

    def __missing__(self, key: str | tuple[int, str]) -> int:
        if isinstance(key, str):
            size = math.prod(map(self.__getitem__, key))
        else:
            number, mode = key
            _, strides, dtype, *_ = self.layouts[number]
            size = sum([step for own, step in zip(self.terms[number], strides, strict=True) if own == mode])
            size //= dtype.itemsize
        self[key] = size
        return size


class MatrixRuns(NamedTuple):
    """output[rows, columns] = first[rows, inner] @ second[inner, columns], which BLAS can run on the tensors in place.

    The product is repeated along the other runs: those in `batch` are kept, and those in `outer` are summed.
    """

    rows: str
    columns: str
    inner: str
    batch: tuple[str, ...]
    outer: tuple[str, ...]


def as_matrices(problem: GenericProblem, kept: Sequence[str], summed: Sequence[str], sizes: Sizes) -> MatrixRuns:
    """Find the largest matrices in a problem of two factors with these runs.

    BLAS needs one side of each matrix to have unit stride. A vector may have any stride, so at worst one side is empty.
    """
    first, second, output = problem.factors[0].order, problem.factors[1].order, problem.output.order

    def best(runs: Sequence[str], *orders: str) -> str:
        for order in orders:
            for run in runs:
                if order.endswith(run):
                    return run
        return max(runs, key=sizes.__getitem__, default="")

    inner = best(summed, first, second)
    rows = best([run for run in kept if run[0] not in second], first, output)
    columns = best([run for run in kept if run[0] not in first], second, output)
    if not first.endswith((rows, inner)):
        rows = ""
    if not second.endswith((columns, inner)):
        columns = ""
    if not output.endswith((rows, columns)):
        rows, columns = (rows, "") if sizes[rows] > sizes[columns] else ("", columns)
    batch = tuple([run for run in kept if run not in (rows, columns)])
    return MatrixRuns(rows, columns, inner, batch, tuple([run for run in summed if run != inner]))
