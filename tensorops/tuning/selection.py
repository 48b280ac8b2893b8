"""What the planner returns for a problem: the decision that it took, built, with its reasons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorops.base.options import Engine
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable
from tensorops.tuning.store import SavedDecision

BY_ESTIMATE = "the cost model"
"""The basis of a selection that was neither timed nor recalled."""


@dataclass(frozen=True)
class Selection:
    problem: Problem
    decision: SavedDecision
    executable: Executable
    seconds: float
    basis: str
    """How the decision was chosen, in words."""
    declined: Mapping[str, str]
    """The reason of each engine that declined."""
    timings: Mapping[SavedDecision, float] = field(default_factory=dict)
    tuning_seconds: float = math.inf
    """What it would cost to time the candidates. It is infinite if there is nothing to gain."""
    helpers: Sequence["Helper"] = ()
    """The helper problems that the executable runs. One that only some calls need is added by the first such call."""


class Helper(NamedTuple):
    """A problem that an engine handed back to the planner while it built a decision, such as a packing copy."""

    purpose: str
    required_engine: Engine | None
    selection: Selection
