"""The state of one function while it is traced: its inputs, and the arrays that it reaches some other way."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorops.api.tracing.arrays import Symbolic, SymbolicArrays
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError
from tensorops.base.options import Options
from tensorops.ir.computation import Value
from tensorops.runtime.arrays import as_operand, layout_of, library_of


class UntraceableError(InvalidTypeError):
    """A traced function does something that a program cannot."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"the function cannot be traced, as {cause}: {remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InvalidTypeError, self.args


class ProgramTrace(SymbolicArrays):
    def __init__(self, options: Options, copies_captured: bool, sums_ellipsis: bool) -> None:
        super().__init__()
        self.options, self.sums_ellipsis, self.is_open = options, sums_ellipsis, True
        self.captured: dict[Value, Any] = {}
        """A copy of each array that the function has read without being given it."""
        self.labels: Mapping[int, Counter[str]] = defaultdict(Counter)
        """For each extent, the labels that the user has given such modes."""
        self.operations: dict[object, Any] = {}
        """Those of the calls so far, which know how their arguments are checked and typed."""
        self._copies_captured = copies_captured
        self._seen: dict[int, tuple[Any, Any, Symbolic]] = {}

    def constant(self, array: Any) -> Symbolic:
        """The function may change the array later, so it is copied now."""
        if not self._copies_captured:
            raise UntraceableError(
                f"it uses {_described(array)} that is not among its arguments, and that could change between calls",
                "pass it in, or make it from an argument, as in np.zeros_like(x)",
            )
        if getattr(array, "requires_grad", False):
            raise UntraceableError("it uses a tensor that requires a gradient and is no argument", "pass it in")
        array = array if library_of(array) else np.asarray(as_operand(array, 0))
        if id(array) not in self._seen or _differ(self._seen[id(array)][1], array):
            layout = layout_of(array, 0)
            copy = array.clone() if hasattr(array, "clone") else array.copy()
            symbolic, value = self.new_input(layout.shape, dtypes.native(dtypes.parse_dtype(layout.dtype)))
            self.captured[value], self._seen[id(array)] = copy, (array, copy, symbolic)
        return self._seen[id(array)][2]


def _differ(one: Any, other: Any) -> bool:
    return one.shape != other.shape or not ((one == other) | ((one != one) & (other != other))).all()


def _described(array: Any) -> str:
    return f"an array of shape {tuple(array.shape)}" if hasattr(array, "shape") else f"a {type(array).__name__}"
