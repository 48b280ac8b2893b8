"""Gradients through PyTorch's autograd, against finite differences and against torch.einsum."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cotengra
import numpy as np
import opt_einsum
import pytest

import tensorops as to
from tensorops.compiler import differentiate, joining
from tests.support import networks

torch = pytest.importorskip("torch")
assert_close = torch.testing.assert_close


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def leaves(request):
    """Makes random tensors that require gradients, on each device."""
    torch.manual_seed(0)

    def make(*shapes, dtype=torch.float64):
        return [torch.randn(shape, dtype=dtype, device=request.param, requires_grad=True) for shape in shapes]

    return make


def assert_same_gradients(ours, theirs, inputs, **tolerances):
    assert_close(ours, theirs, **tolerances)
    weights = torch.randn_like(theirs)
    assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights), **tolerances)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("ij,jk->ki", [(2, 3), (3, 4)]),
        ("iji->j", [(3, 2, 3)]),
        ("iij,jkl->ik", [(2, 2, 3), (3, 2, 2)]),
        ("...ij,...j->...i", [(2, 1, 2, 3), (3, 1)]),
        ("...i,...j->ij", [(2, 3, 2), (1, 3)]),
        (",i,jj->", [(), (2,), (3, 3)]),
        ("ai,aj,ak,kl->ijl", [(2, 2), (2, 3), (1, 2), (2, 1)]),
    ],
)
def test_first_and_second_order_match_finite_differences(leaves, expr, shapes, dtype):
    function, operands = partial(to.einsum, expr), leaves(*shapes, dtype=dtype)
    assert torch.autograd.gradcheck(function, operands, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_any_network_with_some_gradients_wanted(leaves, seed):
    rng = np.random.default_rng(seed)
    arrays, terms, output = networks.tangle(rng, 3 + seed, longest=3)
    operands = leaves(*(array.shape for array in arrays), dtype=[torch.float64, torch.complex128][seed % 2])
    operands[1:] = [x if rng.random() < 0.7 else x.detach() for x in operands[1:]]
    arguments = networks.interleaved(operands, terms, output)
    assert_same_gradients(to.einsum(*arguments), torch.einsum(*arguments), [x for x in operands if x.requires_grad])


def test_empty_operands_have_empty_or_zero_gradients(leaves):
    operands = leaves((2, 0), (0, 3), (3, 2))
    assert_same_gradients(to.einsum("ij,jk,kl", *operands), torch.einsum("ij,jk,kl", *operands), operands)


def test_conjugates_scalars_and_the_addend(leaves):
    a, b, c = leaves((2, 3), (3, 4), (1, 4), dtype=torch.complex128)
    (real,) = leaves((4, 4))

    def ours(a, b, real, c):
        return to.contract("ij,jk,kl", a, b.conj(), real, conj=0, alpha=2 - 1j, beta=3j, c=c)

    theirs = (2 - 1j) * a.conj() @ b.conj() @ real.to(a.dtype) + 3j * c
    assert_same_gradients(ours(a, b, real, c), theirs, [a, b, real, c])
    assert torch.autograd.gradgradcheck(ours, [a, b, real, c], fast_mode=True, nondet_tol=1e-12)
    assert_same_gradients(to.contract("ij,jk", a.detach(), b.detach(), beta=2, c=c), (a @ b).detach() + 2 * c, [c])


def test_other_dtypes_literals_and_a_repeated_operand(leaves):
    (a,) = leaves((3, 3), dtype=torch.float32)
    counts = torch.arange(3, device=a.device)
    theirs = 0.5 * a.double() @ a.double() @ (counts * torch.tensor([1.0, 2, 3], device=a.device)).double()
    assert_same_gradients(to.einsum(",ij,jk,k,k", 0.5, a, a, counts, [1, 2, 3]), theirs, [a])


def test_bfloat16_keeps_single_precision_between_the_steps(leaves):
    operands = leaves((8, 30), (30, 30), (30, 8), dtype=torch.bfloat16)
    theirs = torch.einsum("ij,jk,kl", *(x.double() for x in operands)).bfloat16()
    assert_same_gradients(to.einsum("ij,jk,kl", *operands), theirs, operands)


def test_an_operation_with_constants_is_differentiated_after_it_closes(leaves):
    a, b, x = leaves((3, 4), (4, 5), (5, 2))
    fixed = a.detach().clone()
    with to.Contraction("ij,jk,kl", fixed, b, x, constants=0, workspace="10%") as operation:
        fixed.zero_()
        ours = operation.execute(b, x, alpha=2)
        with torch.no_grad():
            assert torch.equal(ours, operation.execute(b, x, alpha=2))
    assert_same_gradients(ours, 2 * a.detach() @ b @ x, [b, x])
    with pytest.raises(RuntimeError, match="closed"):
        operation.execute(b, x)


def backward_plan(operation):
    (plans,) = operation._backward._plans._caches.values()
    return plans.first.plan


def test_the_backward_pass_is_one_plan_of_at_most_three_times_the_arithmetic(leaves):
    arrays, terms, output = networks.grid(np.random.default_rng(0), 6, 2)
    operands = leaves(*(array.shape for array in arrays))
    arguments = networks.interleaved(operands, terms, output)
    operation = to.Contraction(*arguments)
    assert_same_gradients(operation.execute(*operands), opt_einsum.contract(*arguments), operands)
    plan, forward = backward_plan(operation), operation.explain().flops
    assert 2 * forward <= plan.schedule.flops <= 3 * forward
    assert plan.launches < 10 or not operands[0].is_cuda


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("open_legs", [0, 2])
def test_the_backward_pass_is_sliced_to_fit_a_memory_limit(leaves, open_legs, dtype):
    arrays, terms, output = networks.grid(np.random.default_rng(0), 3, 7, open_legs=open_legs)
    operands, limit = leaves(*(array.shape for array in arrays), dtype=dtype), dtype.itemsize * 2**12
    arguments = networks.interleaved(operands, terms, output)
    operation = to.Contraction(*arguments, memory_limit=limit)
    assert_same_gradients(operation.execute(*operands, alpha=3), 3 * opt_einsum.contract(*arguments), operands)
    plan = backward_plan(operation)
    assert plan.schedule.slices > 1
    assert plan.executable.workspace_bytes <= limit


def overlap_of_two_states(sites, device="cpu"):
    """No mode runs along this chain. Its intermediates take 2 and 4 KiB."""
    torch.manual_seed(0)
    operands, terms = [], []
    for site, side in itertools.product(range(sites), "ab"):
        shape = (16 if site else 1, 2, 16 if site < sites - 1 else 1)
        operands.append((torch.rand(shape, dtype=torch.float64, device=device) / 11).requires_grad_())
        terms.append([f"{side}{site}", f"p{site}", f"{side}{site + 1}"])
    return operands, networks.interleaved(operands, terms, [])


@pytest.mark.parametrize(("limit", "most_passes"), [(2**16, 4), (40 * 2**10, 7)])
def test_a_chain_takes_checkpoints_where_slices_would_multiply(leaves, limit, most_passes):
    operands, arguments = overlap_of_two_states(32, leaves(())[0].device)
    operation = to.Contraction(*arguments, optimize="input-order", memory_limit=limit)
    theirs = opt_einsum.contract(*arguments, optimize=operation.explain().path)
    assert_same_gradients(operation.execute(*operands), theirs, operands, rtol=1e-10, atol=0)
    plan, forward = backward_plan(operation), operation.explain().flops
    assert 3 * forward < plan.schedule.flops <= most_passes * forward
    assert plan.schedule.slices == 1
    assert plan.executable.workspace_bytes <= limit


@pytest.mark.parametrize("levels", [1, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_checkpoints_in_any_network(leaves, monkeypatch, seed, levels):
    moves = differentiate._moves
    monkeypatch.setattr(differentiate, "_moves", lambda *arguments: moves(*arguments[:-1], levels))
    test_any_network_with_some_gradients_wanted(leaves, seed + 12)


def test_a_limit_that_ruins_the_backward_pass_is_reported(caplog):
    def take_gradients(sites):
        to.contract(*overlap_of_two_states(sites)[1], optimize="input-order", memory_limit="12KiB").backward()

    take_gradients(7)
    assert "a backward pass takes" in caplog.text
    with pytest.raises(MemoryError, match=r"in the backward pass, the intermediates need \d\d\.\d KiB"):
        take_gradients(60)


def test_the_backward_pass_slices_the_modes_that_a_tree_does(leaves):
    terms, operands = ["abx", "bc", "ca"], leaves((3, 4, 2), (4, 5), (5, 3))
    tree = cotengra.array_contract_tree(terms, (), {"a": 3, "b": 4, "c": 5, "x": 2}, canonicalize=False)
    operation = to.Contraction(",".join(terms) + "->", *operands, optimize=tree.remove_ind("b").remove_ind("x"))
    assert_same_gradients(operation.execute(*operands), torch.einsum("abx,bc,ca->", *operands), operands)
    assert (operation.explain().slices, backward_plan(operation).schedule.slices) == (8, 4)


def test_the_backward_pass_follows_a_loaded_path(leaves, tmp_path):
    operands = leaves((3, 3), (3, 3), (3, 3))
    to.Contraction("ij,jk,kl", *operands, optimize=[(1, 2), (0, 1)]).save_plan(tmp_path / "plan.json")
    operation = to.Contraction("ij,jk,kl", *operands, optimize=[(0, 1), (0, 1)])
    operation.execute(*operands).sum().backward()
    operation.load_plan(tmp_path / "plan.json")
    operation.execute(*operands).sum().backward()
    assert sorted(backward_plan(operation).path[0]) == [1, 2]


def test_a_step_back_that_is_no_plain_product_is_not_fused():
    """The conjugate of a lazily negated operand is two operators."""
    a, z = torch.ones(1024, 1024, dtype=torch.complex128, requires_grad=True), torch.ones(1024, dtype=torch.complex128)
    operation = to.Contraction("ij,j,j->i", a, z.conj().imag, z, optimize="input-order")
    operation.execute(a, z.conj().imag, z).abs().sum().backward()
    first, second = backward_plan(operation).schedule.steps
    read = next(view for view in second.inputs if view.buffer == first.output.buffer)
    assert not joining._can_join(first, read, second)


def test_sliced_halves_add_up_in_single_precision(leaves):
    operands = leaves((64, 64), (64, 64), (64, 64), dtype=torch.bfloat16)
    theirs = torch.einsum("ij,jk,kl", *(x.double() for x in operands)).bfloat16()
    assert_same_gradients(
        to.einsum("ij,jk,kl", *operands, memory_limit="8KiB"), theirs, operands, rtol=2**-7, atol=1e-3
    )


@pytest.mark.parametrize("create_graph", [False, True])
def test_constants_that_are_conjugated_broadcast_and_folded(leaves, create_graph):
    a, row, x, y = leaves((3, 4), (1, 5), (5, 2), (2, 2), dtype=torch.complex128)
    a, b = a.detach(), row.detach().expand(4, 5)
    operation = to.Contraction("ij,jk,kl,lm", a, b, x, y, constants=(0, 1), conj=(1, 2))
    ours, theirs = operation.execute(x, y, alpha=1j), 1j * a @ b.conj() @ x.conj() @ y
    weights = torch.randn_like(ours)
    found = torch.autograd.grad(ours, [x, y], weights, create_graph=create_graph)
    assert_close(found, torch.autograd.grad(theirs, [x, y], weights))
    assert create_graph or backward_plan(operation).schedule.folding


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", ["none", "measure"])
def test_large_steps_back_on_new_arrays(autotune):
    """Their intermediates are large enough to be fused, if only one step reads them."""
    expr, shapes = "ab,ab,bc,ac,c->a", [(1500, 1200), (1500, 1200), (1200, 900), (1500, 900), (900,)]
    for count in (5, 1, 5):
        operands = [torch.randn(shape, dtype=torch.complex128, device="cuda") for shape in shapes]
        wanted = [x.requires_grad_() for x in operands[:count]]
        ours = to.contract(expr, *operands, alpha=2j, autotune=autotune, tune_seconds=1)
        assert_same_gradients(ours, 2j * opt_einsum.contract(expr, *operands), wanted)


@pytest.mark.gpu
def test_host_tensors_get_their_gradients_back_from_the_gpu():
    operands = [torch.randn(5, 5, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert_same_gradients(
        to.einsum("ij,jk,kl", *operands, device="cuda:0"), torch.einsum("ij,jk,kl", *operands), operands
    )


def test_an_operand_changed_before_the_backward_pass_is_noticed(leaves):
    (a,) = leaves((3,))
    b = torch.ones_like(a)
    result = to.einsum("i,i", a, b)
    b.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_an_operand_whose_data_takes_another_shape_is_refused(leaves):
    a, b = leaves((4, 4), (4, 4))
    result = to.einsum("ij,jk", a, b)
    b.data = b.new_ones(2, 4)
    with pytest.raises(ValueError, match=r"operand 1 has shape \(2, 4\), but the operation is for \(4, 4\)"):
        result.sum().backward()


def test_what_no_gradient_reads_may_change_in_place(leaves):
    a, b, leaf = leaves((3, 3), (3, 3), (3, 3))
    x, c = a * 1, leaf * 1
    x += to.einsum("ij,jk", x, b.detach())
    c += to.contract("ij,jk", x, b, c=c, beta=2)
    assert_same_gradients(c, 3 * leaf + (a + a @ b.detach()) @ b, [a, b, leaf])


def test_with_beta_zero_the_gradient_of_c_is_zero(leaves):
    a, c = leaves((3, 3), (3, 3))
    a, unread = a.detach(), c * torch.nan
    for result in (
        to.contract("ij,jk", a, a, c=unread, beta=0),
        to.Contraction("ij,jk", a, a).execute(a, a, c=unread, beta=0),
    ):
        assert_close(result, a @ a)
        assert_close(torch.autograd.grad(result.sum(), unread), [torch.zeros_like(c)])
    with torch.no_grad():
        assert to.contract("ij,jk", a.float(), a.float(), c=c, beta=0, semiring="max_plus").dtype is torch.float32


def test_autocast_casts_products_whose_dtype_is_open(leaves):
    a, b = leaves((4, 5), (5, 6), dtype=torch.float32)
    with torch.autocast(a.device.type, torch.bfloat16):
        ours, theirs = to.einsum("ij,jk", a, b), a @ b
        assert to.contract("ij,jk", a.detach(), b.detach()).dtype is torch.bfloat16
        assert to.einsum("ij,jk", a.double(), b.double()).dtype is torch.float64
        assert to.einsum("ij,jk", a, b, dtype=torch.float32).dtype is torch.float32
        assert to.einsum("ij->ji", a).dtype is to.Contraction("ij,jk", a, b).execute(a, b).dtype is torch.float32
    assert_same_gradients(ours, theirs, [a, b], rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(
    "expr", ["ij,kl->ijkl", "ij,ij->ij", "...j,...j->...j", "ij,kl", "ij, jk", "...j,...j", "...i,...j->ij"]
)
def test_autocast_gives_torchs_own_dtype(leaves, expr):
    a, b = leaves((3, 3), (3, 3), dtype=torch.float32)
    with torch.autocast(a.device.type, torch.bfloat16):
        assert to.einsum(expr, a, b).dtype is torch.einsum(expr, a, b).dtype


def test_einsum_alone_sums_an_ellipsis(leaves):
    operands = leaves((4, 2, 3), (2, 5))
    expected = torch.einsum("...i,...j->ij", operands)
    assert_same_gradients(to.einsum("...i,...j->ij", operands), expected, operands)
    assert_close(to.einsum(operands[0].detach(), [..., 0], operands[1].detach(), [..., 1], [0, 1]), expected)
    with pytest.raises(ValueError, match="the result needs it too"):
        to.contract("...i,...j->ij", *operands)


def test_autocast_sees_an_ellipsis_that_covers_nothing(leaves):
    (v,) = leaves((3,), dtype=torch.float32)
    with torch.autocast(v.device.type, torch.bfloat16):
        assert to.einsum("...i,...j->ij", v, v).dtype is torch.einsum("i,j->ij", v, v).dtype


def test_operands_in_one_list(leaves):
    operands = leaves((2, 3), (3, 4))
    assert_same_gradients(to.einsum("ij,jk", operands), torch.einsum("ij,jk", operands), operands)
    assert to.einsum("...ij->...ji", [operands[0].detach()]).shape == (3, 2)


def test_a_gradient_of_zeros_that_has_no_memory(leaves):
    (a,) = leaves((30, 30))
    torch.cat([a, to.einsum("ij,jk", a, a)]).sgn().sum().backward()
    assert not a.grad.any()


def test_a_tensor_whose_memory_was_freed_is_refused(leaves):
    view = leaves((30, 30))[0].detach()[20:]
    view.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="has no memory"):
        to.einsum("ij->", view)


REFUSALS = {
    "out": lambda a: to.einsum("i,i->i", a, a, out=torch.empty(3)),
    "out that requires one": lambda a: to.einsum("i", a.detach(), out=a),
    "stream": lambda a: to.einsum("i,i", a, a, stream=0),
    "semiring": lambda a: to.contract("i,i", a, a, semiring="log", alpha=a[0]),
    "constant": lambda a: to.Contraction("i,i", a, a, constants=0),
    "executor": lambda a: to.contract("i,i", a, a, executor=ThreadPoolExecutor(1)),
    "scaled": lambda a: to.Contraction("i,i", a, a).execute_scaled(a, a),
    "bind": lambda a: to.Contraction("i,i", a, a).bind(a, a),
    "list": lambda a: to.contract("i", [a[0], a[1]]),
    "fill": lambda a: to.fill.constant(torch.empty(3), a[0]),
    "compare": lambda a: to.compare.bit_equal(a, a),
    "indexing": lambda a: to.indexing.gather("i,n->n", a, torch.tensor([0]), out=torch.empty(1)),
    "linalg": lambda a: to.linalg.inv("ij->ji", a[None, :1], out=torch.empty(1, 1)),
    "NumPy": lambda a: to.map("i,i", np.add, a, np.ones(3)),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_has_no_gradient_raises(name):
    with pytest.raises(to.TensorOpsError, match=r"requires (a )?grad|cannot vary"):
        REFUSALS[name](torch.ones(3, requires_grad=True))


def test_integers_and_truth_values_carry_no_gradient_and_a_real_part_does(leaves):
    (a,), (z,) = leaves((3,)), leaves((3,), dtype=torch.complex128)
    results = to.einsum("i,i", a, a, dtype=int, casting="unsafe"), to.reduce("i->", a, op="argmax")
    assert not any(result.requires_grad for result in results)
    assert not torch.autograd.grad(to.contract("i,i", a, a, semiring="boolean", dtype=float), a)[0].any()
    assert_same_gradients(to.einsum("i,i", a, z, dtype=float, casting="unsafe"), a @ z.real, [a, z])


def test_a_reduction_by_a_function_says_that_it_has_no_gradient(leaves):
    with pytest.raises(TypeError, match="function of your own has no gradient"):
        to.reduce("i->", *leaves((3,)), op=np.hypot)


@pytest.mark.parametrize("optimize", [[(0, 1), (0, 1), (0, 1)], [(2, 3), (0, 2), (0, 1)], "auto"])
def test_all_the_best_assignments_share_a_gradient_whatever_the_path(leaves, optimize):
    operands = [x.detach().round().requires_grad_() for x in leaves((3, 3), (3, 3), (3, 3), (3, 3))]
    a, b, c, d = operands
    whole = a[:, :, None, None] + b[None, :, :, None] + c[None, None] + d.T[:, None, None]
    ours = to.contract("ij,jk,kl,li->i", *operands, semiring="max_plus", optimize=optimize)
    assert_same_gradients(ours, whole.amax((1, 2, 3)), operands)


def test_a_long_chain_of_ties_and_impossible_states(leaves):
    zeros = [x.detach().float().zero_().requires_grad_() for x in leaves(*[(16, 16)] * 40)]
    arguments = networks.interleaved(zeros, [[n, n + 1] for n in range(40)], [])
    for found in torch.autograd.grad(to.contract(*arguments, semiring="max_plus"), zeros):
        assert_close(found, torch.full_like(found, 1 / 256), rtol=1e-3, atol=0)
    a, b = leaves((2, 2), (2, 2))
    barred = a + torch.tensor([0, -torch.inf], device=a.device)
    marginals = torch.autograd.grad(to.contract("ij,jk,kl->", barred, b, b, semiring="log", optimize="input-order"), a)[
        0
    ]
    assert_close(marginals, torch.stack([a[:, 0].softmax(0), 0 * a[:, 1]], 1))


@pytest.mark.parametrize("values", [[0, 2, 3, 4, 5], [0, 0, 3, 4, 5], [1e-200, 1e-200, 1, 2, 3]])
def test_a_product_has_exact_derivatives_at_zeros_and_past_underflow(values):
    x = torch.tensor([values, values[::-1]], dtype=torch.float64)
    for derivative in (torch.func.grad, torch.func.hessian):
        ours = derivative(lambda a: to.reduce("ij->i", a, op="mul").sum() + to.reduce("ij->", a, op="mul"))(x)
        assert_close(ours, derivative(lambda a: math.prod(a.T).sum() + math.prod(a.ravel()))(x), atol=0, rtol=1e-12)


def test_large_values_keep_their_gradients(leaves):
    a = torch.full_like(leaves((4,))[0], -1e9, dtype=torch.float32, requires_grad=True)
    assert_close(torch.autograd.grad(to.contract("i,i", a, a, semiring="log", beta=0, c=a[0]), a)[0], 0 * a + 0.5)
    assert_close(torch.autograd.grad(to.permute("i", -a, op_a="swish").sum(), a)[0], 0 * a - 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_rounded_maximum_still_finds_its_terms(leaves, dtype):
    a, b = leaves((4, 9), (9, 4), dtype=dtype)
    theirs = (a.float()[:, :, None] + b.float()).amax(1).to(dtype)
    assert_same_gradients(to.contract("ij,jk", a, b, semiring="max_plus"), theirs, [a, b])


@pytest.mark.parametrize("part", ["lower", "upper"])
def test_decompositions_and_masks_have_their_true_derivatives(leaves, part):
    def function(a):
        w, v = to.linalg.eigh("bij->bx,bix", a, part=part)
        q, r = to.linalg.qr("bij->bix,xj", a)
        s = to.linalg.svd("bij->bix,xj", a, cutoff=1e-3, max_extent=2)[1]
        return w, v.abs(), q @ r, s, to.indexing.masked_get("bij,i->nbj", a, [True, False, True])

    (a,) = leaves((2, 3, 3), dtype=torch.complex128)
    assert_close(function(a), function(a.detach()))
    assert torch.autograd.gradcheck(function, a, fast_mode=True, nondet_tol=1e-12)
    with pytest.raises(IndexError, match="holds the index 3"):
        to.indexing.gather("bij,n->bnj", a, [3])
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        to.linalg.inv("ij->ji", 0 * a[0])


@pytest.mark.gpu
def test_both_passes_use_the_current_stream_and_torchs_allocator():
    a, b = (torch.randn(512, 512, dtype=torch.float64, device="cuda", requires_grad=True) for _ in range(2))
    to.einsum("ij,jk", a, b).backward(torch.ones_like(a))  # Planning would hide a race.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late, before = a + 1, torch.cuda.memory_allocated()
        ours = to.einsum("ij,jk", late, b)
        assert torch.cuda.memory_allocated() >= before + ours.nbytes
        assert_same_gradients(ours, (a + 1) @ b, [a, b])


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", ["incremental", "none"])
def test_float16_gradients_do_not_overflow_on_the_way(autotune):
    torch.manual_seed(0)
    a, b, c, seed = (scale * (1 + torch.rand(1024, 1024, device="cuda")) for scale in (2e-7, 2e-7, 100, 100))
    halves = [x.half().requires_grad_() for x in (a, b, c)]
    doubles = [x.detach().double().requires_grad_() for x in halves]
    result = to.einsum("ij,jk,kl->il", *halves, optimize=[(0, 1), (0, 1)], autotune=autotune)
    ours = torch.autograd.grad(result, halves[:2], seed.half())
    exact = torch.autograd.grad(doubles[0] @ doubles[1] @ doubles[2], doubles[:2], seed.half().double())
    torch.testing.assert_close([x.double() for x in ours], exact, rtol=2e-3, atol=0)
