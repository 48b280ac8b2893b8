"""From a path to a schedule that fits the memory limit, or a refusal with the numbers. Pure."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tensorops.network.assembly import arena_bytes
from tensorops.network.schedule import Form, Schedule, Source
from tensorops.network.sliced import offsets_of, reserved_bytes
from tensorops.network.slicing import YEAR_SECONDS, Forecast, Slicing
from tensorops.network.tree import Network, Path, Tree, volume
from tensorops.problem.errors import InvalidPathError, OutOfMemoryError
from tensorops.problem.formula import as_product
from tensorops.problem.layout import FULL_ALIGNMENT
from tensorops.problem.sizes import format_size

_SHARE_WHEN_SLICED = 0.9
"""The rest is left for the engines' workspace."""
_SHARE_FOR_CONSTANTS = 0.5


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
    slicing = Slicing(network, {mode: 1 for mode in sliced if network.extents[mode] > 1 and not empty})
    if empty or (len(tree.steps) == 1 and form is Form.RESULT and not slicing.lengths):
        return Outline(Schedule(source, tree, slicing), 0, 0)
    folded = _foldable(tree, slicing, source.prices.itemsize, limit)
    forecast = Forecast(
        tree.with_steps([n for n in tree.steps if n not in folded]), slicing, source.prices, form is not Form.RESULT
    )
    if forecast.seconds >= YEAR_SECONDS:
        raise InvalidPathError(f"the path would take {_cost(forecast)}; pass a better one as optimize=")
    target = limit
    while True:
        cut = forecast.within(target, spared=_modes_of(tree, folded))
        if cut.seconds >= YEAR_SECONDS:
            raise OutOfMemoryError(
                f"the intermediates need {_size(forecast.peak)}. Within the memory limit of {_size(limit)} "
                f"that takes at least {cut.slicing.count:,} slices, and {_cost(cut)}"
            )
        if cut.slicing.lengths and 0 < target == limit and cut.peak > _SHARE_WHEN_SLICED * limit:
            target *= _SHARE_WHEN_SLICED
            continue
        fitted = fixed_outline(source, cut.tree, cut.slicing, folded)
        needed = fitted.fixed_bytes + fitted.arena_bytes
        if needed <= limit:
            return fitted
        if cut.peak <= target:
            target = cut.peak * min(_SHARE_WHEN_SLICED, limit / needed)
        elif folded:
            folded, target, forecast = {}, limit, Forecast(tree, slicing, source.prices, form is not Form.RESULT)
        else:
            raise OutOfMemoryError(
                f"even in {cut.slicing.count:,} slices the intermediates need {_size(needed)}, "
                f"over the memory limit of {_size(limit)}"
            )


def fixed_outline(source: Source, tree: Tree, slicing: Slicing, folded: Iterable[int] = ()) -> Outline:
    schedule = Schedule(source, tree, slicing, list(folded))
    fixed = offsets_of(schedule.held)[-1] + reserved_bytes(schedule)
    return Outline(schedule, fixed, max(map(arena_bytes, schedule.stages)))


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


def _modes_of(tree: Tree, nodes: Iterable[int]) -> frozenset[int]:
    return frozenset[int]().union(*(tree.modes[node] for node in nodes))


def _size(nbytes: float) -> str:
    return format_size(int(nbytes)) if nbytes < 2**70 else f"{nbytes:.1e} bytes"


def _cost(forecast: Forecast) -> str:
    tree, slicing = forecast.tree, forecast.slicing
    points = slicing.count * math.fsum(volume(tree.spanned(node), slicing.extents) for node in tree.steps)
    return f"about {forecast.seconds / YEAR_SECONDS:.2g} years on this device, for {points:.1e} multiply-adds"
