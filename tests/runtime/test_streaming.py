"""Host arrays that pass through a GPU in tiles. The fake shows the order and the lifetimes, and a GPU the values."""

import asyncio
import gc
import itertools
import threading
from contextlib import contextmanager
from unittest import mock

import h5py
import numpy as np
import pytest

import tensorops as to
from tensorops.compiler.tiles import loop, sources
from tests.support.fake_cuda import Subprocess, cupy, machine, on_fake_cuda

LIMIT = 2**20
OPTIONS = {"device": "cuda:0", "memory_limit": LIMIT}


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(float)


def bytes_of(name):
    return sum(int(work.details.split()[0]) for work in machine.launches if work.name == name)


@contextmanager
def watching(observer):
    machine.on_launch.append(observer)
    try:
        yield
    finally:
        machine.on_launch.remove(observer)


@contextmanager
def checked(limit=LIMIT):
    """Work on one allocation is ordered, the memory in use stays within the limit, and all of it is freed."""
    seen = set()

    def check(work):
        seen.update(filter(None, work.allocations))
        assert sum(one.nbytes for one in seen if not one.freed) <= limit
        for allocation in filter(None, work.allocations):
            assert all(one.done or one is work or work.follows(one) for one in allocation.users[-2:])

    with watching(check):
        yield
    assert all(work.done for work in machine.launches)
    assert all(one.freed for one in seen)


@contextmanager
def reading_ahead(is_on=True):
    with mock.patch.object(loop, "_LEAST_BYTES_AHEAD", 1 if is_on else 2**60):
        yield


@pytest.mark.parametrize("is_ahead", [False, True])
@on_fake_cuda
def test_each_tile_is_copied_before_its_buffers_are_used_again(is_ahead):
    def copy_through(work):
        if work.name not in ("upload", "download"):
            source, target = work.allocations[:2]
            work.effect = lambda: setattr(target, "content", source.content.copy())

    a, out = numbers(1000, 1000)[:, ::2], np.zeros((1000, 510))[:, 10:]
    with watching(copy_through), checked(), reading_ahead(is_ahead):
        to.contract("ij->ij", a, out=out, engine="kernels", **OPTIONS)
    np.testing.assert_array_equal(out, a)


@on_fake_cuda
def test_reading_ahead_does_not_spoil_another_threads_capture():
    a, stream = numbers(1000, 1000), cupy.Stream(non_blocking=True)
    with reading_ahead(), to.Contraction("ij->i", a, **OPTIONS) as operation:
        operation.execute(a)
        stream.begin_capture(machine.GLOBAL)
        asyncio.run(operation.execute_async(a))
        stream.end_capture()
    assert bytes_of("upload") == 2 * a.nbytes


@on_fake_cuda
def test_a_failed_read_ahead_surfaces_and_frees_the_device():
    read, threads = sources.MemorySource.read, []

    def failing(*arguments):
        threads.append(threading.get_ident())
        if len(threads) > 2:
            raise OSError("the page is gone")
        read(*arguments)

    with checked(), reading_ahead(), mock.patch.object(sources.MemorySource, "read", failing):
        with pytest.raises(OSError, match="the page is gone"):
            to.contract("ij->i", numbers(1000, 1000), **OPTIONS)
        gc.collect()
    assert threads.count(threading.get_ident()) == 1 < len(threads)


@pytest.mark.parametrize("shape", [(2,) * 12, (3, 5, 273), (4096,), (1, 7, 1, 600)])
def test_a_tile_is_copied_in_parts_whatever_its_extents(monkeypatch, shape):
    monkeypatch.setattr(sources, "_BYTES_IN_A_PART", 2**10)
    source, target = numbers(*shape).T[::-1], np.zeros(shape[::-1])
    with mock.patch.object(np, "copyto", side_effect=np.copyto) as copy:
        sources._copy(target, source)
    np.testing.assert_array_equal(target, source)
    assert max(call.args[0].nbytes for call in copy.call_args_list) < 2**11


@pytest.mark.parametrize("is_ahead", [False, True])
@on_fake_cuda
def test_the_largest_operand_crosses_once_and_copies_overlap_the_launches(is_ahead):
    t, v = numbers(4, 4, 32, 32), numbers(32, 32, 32, 32)
    with checked(), reading_ahead(is_ahead):
        to.contract("ijcd,abcd->ijab", t, v, engine="gemm", **OPTIONS)
    assert (bytes_of("upload"), bytes_of("download")) == (t.nbytes + v.nbytes, t.nbytes)
    uploads, downloads = ([x for x in machine.launches if x.name == name] for name in ("upload", "download"))
    products = [work for work in machine.launches if work not in uploads + downloads]
    assert len(products) == len(uploads) - 1 == len(downloads) > 8
    for n, (product, following) in enumerate(itertools.pairwise(products)):
        assert not uploads[n + 2].follows(product)
        assert not following.follows(downloads[n])


@pytest.mark.parametrize("how", ["execute", "bind", "execute_async"])
@on_fake_cuda
def test_tiles_follow_the_producer_of_an_operand_on_the_device(how):
    a, stream = numbers(8, 2**16), cupy.Stream(non_blocking=True)
    with stream:
        b, out = cupy.empty((2**16,)), cupy.empty((8,))
        producer, operation = b.fill(1), to.Contraction("ij,j->i", a, b, **OPTIONS)
        with watching(lambda work: producer.done or machine.faults.append(f"{work} is early")):
            result = getattr(operation, how)(a, b, out=out, beta=2)
            assert out is {"execute": lambda x: x, "bind": lambda x: x(), "execute_async": asyncio.run}[how](result)
    assert (bytes_of("upload"), bytes_of("download")) == (a.nbytes, 0)
    assert all(work.done for work in machine.launches)


@on_fake_cuda
def test_a_program_keeps_its_large_intermediates_on_the_host():
    x = numbers(512, 512)
    with checked():
        to.compile(lambda x, s: np.tanh(x @ x * s) @ x.T - x.max(), **OPTIONS)(x, 2.0)
    assert bytes_of("download") > x.nbytes


@on_fake_cuda
def test_operands_that_fit_go_whole_and_count_against_the_limit():
    a, b = numbers(4000, 64), numbers(64, 2)
    c, limit = numbers(2, 128), 5 * 2**20
    with checked(limit):
        to.contract("ij,kl,jk->i", a, c, b, optimize=[(0, 2), (0, 1)], device="cuda:0", memory_limit=limit)
        machine.launches.clear()
        to.contract("ij,jl,lk->ik", a, b @ c, c.T, optimize="input-order", device="cuda:0", memory_limit=limit)
    assert [work.name for work in machine.launches].count("upload") == 3


@pytest.mark.parametrize("extent", [64, 600])
@on_fake_cuda
def test_a_limit_that_never_counted_the_host_operands_is_no_error(extent):
    a = numbers(extent, extent)
    assert to.contract("ij,j->i", a, a[0], device="cuda:0", memory_limit=0).shape == (extent,)


@on_fake_cuda
def test_a_read_error_waits_for_the_work_and_frees_the_device():
    with h5py.File("damaged", "w", driver="core", backing_store=False) as file:
        a = file.create_dataset("a", data=np.ones((1024, 512)), chunks=(16, 512), compression="gzip")
        a.id.write_direct_chunk((512, 0), b"not a chunk")
        with checked(), pytest.raises(OSError, match="cannot read") as _kept:
            to.contract("ij->j", a, **OPTIONS)
    assert bytes_of("upload")


@on_fake_cuda
def test_tiles_are_refused_in_a_capture():
    stream, a = cupy.Stream(non_blocking=True), numbers(512, 512)
    stream.begin_capture()
    with pytest.raises(RuntimeError, match="cannot be captured"):
        to.contract("ij->ji", a, stream=stream, **OPTIONS)
    stream.end_capture()
    assert not machine.launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x: to.einsum("ij,kj->ki", x, x[::-1]),
        lambda x: to.einsum("ij,jk,kl->", x, x, x),
        lambda x: to.contract("ij,jk->ik", x, x, semiring="min_plus"),
        lambda x: to.reduce("ij->", x, op="argmax"),
        lambda x: to.map("ij,i->j", np.multiply, x, to.Coordinate(1000), reduce="max"),
        lambda x: np.abs(x @ x.T - x).sum(axis=0),
    ],
)
def test_the_values_on_a_gpu(function):
    x = numbers(1000, 1000)
    np.testing.assert_array_equal(to.compile(function, device="cuda:0", memory_limit=4 * LIMIT)(x), function(x))


@pytest.mark.gpu
@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_contraction_adds_to_a_host_out_on_a_gpu(is_ahead):
    a, b, out = numbers(1500, 1100), numbers(1100, 900), numbers(900, 1500)
    expected = 2 * (a @ b).T + 3 * out
    with reading_ahead(is_ahead):
        to.contract("ij,jk->ki", a, b, alpha=2, beta=3, out=out, **OPTIONS)
    np.testing.assert_array_equal(out, expected)


def kernel_sources():
    x = numbers(2, 2**17)
    to.compile(lambda x: to.reduce("ij->", x, op="argmax"), **OPTIONS)(x.astype("float32"))
    to.compile(lambda x: to.map("ij,j->i", np.multiply, x, to.Coordinate(2**17), reduce="logaddexp"), **OPTIONS)(x)
    to.contract("ij,ij->", x.astype(int), x.astype(int), semiring="saturating", **OPTIONS)
    return {work.source for work in machine.launches} - {""}


def test_the_kernels_that_add_up_tiles_compile():
    offline = pytest.importorskip("tests.engines.test_gpu_engines_offline")
    with Subprocess() as process:
        sources = process.call(kernel_sources)
    assert len(sources) > 9
    assert all(offline.compile_source(source, 90).startswith(b"\x7fELF") for source in sources)
