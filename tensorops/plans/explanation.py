"""What was planned, and why."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import MissingExtraError
from tensorops.base.forking import import_module
from tensorops.base.printing import printable
from tensorops.base.sizes import format_size
from tensorops.compiler.pipeline import Plan
from tensorops.compiler.schedule import Step
from tensorops.paths.slicing import SlicingEstimate
from tensorops.paths.tree import Network, Path
from tensorops.plans.chart import Chart, Point
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.device import Device
from tensorops.tuning.selection import Selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN_IN_FULL, _COSTLIEST_SHOWN = 40, 10
_TIMINGS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan that an operation used last, as its `explain` returns it.

    Printed, it gives each step's candidate, how that was chosen, the best timings, and why other engines declined. Of a
    long network it gives the ten costliest steps.

    Examples
    --------
    >>> a = np.ones((2, 2))
    >>> explanation = to.Contraction("ij,jk->ik", a, a).explain()
    >>> explanation.engine, explanation.flops, explanation.slices
    ('cpu', 16, 1)
    """

    engine: str
    """The engine's name; several joined by `+` if the steps differ, or `"none"` if nothing runs."""
    flops: int
    """The arithmetic of one call, without the steps on constants: 2 for each multiply-add, or 8 for a complex one."""
    workspace_bytes: int
    """All the memory that a call takes beyond its result, intermediates and copies included."""
    largest_intermediate: int
    """The elements of the largest tensor that a step writes, in one slice. As in opt_einsum, the result counts too."""
    path: list[tuple[int, ...]]
    """The order of the steps, as a linear path of opt_einsum. `optimize` accepts it. A program's is empty."""
    slices: int
    """How many slices a call runs, or 1 if it is not sliced."""
    declined: Mapping[str, str]
    """For each engine that declined, its reason."""
    _text: str = field(compare=False)
    _chart: Chart = field(compare=False)

    def __repr__(self) -> str:
        return self._text

    def plot(self, file: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw each step against the roofline, and the tree of a network.

        Parameters
        ----------
        file
            Where to write the picture, in the format of the suffix. Without it the figure is pyplot's, for
            `pyplot.show()` or a notebook.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.

        Raises
        ------
        ImportError
            If the `plot` extra is not installed.
        OSError
            If the file cannot be written.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> explanation = to.Contraction("ij,jk->ik", a, a).explain()
        >>> figure = explanation.plot("plan.png")
        """
        try:
            figure: Figure = import_module("tensorops.plans.drawing").draw(self._chart, file)
            return figure
        except ImportError as error:
            raise MissingExtraError(
                f"a plot needs {error.name}, which did not load. In a clone of tensorops, run: pip install '.[plot]'"
            ) from error


class Subject(NamedTuple):
    """What an explanation says of the computation, as opposed to the plan."""

    lines: Sequence[str]
    spell: Callable[[Step], str]
    dtype: DType
    network: Network
    """That of one slice, for a drawing of the `path`."""
    path: Path


def contraction_subject(spec: OperationSpec, plan: Plan) -> Subject:
    equation, schedule, lines = spec.equation, plan.schedule, []
    network = Network.of(spec.computation(), equation.extents)
    if loop := schedule.loop:
        network = replace(network, extents=tuple(loop.slicing.extents))
    if loop and schedule.slices > 1:
        cuts = ", ".join(f"{equation.labels[mode]} by {length}" for mode, length in loop.slicing.lengths.items())
        lines.append(f"  {schedule.slices:,} slices ({cuts}), with {len(schedule.common):,} steps common to all")
    return Subject(lines, partial(_spell_step, equation), spec.typed.dtype, network, plan.path)


def explain(title: str, subject: Subject, device: Device, plan: Plan, notes: Sequence[str]) -> Explanation:
    schedule, choices = plan.schedule, [choice for _, choice in plan.steps]
    engine = "+".join(dict.fromkeys(choice.decision.engine for choice in choices)) or "none"
    flops, workspace, slices = schedule.flops, plan.executable.workspace_bytes, schedule.slices
    slices = sum(loop.slices for loop in schedule.inner_loops) or slices
    largest = max((step.problem.volume(step.problem.kept_modes) for step in schedule.steps), default=0)
    declined = {name: reason for choice in choices for name, reason in choice.declined.items()}
    lines = [
        title,
        f"  {flops:,} flops, {format_size(workspace)} of workspace, largest intermediate {largest:,} elements",
        *subject.lines,
    ]
    if schedule.folding:
        lines.append(f"  {len(schedule.folding):,} steps on constants are done already")
    folded = set(schedule.folding)
    left = [(step, choice) for step, choice in plan.steps if step not in folded]
    chart = _chart(title, subject, device, left)
    if len(left) > _MOST_SHOWN_IN_FULL:
        lines.append(f"  {len(plan.steps):,} steps in {plan.launches:,} launches, of which the costliest are:")
        left = sorted(left, key=lambda pair: -pair[1].seconds)[:_COSTLIEST_SHOWN]
    for step, choice in left:
        lines += _describe_step(subject.spell(step), choice)
    lines += [f"  note: {note}" for note in notes]
    return Explanation(
        engine,
        flops,
        workspace,
        largest,
        list(subject.path),
        slices,
        declined,
        "\n".join(map(printable, lines)),
        chart,
    )


def explain_refusal(title: str, dtype: DType, device: Device, estimate: SlicingEstimate, reason: str) -> Explanation:
    """A plan that is too slow to run has only the figures of its path."""
    flops, workspace, largest = (
        int(min(figure, sys.float_info.max))
        for figure in (estimate.multiply_adds * (8 if dtype.kind == "c" else 2), estimate.peak, estimate.largest)
    )
    slicing, path = estimate.slicing, estimate.tree.path
    lines = [
        title,
        f"  {flops:.3g} flops, {workspace:.3g} bytes of workspace, largest intermediate {largest:.3g} elements",
        *[f"  {slicing.count:.3g} slices along {len(slicing.lengths)} modes"] * bool(slicing.lengths),
        f"  note: this is too slow to run, as {reason}",
    ]
    subject = Subject((), str, dtype, replace(slicing.network, extents=tuple(slicing.extents)), path)
    text, chart = "\n".join(map(printable, lines)), _chart(title, subject, device, ())
    return Explanation("none", flops, workspace, largest, list(path), slicing.count, {}, text, chart)


def _chart(title: str, subject: Subject, device: Device, steps: Sequence[tuple[Step, Selection]]) -> Chart:
    points = [
        Point(
            subject.spell(step),
            choice.decision.engine,
            step.problem.flops or step.problem.volume(step.problem.kept_modes),
            step.problem.traffic,
            choice.seconds,
            bool(choice.timings),
        )
        for step, choice in steps
    ]
    rates = device.rates
    peak = rates.matrix_flops.get(subject.dtype, rates.plain_flops)
    return Chart(printable(title), device.model, rates.bytes_per_second, peak, points, subject.network, subject.path)


def _describe_step(name: str, choice: Selection) -> list[str]:
    engine, candidate = choice.decision
    lines = [f"  {name}: {engine} ({candidate}), chosen by {choice.basis}"]
    timings = sorted(choice.timings.items(), key=lambda item: item[1])[:_TIMINGS_SHOWN]
    lines += [f"    {seconds * 1e3:10.4f} ms  {engine} ({candidate})" for (engine, candidate), seconds in timings]
    for purpose, _, helper in choice.helpers:
        size, (engine, candidate) = format_size(helper.problem.nbytes(helper.problem.output)), helper.decision
        lines.append(f"    {purpose}, {size}: {engine} ({candidate}), chosen by {helper.basis}")
    return lines + [f"    {name} declined: {reason}" for name, reason in choice.declined.items()]


def _spell_step(equation: Equation, step: Step) -> str:
    *inputs, output = (_spell(equation, tensor.modes) for tensor in (*step.inputs, step.output))
    return f"{','.join(inputs)}->{output}"


def _spell(equation: Equation, modes: Sequence[int]) -> str:
    labels = [printable(str(equation.labels[mode])) for mode in modes]
    return "".join(label if len(label) == 1 else f"({label})" for label in labels)
