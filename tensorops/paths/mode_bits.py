"""Sets of modes as integers, which Python joins and counts far faster than sets."""

import itertools
import math

import numpy as np
from numpy.typing import ArrayLike

from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network

_FINEST_BITS, _MOST_BITS, _WORST_ROUNDING = 8, 4096, 0.01
_LARGEST_EXPONENT = 300
"""Volumes stop growing here, so that a cost, which can hold the third power of one, stays a finite float."""


class ModeBits:
    """A mode has bits in proportion to the logarithm of its extent, so the number of bits in a set gives its volume."""

    def __init__(self, network: Network) -> None:
        self.modes = list(network.holders())
        logs = np.log2([network.extents[mode] for mode in self.modes])
        for scale in range(1, _FINEST_BITS + 1):
            widths = np.rint(scale * logs)
            self._unit = float(logs.sum() / widths.sum()) if widths.any() else 1.0
            is_close = np.abs(widths * self._unit - logs).sum() <= _WORST_ROUNDING * logs.sum()
            if is_close or (scale + 1) * logs.sum() > _MOST_BITS:
                break
        *self._starts, self.count = itertools.accumulate(map(int, widths), initial=0)
        self._start_of, self._scale = dict(zip(self.modes, self._starts, strict=True)), scale
        self.volumes: list[float] = self.powers(np.arange(self.count + 1) * self._unit).tolist()
        self._widths = dict(zip(self.modes, map(int, widths), strict=True))

    def of(self, modes: frozenset[int]) -> int:
        return sum((1 << self._widths[mode]) - 1 << self._start_of[mode] for mode in modes if mode in self._widths)

    def within(self, slicing: Slicing) -> int:
        """The bits that are left in one slice."""
        left = (1 << self.count) - 1
        for mode, length in slicing.lengths.items():
            if mode in self._widths:
                width = min(self._widths[mode], round(math.log2(length) * self._scale))
                left ^= self.of(frozenset([mode])) ^ (1 << width) - 1 << self._start_of[mode]
        return left

    def logs(self, extents: np.ndarray) -> np.ndarray:
        """The logarithms of the extents, rounded as the bits round them."""
        return np.rint(np.log2(extents) * self._scale) * self._unit

    @staticmethod
    def powers(logs: ArrayLike) -> np.ndarray:
        return np.exp2(np.minimum(logs, _LARGEST_EXPONENT))

    def table(self, sets: list[int]) -> np.ndarray:
        """Whether each set has each of the `modes`."""
        nbytes = self.count // 8 + 1
        rows = np.frombuffer(b"".join(bits.to_bytes(nbytes, "little") for bits in sets), np.uint8).reshape(-1, nbytes)
        return np.unpackbits(rows, axis=1, bitorder="little")[:, self._starts].view(bool)
