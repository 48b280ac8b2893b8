import asyncio

import numpy as np
import pytest

import tensorops as to

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", ["int64", "bfloat16", "float32", "complex128"])
def test_tensors_in_and_tensors_out(device, dtype):
    a, b = (torch.randint(-3, 4, shape).to(getattr(torch, dtype)) for shape in [(9, 12), (6, 7)])
    result = to.einsum("ji,jk->ki", a.to(device).T[::2, 1:], b.to(device))
    assert (type(result), str(result.device), result.is_contiguous()) == (torch.Tensor, device, True)
    assert torch.equal(result.cpu(), b.T @ a.T[::2, 1:])


def test_lazy_conjugates_and_negations_are_honoured(device):
    a = torch.randn(5, 5, dtype=torch.complex128, device=device)
    torch.testing.assert_close(to.einsum("ij,jk", a.conj(), a), a.conj() @ a)
    torch.testing.assert_close(to.contract("ij,jk", a.conj(), a, conj=0, beta=1, c=a.conj()), a @ a + a.conj())
    torch.testing.assert_close(to.einsum("ij,jk", a.conj().imag, a.real), -a.imag @ a.real)
    with pytest.raises(ValueError, match="lazy conj"):
        to.permute("ij", a, out=a.clone().conj())


def test_a_gradient_is_never_dropped_silently(device):
    a = torch.nn.Parameter(torch.ones(3, device=device))
    with pytest.raises(TypeError, match="requires a gradient"):
        asyncio.run(to.einsum_async("i,i", a, a))
    with torch.no_grad():
        assert to.einsum("i,i", a, a).item() == asyncio.run(to.einsum_async("i,i", a, a)).item() == 3


def test_autograd_notices_that_out_was_written():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    to.permute("i", torch.zeros(3), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mixed_libraries_need_out():
    with pytest.raises(TypeError, match=r"NumPy and PyTorch.*pass out="):
        to.einsum("i,i->i", np.ones(2), torch.ones(2))
    out = torch.zeros(2, dtype=torch.float64)
    assert to.einsum("i,i->i", np.full(2, 3.0), torch.ones(2), out=out).tolist() == [3, 3]


def test_dtypes_and_tensors_that_cannot_be_used():
    assert to.reduce("i->", torch.ones(3), dtype=torch.float64).dtype is torch.float64
    for tensor in (torch.ones(2).to_sparse(), torch.ones(2).to(torch.float8_e5m2)):
        with pytest.raises(to.TensorOpsError):
            to.einsum("i", tensor)


def test_a_bound_call_keeps_its_memory_and_tells_autograd_of_each_write(device):
    a, out = torch.ones(5_000_000, device=device), torch.zeros((), device=device)
    step = to.Reduction("i->", a).bind(a, out=out)
    a.data = torch.zeros(1, device=device)
    torch.zeros(5_000_000, device=device)
    loss = out * torch.ones((), requires_grad=True, device=device)
    assert step().item() == 5_000_000
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_maps_fills_and_comparisons_take_tensors(device):
    a = to.fill.gaussian(torch.empty(4, 5, dtype=torch.complex64, device=device), seed=0)
    torch.testing.assert_close(to.map("ij->ji", lambda x, s: x.imag * s, a.conj(), 2), -2 * a.imag.T)
    answer = to.compare.bit_equal(a.conj(), a.conj().resolve_conj())
    assert (type(answer), str(answer.device), answer.item()) == (torch.Tensor, device, True)


def test_indexing_and_decompositions_give_tensors(device):
    a, index = torch.randn(5, 4, dtype=torch.complex128, device=device), torch.tensor([3, 3, 0], device=device)
    torch.testing.assert_close(to.indexing.gather("ij,n->jn", a.conj(), index), a.conj()[index].T)
    counts = to.indexing.scatter(",n->i", 1, index, out=torch.zeros(4, dtype=torch.bfloat16, device=device))
    assert counts.tolist() == [1, 0, 0, 2]
    u, s, v = to.linalg.svd("ij->ix,xj", a.conj())
    torch.testing.assert_close(u * s @ v, a.conj())
