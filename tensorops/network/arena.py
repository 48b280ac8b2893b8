"""Placing buffers whose lifetimes are known in one block of memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tensorops.problem.layout import FULL_ALIGNMENT
from tensorops.problem.sizes import round_up

Key = TypeVar("Key", bound=Hashable)


class Need(NamedTuple):
    nbytes: int
    life: range
    last: bool = False
    """Whether it is placed after the others, so that it cannot move them."""


def place(needs: Mapping[Key, Need]) -> tuple[dict[Key, range], int]:
    """The bytes of each buffer, and the size of the block. The largest choose first, and take the lowest gap."""
    placed: dict[Key, range] = {}
    alive, born = defaultdict[int, list[tuple[int, int]]](list), defaultdict[int, list[tuple[int, int]]](list)
    for key in sorted(needs, key=lambda key: (needs[key].last, -needs[key].nbytes)):
        life, nbytes, offset = needs[key].life, round_up(max(needs[key].nbytes, 1), FULL_ALIGNMENT), 0
        for start, end in sorted([*alive[life.start], *(taken for time in life[1:] for taken in born.get(time, ()))]):
            if start - offset >= nbytes:
                break
            offset = max(offset, end)
        placed[key], taken = range(offset, offset + nbytes), (offset, offset + nbytes)
        born[life.start].append(taken)
        for time in life:
            alive[time].append(taken)
    return placed, max((taken.stop for taken in placed.values()), default=0)
