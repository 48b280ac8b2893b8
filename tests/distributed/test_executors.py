"""Slices on other threads, other processes and a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures import wait as futures_wait
from functools import partial
from unittest import mock

import numpy as np
import pytest

import tensorops as to
from tensorops.distributed import executors, parts, workers
from tests.support.networks import exact, grid, interleaved, sliced_tree

GRID = grid(np.random.default_rng(0), 4, 7, open_legs=3)
EXPECTED = exact(*GRID)


@pytest.fixture
def sliced(backend, request):
    placed, limit = [backend.put(array) for array in GRID[0]], getattr(request, "param", "64KiB")
    options = {"memory_limit": limit, "constants": [0], "tune_seconds": 0.1, "device": backend.device}
    with to.Contraction(*interleaved(placed, *GRID[1:]), **options) as operation:
        yield operation, placed[1:]


@pytest.mark.parametrize("sliced", ["200KiB"], indirect=True)  # A scaled call also holds copies of the operands.
def test_threads(backend, sliced):
    operation, placed = sliced
    out = backend.put(np.ones_like(EXPECTED))
    with ThreadPoolExecutor(3) as executor:
        assert operation.execute(*placed, alpha=2, beta=3, out=out, executor=executor) is out
        mantissa, exponent = operation.execute_scaled(*placed, executor=executor)
    np.testing.assert_allclose(backend.get(out), 2 * EXPECTED + 3)
    np.testing.assert_allclose(backend.get(mantissa) * 10.0**exponent, EXPECTED)
    assert not workers._jobs


class TwoProcesses:
    """Takes turns between two workers. A pool gives the operands to any idle worker, so here the test decides which."""

    def __init__(self, pools, strays):
        self.pools, self.strays, self.tasks, self.deliveries, self.takers = pools, strays, 0, 0, {}

    def submit(self, function, token, numbers, *job):
        if job:
            taker = self.takers[numbers] ^ (self.deliveries in self.strays)
            self.deliveries += 1
        else:
            taker = self.takers[numbers] = self.tasks % 2
            self.tasks += 1
        return self.pools[taker].submit(function, token, numbers, *job)


def test_processes_get_the_operands_once(backend, sliced):
    operation, placed = sliced
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as one, ProcessPoolExecutor(1, context) as other:
        for strays in (), (1,):  # A worker whose operands went to the other gets them at its next request.
            executor = TwoProcesses([one, other], strays)
            np.testing.assert_allclose(backend.get(operation.execute(*placed, executor=executor)), EXPECTED)
            assert executor.deliveries == 2 + len(strays) < 10 < executor.tasks


@pytest.mark.parametrize(("limit", "most"), [(2**16, 8), (2**17, 16)])
def test_sums_that_wait_for_an_earlier_one_fit_in_the_memory_limit(monkeypatch, limit, most):
    """Each sum takes 8 KiB. The first is held back for as long as others are sent."""
    a, sent, first, held = np.ones((32, 400)), [], [], []

    class Straggling:
        def submit(self, function, token, numbers, *job):
            future, answer = Future(), function(token, numbers, *job)
            if answer.part is not None and not held:
                sent.append(numbers)
            if answer.part is not None and not numbers.start:
                first.append(partial(future.set_result, answer))
            else:
                future.set_result(answer)
            return future

    def wait(futures, *arguments):
        if futures and not any(future.done() for future in futures):
            held.append(first.pop()())
        return futures_wait(futures, *arguments)

    monkeypatch.setattr(executors, "wait", wait)
    tree = sliced_tree("ik,jk", "k")
    found = to.contract("ik,jk->ij", a, a, optimize=tree, memory_limit=limit, executor=Straggling(), device="cpu")
    assert (found == 400).all()
    assert len(sent) == most


class Pickling(ThreadPoolExecutor):
    """Sends its arguments as a process pool does, without the time that one takes to start."""

    def submit(self, function, *arguments):
        return super().submit(function, *pickle.loads(pickle.dumps(arguments)))


def test_a_function_with_labels_that_cannot_be_pickled():
    label, ones = (lambda: None), np.ones(5, int)
    with Pickling(1) as executor:
        assert to.contract(ones, [label], ones, [label], [], executor=executor, device="cpu") == 5


def test_a_progress_bar(backend, sliced, capsys):
    operation, placed = sliced
    np.testing.assert_allclose(backend.get(operation.execute(*placed, progress=True)), EXPECTED)
    assert "100%" in capsys.readouterr().err


def test_a_workers_error_reaches_the_caller_and_leaves_out_alone(monkeypatch):
    monkeypatch.setattr(parts.PartRunner, "sum", lambda *_: 1 / 0)
    out = np.zeros_like(EXPECTED)
    with ThreadPoolExecutor(2) as executor, pytest.raises(ZeroDivisionError):
        to.contract(*interleaved(*GRID), out=out, executor=executor, device="cpu")
    assert not out.any()


def test_what_is_not_an_executor():
    with pytest.raises(TypeError, match="executor must be a Dask client or"):
        to.contract("i->", [1.0], executor=ThreadPoolExecutor)


def test_dask_survives_a_worker_killed_mid_run(backend, sliced, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    operation, placed = sliced
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # A cluster leaves OMP_NUM_THREADS=1 in the environment, where the processes of later tests would find it.
    with mock.patch.dict(os.environ), distributed.LocalCluster(**settings) as cluster, cluster.get_client() as client:
        # Only a checkpoint makes workers follow the caller's decisions, and their own may round otherwise.
        whole = backend.get(operation.execute(*placed, executor=client, checkpoint=tmp_path / "unbroken"))
        np.testing.assert_allclose(whole, EXPECTED)
        victims, add = list(client.run(os.getpid).values())[:1], parts.Collector.add

        def add_and_kill(*arguments):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
            add(*arguments)

        monkeypatch.setattr(parts.Collector, "add", add_and_kill)
        found = operation.execute(*placed, executor=client, checkpoint=tmp_path / "run")
        np.testing.assert_array_equal(backend.get(found), whole)
        assert not victims
