"""Nested loops over slices: a step runs once for the slices that do not affect it, with the same pointers if it can."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler import loops, lower
from tests.support.backends import Gpu
from tests.support.networks import exact, grid, interleaved, tangle


def with_cuts(network, path, modes):
    """What `optimize` reads of a cotengra tree."""
    return SimpleNamespace(inputs=network[1], sliced_inds=modes, get_path=lambda: path)


def schedule_of(operation):
    return operation._plans.last_used.plan.schedule


@pytest.fixture(params=["in place", "gathered"])
def reading(request, monkeypatch):
    """The CPU has no graphs, but it can show that the copies that a graph needs are right."""
    if request.param == "gathered":
        monkeypatch.setattr(lower, "replays_slices", lambda _: True)
        monkeypatch.setattr(lower, "_FEWEST_TO_REPLAY", 2)
        monkeypatch.setattr(lower, "_SHARE_FOR_GATHERS", 1e6)
    return request.param


@pytest.fixture
def launches(monkeypatch):
    stages, launch = [], loops.LoopRun._launch
    monkeypatch.setattr(loops.LoopRun, "_launch", lambda *given: (stages.append(given[1]), launch(*given)))
    return stages


@pytest.fixture
def always_nested(monkeypatch):
    """On a GPU, launches take most of such a small network's time, so nesting would gain too little."""
    monkeypatch.setattr("tensorops.paths.slicing._LEAST_GAIN_FROM_NESTING", 0)


@pytest.mark.usefixtures("always_nested")
def test_a_step_runs_once_for_the_slices_that_do_not_affect_it(backend, reading, launches):
    rng = np.random.default_rng(0)
    shapes = [(3, 5, 200), (200, 200), (200, 4), (4, 5, 3)]
    network = [rng.normal(size=shape) for shape in shapes], [[0, 1, 2], [2, 3], [3, 4], [4, 1, 0]], []
    placed, tree = list(map(backend.put, network[0])), with_cuts(network, [(0, 1), (0, 2), (0, 1)], [4, 0])
    with to.Contraction(*interleaved(placed, *network[1:]), optimize=tree) as operation:
        assert backend.get(operation.execute(*placed)) == pytest.approx(exact(*network))
        assert operation.explain().flops == 2 * (3 * 5 * 200 * 200 + 12 * 5 * 200 + 12 * 5)
        (body,) = operation._plans.last_used.plan.executable.bodies.values()
    counts = Counter(map(id, launches))
    assert {depth: counts[id(stage)] for depth, stage in body.nest} == {1: 3, 2: 12}
    if reading == "gathered":
        assert [stage.moves for _, stage in body.nest] == [True, False, True, False]


@pytest.mark.parametrize("seed", range(30))
def test_any_cuts_of_any_network(backend, reading, seed):
    rng = np.random.default_rng([12, seed])
    network = arrays, terms, output = tangle(rng, int(rng.integers(4, 12)), ["float64", "complex128"][seed % 2], 3)
    placed, constants = list(map(backend.put, arrays)), [0, 1] * (seed % 5 == 0)
    path = [tuple(rng.choice(left, 2, replace=False)) for left in range(len(arrays), 1, -1)]
    tree = with_cuts(network, path, rng.permutation([*dict.fromkeys(itertools.chain(*terms))])[:4].tolist())
    expected, scale = exact(*network), exact([np.abs(array) for array in arrays], terms, output).max()
    with to.Contraction(*interleaved(placed, terms, output), optimize=tree, constants=constants) as operation:
        variables = placed[len(constants) :]
        mantissa, exponent = operation.execute_scaled(*variables)
        for result in (operation.execute(*variables), mantissa * 10.0**exponent):
            np.testing.assert_allclose(backend.get(result), expected, atol=1e-12 * scale)


@pytest.mark.usefixtures("always_nested")
def test_nesting_saves_work_within_the_limit_and_with_ragged_cuts(backend, reading):
    network = grid(np.random.default_rng(0), 4, 9, open_legs=1)
    placed = list(map(backend.put, network[0]))
    options = {"memory_limit": "100KiB", "optimize": "greedy"}
    with to.Contraction(*interleaved(placed, *network[1:]), **options) as operation, ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            np.testing.assert_allclose(backend.get(operation.execute(*placed, executor=executor)), exact(*network))
        nested, schedule = operation.explain(), schedule_of(operation)
        assert len(schedule.loop.bodies) > 1
        assert nested.workspace_bytes <= 100 * 2**10
    slicing = schedule.loop.slicing
    flat = sum(
        slicing.runs_of(shape, len(shape)) * step.problem.flops
        for shape, body in schedule.loop.bodies.items()
        for step in body.steps
    )
    is_crowded = reading == "gathered" and isinstance(backend, Gpu)  # The forced copies leave no room to keep a step.
    assert nested.flops == flat if is_crowded else nested.flops < flat


@pytest.mark.gpu
def test_a_gpu_replays_the_steps_of_a_slice_as_graphs(monkeypatch):
    monkeypatch.setattr(lower, "_SHARE_FOR_GATHERS", 4)  # These intermediates are little larger than the operands.
    gpu_backend = Gpu()
    network = grid(np.random.default_rng(0), 6, 4)
    placed = list(map(gpu_backend.put, network[0]))
    with to.Contraction(*interleaved(placed, *network[1:]), memory_limit="32KiB", tune_seconds=0.3) as operation:
        for scale in (1, 2):
            result = operation.execute(placed[0] * scale, *placed[1:])
            assert gpu_backend.get(result) == pytest.approx(scale * exact(*network))
        assert all(body.gathers for body in schedule_of(operation).loop.bodies.values())


@pytest.mark.parametrize(
    ("dtype", "size"), [("float64", 1e300), ("complex128", 1e-300), ("float32", 1e37), ("float32", 1e-37)]
)
def test_a_scaled_ring_is_sliced_no_more_than_a_plain_one(backend, dtype, size):
    rng, terms = np.random.default_rng(0), [[n, (n + 1) % 30] for n in range(30)]
    matrices = [(rng.random((64, 64)) / 32).astype(dtype) for _ in terms]
    placed = [backend.put(matrix * np.array(size, dtype)) for matrix in matrices]
    options = {"memory_limit": 3 * matrices[0].nbytes, "optimize": "input-order"}
    with to.Contraction(*interleaved(placed, terms, []), **options) as operation:
        mantissa, exponent = operation.execute_scaled(*placed)
        assert (operation.explain().slices, operation._in_parts.slices) == (1, 1)
    result = backend.get(mantissa) * 10.0 ** (exponent - 30 * round(np.log10(size)))
    assert result == pytest.approx(exact(matrices, terms, []), rel=1000 * float(np.finfo(dtype).eps))
