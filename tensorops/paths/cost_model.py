"""A rough model of what a network's steps cost, for comparing paths, slicings and layouts."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.layout import HOST
from tensorops.paths.tree import Tree, volume
from tensorops.runtime.device import Device

_HALF_SPEED_SIDE = 4


class PathCostModel(NamedTuple):
    """The time in seconds of each basic cost of a step, for one device and dtype."""

    itemsize: int
    element: float
    """The time to read or write one element."""
    multiply_add: float
    step: float
    wait: float
    """The extra time of a step that cannot overlap the one before."""
    on_host: bool
    slice: float = 50e-6
    """The overhead of one slice."""

    @classmethod
    def of(cls, device: Device, dtype: DType) -> Self:
        rates, stored, on_host = device.rates, dtypes.arithmetic(dtype), device.name == HOST
        flops = rates.matrix_flops.get(stored if on_host else dtype, rates.plain_flops)
        element, multiply_add = stored.itemsize / rates.bytes_per_second, (8 if dtype.kind == "c" else 2) / flops
        return cls(stored.itemsize, element, multiply_add, *((20e-6, 0.0) if on_host else (0.3e-6, 1e-6)), on_host)

    @property
    def objective(self) -> str:
        """This model as an objective for the path finders. An intermediate is written once and read once."""
        return f"combo-{max(1, round(2 * self.element / self.multiply_add))}"

    def work(self, tree: Tree, node: int, extents: Sequence[int]) -> float:
        """The time of a step, less the overheads."""
        sizes = [volume(tree.modes[tensor], extents) for tensor in (*tree.children[node], node)]
        return self.step_work(sizes, volume(tree.spanned(node), extents))

    def step_work(self, sizes: Sequence[float], points: float) -> float:
        """The same from the sizes of the step's tensors and its number of multiply-adds."""
        if points == math.inf:
            return points
        # A matrix product reaches its rate only if each element is used several times.
        arithmetic = (points + _HALF_SPEED_SIDE * max(sizes)) * self.multiply_add
        return math.hypot(sum(sizes) * self.element, arithmetic)
