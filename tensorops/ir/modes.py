"""The modes of a program. Each node has modes of its own, so they only need to tell its axes apart."""

from collections.abc import Iterable
from typing import Self


class ModeTable:
    """Numbers the first, second and further modes of each extent. Nodes that are alike then have equal modes."""

    def __init__(self, extents: Iterable[int] = (), numbered: Iterable[tuple[tuple[int, int], int]] = ()) -> None:
        self.extents, self._modes = list(extents), dict(numbered)

    @property
    def numbered(self) -> tuple[tuple[tuple[int, int], int], ...]:
        return tuple(self._modes.items())

    def copy(self) -> Self:
        return type(self)(self.extents, self.numbered)

    def unique(self, extent: int) -> int:
        """A mode that no other request gives."""
        self.extents.append(extent)
        return len(self.extents) - 1

    def nth(self, extent: int, count: int) -> int:
        if (extent, count) not in self._modes:
            self._modes[extent, count] = self.unique(extent)
        return self._modes[extent, count]

    def for_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        """A distinct mode for each axis."""
        counts, modes = dict[int, int](), []
        for extent in shape:
            counts[extent] = count = counts.get(extent, 0) + 1
            modes.append(self.nth(extent, count))
        return tuple(modes)

    def shape_of(self, modes: Iterable[int]) -> tuple[int, ...]:
        return tuple([self.extents[mode] for mode in modes])

    def volume(self, modes: Iterable[int]) -> int:
        volume = 1
        for mode in modes:
            volume *= self.extents[mode]
        return volume
