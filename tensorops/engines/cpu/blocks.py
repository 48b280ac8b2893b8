"""A table of block products on the CPU. Blocks are merged into the largest matrices in which none is absent.

Filling a gap with zeros would be simpler, but would waste work and let NaNs through. Small matrices are packed
together, and those of one shape are multiplied in one call. Large ones go one at a time, which needs less memory.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorops.base import dtypes
from tensorops.base.block_structure import keys_of
from tensorops.base.dtypes import DType
from tensorops.base.options import Engine
from tensorops.engines.cpu.blas import WithBlasThreads
from tensorops.engines.cpu.block_copies import BlockCopies, Places, least_large_box
from tensorops.engines.cpu_costs import LONGEST_PLAIN_SUM
from tensorops.engines.decision import Decision, Request
from tensorops.problem.blocks import BlockProblem, BlockTable, LabelledBlocks
from tensorops.runtime.arrays import host_view
from tensorops.runtime.executable import Executable, Launch, Scalars

_ROUND_ELEMENTS = 2**16
"""Matrices are packed, multiplied and unpacked together until they hold so many elements."""
_LONGEST_SINGLE_SUM = 2**14
_ROWS, _INNER, _COLUMNS = 1, 2, 3
"""The places of a product's sides, which follow its batch."""


def decision(problem: BlockProblem, request: Request) -> Decision:
    rates = request.device.rates
    seconds = 3 * problem.traffic / rates.bytes_per_second + problem.flops / rates.matrix_flops[problem.dtype]
    return Decision(Engine.CPU, "blocks", (), "merged blocks", rates.launch_seconds + seconds)


def build(problem: BlockProblem, request: Request) -> Executable:
    if len(problem.inputs) == 1:
        return _MovedBlocks(problem)
    return WithBlasThreads(_MergedProducts(problem), False, request.options.deterministic)


def _flat_views(problem: BlockProblem, pointers: Sequence[int]) -> list[np.ndarray]:
    return [
        host_view(pointer, (tensor.structure.size,), (sum(access.strides),), access.dtype)
        for pointer, tensor, access in zip(pointers, problem.table.tensors, problem.tensors, strict=True)
    ]


def _places(problem: BlockProblem, position: int, modes: Sequence[int], blocks: np.ndarray) -> Places:
    tensor = problem.table.tensors[position]
    return Places(
        tensor.structure.starts[blocks], tensor.strides(modes)[blocks], sum(problem.tensors[position].strides)
    )


def _scratch(workspace: int, nbytes: int, dtype: DType) -> np.ndarray:
    return host_view(workspace, (nbytes // dtype.itemsize,), (dtype.itemsize,), dtype) if nbytes else np.empty(0)


def _dtype_of_sums(problem: BlockProblem, longest: int) -> DType:
    """Sums of more terms than this would lose digits in single precision."""
    table = problem.table
    terms = np.bincount(table.products[-1], table.extents[:, len(set(table.result.modes)) :].prod(1))
    return dtypes.promote([problem.dtype, dtypes.FLOAT64]) if terms.max(initial=0) > longest else problem.dtype


def _repeats(numbers: np.ndarray) -> np.ndarray:
    """Mark each number that has come before."""
    marks = np.ones(len(numbers), bool)
    marks[np.unique(numbers, return_index=True)[1]] = False
    return marks


class _MovedBlocks:
    """One factor: a permutation, a diagonal, a sum, or the same blocks within another structure."""

    def __init__(self, problem: BlockProblem) -> None:
        self._problem, table = problem, problem.table
        chosen = np.flatnonzero(table.extents.prod(1))
        shapes, blocks = table.extents[chosen], [numbers[chosen] for numbers in table.products]
        source, target = (_places(problem, position, table.modes, own) for position, own in enumerate(blocks))
        self._dtype, self.workspace_bytes = _dtype_of_sums(problem, LONGEST_PLAIN_SUM), 0
        if self._dtype != problem.dtype:
            target = target._replace(step=self._dtype.itemsize)
            self.workspace_bytes = table.result.structure.size * self._dtype.itemsize
        self._copies = BlockCopies(
            shapes, source, target, np.full(len(chosen), table.sums), least_large_box(max(problem.extents))
        )
        self._clears = table.sums or shapes.prod(1).sum() < table.result.structure.size

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        source, target = _flat_views(self._problem, pointers)
        totals = _scratch(workspace, self.workspace_bytes, self._dtype) if self.workspace_bytes else target
        return partial(self._run, source, totals, target)

    def _run(self, source: np.ndarray, totals: np.ndarray, target: np.ndarray) -> None:
        if self._clears:
            totals.fill(0)
        self._copies(source, totals)
        if self._problem.table.conjugated[0]:
            np.conjugate(totals, out=target)
        elif totals is not target:
            target[...] = totals


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of these columns from 0, in sorted order."""
    order = np.lexsort(columns[::-1])
    is_new = np.zeros(len(order), bool)
    for column in columns:
        is_new[1:] |= np.diff(column[order]) != 0
    numbers = np.empty(len(order), np.int64)
    numbers[order] = is_new.cumsum()
    return numbers


def _set_hashes(groups: np.ndarray, members: np.ndarray) -> np.ndarray:
    """For each product, a 64-bit hash of the members of all the products in its group."""
    mixed = members.astype(np.uint64) + np.uint64(1)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(31)
    sums = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(sums, groups, mixed)
    return sums[groups]


class _MatrixSide:
    """The rows, the columns or the inner positions of the merged matrices. Each is made of some blocks' own."""

    def __init__(self, tensor: LabelledBlocks, modes: list[int], blocks: np.ndarray) -> None:
        self.modes, self.shapes = modes, tensor.shapes(modes)[blocks]
        counts = [len(tensor.structure.sections[axis]) for axis in tensor.axes(modes)]
        self.keys, self.sizes = keys_of(counts, tensor.coordinates(modes))[0][blocks], self.shapes.prod(1)

    def lay_out(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each product starts along this side of its matrix, and each matrix's length."""
        pieces = _numbered(matrices, self.keys)
        owners, sizes = np.empty((2, pieces.max() + 1), np.int64)
        owners[pieces], sizes[pieces] = matrices, self.sizes
        lengths = np.bincount(owners, sizes).astype(np.int64)
        return (sizes.cumsum() - sizes - (lengths.cumsum() - lengths)[owners])[pieces], lengths

    def strides(self, step: np.ndarray) -> np.ndarray:
        """The strides of the modes in each product, if the side itself has this one."""
        return step[:, None] * self.sizes[:, None] // self.shapes.cumprod(1)


class _Round:
    """Some merged products, whose three kinds of matrices lie in three parts of the workspace."""

    def __init__(self, copies: Sequence[BlockCopies], sizes: list[int], calls: list[list[int]]) -> None:
        """Each of the `calls` has a count of matrices, their rows, inner positions and columns, and three starts."""
        self.copies, self.ends, self.calls = copies, list(itertools.accumulate(sizes)), calls


class _MergedProducts:
    def __init__(self, problem: BlockProblem) -> None:
        self._problem, table = problem, problem.table
        blocks = [numbers[np.flatnonzero(table.extents.prod(1))] for numbers in table.products]
        self._transposed = _transposed(table)
        self._dtype = _dtype_of_sums(problem, _LONGEST_SINGLE_SUM)
        self._rounds = _rounds(problem, blocks, self._transposed, self._dtype) if len(blocks[0]) else []
        self._clears = table.result.structure.sizes[np.unique(blocks[2])].sum() < table.result.structure.size
        self.workspace_bytes = max((one.ends[2] for one in self._rounds), default=0) * self._dtype.itemsize

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        scratch = _scratch(workspace, self.workspace_bytes, self._dtype)
        return partial(self._run, _flat_views(self._problem, pointers), scratch)

    def _run(self, arrays: Sequence[np.ndarray], scratch: np.ndarray) -> None:
        turned = self._transposed
        if self._clears:
            arrays[2].fill(0)
        for one in self._rounds:
            a, b, d = scratch[: one.ends[0]], scratch[one.ends[0] : one.ends[1]], scratch[one.ends[1] : one.ends[2]]
            for copy, array, packed, conjugated in zip(
                one.copies, arrays, (a, b), self._problem.table.conjugated, strict=False
            ):
                copy(array, packed)
                if conjugated:
                    np.conjugate(packed, out=packed)
            for count, m, k, n, i, j, at in one.calls:
                left, right = _matrices(a, i, count, m, k, turned[0]), _matrices(b, j, count, k, n, turned[1])
                (np.matmul if k > 1 else np.multiply)(left, right, _matrices(d, at, count, m, n, turned[2]))
            one.copies[2](d, arrays[2])


def _transposed(table: BlockTable) -> list[bool]:
    """For each tensor, whether its matrices are packed by columns. Its fastest mode then stays the fastest."""
    left, right, result = table.tensors
    marks = []
    for tensor, down, across in ((left, result, right), (right, left, result), (result, left, right)):
        moving = [mode for mode, longest in zip(tensor.modes, tensor.structure.longest, strict=True) if longest > 1]
        marks.append(bool(moving) and moving[-1] in down.modes and moving[-1] not in across.modes)
    return marks


def _matrices(packed: np.ndarray, start: int, count: int, height: int, width: int, transposed: bool) -> np.ndarray:
    flat = packed[start : start + count * height * width]
    return flat.reshape(count, width, height).transpose(0, 2, 1) if transposed else flat.reshape(count, height, width)


def _rounds(
    problem: BlockProblem, blocks: Sequence[np.ndarray], transposed: Sequence[bool], dtype: DType
) -> list[_Round]:
    table, least = problem.table, least_large_box(max(problem.extents))

    def side(*has: bool) -> _MatrixSide:
        """Of the modes that just these tensors have, in the order of the largest one."""
        own = max(itertools.compress(range(3), has), key=lambda position: table.tensors[position].structure.size)
        modes = [mode for mode in table.tensors[own].modes if tuple(mode in x.modes for x in table.tensors) == has]
        return _MatrixSide(table.tensors[own], modes, blocks[own])

    batch, rows = side(True, True, True), side(True, False, True)
    inner, columns = side(True, True, False), side(False, True, True)

    # Left blocks merge if they meet the same right ones, and then such groups merge if they have the same rows.
    column_sets = _set_hashes(blocks[0], columns.keys)
    row_sets = _set_hashes(_numbered(batch.keys, inner.keys, column_sets), rows.keys)
    matrices = _numbered(batch.keys, column_sets, row_sets)
    starts, lengths = zip(*(side.lay_out(matrices) for side in (batch, rows, inner, columns)), strict=True)
    count, m, k, n = lengths

    order = np.lexsort((n, k, m))
    sizes = np.stack([count * m * k, count * k * n, count * m * n])[:, order]
    positions, total = sizes.cumsum(1) - sizes, sizes.sum(0)
    rounds = _numbered((total.cumsum() - total) // _ROUND_ELEMENTS)
    firsts = rounds.searchsorted(np.arange(rounds[-1] + 2))
    positions -= positions[:, firsts[rounds]]
    ranks = order.argsort()[matrices]

    def copies(position: int, down: int, across: int) -> list[BlockCopies]:
        """For each round, the copies of one tensor's blocks, each once for each matrix that has it."""
        down, across = (across, down) if transposed[position] else (down, across)
        sides, width, height = (batch, rows, inner, columns), lengths[across][matrices], lengths[down][matrices]
        own = [(batch, width * height), (sides[down], width), (sides[across], np.ones_like(width))]
        chosen = np.unique(ranks * (blocks[position].max() + 1) + blocks[position], return_index=True)[1]
        shapes = np.concatenate([side.shapes for side, _ in own], 1)[chosen]
        strides = np.concatenate([side.strides(step) for side, step in own], 1)
        offsets = positions[position, ranks] + starts[down] * width + starts[across]
        packed = Places(offsets, strides, dtype.itemsize).only(chosen)
        stored = _places(problem, position, [mode for side, _ in own for mode in side.modes], blocks[position][chosen])
        source, target = (packed, stored) if position == 2 else (stored, packed)
        adds = _repeats(blocks[2][chosen]) if position == 2 else np.zeros(len(chosen), bool)
        parts = itertools.starmap(slice, itertools.pairwise(ranks[chosen].searchsorted(firsts)))
        return [BlockCopies(shapes[part], source.only(part), target.only(part), adds[part], least) for part in parts]

    shapes = np.stack([m, k, n])[:, order]
    heads = np.flatnonzero(np.diff(np.vstack([shapes, rounds]), prepend=-1).any(0))
    calls = np.vstack([np.add.reduceat(count[order], heads), shapes[:, heads], positions[:, heads]]).T.tolist()
    ends = heads.searchsorted(firsts)
    return [
        _Round(own, np.add.reduceat(sizes, firsts[:-1], 1)[:, number].tolist(), calls[ends[number] : ends[number + 1]])
        for number, own in enumerate(
            zip(copies(0, _ROWS, _INNER), copies(1, _INNER, _COLUMNS), copies(2, _ROWS, _COLUMNS), strict=True)
        )
    ]
