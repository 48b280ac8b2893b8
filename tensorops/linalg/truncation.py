"""How many singular values to keep, what share is discarded, and which factor absorbs the rest."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidTypeError, InvalidValueError

_REAL = (float, Real)
"""Asking for a float first saves the slow test of an abstract class."""


class _Absorb(NamedChoice):
    LEFT = "left"
    RIGHT = "right"
    BOTH = "both"


class Truncation:
    """The keywords of `svd`, checked."""

    def __init__(self, max_extent: Any, cutoff: Any, max_discarded: Any, absorb: Any, return_discarded: Any) -> None:
        if max_extent is not None and not (dtypes.is_integer(max_extent) and int(max_extent) >= 1):
            raise InvalidValueError(f"max_extent={max_extent!r} is not an integer, 1 or more")
        if cutoff is not None and not (isinstance(cutoff, _REAL) and 0 <= float(cutoff) <= 1):
            raise InvalidValueError(f"cutoff={cutoff!r} is not a fraction of the largest singular value, from 0 to 1")
        if max_discarded is not None and not (isinstance(max_discarded, _REAL) and 0 <= float(max_discarded) <= 1):
            raise InvalidValueError(f"max_discarded={max_discarded!r} is not a share of the squares' sum, from 0 to 1")
        if not isinstance(return_discarded, bool | np.bool_):
            raise InvalidTypeError(f"return_discarded={return_discarded!r} is not True or False")
        self._max_extent, self._cutoff, self._max_discarded = max_extent, cutoff, max_discarded
        self.has_limits = not (max_extent is None and cutoff is None and max_discarded is None)
        self.absorb = None if absorb is None else _Absorb.parse(absorb, "absorb")
        self.return_discarded = return_discarded

    def count(self, values: Any, xp: Any, as_integer: Callable[[Any], int]) -> int:
        """How many of the descending `values` every limit lets through. Of a stack, the most that one matrix needs."""
        kept, needed = values.shape[-1], None
        if self._cutoff is not None and 0 not in values.shape:
            needed = values > float(self._cutoff) * values[..., :1]
        if self._max_discarded is not None and 0 not in values.shape:
            # Summing from the smallest value up keeps a tail that is far below the rounding error of the total.
            tails = xp.flip(xp.flip(_weights(values, xp), (-1,)).cumsum(-1), (-1,))
            heavy = tails > float(self._max_discarded) * tails[..., :1] if self._max_discarded else values > 0
            needed = heavy if needed is None else needed & heavy
        if needed is not None:
            kept = max(1, as_integer(xp.count_nonzero(needed) if values.ndim == 1 else needed.sum(axis=-1).max()))
        return kept if self._max_extent is None else min(kept, int(self._max_extent))

    def absorbed(self, u: Any, s: Any, v: Any) -> tuple[Any, Any]:
        factor = s**0.5 if self.absorb is _Absorb.BOTH else s
        return (
            u if self.absorb is _Absorb.RIGHT else u * factor[..., None, :],
            v if self.absorb is _Absorb.LEFT else v * factor[..., None],
        )


def discarded_share(values: Any, kept: int, xp: Any) -> Any:
    """The share of the sum of squares that lies beyond the first `kept` of the descending `values`."""
    weights = _weights(values, xp)
    total = weights.sum(axis=-1)
    return weights[..., kept:].sum(axis=-1) / xp.where(total == 0, 1, total)


def _weights(values: Any, xp: Any) -> Any:
    """The squares of the values, relative to the largest so that they cannot overflow."""
    largest = values[..., :1]
    return (values / xp.where(largest == 0, 1, largest)) ** 2
