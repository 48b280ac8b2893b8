import numpy as np
import pytest

from tensorops.base.dtypes import FLOAT64
from tensorops.ir.interpreter import evaluate
from tensorops.problem import partial_sums
from tensorops.problem.problem import Access
from tensorops.scalar.formula import Factor, Load, Product, Reduce, with_epilogue
from tensorops.scalar.operators import BinaryOperator
from tests.problem.test_problem import problem_for, strides_of

SUM = Reduce(BinaryOperator.ADD, (Load(0),))
MAX_PLUS = Reduce(BinaryOperator.MAX, (Load(0),), -np.inf, BinaryOperator.ADD)
WITH_ADDEND = Product((Factor(0), Factor(1)), addend=Factor(2)).node


def test_the_epilogue_is_applied_once_to_the_sum_of_the_parts():
    problem = problem_for("ij,j,i->i", WITH_ADDEND, i=2, j=30)
    formula, others = partial_sums.combining(problem.body, problem.epilogue)
    parts, addend = np.array([[1.0, 2, 3], [4, 5, 6]]), np.array([[1.0], [2]])
    coordinates = dict(enumerate(np.indices(parts.shape, sparse=True)))
    assert others == [2]
    assert evaluate(formula, [parts, addend], FLOAT64, (2, 100), coordinates, kept=1).tolist() == [[112], [230]]


def test_the_finishing_problem_reads_the_parts_and_the_addend():
    problem = problem_for("ij,j,i->i", WITH_ADDEND, i=2, j=30)
    finishing = partial_sums.finishing_problem(problem, Access(FLOAT64, (8, 0)), count=3)
    assert (finishing.extents, finishing.kept) == ((2, 3), 1)
    assert strides_of(finishing) == [(8, 16), (8, 0), (8, 0)]
    assert finishing.formula == Product((Factor(0),), addend=Factor(1)).node


@pytest.mark.parametrize(("reduce", "expected"), [(SUM, [4, 7]), (MAX_PLUS, [3, 5])], ids=["sum", "max-plus"])
def test_a_part_joins_the_running_total_by_the_addition_of_its_semiring(reduce, expected):
    formula = with_epilogue(Load(0), partial_sums.accumulating(reduce, 1))
    assert evaluate(formula, [np.array([1.0, 5]), np.array([3.0, 2])], FLOAT64, (1, 1)).tolist() == expected


@pytest.mark.parametrize(
    ("reduce", "dtype", "count", "expected"),
    [
        (SUM, "float32", 64, "float32"),
        (SUM, "float32", 65, "float64"),
        (SUM, "complex64", 65, "complex128"),
        (SUM, "int32", 65, "int32"),
        (MAX_PLUS, "float32", 65, "float32"),
    ],
)
def test_only_long_ordinary_sums_of_floats_are_widened(reduce, dtype, count, expected):
    assert partial_sums.total_dtype(reduce, np.dtype(dtype), count) == expected
