"""After each pass, the interpreter gives the same values on seeded random computations."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler import pipeline
from tensorops.compiler.differentiate import differentiate
from tensorops.compiler.fuse import fuse
from tensorops.compiler.memory import Job, place_jobs
from tensorops.compiler.order import order
from tensorops.compiler.schedule import Storage
from tensorops.compiler.simplify import simplify
from tensorops.ir.computation import BROADCAST, Einsum
from tensorops.ir.interpreter import interpret, run_with_numpy
from tensorops.paths.slicing import Slicing
from tensorops.runtime.arrays import layout_of
from tests.support import cases
from tests.support.schedules import schedule_of
from tests.support.verifier import verify_placement, verify_schedule


def random_network(rng, dtype):
    """An expression and its operands, with diagonals, broadcast axes, scalars and modes that one operand has alone."""
    extents = dict(zip("abcdef", rng.integers(1, 4, 6).tolist(), strict=True))
    terms = ["".join(rng.choice(list(extents), rng.integers(0, 4))) for _ in range(rng.integers(1, 6))]
    output = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.4)
    shapes = [
        [1 if term.count(label) == 1 and rng.random() < 0.1 else extents[label] for label in term] for term in terms
    ]
    return f"{','.join(terms)}->{output}", [np.asarray(cases.values(rng, shape, dtype)) for shape in shapes]


def values_of(computation, target, inputs, scalars):
    return interpret(computation, inputs, partial(run_with_numpy, target.extents, scalars))


def stages(operation, addend=None, wanted=()):
    """The computation as it is built, and after each pass up to `order`; and the target."""
    signature = operation._spec.signature._replace(wanted=wanted)
    if addend is not None:
        signature = signature._replace(inputs=(*signature.inputs, layout_of(addend, 0)))
    built, target = operation._plans.computation_for(signature)
    simplified = simplify(built)
    tree = pipeline.tree_of(simplified, target, operation._plans.path)
    return [built, simplified, order(simplified, target, tree, Slicing(tree.network), ())], target


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("seed", range(60))
def test_a_contraction_keeps_its_values(seed):
    rng, dtype = np.random.default_rng(seed), ["float64", "complex128", "int32"][seed % 3]
    expr, operands = random_network(rng, dtype)
    conj = [position for position in range(len(operands)) if rng.random() < 0.3]
    product = np.einsum(expr, *(x.conj() if n in conj else x for n, x in enumerate(operands)))
    c = np.asarray(cases.values(rng, product.shape, dtype))
    computations, target = stages(to.Contraction(expr, *operands, conj=conj), c)
    for computation in (*computations, fused := fuse(computations[-1])):
        np.testing.assert_allclose(values_of(computation, target, [*operands, c], (2, -3))[0], 2 * product - 3 * c)
    assert all(isinstance(node, Einsum) for node in fused.nodes)
    assert max(len(node.operands) for node in computations[-1].nodes) <= 2


@pytest.mark.parametrize("seed", range(20))
def test_a_semiring_keeps_its_values(seed):
    expr, operands = random_network(np.random.default_rng(seed), "float64")
    operation = to.Contraction(expr, *operands, semiring=["max_plus", "log", ("max", np.minimum, -np.inf)][seed % 3])
    computations, target = stages(operation)
    for computation in (*computations, fuse(computations[-1])):
        np.testing.assert_allclose(values_of(computation, target, operands, (1,))[0], operation.execute(*operands))


@pytest.mark.parametrize("seed", range(30))
def test_a_map_keeps_its_values(seed):
    def product(first, *others):
        for other in others:
            first = other * first.conj()
        return first

    expr, operands = random_network(np.random.default_rng(seed), "complex128")
    function = product if seed % 3 else lambda *elements: np.sin(sum(elements))
    computations, target = stages(operation := to.Map(expr, function, *operands, reduce="add"))
    for computation in (*computations, fuse(computations[-1])):
        np.testing.assert_allclose(values_of(computation, target, operands, ())[0], operation.execute(*operands))


@pytest.mark.parametrize("seed", range(60))
def test_gradients_are_the_adjoint_of_the_contraction(seed):
    """A contraction is linear in each operand, so <gradient of the operand, operand> is <given gradient, result>."""
    rng = np.random.default_rng(seed)
    expr, operands = random_network(rng, ["float64", "complex128"][seed % 2])
    wanted = tuple(n for n in range(len(operands)) if n == seed % len(operands) or rng.random() < 0.5)
    (*_, ordered), target = stages(to.Contraction(expr, *operands), wanted=wanted)
    result = 2 * np.einsum(expr, *operands)
    given = np.asarray(cases.values(rng, result.shape, result.dtype))
    backward = differentiate(ordered, target.extents, wanted, checkpoint_levels=seed % 3, sliced=seed % 5 == 0)
    for computation in (backward, fuse(backward)):
        gradients = values_of(computation, target, [*operands, given], (2,))
        for position, value, gradient in zip(wanted, computation.outputs, gradients, strict=True):
            modes = ordered.inputs[position].dimensions
            labels = [50 if mode == BROADCAST else mode for mode in modes]
            paired = np.einsum(gradient.conj(), value.dimensions, operands[position], labels, [])
            np.testing.assert_allclose(paired, np.vdot(given, result), atol=1e-11)


def test_a_computation_is_the_same_for_other_labels_and_extents():
    first = to.Contraction("ij,jk,kl->li", np.ones((2, 3)), np.ones((3, 4)), np.ones((4, 5)))
    second = to.Contraction("xa,aZ,Zb->bx", np.ones((9, 8)), np.ones((8, 7), order="F"), np.ones((7, 6)))
    assert len({first._spec.computation(), second._spec.computation()}) == 1


A, B = np.random.default_rng(0).random((2, 40, 40))


@pytest.mark.parametrize("function", [lambda x, y: x * y, lambda x, y: y * x.conj(), np.multiply, "mul"])
@pytest.mark.parametrize("dtypes", [("float64", "float64"), ("float32", "complex64"), ("float16", "float16")], ids=str)
def test_a_product_spelt_as_a_map_is_the_same_problem_as_the_contraction(function, dtypes):
    a, b = A.astype(dtypes[0]), B.astype(dtypes[1])
    (mapped,) = schedule_of(to.Map("ij,jk->ik", function, a, b, reduce="add")).steps
    (contracted,) = schedule_of(to.Contraction("ij,jk->ik", a, b)).steps
    assert mapped.problem == contracted.problem


def test_a_map_of_three_factors_takes_a_path_and_a_plan_file_may_keep_it_in_one_step(backend, tmp_path):
    a, b, file = backend.put(A), backend.put(B), tmp_path / "plan.json"
    with to.Map("ij,jk,kl->il", lambda x, y, z: x * y * z, a, b, a, reduce="add") as operation:
        assert operation.explain().flops == 2 * 2 * 40**3
        np.testing.assert_allclose(backend.get(operation.execute(a, b, a)), A @ B @ A)
        operation.save_plan(file)
        lines = [f'  "path": {[[0, 1, 2]]},' if '"path"' in line else line for line in file.read_text().splitlines()]
        file.write_text("\n".join(lines))
        operation.load_plan(file)
        assert operation.explain().path == [(0, 1, 2)]
        np.testing.assert_allclose(backend.get(operation.execute(a, b, a)), A @ B @ A)


@pytest.mark.parametrize("workspace", [0, "min", "1MiB"])
def test_a_map_of_three_factors_with_a_limited_workspace_has_no_intermediates_and_keeps_its_order(workspace):
    def product(x, y, z):
        return x * y * z

    matrix = to.TensorSpec((1000, 1000), "float64")
    with to.Map("ij,jk,kl->il", product, matrix, matrix, matrix, reduce="add", workspace=workspace) as operation:
        assert operation.explain().path == [(0, 1, 2)]
    large, small = np.full(50, 1e30, "float32"), np.full((50, 50), 1e-30, "float32")
    result = to.map("i,ij,i->j", product, large, small, large, reduce="add", workspace=workspace)
    np.testing.assert_allclose(result, 5e31, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y, z: x * y * z, 2 * np.int8(200 - 256)),
        (lambda x, y, z: z * x * y, 400),
        (lambda x, y, z: z * x * x, 20_000),
        (lambda x, y, z: z * x * y * 2, 800),
    ],
)
def test_a_map_that_is_not_quite_a_contraction_keeps_its_meaning(function, expected):
    operands = np.int8([100, 100]), np.int8([2, 2]), np.ones(2)
    assert to.map("i,i,i->", function, *operands, reduce="add") == expected


def test_the_verifier_sees_a_read_before_its_write_and_an_overlap():
    schedule = schedule_of(to.Contraction("ij,jk,kl,lm", A, A, A, A, optimize="input-order"))
    verify_schedule(schedule)
    with pytest.raises(AssertionError, match="read before it is written"):
        verify_schedule(replace(schedule, common=schedule.common[::-1]))
    with pytest.raises(AssertionError, match="never written"):
        verify_schedule(replace(schedule, common=schedule.common[:-1]))
    jobs = [Job.of(step, SimpleNamespace(workspace_bytes=0)) for step in schedule.common]
    placed, _ = place_jobs(jobs)
    verify_placement(jobs, placed)
    with pytest.raises(AssertionError, match="live buffers overlap"):
        verify_placement(jobs, {key: range(256) for key in placed if key.storage is Storage.TEMPORARY})
