"""NumPy's operations on symbolic arrays, each of which adds nodes to a computation.

Transpositions and axes of extent 1 stay out of the nodes, and so does any work on empty arrays.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import dtypes, limits
from tensorops.base.dtypes import BOOL, INT64, DType
from tensorops.base.errors import InvalidValueError
from tensorops.base.layout import packed_strides
from tensorops.ir.builder import ORDINARY, UNNUMBERED, Builder, is_moderate, position_steps
from tensorops.ir.computation import Cut, Einsum, Operand, Value
from tensorops.ir.modes import ModeTable
from tensorops.problem.blocks import BlockTable
from tensorops.scalar import formula as tree
from tensorops.scalar.composing import flattened
from tensorops.scalar.formula import Apply, Load, Position, Product, Reduce
from tensorops.scalar.function import Function
from tensorops.scalar.operators import BinaryOperator, Structural, UnaryOperator, UnnamedBinary
from tensorops.scalar.reductions import converted
from tensorops.scalar.specialising import conversion, specialise
from tensorops.scalar.tracing import Captured, Trace, record


class Symbolic(NamedTuple):
    """An array whose elements are not known yet."""

    shape: tuple[int, ...]
    dtype: DType
    value: Value | None = None
    """None if the array is empty."""
    axes: tuple[int | None, ...] = ()
    """The value's axis for each of the array's, or None for one of extent 1."""
    is_weak: bool = False
    """Whether it is a Python number, which takes the dtype of any array of its kind in promotion."""

    def operand(self, modes: Sequence[int]) -> Operand:
        """With a mode for each axis. As in broadcasting, further modes come first."""
        assert self.value is not None
        own = dict(zip(self.axes, modes[len(modes) - len(self.axes) :], strict=True))
        return Operand(self.value, tuple([own[axis] for axis in range(len(self.value.dimensions))]))

    def transposed(self, axes: Sequence[int | None]) -> "Symbolic":
        """A new axis of extent 1 stands where `axes` has None, and one of that extent may be left out."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        own = tuple([None if axis is None else self.axes[axis] for axis in axes]) if self.value else ()
        return Symbolic(shape, self.dtype, self.value, own)


LabelledArray = tuple[Symbolic, Sequence[Hashable], bool]
"""A factor, a label for each of its axes, and whether it is conjugated."""


class SymbolicArrays:
    def __init__(self) -> None:
        self.table = ModeTable()
        self.builder, self._operations = Builder(self.table), 0
        self._zeros: set[Value | None] = set()
        self._contracted: set[Value] = set()
        """The results of contractions, and the sums and products that hold one."""

    def new_input(self, shape: tuple[int, ...], dtype: DType) -> tuple[Symbolic, Value]:
        value, numbers = self.builder.new_value(dtype, [n for n in shape if n != 1]), itertools.count()
        axes = tuple([None if extent == 1 else next(numbers) for extent in shape])
        return Symbolic(shape, dtype) if 0 in shape else Symbolic(shape, dtype, value, axes), value

    def new_output(self, array: Symbolic) -> Value:
        written, value = self.new_input(array.shape, array.dtype)
        if array.value:
            modes = [-1 if axis is None else value.dimensions[axis] for axis in written.axes]
            self.builder.write(value, array.operand(modes))
        return value

    def _result(
        self, shape: tuple[int, ...], dtype: DType, add: Callable[[Sequence[int], list[int]], Operand]
    ) -> Symbolic:
        """`add` is given a mode for each axis, and then only those whose extent is not 1."""
        self._operations += 1
        limits.NODES.check(self._operations, "the function")
        limits.ELEMENTS.check(math.prod(shape), "an intermediate")
        if 0 in shape:
            return Symbolic(shape, dtype)
        modes = self.table.for_shape(shape)
        value, own = add(modes, [mode for mode, extent in zip(modes, shape, strict=True) if extent > 1])
        return Symbolic(shape, dtype, value, tuple([own.index(mode) if mode in own else None for mode in modes]))

    # Elementwise work

    def elementwise(self, function: Callable[..., Any], *arguments: Any) -> Symbolic:
        """Apply a function of elements to symbolic arrays and numbers."""
        arrays = [argument for argument in arguments if isinstance(argument, Symbolic)]

        def on_symbols(*symbols: Any) -> Any:
            remaining = iter(symbols)
            return function(*[next(remaining) if isinstance(one, Symbolic) else one for one in arguments])

        trace, weak = record(on_symbols, len(arrays)), tuple([n for n, x in enumerate(arrays) if x.is_weak])
        if is_weak := len(weak) == len(arrays) and all(_keeps_weak(op.action) or op.is_python for op in trace.ops):
            arrays = [self.astype(x, INT64) if x.dtype == BOOL and _is_arithmetic(trace) else x for x in arrays]
        typed, read = _typed(trace, tuple([array.dtype for array in arrays]), weak)
        shape = _broadcast_shape(arrays)

        def add(modes: Sequence[int], kept: list[int]) -> Operand:
            operands = [array.operand(modes) for array in arrays]
            linear = self._linear(trace, operands, kept, typed.dtype) if typed.dtype in dtypes.BLAS_TYPES else None
            if linear and any(operand.value in self._contracted for operand in operands):
                self._contracted.add(linear.value)
            return linear or self.builder.map(typed, [operands[position] for position in read], kept)

        return self._result(shape, typed.dtype, add)._replace(is_weak=is_weak)

    def _linear(self, trace: Trace, operands: Sequence[Operand], kept: list[int], dtype: DType) -> Operand | None:
        """A sum or a product, which factoring can work with, if the function is just that."""
        *constants, last = trace.ops or (None,)
        if last is None or not all(isinstance(op.action, Captured) for op in constants if op):
            return None
        known: list[Any] = [*operands, *(np.asarray(op.action.value).item() for op in constants if op)]  # type: ignore[union-attr]
        contracts = any(operand.value in self._contracted for operand in operands)
        # The sign of a zero picks the branch of sqrt, log and arctan2. Only a contraction leaves that sign open.
        may_negate = contracts or dtype.kind != "c"
        match last.action, [known[place] for place in last.arguments]:
            case BinaryOperator.ADD | BinaryOperator.SUB, [x, y]:
                signed = (1, x), (1 if last.action is BinaryOperator.ADD else -1, y)
                terms = [(sign, one) for sign, one in signed if not (contracts and self._starts_a_sum(one))]
                if terms and all(isinstance(one, Operand) for _, one in terms):
                    return self.builder.sum(terms, kept, dtype)
            case BinaryOperator.MUL, [Operand() as x, Operand() as y]:
                return self.builder.product([(x, False), (y, False)], kept, dtype)
            case UnaryOperator.CONJ, [Operand() as x]:
                return self.builder.product([(x, True)], kept, dtype) if dtype.kind == "c" else x
            case UnaryOperator.NEG, [Operand() as x]:
                return self.builder.sum([(-1, x)], kept, dtype)
            case BinaryOperator.MUL, [Operand() as x, number] | [number, Operand() as x] if is_moderate(number):
                return self.builder.sum([(number, x)], kept, dtype) if may_negate or number not in (1, -1) else None
            case BinaryOperator.DIV, [Operand() as x, int() | float() as number] if _has_exact_reciprocal(number):
                return self.builder.sum([(1 / number, x)], kept, dtype) if may_negate else None
        return None

    def _starts_a_sum(self, term: Any) -> bool:
        """Such a zero is dropped, as it would stand between the first term and the others."""
        return term.value in self._zeros if isinstance(term, Operand) else term == 0 and not isinstance(term, complex)

    def astype(self, array: Symbolic, dtype: DType, shape: tuple[int, ...] | None = None) -> Symbolic:
        """Convert, and broadcast to `shape` if one is given."""
        shape, cast = array.shape if shape is None else shape, _conversion(array.dtype, dtype)
        return self._result(shape, dtype, lambda modes, kept: self.builder.map(cast, [array.operand(modes)], kept))

    def full(self, shape: tuple[int, ...], number: Any, dtype: DType) -> Symbolic:
        constant = dtypes.number_as(number, dtype)[()]
        array = self._result(shape, dtype, lambda _, kept: self.builder.map(specialise(lambda: constant, []), [], kept))
        self._zeros.update([array.value] if number == 0 else [])
        return array

    def positions(self, shape: tuple[int, ...], steps: Sequence[int], dtype: DType) -> Symbolic:
        """Each element is the sum of its indices times these `steps`."""

        def add(modes: Sequence[int], kept: list[int]) -> Operand:
            body = Position(position_steps(dict(zip(modes, steps, strict=True)), kept), dtype)
            return self.builder.add(Einsum((), body, Value(UNNUMBERED, dtype, tuple(kept)), dtype))

        return self._result(shape, dtype, add)

    # Products and reductions

    def product(
        self,
        factors: Sequence[LabelledArray],
        output: Sequence[Hashable],
        dtype: DType,
        like: Product = ORDINARY,
        result_dtype: DType | None = None,
    ) -> Symbolic:
        """The labels that `output` lacks are reduced. The factors' extents must agree, but for broadcasting."""
        extents: dict[Hashable, int] = dict.fromkeys(output, 1)
        for array, labels, _ in factors:
            extents |= {label: n for label, n in zip(labels, array.shape, strict=True) if extents.get(label, 1) == 1}
        shape, stored = tuple([extents[label] for label in output]), result_dtype or dtype
        reduced = [extent for label, extent in extents.items() if label not in output]
        if 0 in reduced:
            if (identity := like.body.identity) is None:
                raise InvalidValueError(f"an axis has extent 0, and the {like.reduction} of nothing is undefined")
            return self.full(shape, identity, stored)
        like = like if like.multiply or math.prod(reduced) > 1 else ORDINARY

        def add(_: Sequence[int], kept: list[int]) -> Operand:
            modes = dict(zip(extents, self.table.for_shape(extents.values()), strict=True))
            operands = [(x.operand([modes[label] for label in labels]), conj) for x, labels, conj in factors]
            (first, conjugated), *others = operands
            if (
                not (others or conjugated)
                and sorted(first.modes) == sorted(kept)
                and first.value.dtype == dtype == stored
            ):
                return first
            result = self.builder.product(operands, kept, dtype, like, stored)
            if others or math.prod(reduced) > 1:
                self._contracted.add(result.value)
            return result

        return self._result(shape, stored, add)

    def block_product(self, table: BlockTable, factors: Sequence[Symbolic]) -> Symbolic:
        """The factors and the result are the flat data of the table's tensors."""
        shape, dtype = (table.result.structure.size,), factors[0].dtype
        if any(factor.value is None for factor in factors):
            return self.full(shape, 0, dtype)
        operands = [factor.operand(self.table.for_shape(factor.shape)) for factor in factors]
        return self._result(shape, dtype, lambda _, kept: self.builder.block_product(table, operands, kept))

    def located(self, operator: UnnamedBinary, array: Symbolic, kept: int) -> Symbolic:
        """The flat position of the largest or the smallest element, along the axes after the first `kept`."""
        if 0 in array.shape[kept:]:
            raise InvalidValueError(f"an axis has extent 0, and the {operator} of nothing is undefined")
        if math.prod(array.shape[kept:]) == 1:
            return self.full(array.shape[:kept], 0, INT64)

        def add(_: Sequence[int], own: list[int]) -> Operand:
            modes = self.table.for_shape(array.shape)
            operand, steps = (
                array.operand(modes),
                dict(zip(modes[kept:], packed_strides(array.shape[kept:], 1), strict=True)),
            )
            index = dtypes.INT32 if math.prod(array.shape[kept:]) < np.iinfo(dtypes.INT32).max else INT64
            pair = Apply(Structural.PAIR, (Load(0), Position(position_steps(steps, operand.modes), index)))
            formula = converted(Apply(Structural.SECOND, (Reduce(operator, (pair,)),)), index, INT64)
            body, epilogue = tree.split_epilogue(formula)
            return self.builder.add(
                Einsum((operand,), body, Value(UNNUMBERED, INT64, tuple(own)), array.dtype, epilogue)
            )

        return self._result(array.shape[:kept], INT64, add)

    # Views

    def window(self, array: Symbolic, indices: Sequence[int | range]) -> Symbolic:
        """An integer drops its axis. All must be in range."""
        ranges = [index for index in indices if isinstance(index, range)]
        shape = tuple(map(len, ranges))

        def add(modes: Sequence[int], kept: list[int]) -> Operand:
            whole, parts, cuts = self.table.for_shape(array.shape), iter(modes), []
            for mode, extent, index in zip(whole, array.shape, indices, strict=True):
                part = next(parts) if isinstance(index, range) else None
                if extent > 1 and isinstance(index, range):
                    cuts.append(Cut(mode, index.start, index.step, part) if len(index) > 1 else Cut(mode, index.start))
                elif extent > 1 and isinstance(index, int):
                    cuts.append(Cut(mode, index))
            if all(
                cut.step == 1 and self.table.extents[cut.whole] == self.table.extents[cut.part or 0] for cut in cuts
            ):
                value, own = array.operand(whole)
                return Operand(value, tuple([next(cut.part or 0 for cut in cuts if cut.whole == mode) for mode in own]))
            return self.builder.window(array.operand(whole), cuts, kept)

        return self._result(shape, array.dtype, add)

    def reshaped(self, array: Symbolic, shape: tuple[int, ...]) -> Symbolic:
        def add(_: Sequence[int], kept: list[int]) -> Operand:
            modes = self.table.for_shape(array.shape)
            order = [mode for mode, extent in zip(modes, array.shape, strict=True) if extent > 1]
            return array.operand(modes) if order == kept else self.builder.reshape(array.operand(modes), order, kept)

        return self._result(shape, array.dtype, add)


@functools.lru_cache(maxsize=4096)
def _typed(trace: Trace, types: tuple[DType, ...], weak: tuple[int, ...]) -> tuple[Function, Sequence[int]]:
    return flattened(specialise(trace, types, weak=weak))


_conversion = functools.lru_cache(maxsize=256)(conversion)


def _keeps_weak(action: object) -> bool:
    return isinstance(action, Captured) and not isinstance(action.value, np.generic)


def _is_arithmetic(trace: Trace) -> bool:
    """Python counts its bools as integers in these."""
    return trace.ops[-1].action in (BinaryOperator.ADD, BinaryOperator.SUB, BinaryOperator.MUL, UnaryOperator.NEG)


def _has_exact_reciprocal(number: float) -> bool:
    return is_moderate(number) and abs(math.frexp(number)[0]) == 0.5


def _broadcast_shape(arrays: Sequence[Symbolic]) -> tuple[int, ...]:
    shape = []
    for extents in itertools.zip_longest(*[array.shape[::-1] for array in arrays], fillvalue=1):
        if len(others := set(extents) - {1}) > 1:
            raise InvalidValueError(f"shapes {' and '.join(str(x.shape) for x in arrays)} cannot be broadcast together")
        shape.append(others.pop() if others else 1)
    return tuple(shape[::-1])
