"""Under each of PyTorch's transforms and tracers, a call gives the right value or raises."""

from functools import partial

import numpy as np
import pytest

import tensorops as to

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
assert_close = torch.testing.assert_close
compiled = partial(torch.compile, backend="aot_eager")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def x(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.randn(3, 3, dtype=torch.float64, device=request.param)


def square(a):
    return to.einsum("ij,jk->ik", a, a)


class Square(torch.nn.Module):
    def forward(self, a):
        return square(a)


def operator(a):
    return torch.ops.tensorops.contract([a, a], '["einsum", "ij,jk->ik", {"order": "C"}]', [1])


@pytest.fixture(params=["operator", "exported"])
def traced(request, x):
    import tensorops.interop.torch_operator  # noqa: F401

    return operator if request.param == "operator" else torch.export.export(Square(), (x,)).module()


def jvp(function, a):
    return torch.func.jvp(function, (a,), (a,))[1]


def dual(function, a):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(a, a.clone()))).tangent


def gradient(function, a):
    a = a.clone().requires_grad_()
    return torch.autograd.grad(function(a).sin().sum(), a)[0]


FORWARD_MODES = {
    "jvp": jvp,
    "dual": dual,
    "jacfwd": lambda function, a: torch.func.jacfwd(function)(a),
    "outer jvp": lambda function, a: jvp(lambda b: jvp(lambda c: c * function(b), a), a),
}


@pytest.mark.parametrize("name", FORWARD_MODES)
def test_the_operator_refuses_a_tangent(x, traced, name):
    with pytest.raises(to.TensorOpsError, match="forward-mode"):
        FORWARD_MODES[name](traced, x)


@pytest.mark.parametrize("name", ["jvp", "dual", "jacfwd"])
def test_a_tangent_is_refused_inside_compiled_code(x, name):
    with pytest.raises(Exception, match="forward-mode"):
        compiled(lambda a: FORWARD_MODES[name](square, a))(x)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tangent_is_refused_after_a_graph_break(x):
    with pytest.raises(Exception, match="forward-mode"):
        compiled(lambda a: dual(lambda b: to.linalg.inv("ij->ji", b), a))(x)


def test_a_tangent_is_refused_inside_a_list(x):
    with pytest.raises(to.TensorOpsError, match="forward-mode"):
        dual(lambda a: to.contract("i->", [a[0, 0], a[0, 1]]), x)


def test_the_operator_runs_beside_a_tangent_that_is_not_its_own(x, traced):
    assert_close(jvp(lambda a: a * traced(x), x.cos()), x.cos() * (x @ x))


def test_the_operator_under_the_other_function_transforms(x, traced):
    assert_close(torch.func.functionalize(traced)(x), x @ x)
    for transform in (torch.func.jacrev, torch.func.hessian):
        with pytest.raises(to.TensorOpsError, match=r"torch\.func"):
            transform(traced)(x)
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        torch.func.vmap(traced)(x[None])


def test_the_operator_has_only_first_order_gradients(x, traced):
    a = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(traced(a).sin().sum(), a, create_graph=True)
    assert_close(first, gradient(lambda a: a @ a, x))
    with pytest.raises(RuntimeError, match="first-order gradients only"):
        (first + a).sum().backward()


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_operator_and_refuses_an_eager_call(x, mode, pre_dispatch):
    import tensorops.interop.torch_operator  # noqa: F401

    tracer = partial(make_fx, tracing_mode=mode, pre_dispatch=pre_dispatch)
    assert_close(tracer(operator)(x.cos())(x), x @ x)
    with pytest.raises(to.TensorOpsError):
        tracer(square)(x)


CALLS = {
    "einsum": square,
    "gradient": partial(gradient, square),
    "out": lambda a: to.einsum("ij,jk", a, a, out=torch.empty_like(a)),
    "execute": lambda a: to.Contraction("ij,jk", a, a).execute(a, a),
    "bind": lambda a: to.Permutation("ij->ji", a).bind(a)(),
    "permute": lambda a: to.permute("ij->ji", a),
    "reduce": lambda a: to.reduce("ij->i", a),
    "map": lambda a: to.map("ij->ij", np.sin, a),
    "fill": lambda a: to.fill.constant(torch.empty_like(a), 2),
    "compare": lambda a: to.compare.bit_equal(a, a),
    "gather": lambda a: to.indexing.gather("ij,n->nj", a, [2, 0]),
    "scatter": lambda a: to.indexing.scatter("nj,n->ij", a, [2, 0, 0], out=torch.zeros_like(a)),
    "linalg": lambda a: to.linalg.inv("ij->ji", a),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_tracer_records_an_empty_result(x, name):
    def call(a):
        return CALLS[name](a)

    call(x)  # A plan that is already cached must be refused too.
    for pre_dispatch in (False, True):
        with pytest.raises(to.TensorOpsError, match="make_fx"):
            make_fx(call, pre_dispatch=pre_dispatch)(x)
    with pytest.raises(to.TensorOpsError, match=r"torch\.jit\.trace"):
        torch.jit.trace(call, x)


def test_a_bound_call_that_writes_out_is_not_traced(x):
    step = to.Permutation("ij->ji", x).bind(x, out=torch.empty_like(x))
    with pytest.raises(to.TensorOpsError, match="make_fx"):
        make_fx(lambda a: a + step())(x)


def test_real_operands_never_get_a_result_without_memory(x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(to.TensorOpsError, match="fake"):
        square(x)
    for transform in (torch.func.functionalize, torch.func.grad):
        with pytest.raises(to.TensorOpsError, match=r"torch\.func"):
            transform(lambda a: (a * square(x)).sum())(x.cos())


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
