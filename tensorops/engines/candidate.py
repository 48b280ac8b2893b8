"""An adapter for engines written for release 0.2.0, whose candidates carry their own `build` function."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorops.base.options import Engine
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.runtime.executable import Executable

__all__ = ["ADAPTED_FAMILY", "Candidate", "DeclinedError", "Request"]

ADAPTED_FAMILY = "adapted candidate"
"""The configuration of a decision in this family is the function that builds it."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem. The fields mean what they do in `Decision`, and `build` may raise DeclinedError."""

    engine: Engine
    name: str
    seconds: float
    build: Callable[[], Executable]
    compiles: bool = False
    needs_timing: bool = False

    def as_decision(self) -> Decision:
        flags = self.compiles, self.needs_timing
        return Decision(self.engine, ADAPTED_FAMILY, self.build, self.name, self.seconds, *flags)
