"""What the compiler asks of a device for a `GenericProblem`, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from tensorops.base.dtypes import DType
from tensorops.problem.generic import GenericProblem, GenericTensor, Sizes
from tensorops.runtime.executable import Executable

COMPILER_THREADS = 4
"""How many generic kernels are compiled at once, in the background."""


class Offer(NamedTuple):
    """One way to run a generic problem, as plain data, with its estimate at the extents for which it was offered."""

    problem: GenericProblem
    family: str
    configuration: Any
    seconds: float
    """The part of the estimate that grows with the extents."""
    overhead: float
    """The part that does not: launches and Python's calls."""


Binder = Callable[[Sizes, Sequence[int]], Executable]
"""Makes an executable for one call's sizes, and the bytes of each temporary slot. It raises DeclinedError for extents
beyond those that its decisions can serve."""


class GenericEngine(Protocol):
    """One device's generic decisions. An instance serves one run of the compiler."""

    call_seconds: float
    """The least overhead of a step."""

    def working_dtype(self, dtype: DType) -> DType:
        """The type in which to pack a factor for arithmetic of `dtype`."""

    def offers(self, problem: GenericProblem, sizes: Sizes) -> list[Offer]:
        """The ways to run the problem on its tensors as they are."""

    def withdraw_unready(self, offers: Sequence[Offer], awaited: list[Future[bytes]]) -> bool:
        """If any of these cannot run yet, make only offers that can from now on, and return True.

        The compilations that they wait for are added to `awaited`.
        """

    def link(
        self,
        offers: Sequence[Offer],
        arguments: Sequence[GenericTensor],
        terms: Sequence[str],
        slots: Mapping[int, int],
    ) -> Binder:
        """Join the chosen offers. `terms` label the arguments' axes, and `slots` place the temporaries by number."""
