"""What a new shape costs, in plans and in Python calls, and what becomes of the calls that prove hot."""

import gc
import itertools
import math
import string
import sys
import threading

import numpy as np
import pytest

import tensorops as to
from tensorops.api import function_cache
from tensorops.api.generic_operation import GenericOperation
from tensorops.compiler.generic_plan import GenericPlan
from tensorops.plans import generic_call, hot_calls, size_class
from tests.support.background import finish_background_work
from tests.support.call_counts import python_calls
from tests.support.fake_cuda import Subprocess, bindings, cupy, machine, on_fake_cuda

PAIR, NETWORK = "asb,btc->astc", "awc,asb,wvus,cud->bvd"


def operands_of(expression, bond, make=np.ones):
    extents = {"s": 2, "t": 2, "u": 2, "w": 5, "v": 5} | dict(zip("abcd", range(bond, bond + 4), strict=True))
    return [make([extents[label] for label in term], "float64") for term in expression.split("->")[0].split(",")]


def recorded_calls(monkeypatch, owner, name):
    """The arguments of each call of a function from now on."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), function(*arguments))[1])
    return calls


def calls_of_einsum(expression, operands):
    return python_calls(lambda: to.einsum(expression, *operands))


@pytest.mark.parametrize(("expression", "new", "relabelled", "repeated"), [(PAIR, 55, 85, 13), (NETWORK, 80, 110, 14)])
def test_the_python_calls_on_the_cpu(expression, new, relabelled, repeated):
    to.einsum(expression, *operands_of(expression, 40))
    operands = operands_of(expression, 41)
    respelled = expression.translate(str.maketrans(string.ascii_lowercase, string.ascii_uppercase[::-1]))
    counts = [calls_of_einsum(spelling, operands) for spelling in (expression, respelled, expression)]
    assert np.less_equal(counts, [new, relabelled, repeated]).all(), counts


@pytest.mark.parametrize(("expression", "new", "repeated"), [(PAIR, 95, 28), (NETWORK, 135, 48)])
@on_fake_cuda
def test_the_python_calls_on_a_gpu(expression, new, repeated):
    """The fake's own calls are not counted."""
    for _ in range(2):
        to.einsum(expression, *operands_of(expression, 100, cupy.empty))
        finish_background_work()
    operands = operands_of(expression, 101, cupy.empty)
    counts = [python_calls(lambda: to.einsum(expression, *operands), "tensorops") for _ in range(2)]
    assert np.less_equal(counts, [new, repeated]).all(), counts


def test_near_shapes_and_other_labels_share_one_plan(monkeypatch):
    plans = recorded_calls(monkeypatch, size_class.SizeClass, "plan_anew")
    for bond, letters in zip(range(40, 50), itertools.permutations("abcd"), strict=False):
        to.einsum(NETWORK.translate(str.maketrans("abcd", "".join(letters))), *operands_of(NETWORK, bond))
    assert len(plans) == 1


def test_the_path_follows_the_extents(monkeypatch):
    """The wrong order of these steps makes an outer product, with 500 times the arithmetic."""
    bound = recorded_calls(monkeypatch, GenericPlan, "slot_bytes")
    for i, j in [(2, 1000), (1000, 2)] * 2 + [(3, 990), (990, 3)]:
        operands = np.ones((i, j)), np.ones((j, i)), np.ones((i, j))
        function_cache._operations.clear()
        assert (to.einsum("ij,jk,kl->il", *operands) == i * j).all()
        plan, sizes = bound[-1]
        assert sizes[plan.offers[0].problem.output.modes] == min(i, j) ** 2
    assert len({id(plan) for plan, _ in bound}) == 2


def test_a_cycle_of_5000_shapes_stays_in_the_cache(monkeypatch):
    ones = np.ones(20 * 20)
    cycle = [
        (ones[: i * j].reshape(i, j), ones[: j * k].reshape(j, k))
        for i, j, k in itertools.islice(itertools.product(range(2, 20), repeat=3), 5000)
    ]
    misses = recorded_calls(monkeypatch, function_cache, "_on_a_miss")
    for a, b in cycle * 2:
        assert to.einsum("ij,jk->ik", a, b)[0, 0] == len(b)
    assert len(misses) == len(cycle)


def test_memory_is_bounded_over_any_number_of_shapes(monkeypatch):
    monkeypatch.setattr(function_cache._operations, "_capacity", 100)

    def objects_after(extents):
        for extent in extents:
            to.einsum("ij,j,j->i", np.ones((2, extent)), *[np.ones(extent)] * 2)
        gc.collect()
        return gc.get_objects()

    before = len(objects_after(range(1, 700)))
    assert len(objects_after(range(700, 1400))) < before + 300
    assert len(function_cache._operations) == 100
    to.clear_cache()
    assert not any(type(thing) is GenericOperation for thing in objects_after([]))


def test_a_signature_is_tuned_once_it_is_hot(backend, monkeypatch):
    tuned = recorded_calls(monkeypatch, hot_calls, "_specialise")
    operands = [backend.put(x) for x in operands_of(NETWORK, 60 if backend.device == "cpu" else 600)]
    expected = backend.get(to.einsum(NETWORK, *operands, tune_seconds=0.2))
    for threshold in math.inf, 0, 0:
        monkeypatch.setattr(generic_call, "_HOT_SECONDS", threshold)
        monkeypatch.setattr(generic_call, "_STEADY_HOT_SECONDS", threshold)
        finish_background_work()
        for _ in range(20):
            np.testing.assert_array_equal(backend.get(to.einsum(NETWORK, *operands, tune_seconds=0.2)), expected)
        finish_background_work()
        assert len(tuned) == (threshold == 0)


def test_shapes_that_never_repeat_heat_their_class(backend, monkeypatch):
    tuned, first = recorded_calls(monkeypatch, hot_calls, "_tune_class"), 60 if backend.device == "cpu" else 600
    for bond in range(first, first + 8):
        if bond == first + 3:
            assert not tuned
            monkeypatch.setattr(generic_call, "_HOT_CLASS_SECONDS", 0)
        operands = operands_of(NETWORK, bond)
        result = to.einsum(NETWORK, *map(backend.put, operands), tune_seconds=0.2)
        assert (backend.get(result) == operands[0].size * 4).all()
        finish_background_work()
    assert len(tuned) == 1


# On a GPU


def compilations_for(name):
    """The number of kernels that three near shapes compile, and the threads that compile them."""
    threads, compile_program = [], bindings.nvrtc.nvrtcCompileProgram

    def noting_the_thread(*arguments):
        threads.append(threading.current_thread().name.partition("_")[0])
        return compile_program(*arguments)

    sys.modules["cuda.bindings.nvrtc"].nvrtcCompileProgram = noting_the_thread
    for extent in 1024, 1025, 1026:
        CALLS[name](cupy.empty((extent, extent), "float32"), cupy.empty((extent, extent), "int32"))
        finish_background_work()
    return threads


CALLS = {
    "product": lambda x, _: to.einsum("ij,jk->ik", x, x),
    "elementwise": lambda x, _: to.einsum("ij,ji->ij", x, x),
    "permutation": lambda x, _: to.permute("ij->ji", x),
    "integers": lambda _, n: to.einsum("ij,ij->i", n, n),
    "map": lambda x, _: to.map("ij->ij", lambda v: v * v + 1, x),
    "argmax": lambda x, _: to.reduce("ij->i", x, op="argmax"),
}


@pytest.mark.parametrize(
    ("name", "threads"),
    [
        ("product", []),
        ("elementwise", ["tensorops-compiler"]),
        ("permutation", ["tensorops-compiler"]),
        ("integers", ["tensorops-compiler"]),
        ("map", ["MainThread"]),
        ("argmax", ["MainThread"]),
    ],
)
def test_one_compilation_serves_a_class_and_the_caller_waits_only_if_no_library_can_run_it(name, threads):
    with Subprocess() as process:
        assert process.call(compilations_for, name) == threads


def engines_loaded_by_a_product():
    to.einsum(PAIR, *operands_of(PAIR, 100, cupy.empty))
    return machine.launches[-1].name, {name for name in sys.modules if name.startswith(("tensorops.", "cotengra"))}


def test_a_plain_product_loads_only_cublas():
    with Subprocess() as process:
        kind, modules = process.call(engines_loaded_by_a_product)
    assert kind == "cublas gemm"
    assert not modules & {"cotengra", "tensorops.engines.cutensor", "tensorops.engines.gemm"}


def captured_launches(second_dtype, warm_up):
    a, b, out = (cupy.empty((512, 512), dtype) for dtype in ("float64", second_dtype, "float64"))
    with cupy.Stream(non_blocking=True) as stream:
        for _ in range(warm_up):
            to.contract("ij,jk->ik", a, b, out=out)
            finish_background_work()
        stream.begin_capture(machine.GLOBAL)
        for alpha in 1, 0:
            to.contract("ij,jk->ik", a, b, alpha=alpha, out=out)
        stream.end_capture().launch(stream)
    return [launch.name for launch in machine.launches]


@pytest.mark.parametrize(("second_dtype", "warm_up"), [("float64", 0), ("float32", 1)])
def test_starting_a_library_does_not_spoil_a_capture(second_dtype, warm_up):
    with Subprocess() as process:
        assert "cublas gemm" in process.call(captured_launches, second_dtype, warm_up)
