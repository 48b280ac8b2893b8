"""The functions of tensorops on symbolic arrays. Each call is checked and typed by the operation that would run it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.api.einsum import NumPyEinsum, TorchEinsum
from tensorops.api.elementwise import ElementwiseBinary, ElementwiseTrinary
from tensorops.api.function_cache import new_operation
from tensorops.api.map_form import Coordinate, ScalarOperand
from tensorops.api.mapping import Map
from tensorops.api.numbers import numbers_promoted
from tensorops.api.tracing.arrays import Symbolic
from tensorops.api.tracing.trace import ProgramTrace, UntraceableError
from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.base.options import Options, parse_options
from tensorops.compiler.simplify import simplify
from tensorops.ir.computation import Einsum
from tensorops.ir.notation import Subscripts
from tensorops.paths.optimize import Given
from tensorops.paths.tree import Path
from tensorops.runtime.executable import scalar_array
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Constant, Formula, Load, Parameter, Position, Product, Reduce, Scale
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import Binary, BinaryOperator, Structural, UnaryOperator, UnnamedBinary
from tensorops.scalar.tracing import applied

_LEFT_TO_THE_PROGRAM = {"autotune", "tune_seconds", "workspace", "blocking", "memory_limit", "constants"}
"""These keywords only say how to run, so a call inside a program may have them, to no effect."""
_PLAIN_OPTIONS = vars(Options(device=HOST))


def record_call(
    trace: ProgramTrace,
    kind: Any,
    expression: str | Subscripts,
    operands: Sequence[Any],
    scalars: Sequence[Any],
    addend: Symbolic | None,
    out: Symbolic | None,
    keywords: Mapping[str, Any],
) -> Symbolic:
    """Operands and scalars are symbolic arrays or numbers."""
    keywords, target = for_the_operation(trace.options, keywords), out and _layout(out)
    if kind is ElementwiseBinary or kind is ElementwiseTrinary:
        stand_ins = numbers_promoted(list(map(_stand_in, operands)), {**keywords, "out": target})
        operands = [_as_promoted(trace, x, new) for x, new in zip(operands, stand_ins, strict=True)]
    arrays = [x if isinstance(x, Symbolic) else trace.full((), x, dtypes.of_scalar(x)) for x in operands]
    layouts = tuple(_layout(x) for x in (*arrays, addend, out) if x)
    operation = checked_operation(trace, kind, expression, layouts, len(arrays), bool(out), keywords)
    return record_operation(trace, operation, arrays, scalars, addend)


def checked_operation(
    trace: ProgramTrace,
    kind: Any,
    expression: str | Subscripts,
    layouts: tuple[Layout, ...],
    count: int,
    has_out: bool,
    keywords: Mapping[str, Any],
) -> Any:
    """`layouts` are those of `count` operands, and then of C and `out` if given."""
    kind = TorchEinsum if kind is NumPyEinsum and trace.sums_ellipsis else kind
    key, operation = (kind, expression, layouts, count, has_out), None
    if keywords or (operation := trace.operations.get(key)) is None:
        operation = new_operation(kind, expression, layouts, count, has_out, {**keywords, **_PLAIN_OPTIONS})
        operation._spec.signature_of(layouts[: len(layouts) - has_out], layouts[-1] if has_out else None)
        trace.operations[None if keywords else key] = operation
    return operation


def record_operation(
    trace: ProgramTrace, operation: Any, arrays: Sequence[Symbolic], scalars: Sequence[Any], addend: Symbolic | None
) -> Symbolic:
    """`arrays` are all the operands, with the constants among them."""
    equation, typed = operation._spec.equation, operation._spec.typed
    if typed.join and any(isinstance(one, Symbolic) for one in scalars):
        raise InvalidValueError("under a semiring, alpha and beta cannot vary: alpha is 1, and beta is 0 or 1")
    checked = operation._scalar_checks.checked(tuple(_sample(one) for one in scalars))
    scalars = [own if isinstance(own, Symbolic) else number for own, number in zip(scalars, checked, strict=True)]
    formula = typed.formula
    if addend:
        formula = tree.with_addend(
            formula, tree.operand_under(typed.addend_operator, len(arrays)), typed.join or BinaryOperator.ADD
        )
    terms = (*equation.inputs, equation.output)
    loads = list(zip([*arrays, addend] if addend else arrays, terms, strict=False))
    path = given.path if isinstance(given := operation._spec.optimize, Given) else ()
    return _Evaluator(trace, equation, typed, loads, scalars, path=path).result(formula)


def record_map(
    trace: ProgramTrace,
    expression: str | Subscripts,
    operands: Sequence[Any],
    are_scalars: Sequence[bool],
    out: Symbolic | None,
    keywords: Mapping[str, Any],
) -> Symbolic:
    """Operands are symbolic arrays, numbers or coordinates. An expression may leave out the terms of the scalars."""
    keywords = for_the_operation(trace.options, keywords)
    described: list[Any] = [
        (ScalarOperand(x.dtype, x.is_weak) if is_scalar else _layout(x)) if isinstance(x, Symbolic) else x
        for x, is_scalar in zip(operands, are_scalars, strict=True)
    ]
    operation = Map(expression, keywords.pop("fn"), *described, out=out and _layout(out), **keywords | _PLAIN_OPTIONS)
    return record_map_operation(trace, operation, operands)


def record_map_operation(trace: ProgramTrace, operation: Map, operands: Sequence[Any]) -> Symbolic:
    form, spec = operation._form, operation._spec
    if form.writes_diagonal:
        raise UntraceableError("a map writes a diagonal", "choose with np.where on two coordinates")
    form.words([0 if isinstance(x, Symbolic) else x for x in operands])  # This checks that the integers fit.
    loads, parameters, word = [], {}, 0
    for operand, role, term in zip(operands, operation._roles, form.equation.inputs, strict=True):
        if role is None:
            loads.append((operand, term))
        elif not isinstance(role, Coordinate):
            is_symbolic = isinstance(operand, Symbolic)
            parameters[word] = (
                trace.astype(operand, role.dtype) if is_symbolic else dtypes.scalar_as(operand, role.dtype)[()]
            )
            word += -(-role.dtype.itemsize // tree.WORD_BYTES)
    node = simplify(spec.computation()).nodes[0]
    formula = node.formula if isinstance(node, Einsum) and node.product else spec.typed.formula
    return _Evaluator(trace, form.equation, spec.typed, loads, (), parameters).result(formula)


def check_options(program: Options, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in _LEFT_TO_THE_PROGRAM and value != getattr(program, name):
            raise UntraceableError(f"a call in it has {name}={value}", "give that option to the whole program")


def for_the_operation(options: Options, keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in keywords.items() if name in _PLAIN_OPTIONS}
    check_options(options, parse_options(given))
    return {name: value for name, value in keywords.items() if name not in given and name not in _LEFT_TO_THE_PROGRAM}


def _layout(array: Symbolic) -> Layout:
    return packed_layout(array.shape, array.dtype, HOST)


def _sample(scalar: Any) -> Any:
    """A number that is checked in the place of a symbolic one."""
    if isinstance(scalar, Symbolic) and scalar.shape:
        raise InvalidTypeError(f"a scalar must be a number, not an array of shape {scalar.shape}")
    return {"c": 0.5j, "f": 0.5}.get(dtypes.kind(scalar.dtype), 1) if isinstance(scalar, Symbolic) else scalar


def _stand_in(operand: Any) -> Any:
    return (_sample(operand) if operand.is_weak else _layout(operand)) if isinstance(operand, Symbolic) else operand


def _as_promoted(trace: ProgramTrace, operand: Any, stand_in: Any) -> Any:
    if not isinstance(operand, Symbolic):
        return stand_in
    return trace.astype(operand, dtypes.of_scalar(stand_in)) if operand.is_weak else operand


class _Evaluator:
    """Computes an operation's formula on symbolic arrays with an axis for each of its modes, the kept ones first."""

    def __init__(
        self,
        trace: ProgramTrace,
        equation: Equation,
        typed: TypedFormula,
        loads: Sequence[tuple[Symbolic, Sequence[int]]],
        scalars: Sequence[Any],
        parameters: Mapping[int, Any] | None = None,
        path: Path = (),
    ) -> None:
        """A product follows the `path`, if the user has given one."""
        self._path = path
        self._trace, self._typed, self._loads, self._scalars = trace, typed, loads, scalars
        self._parameters, self._kept = parameters or {}, len(equation.output)
        self._modes = [*equation.output, *equation.reduced]
        self._shape = equation.shape_of(self._modes)
        self._is_scaled = len(scalars) > 1 or any(isinstance(one, Symbolic) or one != 1 for one in scalars)
        for label, extent in zip(equation.labels, equation.extents, strict=True):
            if isinstance(label, str):
                trace.labels[extent][label] += 1

    def result(self, formula: Formula) -> Symbolic:
        shape = (*self._shape[: self._kept], *[1] * (len(self._shape) - self._kept))
        array = self._trace.astype(self._array(formula), self._typed.result_dtype, shape)
        return array.transposed(range(self._kept))

    def _array(self, node: Formula) -> Symbolic:
        value = self._value(node)
        return value if isinstance(value, Symbolic) else self._trace.full((), value, value.dtype)

    def _value(self, node: Formula) -> Any:
        """A symbolic array, or a NumPy scalar."""
        trace, dtype = self._trace, self._typed.dtype
        match node:
            case Load(index, stated):
                array, term = self._loads[index]
                return trace.astype(trace.product([(array, term, False)], self._modes, array.dtype), stated or dtype)
            case Constant(number, stated):
                return dtypes.number_as(number, stated or dtypes.real_part(dtype))[()]
            case Parameter(word):
                return self._parameters[word]
            case Position(steps, stated):
                own = [steps[mode] for mode in self._modes]
                shape = tuple(extent if step else 1 for extent, step in zip(self._shape, own, strict=True))
                return trace.positions(shape, own, stated)
            case Scale():
                return self._scaled(node)
            case Apply(Structural.SECOND, (Reduce(UnnamedBinary() as operator, (Apply(Structural.PAIR, (term, _)),)),)):
                return self._spread(trace.located(operator, self._whole(term), self._kept))
            case Reduce():
                return self._spread(self._reduced(node))
        assert isinstance(node, Apply)
        first, *others = self._array(node.arguments[0]), *map(self._value, node.arguments[1:])
        apply = functools.partial(trace.elementwise, functools.partial(applied, node.operator))
        return functools.reduce(apply, others, first) if isinstance(node.operator, Binary) else apply(first, *others)

    def _whole(self, term: Formula) -> Symbolic:
        array = self._array(term)
        return self._trace.astype(array, array.dtype, self._shape)

    def _spread(self, total: Symbolic) -> Symbolic:
        return total.transposed([*range(self._kept), *[None] * (len(self._shape) - self._kept)])

    def _reduced(self, node: Reduce) -> Symbolic:
        typed, output = self._typed, self._modes[: self._kept]
        product, plain = tree.as_product(Scale(0, (node,))), (UnaryOperator.IDENTITY, UnaryOperator.CONJ)
        if product and all(factor.operator in plain for factor in product.factors):
            factors = [(*self._loads[n], operator is UnaryOperator.CONJ) for n, operator in product.factors]
            if not product.multiply:
                factors = self._before_the_last_step(factors)
            is_last = not self._is_scaled and typed.formula == Scale(0, (node,))
            keeps_dtype = typed.dtype in dtypes.BLAS_TYPES and not product.multiply
            stored = typed.result_dtype if is_last and not keeps_dtype else dtypes.arithmetic(typed.dtype)
            return self._trace.product(factors, output, typed.dtype, product._replace(factors=()), stored)
        terms, like = self._whole(node.arguments[0]), Product((), node.operator, identity=node.empty)
        stored = dtypes.arithmetic(terms.dtype)
        return self._trace.product([(terms, self._modes, False)], output, terms.dtype, like, stored)

    def _before_the_last_step(self, factors: list[Any]) -> list[Any]:
        wide = dtypes.arithmetic(self._typed.dtype)
        for step in self._path[:-1]:
            taken = [factors.pop(position) for position in sorted(step, reverse=True)]
            needed = {*self._modes[: self._kept], *(mode for _, modes, _ in factors for mode in modes)}
            kept = [mode for mode in dict.fromkeys(mode for _, modes, _ in taken for mode in modes) if mode in needed]
            factors.append((self._trace.product(taken, kept, wide), kept, False))
        return factors

    def _scaled(self, node: Scale) -> Any:
        """As in the operation itself, a zero scalar hides NaNs."""
        trace, scalar, array = self._trace, self._scalars[node.scalar], self._array(node.arguments[0])
        factor_dtype: DType = self._typed.scalar_dtype
        dtype = dtypes.promote([factor_dtype, array.dtype])
        if isinstance(scalar, Symbolic):
            scalar = trace.astype(scalar, factor_dtype)
            # Choosing between zero and the product would leave a zero scalar with no gradient.
            return trace.elementwise(
                lambda s, x: s * np.where((s == 0) & ~np.isfinite(x), dtype.type(0), x), scalar, array
            )
        if scalar == 0:
            return trace.full(array.shape, node.zero, dtype)
        if scalar == 1:
            return array if dtypes.arithmetic(array.dtype) == dtype else trace.astype(array, dtype)
        return trace.elementwise(np.multiply, array, scalar_array((scalar,), factor_dtype)[0])
