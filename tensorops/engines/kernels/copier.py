"""How a block's threads move one tile of a tensor between global and shared memory.

They go through the tile in the tensor's own order, so that neighbours touch neighbouring memory.
Each thread's offsets are one computed start plus constants.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorops.base.forking import cached_property
from tensorops.base.sizes import ceil_div
from tensorops.engines.kernels import costs
from tensorops.engines.kernels.direct import WARP, WIDEST_ACCESS
from tensorops.problem.problem import Access


class _Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """The strides in bytes: in shared memory, in the tensor, and in the companion if there is one."""
    mode: int
    per_index: int = 1
    """How many positions of the axis make one index of `mode`. It exceeds 1 if faster modes are fused into the axis."""


class Copier:
    def __init__(
        self,
        extents: Sequence[int],
        block: Sequence[int],
        access: Access,
        shared: Access,
        threads: int,
        companion: Access | None = None,
    ) -> None:
        """`companion` is a second tensor, such as an addend, whose offsets are computed alongside."""
        self._extents, self._block, self._threads = extents, block, threads
        self.axes: list[_Axis] = []
        tensors = [shared, access, *([companion] if companion else [])]
        for mode in access.fastest_first:
            if block[mode] > 1:
                self._add_axis(mode, tuple(tensor.strides[mode] for tensor in tensors))
        self.axes = self.axes or [_Axis(1, (0,) * len(tensors), access.modes[0] if access.modes else 0)]
        first, size = self.axes[0], access.dtype.itemsize
        origins = (
            stride * step for stride, step, extent in zip(access.strides, block, extents, strict=True) if step < extent
        )
        boundaries = [first.length * size, extents[first.mode] * first.per_index * size, *origins]
        width = math.gcd(WIDEST_ACCESS, access.alignment, *boundaries, *(axis.strides[1] for axis in self.axes[1:]))
        self.elements = width // size if first.strides[1] == size else 1
        """How many elements each access to global memory moves."""
        shared_size = shared.dtype.itemsize
        shared_width = math.gcd(WIDEST_ACCESS, *(axis.strides[0] for axis in self.axes[1:]))
        self.shared_elements = min(self.elements, shared_width // shared_size) if first.strides[0] == shared_size else 1
        """How many of those lie together, aligned, in shared memory."""
        self._sizes = shared_size, size

    def _add_axis(self, mode: int, strides: tuple[int, ...]) -> None:
        if self.axes:
            below = self.axes[-1]
            whole = self._block[below.mode] == self._extents[below.mode]
            if whole and strides == tuple(stride * below.length for stride in below.strides):
                self.axes[-1] = _Axis(below.length * self._block[mode], below.strides, mode, below.length)
                return
        self.axes.append(_Axis(self._block[mode], strides, mode))

    def without_gathering(self) -> "Copier":
        """Narrow the accesses to what is contiguous in shared memory too, for copies that bypass the registers."""
        self.elements = self.shared_elements
        return self

    @property
    def is_asynchronous(self) -> bool:
        """Whether the accesses are wide enough for `cp.async`. If not, the threads wait for memory."""
        return self.elements * self._sizes[1] >= 4

    @property
    def _counts(self) -> tuple[int, ...]:
        return (self.axes[0].length // self.elements, *(axis.length for axis in self.axes[1:]))

    @property
    def spread(self) -> tuple[int, ...]:
        """How many threads lie along each axis."""
        return _spread(self._counts, self._threads)[1]

    @property
    def turns(self) -> int:
        return _spread(self._counts, self._threads)[0]

    def _step(self, axis: int) -> int:
        return self.elements if axis == 0 else 1

    def _position(self, axis: int) -> str:
        below, spread = math.prod(self.spread[:axis]), self.spread[axis]
        return f"int(threadIdx.x / {below} % {spread} * {self._step(axis)})"

    def start(self, tensor: int) -> str:
        """This thread's first offset: in shared memory (0), the tensor (1) or the companion (2)."""
        kind = "Offset" if tensor else "int"
        return " + ".join(f"{self._position(n)} * {kind}({axis.strides[tensor]})" for n, axis in enumerate(self.axes))

    def loop(self, body: str, left: str) -> str:
        """Run `body` for each access. It may use `shift0`, `shift1` and `shift2`, and `valid` for ragged edges.

        `left`, followed by a mode's number, names how much of that mode lies at or beyond the tile's origin.
        """
        heads, inside, valid = [], [f"threadIdx.x < {math.prod(self.spread)}"], ["true"]
        for n, (axis, spread) in reversed(list(enumerate(zip(self.axes, self.spread, strict=True)))):
            stride = spread * self._step(n)
            heads.append(f'_Pragma("unroll") for (int at{n} = 0; at{n} < {axis.length}; at{n} += {stride})')
            if axis.length % stride:
                inside.append(f"{self._position(n)} + at{n} < {axis.length}")
            if self._extents[axis.mode] % self._block[axis.mode]:
                valid.append(f"{self._position(n)} + at{n} < {left}{axis.mode} * {axis.per_index}")
        shifts = (
            f"const auto shift{tensor} = "
            + " + ".join(
                f"at{n} * {'Offset' if tensor else 'int'}({axis.strides[tensor]})" for n, axis in enumerate(self.axes)
            )
            + ";"
            for tensor in range(len(self.axes[0].strides))
        )
        return f"""{" ".join(heads)}
        if ({" && ".join(inside)}) {{
            {" ".join(shifts)}
            const bool valid = {" && ".join(valid)};
            {body}
        }}"""

    @cached_property
    def cycles(self) -> float:
        """The cycles that one tile takes in the first-level cache and shared memory, which are the same hardware."""
        shared, tensor = (
            _lane_offsets(self.spread, tuple(self._step(n) * axis.strides[side] for n, axis in enumerate(self.axes)))
            for side in (0, 1)
        )
        banks = self.elements // self.shared_elements * costs.bank_cycles(shared, self.shared_elements * self._sizes[0])
        each = banks + costs.lines_touched(tensor, self.elements * self._sizes[1]) / 2
        return self.turns * ceil_div(math.prod(self.spread), WARP) * each


@lru_cache(maxsize=4096)
def _lane_offsets(spread: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    offsets = [0]
    for count, stride in zip(spread, strides, strict=True):
        if len(offsets) < WARP:
            offsets = [offset + n * stride for n in range(min(count, WARP)) for offset in offsets]
    return tuple(offsets[:WARP])


@lru_cache(maxsize=2**16)
def _spread(counts: tuple[int, ...], threads: int, first: bool = True) -> tuple[int, tuple[int, ...]]:
    """Return the fewest turns in which `threads` cover a box, and how many of them lie along each axis.

    Among equals, the choice with the most threads along the fastest axis wins.
    """
    if not counts:
        return 1, ()
    most = min(counts[0], threads)
    least = min(most, 8) if first else 1
    options = {ceil_div(counts[0], ceil_div(counts[0], spread)) for spread in range(least, most + 1)} | {most}
    best = None
    for spread in sorted((option for option in options if option >= least), reverse=True):
        turns, rest = _spread(counts[1:], threads // spread, first and spread * 2 <= 8)
        if best is None or turns * ceil_div(counts[0], spread) < best[0]:
            best = (turns * ceil_div(counts[0], spread), (spread, *rest))
    assert best is not None
    return best
