"""Copying many blocks between flat arrays on the CPU, with no Python call for each small one."""

from typing import Any, NamedTuple

import numpy as np


def least_large_box(elements: int) -> int:
    """From this size, a box gets a strided copy of its own. Indices are quicker, but take 16 bytes an element."""
    return 1024 if elements < 2**20 else 256


class Places(NamedTuple):
    """Where some boxes lie in a flat array: each one's start and its stride along each axis, in elements."""

    starts: np.ndarray
    strides: np.ndarray
    step: int
    """The array's own stride, in bytes."""

    def only(self, boxes: np.ndarray | slice) -> "Places":
        return Places(self.starts[boxes], self.strides[boxes], self.step)


def _indices(shapes: np.ndarray, *places: Places) -> list[np.ndarray]:
    """For each of the `places`, the index of every element of every box. Each axis in turn is spelled out."""
    boxes, indices = np.arange(len(shapes)), [one.starts for one in places]
    axes = np.flatnonzero((shapes > 1).any(0)).tolist()
    for axis in axes:
        counts = shapes[:, axis][boxes]
        ends = counts.cumsum()
        firsts, steps = ends - counts, np.arange(ends[-1])
        for position, place in enumerate(places):
            strides = place.strides[:, axis][boxes]
            indices[position] = (indices[position] - firsts * strides).repeat(counts)
            indices[position] += steps if (strides == 1).all() else steps * strides.repeat(counts)
        boxes = boxes if axis == axes[-1] else boxes.repeat(counts)
    return indices


def _box(array: np.ndarray, shape: list[int], start: int, strides: list[int]) -> np.ndarray:
    if array.flags.c_contiguous:  # This way is several times quicker.
        return np.ndarray(shape, array.dtype, array, start * array.itemsize, strides)
    return np.lib.stride_tricks.as_strided(array[start:], shape, strides)


class BlockCopies:
    """Copies boxes, or adds those that are marked. Along an axis on which the target does not move, it sums."""

    def __init__(self, shapes: np.ndarray, source: Places, target: Places, adds: np.ndarray, least_large: int) -> None:
        """A box that adds comes after any that overwrites the same elements."""
        is_large = shapes.prod(1) >= least_large
        self._large: list[Any] = []
        if len(large := np.flatnonzero(is_large)):
            columns = [shapes[large], np.where(target.strides[large], shapes[large], 1), adds[large]]
            columns += [own for x in (source, target) for own in (x.starts[large], x.strides[large] * x.step)]
            self._large = list(zip(*(column.tolist() for column in columns), strict=True))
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
        for shape, kept, adds, start, strides, target_start, target_strides in self._large:
            values, place = _box(source, shape, start, strides), _box(target, kept, target_start, target_strides)
            if kept != shape:
                values = values.sum(tuple([axis for axis, n in enumerate(kept) if n == 1]), target.dtype, keepdims=True)
            if adds:
                place += values
            else:
                place[...] = values
        if self._added:
            np.add.at(target, self._added[1], source[self._added[0]].astype(target.dtype, copy=False))
