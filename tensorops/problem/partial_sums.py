"""Combining the partial results of a reduction that was split: among thread blocks, into slices, or among workers."""

from dataclasses import replace

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.problem.problem import Access, Problem, canonical
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Formula, Load, Reduce

_LONGEST_PLAIN_SUM = 64
"""Sums of more partial results than this accumulate in float64."""


def combining(reduce: Reduce, epilogue: Formula) -> tuple[Formula, list[int]]:
    """The formula that reduces the partial results in operand 0, and then applies the `epilogue`.

    Its further operands are those that the epilogue reads. Their former positions are returned too.
    """
    others = tree.loaded(epilogue)
    epilogue = tree.renumbered(epilogue, {old: new for new, old in enumerate(others, start=1)})
    return tree.with_epilogue(replace(reduce, arguments=(Load(0),), extents=()), epilogue), others


def accumulating(reduce: Reduce, total: int) -> Formula:
    """The epilogue that adds one more partial result to a running total, which is the operand at that position."""
    return tree.with_addend(tree.SCALING, Load(total), reduce.operator)


def total_dtype(reduce: Reduce, dtype: DType, count: float) -> DType:
    """The type of a running total of `count` partial results."""
    widens = count > _LONGEST_PLAIN_SUM and dtypes.is_inexact(dtype) and not reduce.multiply
    return dtypes.promote([dtype, dtypes.FLOAT64]) if widens else dtype


def finishing_problem(problem: Problem, partial: Access, count: int = 1) -> Problem:
    """What is left of a problem once its body is known, as `count` partial results that lie one after another."""
    assert isinstance(problem.body, Reduce)
    (formula, others), kept = combining(problem.body, problem.epilogue), problem.kept
    partials = partial._replace(strides=(*partial.strides[:kept], problem.nbytes(partial)))
    rest = [*(problem.inputs[position] for position in others), problem.output]
    *inputs, output = (access._replace(strides=(*access.strides[:kept], 0)) for access in rest)
    return canonical((*problem.extents[:kept], count), kept, (partials, *inputs), output, formula, partial.dtype)
