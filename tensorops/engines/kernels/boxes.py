"""Choosing the box of the iteration space that one tile of a contraction covers, and the order of its modes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.direct import WIDEST_ACCESS
from tensorops.problem.problem import Access, Problem

_MOST_MODES_A_SIDE = 4
_SPLIT_LINE_BYTES = 256
"""Two bulk stores that meet within half a cache line cost as much as so many more bytes."""

Blocks = dict[int, int]
"""A box over some modes: how far it extends along each."""


def fastest_mode(access: Access) -> int | None:
    return min(access.modes, key=lambda mode: abs(access.strides[mode]), default=None)


def mode_order(modes: Sequence[int], first: Access, second: Access) -> list[int]:
    """Sort the modes, slowest first, by the strides of the tensor whose fastest mode is among them."""
    leader = second if fastest_mode(second) in modes and fastest_mode(first) not in modes else first
    return sorted(modes, key=lambda mode: -abs(leader.strides[mode]))


@lru_cache(maxsize=64)
def _fastest_first(strides: tuple[int, ...]) -> list[int]:
    return sorted((mode for mode, stride in enumerate(strides) if stride), key=lambda mode: abs(strides[mode]))


def _run(problem: Problem, access: Access, block: Sequence[int]) -> tuple[int, int]:
    """Return the bytes that a tile has in one piece, and the alignment of those pieces."""
    run, extents = access.dtype.itemsize, problem.extents
    for mode in _fastest_first(access.strides):
        if abs(access.strides[mode]) == run:
            run *= block[mode]
            if block[mode] < extents[mode]:
                break
    return run, math.gcd(costs.LINE, run, *(s for s in access.strides if abs(s) >= run))


def waste(problem: Problem, access: Access, block: Sequence[int], bulk_stores: bool = False) -> float:
    """Return the bytes moved for each useful byte. Each run adds a cost, more if it ends within a sector."""
    run, aligned = _run(problem, access, block)
    ends = 3 * costs.SECTOR - 2 * min(aligned, costs.SECTOR)
    if bulk_stores and access is problem.output and aligned < costs.LINE // 2:
        ends += _SPLIT_LINE_BYTES
    return 1 + ends / run + (0.15 if aligned < WIDEST_ACCESS else 0)


def _side_options(
    problem: Problem, modes: Sequence[int], holders: Sequence[Access], most: int, finely: bool
) -> Iterator[Blocks]:
    """Yield boxes over the modes that are fastest in either tensor. Other modes serve only to make up the size."""
    ranked = [sorted(modes, key=lambda mode: abs(access.strides[mode])) for access in holders]
    chosen = list(dict.fromkeys(itertools.chain(*zip(*ranked, strict=True))))
    extents, grain = problem.extents, max(1, WIDEST_ACCESS // problem.dtype.itemsize)

    def extend(blocks: Blocks, room: int, rest: Sequence[int]) -> Iterator[Blocks]:
        if not rest or room == 1:
            yield blocks
            return
        extent = extents[rest[0]]
        even = {ceil_div(extent, pieces) for pieces in range(ceil_div(extent, room), ceil_div(extent, room) + 2)}
        sizes = {min(extent, room), *even, *(round_up(size, grain) for size in even)}
        if len(rest) > 1:
            sizes |= {n for n in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64) if extent % n == 0 or n in (8, 16)} | {1}
            if finely and len(blocks) < 2:
                sizes |= {ceil_div(extent, pieces) for pieces in range(2, 7)} | {4, 32}
        for size in sizes if len(blocks) < _MOST_MODES_A_SIDE else [min(extent, room)]:
            if size <= min(room, extent):
                yield from extend(blocks | {rest[0]: size}, room // size, rest[1:])

    return extend({}, most, chosen)


def sides(
    problem: Problem,
    modes: Sequence[int],
    holders: Sequence[Access],
    limits: Sequence[int],
    unit: int,
    finely: bool = False,
) -> list[Blocks]:
    """For each limit on its size, the box that wastes least in padding, ragged edges and short runs.

    A box is padded to a multiple of `unit`. `finely` tries more sizes, and adds boxes for which padding counts most.
    """
    weights = [problem.nbytes(access) / sum(map(problem.nbytes, holders)) for access in holders]

    def wasted(blocks: Blocks, limit: int) -> tuple[float, float]:
        block = [blocks.get(mode, 1) if mode in modes else extent for mode, extent in enumerate(problem.extents)]
        tiles = math.prod(ceil_div(problem.extents[mode], block[mode]) for mode in modes)
        padding = tiles * (round_up(math.prod(blocks.values()), unit) + limit / 4) / problem.volume(modes)
        return padding, sum(
            w * waste(problem, access, block, finely) for w, access in zip(weights, holders, strict=True)
        )

    best, powers = [], (0.5, 4) if finely else (0.5,)
    for limit in limits:
        options = [(blocks, *wasted(blocks, limit)) for blocks in _side_options(problem, modes, holders, limit, finely)]
        best += [min(options, key=lambda option: option[1] ** power * option[2])[0] for power in powers]
    return list({tuple(sorted((m, n) for m, n in blocks.items() if n > 1)): blocks for blocks in best}.values())
