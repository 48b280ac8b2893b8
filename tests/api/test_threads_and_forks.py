"""What happens on one thread while another plans, tunes, executes or forks."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import tensorops as to
from tensorops.api import defaults
from tensorops.engines.cpu import blas, tiled
from tensorops.plans import cache
from tensorops.runtime.device import get_device
from tensorops.runtime.host import Host
from tests.support.forking import in_forked_child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

A, B, C = (np.random.default_rng(0).random(shape) for shape in [(2, 90), (90, 3), (3, 80)])
CHAIN, PRODUCT = "ij,jk,kl->il", A @ B @ C


class Pause:
    """Holds other threads inside one function of ours, until the test lets them go."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.may_go_on = threading.Event(), threading.Event()
        original, main = getattr(owner, name), threading.get_ident()

        def paused(*arguments, **keywords):
            if threading.get_ident() != main and not self.reached.is_set():
                self.reached.set()
                assert self.may_go_on.wait(90)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, paused)

    @contextmanager
    def holding(self):
        try:
            assert self.reached.wait(60)
            yield
        finally:
            self.may_go_on.set()


def assert_waits(future):
    with pytest.raises(TimeoutError):
        future.result(timeout=0.05)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize(
    "place", [(cache, "compile_plan"), (Host, "free_memory"), (tiled, "_play")], ids=["plan", "property", "run"]
)
def test_a_child_forked_during_a_call_on_another_thread_can_use_and_close_the_operation(place, awaited, monkeypatch):
    operation, pause = to.Contraction(CHAIN, A, B, C), Pause(monkeypatch, *place)

    def call():
        return asyncio.run(operation.execute_async(A, B, C)) if awaited else operation.execute(A, B, C)

    def in_child():
        with operation:
            return call(), to.einsum(CHAIN, A, B, C)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        with pause.holding():
            np.testing.assert_allclose(in_forked_child(in_child), [PRODUCT] * 2)
        np.testing.assert_allclose(running.result(), PRODUCT)


def test_forks_during_threaded_products_hang_neither_process():
    code = """
import os, threading, numpy as np, tensorops as to
a, done = np.ones((700, 700)), threading.Event()
def multiply():
    while not done.is_set():
        to.einsum("ij,jk", a, a)
(thread := threading.Thread(target=multiply)).start()
for _ in range(10):
    done.wait(0.02)
    if not (child := os.fork()):
        os._exit(int(to.einsum("ij,jk", a, a)[0, 0] != 700))
    assert os.waitpid(child, 0)[1] == 0
done.set()
"""
    if not hasattr(os, "fork"):
        pytest.skip("this system does not fork")
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, timeout=120)


def test_blas_limits_stay_the_users_after_calls_and_tuning_on_other_threads(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    a, b, limiting = np.ones((100, 100, 100)), np.ones((100, 100)), set()
    controller = blas._controller
    monkeypatch.setattr(get_device("cpu"), "threads", 2)
    monkeypatch.setattr(blas, "_controller", lambda: limiting.add(threading.current_thread().name) or controller())
    with to.Contraction("abc,bd->adc", a, b, autotune="incremental", tune_seconds=0.2) as operation:
        asyncio.run(operation.execute_async(a, b))
        operation._plans.first.calls_until_tuning = -1
        asyncio.run(operation.execute_async(a, b))
        operation._plans.promotion.result()
    assert {name.partition("_")[0] for name in limiting} == {"tensorops-worker"}
    with threadpool_limits(1):
        assert blas_threads() <= {1}


@pytest.fixture
def tuning(monkeypatch):
    """An operation whose background tuner has found its path, and is about to time the candidates."""
    operation = to.Contraction(CHAIN, A, B, C, autotune="incremental", tune_seconds=0.01)
    operation.execute(A, B, C)
    pause = Pause(monkeypatch, cache.PlanCache, "_plan")
    operation._plans.first.calls_until_tuning = -1
    operation.execute(A, B, C)
    return operation, pause


def test_a_tuner_that_ends_after_load_plan_leaves_the_loaded_path(tuning, tmp_path):
    (operation, pause), path = tuning, [(1, 2), (0, 1)]
    to.Contraction(CHAIN, A, B, C, optimize=path).save_plan(tmp_path / "plan.json")
    assert sorted(operation.explain().path[0]) == [0, 1]
    with pause.holding():
        operation.load_plan(tmp_path / "plan.json")
    operation._plans.promotion.result()
    np.testing.assert_allclose(operation.execute(np.asfortranarray(A), B, C), PRODUCT)
    assert operation.explain().path == path


def test_close_waits_for_the_tuner(tuning):
    operation, pause = tuning
    with ThreadPoolExecutor(1) as pool:
        with pause.holding():
            assert_waits(closing := pool.submit(operation.close))
        closing.result()
    assert operation._plans.promotion.result() is None


def test_close_waits_for_a_backward_pass(monkeypatch):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A, requires_grad=True), torch.tensor(B)
    operation = to.Contraction("ij,jk", a, b)
    total, pause = operation.execute(a, b).sum(), Pause(monkeypatch, tiled, "_play")
    with ThreadPoolExecutor(2) as pool:
        backward = pool.submit(total.backward)
        with pause.holding():
            assert_waits(closing := pool.submit(operation.close))
        assert (backward.result(), closing.result()) == (None, None)
    np.testing.assert_allclose(a.grad, np.ones((2, 3)) @ B.T)


@pytest.mark.gpu
def test_close_waits_for_the_queued_work_of_a_backward_pass():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        a = torch.ones(8000, 8000, dtype=torch.float64, device="cuda", requires_grad=True)
        with to.Contraction("ij,jk", a, a) as operation:
            result = operation.execute(a, a.detach())
            gradient = torch.ones_like(result)
            torch.autograd.grad(result, a, gradient)
        assert stream.query()


def test_set_defaults_reaches_other_threads_at_once_and_yields_to_blocks_and_arguments(monkeypatch):
    def precision(**options):
        return to.Contraction("ij", A, **options)._spec.options.precision

    monkeypatch.setattr(defaults, "_for_process", ())
    earlier = to.defaults(precision="bf16")
    assert to.set_defaults(precision="strict") is None
    with ThreadPoolExecutor(1) as pool:
        assert (precision(), pool.submit(precision).result()) == ("strict", "strict")
    del earlier
    with to.defaults(precision="tf32"):
        assert (precision(), precision(precision="full")) == ("tf32", "full")
    with pytest.raises(ValueError, match="precision='half' is not one of"):
        to.set_defaults(blocking=True, precision="half")
    assert defaults.current_defaults() == (("precision", "strict"),)
