"""Single precision on tensor cores: each operand as two TF32 parts, and a product as three.

a * b = high(a) * high(b) + low(a) * high(b) + high(a) * low(b), to within 2^-22. Only the first product
sees infinities and NaNs, so they propagate as they should. Tensor cores truncate as they accumulate, so that
product is taken over short ranges of the sum, which cuBLASLt then adds with rounding.

A complex product is a real one of twice the length, in which each row z of one operand becomes two:
conj(z), which gives the real part, and z with its parts swapped, which gives the imaginary part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.engines.chain import Buffer, Chain, Link, Place
from tensorops.engines.gemm import cublaslt
from tensorops.engines.gemm.matrices import Gemm, Matrix
from tensorops.engines.packing import build_helper, check_affordable, copy_seconds
from tensorops.problem.dtypes import FLOAT32
from tensorops.problem.formula import Apply, Constant, Scale
from tensorops.problem.operators import Operator
from tensorops.problem.options import Engine
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Access, Problem, canonical, copy_problem, finishing_problem
from tensorops.problem.sizes import round_up

_LOW_SCALE = 2.0**10
"""Keeps the low parts of tiny numbers clear of TF32's coarse subnormals. The kernels' prelude uses it too."""
_SHORTEST_SUM = 2048
_SHORTEST_SIDE = 128
_RESULTS_PER_MULTIPROCESSOR = 4 * 128 * 128
_GRAIN = 64
"""Floats. Every row starts at a multiple of this, as the fastest kernels want."""
_PACKING_SLOWDOWN = 1.3


class _Part(Operator):
    """Operators that users cannot name, and that only generated kernels run."""

    HIGH = "high_part", None, "tf32_high(x, true)", "fc"
    FINITE_HIGH = "finite_high_part", None, "tf32_high(x, false)", "fc"
    LOW = "low_part", None, "tf32_scaled_low(x)", "fc"


class _Expansion(Operator):
    FOR_REAL = "row_for_real_part", None, "conjugate(x)", "c"
    FOR_IMAGINARY = "row_for_imaginary_part", None, "T(x.im, x.re)", "c"


def candidate(problem: Problem, pairing: Pairing, request: Request) -> Candidate:
    if (
        problem.volume(pairing.inner) < _SHORTEST_SUM
        or min(problem.volume(pairing.rows), problem.volume(pairing.columns)) < _SHORTEST_SIDE
        # With fewer results, cuBLAS splits its own sums and is more accurate than the ranges allow for.
        or problem.volume(problem.kept_modes) < request.chip.multiprocessors * _RESULTS_PER_MULTIPROCESSOR
    ):
        raise DeclinedError("the problem is too small to split")
    plan = _Split(problem, pairing.transposed() if problem.kept - 1 in pairing.columns else pairing)
    check_affordable(plan.buffer_bytes, request)
    return Candidate(Engine.GEMM, "split into TF32", plan.seconds(request), partial(plan.build, request), compiles=True)


class _Split:
    """The buffers hold three parts of the left operand, three of the right, and the sum. Sizes count floats."""

    def __init__(self, problem: Problem, pairing: Pairing) -> None:
        self._problem, self._pairing = problem, pairing
        self._floats = floats = problem.dtype.itemsize // FLOAT32.itemsize
        self._terms = floats * problem.volume(pairing.inner)
        self._pitch = round_up(self._terms, _GRAIN)
        self._rows = round_up(floats * problem.volume(pairing.rows), _GRAIN)  # What the spare rows hold is never read.
        self._columns, self._batch = problem.volume(pairing.columns), problem.volume(pairing.batch)
        self._lines = self._batch * self._rows, self._batch * self._columns
        self._total = Buffer(3 * sum(self._lines) * self._pitch * FLOAT32.itemsize)
        self.buffer_bytes = self._total.offset + self._batch * self._rows * self._columns * FLOAT32.itemsize
        sum_strides = [
            (pairing.rows, floats),
            (pairing.columns, self._rows),
            (pairing.batch, self._rows * self._columns),
        ]
        self._finish = finishing_problem(problem, self._access(sum_strides))

    def _access(self, groups: Sequence[tuple[Sequence[int], int]]) -> Access:
        """Each group of modes packed, from its own stride upwards."""
        strides = [0] * len(self._problem.extents)
        for modes, stride in groups:
            for place, mode in enumerate(modes):
                strides[mode] = stride * self._problem.volume(modes[place + 1 :]) * FLOAT32.itemsize
        return Access(self._problem.dtype, tuple(strides))

    def _buffer(self, side: int, part: _Part, start: int = 0) -> Buffer:
        lines_before = side * 3 * self._lines[0] + list(_Part).index(part) * self._lines[side]
        return Buffer((lines_before * self._pitch + start) * FLOAT32.itemsize)

    def _packs(self) -> Iterator[tuple[Problem, tuple[Place, ...]]]:
        problem, pairing, pitch = self._problem, self._pairing, self._pitch
        assert problem.product is not None
        for side, index in enumerate(pairing[:2]):
            free = (pairing.columns, pitch) if side else (pairing.rows, self._floats * pitch)
            batch = (pairing.batch, pitch * (self._columns if side else self._rows))
            target = self._access([(pairing.inner, self._floats), free, batch])
            copy = copy_problem(problem.extents, problem.inputs[index], target, problem.dtype)
            value = problem.product.factors[index]._replace(operand=0).node
            rows = [value] if side or self._floats == 1 else [Apply(expansion, (value,)) for expansion in _Expansion]
            for part in _Part:
                for number, row in enumerate(rows):
                    formula = Scale(0, (Apply(part, (row,)),))
                    yield replace(copy, formula=formula), (index, self._buffer(side, part, number * pitch))
        if pitch > self._terms:
            padding = Access(FLOAT32, (pitch * FLOAT32.itemsize, FLOAT32.itemsize), FLOAT32.itemsize)
            extents = (3 * sum(self._lines), pitch - self._terms)
            fill = Problem(extents, 2, (), padding, Scale(0, (Constant(0),)), FLOAT32)
            yield canonical(fill), (Buffer(self._terms * FLOAT32.itemsize),)

    def _gemm(self, terms: int) -> Gemm:
        rows, columns, pitch, alignment = self._rows, self._columns, self._pitch, _GRAIN * FLOAT32.itemsize
        a = Matrix(terms, rows, pitch, rows * pitch, alignment, FLOAT32, transposed=True)
        b = Matrix(terms, columns, pitch, columns * pitch, alignment, FLOAT32)
        return Gemm(
            FLOAT32, a, b, Matrix(rows, columns, rows, rows * columns, alignment, FLOAT32), terms, self._batch, False
        )

    def _ranges(self) -> list[tuple[int, int]]:
        # The bias of a range grows with its length, and SGEMM's error with the root of the whole sum's.
        length = round_up(int(4 * math.sqrt(self._terms)), _GRAIN)
        return [(start, min(length, self._pitch - start)) for start in range(0, self._pitch, length)]

    def seconds(self, request: Request) -> float:
        products = [self._pitch, self._pitch, *(terms for _, terms in self._ranges())]
        rereading = (
            (len(products) - 1) * (self.buffer_bytes - self._total.offset) / request.device.rates.bytes_per_second
        )
        copying = sum(copy_seconds(copy, request) for copy, _ in self._packs()) + copy_seconds(self._finish, request)
        multiplying = sum(cublaslt.seconds(self._gemm(terms), request.chip, tf32=True) for terms in products)
        return multiplying + rereading + _PACKING_SLOWDOWN * copying

    def build(self, request: Request) -> Chain:
        links = [build_helper(copy, request, places) for copy, places in self._packs()]
        inner = replace(request, workspace_limit=request.workspace_limit - self.buffer_bytes)
        lengths = {self._pitch, *(terms for _, terms in self._ranges())}
        products = {terms: cublaslt.Matmul(self._gemm(terms), inner, tf32=True) for terms in lengths}
        for beta, (left, right) in enumerate([(_Part.LOW, _Part.FINITE_HIGH), (_Part.FINITE_HIGH, _Part.LOW)]):
            places = (self._buffer(0, left), self._buffer(1, right), self._total)
            links.append(Link(products[self._pitch], places, (1 / _LOW_SCALE, beta)))
        for start, terms in self._ranges():
            places = (self._buffer(0, _Part.HIGH, start), self._buffer(1, _Part.HIGH, start), self._total)
            links.append(Link(products[terms], places, (1, 1)))
        finishing = (self._total, *range(2, len(self._problem.tensors)))
        return Chain([*links, build_helper(self._finish, request, finishing, scaled=True)], self.buffer_bytes)
