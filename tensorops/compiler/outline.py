"""From a path to a schedule that fits the memory limit, or a refusal with the numbers."""

import logging
import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tensorops.base.errors import InvalidPathError, OutOfMemoryError
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import format_size
from tensorops.compiler.assembly import arena_bytes
from tensorops.compiler.gradients import GradientSchedule
from tensorops.compiler.schedule import Form, Schedule, Source
from tensorops.compiler.sliced import offsets_of, reserved_bytes
from tensorops.paths.slicing import YEAR_SECONDS, Slicing, SlicingEstimate
from tensorops.paths.tree import Network, Path, Tree, volume
from tensorops.scalar.formula import as_product

logger = logging.getLogger(__name__)

_SHARE_WHEN_SLICED = 0.9
"""The rest is left for the engines' workspace."""
_HOST_BUFFER_BYTES = 2**20
_SHARE_FOR_CONSTANTS = 0.5
_PLAIN_BACKWARD_PASSES, _PASSES_WORTH_A_WARNING = 3, 50


class Outline(NamedTuple):
    schedule: Schedule
    fixed_bytes: int
    """Of what outlives a stage."""
    arena_bytes: int
    """Of the largest stage's intermediates."""


def outline(source: Source, path: Path, limit: float, sliced: Iterable[int] = ()) -> Outline:
    """The modes in `sliced` are cut into single indices, whatever the limit."""
    divisible = bool(source.constants) and as_product(source.task.formula) is not None
    form, network = source.signature.form, Network.of(source.task, source.constants if divisible else ())
    empty = 0 in network.extents
    tree = Tree(network, path, copies_operands=form is Form.SCALED_PARTS)
    if source.signature.wanted:  # Along an operand's own mode, each slice would add the whole gradient.
        uses = network.uses()
        sliced = [mode for mode in sliced if uses[mode] > 1]
    slicing = Slicing(network, {mode: 1 for mode in sliced if network.extents[mode] > 1 and not empty})
    if empty or (len(tree.steps) == 1 and form is Form.RESULT and not slicing.lengths):
        return Outline(_schedule(source, tree, slicing), 0, 0)
    fit = _fitted_backward if source.signature.wanted else _fitted
    if folded := _foldable(tree, slicing, source.cost_model.itemsize, limit):
        with suppress(OutOfMemoryError):  # Their results cannot be sliced.
            return fit(source, tree, slicing, folded, limit)
    return fit(source, tree, slicing, {}, limit)


def _fitted(source: Source, tree: Tree, slicing: Slicing, folded: Collection[int], limit: float) -> Outline:
    left, in_parts = tree.with_steps(n for n in tree.steps if n not in folded), source.signature.form is not Form.RESULT
    estimate = SlicingEstimate(left, slicing, source.cost_model, in_parts)
    if estimate.seconds >= YEAR_SECONDS:
        raise InvalidPathError(f"the path would take {_cost(estimate)}; pass a better one as optimize=")
    target = (
        limit if estimate.peak <= limit else _SHARE_WHEN_SLICED * limit - unseen_bytes(source.cost_model.on_host, limit)
    )
    whole_bytes = estimate.peak
    while True:
        cut = estimate.within(target, spared=frozenset[int]().union(*(tree.modes[node] for node in folded)))
        if cut.seconds >= YEAR_SECONDS:
            raise OutOfMemoryError(
                f"the intermediates need {_size(whole_bytes)}. Within the memory limit of {_size(limit)} "
                f"that takes at least {cut.slicing.count:,} slices, and {_cost(cut)}"
            )
        fitted = fixed_outline(source, left, cut.slicing, folded)
        needed = fitted.fixed_bytes + fitted.arena_bytes
        if needed <= limit:
            return fitted
        if not 0 < cut.peak <= target:
            raise OutOfMemoryError(
                f"even in {cut.slicing.count:,} slices the intermediates need {_size(needed)}, "
                f"over the memory limit of {_size(limit)}"
            )
        # A estimate sees neither the arena's gaps nor what a backward pass keeps.
        target, whole_bytes = cut.peak * min(_SHARE_WHEN_SLICED, limit / needed), max(whole_bytes, needed)


def _fitted_backward(source: Source, tree: Tree, slicing: Slicing, folded: Collection[int], limit: float) -> Outline:
    """Checkpoints, slices or both, whichever is quickest. Along a chain, the slices alone would multiply."""
    forward = SlicingEstimate(tree.with_steps(n for n in tree.steps if n not in folded), slicing, source.cost_model)
    most_levels, found = len(forward.tree.steps).bit_length() - 1, list[tuple[float, Outline]]()
    for levels in sorted({0, most_levels, *(2**n for n in range(most_levels.bit_length()))}):
        passes = _PLAIN_BACKWARD_PASSES + levels
        if any(seconds <= passes * forward.seconds for seconds, _ in found):
            break
        try:
            fitted = _fitted(replace(source, checkpoint_levels=levels), tree, slicing, folded, limit)
            found.append((passes * forward.under(fitted.schedule.slicing).seconds, fitted))
        except OutOfMemoryError as error:
            if levels == most_levels and not found:
                raise OutOfMemoryError(f"in the backward pass, {error}") from None
    seconds, best = min(found, key=lambda pair: pair[0])
    if (ratio := seconds / forward.within(limit).seconds) > _PASSES_WORTH_A_WARNING:
        message = "within the memory limit of %s, a backward pass takes %d slices, and about %d forward passes' time"
        logger.warning(message, _size(limit), best.schedule.slicing.count, ratio)
    return best


def unseen_bytes(on_host: bool, limit: float) -> float:
    """What is left of a limit for the buffers of NumPy and Python."""
    return min(_HOST_BUFFER_BYTES, limit / 4) * on_host


def fixed_outline(source: Source, tree: Tree, slicing: Slicing, folded: Iterable[int] = ()) -> Outline:
    schedule = _schedule(source, tree, slicing, folded)
    fixed = offsets_of(schedule.held)[-1] + reserved_bytes(schedule)
    return Outline(schedule, fixed, max(map(arena_bytes, schedule.stages)))


def _schedule(source: Source, tree: Tree, slicing: Slicing, folded: Iterable[int] = ()) -> Schedule:
    return (GradientSchedule if source.signature.wanted else Schedule)(source, tree, slicing, list(folded))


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
    tree, slicing = estimate.tree, estimate.slicing
    points = slicing.count * math.fsum(volume(tree.spanned(node), slicing.extents) for node in tree.steps)
    return f"about {estimate.seconds / YEAR_SECONDS:.2g} years on this device, for {points:.1e} multiply-adds"
