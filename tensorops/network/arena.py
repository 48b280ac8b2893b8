"""Placing buffers whose lifetimes are known in one block of memory."""

import bisect

from tensorops.problem.layout import FULL_ALIGNMENT
from tensorops.problem.sizes import round_up


class Arena:
    """Gives each buffer the lowest gap that holds it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._taken: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        nbytes, offset = round_up(max(nbytes, 1), FULL_ALIGNMENT), 0
        for start, end in self._taken:
            if start - offset >= nbytes:
                break
            offset = end
        bisect.insort(self._taken, (offset, offset + nbytes))
        self.nbytes = max(self.nbytes, offset + nbytes)
        return offset

    def release(self, offset: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (offset,))]
