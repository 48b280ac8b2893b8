"""A product on copies whose extents are padded, because cuBLASLt's fastest kernels refuse odd extents.

A complex product is a real one of twice the length, in which each row z of the left operand becomes two:
conj(z), which gives the real part, and z with its parts swapped, which gives the imaginary part.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import FLOAT32, DType
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.options import Engine
from tensorops.base.sizes import round_up
from tensorops.engines.chain import Chain, Link, Place, WorkspaceOffset
from tensorops.engines.decision import Decision, Request
from tensorops.engines.gemm import cublaslt
from tensorops.engines.gemm.matrices import Gemm, Matrix
from tensorops.engines.packing import check_workspace, copy_seconds
from tensorops.problem.pairing import Pairing
from tensorops.problem.partial_sums import finishing_problem
from tensorops.problem.problem import Access, Problem, canonical, copy_problem
from tensorops.runtime.executable import Scalars
from tensorops.scalar.formula import Apply, Constant, Scale
from tensorops.scalar.operators import Operator

GRAIN = 64
"""The number of rows and the length of each are padded to multiples of this."""
_PACKING_SLOWDOWN = 1.3


class _Expansion(Operator):
    FOR_REAL = "row_for_real_part", None, "conjugate(x)", "c"
    FOR_IMAGINARY = "row_for_imaginary_part", None, "T(x.im, x.re)", "c"


class PartProduct(NamedTuple):
    """One GEMM of the sum: where its factors start in the workspace, its length, and its alpha and beta."""

    left: int
    right: int
    terms: int
    scalars: Scalars


class PaddedProduct:
    """Copies both operands into padded buffers, multiplies them there, and copies the result out.

    The workspace holds the left operand, then the right one, and then the sum in float32. All sizes count
    real numbers, so a complex element counts twice.
    """

    name = "padded"

    def __init__(self, problem: Problem, pairing: Pairing) -> None:
        pairing = pairing.transposed() if problem.kept - 1 in pairing.columns else pairing
        self._problem, self._pairing, self._real = problem, pairing, dtypes.real_part(problem.dtype)
        self._reals = reals = problem.dtype.itemsize // self._real.itemsize
        self.terms = reals * problem.volume(pairing.inner)
        self.pitch = round_up(self.terms, GRAIN)
        self._rows = round_up(reals * problem.volume(pairing.rows), GRAIN)  # The spare rows' results are never read.
        self._columns, self._batch = problem.volume(pairing.columns), problem.volume(pairing.batch)
        self._lines = self._batch * self._rows, self._batch * self._columns
        operand_bytes = sum(self._lines) * self.pitch * self._real.itemsize
        self._total = round_up(operand_bytes, FULL_ALIGNMENT)
        self._total_bytes = self._lines[0] * self._columns * FLOAT32.itemsize
        self._buffer_bytes = self._total + self._total_bytes
        self._factor_dtype, self._factor_pitch = self._real, self.pitch
        groups = [(pairing.rows, reals), (pairing.columns, self._rows), (pairing.batch, self._rows * self._columns)]
        self._finish = finishing_problem(problem, self._access(dtypes.arithmetic(problem.dtype), groups))

    def products(self) -> Iterator[PartProduct]:
        yield PartProduct(self._buffer(0), self._buffer(1), self.pitch, (1, 0))

    def decision(self, request: Request) -> Decision:
        check_workspace(self._buffer_bytes, request)
        return Decision(Engine.GEMM, self.name, self._pairing, self.name, self._seconds(request), compiles=True)

    def _access(self, dtype: DType, groups: Sequence[tuple[Sequence[int], int]]) -> Access:
        """Lay out groups of modes. Each group is packed, and comes with the stride of its fastest mode."""
        strides, size = [0] * len(self._problem.extents), dtypes.real_part(dtype).itemsize
        for modes, stride in groups:
            for place, mode in enumerate(modes):
                strides[mode] = stride * self._problem.volume(modes[place + 1 :]) * size
        return Access(dtype, tuple(strides), GRAIN * size)

    def _buffer(self, side: int, start: int = 0) -> int:
        return (side * self._lines[0] * self.pitch + start) * self._real.itemsize

    def _copies(self) -> Iterator[tuple[Problem, tuple[Place, ...]]]:
        problem, pairing, pitch, size = self._problem, self._pairing, self.pitch, self._real.itemsize
        assert problem.product is not None
        for side, index in enumerate(pairing[:2]):
            free = (pairing.columns, pitch) if side else (pairing.rows, self._reals * pitch)
            batch = (pairing.batch, pitch * (self._columns if side else self._rows))
            target = self._access(problem.dtype, [(pairing.inner, self._reals), free, batch])
            copy = copy_problem(problem.extents, problem.inputs[index], target, problem.dtype)
            value = problem.product.factors[index]._replace(operand=0).node
            rows = [value] if side or self._reals == 1 else [Apply(expansion, (value,)) for expansion in _Expansion]
            for number, row in enumerate(rows):
                yield copy.with_formula(Scale(0, (row,))), (index, WorkspaceOffset(self._buffer(side, number * pitch)))
        if pitch > self.terms:
            extents = (sum(self._lines), pitch - self.terms)
            padding = Access(self._real, (pitch * size, size), size)
            fill = canonical(extents, 2, (), padding, Scale(0, (Constant(0),)), self._real)
            yield fill, (WorkspaceOffset(self.terms * size),)

    def _gemm(self, terms: int) -> Gemm:
        rows, columns, pitch, dtype = self._rows, self._columns, self._factor_pitch, self._factor_dtype
        a = Matrix(terms, rows, pitch, rows * pitch, GRAIN * dtype.itemsize, dtype, transposed=True)
        b = Matrix(terms, columns, pitch, columns * pitch, GRAIN * dtype.itemsize, dtype)
        d = Matrix(rows, columns, rows, rows * columns, GRAIN * FLOAT32.itemsize, FLOAT32)
        return Gemm(dtype, a, b, d, terms, self._batch, swapped=False)

    def _seconds(self, request: Request) -> float:
        lengths = [product.terms for product in self.products()]
        rereading = (len(lengths) - 1) * self._total_bytes / request.chip.rates.bytes_per_second
        copying = sum(copy_seconds(copy, request) for copy, _ in self._copies()) + copy_seconds(self._finish, request)
        multiplying = sum(cublaslt.seconds(self._gemm(terms), request.chip, tf32=False) for terms in lengths)
        return multiplying + rereading + _PACKING_SLOWDOWN * copying

    def _multiplying_links(self, request: Request) -> list[Link]:
        inner = replace(request, workspace_limit=request.workspace_limit - self._buffer_bytes)
        matmuls = {
            terms: cublaslt.CublasMatmul(self._gemm(terms), inner)
            for terms in {product.terms for product in self.products()}
        }
        return [
            Link(matmuls[terms], tuple(map(WorkspaceOffset, (left, right, self._total))), scalars)
            for left, right, terms, scalars in self.products()
        ]

    def build(self, request: Request) -> Chain:
        links = [
            Link(request.plan_helper(copy, "packing copy" if copy.inputs else "zero padding"), places)
            for copy, places in self._copies()
        ]
        links += self._multiplying_links(request)
        places = (WorkspaceOffset(self._total), *range(2, len(self._problem.tensors)))
        links.append(Link(request.plan_helper(self._finish, "unpacking copy"), places, scalars=None))
        return Chain(links, self._buffer_bytes)
