"""What a plot of a plan shows. Plain numbers, so that an explanation keeps no plan alive."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorops.paths.tree import Network, Path


class Point(NamedTuple):
    """One step of a plan, as a point on the roofline plot."""

    name: str
    engine: str
    flops: int
    """A copy counts as one flop for each element."""
    nbytes: int
    seconds: float
    timed: bool

    @property
    def intensity(self) -> float:
        return self.flops / self.nbytes

    @property
    def gigaflops(self) -> float:
        return self.flops / self.seconds / 1e9


class Chart(NamedTuple):
    """The data for the roofline plot and for the drawing of the contraction tree."""

    title: str
    device: str
    bytes_per_second: float
    flops_per_second: float
    points: Sequence[Point]
    network: Network
    path: Path
