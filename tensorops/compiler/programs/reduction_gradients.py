"""The gradients of the reductions that are not ordinary sums, and of the steps of a semiring."""

import functools
from collections.abc import Callable, Collection
from typing import Any, cast

import numpy as np

from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError
from tensorops.ir.builder import ORDINARY, Builder, conjugations
from tensorops.ir.computation import Cut, Einsum, Operand, Value
from tensorops.scalar.composing import flattened
from tensorops.scalar.derivatives import gradient_function
from tensorops.scalar.operators import BinaryOperator
from tensorops.scalar.specialising import conversion, specialise
from tensorops.scalar.tracing import applied

_EXTREMES = BinaryOperator.MAX, BinaryOperator.MIN


class _Terms:
    """The terms that a node reduces. Whatever reads them computes them again from the operands."""

    def __init__(self, builder: Builder, node: Einsum) -> None:
        assert node.product is not None
        self._builder, self._node, self._product = builder, node, node.product
        self.dtype, self.operands = dtypes.arithmetic(node.dtype), node.operands
        self.modes = list(dict.fromkeys(mode for operand in node.operands for mode in operand.modes))

    def term(self, *elements: Any) -> Any:
        first, *others = (
            (x.conj() if conjugated else x).astype(self._node.dtype).astype(self.dtype)
            for x, conjugated in zip(elements, conjugations(self._product), strict=True)
        )
        return applied(self._product.multiply or BinaryOperator.MUL, first, *others) if others else first

    def result(self) -> Operand:
        """The node's result before any rounding to a narrower type, after which it would equal no term."""
        node = self._node
        if len(node.operands) == 1 and self._product.reduction in _EXTREMES and node.result.dtype == node.dtype:
            return node.result.operand
        factors = list(zip(node.operands, conjugations(self._product), strict=True))
        return self._builder.product(factors, node.result.dimensions, node.dtype, self._product, self.dtype)

    def each(self, function: Callable[..., Any], *others: Operand) -> Operand:
        """`function` takes a term, and then the elements of the `others`."""
        count = len(self.operands)
        return self._builder.traced_map(
            lambda *x: function(self.term(*x[:count]), *x[count:]), [*self.operands, *others], self.modes, self.dtype
        )

    def reduced(self, operand: Operand, operator: BinaryOperator = BinaryOperator.ADD) -> Operand:
        like = ORDINARY._replace(reduction=operator)
        return self._builder.product([(operand, False)], self._node.result.dimensions, self.dtype, like)


class ReductionGradients:
    """Where several terms reach a maximum or a minimum, they share its gradient evenly.

    In a network, a term is a choice of all the summed indices. So each step weighs its own ties by how many choices of
    the earlier steps lie behind them, and the gradient does not depend on the path. Those counts can be astronomical,
    so their logarithms are kept.
    """

    def __init__(self, builder: Builder, inner: Collection[Value]) -> None:
        """`inner` holds the intermediates of the networks that the builder has split."""
        self._builder, self._log_counts = builder, dict[Value, Operand]()
        for node in list(builder.nodes):
            is_extreme = isinstance(node, Einsum) and node.product and node.product.reduction in _EXTREMES
            if isinstance(node, Einsum) and is_extreme and node.result in inner and dtypes.is_inexact(node.dtype):
                self._log_counts[node.result] = self._log_count(_Terms(builder, node))

    def gradient(self, node: Einsum, position: int, gradient: Operand) -> Operand | None:
        """The gradient of one operand, before the sum over the modes that it lacks."""
        terms = _Terms(self._builder, node)
        term, read = flattened(specialise(terms.term, [operand.value.dtype for operand in node.operands]))
        if position not in read or (found := gradient_function(term, read.index(position))) is None:
            return None
        operands = (*[node.operands[n] for n in read], self._of_terms(node, terms, gradient))
        return self._builder.map(found[0], [operands[n] for n in found[1]], terms.modes)

    def _of_terms(self, node: Einsum, terms: _Terms, gradient: Operand) -> Operand:
        assert node.product is not None
        reduction = node.product.reduction
        if reduction is BinaryOperator.ADD or not (node.reduced_modes or self._counts_of(terms)):
            return terms.each(lambda _, g: g, gradient)
        if reduction is BinaryOperator.LOGADDEXP:  # A large total is too coarse to make the weights add up to 1.
            weights = terms.reduced(terms.each(_weight, terms.result()))
            shares = self._builder.traced_map(
                lambda g, w: g / np.where(w == 0, 1, w), [gradient, weights], weights.modes, terms.dtype
            )
            return terms.each(lambda x, total, g: g * _weight(x, total), terms.result(), shares)
        if reduction not in _EXTREMES:
            raise InvalidTypeError("a reduction by a function of your own has no gradient; use a named one")
        if counts := self._counts_of(terms):
            return terms.each(_share, terms.result(), gradient, self._log_count(terms), *counts)
        ties = terms.reduced(terms.each(_wins, terms.result()))
        return terms.each(lambda x, best, g, n: g * _wins(x, best) / n, terms.result(), gradient, ties)

    def _counts_of(self, terms: _Terms) -> list[Operand]:
        """The logarithms of the operands' counts, for those that are earlier steps."""
        known = [
            (value, modes, self._log_counts[value]) for value, modes in terms.operands if value in self._log_counts
        ]
        return [
            Operand(count.value, tuple([modes[value.dimensions.index(mode)] for mode in count.modes]))
            for value, modes, count in known
        ]

    def _log_count(self, terms: _Terms) -> Operand:
        if counts := self._counts_of(terms):
            behind = terms.each(lambda x, best, *n: np.where(_wins(x, best), sum(n), -np.inf), terms.result(), *counts)
            return terms.reduced(behind, BinaryOperator.LOGADDEXP)
        ties = terms.reduced(terms.each(_wins, terms.result()))
        return self._builder.traced_map(np.log, [ties], ties.modes, terms.dtype)


def _wins(term: Any, best: Any) -> Any:
    return (term == best) | (term != term)


def _share(term: Any, best: Any, gradient: Any, log_count: Any, *log_counts: Any) -> Any:
    return gradient * np.exp(np.where(_wins(term, best), sum(log_counts) - log_count, -np.inf))


def _weight(term: Any, total: Any) -> Any:
    """If every term is impossible, none gets a gradient. Their difference from the total would be NaN."""
    return np.exp(term - np.where(total == -np.inf, 0, total))


def multiplied_in_halves(builder: Builder, node: Einsum) -> Operand:
    """A reduction by multiplication, as a tree of elementwise products.

    The ordinary rules then give its derivatives of any order, with no division by a factor that may be zero.
    """
    terms = _Terms(builder, node)

    def part(whole: Operand, mode: int, start: int, own: int | None) -> Operand:
        cuts = [Cut(m, start, int(own is not None), own) if m == mode else Cut(m, 0, 1, m) for m in whole.modes]
        return builder.window(whole, cuts, [cut.part for cut in cuts if cut.part is not None])

    def times(one: Operand, other: Operand) -> Operand:
        return builder.traced_map(np.multiply, [one, other], one.modes, terms.dtype)

    product = terms.each(lambda x: x)
    for reduced in node.reduced_modes:
        mode, odd_ones = cast(int | None, reduced), []
        while mode is not None:
            half, is_odd = divmod(builder.table.extents[mode], 2)
            odd_ones += [part(product, mode, 2 * half, None)] if is_odd else []
            own = builder.table.unique(half) if half > 1 else None
            product, mode = times(part(product, mode, 0, own), part(product, mode, half, own)), own
        product = functools.reduce(times, odd_ones, product)
    return builder.map(conversion(terms.dtype, node.result.dtype), [product], node.result.dimensions)
