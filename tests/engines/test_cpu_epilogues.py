"""The CPU's matmul and einsum methods take any problem whose body is a sum of products, whatever its epilogue."""

import numpy as np
import pytest

from tensorops.base.layout import packed_layout
from tensorops.base.options import Options
from tensorops.engines import cpu
from tensorops.engines.decision import Request
from tensorops.problem.problem import make_problem
from tensorops.runtime.device import get_device
from tensorops.scalar.formula import Apply, Load, Reduce, Scale
from tensorops.scalar.operators import BinaryOperator, UnaryOperator

EXTENTS = {"i": 70, "j": 50, "k": 300}
rng = np.random.default_rng(0)
A, B, C = (rng.integers(-3, 4, shape).astype(float) for shape in [(70, 300), (300, 50), (70, 50)])
BIAS = np.arange(50.0)


def total(first=0, second=1, reduction=BinaryOperator.ADD):
    return Reduce(reduction, (Apply(BinaryOperator.MUL, (Load(first), Load(second))),))


def plus(node, operand):
    return Apply(BinaryOperator.ADD, (node, Load(operand)))


# The operands by their modes, the formula, and the result for a scalar of 2. An operand of None is the output itself.
CASES = {
    "none": ({"ik": A, "kj": B}, total(), A @ B),
    "function": ({"ik": A, "kj": B}, Apply(UnaryOperator.ABS, (total(),)), abs(A @ B)),
    "bias first": ({"j": BIAS, "kj": B, "ik": A}, plus(total(2, 1), 0), A @ B + BIAS),
    "reads the output": ({"ik": A, "kj": B, "ij": None}, Scale(0, (plus(total(), 2),)), 2 * (A @ B + C)),
    "other type": ({"ik": A, "kj": B, "ij": C}, Apply(BinaryOperator.GT, (total(), Load(2))), A @ B > C),
    "square": ({"ik": A, "j": BIAS}, plus(total(0, 0), 1), (A * A).sum(axis=1)[:, None] + BIAS),
}


def problem_for(operands, formula, out):
    tensors = [(modes, out if array is None else array) for modes, array in (*operands.items(), ("ij", out))]
    layouts = [(modes, packed_layout(array.shape, array.dtype, "cpu")) for modes, array in tensors]
    return make_problem(EXTENTS, layouts[:-1], layouts[-1], formula, A.dtype), [x.ctypes.data for _, x in tensors]


@pytest.mark.parametrize("name", CASES)
def test_every_method_applies_the_epilogue_once(name, monkeypatch):
    monkeypatch.setattr(cpu, "FOOTPRINTS", (2**28, 2**15, 2**13))
    monkeypatch.setattr(get_device("cpu"), "threads", 3)
    operands, formula, expected = CASES[name]
    out, request = np.empty_like(expected), Request(get_device("cpu"), Options(), 2**30)
    problem, pointers = problem_for(operands, formula, out)
    decisions = cpu.candidates(problem, request)
    assert {decision.family for decision in decisions} == {"matmul", "einsum", "ufuncs"}
    for decision in decisions:
        executable, out[...] = cpu.build(problem, decision, request), C
        workspace = np.empty(executable.workspace_bytes, np.uint8)
        executable.launcher(pointers, (2,), workspace.ctypes.data, 0)()
        np.testing.assert_array_equal(out, expected, decision.name)


def test_another_reduction_of_products_is_left_to_the_ufuncs():
    problem, _ = problem_for({"ik": A, "kj": B}, Scale(0, (total(reduction=BinaryOperator.MAX),)), C)
    decisions = cpu.candidates(problem, Request(get_device("cpu"), Options(), 2**30))
    assert {decision.family for decision in decisions} == {"ufuncs"}
