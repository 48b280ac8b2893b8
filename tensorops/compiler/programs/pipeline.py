"""The route from a program's `Computation` to its `Schedule`: factor, accumulate, fuse, fit and lower."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.layout import FULL_ALIGNMENT, Layout, packed_layout
from tensorops.base.options import Precision
from tensorops.base.sizes import format_size, round_up
from tensorops.compiler.lower import unstaging
from tensorops.compiler.memory import arena_bytes, fixed_bytes
from tensorops.compiler.programs.accumulate import accumulate
from tensorops.compiler.programs.concatenate import concatenate
from tensorops.compiler.programs.constant_layouts import with_constants_rearranged
from tensorops.compiler.programs.epilogues import fuse_epilogues
from tensorops.compiler.programs.factor import factor
from tensorops.compiler.programs.factorisation import Choice
from tensorops.compiler.programs.inline import ElementCosts, inline
from tensorops.compiler.programs.lower import lower_program
from tensorops.compiler.programs.networks import FindPath
from tensorops.compiler.programs.nodes import has_only_block_products
from tensorops.compiler.programs.recompute import may_be_recomputed, with_loops
from tensorops.compiler.programs.sequence import Size, bytes_alive, in_lean_order
from tensorops.compiler.programs.views import with_outputs_reshaped, without_views_of_large_values
from tensorops.compiler.schedule import Schedule
from tensorops.compiler.target import Target
from tensorops.ir.computation import Computation, Einsum, Sliced, Value
from tensorops.ir.modes import ModeTable
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.slicing import unseen_bytes
from tensorops.runtime.device import Device

_SIDE_BY_SIDE_BYTES = 2**22
"""On a GPU, contractions with a result this small are too short to fill it, so those of one sum run side by side."""
_SHARES_FOR_LOOPS = 0.85, 0.5, 0.2
"""The part of the spare memory that a loop's estimate may take. The arena has gaps, and engines want workspace."""
_SHARE_WITH_VIEWS = 1 / 8
"""An intermediate up to this share of the limit may keep its views, and so exist whole."""
_SHARE_FOR_CONCATENATING = 1 / 3
_MOST_THRESHOLDS = 8


class Equations(NamedTuple):
    """A computation after factoring, with the choices that led to it."""

    computation: Computation
    table: ModeTable
    choices: tuple[Choice, ...]


def factored(
    computation: Computation,
    table: ModeTable,
    device: Device,
    precision: Precision,
    find_path: FindPath,
    choices: Sequence[Choice] | None = None,
) -> Equations:
    """The passes that do not depend on the arrays' strides. Raises StaleChoicesError."""
    if has_only_block_products(computation):
        return Equations(computation, table, ())
    table, cost_model_for = table.copy(), partial(PathCostModel.of, device)
    computation, made = factor(computation, table, cost_model_for, find_path, precision is Precision.STRICT, choices)
    return Equations(computation, table, tuple(made))


def program_schedule(equations: Equations, target: Target, device: Device, memory_limit: float) -> Schedule:
    """The first of ever leaner schedules that fits the limit. An overlapping result is written last."""
    outputs = equations.computation.outputs
    layouts, staging = target.layouts_of(equations.computation), {}
    if target.signature.overlapping:
        given = [layouts[value.number] for value in outputs]
        staging = {
            x.number: packed_layout(out.shape, out.dtype, out.device)
            for x, out in zip(outputs, given, strict=True)
            if out.nbytes
        }
    limit = memory_limit - sum(round_up(layout.nbytes, FULL_ALIGNMENT) for layout in staging.values())
    table, least = equations.table.copy(), math.inf
    unseen = unseen_bytes(target.cost_model.on_host, limit)
    unfused, written = equations.computation, layouts | staging
    if not has_only_block_products(unfused):
        unfused = concatenate(unfused, table, limit * _SHARE_FOR_CONCATENATING)
        unfused, written = with_outputs_reshaped(unfused, table, written)
    for computation in _attempts(unfused, table, written, target, device, limit - unseen):
        schedule = lower_program(computation, written, replace(target, extents=tuple(table.extents)))
        if (needed := fixed_bytes(schedule) + arena_bytes(schedule)) <= limit:
            copies = [step for number, staged in staging.items() for step in unstaging(staged, layouts[number])]
            return replace(schedule, unstaging=tuple(copies))
        least = min(least, needed)
    raise OutOfMemoryError(
        f"the intermediates need {format_size(int(least + memory_limit - limit))}, "
        f"and no way to slice them fits the memory limit of {format_size(int(memory_limit))}"
    )


def _attempts(
    equations: Computation,
    table: ModeTable,
    layouts: Mapping[int, Layout],
    target: Target,
    device: Device,
    limit: float,
) -> Iterator[Computation]:
    """The quickest form, then one that saves memory at no cost in arithmetic, and then ever more work in slices."""
    on_host = target.cost_model.on_host

    def size(value: Value) -> int:
        return round_up(table.volume(value.dimensions) * value.dtype.itemsize, FULL_ALIGNMENT)

    def kernels(computation: Computation, most_bytes_apart: int = 0) -> Computation:
        return inline(accumulate(computation, table, most_bytes_apart), table, ElementCosts.of(device.rates, on_host))

    def with_and_without_folding(computation: Computation) -> Iterator[Computation]:
        computation = in_lean_order(computation, size)
        yield from [_with_folding(computation, table)] * bool(computation.constants)
        yield computation

    quickest = equations
    if not has_only_block_products(equations):
        quickest = fuse_epilogues(kernels(equations, 0 if on_host else _SIDE_BY_SIDE_BYTES), table, on_host)
    yield next(with_and_without_folding(with_constants_rearranged(quickest, table, layouts, target.cost_model)))
    yield from with_and_without_folding(fuse_epilogues(kernels(equations), table, on_host))
    whole = in_lean_order(kernels(without_views_of_large_values(equations, table, limit * _SHARE_WITH_VIEWS)), size)
    yield from with_and_without_folding(whole)
    results = {*whole.outputs, *(node.operands[0].value for node in whole.nodes if node.result in whole.output_set)}
    for large in _ever_more_values(whole, size):
        held = max(bytes_alive(whole.nodes, size, uncounted=large | results))
        for share in _SHARES_FOR_LOOPS if held < limit else ():
            if (looped := with_loops(whole, table, large, share * (limit - held), target.cost_model)) is None:
                break
            yield from with_and_without_folding(looped)


def _ever_more_values(computation: Computation, size: Size) -> Iterator[set[Value]]:
    """The intermediates that can be computed in slices, from some size up."""
    whole = {x.value for node in computation.nodes if not isinstance(node, Einsum) for x in node.operands}
    values = [node.result for node in computation.nodes if may_be_recomputed(node) and node.result not in whole]
    threshold = math.inf
    for _ in range(_MOST_THRESHOLDS):
        if not (sizes := [nbytes for nbytes in map(size, values) if nbytes < threshold]):
            return
        threshold = max(sizes) / 2
        yield {value for value in values if size(value) >= threshold}


def _with_folding(computation: Computation, table: ModeTable) -> Computation:
    """Count among the constants what follows from them, unless that would keep a tensor larger than any of them."""
    constants = set(computation.constants)
    most = max((table.volume(x.dimensions) for x in computation.inputs if x.number in constants), default=0)
    for node in computation.nodes:
        is_settled = node.operands and all(operand.value.number in constants for operand in node.operands)
        is_kept = not isinstance(node, Sliced) and table.volume(node.result.dimensions) <= most
        if is_settled and is_kept and node.result not in computation.output_set:
            constants.add(node.result.number)
    return replace(computation, constants=frozenset(constants))
