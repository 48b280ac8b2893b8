"""The calls that a framework's compiled code repeats without checks. The fake CUDA is no evidence about a GPU."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tensorops.runtime.arrays import layout_of
from tensorops.transforms import fixed_shapes
from tensorops.transforms.invocations import source_for
from tensorops.transforms.recipes import GRADIENTS, Recipe
from tests.runtime.test_cuda_ordering import launches_of, matrices, new_stream
from tests.support.fake_cuda import cupy, machine, on_fake_cuda

CHAIN = "ij,jk,kl->il"
each_stream = pytest.mark.parametrize("is_default", [True, False])


def recipe_for(expression, **keywords):
    return Recipe(source_for(json.dumps(["contract", expression, keywords])))


def fixed_call(recipe, arrays, numbers=(1,)):
    return fixed_shapes.call_for(recipe, tuple(layout_of(x, 0)[:4] for x in arrays), arrays, numbers)


def addresses(arrays):
    return [x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr for x in arrays]


def test_other_arrays_and_scalars_give_their_own_results():
    rng, recipe = np.random.default_rng(0), recipe_for(CHAIN).then(GRADIENTS, [0], [2, 0, 1])
    for turn, alpha in enumerate([0.5, -3.0, 0.25]):
        a, b, c, seed = arrays = [rng.normal(size=shape) for shape in [(2, 3), (3, 4), (4, 5), (2, 5)]]
        fixed = fixed_call(recipe, arrays, [alpha])
        outs = [np.empty(layout.shape) for layout in fixed.results]
        assert fixed.try_launch(addresses(arrays + outs), [alpha], 0) == (turn > 0)
        if not turn:
            fixed.run(arrays, [alpha], outs, None)
        for out, expected in zip(outs, [(a @ b).T @ seed, seed @ (b @ c).T, a.T @ seed @ c.T], strict=True):
            np.testing.assert_allclose(out, alpha * expected)


def test_a_hot_call_is_tuned_and_then_takes_the_new_plan():
    *arrays, out = np.ones((3, 200, 200))
    fixed, pointers = fixed_call(recipe_for("ij,jk->ik"), arrays), addresses([*arrays, out])
    fixed.run(arrays, [1], [out], None)
    plans = fixed._program._plans
    plans.first.calls_until_tuning, untuned = 0, plans.first.plan
    assert [fixed.try_launch(pointers, [1], 0) for _ in range(2)] == [True, False]
    fixed.run(arrays, [1], [out], None)
    plans.promotion.result()
    fixed.run(arrays, [1], [out], None)
    out[...] = 0
    assert fixed.try_launch(pointers, [1], 0)
    assert (out == 200).all()
    assert [plan is not untuned for _, plan, _ in fixed._known.values()] == [True]


def test_the_limit_on_tunings_recovers_with_time():
    limit = fixed_shapes.RateLimit(burst=2, seconds=10)
    assert list(map(limit.allows, [0, 1, 2, 10, 11, 99, 99, 99])) == [True, True, False, True, False, True, True, False]


def checked_once(stream, **keywords):
    *arrays, out = matrices(4)
    fixed = fixed_call(recipe_for(CHAIN, engine="gemm", autotune="none", **keywords), arrays)
    fixed.run(arrays, [1], [out], stream or None)
    return fixed


@each_stream
@on_fake_cuda
def test_a_repeat_is_queued_on_its_stream_with_that_streams_workspace(is_default):
    stream = cupy.Stream.null if is_default else new_stream()
    fixed = checked_once(stream.ptr)
    with stream:
        calls = [matrices(4) for _ in range(3)]
    for arrays in calls + calls:
        launches = launches_of(fixed.try_launch, addresses(arrays), [1], stream.ptr)
        assert set(addresses(arrays)) <= {pointer for one in launches for pointer in one.pointers}
        assert {one.stream for one in launches} == {stream.ptr}
        assert {memory.pool_stream for one in launches for memory in one.allocations if memory} == {stream.ptr}
        assert not launches[-1].done


@each_stream
@on_fake_cuda
def test_a_repeat_on_the_same_memory_becomes_one_graph(is_default):
    stream, arrays = cupy.Stream.null if is_default else new_stream(), matrices(4)
    fixed = checked_once(stream.ptr)
    runs = [launches_of(fixed.try_launch, addresses(arrays), [1], stream.ptr) for _ in range(20)]
    assert [[node.in_graph for node in nodes] for nodes in (runs[0], runs[-1])] == [[False, False], [True, True]]
    assert [node.pointers for node in runs[-1]] == [node.pointers for node in runs[0]]
    assert runs[-1][1].follows(runs[-1][0])


@on_fake_cuda
def test_every_repeat_has_its_nvtx_range():
    names, arrays = [], matrices(4)
    nvtx = SimpleNamespace(RangePush=names.append, RangePop=lambda: None)
    with mock.patch.dict(os.environ, TENSOROPS_NVTX="1"), mock.patch.dict(sys.modules, {"cupy.cuda.nvtx": nvtx}):
        fixed = checked_once(0, tune_seconds=1.5)  # Other tests have no plan with these options.
        names.clear()
        assert all(fixed.try_launch(addresses(arrays), [1], 0) for _ in range(20))
    assert len(names) == 20


@on_fake_cuda
def test_anything_unusual_is_left_to_the_checks():
    stream, other, arrays = new_stream(), new_stream(), matrices(4)
    fixed, pointers = checked_once(stream.ptr), addresses(arrays)
    blocking, before = checked_once(stream.ptr, blocking=True), len(machine.launches)
    assert not blocking.try_launch(pointers, [1], stream.ptr)
    assert not fixed.try_launch(pointers, [1], other.ptr)
    assert not fixed.try_launch([pointers[0] + 4, *pointers[1:]], [1], stream.ptr)
    stream.begin_capture(machine.GLOBAL)
    assert not fixed.try_launch(pointers, [1], stream.ptr)
    stream.end_capture()
    cupy.Device(1).use()
    assert not fixed.try_launch(pointers, [1], stream.ptr)
    cupy.Device(0).use()
    assert len(machine.launches) == before


@on_fake_cuda
def test_a_plan_is_dropped_only_after_its_last_repeat():
    stream, arrays = new_stream(), matrices(4)
    fixed = checked_once(stream.ptr)
    *_, last = launches_of(fixed.try_launch, addresses(arrays), [1], stream.ptr)
    assert not last.done
    fixed._known.clear()
    assert last.done
