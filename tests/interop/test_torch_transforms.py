"""Under each of PyTorch's transforms and tracers, a call gives the right value or raises."""

from functools import partial

import numpy as np
import pytest

import tensorops as to
from tests.support.transformed_calls import CALLS

torch = pytest.importorskip("torch")
forward_ad, func = torch.autograd.forward_ad, torch.func
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
assert_close = torch.testing.assert_close
compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def x(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.randn(3, 3, dtype=torch.float64, device=request.param)


def tensors(name, device, is_complex=False, seed=0):
    return tuple(torch.tensor(one, device=device) for one in CALLS[name].inputs(is_complex, seed))


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().abs().sum()


def gradient(function, *inputs):
    inputs = [a.clone().requires_grad_() for a in inputs]
    return torch.autograd.grad(loss_of(function)(*inputs), inputs)


def dual(function, *inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*[forward_ad.make_dual(a, a.cos()) for a in inputs])).tangent


def batched(function, first, *others):
    return func.vmap(function, (-1, *[None] * len(others)))(torch.stack([first, first.cos()], -1), *others)


def each(function, *inputs):
    return func.vmap(func.grad(loss_of(function)))(*[torch.stack([a, 2 * a]) for a in inputs])


TRANSFORMS = {
    "gradient": gradient,
    "dual": dual,
    "vmap": batched,
    "gradients of a batch": each,
    "hessian": lambda function, *inputs: func.hessian(loss_of(function))(*inputs),
}
RARER_TRANSFORMS = {
    "forward over forward": lambda function, *inputs: func.jacfwd(func.jacfwd(function, 1))(*inputs),
    "third order": lambda function, *inputs: func.jacrev(func.hessian(loss_of(function)), 1)(*inputs),
    "gradient of vmap": lambda function, *inputs: gradient(partial(batched, function), *inputs),
    "dual of a gradient": lambda function, *inputs: dual(lambda *a: gradient(function, *a)[0], *inputs),
    "vectorised": lambda function, *inputs: torch.autograd.functional.jacobian(function, inputs, vectorize=True),
    "functionalize": lambda function, *inputs: func.functionalize(function)(*inputs),
    "linearize": lambda function, *inputs: func.linearize(function, *inputs)[1](*inputs),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_under_each_transform(x, name):
    _, ours, theirs, _ = CALLS[name]
    for key, transform in TRANSFORMS.items():
        if (name, key) != ("scatter", "vmap"):  # In PyTorch, a tensor that is no batch cannot be written with one.
            assert_close(
                transform(ours, *tensors(name, x.device)), transform(partial(theirs, torch), *tensors(name, x.device))
            )


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call.takes_complex])
def test_complex_values_follow_pytorchs_convention(x, name):
    inputs = tensors(name, x.device, is_complex=True)
    for transform in (gradient, dual):
        assert_close(transform(CALLS[name].ours, *inputs), transform(partial(CALLS[name].theirs, torch), *inputs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("key", RARER_TRANSFORMS)
@pytest.mark.parametrize("name", ["einsum", "map"])
def test_transforms_compose(name, key):
    inputs, transform = tensors(name, "cpu"), RARER_TRANSFORMS[key]
    assert_close(transform(CALLS[name].ours, *inputs), transform(partial(CALLS[name].theirs, torch), *inputs))


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_traced_whole(x, name):
    (_, ours, theirs, _), inputs, others = CALLS[name], tensors(name, x.device), tensors(name, x.device, seed=1)
    assert_close(gradient(compiled(ours), *inputs), gradient(partial(theirs, torch), *inputs))
    assert_close(make_fx(ours)(*others)(*inputs), theirs(torch, *inputs))
    result = ours(*[a.to("meta") for a in inputs])
    assert (result.shape, result.dtype, result.is_meta) == (theirs(torch, *inputs).shape, torch.float64, True)


def square(a):
    return to.einsum("ij,jk->ik", a, a)


class Square(torch.nn.Module):
    def forward(self, a):
        return square(a)


def test_an_exported_module_is_transformed(x):
    exported = torch.export.export(Square(), (x,)).module()
    for transform in TRANSFORMS.values():
        assert_close(transform(exported, x), transform(lambda a: a @ a, x))


@pytest.mark.parametrize("key", ["dual", "vmap", "gradients of a batch"])
def test_a_transform_inside_compiled_code(x, key):
    assert_close(compiled(lambda a: TRANSFORMS[key](square, a))(x), TRANSFORMS[key](lambda a: a @ a, x))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_a_call_whose_plan_is_cached(x, mode, pre_dispatch):
    def function(a):
        return to.reduce("ij->j", square(a), op="max", alpha=a[0, 0])

    function(x)
    traced = make_fx(function, tracing_mode=mode, pre_dispatch=pre_dispatch)(x.cos())
    assert_close(traced(x), x[0, 0] * (x @ x).amax(0))


def test_a_backward_pass_is_traced_and_batched_on_its_own(x):
    result = to.einsum("ij,jj->ij", a := x.clone().requires_grad_(), a)

    def backward(weights, *, result=result):
        return torch.autograd.grad(result, a, weights, retain_graph=True)[0]

    expected = backward(x, result=a * a.diagonal())
    assert_close(make_fx(partial(backward, result=result))(x.cos())(x), expected)
    assert_close(func.vmap(backward)(torch.stack([x, 2 * x]))[1], 2 * expected)
    assert_close(dual(backward, x), backward(x.cos()))


def test_operations_are_transformed_even_after_they_close(x):
    contraction = to.Contraction("ij,jk,kl", x, x.cos(), x, constants=1, out=x.T)
    mapping = to.Map("ij,i->ij", lambda a, n, s: a * a * n + s, x, to.Coordinate(3), 0.5)
    others = to.Permutation("ij->ji", x), to.ElementwiseBinary("ij,ij", x, x, op_ac="mul"), to.Reduction("ij->j", x)
    program = to.Program(lambda a, s, w: s * a @ w, x, 0.5, x.sin(), constants=2)

    def ours(a):
        b = mapping.execute(contraction.execute(a, a), to.Coordinate(3), 2)
        return others[2].execute(others[1].execute(others[0].execute(b), program.execute(a, 3), 2))

    def theirs(a):
        b = (a @ x.cos() @ a) ** 2 * torch.arange(3, device=x.device)[:, None] + 2
        return (6 * b.T * (a @ x.sin())).sum(0)

    for transform in (gradient, dual, batched):
        assert_close(transform(ours, x), transform(theirs, x))
    assert_close(gradient(compiled(ours), x), gradient(theirs, x))
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but the operation is for \(3, 3\)"):
        batched(others[0].execute, x[:, :2])
    loss = loss_of(ours)(a := x.clone().requires_grad_())
    for operation in (contraction, mapping, program, *others):
        operation.close()
    assert_close(torch.autograd.grad(loss, a), gradient(theirs, x))
    with pytest.raises(RuntimeError, match="closed"):
        others[0].execute(a)


@pytest.mark.parametrize("extent", [0, 1])
def test_a_batch_of_one_or_none_and_empty_operands(extent):
    batch = torch.ones(extent, 2, 2, dtype=torch.float64)
    assert_close(func.vmap(func.grad(lambda a: square(a).sum()))(batch), 4 * batch)
    empty = torch.ones(2, 0, dtype=torch.float64)
    assert_close(
        func.grad(lambda a, c: to.reduce("ij->i", a, beta=2, c=c).sum(), (0, 1))(empty, batch.sum((0, 1))),
        (empty, torch.full((2,), 2.0).double()),
    )


def test_a_scalar_of_zero_gets_its_gradient_and_still_hides_nans(x):
    zero = torch.zeros((), dtype=x.dtype, requires_grad=True)
    assert_close(torch.autograd.grad(to.contract("ij,ij", x, x, alpha=zero), zero)[0], (x * x).sum().cpu())
    assert_close(to.contract("ij->ij", x, beta=zero, c=x * torch.nan), x)


def test_compiled_code_saves_only_what_its_gradients_read(x):
    def saved_by(function):
        saved, a = [], x.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape) or one, lambda one: one):
            compiled(function)(a, x[0].clone()).sum().backward()
        return saved

    assert saved_by(lambda a, b: to.einsum("ij,j->i", a, b)) == [(3,)]
    assert saved_by(lambda a, b: to.map("ij,j->ij", lambda p, q: np.sin(p) + q, a, b)) == [(3, 3)]
    assert saved_by(lambda a, b: to.reduce("ij->j", a, beta=1, c=b)) == []


def test_flops_are_counted_as_pytorch_counts_them(x):
    from torch.utils.flop_counter import FlopCounterMode

    def flops(function):
        with FlopCounterMode(display=False) as counter:
            gradient(function, x[:2], x)
        return counter.get_total_flops()

    assert flops(partial(to.einsum, "ij,jk")) == flops(to.compile(lambda a, b: a @ b)) == flops(torch.matmul) == 108


@pytest.mark.parametrize("name", ["scalars", "map"])
def test_pytorchs_own_checks(x, name):
    inputs = [a.requires_grad_() for a in tensors(name, x.device, is_complex=True)]
    checks = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}
    assert torch.autograd.gradcheck(CALLS[name].ours, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(CALLS[name].ours, inputs, check_fwd_over_rev=True, **checks)
    graph = make_fx(CALLS[name].ours)(*inputs).graph
    node = next(node for node in graph.nodes if "tensorops" in str(node.target))
    assert set(torch.library.opcheck(node.target, (inputs, *node.args[1:])).values()) == {"SUCCESS"}


def test_a_tangent_is_refused_inside_a_list(x):
    with pytest.raises(to.TensorOpsError, match="forward-mode"):
        dual(lambda a: to.contract("i->", [a[0, 0], a[0, 1]]), x)


UNTRACEABLE = {
    "out": lambda a: to.einsum("ij,jk", a, a, out=torch.empty_like(a)),
    "order": lambda a: to.einsum("ij,jk", a, a, order="F"),
    "bind": lambda a: to.Permutation("ij->ji", a).bind(a)(),
    "fill": lambda a: to.fill.constant(torch.empty_like(a), 2),
    "compare": lambda a: to.compare.bit_equal(a, a),
    "masked_set": lambda a: to.indexing.masked_set("j,i->ij", a[0], [True] * 3, out=torch.zeros_like(a)),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_no_tracer_records_an_empty_result(x, name):
    UNTRACEABLE[name](x)  # A plan that is already cached must be refused too.
    for pre_dispatch in (False, True):
        with pytest.raises(to.TensorOpsError, match=r"cannot follow|order="):
            make_fx(UNTRACEABLE[name], pre_dispatch=pre_dispatch)(x)


@pytest.mark.parametrize("name", ["einsum", "map", "program", "svd"])
def test_the_old_tracer_is_refused(x, name):
    with pytest.raises(to.TensorOpsError, match=r"torch\.jit\.trace"):
        torch.jit.trace(CALLS[name].ours, tensors(name, x.device))


def test_a_bound_call_that_writes_out_is_not_traced(x):
    step = to.Permutation("ij->ji", x).bind(x, out=torch.empty_like(x))
    with pytest.raises(to.TensorOpsError, match="make_fx"):
        make_fx(lambda a: a + step())(x)


def test_operands_that_a_transform_does_not_wrap(x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(square(x), torch._subclasses.FakeTensor)
    assert_close(func.grad(lambda a: (a * square(x)).sum())(x), x @ x)
    assert_close(func.jvp(lambda a: a * to.linalg.inv("ij->ji", x), (x,), (x,))[1], x * x.inverse())


@pytest.mark.parametrize("call", [square, lambda a: to.tensordot(a, a, 1), lambda a: to.permute("ij->ji", a)])
def test_a_proxy_is_named(call):
    with pytest.raises(TypeError, match=r"operand 0 is a torch\.fx Proxy.*torch\.export"):
        torch.fx.symbolic_trace(call)


def test_modes_that_only_watch_change_nothing(x):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
    from torch.utils.flop_counter import FlopCounterMode

    expected = gradient(lambda a: a @ a, x)
    for mode in (FlopCounterMode(display=False), torch.device(x.device)):
        with mode:
            assert_close(gradient(square, x), expected)
            assert_close(to.permute("ij->ji", x, out=torch.empty_like(x)), x.T)
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for keywords in ({}, {"context_fn": selective}):
        assert_close(gradient(partial(checkpoint, square, use_reentrant=False, **keywords), x), expected)
