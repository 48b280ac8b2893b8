"""How long the search for a path may take, and how long it has taken."""

import time
from dataclasses import dataclass

_RUN_OVER_SEARCH = 10


@dataclass(frozen=True)
class Budget:
    most_seconds: float
    calls: int
    """The search stops once it has taken as long as the best path so far would for this many calls."""
    repeatable: bool
    """Whether elapsed time is estimated from the work done, so that the search always gives the same path."""
    extended_seconds: float = 0
    """The search may take this long while a single call would take far longer."""

    def allowed(self, call_seconds: float) -> float:
        usual = min(self.most_seconds, self.calls * call_seconds)
        return max(usual, min(self.extended_seconds, call_seconds / _RUN_OVER_SEARCH))


class Clock:
    def __init__(self, repeatable: bool) -> None:
        self._repeatable, self._start, self._counted = repeatable, time.monotonic(), 0.0

    def count(self, seconds: float) -> None:
        """Note some work, by the time that it usually takes."""
        self._counted += seconds

    @property
    def spent(self) -> float:
        return self._counted if self._repeatable else time.monotonic() - self._start
