"""The proof under load at a small size, recovery from a lack of memory, and the cache folder."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorops as to
from bench.__main__ import main as bench
from bench.load import folders, shapes
from tensorops.runtime import files
from tensorops.runtime.device import get_device
from tensorops.runtime.files import CacheFolder


@pytest.mark.parametrize("check", ["mixed", "shortage", "killed", "unwritable", "exit"])
def test_the_load_suite(check, monkeypatch, capsys):
    """On the CPU alone: filling a GPU would fail the tests that share it."""
    monkeypatch.setattr(folders, "PROCESSES", 2)
    status = bench(["load", "--device", "cpu", "--only", check, "--operations", "6000"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert f"=> {check} (" in printed


def test_the_load_suite_sees_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(shapes.to, "einsum", lambda _, a, b: a @ b + 1)
    assert bench(["load", "--device", "cpu", "--only", "shapes"]) == 1
    assert "is wrong" in capsys.readouterr().out


def test_a_plan_that_failed_for_lack_of_memory_is_made_once_there_is_some(backend, monkeypatch):
    a = backend.put(np.ones((30, 30)))
    with to.Contraction("ij,jk,kl", a, a, a) as operation:
        with monkeypatch.context() as shortage:
            shortage.setattr(get_device(backend.device), "free_memory", lambda: 0)
            with pytest.raises(MemoryError):
                operation.plan()
        assert (backend.get(operation.execute(a, a, a)) == 900).all()


def test_a_full_shelf_loses_its_oldest_entries(monkeypatch):
    monkeypatch.setattr(files, "ENTRIES_KEPT", 3)
    entries = [CacheFolder.PLANS.folder / f"{prefix:0<32}.json" for prefix in ("f", "1", "e", "2", "d", "00")]
    for age, entry in enumerate(entries[:-1]):
        CacheFolder.PLANS.put(entry, b"{}")
        os.utime(entry, (age, age))
    assert len(CacheFolder.PLANS.files()) == 5
    CacheFolder.PLANS.put(entries[-1], b"{}")
    assert set(CacheFolder.PLANS.files()) == set(entries[-3:])


def test_one_thread_may_bind_while_another_synchronizes():
    a, interval = np.ones(2), sys.getswitchinterval()
    with to.Permutation("i", a) as operation, ThreadPoolExecutor(1) as binder:
        sys.setswitchinterval(1e-6)
        try:
            binding = binder.submit(lambda: [operation.bind(a) for _ in range(1000)])
            while not binding.done():
                operation.synchronize()
        finally:
            sys.setswitchinterval(interval)
        assert binding.result()[-1]().tolist() == [1, 1]
