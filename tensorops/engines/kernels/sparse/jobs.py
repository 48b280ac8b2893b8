"""A table of block products, seen as one sum of matrix products for each block of the result."""

import itertools
import operator
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from tensorops.base.block_structure import running_totals
from tensorops.problem.blocks import BlockTable, LabelledBlocks

Run = tuple[int, ...]
"""Modes, fastest first, that every tensor steps through as one."""


class BlockJobs:
    """The `rows` are the longer side, and belong to the left factor. Each side lists its runs, fastest first.

    A lone factor is both the left and the right one. Its only column is the mode that reading it, or writing the
    result, would prefer to the first of its rows.
    """

    def __init__(self, table: BlockTable) -> None:
        self.table, tensors, result = table, table.tensors, table.result
        self._volumes: dict[object, np.ndarray] = {}
        self._orders = [_moving_modes(tensor) for tensor in tensors]
        self.blocks = result.structure.sizes.nonzero()[0]
        """The block of the result that each job writes."""
        if len(set(result.modes)) < len(result.modes):
            self.blocks = np.intersect1d(self.blocks, result.on_diagonal())
        self.products: Sequence[np.ndarray] = table.products
        if any(np.count_nonzero(tensor.structure.sizes) < len(tensor.structure) for tensor in tensors):
            filled = np.flatnonzero(table.extents.all(1))
            self.products = [numbers[filled] for numbers in self.products]

        runs, sizes = self._runs(), [tensor.structure.size for tensor in tensors]
        kept = [run for run in runs if run[0] in result.modes]
        self.extents = {run: result.volumes(run)[self.blocks] for run in kept}
        """Those of each job for a run that is kept, and those of each product for one that is summed."""
        self.left, self.right = 0, len(table.factors) - 1
        largest = max(self.left, self.right, key=sizes.__getitem__)
        self.inner = self._sorted([run for run in runs if run not in kept], largest)
        self.extents |= {run: tensors[largest].volumes(run)[self.products[largest]] for run in self.inner}
        self.inner_is_fastest = [bool(order) and order[0] not in result.modes for order in self._orders[:-1]]
        self.reads_along_inner = self.inner_is_fastest[largest]

        rows, columns = ([run for run in kept if run[0] not in tensors[n].modes] for n in (self.right, self.left))
        if self.right and self.volume(rows).sum() < self.volume(columns).sum():
            self.left, self.right, rows, columns = 1, 0, columns, rows
        leading, other = (self.left, -1) if sizes[self.left] > sizes[-1] else (-1, self.left)
        if not self.right and not self.left:
            rows = self._sorted(kept, leading)
            columns = self._sorted(rows[1:], other)[:1]
        self.lines = self._sorted([run for run in kept if run not in columns], leading)
        """The rows and the batch together."""
        self.rows, self.batch = ([run for run in self.lines if (run in rows) == wanted] for wanted in (True, False))
        self.columns = self._sorted(columns, self.right if sizes[self.right] > sizes[-1] else -1)

        self.bounds = self.products[-1].searchsorted(np.concatenate([self.blocks, [len(result.structure)]]))
        """Each job's first product, and then the end of the last one's."""
        self.positions = running_totals(self.volume(self.inner, len(self.products[-1])))
        """The terms of all the products are numbered in turn. This has each product's first, and then the end."""
        self.first_terms = self.positions[self.bounds]
        self.counts, self.terms = (own[1:] - own[:-1] for own in (self.bounds, self.first_terms))
        self.leaves_gaps = self.volume(kept).sum() < sizes[-1]
        """Whether some of the result is in no job, as in a dense form or beside a diagonal."""

    def volume(self, runs: Sequence[Run], count: int | None = None) -> np.ndarray:
        """For each job, the product of these runs' extents. Summed runs have one for each of `count` products."""
        if (key := (count, *runs)) not in self._volumes:
            extents = [self.extents[run] for run in runs] or [
                np.ones(len(self.blocks) if count is None else count, np.int64)
            ]
            self._volumes[key] = reduce(operator.mul, extents)
        return self._volumes[key]

    def _sorted(self, runs: Sequence[Run], tensor: int) -> list[Run]:
        order = self._orders[tensor]
        return sorted(runs, key=lambda run: order.index(run[0]) if run[0] in order else len(order))

    def _runs(self) -> list[Run]:
        following = [dict(itertools.pairwise(order)) for order in self._orders]

        def continues(fast: int, slow: int) -> bool:
            return all(
                slower.get(fast) == slow
                and modes.count(fast) == modes.count(slow) == 1
                and (not structure.is_dense or _is_whole(structure.sections, modes.index(fast), modes.index(slow)))
                for (modes, structure), slower in zip(self.table.tensors, following, strict=True)
                if fast in modes or slow in modes
            )

        runs: list[Run] = []
        for mode in dict.fromkeys(itertools.chain(*self._orders)):
            if runs and continues(runs[-1][-1], mode):
                runs[-1] += (mode,)
            else:
                runs.append((mode,))
        return runs


jobs_of = lru_cache(maxsize=16)(BlockJobs)


def _is_whole(sections: Sequence[Sequence[int]], fast: int, slow: int) -> bool:
    """Whether no axis of a dense array is cut, from the `fast` one to just before the `slow` one."""
    return all(len(own) == 1 for own in sections[slow + 1 : fast + 1])


def _moving_modes(tensor: LabelledBlocks) -> list[int]:
    """The modes along which some block has several elements, fastest first."""
    return [mode for mode, longest in zip(tensor.modes, tensor.structure.longest, strict=True) if longest > 1][::-1]
