"""The one representation of what an operation computes: nodes that read values and each give a new one.

It holds no labels, strides or data. Modes are numbers, and their extents are given beside it when it is compiled.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.forking import cached_property
from tensorops.problem.blocks import BlockTable
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import NO_EPILOGUE, Apply, Constant, Formula, Load, Product, Reduce, Scale
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import Binary, BinaryOperator, UnaryOperator

BROADCAST = -1
"""The dimension of an axis that has extent 1 whatever the extent of its mode."""


class Value(NamedTuple):
    """A tensor. No two values of a computation have the same number."""

    number: int
    dtype: DType
    dimensions: tuple[int, ...]
    """For each axis, the mode whose extent it has. By default an intermediate is stored in this order."""

    @property
    def operand(self) -> "Operand":
        """The value as a node reads it, if it broadcasts along no axis."""
        return Operand(self, self.dimensions)

    def varying_modes(self, extents: Sequence[int]) -> list[int]:
        """Its modes, each once, less those along which it broadcasts or has extent 1."""
        return [mode for mode in dict.fromkeys(self.dimensions) if mode != BROADCAST and extents[mode] != 1]


class Operand(NamedTuple):
    """A value with a mode for each axis. A mode that repeats takes a diagonal."""

    value: Value
    modes: tuple[int, ...]


@dataclass(frozen=True)
class Einsum:
    """result = epilogue(body), where a `Reduce` in the body folds over the modes that the result lacks."""

    operands: tuple[Operand, ...]
    body: Formula
    result: Value
    dtype: DType
    """Operands are converted to this type as they are read."""
    epilogue: Formula = NO_EPILOGUE
    scalars: tuple[complex, ...] = ()
    """Fixed values, none of them zero, that the epilogue takes in place of the call's scalars."""

    @property
    def formula(self) -> Formula:
        return tree.with_epilogue(self.body, self.epilogue)

    @cached_property
    def product(self) -> Product | None:
        """The node as a plain sum of products, if it is one. Only such a node can be split into pairwise steps."""
        is_plain_reduction = isinstance(self.body, Reduce) and self.epilogue == NO_EPILOGUE
        return tree.as_product(Scale(0, (self.body,))) if is_plain_reduction else None

    @cached_property
    def reduced_modes(self) -> tuple[int, ...]:
        modes = [mode for operand in self.operands for mode in operand.modes]
        modes += dict(self.body.extents) if isinstance(self.body, Reduce) else ()
        return tuple(mode for mode in dict.fromkeys(modes) if mode not in self.result.dimensions)


class Summand(NamedTuple):
    operand: Operand
    scalar: int | None = None
    """The position among the call's scalars of the one that multiplies it."""
    operator: Action = UnaryOperator.IDENTITY
    """Applied before the scalar."""
    coefficient: complex = 1
    """A fixed factor. Unlike a scalar, a zero one hides no NaN."""


@dataclass(frozen=True)
class Sum:
    """The sum of scaled terms, element by element. Under a semiring, `join` is its addition."""

    terms: tuple[Summand, ...]
    result: Value
    dtype: DType
    join: Binary | Function = BinaryOperator.ADD

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(term.operand for term in self.terms)

    @property
    def formula(self) -> Formula:
        return tree.with_epilogue(Load(0), self.as_epilogue(1))

    def as_epilogue(self, next_operand: int) -> Formula:
        """The sum as an epilogue of whatever computes its first term. The others are read from `next_operand` on."""
        formulas: list[Formula] = []
        leaves: list[Formula] = [NO_EPILOGUE, *map(Load, range(next_operand, next_operand + len(self.terms)))]
        for term, leaf in zip(self.terms, leaves, strict=False):
            formula = leaf if term.operator is UnaryOperator.IDENTITY else Apply(term.operator, (leaf,))
            if term.coefficient != 1:
                formula = Apply(BinaryOperator.MUL, (Constant(term.coefficient, self.dtype), formula))
            zero = (self.join.neutral or 0) if formulas else 0
            formulas.append(formula if term.scalar is None else Scale(term.scalar, (formula,), zero))
        return formulas[0] if len(formulas) == 1 else Apply(self.join, tuple(formulas))


class Cut(NamedTuple):
    """Along one mode of a whole tensor, a part starts here and takes steps of this length along a mode of its own."""

    whole: int
    start: int
    step: int = 0
    part: int | None = None
    """None if the part takes just one index."""


@dataclass(frozen=True)
class Window:
    """A part of a tensor, as basic indexing gives it. It takes no memory."""

    operands: tuple[Operand]
    cuts: tuple[Cut, ...]
    result: Value


@dataclass(frozen=True)
class Padding:
    """The reverse of a `Window`: a tensor of zeros, with the operand as one part of it."""

    operands: tuple[Operand]
    cuts: tuple[Cut, ...]
    result: Value


@dataclass(frozen=True)
class Reshape:
    """The same elements in another shape. They are counted along the operand's modes in `order`, the last fastest."""

    operands: tuple[Operand]
    order: tuple[int, ...]
    result: Value


@dataclass(frozen=True)
class BlockProduct:
    """One step on the flat data of block-sparse tensors, all of one dtype. The table has modes of its own."""

    operands: tuple[Operand, ...]
    table: BlockTable
    result: Value


@dataclass(frozen=True)
class Sliced:
    """A computation of one output that runs slice by slice, so that its intermediates never exist whole."""

    operands: tuple[Operand, ...]
    """One for each input of the body, with the same order of axes."""
    body: "Computation"
    lengths: tuple[tuple[int, int], ...]
    """Each mode of the body that is cut, with the length of its ranges."""
    result: Value


Node = Einsum | Sum | Window | Padding | Reshape | BlockProduct | Sliced


@dataclass(frozen=True)
class Computation:
    """Each node comes after those whose results it reads. A call gives the inputs and the run-time scalars."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    constants: frozenset[int] = frozenset()
    """The numbers of the values that are known before any call: some inputs, and results that follow from those."""
    rounds_products: bool = False
    """Whether its products may round float32 factors to TF32, because those stand in for float16 ones."""

    @property
    def arguments(self) -> list[Value]:
        """The values that each call brings or receives, in the order of its pointers."""
        return [value for value in (*self.inputs, *self.outputs) if value.number not in self.constants]

    @cached_property
    def output_set(self) -> frozenset[Value]:
        return frozenset(self.outputs)

    def unused_numbers(self) -> Iterator[int]:
        """For the values that a pass adds."""
        values = (*self.inputs, *(node.result for node in self.nodes))
        return itertools.count(1 + max(value.number for value in values))
