"""A program's gradients through PyTorch's autograd, against finite differences and against PyTorch's own."""

import numpy as np
import pytest

import tensorops as to
from tensorops.scalar import derivatives
from tensorops.scalar.operators import BinaryOperator, UnaryOperator, UnnamedBinary, UnnamedUnary
from tensorops.scalar.tracing import applied
from tests.support.random_programs import RandomProgram

torch = pytest.importorskip("torch")
assert_close, gradcheck = torch.testing.assert_close, torch.autograd.gradcheck


@pytest.fixture
def leaf(backend):
    return lambda array: torch.tensor(np.array(array), device=backend.device, requires_grad=True)


def normal(*shapes):
    return map(np.random.default_rng(0).standard_normal, shapes)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(leaf, seed):
    program = RandomProgram(seed, smooth=True, dtypes=["float64", "complex128"][: 1 + seed % 2], most_elements=200)
    *arrays, weak, typed = program.arguments
    compiled = to.compile(program)
    checks = {"fast_mode": True, "check_forward_ad": seed % 4 == 0, "check_batched_grad": seed % 4 == 1}
    assert gradcheck(lambda *given: compiled(*given, weak, typed), list(map(leaf, arrays)), **checks)


RULES = [*derivatives._SLOPES, *derivatives._GRADIENTS, *derivatives._COMPLEX_GRADIENTS]


@pytest.mark.parametrize("operator", [one for one in RULES if one != "where"], ids=str)
def test_each_operator(operator):
    count, checked = 1 + isinstance(operator, BinaryOperator | UnnamedBinary), 0
    function = to.compile(lambda *x: to.map(",".join("i" * count) + "->i", lambda *x: applied(operator, *x), *x))
    for shift in 0, 0.3j:
        arguments = np.array([[0.3, 0.7, 0.9], [0.8, 0.4, 0.2]]) + shift + (operator == "acosh")
        try:
            function(*arguments[:count])
        except TypeError:
            continue
        inputs = [torch.tensor(one, requires_grad=True) for one in arguments[:count]]
        checked += gradcheck(function, inputs, check_forward_ad=True)
    assert checked


def test_every_operator_with_an_inexact_result_has_a_rule():
    def is_inexact(operator, count):
        try:
            return operator.checked_signature([np.dtype("f8")] * count).result.kind == "f"
        except TypeError:
            return False

    unary, binary = [*UnaryOperator, *UnnamedUnary], [*BinaryOperator, *UnnamedBinary]
    inexact = {one for count, kind in ((1, unary), (2, binary)) for one in kind if is_inexact(one, count)}
    assert sorted(inexact - set(RULES)) == []


def test_reductions_and_ties_match_pytorch(leaf):
    x = leaf([[1.0, 3.0, 3.0], [0.0, 2.0, -1.0], [0.0, 0.0, 5.0]])
    ours = to.compile(lambda x: (x.max(1), x.min(), x.prod(1), x.mean(0), to.reduce("ij->i", x, op="logaddexp")))(x)
    for one, theirs in zip(ours, (x.amax(1), x.amin(), x.prod(1), x.mean(0), x.logsumexp(1)), strict=True):
        weights = torch.rand_like(theirs)
        assert_close(torch.autograd.grad(one, x, weights, retain_graph=True), torch.autograd.grad(theirs, x, weights))


def test_second_derivatives(leaf):
    function = to.compile(lambda a, b, s: (np.tanh(s * a @ b)[1:].sum(0), to.einsum("ii->i", a @ b) ** 2))
    assert torch.autograd.gradgradcheck(lambda *x: function(*x, 0.5), list(map(leaf, normal((2, 3), (3, 2)))))


def test_constants_unused_arguments_and_results_without_gradients(leaf):
    x, unused, w = map(leaf, normal((2, 3), (4,), (3, 2)))
    with to.Program(lambda x, unused, w: (x @ w, 0.5 * (x > 0)), x, unused, w.detach(), constants=2) as op:
        product, signs = op.execute(x, unused)
    product.sum().backward()
    assert_close(x.grad, w.sum(1).expand(2, 3))
    assert (unused.grad, signs.requires_grad) == (None, False)


def test_the_backward_pass_keeps_the_memory_limit(leaf):
    def energy(x, y):
        return ((x[:, None] - y) ** 2 / (1 + (x[:, None] * y) ** 2)).sum(1) @ x

    x, y = map(leaf, normal(600, 700))
    ours = to.compile(energy, memory_limit="512KiB")(x, y)
    assert_close(torch.autograd.grad(ours, (x, y)), torch.autograd.grad(energy(x, y), (x, y)))


def attention(q, k, v):
    scores = q @ k.T
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights / weights.sum(1, keepdims=True)) @ v


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (attention, lambda q, k, v: (q @ k.T).softmax(1) @ v),
        (lambda q, k, v: (q @ k.T).min(0) @ v, lambda q, k, v: (q @ k.T).amin(0) @ v),
    ],
)
def test_a_sliced_maximum_finds_its_element_again(leaf, function, reference):
    inputs = list(map(leaf, normal((333, 50), (701, 50), (701, 3))))
    ours, theirs = to.compile(function, memory_limit="1500KiB")(*inputs).sum(), reference(*inputs).sum()
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


def test_no_gradient_goes_missing_silently(leaf):
    x = leaf(np.ones((2, 2)))
    with pytest.raises(TypeError, match="requires a gradient"):
        to.Program(lambda y: y @ x, x)
    with pytest.raises(TypeError, match="requires a gradient"):
        to.Program(lambda y, z: y @ z, x, x, constants=1)
    with pytest.raises(ValueError, match="gradient"):
        to.Program(lambda y: -y, x).execute(x, out=torch.empty_like(x))
