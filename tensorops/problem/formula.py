"""What is computed for each element of a result, as a tree.

All five operations are trees of these nodes, with at most one `Reduce`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorops.problem.dtypes import DType, promote, real_part
from tensorops.problem.operators import BinaryOperator, Operator, UnaryOperator


@dataclass(frozen=True)
class Load:
    index: int
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Constant:
    value: int
    arguments: tuple[()] = ()


@dataclass(frozen=True)
class Apply:
    """An operator on its arguments. A binary one folds over any number of them."""

    operator: Operator
    arguments: tuple["Node", ...]


@dataclass(frozen=True)
class Scale:
    """The call's scalar number `scalar`, times the argument. As in BLAS, a zero scalar gives zero."""

    scalar: int
    arguments: tuple["Node"]


@dataclass(frozen=True)
class Reduce:
    """The argument, folded over all the modes that the result lacks."""

    operator: BinaryOperator
    arguments: tuple["Node"]


Node = Load | Constant | Apply | Scale | Reduce


class Factor(NamedTuple):
    """A unary operator on one operand."""

    operand: int
    operator: UnaryOperator = UnaryOperator.IDENTITY

    @property
    def node(self) -> Node:
        load = Load(self.operand)
        return load if self.operator is UnaryOperator.IDENTITY else Apply(self.operator, (load,))


class Product(NamedTuple):
    """alpha * reduction(product of factors) + beta * addend: contractions, reductions and copies."""

    factors: tuple[Factor, ...]
    reduction: BinaryOperator = BinaryOperator.ADD
    addend: Factor | None = None

    @property
    def node(self) -> Node:
        factors = tuple(factor.node for factor in self.factors)
        body = factors[0] if len(factors) == 1 else Apply(BinaryOperator.MUL, factors)
        formula = Scale(0, (Reduce(self.reduction, (body,)),))
        return formula if self.addend is None else with_addend(formula, self.addend)


def with_addend(formula: Node, addend: Factor) -> Node:
    return Apply(BinaryOperator.ADD, (formula, Scale(1, (addend.node,))))


def as_factor(node: Node) -> Factor | None:
    match node:
        case Load(index):
            return Factor(index)
        case Apply(UnaryOperator() as operator, (Load(index),)):
            return Factor(index, operator)
    return None


def as_product(formula: Node) -> Product | None:
    """Recognise a `Product`; None for any other formula."""
    addend = None
    match formula:
        case Apply(BinaryOperator.ADD, (scaled, Scale(1, (term,)))) if addend := as_factor(term):
            formula = scaled
    match formula:
        case Scale(0, (Reduce(reduction, (body,)),)):
            pass
        case Scale(0, (body,)):
            reduction = BinaryOperator.ADD
        case _:
            return None
    terms = body.arguments if isinstance(body, Apply) and body.operator is BinaryOperator.MUL else (body,)
    factors = tuple(factor for term in terms if (factor := as_factor(term)))
    return Product(factors, reduction, addend) if len(factors) == len(terms) else None


def walk(node: Node) -> Iterator[Node]:
    yield node
    for argument in node.arguments:
        yield from walk(argument)


def rewrite(node: Node, rule: Callable[[Node], Node]) -> Node:
    """Apply `rule` to every node, leaves first."""
    if node.arguments:
        node = replace(node, arguments=tuple(rewrite(argument, rule) for argument in node.arguments))  # type: ignore[arg-type]
    return rule(node)


def find_reduce(formula: Node) -> Reduce | None:
    return next((node for node in walk(formula) if isinstance(node, Reduce)), None)


def loaded(node: Node) -> list[int]:
    """The operands that a node reads."""
    return sorted({leaf.index for leaf in walk(node) if isinstance(leaf, Load)})


def node_dtype(node: Node, operands: DType, scalars: DType) -> DType:
    """A node's type, given the types of operands and scalars. Only a complex `abs` narrows it."""
    match node:
        case Load():
            return operands
        case Constant():
            return real_part(operands)
        case Apply(UnaryOperator.ABS, (argument,)):
            return real_part(node_dtype(argument, operands, scalars))
        case Scale(_, (argument,)):
            return promote([scalars, node_dtype(argument, operands, scalars)])
    return promote(node_dtype(argument, operands, scalars) for argument in node.arguments)
