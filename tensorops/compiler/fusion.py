"""Running neighbouring steps as one problem of three factors or more, where that spares a large intermediate."""

from collections.abc import Callable, Mapping

from tensorops.base.layout import HOST
from tensorops.base.options import Engine
from tensorops.compiler.steps import Spot, Step, Temporary, product_step
from tensorops.engines.candidate import Candidate, Request
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.problem.problem import Problem
from tensorops.tuning.planner import Selection

APART = "the steps apart"
_MOST_FACTORS = 5
_SMALLEST_SAVED, _LEAST_SHARE_SAVED = 2**23, 0.2

Planned = tuple[Step, Selection]


def fuse(
    planned: Mapping[Step, Planned],
    reads: Mapping[Spot, int],
    request: Request,
    contest: Callable[[Problem, Candidate], Selection],
) -> dict[Step, Planned]:
    """What runs in place of each step. One that has become part of a later step is left out."""
    fused = dict(planned)
    writers = {step.output.spot: step for step in planned if reads[step.output.spot] == 1 and not step.scaled}
    for step, choice in planned.values():
        earlier = [writers[t.spot] for t in step.inputs if isinstance(t.spot, Temporary) and t.spot in writers]
        if writer := max(earlier, key=lambda other: other.output.layout.nbytes, default=None):
            first, theirs = fused[writer]
            if _is_promising(first, step, theirs.seconds + choice.seconds, request):
                joined = _joined(first, step)
                won = contest(joined.problem, _apart(joined, fused[writer], (step, choice)))
                if won.decision.candidate != APART:
                    del fused[writer]
                    fused[step] = (joined, won)
    return fused


def _is_promising(first: Step, second: Step, seconds: float, request: Request) -> bool:
    """If timed, any three factors are, for the sake of cuTENSOR's trinary contraction."""
    between, factors = first.output.layout.nbytes, len(first.inputs) + len(second.inputs) - second.problem.scalar_count
    saves_time = 2 * between / request.device.rates.bytes_per_second >= _LEAST_SHARE_SAVED * seconds
    return (
        between >= _SMALLEST_SAVED
        and (saves_time or (factors == 3 and not request.brief))
        and between <= request.workspace_limit  # Else the steps apart cannot enter the contest.
        and factors <= _MOST_FACTORS
        and None not in (first.problem.product, second.problem.product)
        and first.problem.dtype == second.problem.dtype
        and request.device.name != HOST
    )


def _joined(first: Step, second: Step) -> Step:
    """The factors stand in the order in which the steps multiply them."""
    product = second.problem.product
    assert product is not None
    factors, (addend, *_) = second.inputs[: len(product.factors)], (*second.inputs[len(product.factors) :], None)
    others = [tensor for tensor in factors if tensor.spot != first.output.spot]
    return product_step(product, [*first.inputs, *others], second.output, second.problem.dtype, addend, second.scaled)


def _apart(joined: Step, *pair: Planned) -> Candidate:
    positions = {tensor.spot: position for position, tensor in enumerate((*joined.inputs, joined.output))}
    links = [
        Link(
            choice.executable,
            tuple(positions.get(t.spot, WorkspaceOffset(0)) for t in (*step.inputs, step.output)),
            scalars,
        )
        for (step, choice), scalars in zip(pair, [(1,), None], strict=True)
    ]
    chain, seconds = Chain(links, pair[0][0].output.layout.nbytes), sum(choice.seconds for _, choice in pair)
    return Candidate(Engine(pair[1][1].decision.engine), APART, seconds, lambda: chain)
