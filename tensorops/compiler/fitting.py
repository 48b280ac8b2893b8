"""Choosing slices, checkpoints and steps to fold so that a schedule fits the memory limit, or refusing with figures."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from tensorops.base.errors import InvalidPathError, OutOfMemoryError, TensorOpsError
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import format_size
from tensorops.compiler.memory import arena_bytes, fixed_bytes
from tensorops.compiler.schedule import Schedule
from tensorops.compiler.target import ResultForm, Target
from tensorops.paths.slicing import (
    MOST_SLICES,
    SHARE_WHEN_SLICED,
    YEAR_SECONDS,
    Slicing,
    SlicingEstimate,
    room_for_a_slice,
)
from tensorops.paths.tree import Tree, slices_of, volume

logger = logging.getLogger(__name__)

_SHARE_FOR_CONSTANTS = 0.5
_PLAIN_BACKWARD_PASSES, _PASSES_WORTH_A_WARNING = 3, 50

Attempt = Callable[..., Schedule]
"""Gives the schedule for a tree, a slicing, the steps to fold, and `checkpoint_levels`."""


class TooSlowError(TensorOpsError):
    """A plan would run for over a year. It can still be described."""

    estimate: SlicingEstimate

    def about(self, estimate: SlicingEstimate) -> Self:
        self.estimate = estimate
        return self


class SlowPathError(TooSlowError, InvalidPathError):
    """It would be too slow even without slices."""


class SlowSlicesError(TooSlowError, OutOfMemoryError):
    """Only the slices that the memory limit forces make it too slow."""


def fit(attempt: Attempt, target: Target, tree: Tree, limit: float, sliced: Iterable[int]) -> Schedule:
    network, signature = tree.network, target.signature
    is_empty = 0 in network.extents
    if signature.wanted:  # Along a mode that only one operand has, each slice would add the whole gradient.
        uses = network.uses()
        sliced = [mode for mode in sliced if uses[mode] > 1]
    slicing = Slicing(network, {mode: 1 for mode in sliced if network.extents[mode] > 1 and not is_empty})
    if is_empty or (len(tree.steps) == 1 and not target.needs_loop(slicing)):
        return attempt(tree, slicing)
    fitted = _with_checkpoints if signature.wanted else _with_slices
    if folded := _foldable(tree, slicing, target.cost_model.itemsize, limit):
        with suppress(OutOfMemoryError):  # The results of folded steps cannot be sliced.
            unfolded = tree.with_steps(node for node in tree.steps if node not in folded)
            return fitted(attempt, target, unfolded, slicing, list(folded), limit)
    return fitted(attempt, target, tree, slicing, [], limit)


def _with_slices(
    attempt: Attempt, target: Target, tree: Tree, slicing: Slicing, folded: Sequence[int], limit: float
) -> Schedule:
    estimate = SlicingEstimate(tree, slicing, target.cost_model, target.signature.form is not ResultForm.WHOLE)
    room, whole_bytes = room_for_a_slice(target.cost_model.on_host, limit), estimate.peak
    goal, hint, is_backward = limit if estimate.peak <= limit else room, slices_of(tree.path), target.signature.wanted
    if is_backward:
        hint = {mode: hint[mode] for mode, uses in tree.network.uses().items() if mode in hint and uses > 1}
    spared, nests = frozenset[int]().union(*(tree.modes[node] for node in folded)), not is_backward
    while True:
        cut = estimate.within(goal, spared, hint)
        best = cut.nested(min(goal, room)) if nests else cut
        if best.seconds >= YEAR_SECONDS:
            raise _refusal(estimate, best, whole_bytes, limit)
        schedule = attempt(tree, best.slicing, folded)
        if (needed := fixed_bytes(schedule) + arena_bytes(schedule)) <= limit:
            return schedule
        if best is cut and not 0 < cut.peak <= goal:
            raise OutOfMemoryError(
                f"even in {cut.slicing.count:,} slices the intermediates need {_size(needed)}, "
                f"over the memory limit of {_size(limit)}"
            )
        # An estimate sees neither the arena's gaps nor what a backward pass keeps.
        goal, whole_bytes = best.peak * min(SHARE_WHEN_SLICED, limit / needed), max(whole_bytes, needed)
        if best is not cut and goal < cut.peak:
            goal, nests = cut.peak, False  # Keeping less costs less than another cut, and may be enough.


def _refusal(whole: SlicingEstimate, cut: SlicingEstimate, whole_bytes: float, limit: float) -> TensorOpsError:
    advice = "A larger tune_seconds may find a better path, or pass one as optimize="
    slices = f"{cut.slicing.count:,}" if cut.slicing.count < 10**9 else f"{cut.slicing.count:.1e}"
    sliced = f"Within the memory limit of {_size(limit)} that takes at least {slices} slices, and {_cost(cut)}"
    described = cut if cut.peak <= limit else whole
    if whole.seconds < YEAR_SECONDS:
        message = f"the intermediates need {_size(whole_bytes)}. {sliced}. {advice}"
        is_impossible = cut.peak > limit and cut.slicing.count <= MOST_SLICES
        return OutOfMemoryError(message) if is_impossible else SlowSlicesError(message).about(described)
    rest = advice if cut is whole else f"{sliced}. {advice}"
    return SlowPathError(f"the path would take {_cost(whole)}. {rest}").about(described)


def _with_checkpoints(
    attempt: Attempt, target: Target, tree: Tree, slicing: Slicing, folded: Sequence[int], limit: float
) -> Schedule:
    """Checkpoints, slices or both, whichever is quickest. Along a chain, slices alone would multiply."""
    forward, most_levels = SlicingEstimate(tree, slicing, target.cost_model), len(tree.steps).bit_length() - 1
    found: list[tuple[float, Schedule]] = []
    for levels in sorted({0, most_levels, *(2**n for n in range(most_levels.bit_length()))}):
        passes = _PLAIN_BACKWARD_PASSES + levels
        if any(seconds <= passes * forward.seconds for seconds, _ in found):
            break
        try:
            schedule = _with_slices(partial(attempt, checkpoint_levels=levels), target, tree, slicing, folded, limit)
            found.append(
                (passes * forward.under(schedule.loop.slicing if schedule.loop else slicing).seconds, schedule)
            )
        except OutOfMemoryError as error:
            if levels == most_levels and not found:
                raise OutOfMemoryError(f"in the backward pass, {error}") from None
    seconds, best = min(found, key=lambda pair: pair[0])
    if (ratio := seconds / forward.within(limit).seconds) > _PASSES_WORTH_A_WARNING:
        message = "within the memory limit of %s, a backward pass takes %d slices, and about %d forward passes' time"
        logger.warning(message, _size(limit), best.slices, ratio)
    return best


def _foldable(tree: Tree, slicing: Slicing, itemsize: int, limit: float) -> dict[int, None]:
    """The steps that constants settle, as far as their results can be kept."""
    settled, held = set(tree.network.constants), dict[int, float]()
    total = 0.0
    for node in tree.steps[:-1] if settled else ():
        nbytes = FULL_ALIGNMENT + volume(tree.modes[node], tree.network.extents) * itemsize
        whole = tree.spanned(node).isdisjoint(slicing.lengths)
        if whole and settled.issuperset(tree.children[node]) and total + nbytes <= _SHARE_FOR_CONSTANTS * limit:
            total += nbytes - sum(held.get(child, 0) for child in tree.children[node])
            settled.add(node)
            held[node] = nbytes
    return dict.fromkeys(held)


def _size(nbytes: float) -> str:
    return format_size(int(nbytes)) if nbytes < 2**70 else f"{nbytes:.1e} bytes"


def _cost(estimate: SlicingEstimate) -> str:
    years = estimate.seconds / YEAR_SECONDS
    return f"about {years:.2g} years on this device, for {estimate.multiply_adds:.1e} multiply-adds"
