"""The custom operator under torch.compile. Inductor is left to the GPU, as on a CPU it needs a C++ compiler."""

import subprocess
import sys

import pytest

import tensorops as to

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_compiled_agrees(compiled, function, inputs):
    ours, eager = compiled(*inputs), function(*inputs)
    torch.testing.assert_close(ours, eager)
    weights = torch.randn_like(eager)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(eager, inputs, weights))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_every_form_is_traced_into_one_graph(device, dtype):
    a, b = inputs = leaves(device, (3, 3), (3, 4), dtype=dtype)
    operation = to.Contraction("ij,jk,kl->il", a.detach(), a, b, constants=0)

    def function(a, b):
        x = to.einsum("ii,ij,ik->jk", a, b, b.conj(), optimize=[(0, 1), (0, 1)]).sin()
        x = to.contract(b, ["row", 7], x, [7, "col"], ["row", "col"], conj=(0,), alpha=0.5, beta=2, c=b, dtype=dtype)
        x = to.transpose(to.tensordot(x, a, ([0], [1]), precision=to.Precision.STRICT))
        return to.einsum(operation.execute(a, x), [5, 1], a, [5, 0])

    assert_compiled_agrees(torch.compile(function, fullgraph=True, backend="aot_eager"), function, inputs)


def test_symbolic_extents_need_one_compilation(device):
    def function(a, b):
        return to.contract("...ij,jk,lk->...il", a, b, b, alpha=1 / b.shape[0])

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_compiled_agrees(compiled, function, leaves(device, (2, 3, 4), (4, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiled_agrees(compiled, function, leaves(device, (6, 7, 8), (8, 9)))


def test_autocast_is_traced(device):
    def function(a, b):
        with torch.autocast(a.device.type, torch.bfloat16):
            return to.einsum("ij,jk", a, b)

    inputs = leaves(device, (2, 3), (3, 4), dtype=torch.float32)
    assert_compiled_agrees(torch.compile(function, fullgraph=True, backend="aot_eager"), function, inputs)


def test_what_the_operator_cannot_express_breaks_the_graph(device):
    def function(a, out):
        return to.einsum("ij,jk", a + 1, a, out=out) * 2

    a, out = torch.randn(3, 3, device=device), torch.empty(3, 3, device=device)
    with pytest.raises(Exception, match="without out="):
        torch.compile(function, fullgraph=True, backend="eager")(a, out)
    torch.testing.assert_close(torch.compile(function, backend="eager")(a, out), 2 * (a + 1) @ a)


def test_the_operator_passes_torchs_own_checks(device):
    import tensorops.interop.torch_operator  # noqa: F401

    arguments = leaves(device, (2, 2, 3), (3, 4), (1, 4)), '["Contraction", "iij,jk->ik", {}]', [2.0, 3.0]
    assert set(torch.library.opcheck(torch.ops.tensorops.contract.default, arguments).values()) == {"SUCCESS"}


def test_no_framework_is_loaded_early_and_the_first_call_may_be_compiled():
    code = """
import sys, tensorops as to
assert not {"torch", "jax", "cupy"} & set(sys.modules)
import torch
square = torch.compile(lambda a: to.einsum("i,i", a, a), fullgraph=True, backend="eager")
print(square(torch.ones(3)).item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3.0\n"


@pytest.mark.gpu
def test_inductor():
    def function(a, b):
        return to.einsum("ji,jk,lk->il", a.T.exp(), b, b).tanh()

    assert_compiled_agrees(torch.compile(function, fullgraph=True), function, leaves("cuda", (3, 4), (4, 5)))
