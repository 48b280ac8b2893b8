"""The first stage of the functions' cache: an expression, whatever its labels' spelling and its extents."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from tensorops.base.equation import Equation
from tensorops.base.errors import TensorOpsError
from tensorops.ir.notation import Subscripts, label_axes, parse, resolve
from tensorops.plans.operation_spec import MOST_RESULT_MODES
from tensorops.problem.generic import spelled
from tensorops.runtime.arrays import LayoutFields

_PATTERNS_KEPT = 2048


class Pattern:
    """Subscripts that have been matched with their operands' ranks."""

    def __init__(self, inputs: tuple[tuple[int, ...], ...], output: tuple[int, ...]) -> None:
        """Modes are numbered in order of appearance."""
        self.inputs, self.output, self._axis_modes = inputs, output, tuple(chain(*inputs))
        first_axes = dict(zip(self._axis_modes[::-1], range(len(self._axis_modes))[::-1], strict=True))
        self._first_axes, self.modes = sorted(first_axes.values()), spelled(range(len(first_axes)))
        self.terms, self.result_term = list(map(spelled, inputs)), spelled(output)

    def __str__(self) -> str:
        return f"{','.join(self.terms)}->{self.result_term}"

    def extents(self, operands: Sequence[LayoutFields]) -> tuple[int, ...] | None:
        """The extent of each mode, or None if the operands' shapes do not agree."""
        shapes = [fields[0] for fields in operands]
        axes = tuple(chain(*shapes))
        extents = tuple(map(axes.__getitem__, self._first_axes))
        if tuple(map(extents.__getitem__, self._axis_modes)) == axes:
            return extents
        try:  # Some axes may be broadcast.
            return tuple(label_axes(self.inputs, shapes)[1].values())
        except TensorOpsError:
            return None

    def equation(self, extents: tuple[int, ...]) -> Equation:
        return Equation(self.inputs, self.output, extents, tuple(self.modes))


def pattern_of(expression: str | Subscripts, ranks: tuple[int, ...], sums: bool, sums_ellipsis: bool) -> Pattern | None:
    """Return None for a faulty expression. Building its operation then gives the error, in the user's own labels."""
    try:
        inputs, output = parse(expression)
        labels: list[Hashable] = [label for label in dict.fromkeys(chain(*inputs, output or ())) if label is not ...]
        if output is None:
            labels.sort()  # type: ignore[call-arg]  # An implicit result depends on their order.
        number = (dict(zip(labels, range(len(labels)), strict=True)) | {...: ...}).__getitem__
        terms = tuple([tuple(map(number, term)) for term in inputs])
        return _pattern(Subscripts(terms, output and tuple(map(number, output))), ranks, sums, sums_ellipsis)
    except (TensorOpsError, TypeError):
        return None


@lru_cache(_PATTERNS_KEPT)
def _pattern(subscripts: Subscripts, ranks: tuple[int, ...], sums: bool, sums_ellipsis: bool) -> Pattern | None:
    inputs: Any = subscripts.inputs
    output: Any = subscripts.output
    labels = set().union(*inputs)
    # Numbered labels that are all written out are modes already, and `resolve` would take as long as a small call.
    is_resolved = output is not None and ... not in labels and tuple(map(len, inputs)) == ranks
    if not (is_resolved and len(labels.intersection(output)) == len(output) <= MOST_RESULT_MODES):
        equation = resolve(subscripts, [(1,) * rank for rank in ranks], sums=sums, sums_ellipsis=sums_ellipsis)
        inputs, output = equation.inputs, equation.output
    pattern = Pattern(inputs, output)
    return pattern if (sums or len(output) == len(pattern.modes)) and len(output) <= MOST_RESULT_MODES else None


forget_patterns = _pattern.cache_clear
