"""A contraction of two operands, seen as a batch of matrix products."""

from dataclasses import replace
from typing import NamedTuple

from tensorops.base.layout import packed_strides
from tensorops.problem.problem import Access, Problem
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.operators import UnaryOperator

_PAIR = Product((Factor(0), Factor(1))).node


class Pairing(NamedTuple):
    """result[rows, columns] = sum over inner of left[rows, inner] * right[inner, columns], for each batch index."""

    left: int
    right: int
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    inner: tuple[int, ...]
    batch: tuple[int, ...]

    def transposed(self) -> "Pairing":
        return Pairing(self.right, self.left, self.columns, self.rows, self.inner, self.batch)


def pairing_of(problem: Problem) -> Pairing | None:
    """Return None unless the problem sums a product of two operands, perhaps conjugated, over modes that both have."""
    product = problem.product
    if not product or len(product.factors) != 2 or not problem.reduced_modes:
        return None
    if any(factor.operator not in (UnaryOperator.IDENTITY, UnaryOperator.CONJ) for factor in product.factors):
        return None
    return pair_modes(problem, 0, 1)


def pair_modes(problem: Problem, first: int, second: int) -> Pairing | None:
    """Group the modes by which of two operands have them. Return None unless both have every reduced mode."""
    left, right = problem.inputs[first].strides, problem.inputs[second].strides
    if not all(left[mode] and right[mode] for mode in problem.reduced_modes):
        return None
    rows = tuple(mode for mode in problem.kept_modes if left[mode] and not right[mode])
    columns = tuple(mode for mode in problem.kept_modes if right[mode] and not left[mode])
    batch = tuple(mode for mode in problem.kept_modes if mode not in rows and mode not in columns)
    return Pairing(first, second, rows, columns, tuple(problem.reduced_modes), batch)


def in_pairs(problem: Problem) -> list[Problem]:
    """Split a product of several factors into pairwise problems, from left to right, with packed intermediates."""
    product = problem.product
    assert product is not None
    tensors = [problem.inputs[factor.operand] for factor in product.factors]
    steps, left = [], tensors[0]
    for number, right in enumerate(tensors[1:], start=2):
        spanned = list(dict.fromkeys(left.modes + right.modes))
        kept = [m for m in spanned if any(later.strides[m] for later in (*tensors[number:], problem.output))]
        result = Access(problem.dtype, packed_strides(problem.extents, problem.dtype.itemsize, kept))
        extents = tuple(extent if mode in spanned else 1 for mode, extent in enumerate(problem.extents))
        steps.append(replace(problem, extents=extents, inputs=(left, right), output=result).with_formula(_PAIR))
        left = result
    return steps
