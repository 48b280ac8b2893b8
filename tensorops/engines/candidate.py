"""What engines are asked, and what they answer."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorops.base.options import Engine, Options, Workspace
from tensorops.runtime.device import Chip, Device
from tensorops.runtime.executable import Executable


class DeclinedError(Exception):
    """An engine cannot run a problem, or a candidate cannot be built. The message is the reason."""


@dataclass(frozen=True)
class Request:
    device: Device
    options: Options
    workspace_limit: int
    wanted: str | None = None
    """If only the candidate of this name is wanted, an engine may spare itself the search."""
    brief: bool = False
    """Whether the problem is one of many, so that its search must be short."""
    in_background: bool = False
    """Whether timing will run beside the user's own code, so that no candidate may change a process-wide setting."""

    @property
    def chip(self) -> Chip:
        """Only a GPU has one."""
        return self.device.chip  # type: ignore[attr-defined]

    @property
    def frugal(self) -> bool:
        return self.options.workspace is Workspace.MIN


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem. Making it is cheap; `build` does the work and may raise DeclinedError."""

    engine: Engine
    name: str
    """Identifies the candidate among its engine's, in saved plans too."""
    seconds: float
    """The engine's estimate."""
    build: Callable[[], Executable]
    compiles: bool = False
    needs_timing: bool = False
    """Whether the estimate rests on a rate that was not measured on this device, so that only a timing can trust it."""
