"""The one route from a `Computation` to a `Plan`: simplify, order, differentiate, fuse, lower, select, link."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.layout import packed_layout
from tensorops.base.sizes import format_size
from tensorops.compiler import fitting
from tensorops.compiler.constants import Constants
from tensorops.compiler.differentiate import differentiate
from tensorops.compiler.fuse import fuse
from tensorops.compiler.link import link
from tensorops.compiler.lower import lower, unstaging
from tensorops.compiler.order import order
from tensorops.compiler.schedule import Schedule, Step
from tensorops.compiler.select import select
from tensorops.compiler.simplify import simplify
from tensorops.compiler.target import ResultForm, Target
from tensorops.engines.decision import Request
from tensorops.ir.computation import Computation
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network, Path, Tree, volume
from tensorops.runtime.executable import Executable
from tensorops.tuning.selection import Selection
from tensorops.tuning.store import SavedDecision


@dataclass(frozen=True)
class Plan:
    """A schedule with a decision for each step, and the executable that runs it."""

    path: Path
    schedule: Schedule
    executable: Executable
    steps: Sequence[tuple[Step, Selection]]
    decisions: list[SavedDecision]
    launches: int


def rewrite(
    computation: Computation,
    target: Target,
    tree: Tree,
    slicing: Slicing,
    folded: Sequence[int] = (),
    checkpoint_levels: int = 0,
) -> Computation:
    """The passes that make one computation of another, after `simplify`."""
    computation = order(computation, target, tree, slicing, folded)
    if wanted := target.signature.wanted:
        computation = differentiate(computation, target.extents, wanted, checkpoint_levels, bool(slicing.lengths))
    # An epilogue is applied once, so in a loop it waits for the sum of the slices.
    return computation if target.needs_loop(slicing) else fuse(computation)


def tree_of(computation: Computation, target: Target, path: Path) -> Tree:
    network, form = Network.of(computation, target.extents), target.signature.form
    copied: Collection[int] = range(len(network.terms) * form.is_scaled)
    if form is ResultForm.LEAN_SCALED_PARTIAL_SUMS:  # Each step needs one tensor that it may scale.
        steps = (own for own in Tree(network, path).children.values() if max(own) < len(network.terms))
        copied = {min(own, key=lambda operand: volume(network.terms[operand], target.extents)) for own in steps}
    return Tree(network, path, copied)


def schedule_for(
    computation: Computation,
    target: Target,
    tree: Tree,
    slicing: Slicing,
    folded: Sequence[int] = (),
    checkpoint_levels: int = 0,
) -> Schedule:
    """The schedule under one choice of slices, of steps to fold into constants, and of checkpoints."""
    rewritten = rewrite(computation, target, tree, slicing, folded, checkpoint_levels)
    return lower(rewritten, target.layouts_of(computation), target, slicing)


def fitted_schedule(
    computation: Computation, target: Target, path: Path, memory_limit: float, sliced: Iterable[int]
) -> Schedule:
    """The quickest schedule within the limit. The modes in `sliced` are cut into single indices in any case."""
    if all(len(step) <= 2 for step in path):  # A plan file may hold a map of several operands as one step.
        computation = simplify(computation)
    out = target.signature.result
    if is_staged := target.signature.overlapping:
        staged = packed_layout(out.shape, out.dtype, out.device)
        target = replace(target, signature=target.signature._replace(result=staged))
    tree, attempt = tree_of(computation, target, path), partial(schedule_for, computation, target)
    schedule = fitting.fit(attempt, target, tree, memory_limit - out.nbytes * is_staged, sliced)
    return replace(schedule, unstaging=unstaging(staged, out)) if is_staged else schedule


def compile_plan(
    computation: Computation,
    target: Target,
    path: Path,
    memory_limit: float,
    request: Request,
    *,
    sliced: Iterable[int],
    constants: Constants | None,
    timed: bool,
    given: Sequence[SavedDecision],
) -> Plan:
    """Run every pass. The planner follows the `given` decisions where they apply, and times the rest if `timed`."""
    staged_bytes = target.signature.result.nbytes * target.signature.overlapping
    if staged_bytes > (most := min(request.workspace_limit, memory_limit)):
        raise OutOfMemoryError(
            f"out overlaps an input, which takes {format_size(staged_bytes)} of workspace, "
            f"over the limit of {format_size(int(most))}"
        )
    schedule = fitted_schedule(computation, target, path, memory_limit, sliced)
    return plan_for(schedule, path, memory_limit - staged_bytes, request, constants, timed, given)


def plan_for(
    schedule: Schedule,
    path: Path,
    memory_limit: float,
    request: Request,
    constants: Constants | None = None,
    timed: bool = False,
    given: Sequence[SavedDecision] = (),
) -> Plan:
    """The passes that need the device."""
    with request.device.active():
        jobs, steps, decisions = select(schedule, memory_limit, request, timed, given)
        executable = link(schedule, jobs, request.device, memory_limit, constants)
    return Plan(path, schedule, executable, steps, decisions, sum(map(len, jobs)))
