"""The first stage of the functions' cache: an expression, whatever its labels' spelling and its extents."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import chain

from tensorops.base.equation import Equation
from tensorops.base.errors import TensorOpsError
from tensorops.ir.notation import Subscripts, label_axes, parse, resolve
from tensorops.problem.generic import spelled
from tensorops.runtime.arrays import LayoutFields

_PATTERNS_KEPT = 2048


class Pattern:
    """Subscripts that have been matched with their operands' ranks."""

    def __init__(self, equation: Equation) -> None:
        self.inputs, self.output = equation.inputs, equation.output
        self.modes = spelled(range(len(equation.extents)))
        self.terms, self.result_term = [spelled(term) for term in self.inputs], spelled(self.output)
        self._axis_modes = list(chain(*self.inputs))
        first_axes = {mode: axis for axis, mode in reversed(list(enumerate(self._axis_modes)))}
        self._first_axes = [first_axes[mode] for mode in range(len(self.modes))]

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
    equation = resolve(subscripts, [(1,) * rank for rank in ranks], sums=sums, sums_ellipsis=sums_ellipsis)
    return Pattern(equation) if sums or not equation.reduced else None


forget_patterns = _pattern.cache_clear
