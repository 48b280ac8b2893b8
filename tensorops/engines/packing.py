"""Bringing a contraction within an engine's reach, by copying the tensors that it cannot address."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.engines.chain import Buffer, Chain, Link, Place
from tensorops.engines.offers import Offers
from tensorops.problem.formula import Factor, Product
from tensorops.problem.layout import FULL_ALIGNMENT
from tensorops.problem.operators import UnaryOperator
from tensorops.problem.options import Options
from tensorops.problem.problem import Access, Problem, canonical, copy_problem
from tensorops.problem.sizes import format_size, round_up


class _Copy(NamedTuple):
    offers: Offers
    source: Place
    target: Place

    def link(self) -> Link:
        _, executable = self.offers.build_first(self.offers.candidates)
        return Link(executable, (self.source, self.target))


class Packing:
    """`inner` is the problem on packed copies, with any addend already in the place of its output."""

    def __init__(self, problem: Problem, product: Product, request: Request, suits: Callable[[Access], bool]) -> None:
        self._problem = problem
        self._copy_request = Request(request.device, Options(), workspace_limit=0)
        self.buffer_bytes = 0
        self._before: list[_Copy] = []
        self._after: list[_Copy] = []
        tensors: list[tuple[Access, Place]] = []
        result = len(problem.inputs)
        for position in (*range(len(product.factors)), result):
            access = problem.tensors[position]
            tensors.append((access, position) if suits(access) else self._buffer_for(access))
            if position != result and not suits(access):
                self._before.append(self._copy((access, position), tensors[-1]))
        if not suits(problem.output):
            self._after.append(self._copy(tensors[-1], (problem.output, result)))
        if addend := product.addend:
            access = problem.inputs[addend.operand]
            if access[:2] == tensors[-1][0][:2] and addend.operator is UnaryOperator.IDENTITY:
                tensors.insert(-1, (access, addend.operand))
            else:
                self._before.append(self._copy((access, addend.operand), tensors[-1], addend.operator))
                tensors.append(tensors[-1])
            product = product._replace(addend=Factor(addend.operand))
        (*inputs, output), self._places = zip(*tensors, strict=True)
        self.inner = canonical(replace(problem, inputs=tuple(inputs), output=output, formula=product.node))
        spare = request.workspace_limit - self.buffer_bytes
        if spare < 0 or (request.frugal and self.buffer_bytes):
            raise DeclinedError(f"it needs {format_size(self.buffer_bytes)} of copies, more than the workspace allows")
        self.inner_request = replace(request, workspace_limit=spare)

    def _buffer_for(self, access: Access) -> tuple[Access, Place]:
        packed, buffer = self._problem.packed(access, self._problem.dtype), Buffer(self.buffer_bytes)
        self.buffer_bytes += round_up(self._problem.nbytes(packed), FULL_ALIGNMENT)
        return packed, buffer

    def _copy(
        self,
        source: tuple[Access, Place],
        target: tuple[Access, Place],
        operator: UnaryOperator = UnaryOperator.IDENTITY,
    ) -> _Copy:
        copy = copy_problem(self._problem.extents, source[0], target[0], self._problem.dtype, operator)
        return _Copy(Offers(copy, self._copy_request), source[1], target[1])

    def around(self, inner: Candidate) -> Candidate:
        """Turn a candidate for `inner` into one for the whole problem."""

        def build() -> Chain:
            main = Link(inner.build(), self._places, scaled=True)
            links = [*map(_Copy.link, self._before), main, *map(_Copy.link, self._after)]
            return Chain(links, self.buffer_bytes)

        copies = [copy.offers.candidates[0] for copy in (*self._before, *self._after)]
        seconds = inner.seconds + sum(copy.seconds for copy in copies)
        compiles = any(candidate.compiles for candidate in (inner, *copies))
        return Candidate(inner.engine, f"packed {inner.name}", seconds, build, compiles)
