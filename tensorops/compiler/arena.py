"""Placing buffers whose lifetimes are known in one block of memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up

Key = TypeVar("Key", bound=Hashable)

_TINY_BYTES = 2**16
_LONG_LIFE, _GRAINS_A_LIFE = 128, 16


class Need(NamedTuple):
    """A buffer's size, and the steps during which it is live."""

    nbytes: int
    life: range
    last: bool = False
    """Whether it is placed after the others, so that it cannot move them."""


def place(needs: Mapping[Key, Need]) -> tuple[dict[Key, range], int]:
    """Return each buffer's byte range and the block's size. The largest go first, into the lowest gap that fits."""
    sizes = {key: round_up(max(need.nbytes, 1), FULL_ALIGNMENT) for key, need in needs.items()}
    bundles = defaultdict[object, list[Key]](list)
    for key, need in needs.items():
        bundles[_shared_life(need) or (key,)].append(key)
    placed: dict[Key, range] = {}
    alive, born = defaultdict[int, list[tuple[int, int]]](list), defaultdict[int, list[tuple[int, int]]](list)
    for keys in sorted(bundles.values(), key=lambda keys: (needs[keys[0]].last, -sum(map(sizes.__getitem__, keys)))):
        life = range(min(needs[key].life.start for key in keys), max(needs[key].life.stop for key in keys))
        nbytes, offset = sum(map(sizes.__getitem__, keys)), 0
        for start, end in sorted([*alive[life.start], *(taken for time in life[1:] for taken in born.get(time, ()))]):
            if start - offset >= nbytes:
                break
            offset = max(offset, end)
        born[life.start].append((offset, offset + nbytes))
        for time in life:
            alive[time].append((offset, offset + nbytes))
        for key in keys:
            placed[key] = range(offset, offset := offset + sizes[key])
    return placed, max((taken.stop for taken in placed.values()), default=0)


def _shared_life(need: Need) -> range | None:
    """Return a lifetime by which to bundle this buffer with others, or None to place it alone.

    Placing n live buffers takes time in n squared. Batches make thousands of tiny buffers with the same lifetime, and a
    backward pass makes as many with long lifetimes that differ little.
    """
    if need.last:
        return None
    if len(life := need.life) >= _LONG_LIFE:
        grain = 2 ** (len(life) // _GRAINS_A_LIFE).bit_length() // 2
        return range(life.start // grain * grain, round_up(life.stop, grain))
    return life if need.nbytes <= _TINY_BYTES else None
