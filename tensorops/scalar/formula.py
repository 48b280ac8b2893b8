"""What is computed for each element of a result, as a tree.

All operations are trees of these nodes, with at most one `Reduce`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorops.base.dtypes import BOOL, UINT64, DType, Number, arithmetic, promote, real_part
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import Binary, BinaryOperator, UnaryOperator


@dataclass(frozen=True)
class Load:
    """An operand's element, converted to `dtype` or else to the problem's."""

    index: int
    dtype: DType | None = None
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Constant:
    """A fixed number. Without a `dtype`, it takes the real type of the operands."""

    value: Number
    dtype: DType | None = None
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Parameter:
    """A scalar operand. If a formula has any, a call passes its scalars as raw bits in 64-bit words."""

    word: int
    dtype: DType
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Position:
    """An element's flat index: the sum, over all modes, of its coordinate times that mode's step."""

    steps: tuple[int, ...]
    dtype: DType
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Total:
    """In an epilogue, the result of the reduction that comes before it."""

    dtype: None = None
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Apply:
    """An operator on its arguments. A binary one folds over any number of them."""

    operator: Action
    arguments: tuple["Formula", ...]


@dataclass(frozen=True)
class Scale:
    """The argument times the call's scalar at index `scalar`. As in BLAS, a zero scalar always gives `zero`."""

    scalar: int
    arguments: tuple["Formula"]
    zero: Number = 0


@dataclass(frozen=True)
class Reduce:
    """The argument, folded over all the modes that the result lacks."""

    operator: Binary | Function
    arguments: tuple["Formula"]
    empty: Number | None = None
    """The result of reducing nothing, if that is not the operator's own identity."""
    multiply: Binary | Function | None = None
    """The semiring's multiplication, or None for ordinary arithmetic."""
    extents: tuple[tuple[int, int], ...] = ()
    """The (mode, extent) of reduced modes that might be in no tensor. This is always empty in a `Problem`."""

    @property
    def identity(self) -> Number | None:
        return self.operator.identity if self.empty is None else self.empty


Formula = Load | Constant | Parameter | Position | Total | Apply | Scale | Reduce

WORD_BYTES = 8
NO_EPILOGUE = Total()
SCALING = Scale(0, (Total(),))
"""The epilogue of a product without an addend. Every engine multiplies a product by a scalar, which may be 1."""


class Factor(NamedTuple):
    """A unary operator on one operand."""

    operand: int
    operator: UnaryOperator = UnaryOperator.IDENTITY

    @property
    def node(self) -> Formula:
        return operand_under(self.operator, self.operand)


def operand_under(operator: Action, operand: int) -> Formula:
    return Load(operand) if operator is UnaryOperator.IDENTITY else Apply(operator, (Load(operand),))


class Product(NamedTuple):
    """alpha * reduction(product of factors) + beta * addend: contractions, reductions and copies.

    Under a semiring, `multiply` joins the factors, `reduction` adds the addend too, and the scalars are 0 or 1.
    """

    factors: tuple[Factor, ...]
    reduction: Binary | Function = BinaryOperator.ADD
    addend: Factor | None = None
    multiply: Binary | Function | None = None
    """None for ordinary arithmetic."""
    identity: Number | None = None
    """The value of an empty sum under the semiring."""

    @property
    def body(self) -> Reduce:
        """The sum of products, without alpha and the addend."""
        factors = tuple(factor.node for factor in self.factors)
        term = factors[0] if len(factors) == 1 else Apply(self.multiply or BinaryOperator.MUL, factors)
        return Reduce(self.reduction, (term,), self.identity, self.multiply)

    @property
    def node(self) -> Formula:
        formula = Scale(0, (self.body,))
        return formula if self.addend is None else with_addend(formula, self.addend.node, self.join)

    @property
    def join(self) -> Binary | Function:
        return self.reduction if self.multiply else BinaryOperator.ADD


def with_addend(formula: Formula, addend: Formula, join: Binary | Function) -> Formula:
    return Apply(join, (formula, Scale(1, (addend,), join.neutral or 0)))


def as_factor(node: Formula) -> Factor | None:
    match node:
        case Load(index, None):
            return Factor(index)
        case Apply(UnaryOperator() as operator, (Load(index, None),)):
            return Factor(index, operator)
    return None


def as_product(formula: Formula) -> Product | None:
    """Recognise a `Product`, under any semiring; None for any other formula."""
    addend = join = None
    match formula:
        case Apply(operator, (scaled, Scale(1, (term,)))) if addend := as_factor(term):
            formula, join = scaled, operator
    match formula:
        case Scale(0, (Reduce(reduction, (body,), identity, multiply),)):
            pass
        case Scale(0, (body,)):
            reduction, identity, multiply = BinaryOperator.ADD, None, None
        case _:
            return None
    terms = body.arguments if isinstance(body, Apply) and body.operator == (multiply or BinaryOperator.MUL) else (body,)
    factors = tuple(factor for term in terms if (factor := as_factor(term)))
    product = Product(factors, reduction, addend, multiply, identity)
    return product if len(factors) == len(terms) and join in (None, product.join) else None


def walk(node: Formula) -> Iterator[Formula]:
    yield node
    for argument in node.arguments:
        yield from walk(argument)


def rewrite(node: Formula, rule: Callable[[Formula], Formula]) -> Formula:
    """Apply `rule` to every node, leaves first."""
    if node.arguments:
        node = replace(node, arguments=tuple(rewrite(argument, rule) for argument in node.arguments))  # type: ignore[arg-type]
    return rule(node)


def find_reduce(formula: Formula) -> Reduce | None:
    return next((node for node in walk(formula) if isinstance(node, Reduce)), None)


def split_epilogue(formula: Formula) -> tuple[Formula, Formula]:
    """The reduction, and the epilogue that is applied to its result. A formula that reduces nothing has no epilogue."""
    reduce = find_reduce(formula)
    return (formula, NO_EPILOGUE) if reduce is None else (reduce, _substituted(formula, reduce, NO_EPILOGUE))


def with_epilogue(body: Formula, epilogue: Formula) -> Formula:
    return _substituted(epilogue, NO_EPILOGUE, body)


def _substituted(node: Formula, old: Formula, new: Formula) -> Formula:
    if type(node) is type(old):  # A formula has at most one reduction, and an epilogue one total.
        return new
    if not node.arguments:
        return node
    return replace(node, arguments=tuple(_substituted(argument, old, new) for argument in node.arguments))  # type: ignore[arg-type]


def renumbered(formula: Formula, numbers: Mapping[int, int]) -> Formula:
    """The formula with other numbers for its operands."""
    return rewrite(formula, lambda node: replace(node, index=numbers[node.index]) if isinstance(node, Load) else node)


def loaded(node: Formula) -> list[int]:
    """The operands that a node reads."""
    return sorted({leaf.index for leaf in walk(node) if isinstance(leaf, Load)})


def positions(node: Formula) -> list[Position]:
    return list(dict.fromkeys(leaf for leaf in walk(node) if isinstance(leaf, Position)))


def has_parameters(formula: Formula) -> bool:
    return any(isinstance(node, Parameter) for node in walk(formula))


def node_dtype(node: Formula, operands: DType, scalars: DType, held: Callable[[DType], DType] = arithmetic) -> DType:
    """The dtype of a node's value. `held` maps each nominal dtype to the one that values are kept in."""
    types = [node_dtype(argument, operands, scalars, held) for argument in node.arguments]
    match node:
        case Constant(_, dtype):
            return held(dtype or real_part(operands))
        case Load() | Parameter() | Position() | Total():
            return held(node.dtype or operands)
        case Scale():
            return promote([scalars, *types])
        case Reduce():
            return types[0]
    return held(node.operator.signature(types).result)


def stated_dtype(node: Formula, operands: DType) -> DType:
    """The type that NumPy would give a node: half types stay half, and scalars do not count."""
    return node_dtype(node, operands, BOOL, lambda dtype: dtype)


def scalar_dtype(formula: Formula, working: DType, result: DType) -> DType:
    """The type of a call's scalars. Alpha, beta and gamma are complex only if the result is."""
    if has_parameters(formula):
        return UINT64
    return arithmetic(working if result.kind == "c" else real_part(working))
