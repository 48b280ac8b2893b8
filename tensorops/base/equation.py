"""An einsum expression whose labels have been matched with the axes of its operands."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Equation:
    """Subscripts applied to shapes. Modes are numbered in order of appearance."""

    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    extents: tuple[int, ...]
    labels: tuple[Hashable, ...]

    def shape_of(self, modes: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.extents[mode] for mode in modes)

    @property
    def reduced(self) -> list[int]:
        return sorted(set(range(len(self.extents))).difference(self.output))
