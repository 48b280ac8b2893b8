"""Reading a computation as sums of products, which factoring may rearrange.

A sum is never multiplied out. A sum that holds no contraction keeps its brackets, since its rounding depends on them.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.compiler.programs.monomials import Atom, Monomials, Term
from tensorops.compiler.programs.nodes import constant_values
from tensorops.ir.builder import ORDINARY, conjugations, is_moderate
from tensorops.ir.canonical import Labelled
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum, Value
from tensorops.ir.modes import ModeTable

MOST_FACTORS = 6
"""Every path of a product is weighed, so a longer one is split beforehand."""
_MOST_JOINED_FACTORS = 4
"""Products that the user wrote apart are joined up to this length."""


class Polynomial(NamedTuple):
    """A node's result. The terms' modes are the positions of its axes."""

    result: Value
    terms: list[Term]
    monomials: Monomials


def is_linear(node: Node | None) -> bool:
    """Whether a node is a sum, or an ordinary sum of products, in single or double precision."""
    if not isinstance(node, Einsum | Sum) or node.dtype not in dtypes.BLAS_TYPES or node.result.dtype != node.dtype:
        return False
    return isinstance(node, Sum) or (node.product is not None and node.product._replace(factors=()) == ORDINARY)


def polynomials(
    computation: Computation, table: ModeTable, monomials_of: Callable[[DType], Monomials], regroups: bool
) -> list[Polynomial | Node]:
    """In order, each polynomial and each node that is in none. Unless it `regroups`, all brackets are kept."""
    return _Reader(computation, table, monomials_of, regroups).read()


class _Reader:
    def __init__(
        self, computation: Computation, table: ModeTable, monomials_of: Callable[[DType], Monomials], regroups: bool
    ) -> None:
        self._computation, self._table, self._monomials_of, self._regroups = computation, table, monomials_of, regroups
        self._constants, outputs = constant_values(computation), computation.output_set
        self._linear: dict[int, Einsum | Sum] = {}
        self._readers = defaultdict[int, list[Node]](list)
        for node in computation.nodes:
            for operand in node.operands:
                self._readers[operand.value.number].append(node)
            if isinstance(node, Einsum | Sum) and is_linear(node) and node.result not in outputs:
                self._linear[node.result.number] = node
        self._only_added = {
            number
            for number, readers in self._readers.items()
            if all(isinstance(reader, Sum) and reader.result not in outputs for reader in readers)
        }
        self._contracting: set[int] = set()
        for number, node in self._linear.items():
            if self._contracts(node):
                self._contracting.add(number)
        self._needed = {output.number for output in outputs}

    def read(self) -> list[Polynomial | Node]:
        found: list[Polynomial | Node] = []
        for node in reversed(self._computation.nodes):
            if node.result.number not in self._needed:
                continue
            if node.result.number in self._contracting:
                monomials = self._monomials_of(node.result.dtype)
                found.append(Polynomial(node.result, list(self._terms(node.result, monomials)), monomials))
            else:
                self._needed.update(operand.value.number for operand in node.operands)
                found.append(node)
        return found[::-1]

    def _node_of(self, value: Value, dtype: DType) -> Einsum | Sum | None:
        return self._linear.get(value.number) if value.dtype == dtype else None

    def _has_one_reader(self, value: Value) -> bool:
        return len(self._readers[value.number]) == 1

    def _contracts(self, node: Einsum | Sum) -> bool:
        """Whether the node is a contraction, or would have one among its terms."""
        if isinstance(node, Einsum):
            if node.reduced_modes or len(node.operands) > 2:
                return True
            values = [operand.value for operand in node.operands if operand.modes]
            inner = self._node_of(values[0], node.dtype) if len(values) == 1 < len(node.operands) else None
            return (
                isinstance(inner, Einsum) and self._has_one_reader(values[0]) and values[0].number in self._contracting
            )
        return any(x.value.number in self._contracting and self._opens(x.value, node.dtype) for x in node.operands)

    def _opens(self, value: Value, dtype: DType) -> bool:
        """Whether a sum takes this value's terms in place of the value."""
        node, contracts = self._node_of(value, dtype), value.number in self._contracting
        if isinstance(node, Einsum):
            return contracts and value.number in self._only_added
        return node is not None and (
            len(node.operands) == 1 or (self._regroups and contracts and self._has_one_reader(value))
        )

    def _terms(self, result: Value, monomials: Monomials) -> Iterator[Term]:
        pending: list[tuple[complex, Operand]] = [(1, Operand(result, tuple(range(len(result.dimensions)))))]
        while pending:
            coefficient, operand = pending.pop()
            opens = operand.value == result or self._opens(operand.value, result.dtype)
            node = self._linear[operand.value.number] if opens else None
            if isinstance(node, Sum) and all(is_moderate(coefficient * term.coefficient) for term in node.terms):
                names = dict(zip(node.result.dimensions, operand.modes, strict=True))
                for term in reversed(node.terms):
                    pending.append((coefficient * term.coefficient, _in(term.operand, names)))
                continue
            factors = [(operand, False)]
            if isinstance(node, Einsum):
                coefficient, factors = self._factors(coefficient, operand, node, len(result.dimensions))
            labelled: list[Labelled] = [((self._atom(x.value), conjugated), x.modes) for x, conjugated in factors]
            yield Term(coefficient, *monomials.of(labelled, operand.modes))

    def _factors(
        self, coefficient: complex, operand: Operand, product: Einsum, rank: int
    ) -> tuple[complex, list[tuple[Operand, bool]]]:
        """A product's factors, with those opened up that are products themselves or only scale a tensor."""
        fresh = itertools.count(rank)

        def opened(node: Einsum, use: Operand, conjugated: bool) -> list[tuple[Operand, bool]]:
            assert node.product is not None
            names = dict(
                zip((*node.result.dimensions, *node.reduced_modes), itertools.chain(use.modes, fresh), strict=False)
            )
            return [
                (_in(x, names), own != conjugated)
                for x, own in zip(node.operands, conjugations(node.product), strict=True)
            ]

        pending, factors = opened(product, operand, False), list[tuple[Operand, bool]]()
        while pending:
            use, conjugated = pending.pop()
            node, count = self._node_of(use.value, product.dtype), len(pending) + len(factors)
            if isinstance(node, Sum) and len(node.terms) == 1 and len(node.operands[0].modes) == len(use.modes):
                own = node.terms[0].coefficient
                if is_moderate(scaled := coefficient * (own.conjugate() if conjugated else own)):
                    names = dict(zip(node.result.dimensions, use.modes, strict=True))
                    pending.append((_in(node.operands[0], names), conjugated))
                    coefficient = scaled
                    continue
            elif isinstance(node, Einsum):
                is_view = len(node.operands) == 1 and not node.reduced_modes
                fits = self._regroups and count + len(node.operands) <= _MOST_JOINED_FACTORS
                # Users scale a factor to keep the product in range, so such a scale must stay where it is.
                scales = not node.reduced_modes and any({*x.modes} == {*node.result.dimensions} for x in node.operands)
                if is_view or (fits and self._has_one_reader(use.value) and not (scales and count)):
                    pending += opened(node, use, conjugated)
                    continue
            factors.append((use, conjugated and use.value.dtype.kind == "c"))
        return coefficient, factors

    def _atom(self, value: Value) -> Atom:
        self._needed.add(value.number)
        return Atom(value.number, self._table.shape_of(value.dimensions), value.number in self._constants)


def _in(operand: Operand, names: Mapping[int, int]) -> Operand:
    return Operand(operand.value, tuple([names[mode] for mode in operand.modes]))
