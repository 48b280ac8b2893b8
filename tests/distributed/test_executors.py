"""Slices on other threads, other processes and a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tensorops as to
from tensorops.distributed import parts, workers
from tests.support.networks import exact, grid, interleaved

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


class Counting(ProcessPoolExecutor):
    tasks = deliveries = 0

    def submit(self, function, *arguments):
        self.tasks += 1
        self.deliveries += isinstance(arguments[-1], workers.RemoteJob)
        return super().submit(function, *arguments)


def test_processes_get_the_operands_once(backend, sliced):
    operation, placed = sliced
    with Counting(2, multiprocessing.get_context("spawn")) as executor:
        np.testing.assert_allclose(backend.get(operation.execute(*placed, executor=executor)), EXPECTED)
    assert executor.deliveries <= 2 < 10 < executor.tasks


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


def test_dask_survives_a_worker_killed_mid_run(backend, sliced, monkeypatch):
    distributed = pytest.importorskip("distributed")
    operation, placed = sliced
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # A cluster leaves OMP_NUM_THREADS=1 in the environment, where the processes of later tests would find it.
    with mock.patch.dict(os.environ), distributed.LocalCluster(**settings) as cluster, cluster.get_client() as client:
        whole = backend.get(operation.execute(*placed, executor=client))
        np.testing.assert_allclose(whole, EXPECTED)
        victims, add = list(client.run(os.getpid).values())[:1], parts.Collector.add

        def add_and_kill(*arguments):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
            add(*arguments)

        monkeypatch.setattr(parts.Collector, "add", add_and_kill)
        np.testing.assert_array_equal(backend.get(operation.execute(*placed, executor=client)), whole)
        assert not victims
