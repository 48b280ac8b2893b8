"""The GPU's engines on block-sparse tensors. The fake shows what is launched, and is no evidence about the results."""

import numpy as np
import pytest

import tensorops as to
from tests.blocks.devices import dense, on
from tests.support.backends import Gpu
from tests.support.block_tensors import DTYPES, random_blocks
from tests.support.fake_cuda import bindings, cupy, machine, on_fake_cuda

CUTS = {"a": [140, 3, 1], "b": [2, 1], "c": [70, 5], "d": [1, 67], "e": [1, 3]}
EXPRESSIONS = ["cbae,dbc->ebda", "aec,ced->ad", "cea,edc->da", "ac,ac->", "ab,de->daeb", "ceac->ea", "aed->dea"]


def operands_of(expression, dtype, share=0.8):
    rng, terms = np.random.default_rng(0), expression.partition("->")[0].split(",")
    return [random_blocks(rng, [CUTS[label] for label in term], dtype, share) for term in terms]


@pytest.mark.parametrize(
    ("dtype", "architecture", "on_tensor_cores", "is_huge"),
    [
        *((dtype, 90, True, False) for dtype in DTYPES),
        (np.float64, 80, True, True),
        (np.complex64, 75, False, False),
    ],
)
def test_the_kernels_compile(dtype, architecture, on_tensor_cores, is_huge):
    pytest.importorskip("cuda.bindings.nvrtc")
    from tensorops.engines.kernels.compiler import compile_source
    from tensorops.engines.kernels.sparse import kernel, search

    binary = compile_source(kernel.source_for(np.dtype(dtype), on_tensor_cores, is_huge), architecture)
    assert all(variant.kernel.encode() in binary for variant in search.variants(np.dtype(dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("splits", "precision", "huge"), [(1, "full", 2**30), (3, "full", 2**30), (40, "strict", 1)])
def test_every_kernel(dtype, splits, precision, huge, monkeypatch):
    from tensorops.engines.kernels.sparse import kernel, search

    def forced(*arguments):
        offered = list(decisions(*arguments))
        chosen = offered[number % len(offered)]
        return [chosen._replace(configuration=chosen.configuration._replace(splits=splits))]

    decisions = search.decisions
    monkeypatch.setattr(search, "decisions", forced)
    monkeypatch.setattr(kernel, "_HUGE", huge)
    monkeypatch.setattr(kernel, "_ITEMS_WANTED", 50)
    for expression in EXPRESSIONS:
        operands = operands_of(expression, dtype)
        expected = np.einsum(expression, dense(operands[0]).conj(), *map(dense, operands[1:]), optimize=True)
        for number in range(len(search.variants(np.dtype(dtype)))):
            result = to.contract(expression, *on(Gpu(), *operands), conj=0, precision=precision)
            np.testing.assert_array_equal(dense(result), expected, f"{expression}, variant {number}")
            if expected.ndim:
                np.testing.assert_array_equal(dense(result.to_dense()), expected)
            to.clear_cache()


@pytest.mark.gpu
def test_a_block_of_more_than_two_billion_elements():
    xp, rows = Gpu().xp, 2**16 + 1
    if xp.cuda.runtime.memGetInfo()[0] < 12 * 2**30:
        pytest.skip("the GPU is too small")
    from tensorops.base.block_structure import BlockStructure

    a = to.BlockTensor.from_flat(BlockStructure.of([[rows], [2**15]], [(0, 0)]), xp.ones(rows * 2**15, "float32"))
    a.data[-1] = 5
    for width in (1, 64):
        result = dense(to.einsum("ij,jk->ik", a, xp.ones((2**15, width), "float32")))
        assert (result[:-1] == 2**15).all()
        assert (result[-1] == 2**15 + 4).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"engine": "cutensor"}, {"autotune": "measure"}], ids=str)
def test_a_bound_call_and_its_graph(dtype, options):
    gpu, expression = Gpu(), "aec,ced->da"
    operands, stream = operands_of(expression, dtype), gpu.xp.cuda.Stream(non_blocking=True)
    expected, operands = np.einsum(expression, *map(dense, operands)), on(gpu, *operands)
    with to.Contraction(expression, *operands, **options) as op, stream:
        out = (call := op.bind(*operands))()
        stream.begin_capture()
        call()
        for launch in (call, stream.end_capture().launch):
            out.data.fill(np.nan)
            launch()
            stream.synchronize()
            np.testing.assert_array_equal(dense(out), expected)


def on_the_fake(expression, dtype=np.float64, share=0.8):
    tensors = operands_of(expression, dtype, share)
    return [to.BlockTensor.from_flat(x.structure, cupy.empty(x.data.shape, dtype)) for x in tensors]


@on_fake_cuda
def test_a_step_is_one_launch_and_a_new_structure_compiles_nothing():
    for expression in ("ae,eb->ab", "ac,de->adce", "aed->dea"):
        for share in (0.8, 1):
            machine.launches.clear()
            to.einsum(expression, *on_the_fake(expression, share=share), engine="kernels")
            assert [launch.name.startswith("kernel") for launch in machine.launches].count(True) == 1
    assert len([text for text in bindings.sources.values() if "add_splits" in text and "T = double" in text]) == 1


@on_fake_cuda
def test_an_untimed_plan_takes_the_kernels_and_a_plan_file_repeats_it(tmp_path):
    expression = "ac,ced,db,ab->e"
    operands = on_the_fake(expression)
    op, again = (to.Contraction(expression, *operands) for _ in range(2))
    op.save_plan(tmp_path / "plan.json")
    again.load_plan(tmp_path / "plan.json")
    assert str(op.explain()).count("kernels (sparse") == str(again.explain()).count("an earlier decision") == 3
    with cupy.Stream(non_blocking=True) as stream:
        call = again.bind(*operands)
        stream.begin_capture()
        call()
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert machine.launches[-1].done


@on_fake_cuda
def test_a_long_sum_is_split_only_if_the_workspace_allows():
    a = to.BlockTensor([[10**6]], {(0,): np.zeros(10**6)})
    a = to.BlockTensor.from_flat(a.structure, cupy.empty(a.data.shape))
    for workspace, is_split in (("default", True), (0, False)):
        to.contract("i,i", a, a, workspace=workspace)
        assert (machine.launches[-1].name == "kernel add_splits") == is_split


@on_fake_cuda
def test_unaligned_data_is_copied():
    (a,) = on_the_fake("ac->")
    shifted = cupy.MemoryPointer(cupy.alloc(a.data.nbytes + 8).mem, 1)
    odd = to.BlockTensor.from_flat(a.structure, cupy.ndarray(a.data.shape, a.dtype, shifted))
    with to.Contraction("ac,ac->ac", a, a, out=a) as op:
        op.execute(a, odd, out=odd)
        assert "aligned copy" in str(op.explain())


@on_fake_cuda
def test_what_cutensor_lacks_is_declined():
    for expression, reason in (("ac,ac->a", "no batch mode"), ("ac,ac->", "1 to 32 modes"), ("ac->ca", "two factors")):
        with pytest.raises(ValueError, match=reason):
            to.einsum(expression, *on_the_fake(expression), engine="cutensor")
