"""From a map's operands and function to a spec."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.operator_arguments import spelled
from tensorops.api.spec_builder import read_dtype, settled_options
from tensorops.base import dtypes
from tensorops.base.dtypes import INT64, UINT64, DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.base.sizes import ceil_div
from tensorops.ir.notation import Subscripts, parse, resolve, spell
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.arrays import layout_of
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import WORD_BYTES, Apply, Formula, Load, Parameter, Reduce
from tensorops.scalar.function import Conversion, Function
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.integer_steps import check_integer_steps, integer_steps
from tensorops.scalar.operators import BinaryOperator, UnaryOperator
from tensorops.scalar.reductions import Reducing, flat_position, reduction
from tensorops.scalar.specialising import specialise
from tensorops.scalar.tracing import Trace

_SCALARS = (int, float, complex, np.generic)


@dataclass(frozen=True, init=False)
class Coordinate:
    """An operand of a map whose elements are their own indices, as int64. It takes no memory.

    `Coordinate(n)` has the values of `numpy.arange(n)`. With several extents it counts the elements in row-major order.

    Parameters
    ----------
    *extents
        The extent of each mode. They are kept as `shape`.

    Raises
    ------
    ValueError
        If an extent is negative.
    TypeError
        If an extent is not an integer.

    Examples
    --------
    >>> to.map("i,j->ij", lambda label, j: label == j, [2, 0], to.Coordinate(3), dtype="int8").tolist()
    [[0, 0, 1], [1, 0, 0]]
    """

    shape: tuple[int, ...]

    def __init__(self, *extents: int) -> None:
        try:
            shape = tuple(operator.index(extent) for extent in extents)
        except TypeError:
            raise InvalidTypeError(f"a Coordinate's extents are integers, not {extents!r}") from None
        if any(extent < 0 for extent in shape):
            raise InvalidValueError(f"shape {shape} has a negative extent")
        object.__setattr__(self, "shape", shape)


@dataclass(frozen=True)
class ScalarOperand:
    """All that a plan knows of a scalar operand."""

    dtype: DType
    is_weak: bool
    shape: tuple[()] = ()


Role = ScalarOperand | Coordinate | None
"""What stands in an operand's place. None is an array."""


def role_of(operand: Any) -> Role:
    if isinstance(operand, _SCALARS):
        return ScalarOperand(dtypes.of_scalar(operand), dtypes.is_weak(operand))
    return operand if isinstance(operand, Coordinate | ScalarOperand) else None


class Relayout(NamedTuple):
    """Functions that give a map other views of its arrays, at the same addresses."""

    inputs: Callable[[Layout], Layout] = lambda layout: layout
    out: Callable[[Layout], Layout] = lambda layout: layout


class _MapTensor(NamedTuple):
    name: str
    modes: tuple[int, ...]
    shape: tuple[int, ...]

    def check(self, layout: Layout) -> None:
        if layout.shape != self.shape:
            raise InvalidValueError(f"{self.name} has shape {layout.shape}, but the operation is for {self.shape}")

    def diagonal(self, layout: Layout) -> Layout:
        self.check(layout)
        strides = dict.fromkeys(self.modes, 0)
        for mode, stride in zip(self.modes, layout.strides, strict=True):
            strides[mode] += stride
        extents = dict(zip(self.modes, self.shape, strict=True))
        return layout._replace(shape=tuple(extents.values()), strides=tuple(strides.values()))


class MapForm:
    """How a map's operands become a formula. Only arrays are its inputs; scalars and coordinates are in its formula."""

    def __init__(
        self,
        expression: str | Subscripts,
        operands: Sequence[Any],
        roles: Sequence[Role],
        trace: Trace,
        how: Reducing | None,
        requested: DType | None,
    ) -> None:
        self._expression, self._roles = spell(expression), roles
        self._as_given = expression, {"fn": trace, "reduce": how, "dtype": requested}
        self._parameters = {"fn": spelled(trace), "reduce": how and spelled(how)}
        self._layouts = {n: layout_of(operand, n) for n, operand in enumerate(operands) if roles[n] is None}
        shapes = [self._layouts[n].shape if role is None else role.shape for n, role in enumerate(roles)]
        self.equation = resolve(_with_scalar_terms(expression, roles), shapes, sums=bool(how), diagonal=True)
        output = self.equation.output
        self.writes_diagonal = len(set(output)) < len(output)
        result = _MapTensor("out", output, self.equation.shape_of(output))
        # Every problem has an input, so a map without arrays takes its own result as one, and does not read it.
        inputs = [_MapTensor(f"operand {n}", self.equation.inputs[n], shapes[n]) for n in self._layouts] or [result]
        self._tensors = [*inputs, result]

        leaves = self._leaves()
        weak = [n for n, role in enumerate(roles) if isinstance(role, ScalarOperand) and role.is_weak]
        function = specialise(trace, [tree.stated_dtype(leaf, INT64) for leaf in leaves], weak=weak)
        self._narrowings = _narrowings(function, weak)
        integers = [n for n in weak if roles[n] == ScalarOperand(INT64, is_weak=True)]
        self._among_integers = integer_steps(trace, integers)
        self._formula: Formula = Apply(function, leaves)
        if how is not None:
            self._formula = self._reduced(self._formula, function.dtype, how, requested)
        self._dtype = requested or tree.stated_dtype(self._formula, INT64)

    @property
    def operands(self) -> list[Any]:
        """The layout of each array, and the role of each other operand."""
        return [self._layouts[n] if role is None else role for n, role in enumerate(self._roles)]

    def _leaves(self) -> tuple[Formula, ...]:
        leaves: list[Formula] = []
        word = 0
        for position, (role, modes) in enumerate(zip(self._roles, self.equation.inputs, strict=True)):
            if role is None:
                dtype = read_dtype(self._layouts[position].dtype, f"the dtype of operand {position}")
                leaves.append(Load(list(self._layouts).index(position), dtype))
            elif isinstance(role, Coordinate):
                leaves.append(flat_position(self.equation, modes, role.shape, INT64))
            else:
                leaves.append(Parameter(word, role.dtype))
                word += ceil_div(role.dtype.itemsize, WORD_BYTES)
        return tuple(leaves)

    def _reduced(self, term: Formula, dtype: DType, how: Reducing, requested: DType | None) -> Formula:
        equation = self.equation
        if how in (BinaryOperator.ADD, BinaryOperator.MUL) and not dtypes.is_inexact(dtype):
            requested = requested or (UINT64 if dtype.kind == "u" else INT64)  # As `numpy.sum` does.
        extents = tuple((mode, equation.extents[mode]) for mode in equation.reduced)
        formula = reduction(how, term, dtype, equation, requested)
        return tree.rewrite(formula, lambda node: replace(node, extents=extents) if isinstance(node, Reduce) else node)

    def spec(self, out: Layout | None, options: Mapping[str, Any]) -> OperationSpec:
        equation, settled, (*inputs, result) = self.equation, settled_options(options), self._tensors
        if out is not None:
            result.check(out)
        self.out = out
        target = out or packed_layout(result.shape, self._dtype, settled.device or HOST)
        *layouts, target = self.on_diagonals(
            [*(self._layouts.values() or [target._replace(dtype=self._dtype)]), target]
        )
        output = tuple(dict.fromkeys(result.modes))
        terms = tuple(output if tensor.modes == result.modes else tensor.modes for tensor in inputs)
        types = tuple(dtypes.native(layout.dtype) for layout in layouts)
        reduces_arrays = bool(self._layouts and equation.reduced)
        return OperationSpec(
            self._expression,
            self._as_given,
            self._parameters,
            Equation(terms, output, equation.extents, equation.labels),
            TypedFormula(self._formula, UnaryOperator.IDENTITY, dtypes.promote(types), self._dtype),
            settled,
            tuple(layouts),
            out and target,
            names=tuple(tensor.name for tensor in inputs),
            in_place=frozenset(n for n, term in enumerate(terms) if term == output and not reduces_arrays),
        )

    def on_diagonals(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Merge the axes of each repeated label, in the result and in every input that has the result's labels.

        Staging and transfers then touch only the diagonal, and an operand that is `out` still has its layout.
        """
        return [
            tensor.diagonal(layout) if tensor.modes == self.equation.output else layout
            for tensor, layout in zip(self._tensors, layouts, strict=True)
        ]

    def words(self, operands: Sequence[Any]) -> tuple[int, ...]:
        """The bits of the scalar operands."""
        for position, dtype in self._narrowings:
            dtypes.scalar_as(operands[position], dtype)
        if self._among_integers:
            check_integer_steps(self._among_integers, operands)
        words: list[int] = []
        for operand, role in zip(operands, self._roles, strict=True):
            if isinstance(role, ScalarOperand):
                bits = dtypes.scalar_as(operand, role.dtype).tobytes()
                words += (int.from_bytes(bits[n : n + WORD_BYTES], "little") for n in range(0, len(bits), WORD_BYTES))
        return tuple(words)


def _with_scalar_terms(expression: str | Subscripts, roles: Sequence[Role]) -> Subscripts:
    """An expression may leave out the empty terms of all its scalars."""
    subscripts = parse(expression)
    if len(subscripts.inputs) != sum(not isinstance(role, ScalarOperand) for role in roles):
        return subscripts
    terms = iter(subscripts.inputs)
    return subscripts._replace(inputs=tuple(() if isinstance(role, ScalarOperand) else next(terms) for role in roles))


def _narrowings(function: Function, weak: Sequence[int]) -> list[tuple[int, DType]]:
    """The Python integers among the operands that take an array's integer type, and so must fit it."""
    return [
        (step.arguments[0], step.dtype)
        for step in function.steps
        if isinstance(step.action, Conversion)
        and step.action.is_promotion
        and step.arguments[0] in weak
        and step.dtype.kind in "iu"
    ]
