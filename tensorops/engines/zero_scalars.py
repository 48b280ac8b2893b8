"""Making a zero scalar hide the NaNs and infinities of its term.

cuBLASLt does that for a zero beta, but it multiplies them by a zero alpha.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorops.base.errors import InvalidValueError
from tensorops.base.options import Engine
from tensorops.engines.decision import Request
from tensorops.problem.problem import Problem, canonical
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Constant, Formula, Scale


def without_terms(problem: Problem, zeros: Sequence[int]) -> Problem | None:
    """Return what is left to compute if the scalars at these positions are zero, or None if it still has a sum."""

    def dropped(node: Formula) -> Formula:
        is_zero = isinstance(node, Scale) and node.scalar in zeros
        return replace(node, arguments=(Constant(0),)) if is_zero else node  # type: ignore[arg-type]

    formula = tree.rewrite(problem.formula, dropped)
    if tree.find_reduce(formula):
        return None
    extents = tuple(extent if mode < problem.kept else 1 for mode, extent in enumerate(problem.extents))
    return canonical(extents, problem.kept, problem.inputs, problem.output, formula, problem.dtype)


class ZeroScalarGuard:
    """Runs a library's executable, or for a zero scalar a generated kernel that does not read that term.

    Few calls need such a kernel, so it is built by the first that does.
    """

    def __init__(self, library: Executable, problem: Problem, request: Request) -> None:
        self._library, self._problem, self._plan_helper = library, problem, request.plan_helper
        self.workspace_bytes = library.workspace_bytes
        self._for_zeros: dict[tuple[int, ...], Executable] = {}

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        if all(scalars):
            return self._library.launcher(pointers, scalars, workspace, stream)
        zeros = tuple(position for position, scalar in enumerate(scalars) if not scalar)
        if zeros not in self._for_zeros:
            self._for_zeros.setdefault(zeros, self._build(zeros))
        return self._for_zeros[zeros].launcher(pointers, scalars, workspace, stream)

    def _build(self, zeros: Sequence[int]) -> Executable:
        if (rest := without_terms(self._problem, zeros)) is None:
            return self._library
        try:
            return self._plan_helper(rest, "kernel for a zero scalar", Engine.KERNELS)
        except InvalidValueError:  # Where NVRTC cannot compile for the GPU, the library is still right for finite data.
            return self._library
