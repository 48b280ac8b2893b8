"""Decompositions of a BlockTensor, in which each connected group of blocks is one matrix.

Groups of one shape are decomposed as a stack. Elements move by index arrays that are computed where the data is, so
the Python work and the launches grow with the number of shapes, and PyTorch can follow every step.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorops.api.block_tensor import BlockTensor
from tensorops.api.library_context import ArrayView, LibraryContext
from tensorops.base import limits
from tensorops.base.block_structure import BlockStructure
from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.ir.notation import Explicit
from tensorops.linalg.forms import SortModes
from tensorops.linalg.groups import Integers, distinct_rows, find_groups, ragged_range, starts_of
from tensorops.linalg.matrices import FollowedMatrices, Matrices, types_for
from tensorops.linalg.truncation import Truncation, discarded_share

_ROWS, _COLUMNS = 0, 1


class BlockOperand:
    def __init__(
        self, context: LibraryContext, data: ArrayView, structure: BlockStructure, call: Explicit, sort_modes: SortModes
    ) -> None:
        self._context, self.xp, self._structure = context, context.xp, structure
        # Only messages use the shape. The limit on elements does not hold for the dense form.
        is_huge = math.prod(filter(None, structure.shape)) > limits.ELEMENTS.most
        (self._term,), self._outputs, _ = call.labelled([(1,) * len(structure.shape) if is_huge else structure.shape])
        self._modes = modes = sort_modes(self._term, self._outputs)[0]
        if modes.batch:
            raise InvalidValueError(f"mode {modes.batch[0]!r} is in both results, but a BlockTensor takes no batch")
        self._axes = [[self._term.index(label) for label in labels] for labels in (modes.rows, modes.columns)]
        self._dtype, self._real_dtype, working = types_for(data.dtype)
        flat = context.read(data, working)
        # An empty sum is a zero with the data's dtype and device, in every library.
        self._zero = flat[:0].sum().reshape(1)
        self._padded = self.xp.concatenate([flat, self._zero])

    def svd(self, truncation: Truncation) -> tuple[Any, ...]:
        factors = [matrices.svd() for matrices in self._stacks(is_square=False)]
        s, kept, share = self._joined([s for _, s, _ in factors]), self._ranks, []
        if truncation.has_limits or truncation.return_discarded:
            values, (group, position) = self._on_host(s), ragged_range(kept)
            # The NaNs of an overflow rank first, so that truncation cannot hide them.
            ranking = np.argsort(np.where(np.isnan(values), -np.inf, -values), kind="stable")
            count = truncation.count(values[ranking], np, int)
            kept = np.bincount(group[ranking[:count]], minlength=len(kept))
            if truncation.return_discarded:
                share = [discarded_share(s[self._put(ranking)], count, self.xp)]
            s = s[self._put(np.flatnonzero(position < kept[group]))]
        pairs = []
        for groups, (u, values, v) in zip(self._members, factors, strict=True):
            # Cutting before absorbing keeps the roots of dropped zeros out of the gradient.
            most = int(kept[groups].max())
            left, right = u[..., :most], v[..., :most, :]
            pairs.append(truncation.absorbed(left, values[..., :most], right) if truncation.absorb else (left, right))
        u, v = self._both_factors(pairs, kept)
        return u, self._deliver(s, self._real_dtype), v, *(self._deliver(x, self._real_dtype) for x in share)

    def qr(self) -> tuple[Any, ...]:
        return self._both_factors([matrices.qr() for matrices in self._stacks(is_square=False)], self._ranks)

    def eigh(self, lower: bool) -> tuple[Any, ...]:
        rows, columns = ([list(self._structure.sections[axis]) for axis in axes] for axes in self._axes)
        if rows != columns:
            raise InvalidValueError(
                f"the rows and the columns must be cut alike, but {list(self._modes.rows)} have the sections {rows} "
                f"and {list(self._modes.columns)} have {columns}"
            )
        pairs = [matrices.eigh(lower) for matrices in self._stacks(is_square=True)]
        w = self._deliver(self._joined([w for w, _ in pairs]), self._real_dtype)
        return w, self._factor(_ROWS, self._outputs[1], [v for _, v in pairs], self._ranks)

    def _stacks(self, is_square: bool) -> Iterator[Matrices]:
        """Find the groups, and gather those of each shape. A group with no rows or no columns is in no stack."""
        structure, zero_at = self._structure, len(self._padded) - 1
        rows, columns, row_of, column_of = find_groups(structure, self._axes[_ROWS], self._axes[_COLUMNS], is_square)
        self._sides, self._ranks = (rows, columns), np.minimum(rows.sizes, columns.sizes)
        shapes, shape_of = distinct_rows(np.stack([rows.sizes, columns.sizes], axis=1))
        self._order = np.argsort(shape_of, kind="stable")
        self._places = np.argsort(self._order)
        self._lines = row_lines, column_lines = rows.lines(self._places), columns.lines(self._places)
        self._line_starts = [starts_of(side.sizes[self._order])[self._places] for side in self._sides]
        members = np.split(self._order, starts_of(np.bincount(shape_of))[1:-1])
        self._members = [groups for groups, shape in zip(members, shapes, strict=False) if shape.all()]

        # Each group has a table of its blocks' offsets. Absent blocks point past the data, and are clipped to the zero.
        table_starts = starts_of(rows.band_counts * columns.band_counts)
        row_slots = table_starts[rows.group] + rows.rank * columns.band_counts[rows.group]
        table = np.full(table_starts[-1], zero_at)
        table[row_slots[row_of] + columns.rank[column_of]] = structure.offsets[:-1]
        offsets = self._put(table)
        by_row = self._put(np.vstack([row_slots[row_lines.band], row_lines.extents, row_lines.indices]))
        by_column = self._put(np.vstack([columns.rank[column_lines.band], column_lines.extents, column_lines.indices]))

        kind = FollowedMatrices if self._context.is_followed else Matrices
        for groups in self._members:
            down, across = (
                self._part(by_row, _ROWS, groups)[..., None],
                self._part(by_column, _COLUMNS, groups)[..., None, :],
            )
            index: Any = 0
            for axis in range(len(self._term)):
                lines, axes = (down, rows.axes) if axis in rows.axes else (across, columns.axes)
                mode = 1 + axes.index(axis)
                index = index * lines[mode] + lines[mode + len(axes)]
            stack = self._padded[(index + offsets[down[0] + across[0]]).clip(0, zero_at)]
            yield kind(self._context, stack, self._dtype, partial(self._describe, row_of, groups))

    def _describe(self, row_of: Integers, groups: Integers, number: int) -> str:
        first = np.argmax(self._sides[_ROWS].group[row_of] == groups[number])
        return f"the group of blocks that starts with {tuple(self._structure.coordinates[first].tolist())}"

    def _part(self, table: Any, side: int, groups: Integers) -> Any:
        """The columns of a table of lines that belong to one stack. A lone matrix is quicker without a batch axis."""
        start, size = int(self._line_starts[side][groups[0]]), int(self._sides[side].sizes[groups[0]])
        part = table[:, start : start + size * len(groups)]
        return part if len(groups) == 1 else part.reshape(len(table), len(groups), size)

    def _joined(self, spectra: Sequence[Any]) -> Any:
        """The values of all stacks as one vector, in the order of the groups."""
        group, position = ragged_range(self._ranks)
        index = starts_of(self._ranks[self._order])[self._places[group]] + position
        return self.xp.concatenate([*(values.reshape(-1) for values in spectra), self._zero.real])[self._put(index)]

    def _both_factors(self, pairs: Sequence[Sequence[Any]], kept: Integers) -> tuple[BlockTensor, BlockTensor]:
        return (
            self._factor(_ROWS, self._outputs[0], [left for left, _ in pairs], kept),
            self._factor(_COLUMNS, self._outputs[1], [right.swapaxes(-1, -2) for _, right in pairs], kept),
        )

    def _factor(self, side: int, term: Sequence[Any], stacks: Sequence[Any], kept: Integers) -> BlockTensor:
        """A tensor with the modes `term` and a block for each band, from the first `kept` columns of each group."""
        bands, lines, labels = self._sides[side], self._lines[side], self._modes[1 + side] + self._modes.new
        modes, sections = [labels.index(label) for label in term], [*bands.sections, tuple(kept.tolist())]
        coordinates, block_of = distinct_rows(np.column_stack([bands.bands, bands.group])[:, modes])
        structure = BlockStructure.of(tuple(sections[mode] for mode in modes), coordinates)
        size, width = int(structure.offsets[-1]), kept[bands.group[lines.band]]
        # A line's elements lie in its band's block from `start` on, `step` apart.
        start, step = np.zeros_like(width), np.zeros_like(width)
        for mode in modes:
            if mode == len(bands.axes):
                start, step = start * width, step + 1
            else:
                start, step = start * lines.extents[mode] + lines.indices[mode], step * lines.extents[mode]
        table = self._put(np.stack([start + structure.offsets[block_of[lines.band]], step, width]))
        # Columns that only other groups of the stack keep are written to a spare element at the end.
        flat = self.xp.tile(self._zero, (size + 1,))
        for groups, stack in zip(self._members, stacks, strict=True):
            (starts, steps, widths), column = (
                self._part(table, side, groups)[..., None],
                self.xp.arange(stack.shape[-1]),
            )
            index = starts + steps * column
            flat[index if len(groups) == 1 else self.xp.where(column < widths, index, size)] = stack
        return BlockTensor.from_flat(structure, self._deliver(flat[:size], self._dtype))

    def _put(self, array: Integers) -> Any:
        return self._context.read(ArrayView(array, "an index"))

    def _on_host(self, values: Any) -> Any:
        try:
            return np.array(values.tolist())
        except RuntimeError as error:
            raise InvalidTypeError("the sections depend on singular values that are not known yet") from error

    def _deliver(self, result: Any, dtype: DType) -> Any:
        return self._context.deliver({"result": (result, dtype)})[0]
