"""What the planner asks of an engine (a `Request`), and what the engine answers (a list of `Decision`s)."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from tensorops.base.options import Engine, Options, Precision, Workspace
from tensorops.engines.uploads import Uploads
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip, Device
from tensorops.runtime.executable import Executable


class DeclinedError(Exception):
    """An engine cannot run a problem, or cannot build a decision. The message is the reason."""


class Decision(NamedTuple):
    """One way to run a problem, as plain data. Its engine's `build` turns it into an executable."""

    engine: Engine
    family: str
    """The method within the engine, such as "tiled" or "matmul"."""
    configuration: Any
    """What `build` needs besides the problem. It is hashable and picklable, and has no function, problem or device."""
    name: str
    """Tells the decision apart from its engine's others. Plan files and the store hold it, so it must never change."""
    seconds: float
    """The engine's estimate of the time of one call."""
    compiles: bool = False
    """Whether building it runs a compiler, which may take a second."""
    needs_timing: bool = False
    """Whether the estimate assumes a rate that was never measured on this device, so that it must win by timing."""
    is_stopgap: bool = False
    """Whether the engine has better decisions, which it left out because the request is hurried."""


class PlanHelper(Protocol):
    def __call__(self, problem: Problem, purpose: str, engine: Engine | None = None) -> Executable:
        """Plan and build a helper problem, such as a packing copy. The executable needs no workspace.

        `explain()` shows the `purpose`. If an `engine` is named, no other is asked.
        """


def _no_planner(problem: Problem, purpose: str, engine: Engine | None = None) -> Executable:
    raise DeclinedError(f"its {purpose} needs a planner, and the request has none")


@dataclass(frozen=True)
class Request:
    """The device and the limits under which a problem is to run."""

    device: Device
    options: Options
    workspace_limit: int
    wanted: str | None = None
    """If set, only the decision of this name is needed, so an engine may skip its search."""
    brief: bool = False
    """Whether the problem is one of many, so that its search must be short."""
    hurried: bool = False
    """Whether the first call should start at once, so that a kernel that other shapes share is preferred."""
    in_background: bool = False
    """Whether timing will run beside the user's own code, so that no decision may change a process-wide setting."""
    among_products: bool = False
    """Whether the problem runs between matrix products, after each of which BLAS's threads keep the cores busy."""
    races_libraries: bool = False
    """Whether a long step is timed on each library even in a hurry, as it will run many times."""
    plan_helper: PlanHelper = field(default=_no_planner, compare=False)
    """Lets `build` hand a helper problem back to the planner. The planner sets it for each build."""
    uploads: Uploads | None = field(default=None, compare=False)
    """Where `build` may leave a table. The planner sends those before anything is launched."""

    @property
    def chip(self) -> Chip:
        """The description of the GPU. Only the GPU engines may ask for it."""
        return self.device.chip  # type: ignore[attr-defined]

    def with_tf32(self) -> "Request":
        return replace(self, options=replace(self.options, precision=Precision.TF32))

    @property
    def minimizes_workspace(self) -> bool:
        return self.options.workspace is Workspace.MIN
