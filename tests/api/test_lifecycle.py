"""Building, binding, closing, threads, forks and memory."""

import copy
import gc
import re
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tensorops as to
from tests.support import cases
from tests.support.backends import Gpu
from tests.support.candidates import each_candidate
from tests.support.forking import in_forked_child
from tests.support.oracle import check_contraction

rng = np.random.default_rng(0)
A, B = rng.random((20, 30)), rng.random((30, 10))


def test_use_after_close_raises_and_close_is_idempotent(backend, tmp_path):
    a, b = backend.put(A), backend.put(B)
    with to.Contraction("ij,jk", a, b) as operation:
        step = operation.bind(a, b)
    operation.close()
    uses = [operation.plan, operation.explain, operation.synchronize, operation.__enter__, step]
    uses += [lambda: operation.execute(a, b), lambda: operation.bind(a, b), lambda: operation.save_plan(tmp_path / "p")]
    for use in uses:
        with pytest.raises(to.TensorOpsError, match="is closed"):
            use()


def test_an_operation_keeps_no_reference_to_the_data():
    a = A.copy()
    watcher, operation = weakref.ref(a), to.Contraction("ij,jk", a, B, autotune="measure")
    operation.execute(a, B)
    to.einsum("ij,jk", a, B)
    del a
    assert watcher() is None


def test_a_forgotten_operation_frees_its_plan_without_the_garbage_collector(backend):
    operation = to.Contraction("ij,jk", backend.put(A), backend.put(B))
    operation.execute(backend.put(A), backend.put(B))
    watcher = weakref.ref(operation._plans.first.plan.executable)
    del operation
    assert watcher() is None


def test_a_bound_call_owns_its_arrays_and_sees_their_new_contents(backend):
    a, out = backend.put(A.copy()), backend.put(np.zeros((20, 10)))
    step = to.Contraction("ij,jk", a, backend.put(B)).bind(a, backend.put(B.copy()), alpha=2, beta=1, out=out)
    gc.collect()
    assert step() is out
    to.permute("ij", backend.put(3 * A), out=a)
    step()
    np.testing.assert_allclose(backend.get(out), 8 * A @ B)


def test_a_bound_call_without_out_reuses_one_result(backend):
    a = backend.put(A)
    step = to.Reduction("ij->j", a, op="max").bind(a, -1)
    assert step() is step()
    np.testing.assert_array_equal(backend.get(step()), -A.max(axis=0))


def test_one_operation_and_the_functions_from_many_threads(backend):
    a, b = cases.values(rng, (16, 16, 64), float), cases.values(rng, (64, 16, 8), float)
    expected, a, b = np.einsum("ijk,kil->lj", a, b), backend.put(a), backend.put(b)
    operation, start = to.Contraction("ijk,kil->lj", a, b), threading.Barrier(8)

    def work(alpha):
        start.wait()
        stream = backend.xp.cuda.Stream(non_blocking=True) if isinstance(backend, Gpu) else None
        results = [operation.execute(a, b, alpha=alpha, stream=stream) for _ in range(50)]
        results.append(to.contract("ijk,kil->lj", a, b, alpha=alpha, blocking=True))
        operation.synchronize()
        for result in results:
            np.testing.assert_allclose(backend.get(result), alpha * expected, atol=1e-11)

    with operation, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


def test_close_waits_for_a_call_on_another_thread(monkeypatch):
    operation, running, may_finish = to.Contraction("ij,jk", A, B), threading.Event(), threading.Event()
    operation.plan()
    monkeypatch.setattr(
        operation._plans.first.plan.executable, "launcher", lambda *_: lambda: (running.set(), may_finish.wait())
    )
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(operation.execute, A, B)
        running.wait()
        closing = pool.submit(operation.close)
        with pytest.raises(TimeoutError):
            closing.result(timeout=0.05)
        may_finish.set()
        assert (closing.result(), call.result().shape) == (None, (20, 10))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_cpu_and_its_threads_work_after_a_fork():
    large = np.ones((1500, 1500))
    to.einsum("ij,ji->ij", large, large)
    assert in_forked_child(lambda: to.einsum("ij,ji->ij", large, large).sum()) == large.size


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_gpu_refuses_clearly_after_a_fork():
    a, b = Gpu().put(A), Gpu().put(B)
    with to.Contraction("ij,jk", a, b) as operation:
        step = operation.bind(a, b)
        for use in (
            lambda: operation.execute(a, b),
            step,
            lambda: to.einsum("ij->j", a),
            lambda: to.einsum("i", A[0], device="cuda"),
        ):
            assert "'spawn'" in in_forked_child(use)
        check_contraction(step().get(), "ij,jk", [A, B])


def test_cycles_leave_no_objects_behind(backend):
    a, b = backend.put(A), backend.put(B)

    def live_objects_after(cycles):
        for _ in range(cycles):
            with to.Contraction("ij,jk", a, b) as operation:
                operation.execute(a, b)
                operation.bind(a, b)()
        gc.collect()
        return len(gc.get_objects()), psutil.Process().num_threads()

    before, after = live_objects_after(20), live_objects_after(300)
    assert after[0] - before[0] < 100
    assert after[1] <= before[1]


@pytest.mark.parametrize(
    ("expr", "shapes", "dtype"),
    [
        ("akb,jk->jba", [(90, 80, 70), (24, 80)], "float64"),
        ("ijk,kji->ijk", [(70, 80, 90), (90, 80, 70)], "float16"),
        ("ij,jk,kl->li", [(500, 300), (300, 400), (400, 300)], "complex64"),
        ("ijk->kj", [(600, 30, 40)], "float32"),
    ],
)
def test_a_cpu_call_takes_only_its_result_and_the_reported_workspace(expr, shapes, dtype):
    operands = [cases.values(rng, shape, dtype) for shape in shapes]
    for _ in each_candidate():
        with to.Contraction(expr, *operands) as operation:
            reported = operation.explain().workspace_bytes
            threads = max(map(int, re.findall(r"(\d+) thread", str(operation.explain()))))
            numpys_own_buffers = threads * 3 * np.getbufsize() * 16
            tracemalloc.start()
            result = operation.execute(*operands)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak <= result.nbytes + reported + numpys_own_buffers, operation.explain()


@pytest.mark.parametrize("limit", [0, 500, 5000, "100kB", "min"])
@pytest.mark.parametrize("beta", [0, 1])
def test_workspace_limits_hold(backend, limit, beta):
    a, b, c = (cases.values(rng, shape, float) for shape in [(12, 20, 14, 30), (30, 9, 20), (14, 9, 12)])
    placed, out = (backend.put(a), backend.put(b)), backend.put(c.copy())
    with to.Contraction("akbl,ljk->bja", *placed, workspace=limit, autotune="measure", tune_seconds=0.2) as operation:
        operation.execute(*placed, beta=beta, out=out)
        assert operation.explain().workspace_bytes <= {"100kB": 100_000, "min": 2**20}.get(limit, limit)
    check_contraction(backend.get(out), "akbl,ljk->bja", [a, b], beta=beta, c=c)


def test_the_copy_for_an_overlapping_out_counts_as_workspace(backend):
    a = backend.put(np.ones((64, 64)))
    with to.Permutation("ij->ji", a) as operation:
        operation.execute(a, out=a)
        assert operation.explain().workspace_bytes == a.nbytes
    with pytest.raises(MemoryError, match=r"out overlaps an input, which takes 32\.0 KiB"):
        to.permute("ij->ji", a, out=a, workspace=1000)


def test_a_long_sum_stays_accurate_with_no_workspace():
    a = rng.random((200_000, 3), np.float32)
    check_contraction(to.einsum("ij,ij->j", a, a, workspace=0), "ij,ij->j", [a, a], ulps=4)


def test_threads_still_work_after_the_main_thread_has_ended():
    code = """
import threading, numpy as np, tensorops as to
def late():
    threading.main_thread().join()
    print(to.einsum("ij->ji", np.ones((2000, 2000))).sum())
to.einsum("i", [1])
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "4000000.0\n"


def test_a_copy_is_closed_on_its_own(backend):
    a = backend.put(np.full((2, 2), 2.0))
    with to.Contraction("ij,jk", a, a, constants=0) as operation:
        (other,) = copy.deepcopy([operation])
    np.testing.assert_array_equal(backend.get(other.execute(a)), np.full((2, 2), 8.0))
