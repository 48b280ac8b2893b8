"""Cards, drivers and systems that the tests do not run on, as far as a description or a patch can stand in."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tensorops as to
from tensorops.base.options import Options
from tensorops.engines.decision import DeclinedError, Request
from tensorops.runtime.device import Chip, get_device
from tensorops.tuning import timing
from tensorops.tuning.candidate_list import CandidateList
from tests.support.backends import Gpu
from tests.support.schedules import schedule_of

HOPPER = {
    "ClockRate": 1_980_000,
    "MultiProcessorCount": 132,
    "SingleToDoublePrecisionPerfRatio": 2,
    "MemoryClockRate": 2_619_000,
    "GlobalMemoryBusWidth": 5120,
    "MaxSharedMemoryPerMultiprocessor": 233_472,
}


def request_on(model, architecture=90):
    pytest.importorskip("cuda.bindings.nvrtc")
    pytest.importorskip("nvmath.bindings.cutensor")
    chip = Chip.describe(HOPPER, architecture, model)
    return Request(SimpleNamespace(name="cuda:0", chip=chip, rates=chip.rates), Options(), 2**34)


def candidates_on(model, architecture=90):
    square = to.TensorSpec((4096, 4096), "float32")
    operation = to.Contraction("ij,jk", square, square)
    (step,) = schedule_of(operation).steps
    return CandidateList(step.problem, request_on(model, architecture), select_helper=None).decisions


def needs_fast_tensor_cores(candidate):
    return candidate.name.startswith(("widened", "split", "tiled", "warpgroup"))


@pytest.mark.parametrize("model", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_on_a_measured_card_the_estimate_may_choose_the_tensor_cores(model):
    assert needs_fast_tensor_cores(candidates_on(model)[0])


@pytest.mark.parametrize(("model", "architecture"), [("NVIDIA H20", 90), ("NVIDIA H800", 90), ("NVIDIA B300", 103)])
def test_on_any_other_card_they_are_timed_but_never_come_first(model, architecture):
    first, *others = timing.short_list(candidates_on(model, architecture))
    assert not needs_fast_tensor_cores(first)
    assert {candidate.name.split()[0] for candidate in others} >= {"widened", "split", "tiled"}
    assert all(candidate.needs_timing == needs_fast_tensor_cores(candidate) for candidate in others)


@pytest.mark.parametrize(
    ("architecture", "foreign", "words"),
    [
        (999, True, "such as PyTorch, had loaded this older NVRTC from /somewhere: install a build"),
        (999, False, "/somewhere is older than the card. Install a newer CUDA"),
        (35, False, r"needs an older CUDA.*\[cu12\]"),
    ],
)
def test_an_nvrtc_that_lacks_the_card_is_named_with_the_remedy(architecture, foreign, words, monkeypatch):
    request = request_on("NVIDIA X", architecture)
    from tensorops.cli import info
    from tensorops.engines.kernels import batch, compiler

    loaded = SimpleNamespace(abs_path="/somewhere", was_already_loaded_from_elsewhere=foreign)
    monkeypatch.setattr(compiler, "load_nvidia_dynamic_lib", lambda _: loaded)
    monkeypatch.setattr(info, "import_module", lambda _: None)
    with pytest.raises(DeclinedError, match=words) as refusal:
        batch.build_batch([], 0, request)
    assert str(refusal.value) in dict(info._compiler_fault(request.device))[""]


def test_the_package_needs_nothing_that_windows_lacks():
    code = """
import asyncio, concurrent.futures.thread, os, sys, types, uuid
import filelock, numpy, opt_einsum, platformdirs, psutil, threadpoolctl
threadpoolctl.sys = types.SimpleNamespace(**vars(sys))  # It must go on seeing the true platform.
sys.modules["fcntl"] = sys.modules["resource"] = None
sys.platform = "win32"
for name in ("fork", "register_at_fork"):
    vars(os).pop(name, None)
import tensorops.cli, tensorops as to
print(to.einsum("i,i", [1, 2], [3, 4]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "11"


@pytest.mark.gpu
def test_work_on_another_gpu_than_the_first_makes_no_context_on_a_new_thread(monkeypatch):
    """A stray call of the CUDA runtime would bind GPU 0's context to the thread, which one GPU is enough to see."""
    from cuda.bindings import driver

    from tensorops.runtime.cuda.handles import current_context

    backend, statuses, destroy = Gpu(), set(), driver.cuEventDestroy
    a, stream = backend.put(np.ones((64, 64), "int32")), backend.xp.cuda.Stream(non_blocking=True)
    out = backend.put(np.zeros((64, 64), "int32"))
    monkeypatch.setattr(get_device(backend.device), "_is_default", False)
    monkeypatch.setattr(driver, "cuEventDestroy", lambda handle: statuses.add(destroy(handle)[0]))

    def work():
        contexts = []
        with to.Contraction("ij,jk,kl,lm", a, a, a, a, constants=0, autotune="measure", tune_seconds=0.2) as operation:
            for step in (
                operation.plan,
                lambda: operation.execute(a, a, a),
                lambda: operation.execute(a, a, a, stream=stream),
                lambda: (operation.bind(a, a, a, out=out)(), gc.collect()),
                operation.synchronize,
                lambda: to.linalg.qr("ij->ix,xj", a),
            ):
                step()
                contexts.append(current_context())
        gc.collect()
        return [*contexts, current_context()]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [0] * 7
    assert statuses == {driver.CUresult.CUDA_SUCCESS}
    assert (backend.get(out) == 64**3).all()


@pytest.mark.gpu
def test_a_gpu_without_memory_pools_holds_constants_and_tunes(monkeypatch):
    backend = Gpu()
    monkeypatch.setattr(get_device(backend.device)._memory, "has_pools", False)
    for name in ("mallocAsync", "freeAsync"):
        monkeypatch.delattr(backend.xp.cuda.runtime, name)
    a = backend.put(np.ones((300, 300)))
    gc.disable()  # Earlier tests' blocks came from the pool.
    try:
        with to.Contraction("ij,jk,kl", a, a, a, constants=(0, 1), autotune="measure", tune_seconds=0.5) as operation:
            assert (backend.get(operation.execute(a)) == 300**2).all()
            assert "timing" in str(operation.explain())
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["same thread", "other thread"])
def test_dropping_an_operation_does_not_spoil_a_capture(non_blocking, elsewhere):
    from tensorops.engines.kernels import loaded

    backend = Gpu()
    cuda, gpu, a = backend.xp.cuda, get_device(backend.device), backend.put(np.ones((300, 300)))
    operation = to.Contraction("ij,jk,kl,lm,mn", a, a, a, a, a, constants=0)
    doomed = [operation, operation.bind(a, a, a, a), to.Map("ij", lambda x: x + 1, a)]
    doomed[1](), doomed[2].execute(a)
    loaded._module.cache_clear()
    del operation
    stream = cuda.Stream(non_blocking=non_blocking)
    with ThreadPoolExecutor(1) as pool:
        cuda.runtime.streamBeginCapture(stream.ptr, cuda.runtime.streamCaptureModeGlobal)
        try:
            cuda.runtime.memsetAsync(a.data.ptr, 0, 8, stream.ptr)
            pool.submit(doomed.clear).result() if elsewhere else doomed.clear()
            gc.collect()
        finally:
            graph = cuda.runtime.streamEndCapture(stream.ptr)
    cuda.runtime.graphDestroy(graph)
    assert bool(gpu._deferred) != non_blocking
    to.Permutation("ij", a).close()
    assert not gpu._deferred
