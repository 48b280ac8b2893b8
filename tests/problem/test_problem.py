"""The canonical form of a problem. Strides are in bytes, and every element has eight."""

from tensorops.base.dtypes import FLOAT64
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.problem.problem import make_problem
from tensorops.scalar.formula import NO_EPILOGUE, Apply, Constant, Factor, Load, Product, Reduce, Scale, Total
from tensorops.scalar.operators import BinaryOperator

ADD, MUL = BinaryOperator.ADD, BinaryOperator.MUL
ONE_FACTOR = Product((Factor(0),)).node
TWO_FACTORS = Product((Factor(0), Factor(1))).node


def problem_for(expression, formula=ONE_FACTOR, **extents):
    """The problem of an expression on packed tensors."""
    *inputs, output = (
        (list(map(ord, term)), packed_layout([extents[label] for label in term], FLOAT64, HOST))
        for term in expression.replace("->", ",").split(",")
    )
    return make_problem({ord(label): extent for label, extent in extents.items()}, inputs, output, formula, FLOAT64)


def strides_of(problem):
    return [access.strides for access in problem.tensors]


def test_kept_modes_come_first_in_the_order_of_the_output():
    problem = problem_for("ij,jk->ki", TWO_FACTORS, i=2, j=3, k=5)
    assert (problem.extents, problem.kept) == ((5, 2, 3), 2)
    assert strides_of(problem) == [(0, 24, 8), (8, 0, 40), (16, 8, 0)]
    assert problem.flops == 60


def test_unit_extents_are_dropped():
    problem = problem_for("iuj->jui", i=2, u=1, j=3)
    assert (problem.extents, problem.kept) == ((3, 2), 2)
    assert strides_of(problem) == [(8, 24), (16, 8)]


def test_an_axis_of_extent_one_broadcasts():
    row, matrix = Layout((1, 3), (24, 8), FLOAT64, HOST), packed_layout((2, 3), FLOAT64, HOST)
    problem = make_problem({0: 2, 1: 3}, [((0, 1), row)], ((0, 1), matrix), ONE_FACTOR, FLOAT64)
    assert problem.extents == (2, 3)
    assert strides_of(problem) == [(0, 8), (24, 8)]


def test_a_repeated_mode_becomes_a_diagonal_stride():
    diagonal, trace = problem_for("ii->i", i=4), problem_for("ii->", i=4)
    assert (diagonal.extents, diagonal.kept, strides_of(diagonal)) == ((4,), 1, [(40,), (8,)])
    assert (trace.extents, trace.kept, strides_of(trace)) == ((4,), 0, [(40,), (0,)])


def test_modes_that_every_tensor_steps_through_as_one_are_fused():
    problem = problem_for("abjk,jkc->abc", TWO_FACTORS, a=2, b=3, j=4, k=5, c=7)
    assert (problem.extents, problem.kept) == ((6, 7, 20), 2)
    assert strides_of(problem) == [(160, 0, 8), (0, 8, 56), (56, 8, 0)]


def test_modes_stay_apart_if_one_tensor_orders_them_differently():
    problem = problem_for("jk,kj->", TWO_FACTORS, j=4, k=5)
    assert problem.extents == (4, 5)
    assert strides_of(problem) == [(40, 8), (8, 32), (0, 0)]


def test_the_body_is_the_reduction_and_the_epilogue_is_the_rest():
    formula = Product((Factor(0), Factor(1)), addend=Factor(2)).node
    problem = problem_for("ij,j,i->i", formula, i=2, j=3)
    assert problem.body == Reduce(ADD, (Apply(MUL, (Load(0), Load(1))),))
    assert problem.epilogue == Apply(ADD, (Scale(0, (Total(),)), Scale(1, (Load(2),))))
    assert (problem.formula, problem.scalar_count) == (formula, 2)


def test_a_sum_of_one_term_is_no_reduction():
    problem = problem_for("ij->i", i=2, j=1)
    assert (problem.body, problem.epilogue) == (Scale(0, (Load(0),)), NO_EPILOGUE)


def test_a_sum_of_nothing_is_zero_and_reads_no_operand():
    problem = problem_for("ij->i", i=2, j=0)
    assert problem.formula == Scale(0, (Constant(0, FLOAT64),))
    assert (problem.extents, strides_of(problem)) == ((2,), [(0,), (8,)])
