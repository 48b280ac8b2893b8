"""Finding the cuTENSOR operation that computes a problem correctly, if there is one. Nothing here calls cuTENSOR."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, DType
from tensorops.base.options import Engine, Options, Precision
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.decision import DeclinedError
from tensorops.problem.problem import Access, Problem, canonical
from tensorops.scalar.formula import Apply, Factor, Formula, Product, Reduce, Scale, as_factor, walk
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import BinaryOperator, UnaryOperator

_PERMUTATION_CASTS = ({FLOAT16, FLOAT32}, {FLOAT32, FLOAT64}, {COMPLEX64, COMPLEX128})
_OPERATORS = {
    "identity", "sqrt", "relu", "conj", "rcp", "sigmoid", "tanh", "exp", "log", "abs", "neg", "sin", "cos", "tan",
    "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "ceil", "floor", "mish", "swish", "soft_plus",
    "soft_sign", "add", "mul", "max", "min",
}  # fmt: skip
_LINEAR = (UnaryOperator.IDENTITY, UnaryOperator.CONJ)
_ON_COMPLEX = (*_LINEAR, BinaryOperator.ADD, BinaryOperator.MUL)
_FLUSHED_TAILS = (UnaryOperator.SIGMOID, UnaryOperator.SWISH, UnaryOperator.MISH, UnaryOperator.SOFT_PLUS)
_REDUCED_COMPUTE = {
    FLOAT32: {Precision.TF32: "TF32", Precision.BF16: "16BF", Precision.FP16: "16F"},
    COMPLEX64: dict.fromkeys((Precision.TF32, Precision.BF16, Precision.FP16), "TF32"),
}


class Kind(Enum):
    CONTRACTION = "contraction"
    TRINARY_CONTRACTION = "contraction_trinary"
    REDUCTION = "reduction"
    PERMUTATION = "permutation"
    BINARY = "elementwise_binary"
    TRINARY = "elementwise_trinary"


class CutensorOperand(NamedTuple):
    access: Access
    operator: UnaryOperator
    pointer: int
    """Its position among the call's pointers."""
    scalar: int | None
    """The position of its scalar. It is None if cuTENSOR takes no scalar for this operand, or must be given zero."""


@dataclass(frozen=True)
class Lowered:
    """Operands and operators in cuTENSOR's order. Except in a permutation, the last operand is C."""

    kind: Kind
    extents: tuple[int, ...]
    operands: tuple[CutensorOperand, ...]
    output: Access
    operators: tuple[Action, ...]
    compute: str
    for_real_alpha: "Lowered | None" = None
    """The same complex copy as a copy of reals. Multiplying by 1 + 0i would turn an infinity's other part into NaN."""


def addressable(problem: Problem, access: Access) -> bool:
    return _obstacle(problem, access, problem.dtype) is None


def _obstacle(problem: Problem, access: Access, dtype: DType) -> str | None:
    if access.dtype != dtype:
        return f"is {access.dtype} where the arithmetic is {dtype}"
    if not access.is_regular:
        return "is not aligned to its elements"
    if min(access.strides, default=0) < 0:
        return "has a negative stride"
    if not problem.is_nested(access):
        return "overlaps itself"
    return None


def lower(problem: Problem, options: Options) -> Lowered:
    if problem.dtype not in TYPE_CODES:
        raise DeclinedError(f"it has no {problem.dtype} arithmetic")
    _check_operators(problem)
    product = problem.product
    if product and len(product.factors) <= 3 and (len(product.factors) == 2 or problem.reduced_modes):
        lowered = _lower_sum(problem, product, options)
    else:
        lowered = _lower_elementwise(problem)
    _check_tensors(problem, lowered)
    for operator in (*lowered.operators, *(operand.operator for operand in lowered.operands)):
        if problem.dtype.kind == "c" and operator not in _ON_COMPLEX:
            raise DeclinedError(f"it has no complex {operator}")
        if operator in _FLUSHED_TAILS and options.required_engine is not Engine.CUTENSOR:
            raise DeclinedError(f"its {operator} rounds small results to zero")
    if lowered.kind is Kind.PERMUTATION:
        return replace(lowered, for_real_alpha=_as_real_copy(problem, lowered, options))
    # C and D must share one descriptor.
    alignment = min(problem.output.alignment, lowered.operands[-1].access.alignment)
    return replace(lowered, output=problem.output._replace(alignment=alignment))


def _check_operators(problem: Problem) -> None:
    for node in walk(problem.formula):
        if (isinstance(node, Reduce) and node.multiply) or (isinstance(node, Scale) and node.zero):
            raise DeclinedError("it has no semirings")
        if isinstance(node, Apply | Reduce) and node.operator not in _OPERATORS:
            name = "traced functions" if isinstance(node.operator, Function) else node.operator
            raise DeclinedError(f"it has no {name}")


def _compute(dtype: DType) -> str:
    return "64F" if dtype in (FLOAT64, COMPLEX128) else "32F"


def _operand(problem: Problem, factor: Factor, scalar: int | None) -> CutensorOperand:
    return CutensorOperand(problem.inputs[factor.operand], factor.operator, factor.operand, scalar)


def _lower_sum(problem: Problem, product: Product, options: Options) -> Lowered:
    factors = [_operand(problem, factor, None if n else 0) for n, factor in enumerate(product.factors)]
    unread = CutensorOperand(problem.output, UnaryOperator.IDENTITY, len(problem.inputs), None)
    addend = _operand(problem, product.addend, 1) if product.addend else unread
    if any(all(not factor.access.strides[mode] for factor in factors) for mode in range(len(problem.extents))):
        raise DeclinedError("every operand is broadcast along one of the modes")
    summed_alone = any(sum(bool(f.access.strides[mode]) for f in factors) == 1 for mode in problem.reduced_modes)
    if dtypes.is_half(problem.dtype) and summed_alone and product.reduction in (BinaryOperator.ADD, BinaryOperator.MUL):
        raise DeclinedError(f"it keeps the partial results of a reduction in {problem.dtype}")
    operands, compute = (*factors, addend), _compute(problem.dtype)
    if any(factor.operator not in _LINEAR for factor in factors):
        raise DeclinedError("under a reduction, it is right with no operator but conj")
    if len(factors) == 1:
        return Lowered(Kind.REDUCTION, problem.extents, operands, problem.output, (product.reduction,), compute)
    if addend.operator is not UnaryOperator.IDENTITY:
        raise DeclinedError("its contractions apply no operator to C")
    compute = _REDUCED_COMPUTE.get(problem.dtype, {}).get(options.precision, compute)
    if len(factors) == 3 and (dtypes.is_half(problem.dtype) or summed_alone):
        raise DeclinedError("its trinary contraction is not for half types, or for a mode summed in one operand")
    if len(factors) == 3 and _has_elementwise_pair(problem):
        raise DeclinedError("its trinary contraction cannot be captured in a graph if a pair of factors sums nothing")
    kind = Kind.CONTRACTION if len(factors) == 2 else Kind.TRINARY_CONTRACTION
    return Lowered(kind, problem.extents, operands, problem.output, (), compute)


def _has_elementwise_pair(problem: Problem) -> bool:
    """Whether the product of the first two factors sums over no mode, or any two factors have the same modes."""
    a, b, c = (frozenset(access.modes) for access in problem.inputs[:3])
    return not (a & b).difference(c, problem.kept_modes) or len({a, b, c}) < 3


def _lower_elementwise(problem: Problem) -> Lowered:
    def term(node: Formula) -> CutensorOperand:
        if isinstance(node, Scale) and (factor := as_factor(node.arguments[0])):
            return _operand(problem, factor, node.scalar)
        raise DeclinedError("it has no operation of this form")

    operators: tuple[Action, ...]
    match problem.formula:
        case Apply(outer, (Apply(inner, (a, b)), c)) | Apply(outer, (c, Apply(inner, (a, b)))):
            kind, operands, operators = Kind.TRINARY, [term(a), term(b), term(c)], (inner, outer)
        case Apply(outer, (a, c)):
            kind, operands, operators = Kind.BINARY, [term(a), term(c)], (outer,)
            if operands[-1].access[:2] != problem.output[:2]:
                operands.reverse()  # Its four binary operators all commute.
        case single:
            kind, operands, operators = Kind.PERMUTATION, [term(single)], ()
    return Lowered(kind, problem.extents, tuple(operands), problem.output, operators, _compute(problem.dtype))


def _check_tensors(problem: Problem, lowered: Lowered) -> None:
    stored = {access.dtype for access in problem.tensors}
    casts = (
        lowered.kind is Kind.PERMUTATION and stored in _PERMUTATION_CASTS and problem.dtype == dtypes.promote(stored)
    )
    for position, access in enumerate(problem.tensors):
        if obstacle := _obstacle(problem, access, access.dtype if casts else problem.dtype):
            raise DeclinedError(
                f"{'the result' if position == len(problem.inputs) else f'operand {position}'} {obstacle}"
            )
    if lowered.kind is not Kind.PERMUTATION and lowered.operands[-1].access.strides != problem.output.strides:
        raise DeclinedError("it needs C laid out like the result")


def _as_real_copy(problem: Problem, lowered: Lowered, options: Options) -> Lowered | None:
    if problem.dtype.kind != "c" or lowered.operands[0].operator is not UnaryOperator.IDENTITY:
        return None
    parts = [dtypes.real_part(access.dtype) for access in problem.tensors]
    source, target = (
        Access(part, (*access.strides, part.itemsize), access.alignment)
        for access, part in zip(problem.tensors, parts, strict=True)
    )
    real = canonical((*problem.extents, 2), problem.kept + 1, (source,), target, problem.formula, dtypes.promote(parts))
    return lower(real, options)
