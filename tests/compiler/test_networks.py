"""Networks give the right answer, however they are ordered, sliced, batched and fused."""

import dataclasses
import functools
import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler import joining
from tensorops.runtime.device import get_device
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.networks import chain, exact, grid, interleaved, tangle

GRID = grid(np.random.default_rng(0), 4, 6, open_legs=2)


def built(backend, network, **options):
    placed = [backend.put(array) for array in network[0]]
    return to.Contraction(*interleaved(placed, *network[1:]), **options), placed


def assert_right(result, network, tolerance=1e-12):
    scale = exact([np.abs(array) for array in network[0]], *network[1:])
    np.testing.assert_array_less(np.abs(result - exact(*network)), tolerance * scale + 1e-300)


@pytest.mark.parametrize("seed", range(60))
def test_any_network(backend, seed):
    rng = np.random.default_rng([6, seed])
    dtype = ["float64", "complex128", "float32", "complex64"][seed % 4]
    arrays, terms, output = tangle(rng, int(rng.integers(3, 25)), dtype)
    conj, constants = ([n for n in range(len(arrays)) if rng.random() < share] for share in (0.3, 0.5 * (seed % 3)))
    operation, placed = built(backend, (arrays, terms, output), conj=conj, constants=constants, tune_seconds=0.1)
    with operation:
        result = backend.get(operation.execute(*(x for n, x in enumerate(placed) if n not in constants)))
    conjugated = [array.conj() if n in conj else array for n, array in enumerate(arrays)]
    assert_right(result, (conjugated, terms, output), 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("seed", range(24))
def test_any_slicing(backend, seed):
    rng = np.random.default_rng([7, seed])
    extents = dict(zip("abcdefg", rng.integers(5, 14, 7).tolist(), strict=True))
    expr = ["abc,cde,efa,gbdf->g", "abc,bde,cdf,efg->ga", "ab,acd,bef,dg,fg->ceg", "abg,bcg,cdg,de,f->fage"][seed % 4]
    dtype = ["float64", "int64", "complex128"][seed % 3]
    arrays = [cases.view(rng, [extents[m] for m in term], dtype) for term in expr.split("->")[0].split(",")]
    expected, placed = np.einsum(expr, *arrays, optimize=True), [backend.put(array) for array in arrays]
    limit = to.Contraction(expr, *placed, autotune="incremental", workspace=0).explain().workspace_bytes // 3
    c = cases.view(rng, expected.shape, dtype, writable=True)
    with to.Contraction(expr, *placed, memory_limit=max(limit, 1024), autotune="incremental") as operation:
        result = backend.get(operation.execute(*placed, alpha=2, beta=3, out=backend.put(c.copy())))
        assert operation.explain().slices > 1
        assert operation.explain().workspace_bytes <= max(limit, 1024)
    np.testing.assert_allclose(result, 2 * expected + 3 * c, atol=1e-12 * np.abs(expected).max() * (dtype != "int64"))


def test_other_arrays_scalars_and_results_in_every_call(backend):
    operation, placed = built(backend, GRID)
    results = [operation.execute(placed[0] * n, *placed[1:], alpha=n % 3 + 1) for n in range(1, 12)]
    for n, result in enumerate(results, start=1):
        assert_right(backend.get(result) / n / (n % 3 + 1), GRID)


def test_a_bound_call_reads_its_arrays_again(backend):
    operation, placed = built(backend, GRID)
    placed[3] = placed[3].copy()
    step = operation.bind(*placed)
    step()
    placed[3] *= 2
    assert_right(backend.get(step()) / 2, GRID)


@pytest.mark.parametrize("memory_limit", [None, "16KiB"])
def test_out_may_be_an_operand(backend, memory_limit):
    matrices = list(np.random.default_rng(0).normal(size=(4, 40, 40)))
    operation, placed = built(backend, chain([m.copy() for m in matrices]), memory_limit=memory_limit)
    assert_right(backend.get(operation.execute(*placed, out=placed[0])), chain(matrices))


def test_a_chain_of_ten_thousand_matrices(backend):
    angles = np.random.default_rng(0).normal(size=10_000)
    rotations = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)
    placed = list(backend.put(rotations.copy()))
    with to.Contraction(*interleaved(*chain(placed))) as operation:
        result = backend.get(operation.execute(*placed))
        assert operation.explain().workspace_bytes < 2**22
    np.testing.assert_allclose(result[:, 0], [np.cos(angles.sum()), np.sin(angles.sum())], atol=1e-10)


def test_a_mode_of_one_operand_is_summed_first(backend):
    ones = [backend.put(np.ones((300, 300)))] * 3
    with to.Contraction("ab,cd,ef->", *ones) as operation:
        assert backend.get(operation.execute(*ones)) == 300.0**6
        assert operation.explain().flops < 4 * 300**2


@pytest.mark.parametrize("scalar", [np.array(2.0), np.full((1, 1), 2.0)], ids=["no axes", "unit axes"])
def test_a_scalar_times_a_large_operand(backend, scalar):
    placed = [backend.put(array) for array in (scalar, np.ones((32, 32, 32)), np.ones((32, 32)))]
    result = to.contract("xy"[: scalar.ndim] + ",abd,da->b", *placed, optimize="input-order")
    np.testing.assert_array_equal(backend.get(result), np.full(32, 2048.0))


def test_an_empty_sum(backend):
    arrays = [backend.put(np.ones(shape)) for shape in [(3, 4), (4, 0), (0, 5), (5, 2)]]
    result = to.contract("ab,bc,cd,de->ae", *arrays, beta=2, c=backend.put(np.ones((3, 2))), memory_limit=0)
    np.testing.assert_array_equal(backend.get(result), np.full((3, 2), 2.0))


# Constants


def test_constants_are_copied_and_their_steps_are_done_once(backend):
    matrices = list(np.random.default_rng(0).normal(size=(4, 30, 30)))
    operation, placed = built(backend, chain([m.copy() for m in matrices]), constants=(0, 1, -2))
    for constant in placed[:3]:
        constant[...] = np.nan
    assert_right(backend.get(operation.execute(placed[3])), chain(matrices))
    assert operation.explain().flops == 2 * 30**3
    assert "2 steps on constants are done already" in str(operation.explain())
    out = operation.bind(placed[3], beta=1, out=backend.put(np.zeros((30, 30))))()
    assert_right(backend.get(out), chain(matrices))
    with pytest.raises(ValueError, match=r"takes 1 operand\(s\) besides its 3 constant\(s\), not 4"):
        operation.execute(*placed)
    with pytest.raises(ValueError, match=r"operand 3 has shape \(2, 30\)"):
        operation.execute(placed[3][:2])


@pytest.mark.parametrize("memory_limit", [None, "24KiB"])
@pytest.mark.parametrize("constants", [range(16), range(9)], ids=["all", "half"])
def test_constants_under_a_memory_limit(backend, constants, memory_limit):
    operation, placed = built(backend, GRID, constants=constants, memory_limit=memory_limit, autotune="incremental")
    assert_right(backend.get(operation.execute(*placed[len(constants) :])), GRID)


def test_a_function_reads_its_constants_on_every_call():
    for value in (1.0, 2.0):
        assert to.contract("i,i,i", np.full(3, value), np.ones(3), np.ones(3), constants=[0]) == 3 * value


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"constants": (3,)}, ValueError, "constants names operand 3, but there are 3"),
        ({"constants": "0"}, TypeError, "constants='0' must list the positions"),
        ({"constants": (2,)}, TypeError, "operand 2 is a constant, so it must be an array"),
        ({"memory_limit": "lots"}, ValueError, "memory_limit='lots' is not a limit such as"),
        ({"memory_limit": -1}, ValueError, "memory_limit=-1 is not"),
    ],
)
def test_wrong_network_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        to.Contraction("i,i,i", np.ones(3), np.ones(3), to.TensorSpec(3, "float64"), **keywords)


# Memory


def test_the_measured_peak_is_within_the_limit():
    network, limit = grid(np.random.default_rng(0), 5, 10), 2**20
    with to.Contraction(*interleaved(*network), memory_limit=" 1 mib ", tune_seconds=0.2) as operation:
        operation.execute(*network[0])
        gc.collect()
        tracemalloc.start()
        result = operation.execute(*network[0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert operation.explain().slices > 1
    assert peak <= limit
    assert result == pytest.approx(exact(*network))


def test_work_common_to_all_slices_is_done_once():
    shapes = [(8, 500), (500, 8), (8, 4000), (4000, 4000)]
    specs, path = [to.TensorSpec(shape, "float64") for shape in shapes], [(0, 1), (0, 2), (0, 1)]
    whole, sliced = (
        to.Contraction("ab,bc,cd,de->a", *specs, optimize=path, memory_limit=limit).explain()
        for limit in (None, "64KiB")
    )
    assert (whole.slices, sliced.flops) == (1, whole.flops)
    assert "1 steps common to all" in str(sliced)


def test_a_long_mode_is_cut_into_ranges_even_if_it_is_prime():
    rng = np.random.default_rng(0)
    network = [rng.normal(size=shape) for shape in [(1009, 30), (30, 30), (30, 2)]], *chain(range(3))[1:]
    with to.Contraction(*interleaved(*network), optimize="input-order", memory_limit="100KiB") as operation:
        assert_right(operation.execute(*network[0]), network)
        assert operation.explain().slices == 4


def test_many_slices_add_up_accurately():
    x = np.full(2**16, 0.1, "float32")
    with to.Contraction("i,i,i->", x, x, x, memory_limit=1024) as operation:
        assert operation.execute(x, x, x) == pytest.approx(2**16 * float(x[0]) ** 3, rel=4e-7)
        assert operation.explain().slices >= 500


@pytest.mark.parametrize("seed", range(100))
def test_any_path_of_large_tensors_is_planned_within_the_limit(seed):
    """Layouts are chosen only for tensors larger than the tests can afford to compute."""
    rng = np.random.default_rng([8, seed])
    count, extents = int(rng.integers(3, 9)), rng.choice([1, 2, 31, 64, 200], 7)
    terms = [rng.integers(0, 7, rng.integers(0, 5)).tolist() for _ in range(count)]
    specs = [to.TensorSpec(extents[term].tolist(), "float32", order=rng.choice(["C", "F"])) for term in terms]
    output = [*dict.fromkeys(itertools.chain(*terms))][: rng.integers(0, 4)]
    path = [rng.choice(left, 2, replace=False) for left in range(count, 1, -1)]
    operation = to.Contraction(*interleaved(specs, terms, output), optimize=path, memory_limit=2**22)
    assert operation.explain().workspace_bytes <= 2**22


def test_a_limit_that_cannot_be_met_is_refused_with_the_numbers(backend):
    with pytest.raises(MemoryError, match=r"the intermediates need .* memory limit of 100 bytes"):
        built(backend, GRID, memory_limit=100, tune_seconds=0.1)[0].plan()


def test_a_path_that_would_run_for_years_is_refused(backend):
    arrays, terms, output = grid(np.random.default_rng(0), 20, 8)
    specs = [to.TensorSpec(array.shape, "float64", device=backend.device) for array in arrays]
    with pytest.raises(ValueError, match=r"about [\d.e+]+ years on this device, for [\d.e+]+ multiply-adds"):
        to.Contraction(*interleaved(specs, terms, output), tune_seconds=0.1).plan()


# Scaled results


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("value", [2.0**10, 2.0**-10])
def test_a_scaled_result_goes_beyond_the_range(backend, dtype, value):
    operation, placed = built(backend, chain([np.full((4, 4), value, dtype)] * 150), tune_seconds=0.1)
    mantissa, exponent = operation.execute_scaled(*placed, alpha=-2)
    logarithm = np.log10(2) + 150 * np.log10(value) + 149 * np.log10(4)
    assert (exponent, mantissa.dtype) == (np.floor(logarithm), dtype)
    np.testing.assert_allclose(backend.get(mantissa), -(10 ** (logarithm % 1)), max(np.finfo(dtype).eps, 1e-12))


def test_scaled_slices_differ_widely_and_some_are_zero(backend):
    rng = np.random.default_rng(0)
    a, b, c = rng.random((64, 40)), rng.random((40, 64)), rng.random((64, 64))
    a[:32], b[:, 10:] = 0, b[:, 10:] * 1e-200
    operation, placed = built(
        backend, ([a * 1e300, b * 1e300, c * 1e-30], [[0, 1], [1, 2], [0, 2]], [0]), memory_limit="12KiB"
    )
    mantissa, exponent = operation.execute_scaled(*placed)
    np.testing.assert_allclose(backend.get(mantissa) * 10.0 ** (exponent - 570), np.einsum("ij,jk,ik->i", a, b, c))


def test_scaled_zeros_and_integers():
    mantissa, exponent = to.Contraction("i,i", np.zeros(3), np.ones(3)).execute_scaled(np.zeros(3), np.ones(3))
    assert (mantissa, exponent) == (0, 0)
    with pytest.raises(TypeError, match="pass dtype=float"):
        to.Contraction("i,i", [1], [2]).execute_scaled([1], [2])


# On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "int32", "bool", "complex128"])
def test_tiny_steps_share_a_few_launches(dtype):
    import cupy

    rng = np.random.default_rng(0)
    matrices = [np.eye(24)[rng.permutation(24)].astype(dtype if n % 7 else "bool") for n in range(300)]
    placed = [cupy.asarray(matrix) for matrix in matrices]
    with to.Contraction(*interleaved(*chain(placed)), tune_seconds=0.1) as operation:
        np.testing.assert_array_equal(operation.execute(*placed).get(), functools.reduce(np.matmul, matrices))
        assert operation._plans.first.plan.launches < 30


@pytest.mark.gpu
@pytest.mark.parametrize("memory_limit", [None, "64KiB"])
def test_a_network_in_the_users_graph(memory_limit):
    import cupy

    placed, stream = [cupy.asarray(array) for array in GRID[0]], cupy.cuda.Stream(non_blocking=True)
    with to.Contraction(*interleaved(placed, *GRID[1:]), memory_limit=memory_limit, tune_seconds=0.1) as operation:
        step = operation.bind(*placed, stream=stream)
        stream.synchronize()
        with stream:
            stream.begin_capture()
            result = step()
            stream.end_capture().launch(stream)
        stream.synchronize()
        assert_right(result.get(), GRID)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("expr", "extents"),
    [
        ("zu,ijk,zui,zj->zuk", {"z": 3001, "u": 128, "i": 5, "j": 5, "k": 7}),
        ("eijk,ai,bj,ck->eabc", {"e": 4001, "i": 7, "j": 7, "k": 7, "a": 9, "b": 9, "c": 9}),
        ("ab,bc,cd->ad", {"a": 300_000, "b": 8, "c": 6, "d": 8}),
    ],
)
def test_fused_steps(expr, extents, monkeypatch):
    import cupy

    from tensorops.engines import kernels

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=[extents[m] for m in term]) for term in expr.split("->")[0].split(",")]
    placed, expected = [cupy.asarray(array) for array in arrays], np.einsum(expr, *arrays, optimize=True)
    apart, engines = joining._apart, set()
    monkeypatch.setattr(joining, "_apart", lambda *steps: dataclasses.replace(apart(*steps), seconds=np.inf))
    monkeypatch.setattr(joining, "_LEAST_SHARE_SAVED", 0)  # Slow candidates for the steps apart would fall under it.
    monkeypatch.setattr(kernels, "SHORT_LIST", 2)
    optimize, explanations = "dp" if len(arrays) > 3 else "input-order", []
    for _ in itertools.islice(each_candidate(), 5):
        # Deterministic, or a busy machine would run out of time for trying to fuse.
        with to.Contraction(expr, *placed, optimize=optimize, deterministic=True) as operation:
            result = operation.execute(*placed, alpha=2, beta=-1, c=cupy.asarray(expected, order="C"))
            explanations.append(str(operation.explain()))
            np.testing.assert_allclose(result.get(), expected, atol=1e-11, err_msg=explanations[-1])
            steps = operation._plans.first.plan.steps
            engines |= {choice.decision.engine for step, choice in steps if len(step.problem.product.factors) > 2}
    assert engines >= ({"kernels", "cutensor"} if len(arrays) == 3 else {"kernels"}), "\n".join(explanations)


@pytest.mark.gpu
def test_host_operands_and_constants_go_to_the_gpu():
    with to.Contraction(*interleaved(*GRID), constants=range(5), device="cuda") as operation:
        assert_right(operation.execute(*GRID[0][5:]), GRID)
        mantissa, exponent = operation.execute_scaled(*GRID[0][5:])
        assert_right(mantissa * 10.0**exponent, GRID)


# Under a semiring

SEMIRINGS = {
    "max_plus": (np.maximum, np.add),
    "log": (np.logaddexp, np.add),
    "boolean": (np.logical_or, np.logical_and),
    "own": (np.maximum, np.minimum),
}


@pytest.mark.parametrize("how", ["whole", "sliced", "progress"])
@pytest.mark.parametrize("name", SEMIRINGS)
def test_a_ring_under_a_semiring(backend, name, how):
    (add, multiply), rng = SEMIRINGS[name], np.random.default_rng(0)
    *matrices, c = rng.random((7, 24, 24)) < 0.06 if name == "boolean" else rng.normal(size=(7, 24, 24))
    power = functools.reduce(lambda x, y: add.reduce(multiply(x[:, :, None], y), axis=1), matrices)
    semiring = (lambda x, y: np.where(x > y, x, y), "min", -np.inf) if name == "own" else name
    limit = None if how == "whole" else 4 * c.nbytes // 3
    options = {"semiring": semiring, "memory_limit": limit, "constants": [0, 1]}
    operation, placed = built(backend, (matrices, [[n, (n + 1) % 6] for n in range(6)], [0]), **options)
    result = operation.execute(*placed[2:], beta=1, c=backend.put(c[0]), progress=how == "progress")
    np.testing.assert_allclose(backend.get(result), add(power.diagonal(), c[0]))
    assert (operation.explain().slices > 1) == (how != "whole")
    with pytest.raises(ValueError, match="this has a semiring"):
        operation.execute_scaled(*placed[2:])


# Edges


@pytest.mark.parametrize("aliased", [False, True])
def test_no_memory_at_all_is_refused(aliased):
    x = np.ones((64, 64))
    with pytest.raises(MemoryError, match="memory limit of 0 bytes"):
        to.contract("ij,jk,kl", x, x, x, out=x if aliased else None, memory_limit=x.nbytes * aliased)


def test_a_result_that_fills_the_free_memory_leaves_some_for_the_steps(monkeypatch):
    monkeypatch.setattr(type(get_device("cpu")), "free_memory", lambda _: 2**20)
    tall = np.ones((400, 4))
    np.testing.assert_array_equal(to.einsum("ij,jk,lk", tall, np.eye(4), tall), np.full((400, 400), 4.0))


def test_a_broadcast_constant_takes_no_room(backend):
    everywhere, row = backend.put(np.broadcast_to(np.arange(3.0), (10**11, 3))), backend.put(np.ones(3))
    assert "done already" not in str(to.Contraction("ij,j->j", everywhere, row, constants=[0]).explain())
    few = backend.put(np.broadcast_to(np.arange(3.0), (10, 3)))
    np.testing.assert_array_equal(
        backend.get(to.Contraction("ij,j->j", few, row, constants=0).execute(row)), [0, 10, 20]
    )


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e20), ("float64", 1e200)])
def test_scaling_keeps_elements_far_below_the_largest(backend, dtype, large):
    a, b = (backend.put(np.array(values, dtype)) for values in ([large, 1 / large], [1 / large, large]))
    mantissa, exponent = to.Contraction("i,i->", a, b).execute_scaled(a, b)
    assert (backend.get(mantissa), exponent) == (pytest.approx(2), 0)


def test_scaling_a_complex_number_whose_magnitude_overflows(backend):
    z = backend.put(np.array([1.5e308 + 1.5e308j]))
    mantissa, exponent = to.Contraction("i,i,i->", z, z, z).execute_scaled(z, z, z)
    assert (backend.get(mantissa), exponent) == (pytest.approx((1.5 + 1.5j) ** 3), 924)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"autotune": "none"},
        {"precision": "tf32"},
        {"workspace": "min"},
        {"engine": "cutensor"},
        {"engine": "gemm"},
        {"engine": "kernels"},
    ],
    ids=str,
)
def test_a_float16_intermediate_does_not_overflow(backend, keywords):
    if backend.device == "cpu" and "engine" in keywords:
        pytest.skip("these engines need a GPU")
    size = 16 if backend.device == "cpu" else 1024
    rng = np.random.default_rng(0)
    a, b, c = ((scale * rng.uniform(0.5, 1, (size, size))).astype("float16") for scale in (200, 200, 0.1 / size**2))
    expected = a.astype(float) @ b.astype(float) @ c.astype(float)
    result = to.einsum("ij,jk,kl->il", *map(backend.put, (a, b, c)), optimize=[(0, 1), (0, 1)], **keywords)
    np.testing.assert_allclose(backend.get(result), expected, rtol=2e-3)
