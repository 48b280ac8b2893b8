"""Running a contraction on copies of the tensors that an engine cannot address as they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import format_size, round_up
from tensorops.engines.chain import Chain, Link, Place, WorkspaceOffset
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.problem.problem import Access, Problem, canonical, copy_problem
from tensorops.runtime.executable import Executable
from tensorops.scalar.formula import Factor
from tensorops.scalar.operators import UnaryOperator

_COPY_SLOWDOWN = 1.15


def copy_seconds(problem: Problem, request: Request) -> float:
    """Estimate a copy without planning it, since most of the decisions that need one are never built."""
    rates = request.device.rates
    return rates.launch_seconds / 2 + _COPY_SLOWDOWN * problem.traffic / rates.bytes_per_second


def check_workspace(nbytes: int, request: Request) -> None:
    if nbytes > request.workspace_limit or (request.minimizes_workspace and nbytes):
        raise DeclinedError(f"it needs {format_size(nbytes)} of copies, more than the workspace allows")


class PackedConfiguration(NamedTuple):
    """The configuration of a decision that runs `inner` on the layouts in `targets`."""

    targets: tuple[Access, ...]
    inner: Decision


class _PlacedTensor(NamedTuple):
    access: Access
    place: Place


class Packing:
    """The copies that bring both factors and the result into the layouts in `targets`.

    `inner` is the problem that remains between those copies. Its addend, if it has one, is laid out like its result.
    """

    def __init__(self, problem: Problem, targets: Sequence[Access], request: Request) -> None:
        assert problem.product is not None
        self._problem, self._targets, self._request, self.buffer_bytes = problem, tuple(targets), request, 0
        self._before: list[tuple[Problem, tuple[Place, ...]]] = []
        self._after: list[tuple[Problem, tuple[Place, ...]]] = []
        product = problem.product
        given = [_PlacedTensor(problem.tensors[position], position) for position in (0, 1, len(problem.inputs))]
        tensors = [old if old.access == new else self._buffer(new) for old, new in zip(given, targets, strict=True)]
        self._before += [self._copy(old, new) for old, new in zip(given[:2], tensors, strict=False) if old != new]
        if tensors[-1] != given[-1]:
            self._after.append(self._copy(tensors[-1], given[-1]))
        if addend := product.addend:
            c = _PlacedTensor(problem.inputs[addend.operand], addend.operand)
            if c.access[:2] != tensors[-1].access[:2] or addend.operator is not UnaryOperator.IDENTITY:
                self._before.append(self._copy(c, tensors[-1], addend.operator))
                c = tensors[-1]
            tensors.insert(-1, c)
            product = product._replace(addend=Factor(addend.operand))
        (*inputs, output), self._places = zip(*tensors, strict=True)
        self.inner = canonical(problem.extents, problem.kept, inputs, output, product.node, inputs[0].dtype)
        check_workspace(self.buffer_bytes, request)
        self.inner_request = replace(request, workspace_limit=request.workspace_limit - self.buffer_bytes)

    def _buffer(self, access: Access) -> _PlacedTensor:
        buffer = WorkspaceOffset(self.buffer_bytes)
        self.buffer_bytes += round_up(self._problem.span(access)[1], FULL_ALIGNMENT)
        return _PlacedTensor(access, buffer)

    def _copy(
        self, source: _PlacedTensor, target: _PlacedTensor, operator: UnaryOperator = UnaryOperator.IDENTITY
    ) -> tuple[Problem, tuple[Place, ...]]:
        dtype = dtypes.promote([source.access.dtype, target.access.dtype])
        copy = copy_problem(self._problem.extents, source.access, target.access, dtype, operator)
        return copy, (source.place, target.place)

    def around(self, inner: Decision, prefix: str = "packed") -> Decision:
        """Turn a decision for the `inner` problem into one for the whole problem."""
        decision = inner._replace(configuration=PackedConfiguration(self._targets, inner))
        copies = [copy for copy, _ in (*self._before, *self._after)]
        if not copies:
            return decision
        seconds = inner.seconds + sum(copy_seconds(copy, self._request) for copy in copies)
        return decision._replace(family=f"packed {inner.family}", name=f"{prefix} {inner.name}", seconds=seconds)

    def with_copies(self, inner: Executable) -> Executable:
        """Turn an executable for the `inner` problem into one for the whole problem."""
        if not (self._before or self._after):
            return inner
        plan_helper = self._request.plan_helper
        before = [Link(plan_helper(copy, "packing copy"), places) for copy, places in self._before]
        after = [Link(plan_helper(copy, "unpacking copy"), places) for copy, places in self._after]
        return Chain([*before, Link(inner, self._places, scalars=None), *after], self.buffer_bytes)


def build_packed(
    problem: Problem,
    configuration: PackedConfiguration,
    request: Request,
    build_inner: Callable[[Problem, Decision, Request], Executable],
) -> Executable:
    packing = Packing(problem, configuration.targets, request)
    return packing.with_copies(build_inner(packing.inner, configuration.inner, packing.inner_request))
