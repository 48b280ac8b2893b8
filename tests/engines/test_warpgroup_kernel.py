"""The warpgroup kernel: its tilings compile anywhere, and on Hopper they give exact results for small integers."""

from functools import partial

import numpy as np
import pytest

import tensorops as to
from tensorops.problem.pairing import pairing_of
from tensorops.runtime.device import get_device
from tests.engines.test_gpu_engines_offline import HOPPER, problem_of
from tests.support.candidates import each_candidate
from tests.support.cases import pick

kernels = pytest.importorskip("tensorops.engines.kernels")


def searcher(expr, shapes, dtypes, workspace=2**34):
    problem = problem_of(to.Contraction(expr, *map(to.TensorSpec, shapes, dtypes)))
    return partial(kernels.warpgroup_search.search, problem, pairing_of(problem), False, HOPPER, workspace)


@pytest.mark.parametrize(("dtype", "packed"), [("bfloat16", 0), ("float32", 1), ("complex64", 2)])
def test_it_compiles(dtype, packed):
    found = searcher("akbc,jk->cjba", [(48, 33, 40, 48), (16, 33)], [dtype] * 2)()
    layout = next(one.layout for one in found if one.layout.tiling.packed == packed)
    assert kernels.compiler.compile_source(kernels.warpgroup_kernel.generate(layout, 132).source, 90).startswith(
        b"\x7fELF"
    )


def test_a_tiling_is_rebuilt_from_its_name_only_if_the_problem_can_have_it():
    search = searcher("ik,kj", [(999, 4000), (4000, 777)], ["float32"] * 2)
    for estimate in search()[:20]:
        assert [found.layout.tiling for found in search(estimate.layout.tiling.name)] == [estimate.layout.tiling]
    assert search("warpgroup 128x128x64, rows from 0, 3 stages")
    for rest in ["128x128", "0x128x64", "128x256x16", "128x128x128", "512x128x16", "1000x8x16"]:
        assert search(f"warpgroup {rest}, rows from 0, 3 stages") == []
    for rest in ["8 stages", "3 stages, 64 splits", "3 stages, 1 result buffers", "3 stages, 3 packed"]:
        assert search(f"warpgroup 128x128x64, rows from 0, {rest}") == []


def test_without_workspace_nothing_is_packed_or_split():
    tilings = [one.layout.tiling for one in searcher("ik,kj", [(200, 9000), (9000, 200)], ["float32"] * 2, 0)()]
    assert {(tiling.packed, tiling.splits) for tiling in tilings} == {(0, 1)}


def test_an_operand_of_another_type_is_never_gathered():
    layouts = [one.layout for one in searcher("ik,kj", [(900, 900)] * 2, ["float16", "float32"])()]
    assert {(one.tiling.pairing.left, one.tiling.packed) for one in layouts} == {(0, 2), (1, 0), (1, 1), (1, 2)}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_of_any_contraction(seed, monkeypatch):
    import cupy

    if get_device("cuda:0").chip.architecture != 90:
        pytest.skip("only Hopper has warpgroup instructions")
    rng = np.random.default_rng([15, seed])

    def some_of_each_method(found, _):
        shuffled = (found[n] for n in rng.permutation(len(found)))
        return list({(one.layout.tiling.packed, one.layout.tiling.buffers > 0): one for one in shuffled}.values())

    def only_warpgroup(problem, request, candidates=kernels.candidates):
        if len(problem.inputs) < 2 or not pairing_of(problem):
            return candidates(problem, request)
        with monkeypatch.context() as patches:
            patches.setattr(kernels, "diverse_short_list", some_of_each_method)
            return offered.setdefault(problem, list(kernels._warpgroup(problem, request))[:3])

    # With few blocks each takes many tiles, and so the bands and the panels that are kept come into play.
    offered, generate, blocks = {}, kernels.warpgroup_kernel.generate, pick(rng, [3, 132])
    monkeypatch.setattr(kernels, "SMALLEST_TILED_POINTS", 0)
    monkeypatch.setattr(kernels, "candidates", only_warpgroup)
    monkeypatch.setattr(kernels.warpgroup_kernel, "generate", lambda layout, _: generate(layout, blocks))
    monkeypatch.setattr(kernels.warpgroup.tiling, "_BAND", 2)

    labels, extents = iter("abcdefghij"), {}
    sides = []
    for count, volume in [
        (rng.integers(2), 3),
        (rng.integers(1, 4), 700),
        (rng.integers(1, 3), 300),
        (rng.integers(1, 3), pick(rng, [30, 90, 900])),
    ]:
        sides.append([next(labels) for _ in range(count)])
        extents |= {label: max(2, round(volume ** (1 / count) * rng.uniform(0.5, 1.5))) for label in sides[-1]}
    if seed % 3:  # Extents that allow wide accesses and bulk copies.
        extents = {label: -(-extent // 8) * 8 if extent > 4 else extent for label, extent in extents.items()}
    batch, rows, columns, inner = sides
    terms = ["".join(rng.permutation(batch + modes)) for modes in (rows + inner, columns + inner, rows + columns)]
    dtype = ["float32", "complex64", "float16", "float32", "bfloat16"][seed % 5]
    dtypes = [dtype, pick(rng, [dtype, "float16", "int8"] if dtype[-2:] in ("32", "64") else [dtype]), dtype]
    values = [
        rng.integers(-2, 3, [*map(extents.get, term), 2]) @ [1, 1j * (own == "complex64")]
        for term, own in zip(terms, dtypes, strict=True)
    ]
    a, b, c = (
        cupy.asarray((x if own == "complex64" else x.real).astype(own)) for x, own in zip(values, dtypes, strict=True)
    )
    expr, conj, beta = "{},{}->{}".format(*terms), [n for n in (0, 1) if rng.random() < 0.4], pick(rng, [0, 0, 3])
    factors = [x.conj() if n in conj else x for n, x in enumerate(values[:2])]
    expected = 2 * np.einsum(expr, *factors, optimize=True) + beta * values[2]
    expected = (expected if dtype == "complex64" else expected.real).astype(dtype)
    precision = pick(rng, ["full", "full", "tf32"])
    for _ in each_candidate():
        out = c.copy() if beta else cupy.asarray(np.full(c.shape, np.nan, dtype))
        with to.Contraction(expr, a, b, conj=conj, out=out, engine="kernels", precision=precision) as operation:
            operation.execute(a, b, alpha=2, beta=beta, out=out)
            assert "(warpgroup" in str(operation.explain())
            assert (out.get() == expected).all(), operation.explain()
