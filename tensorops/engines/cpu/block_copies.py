"""Copying many blocks between flat arrays on the CPU, with no Python call for each small one."""

from typing import Any, NamedTuple

import numpy as np

from tensorops.base.block_structure import ranges

LARGE_BLOCK = 1024
"""From so many elements, a strided copy of its own is quicker than indices, which would also take too much memory."""


class Places(NamedTuple):
    """Where some boxes lie in a flat array: each one's start, and its stride along each axis."""

    starts: np.ndarray
    strides: np.ndarray

    def only(self, boxes: np.ndarray | slice) -> "Places":
        return Places(self.starts[boxes], self.strides[boxes])


def _indices(shapes: np.ndarray, *places: Places) -> list[np.ndarray]:
    """For each of the `places`, the index of every element of every box."""
    boxes, indices = np.arange(len(shapes)), [one.starts for one in places]
    for axis in np.flatnonzero((shapes > 1).any(0)):
        counts = shapes[boxes, axis]
        steps, boxes = ranges(np.zeros_like(counts), counts), boxes.repeat(counts)
        indices = [own.repeat(counts) + steps * x.strides[boxes, axis] for own, x in zip(indices, places, strict=True)]
    return indices


def box(array: np.ndarray, start: int, shape: list[int], strides: list[int]) -> np.ndarray:
    step = array.strides[0] if len(array) > 1 else 0
    if array.flags.c_contiguous:  # This way is several times quicker.
        return np.ndarray(shape, array.dtype, array, start * step, [stride * step for stride in strides])
    return np.lib.stride_tricks.as_strided(array[start:], shape, [stride * step for stride in strides])


class BlockCopies:
    """Copies boxes, or adds those that are marked. Along an axis on which the target does not move, it sums."""

    def __init__(self, shapes: np.ndarray, source: Places, target: Places, adds: np.ndarray) -> None:
        """A box that adds comes after any that overwrites the same elements."""
        is_large = shapes.prod(1) >= LARGE_BLOCK
        self._large: list[Any] = [
            (shape, *own, tuple(n for n, stride in enumerate(own[3]) if not stride and shape[n] > 1))
            for shape, *own in zip(
                *(
                    x.tolist()
                    for x in (shapes[is_large], *source.only(is_large), *target.only(is_large), adds[is_large])
                ),
                strict=True,
            )
        ]
        self._copied, self._added = (
            _indices(shapes[chosen], source.only(chosen), target.only(chosen)) if chosen.any() else None
            for chosen in (~is_large & ~adds, ~is_large & adds)
        )
        self._run: slice | None = None
        if self._copied and np.ptp(self._copied[1]) + 1 == len(self._copied[1]):
            # The small boxes fill one run of the target, so that can be written in order.
            sources, targets = self._copied
            self._run = slice(first := targets.min(), first + len(targets))
            self._copied = [np.empty_like(sources)]
            self._copied[0][targets - first] = sources

    def __call__(self, source: np.ndarray, target: np.ndarray) -> None:
        if self._copied and self._run and source.dtype == target.dtype and source.flags.c_contiguous:
            source.take(self._copied[0], out=target[self._run], mode="clip")
        elif self._copied:
            target[self._run or self._copied[1]] = source[self._copied[0]]
        for shape, start, strides, target_start, target_strides, adds, summed in self._large:
            values = box(source, start, shape, strides)
            values = values.sum(summed, keepdims=True) if summed else values
            place = box(target, target_start, list(values.shape), target_strides)
            if adds:
                place += values
            else:
                place[...] = values
        if self._added:
            np.add.at(target, self._added[1], source[self._added[0]])
