"""Stream order, lifetimes, graphs and transfers, on a real GPU."""

import asyncio
import ctypes
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.oracle import check_contraction

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)
A, B = rng.random((200, 300)), rng.random((300, 100))

_WAIT = """extern "C" __global__ void hold(volatile int* open) {
    for (int n = 0; n < 10000000 && !*open; n++) __nanosleep(1000);
}"""


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.fixture
def planned(cp):
    """An operation that has run once, so that nothing is left to load, and its operands."""
    a, b = cp.asarray(A), cp.asarray(B)
    with to.Contraction("ij,jk", a, b) as operation:
        operation.execute(a, b)
        cp.cuda.Device().synchronize()
        yield operation, a, b


@contextmanager
def held(cp, stream):
    """Keeps `stream` busy until the block ends."""
    memory = cp.cuda.alloc_pinned_memory(4)
    gate = ctypes.c_int.from_address(memory.ptr)
    gate.value = 0
    cp.RawKernel(_WAIT, "hold")((1,), (1,), (np.uint64(memory.ptr),), stream=stream)
    try:
        yield
    finally:
        gate.value = 1
        stream.synchronize()


def copy_on(stream, source, target):
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


def test_cutensor_runs_what_it_can_and_says_why_not_otherwise(cp):
    a, b = cp.asarray(A), cp.asarray(B)
    assert to.Contraction("ij,jk", a, b, autotune="incremental").explain().engine == "cutensor"
    assert "packed" in str(to.Contraction("ij,jk", a[::-1], b, engine="cutensor").explain())
    integers = to.TensorSpec((9, 9), "int32", device="cuda")
    explanation = to.Contraction("ij,jk", integers, integers).explain()
    assert (explanation.engine, explanation.declined["cutensor"]) == ("kernels", "it has no int32 arithmetic")
    with pytest.raises(ValueError, match="cutensor declined: it has no int32 arithmetic"):
        to.Contraction("ij,jk", integers, integers, engine="cutensor").plan()


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "GETT"},
        {"algorithm": "tgett"},
        {"algorithm": "ttgt"},
        {"jit": True},
        {"autotune": "patient", "engine": "cutensor"},
    ],
    ids=str,
)
def test_cutensors_preferences(cp, options):
    a, b = cases.values(rng, (24, 32, 40), "f"), cases.values(rng, (40, 16, 24), "f")
    with to.Contraction("kal,lbk->ba", cp.asarray(a), cp.asarray(b), **options) as operation:
        check_contraction(operation.execute(cp.asarray(a), cp.asarray(b)).get(), "kal,lbk->ba", [a, b])
        name = options.get("algorithm", options.get("autotune", "default")).lower()
        assert f"cutensor ({name}" in str(operation.explain())


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("full", 0, 2e-6), ("strict", 0, 2e-6), ("tf32", 2e-5, 1e-3), ("fp16", 2e-5, 1e-3), ("bf16", 2e-5, 1e-2)],
)
def test_precision_is_reduced_only_on_request(cp, precision, least, most):
    a = cases.values(rng, (512, 512), "f")
    exact, result = a.astype(float) @ a, to.einsum("ij,jk", cp.asarray(a), cp.asarray(a), precision=precision).get()
    assert least <= np.linalg.norm(result - exact) / np.linalg.norm(exact) <= most


@pytest.mark.parametrize("kind", ["current", "cupy", "raw", "cuda.core", "torch"])
def test_work_is_queued_on_the_stream_and_the_host_goes_on(cp, planned, kind):
    operation, a, b = planned
    if kind == "cuda.core":
        device = pytest.importorskip("cuda.core").Device()
        device.set_current()
        given = device.create_stream()
    else:
        given = pytest.importorskip("torch").cuda.Stream() if kind == "torch" else cp.cuda.Stream(non_blocking=True)
    stream = given if isinstance(given, cp.cuda.Stream) else cp.cuda.Stream.from_external(given)
    late, out = cp.asarray(0 * A), cp.asarray(np.zeros((200, 100)))
    with held(cp, stream):
        copy_on(stream, a, late)
        with stream if kind == "current" else cp.cuda.Stream.null:
            operation.execute(late, b, out=out, stream={"current": None, "raw": stream.ptr}.get(kind, given))
        assert not out.get().any()
    np.testing.assert_allclose(out.get(), A @ B)


def test_an_explicit_stream_waits_for_the_operands_on_the_current_one(cp, planned):
    operation, a, b = planned
    producer, consumer, late = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True), cp.asarray(0 * A)
    with producer, held(cp, producer):
        copy_on(producer, a, late)
        result = operation.execute(late, b, stream=consumer)
    operation.synchronize()
    np.testing.assert_allclose(result.get(), A @ B)


def test_a_busy_stream_does_not_hold_up_another(cp, planned):
    operation, a, b = planned
    busy, free, outs = cp.cuda.Stream(), cp.cuda.Stream(), [cp.empty((200, 100)) for _ in range(2)]
    with held(cp, busy):
        operation.execute(a, b, out=outs[0], stream=busy)
        operation.execute(a, b, out=outs[1], stream=free)
        free.synchronize()
        assert not busy.done


@pytest.mark.parametrize("how", ["argument", "current", "bound"])
def test_a_dropped_operand_is_not_reused_while_another_stream_needs_it(cp, planned, how):
    operation, _, b = planned
    stream, doomed, out = cp.cuda.Stream(non_blocking=True), cp.asarray(A), cp.empty((200, 100))
    address = doomed.data.ptr
    cp.cuda.Stream.null.synchronize()
    with held(cp, stream):
        with stream if how == "current" else cp.cuda.Stream.null:
            if how == "bound":
                operation.bind(doomed, b, out=out, stream=stream)()
            else:
                operation.execute(doomed, b, out=out, stream=stream)
        del doomed
        assert address not in [array.data.ptr for array in [cp.empty(A.shape) for _ in range(8)]]
        before = cp.get_default_memory_pool().used_bytes()
    operation.synchronize()
    assert cp.get_default_memory_pool().used_bytes() <= before - A.nbytes
    np.testing.assert_allclose(out.get(), A @ B)


def test_a_call_takes_only_its_result_and_the_reported_workspace(cp):
    a, b = cp.asarray(rng.random((60, 70, 80))), cp.asarray(rng.random((70, 80, 9), "f"))
    pool = cp.cuda.MemoryPool()
    with (
        to.Contraction("ijk,jkl->li", a[::-1], b, engine="cutensor") as operation,
        cp.cuda.using_allocator(pool.malloc),
    ):
        result = operation.execute(a[::-1], b)
        assert 0 <= pool.total_bytes() - result.nbytes - operation.explain().workspace_bytes < 1024
        assert pool.used_bytes() < result.nbytes + 512


@pytest.mark.parametrize("wait", ["close", "synchronize", "blocking"])
def test_waiting_for_work_in_flight(cp, planned, wait):
    _, a, b = planned
    operation, stream = to.Contraction("ij,jk", a, b, blocking=wait == "blocking"), cp.cuda.Stream(non_blocking=True)
    out = operation.execute(a, b, stream=stream)

    def work():
        operation.execute(a, b, out=out, stream=stream)
        getattr(operation, wait, lambda: None)()

    thread = threading.Thread(target=work)
    with held(cp, stream):
        thread.start()
        thread.join(0.1)
        assert thread.is_alive()
    thread.join()


def test_an_await_follows_the_current_stream_and_leaves_the_loop_free(cp, planned):
    operation, a, b = planned
    stream, late = cp.cuda.Stream(non_blocking=True), cp.asarray(0 * A)

    async def main():
        with stream, held(cp, stream):
            copy_on(stream, a, late)
            task = asyncio.create_task(operation.execute_async(late, b))
            assert not (await asyncio.wait([task], timeout=0.1))[0]
        return await task

    np.testing.assert_allclose(asyncio.run(main()).get(), A @ B)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_a_bound_network_replays_in_a_graph(cp, dtype):
    operands = [cases.values(rng, (32, 32), dtype) for _ in range(3)]
    placed, stream = [cp.asarray(0 * operand) for operand in operands], cp.cuda.Stream(non_blocking=True)
    with to.Contraction("ij,jk,kl->li", *placed) as operation:
        step = operation.bind(*placed, stream=stream)
        stream.begin_capture()
        result = step()
        graph = stream.end_capture()
        for array, operand in zip(placed, operands, strict=True):
            array.set(operand, stream)
        graph.launch(stream)
        stream.synchronize()
        check_contraction(result.get(), "ij,jk,kl->li", operands)


def test_planning_during_a_capture_is_an_error(cp):
    a, stream = cp.asarray(A), cp.cuda.Stream(non_blocking=True)
    operation = to.Permutation("ij->ji", a)
    with stream:
        stream.begin_capture()
        for attempt in (operation.plan, lambda: operation.execute(a)):
            with pytest.raises(to.TensorOpsError, match="planning cannot be captured"):
                attempt()
        stream.end_capture()
    np.testing.assert_array_equal(operation.execute(a).get(), A.T)


@pytest.mark.parametrize("seed", range(14))
def test_host_operands_go_to_the_gpu_and_the_result_comes_back(seed):
    rng = np.random.default_rng(seed)
    a, b, c = (
        cases.view(rng, (5, 6, 7), float),
        cases.view(rng, (7, 4), ">f4"),
        cases.view(rng, (4, 6, 5), float, writable=True),
    )
    old = c.copy()
    with to.Contraction("ijk,kl->lji", a, b, device="cuda:0") as operation:
        for result in (operation.execute(a, b), operation.bind(a, b)(), asyncio.run(operation.execute_async(a, b))):
            assert type(result) is np.ndarray
            check_contraction(result, "ijk,kl->lji", [a, b])
        assert operation.execute(a, b, beta=2, out=c) is c
        assert operation.explain().engine != "cpu"
    check_contraction(c, "ijk,kl->lji", [a, b], beta=2, c=old)


def test_nothing_moves_between_devices_unasked(cp):
    with pytest.raises(ValueError, match="operand 1 is on cpu, but the operation is on cuda:0"):
        to.einsum("ij,jk", cp.asarray(A), B, out=cp.empty((200, 100)))
    with pytest.raises(ValueError, match="there is no cuda:99"):
        to.einsum("ij,jk", A, B, device="cuda:99")


def test_pytorchs_current_stream_and_allocator_are_used(cp):
    torch = pytest.importorskip("torch")
    a, b, stream = torch.tensor(A, device="cuda"), torch.tensor(B, device="cuda").float(), torch.cuda.Stream()
    late, mixed = torch.zeros_like(a), cp.empty((200, 100))
    with torch.cuda.stream(stream):
        late.copy_(0 * to.einsum("ij,jk", late, b).sum())
    torch.cuda.synchronize()
    cupy_b, pool = cp.asarray(B), cp.cuda.MemoryPool()
    to.einsum("ij,jk", late, cupy_b, out=mixed, blocking=True)
    with torch.cuda.stream(stream), held(cp, cp.cuda.Stream.from_external(stream)):
        late.copy_(a)
        with cp.cuda.using_allocator(pool.malloc):
            result = to.einsum("ij,jk", late, b)
        to.einsum("ij,jk", late, cupy_b, out=mixed)
    np.testing.assert_allclose([result.cpu().numpy(), mixed.get()], [A @ B] * 2, rtol=1e-6)
    assert pool.total_bytes() == 0


def test_running_out_of_memory_leaves_the_operation_usable(cp, planned):
    operation, a, b = planned
    pool = cp.cuda.MemoryPool()
    pool.set_limit(size=1024)
    with (
        cp.cuda.using_allocator(pool.malloc),
        pytest.raises(MemoryError, match=r"'ij,jk': the result needs 156\.2 KiB"),
    ):
        operation.execute(a, b)
    np.testing.assert_allclose(operation.execute(a, b).get(), A @ B)


def test_a_repeated_call_still_sees_every_change(cp):
    a, b, other = (cp.asarray(rng.random((16, 16))) for _ in range(3))
    stream, late = cp.cuda.Stream(non_blocking=True), cp.asarray(np.zeros((16, 16)))
    with to.Contraction("ij,jk", a, b) as operation:
        for left, alpha in [
            (a, 1),
            (a, 1),
            (other, 1),
            (a.T, 1),
            (a.T, 1),
            (a, 1),
            (a, 2),
            (a, 2),
            (a[::-1], 2),
            (a, 1),
        ]:
            np.testing.assert_allclose(operation.execute(left, b, alpha=alpha).get(), alpha * left.get() @ b.get())
        with pytest.raises(TypeError, match="is complex"):
            operation.execute(a, b, alpha=1 + 0j)
        with stream, held(cp, stream):
            copy_on(stream, a, late)
            result = operation.execute(late, b)
        np.testing.assert_allclose(result.get(), a.get() @ b.get())
    with pytest.raises(to.TensorOpsError, match="is closed"):
        operation.execute(a, b)


def test_where_the_workspace_is_not_free_a_leaner_plan_runs(cp, caplog):
    a = rng.random((400_000, 24))
    placed, pool = cp.asarray(a), cp.cuda.MemoryPool()
    pool.set_limit(size=2**14)
    with (
        to.Contraction("ki,kj->ij", placed, placed, engine="kernels") as operation,
        cp.cuda.using_allocator(pool.malloc),
    ):
        assert operation.explain().workspace_bytes > 2**14
        np.testing.assert_allclose(operation.execute(placed, placed).get(), a.T @ a)
        assert operation.explain().workspace_bytes == 0
    assert "less workspace" in caplog.text


def test_indexing_runs_on_its_stream_after_the_current_one(cp):
    producer, consumer = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    source, a, index = cp.asarray(A), cp.zeros(A.shape), cp.asarray([7, 0])
    to.indexing.gather("ij,n->nj", a, index)  # Loading a kernel would wait for the held stream.
    cp.cuda.Device().synchronize()
    results = []

    def gather():
        with producer:
            results.append(to.indexing.gather("ij,n->nj", a, index, stream=consumer))

    worker = threading.Thread(target=gather)
    with held(cp, producer):
        copy_on(producer, source, a)
        worker.start()
        worker.join(0.05)
        assert not results
    worker.join()
    consumer.synchronize()
    np.testing.assert_array_equal(results[0].get(), A[[7, 0]])
