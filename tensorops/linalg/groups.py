"""The connected groups of a block structure, found on the host with no Python work for each block."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorops.base import limits
from tensorops.base.block_structure import BlockStructure

Integers = NDArray[Any]


def starts_of(counts: Integers) -> Integers:
    """Where each of consecutive runs starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def ragged_range(counts: Integers) -> tuple[Integers, Integers]:
    """For each element of consecutive runs, the number of its run and its position there."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - starts_of(counts)[runs]


def distinct_rows(table: Integers) -> tuple[Integers, Integers]:
    """The distinct rows in sorted order, and the number of each row among them. `np.unique` is many times slower."""
    order = np.lexsort(table.T[::-1]) if table.shape[1] else np.arange(len(table))
    ordered, is_new, numbers = table[order], np.ones(len(table), bool), np.empty(len(table), np.int64)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    numbers[order] = np.cumsum(is_new) - 1
    return ordered[is_new], numbers


def _components(count: int, first: Integers, second: Integers) -> Integers:
    """Number the connected components of a graph with these edges, in the order of their lowest nodes."""
    root = np.arange(count)
    while ((a := root[first]) != (b := root[second])).any():
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while ((above := root[root]) != root).any():
            root = above
    return (np.cumsum(root == np.arange(count)) - 1)[root]


class GroupedModes:
    """The rows or the columns of all groups. A band is one section of each of their modes, and a line is one index."""

    def __init__(
        self, structure: BlockStructure, axes: list[int], bands: Integers, group: Integers, count: int
    ) -> None:
        self.axes, self.bands, self.group = axes, bands, group
        self.sections = [structure.sections[axis] for axis in axes]
        self._extents, self._origins = np.empty_like(bands), np.empty_like(bands)
        for mode, sections in enumerate(self.sections):
            extents = np.array(sections, np.int64)
            self._extents[:, mode], self._origins[:, mode] = extents[bands[:, mode]], starts_of(extents)[bands[:, mode]]
        self.sizes = np.bincount(group, self._extents.prod(axis=1), count).astype(np.int64)
        self.band_counts = np.bincount(group, minlength=count)
        self.rank = np.empty_like(group)
        """The position of each band in its group."""
        self.rank[np.argsort(group, kind="stable")] = ragged_range(self.band_counts)[1]

    def lines(self, places: Integers) -> "Lines":
        """List the lines by their groups' `places`, and then in dense order, so that a triangle is the dense form's."""
        band, rest = ragged_range(self._extents.prod(axis=1))
        extents = self._extents[band].T
        indices = np.empty_like(extents)
        for mode in reversed(range(len(extents))):
            rest, indices[mode] = np.divmod(rest, extents[mode])
        order = np.lexsort([*(indices + self._origins[band].T)[::-1], places[self.group[band]]])
        return Lines(band[order], extents[:, order], indices[:, order])


class Lines(NamedTuple):
    """For each line, its band. For each mode and line, the extent of its section and its index there."""

    band: Integers
    extents: Integers
    indices: Integers


def find_groups(
    structure: BlockStructure, row_axes: list[int], column_axes: list[int], is_square: bool
) -> tuple[GroupedModes, GroupedModes, Integers, Integers]:
    """The rows and the columns, and each block's band in both.

    If `is_square`, a row band and the same column band count as one, and bands without blocks are groups too.
    """
    coordinates = structure.coordinates
    if is_square:
        counts = [len(structure.sections[axis]) for axis in row_axes]
        limits.ELEMENTS.check(nodes := math.prod(counts), "the result")
        steps = np.array([math.prod(counts[mode + 1 :]) for mode in range(len(counts))], np.int64)
        rows = columns = np.arange(nodes)[:, None] // steps % np.array(counts, np.int64)
        row_of, column_of, columns_from = coordinates[:, row_axes] @ steps, coordinates[:, column_axes] @ steps, 0
    else:
        rows, row_of = distinct_rows(coordinates[:, row_axes])
        columns, column_of = distinct_rows(coordinates[:, column_axes])
        nodes, columns_from = len(rows) + len(columns), len(rows)
    group = _components(nodes, row_of, column_of + columns_from)
    count = int(group.max(initial=-1)) + 1
    row_side = GroupedModes(structure, row_axes, rows, group[: len(rows)], count)
    return row_side, GroupedModes(structure, column_axes, columns, group[columns_from:], count), row_of, column_of
