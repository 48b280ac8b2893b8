"""Arrangements of the direct kernel that suit a problem, and what each should cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tensorops.base.layout import slowest_first
from tensorops.base.sizes import ceil_div
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.direct import THREADS, WARP, WIDEST_ACCESS, Arrangement, Point, Teams
from tensorops.engines.kernels.source import Digit, counter_size
from tensorops.problem.problem import Access, Problem
from tensorops.runtime.device import Chip
from tensorops.scalar import formula as tree

SMALL_PROBLEM_POINTS = 2**17
_LONGEST_UNROLLED_SUM = 32
_MOST_UNROLLED_TERMS = 1024
_MOST_OUTPUT_BYTES = 256
_MOST_LOADED_BYTES = 768
_LEAST_TURNS = 4
_LONGEST_SUM_IN_TURN = 512
_PATCH = 8


@lru_cache(maxsize=16)
def search(
    problem: Problem, chip: Chip, workspace_limit: int, wanted: str | None = None
) -> list[tuple[float, Arrangement]]:
    """Return arrangements with their estimated seconds, best first. If `wanted` is given, return only that one."""
    finder = _DirectSearch(problem, chip, workspace_limit)
    found = (one for one in dict.fromkeys(finder.arrangements()) if wanted is None or one.name == wanted)
    return sorted(((finder.seconds(one), one) for one in found), key=lambda pair: pair[0])


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, at_most)), 0, -1) if number % divisor == 0)


class _DirectSearch:
    def __init__(self, problem: Problem, chip: Chip, workspace_limit: int) -> None:
        self.problem, self.chip, self.workspace_limit = problem, chip, workspace_limit
        self.reduce = tree.find_reduce(problem.formula)
        self.inside = tree.loaded(self.reduce) if self.reduce else []
        self.used = [len(problem.inputs), *tree.loaded(problem.formula)]
        by_size = sorted((problem.tensors[index] for index in self.used), key=problem.nbytes, reverse=True)
        self.large = [access for access in by_size if 8 * problem.nbytes(access) >= problem.nbytes(by_size[0])]
        self.small = math.prod(problem.extents) <= SMALL_PROBLEM_POINTS
        self.total_size = problem.dtype_of(self.reduce or problem.formula).itemsize

    def arrangements(self) -> Iterator[Arrangement]:
        problem = self.problem
        for box in self._boxes():
            for kept, reduced in itertools.product(
                self._orders(box, problem.kept_modes), self._orders(box, problem.reduced_modes)
            ):
                for teams in self._teams(box, counter_size(kept), counter_size(reduced)):
                    yield Arrangement(box, kept, reduced, teams)

    # Boxes

    def _boxes(self) -> Iterator[Point]:
        extents, ones = self.problem.extents, (1,) * len(self.problem.extents)
        boxes = {ones}
        if not self.small:
            boxes |= {self._widened(ones, access) for access in self.large}
            widest = ones
            for access in self.large:
                widest = self._widened(widest, access)
            boxes.add(widest)
            boxes |= {self._reusing(box, factor) for box in boxes for factor in (4, 16)}
        if self.problem.volume(self.problem.reduced_modes) <= _LONGEST_UNROLLED_SUM:
            boxes |= {box[: self.problem.kept] + extents[self.problem.kept :] for box in boxes}
        if not self.small:
            boxes |= {self._lengthened(box) for box in boxes}
        return (box for box in sorted(boxes) if box == ones or self._fits(box))

    def _widened(self, box: Point, access: Access) -> Point:
        """Grow the box along a tensor's contiguous modes until it is a whole number of the widest accesses."""
        grown, run = list(box), access.dtype.itemsize
        for mode in reversed(slowest_first(access.strides)):
            extent, missing = self.problem.extents[mode], WIDEST_ACCESS // math.gcd(run, WIDEST_ACCESS)
            if access.strides[mode] == run and missing > 1:
                whole = extent % missing != 0 and extent * run <= 6 * WIDEST_ACCESS
                grown[mode] = math.lcm(grown[mode], extent if whole else math.gcd(extent, missing))
                run *= extent if grown[mode] == extent else 0
        return tuple(grown)

    def _reusing(self, box: Point, factor: int) -> Point:
        """Grow the box along kept modes that a large input lacks, so that each load serves several outputs."""
        grown, problem = list(box), self.problem
        for access in [a for a in self.large if a is not problem.output] or problem.inputs:
            lacking = [mode for mode in reversed(problem.kept_modes) if not access.strides[mode]]
            for mode in lacking:
                room = factor // math.prod(grown[other] for other in lacking)
                grown[mode] *= _largest_divisor(problem.extents[mode] // grown[mode], room + room // 4)
        return tuple(grown)

    def _lengthened(self, box: Point) -> Point:
        """Give each thread more work, along a mode whose stride is too large to affect the coalescing of accesses."""
        problem = self.problem
        room = 4 * WIDEST_ACCESS // self._bytes_in(box, self.large[0])
        for mode in problem.kept_modes if box[problem.kept :] == problem.extents[problem.kept :] else ():
            far = all(
                abs(access.strides[mode]) >= WARP * WIDEST_ACCESS or not access.strides[mode] for access in self.large
            )
            if far and (more := _largest_divisor(problem.extents[mode] // box[mode], min(room, 5))) > 1:
                return (*box[:mode], box[mode] * more, *box[mode + 1 :])
        return box

    def _bytes_in(self, box: Point, access: Access) -> int:
        return access.dtype.itemsize * math.prod(box[mode] for mode in access.modes)

    def _fits(self, box: Point) -> bool:
        loaded = sum(self._bytes_in(box, access) for access in self.large if access is not self.problem.output)
        return (
            math.prod(box) <= _MOST_UNROLLED_TERMS
            and math.prod(box[: self.problem.kept]) * self.total_size <= _MOST_OUTPUT_BYTES
            and loaded <= _MOST_LOADED_BYTES
        )

    # Orders and teams

    def _orders(self, box: Point, modes: range) -> Iterator[tuple[Digit, ...]]:
        """Yield the largest tensor's order. If another has a different fastest mode, also yield patches of both."""
        counts = {mode: self.problem.extents[mode] // box[mode] for mode in modes}
        order = [mode for mode in modes if counts[mode] > 1]
        if self.large[0] is not self.problem.output:
            # A mode that the tensor lacks goes next to its fastest, so that rereading it hits the cache.
            strides = [abs(stride) or 2 * WARP * WIDEST_ACCESS for stride in self.large[0].strides]
            order.sort(key=lambda mode: -strides[mode])
        digits = tuple(Digit(mode, counts[mode], box[mode]) for mode in order)
        yield digits
        for access in self.large[1:]:
            present = [mode for mode in order if access.strides[mode]]
            theirs = min(present, key=lambda mode: abs(access.strides[mode]), default=None)
            if (
                theirs is not None
                and abs(access.strides[order[-1]]) >= costs.LINE
                and theirs != order[-1]
                and not self.small
            ):
                pair = (theirs, order[-1])
                patch = {mode: _patch_side(counts[mode]) for mode in pair}
                outer = [Digit(m, ceil_div(counts[m], patch[m]), box[m] * patch[m]) for m in pair]
                inner = [Digit(mode, patch[mode], box[mode]) for mode in pair]
                yield (*(digit for digit in digits if digit.mode not in pair), *outer, *inner)

    def _teams(self, box: Point, boxes: int, positions: int) -> Iterator[Teams]:
        if positions == 1:
            yield Teams()
            return
        beside = boxes if boxes <= 2 * WARP else WARP
        shapes = [(size, True) for size in (4, 8, WARP, THREADS)] + [(1, False), (THREADS // beside, False)]
        most_splits = self.workspace_limit // (boxes * math.prod(box[: self.problem.kept]) * self.total_size)
        for size, adjacent in dict.fromkeys((size, adjacent or size == THREADS) for size, adjacent in shapes):
            if size <= positions:
                threads = ceil_div(boxes, THREADS // size) * THREADS
                filling = 2 * self.chip.multiprocessors * costs.THREADS_PER_MULTIPROCESSOR // threads
                splits = max(1, min(filling, positions // (size * _LEAST_TURNS), most_splits))
                yield Teams(size, adjacent, splits)
                in_turn = positions // size * math.prod(box[self.problem.kept :])
                if in_turn <= _LONGEST_SUM_IN_TURN:
                    yield Teams(size, adjacent)

    # Cost

    def seconds(self, arrangement: Arrangement) -> float:
        problem, chip, teams = self.problem, self.chip, arrangement.teams
        boxes, positions = counter_size(arrangement.kept), counter_size(arrangement.reduced)
        blocks = ceil_div(boxes, teams.per_block) * teams.splits
        turns = ceil_div(positions, teams.size * teams.splits)
        threads = np.arange(teams.per_block * teams.size)
        member, team = (
            (threads % teams.size, threads // teams.size) if teams.adjacent else divmod(threads, teams.per_block)
        )
        element, position = np.minimum(team, boxes - 1), np.minimum(member, positions - 1)

        # Cycles that one block asks of each unit of its multiprocessor.
        lines = sectors = instructions = live = loads = 0.0
        for index in self.used:
            access, looped = problem.tensors[index], index in self.inside
            accesses = arrangement.accesses(access, range(len(problem.extents)) if looped else problem.kept_modes)
            starts = _offsets(element, arrangement.kept, access) + _offsets(position, arrangement.reduced, access)
            starts = starts if looped else starts[member == 0]
            width, times = accesses[0][1] * access.dtype.itemsize, turns if looped else 1 / teams.splits
            lines += times * len(accesses) * THREADS / WARP * costs.lines_touched(starts[:WARP].tolist(), width)
            if index == len(problem.inputs):  # Stores are not merged in the first-level cache.
                touched = (
                    len(accesses) * len(starts) / len(starts[:WARP]) * len(np.unique(starts[:WARP] // costs.SECTOR))
                )
            else:
                touched = len(np.unique((starts[:, None] + [offset for offset, _ in accesses]) // costs.SECTOR))
            cached = index != len(problem.inputs) and problem.nbytes(access) <= costs.FIRST_LEVEL_BYTES
            sectors += 0 if cached else times * touched
            instructions += times * (len(accesses) + looped * 3 * max(0, len(arrangement.reduced) - 1))
            if any(access is large for large in self.large):
                live += self._bytes_in(arrangement.box, access) * (index != len(problem.inputs))
            loads += len(accesses) * looped
        outputs = math.prod(arrangement.box[: problem.kept])
        arithmetic = turns * math.prod(arrangement.box) * costs.multiply_add_slots(problem, chip)
        gathering = outputs * math.log2(teams.size) * (3 if teams.adjacent and teams.size <= WARP else 12)
        instructions += arithmetic + gathering + 3 * outputs + 6 * len(arrangement.kept) + 20
        unroll = min(arrangement.unroll(int(loads)), turns) if loads else 1
        registers = 20 + (outputs * self.total_size + live * unroll) / 4
        resident = min(costs.resident_blocks(THREADS, registers), ceil_div(blocks, chip.multiprocessors))

        rounds = ceil_div(blocks, chip.multiprocessors) / chip.clock
        partials = 2 * boxes * outputs * self.total_size * teams.splits * (teams.splits > 1)
        busy = costs.overlapped(
            (problem.traffic + partials) / chip.rates.bytes_per_second,
            rounds * lines,
            rounds * sectors * costs.SECTOR / costs.SECOND_LEVEL_BYTES_PER_CYCLE,
            rounds * instructions * THREADS / WARP / costs.ISSUE_PER_CYCLE,
            rounds / resident * ceil_div(turns, unroll) * costs.MEMORY_LATENCY_CYCLES,
        )
        return busy + costs.LAUNCH_SECONDS * (1 + (teams.splits > 1))


def _patch_side(count: int) -> int:
    return count if count <= _PATCH + _PATCH // 2 else _PATCH


def _offsets(counters: np.ndarray, digits: Sequence[Digit], access: Access) -> np.ndarray:
    offsets = np.zeros_like(counters)
    for mode, count, step in reversed(digits):
        counters, digit = divmod(counters, count)
        offsets += digit * (step * access.strides[mode])
    return offsets
