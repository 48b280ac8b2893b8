"""Running neighbouring steps as one problem of three factors or more, where that spares a large intermediate."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from tensorops.base.layout import HOST
from tensorops.compiler.schedule import Buffer, Step, Storage, TensorView, make_step
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.engines.decision import Request
from tensorops.problem.problem import Problem
from tensorops.scalar.formula import Factor
from tensorops.scalar.operators import BinaryOperator
from tensorops.tuning.selection import Selection
from tensorops.tuning.store import SavedDecision

APART = "the steps apart"
_MOST_FACTORS = 5
_SMALLEST_SAVED, _LEAST_SHARE_SAVED = 2**23, 0.2

Planned = tuple[Step, Selection]


def join_steps(
    planned: Mapping[Step, Planned],
    reads: Mapping[Buffer, int],
    request: Request,
    contest: Callable[[Problem, Selection], Selection],
) -> dict[Step, Planned]:
    """Map each step to what runs in its place. A step that has been joined into a later one is left out."""
    joined, writes = dict(planned), Counter(step.output.buffer for step in planned)
    writers = {
        buffer: step
        for step in planned
        if (buffer := step.output.buffer).storage is Storage.TEMPORARY and reads[buffer] == writes[buffer] == 1
        if step.is_plain and not step.takes_scalars
    }
    for step, selection in planned.values():
        factors = step.inputs[: len(step.problem.product.factors)] if step.problem.product and step.is_plain else ()
        earlier = [writers[view.buffer] for view in factors if view.buffer in writers]
        if writer := max(earlier, key=lambda other: other.output.layout.nbytes, default=None):
            first, its_selection = joined[writer]
            read = next(view for view in factors if view.buffer == first.output.buffer)
            if _can_join(first, read, step) and _is_promising(
                first, step, its_selection.seconds + selection.seconds, request
            ):
                both = _joined(_in_modes_of(first, read, step), step)
                winner = contest(both.problem, _apart(both, joined[writer], (step, selection)))
                if winner.decision.candidate != APART:
                    del joined[writer]
                    joined[step] = (both, winner)
    return joined


def _can_join(first: Step, read: TensorView, second: Step) -> bool:
    """Whether both are sums of products, and the second multiplies by the first's whole result as it is."""
    earlier, later = first.problem.product, second.problem.product
    if not (earlier and later and earlier.reduction is later.reduction is BinaryOperator.ADD):
        return False
    return (
        Factor(second.inputs.index(read)) in later.factors
        and read.layout == first.output.layout
        and len(set(read.modes)) == len(read.modes)
        and first.problem.dtype == second.problem.dtype
    )


def _is_promising(first: Step, second: Step, seconds: float, request: Request) -> bool:
    """Whether joining two steps is worth trying.

    When tuning, any three factors qualify, as cuTENSOR can contract three.
    """
    between, factors = first.output.layout.nbytes, len(first.inputs) + len(second.inputs) - second.problem.scalar_count
    saves_time = 2 * between / request.device.rates.bytes_per_second >= _LEAST_SHARE_SAVED * seconds
    return (
        between >= _SMALLEST_SAVED
        and (saves_time or (factors == 3 and not request.brief))
        and between <= request.workspace_limit  # Otherwise the separate steps cannot be a candidate.
        and factors <= _MOST_FACTORS
        and request.device.name != HOST
    )


def _in_modes_of(first: Step, read: TensorView, second: Step) -> Step:
    """In a program each step has modes of its own. Name the first's as the second does, which `read`s its result."""
    taken = {mode for view in (*second.inputs, second.output) for mode in view.modes}
    own = {mode for view in first.inputs for mode in view.modes}
    unused = itertools.count(1 + max(taken | own))
    names = {mode: next(unused) if mode in taken else mode for mode in sorted(own)}
    names |= zip(first.output.modes, read.modes, strict=True)
    return replace(first, inputs=tuple(x._replace(modes=tuple(names[mode] for mode in x.modes)) for x in first.inputs))


def _joined(first: Step, second: Step) -> Step:
    """Merge two steps into one, with the factors in the order in which the steps multiply them."""
    earlier, later = first.problem.product, second.problem.product
    assert earlier is not None
    assert later is not None
    own = [factor for factor in later.factors if second.inputs[factor.operand].buffer != first.output.buffer]
    factors = tuple(Factor(position, factor.operator) for position, factor in enumerate([*earlier.factors, *own]))
    inputs = [*first.inputs, *(second.inputs[factor.operand] for factor in (*own, *filter(None, [later.addend])))]
    # The problems have applied the lazy conjugates already.
    inputs = [view._replace(layout=view.layout._replace(pending=())) for view in inputs]
    product = later._replace(factors=factors, addend=later.addend and later.addend._replace(operand=len(factors)))
    return make_step(inputs, second.output, product.node, second.problem.dtype, second.takes_scalars)


def _apart(joined: Step, first: Planned, second: Planned) -> Selection:
    """The candidate that runs the two steps separately, but takes the same pointers as the joined step."""
    positions = {view.buffer: position for position, view in enumerate((*joined.inputs, joined.output))}
    links = []
    for (step, selection), scalars in ((first, (1,)), (second, None)):
        places = tuple(positions.get(view.buffer, WorkspaceOffset(0)) for view in (*step.inputs, step.output))
        links.append(Link(selection.executable, places, scalars))
    decision, chain = SavedDecision(second[1].decision.engine, APART), Chain(links, first[0].output.layout.nbytes)
    return Selection(joined.problem, decision, chain, first[1].seconds + second[1].seconds, "the cost model", {})
