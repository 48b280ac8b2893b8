"""Which blocks a block-sparse tensor stores, and where each lies in its flat data."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tensorops.base import limits
from tensorops.base.forking import cached_property

Sections = tuple[tuple[int, ...], ...]
"""For each mode, the extents of its sections."""

_LARGEST_KEY = 2**62
_interned = weakref.WeakValueDictionary[tuple[Any, ...], "BlockStructure"]()


class BlockStructure:
    """The sections of each mode, and the sorted coordinates of the blocks. It is immutable, and `of` interns it.

    The blocks lie one after another, each in C order. If it `is_dense`, they are parts of one dense array instead.
    """

    def __init__(self, sections: Sections, coordinates: np.ndarray, is_dense: bool, key: tuple[Any, ...]) -> None:
        self.sections, self.coordinates, self.is_dense = sections, coordinates, is_dense
        self._key, self._hash = key, hash(key)
        self.shape = tuple(map(sum, sections))
        self.longest = tuple([max(own) if own else 0 for own in sections])
        """The extent of each mode's longest section."""
        self.shapes = self._by_block(sections)
        if (volume := math.prod(self.shape)) > limits.ELEMENTS.most:
            stored = volume if is_dense else self.shapes.prod(1, dtype=float).sum()
            limits.ELEMENTS.check(int(stored), "the dense form" if is_dense else "a block-sparse tensor")
        self.sizes = self.shapes.prod(1)
        self.offsets = running_totals(self.sizes)
        self.size = volume if is_dense else int(self.offsets[-1])
        """The elements of the flat data."""
        for array in (coordinates, self.shapes, self.sizes, self.offsets):
            array.flags.writeable = False

    @classmethod
    def of(cls, sections: Sequence[Sequence[int]], coordinates: Any, is_dense: bool = False) -> Self:
        """The coordinates may come in any order, and may repeat."""
        coordinates = np.asarray(coordinates, np.int64).reshape(len(coordinates), len(sections))
        order, is_first = sorted_rows(list(map(len, sections)), coordinates)
        return cls.of_sorted(tuple(map(tuple, sections)), coordinates.T.take(order[is_first], 1).T, is_dense)

    @classmethod
    def of_sorted(cls, sections: Sections, coordinates: np.ndarray, is_dense: bool = False) -> Self:
        """The coordinates are sorted and distinct, and the structure keeps their array. F order is the quickest."""
        key = (sections, len(coordinates), coordinates.T.tobytes(), is_dense)
        if (known := _interned.get(key)) is None:
            _interned[key] = known = cls(sections, coordinates, is_dense, key)
        return known  # type: ignore[return-value]

    def __len__(self) -> int:
        return len(self.coordinates)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, BlockStructure) and self._key == other._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockStructure.of, self.fields

    def __repr__(self) -> str:
        return f"<{len(self):,} blocks, {self.size:,} elements>"

    @property
    def fields(self) -> tuple[Any, ...]:
        """The arguments of `of`, as plain data."""
        return self.sections, self.coordinates.tolist(), self.is_dense

    @cached_property
    def numbers(self) -> dict[tuple[int, ...], int]:
        """Each block's number by its coordinates."""
        return {tuple(where): number for number, where in enumerate(self.coordinates.tolist())}

    def _by_block(self, by_section: Sequence[Sequence[int]]) -> np.ndarray:
        """Look up, for each block and mode, a number that each section has. F order suits reading by modes."""
        firsts = np.array([0, *itertools.accumulate(map(len, by_section))])[:-1, None]
        return np.fromiter(itertools.chain(*by_section), np.int64).take(self.coordinates.T + firsts).T

    @cached_property
    def strides(self) -> np.ndarray:
        """In elements, for each block and mode."""
        extents, strides = self.shape if self.is_dense else self.shapes.T, np.empty_like(self.shapes.T)
        strides[-1:] = 1
        for axis in range(len(strides) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * extents[axis]
        return strides.T

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each block's first element lies."""
        if not self.is_dense:
            return self.offsets[:-1]
        return (self._by_block([np.cumsum([0, *own])[:-1].tolist() for own in self.sections]) * self.strides).sum(1)

    def find(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the number of the block at each of these coordinates, or -1 where there is none."""
        own, wanted = keys_of(list(map(len, self.sections)), self.coordinates, coordinates)
        places = own.searchsorted(wanted)
        return np.where(np.append(own, -1)[places] == wanted, places, -1)

    def __or__(self, other: "BlockStructure") -> "BlockStructure":
        if self is other:
            return self
        return BlockStructure.of(self.sections, np.concatenate([self.coordinates, other.coordinates]))


def keys_of(counts: Sequence[int], *coordinates: np.ndarray) -> list[np.ndarray]:
    """Return one integer for each row of coordinates, in the rows' own order. Each column is below its count."""
    if math.prod(counts) < _LARGEST_KEY:
        weights = np.array([math.prod(counts[column + 1 :]) for column in range(len(counts))], np.int64)
        return [rows @ weights for rows in coordinates]
    ranks = np.unique(np.concatenate(coordinates), axis=0, return_inverse=True)[1].ravel()
    return np.split(ranks, np.cumsum(list(map(len, coordinates)))[:-1])


def sorted_rows(counts: Sequence[int], coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stable order of these rows and, in that order, whether each differs from the one before."""
    (keys,) = keys_of(counts, coordinates)
    order, is_first = keys.argsort(kind="stable"), np.empty(len(keys), bool)
    keys = keys[order]
    is_first[:1], is_first[1:] = True, keys[1:] != keys[:-1]
    return order, is_first


def running_totals(numbers: np.ndarray) -> np.ndarray:
    """Return the sum of the numbers before each one, and then the sum of all."""
    totals = np.zeros(len(numbers) + 1, np.int64)
    np.add.accumulate(numbers, out=totals[1:])
    return totals


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges of these lengths from these starts, one after another."""
    ends = lengths.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + (starts - ends + lengths).repeat(lengths)
