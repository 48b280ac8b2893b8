"""Einsums, operations and programs on block-sparse tensors, against their dense forms."""

import asyncio
import copy
import functools
import inspect
import pickle

import numpy as np
import pytest

import tensorops as to
from tensorops.ir.interpreter import interpret, run_with_numpy
from tests.blocks.devices import dense, on
from tests.support import networks
from tests.support.block_tensors import DTYPES, pattern, random_blocks, random_network, values

I, J, K = [2, 3], [4, 1, 2], [1, 0, 2]  # noqa: E741
assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.fixture
def pair(rng):
    a = to.BlockTensor([I, J], {(0, 0): values(rng, (2, 4)), (1, 2): values(rng, (3, 2))})
    return a, to.BlockTensor([J, K], {(0, 2): values(rng, (4, 2)), (1, 0): [[1]], (2, 0): values(rng, (2, 1))})


@pytest.mark.parametrize("seed", range(150))
def test_random_networks(backend, seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
    expression, operands = random_network(rng, dtype, 14 if seed % 5 == 0 else 4)
    conj = [n for n in range(len(operands)) if rng.random() < 0.3]
    result = to.contract(expression, *on(backend, *operands), conj=conj)
    factors = [dense(x).conj() if n in conj else dense(x) for n, x in enumerate(operands)]
    assert_equal(dense(result), np.einsum(expression, *factors, optimize=True))
    if not expression.endswith(">"):
        assert_equal(pattern(result) > 0, np.einsum(expression, *map(pattern, operands)) > 0)


@pytest.mark.parametrize("seed", range(40))
def test_dense_operands_are_cut_as_the_others(backend, seed):
    rng = np.random.default_rng(seed)
    expression, (first, *others) = random_network(rng, np.float32)
    others = [np.array(dense(x), DTYPES[seed % 4], order="F") for x in others]
    result = to.einsum(expression, *on(backend, first, *others))
    assert_equal(dense(result), np.einsum(expression, dense(first), *others))


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_large_blocks_among_small_ones(backend, rng, share):
    cuts = {"a": [90, 3, 120, 1], "b": [2, 1], "c": [70, 130, 2], "d": [1, 150, 40], "e": [1, 3]}
    a, b = (random_blocks(rng, [cuts[x] for x in term], np.complex64, share) for term in ("cbae", "dbc"))
    assert_equal(
        dense(to.einsum("cbae,dbc->ebda", *on(backend, a, b))),
        np.einsum("cbae,dbc->ebda", dense(a), dense(b), optimize=True),
    )


def test_other_spellings(pair):
    a, b = pair
    product = dense(a) @ dense(b)
    assert_equal(dense(to.einsum(a, [0, 1], b, [1, 2])), product)
    assert_equal(dense(to.einsum("...j,jk", a, b)), product)
    assert_equal(dense(to.ncon([a, b], [[-1, 1], [1, -2]])), product)
    assert_equal(dense(to.einsum("ij,j,->ij", a, [3], 2)), 6 * dense(a))
    assert_equal(dense(to.permute("ij->ji", a, alpha=2, op_a="abs")), 2 * abs(dense(a)).T)
    assert_equal(dense(to.contract("ij,jk->ik", a, b, dtype="float32")), product.astype(np.float32))
    assert_equal(dense(to.tensordot(to.array(a), b, 1)), product)
    assert type(to.einsum("ij,ij", a, a)) is np.float64


VIEWS = {
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "reversed": lambda x: np.repeat(x, 2)[::-2],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    "conjugate": lambda x: pytest.importorskip("torch").tensor(x).conj(),
    "negative": lambda x: pytest.importorskip("torch").tensor(x).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
def test_data_may_be_any_view(backend, rng, view):
    if backend.device != "cpu" and view in ("swapped", "conjugate", "negative"):
        pytest.skip("CuPy has no such view")
    a = random_blocks(rng, [[40, 1, 2]] * 2, np.complex128, share=1)
    a.data[0] = 1 + 2j
    a = a.with_data(VIEWS[view](a.data))
    whole = dense(a.with_data(np.array(a.data.tolist())))
    (a,) = on(backend, a)
    for expression in ("ij->ji", "ij,jk->ik", "ij,jk,kl->il"):
        count = expression.count(",") + 1
        assert_equal(dense(to.einsum(expression, *[a] * count)), np.einsum(expression, *[whole] * count))


@pytest.mark.parametrize("sections", [[300] * 1000, [150_000] * 2], ids=["small", "large"])
@pytest.mark.parametrize("expression", ["ij->", "ij->j", "ij,ij->", "ij,ik->jk"])
def test_long_sums_keep_their_digits(backend, sections, expression):
    a = to.BlockTensor.from_dense(np.full((300_000, 2), 0.1, np.float32), [sections, [2]])
    count = expression.count(",") + 1
    exact = np.einsum(expression, *[dense(a).astype(np.float64)] * count)
    np.testing.assert_allclose(dense(to.einsum(expression, *on(backend, a) * count)), exact, rtol=2**-22)


def test_an_absent_block_hides_nans(backend):
    a = to.BlockTensor([[1, 1], [1, 1]], {(0, 0): [[1]], (1, 0): [[2]], (1, 1): [[3]]})
    x = to.BlockTensor([[1, 1]], {(0,): [5], (1,): [np.nan]})
    assert_equal(dense(to.einsum("ij,j", *on(backend, a, x))), np.array([5, np.nan]))


def test_scalars_and_addends(backend, rng, pair):
    a, b, c = on(backend, *pair, to.BlockTensor([I, K], {(1, 2): values(rng, (3, 2), np.complex64)}))
    product = dense(a) @ dense(b)
    result = to.contract("ij,jk->ik", a, b, alpha=2, beta=0.5, c=c)
    assert_equal(dense(result), 2 * product + 0.5 * dense(c))
    assert list(result.blocks) == [(0, 2), (1, 0), (1, 2)]
    out, total = on(backend, random_blocks(rng, [I, K], share=1), np.array(3.0))
    before = dense(out)
    assert to.contract("ij,jk->ik", a, b, alpha=-1, beta=1, out=out) is out
    assert_equal(dense(out), before - product)
    out.data[:] = np.nan
    assert to.einsum("ij,jk->ik", a, b, out=out) is out
    assert_equal(dense(out), product)
    to.contract("ij,ij->", a, a, beta=2, out=total)
    assert dense(total) == 6 + (dense(a) ** 2).sum()


def test_out_may_be_an_operand(backend, rng):
    (a,) = on(backend, random_blocks(rng, [J, J], share=1))
    square = dense(a) @ dense(a)
    assert_equal(dense(to.einsum("ij,jk->ik", a, a, out=a)), square)


def test_an_out_that_lacks_a_block_is_not_written(pair):
    out = to.BlockTensor([I, K], {(0, 2): np.full((2, 2), 7)})
    with pytest.raises(ValueError, match=r"out lacks block \(1, 0\)"):
        to.einsum("ij,jk->ik", *pair, out=out)
    assert (out.data == 7).all()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda a, b: to.einsum("ij,ik", a, b), ValueError, r"'i' is cut into \[2, 3\] in operand 0.*\[4, 1, 2\]"),
        (lambda a, b: to.einsum("ij,j", a, np.ones(6)), ValueError, r"extent 6.*\[4, 1, 2\]"),
        (lambda a, b: to.einsum("i,jk", a, b), ValueError, "operand 0"),
        (lambda a, b: to.einsum("ij,jk", a, b, out=a), ValueError, "out has the sections"),
        (lambda a, b: to.einsum("ij,jk", a, b, out=np.ones((5, 3))), TypeError, "BlockTensors"),
        (lambda a, b: to.contract("ij,jk", a, b, semiring="max_plus"), TypeError, "semiring"),
        (lambda a, b: to.contract("ij,jk", a, b, dtype="float16"), TypeError, "float16"),
        (lambda a, b: to.contract("ij,jk", a, b, alpha=1j), TypeError, "complex"),
        (lambda a, b: to.permute("ij->ji", a, op_a="exp"), TypeError, "does not keep zero"),
        (lambda a, b: to.Contraction("ij,jk", a, b).execute(a), ValueError, "takes 2 operand"),
        (lambda a, b: to.Contraction("ij,jk", a, b).execute(b, a, alpha=2), ValueError, "operand 0 has the sections"),
        (lambda a, b: to.Contraction("ij->", a).execute(to.BlockTensor([I, J], {})), ValueError, r"lacks block \(0, 0"),
        (lambda a, b: to.contract("ij,jk", a, b, alpha=10**400), ValueError, "alpha"),
    ],
)
def test_bad_calls(pair, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(*pair)
    assert isinstance(caught.value, to.TensorOpsError)


def test_lifecycle(backend, pair, tmp_path):
    a, b = on(backend, *pair)
    product = dense(a) @ dense(b)
    with to.Contraction("ij,jk->ik", a, b, autotune="measure") as op:
        assert isinstance(op, to.Contraction)
        assert "2 and 3 blocks give 2 in 2 products, with 44 flops against 210 if dense" in str(op.explain())
        op.save_plan(tmp_path / "plan.json")
        op.load_plan(tmp_path / "plan.json")
        for same in (op, copy.copy(op), pickle.loads(pickle.dumps(op))):
            assert_equal(dense(out := same.execute(a, b)), product)
            assert_equal(dense(asyncio.run(same.execute_async(a, b, alpha=3))), 3 * product)
        add = op.bind(a, b, beta=1, out=out)
        add(), add()
        assert_equal(dense(out), 3 * product)
    for call in (add, lambda: op.execute(a, b), lambda: op.execute(a, b, alpha=3)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    (more,) = on(backend, random_blocks(np.random.default_rng(0), [J, K], share=1))
    with pytest.raises(ValueError, match="plan"):
        to.Contraction("ij,jk->ik", a, b + more).load_plan(tmp_path / "plan.json")


def test_constants_are_copied(backend, pair):
    a, b = on(backend, *pair)
    product, op = dense(a) @ dense(b), to.Contraction("ij,jk->ik", a, b, constants=0)
    a.data[:] = 0
    assert_equal(dense(op.execute(b)), product)


def test_awaiting_the_functions(backend, pair):
    pair = on(backend, *pair)
    product = dense(pair[0]) @ dense(pair[1])
    assert_equal(dense(asyncio.run(to.einsum_async("ij,jk", *pair))), product)
    assert_equal(dense(asyncio.run(to.contract_async("ij,jk", *pair, alpha=2.0))), 2 * product)


def test_the_path_follows_the_blocks_and_skips_what_is_not_read():
    """Dense, the last two would go first. Here the first has one block, and only one block of its product is read."""
    many, few = [10] * 20, [10]
    ones = np.ones((10, 10))
    a = to.BlockTensor([many, many], {(0, 0): ones})
    b = to.BlockTensor([many, many], {(i, j): ones for i in range(20) for j in range(20)})
    c = to.BlockTensor([many, few], {(j, 0): ones for j in range(15)})
    text = str(to.Contraction("ij,jk,kl->il", a, b, c).explain())
    assert "1 and 400 blocks give 15 in 15 products" in text
    given = str(to.Contraction("ij,jk,kl->il", a, b, c, optimize=[(1, 2), (0, 1)]).explain())
    assert "400 and 15 blocks give 1 in 15 products" in given


@pytest.mark.parametrize("optimize", ["auto", "greedy"])
def test_a_large_network_gets_as_good_a_path_as_a_dense_one(rng, optimize):
    arrays, terms, output = networks.grid(rng, 7, 3)
    whole = to.Contraction(*networks.interleaved(arrays, terms, output), optimize=optimize, deterministic=True)
    tensors = [to.BlockTensor.from_dense(x, [[n] for n in x.shape]) for x in arrays]
    op = to.Contraction(*networks.interleaved(tensors, terms, output), optimize=optimize)
    assert op.explain().flops < 3 * whole.explain().flops
    np.testing.assert_allclose(op.execute(*tensors), whole.execute(*arrays), rtol=1e-9)


def test_a_dense_operand_has_only_the_blocks_that_are_met(backend):
    diagonal = to.BlockTensor([[1] * 4000] * 2, {(n, n): [[1]] for n in range(4000)})
    operands = on(backend, diagonal, np.arange(4000.0) + np.zeros((4000, 1)))
    assert dense(to.einsum("ij,ji->", *operands)) == 4000 * 3999 / 2


def test_the_class_keeps_its_signature():
    assert list(inspect.signature(to.Contraction).parameters)[:3] == ["expr", "operands", "conj"]


def shifted(h, x, shift):
    y = to.einsum("ij,jk->ik", h, x)
    y = to.contract("ij,kj->ik", y, x, alpha=shift, beta=shift, c=h) - h.transpose().conj() / 2
    return {"y": y, "norm": to.einsum("ij,ij", y.conj(), y), "dense": y.to_dense() + 1}


def test_programs(backend, rng):
    h, x = on(backend, *(random_blocks(rng, [J, J], np.complex128) for _ in range(2)))
    y = 0.5 * (dense(h) @ dense(x) @ dense(x).T + dense(h) - dense(h).T.conj())
    program = to.Program(shifted, h, x, 1.0, constants=0)
    for result in (shifted(h, x, 0.5), to.compile(shifted)(h, x, 0.5), program.execute(x, 0.5)):
        assert_equal(dense(result["y"]), y)
        assert_equal(dense(result["dense"]), y + 1)
        assert dense(result["norm"]) == np.vdot(y, y)


def test_a_program_captures_tensors(rng):
    h, x = (random_blocks(rng, [J, J]) for _ in range(2))
    result = to.Program(lambda x, s: h + s * to.einsum("ij,jk", h, x), x, 1.0).execute(x, 3.0)
    assert_equal(dense(result), dense(h) + 3 * dense(h) @ dense(x))


def test_the_interpreter_knows_block_products(rng):
    a = random_blocks(rng, [J, J, I], np.complex128)
    spec = to.Contraction("iik,jlk->lj", a, a, conj=1)._spec
    (result,) = interpret(spec.traced, [a.data] * 2, functools.partial(run_with_numpy, spec.table.extents, ()))
    assert_equal(result, to.contract("iik,jlk->lj", a, a, conj=1).data)


@pytest.mark.parametrize("seed", range(30))
def test_gradients_through_the_data(backend, seed):
    torch = pytest.importorskip("torch")
    if backend.device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    rng, dtype = np.random.default_rng(seed), DTYPES[1 + seed % 2 * 2]
    expression, operands = random_network(rng, dtype)
    flats = [torch.tensor(x.data, device=backend.device, requires_grad=True) for x in operands]
    tensors = [x.with_data(flat) for x, flat in zip(operands, flats, strict=True)]
    result = to.contract(
        expression, *tensors[:-1], tensors[-1].to_dense() if seed % 3 and tensors[1:] else tensors[-1], conj=0
    )
    result = result.to_dense() if isinstance(result, to.BlockTensor) else result
    wholes = [torch.tensor(dense(x), requires_grad=True) for x in operands]
    weights = torch.tensor(values(rng, result.shape, dtype))
    found = torch.autograd.grad(result, flats, weights.to(backend.device))
    wanted = torch.autograd.grad(torch.einsum(expression, wholes[0].conj(), *wholes[1:]), wholes, weights)
    for x, own, whole in zip(operands, found, wanted, strict=True):
        stored = dense(x.with_data(np.ones(x.data.size)))
        assert_equal(dense(x.with_data(own)), np.asarray(whole.resolve_conj().numpy() * stored))


def test_no_gradient_is_lost_silently(pair):
    torch = pytest.importorskip("torch")
    a = pair[0].with_data(torch.tensor(pair[0].data))
    c = to.BlockTensor([I, J], {(0, 1): torch.ones(2, 1, requires_grad=True)})
    result = to.contract("ij->ij", a, beta=0, c=c)
    assert list(result.blocks) == [(0, 0), (0, 1), (1, 2)]
    assert torch.autograd.grad(result.data.sum(), c.data)[0].tolist() == [0, 0]
    with pytest.raises(TypeError, match="a constant cannot get"):
        to.Contraction("ij,ij", a, c, constants=1)


def test_a_batch_of_data_is_refused(pair):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="batch mode"):
        torch.vmap(lambda flat: to.einsum("ij->", pair[0].with_data(flat)))(torch.ones(3, pair[0].data.size))
