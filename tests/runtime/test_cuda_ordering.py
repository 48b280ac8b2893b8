"""The order of work on CUDA streams and the lifetimes of its memory, on a fake that is no evidence about a GPU.

Besides each test's assertions, the fake fails a test that reuses or frees memory which queued work may still touch.
"""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorops as to
from tests.support.fake_cuda import Subprocess, cupy, machine, memory, on_fake_cuda

SHAPE = (64, 64)
TREE = "ab,bc,cd,de,ef,fg,gh,hi->ai"
TREE_PATH = [(0, 1)] * 7
"""Neighbours are joined in pairs, so the first four steps are independent."""
each_engine = pytest.mark.parametrize("engine", ["cutensor", "gemm", "kernels"])


def matrices(count=2, shape=SHAPE):
    return [cupy.empty(shape, "float32") for _ in range(count)]


def new_stream():
    return cupy.Stream(non_blocking=True)


def planned(expression, operands, **options):
    operation = to.Contraction(expression, *operands, **{"engine": "cutensor", "deterministic": True} | options)
    operation.plan()
    return operation


def product(**options):
    return planned("ij,jk->ik", [to.TensorSpec(SHAPE, "float32", device="cuda:0")] * 2, **options)


def with_constant(**options):
    """The first operand is a constant, so a call takes one matrix."""
    return planned("ij,jk->ik", matrices(), constants=(0,), **options)


def launches_of(function, *arguments, **keywords):
    first = len(machine.launches)
    function(*arguments, **keywords)
    assert machine.launches[first:]
    return machine.launches[first:]


def allocation_of(array):
    return memory.allocation_at(array.data.ptr)


def driver_memory(launches):
    """The allocations that the launches use and that come from no pool."""
    found = {one for launch in launches for one in launch.allocations if one and one.pool_stream is None}
    assert found
    return found


def overlap(spans, others):
    return any(max(x.start, y.start) < min(x.stop, y.stop) for x in spans for y in others)


def eventually(condition):
    """Wait for another thread. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


# The order of streams


@each_engine
@on_fake_cuda
def test_a_call_queues_its_work_on_the_current_stream_and_does_not_wait(engine):
    operation = product(engine=engine)
    for stream in cupy.Stream.null, new_stream(), cupy.Stream.null:
        with stream:
            a, b = matrices()
            for _ in range(2):  # A repeated call may take a faster route.
                (launch,) = launches_of(operation.execute, a, b)
                assert (launch.stream, launch.done) == (stream.ptr, False)
                assert {a.data.ptr, b.data.ptr} <= set(launch.pointers)


@pytest.mark.parametrize("how", ["execute", "bind", "execute_async", "function"])
@pytest.mark.parametrize(
    ("producer", "consumer"),
    [*itertools.permutations(["legacy", "blocking", "non-blocking"], 2), ("non-blocking", "non-blocking")],
)
@on_fake_cuda
def test_a_call_on_another_stream_follows_the_producer_of_its_operands(producer, consumer, how):
    producer, consumer = (
        cupy.Stream.null if kind == "legacy" else cupy.Stream(non_blocking=kind == "non-blocking")
        for kind in (producer, consumer)
    )
    operation = product()
    call = {
        "execute": lambda: operation.execute(a, b, stream=consumer),
        "bind": lambda: operation.bind(a, b, stream=consumer)(),  # noqa: PLW0108 - it must bind later.
        "execute_async": lambda: asyncio.run(operation.execute_async(a, b, stream=consumer)),
        "function": lambda: to.contract("ij,jk->ik", a, b, stream=consumer),
    }[how]
    with producer:
        a, b = matrices()
        filling = a.fill(1)
        (launch,) = launches_of(call)
    assert launch.stream == consumer.ptr
    assert launch.follows(filling)
    assert filling.done == (how == "execute_async")


@on_fake_cuda
def test_calls_on_two_streams_do_not_wait_for_each_other():
    operation, (a, b), streams = product(), matrices(), [new_stream(), new_stream()]
    (first,), (second,) = (launches_of(operation.execute, a, b, stream=stream) for stream in streams)
    streams[1].synchronize()
    assert (first.done, second.done) == (False, True)
    assert not overlap(first.writes, second.writes)


@on_fake_cuda
def test_a_blocking_call_waits_for_its_own_stream_only():
    operation, (a, b) = product(blocking=True), matrices()
    with new_stream():
        unrelated = matrices(1)[0].fill(0)
    for stream in None, None, new_stream():
        assert launches_of(operation.execute, a, b, stream=stream)[0].done
    assert not unrelated.done


@on_fake_cuda
def test_host_operands_are_uploaded_before_the_launch_and_the_result_is_downloaded_after_it():
    a = np.ones(SHAPE, "float32")
    operation = planned("ij,jk->ik", [a, a], device="cuda:0")
    *uploads, launch, download = launches_of(operation.execute, a, a.copy(), stream=new_stream())
    assert [work.name for work in (*uploads, download)] == ["upload", "upload", "download"]
    assert all(map(launch.follows, uploads))
    assert download.follows(launch)
    assert download.done


# Lifetimes


@pytest.mark.parametrize("how", ["stream argument", "current stream", "per-thread stream", "dropped bound call"])
@on_fake_cuda
def test_dropped_arrays_are_not_reused_until_their_work_ends_and_are_released_then(how):
    operation, stream = product(), cupy.Stream.ptds if how == "per-thread stream" else new_stream()
    a, b, out = matrices(3)
    allocations = [*map(allocation_of, (a, b, out))]
    if how == "current stream":
        with stream:
            operation.execute(a, b, out=out)
    elif how == "dropped bound call":
        operation.bind(a, b, out=out, stream=stream)()
    else:
        operation.execute(a, b, out=out, stream=stream)
    del a, b, out, operation
    assert not {array.data.ptr for array in matrices(3)} & {one.address for one in allocations}
    assert not any(one.freed for one in allocations)
    stream.synchronize()
    assert eventually(lambda: all(one.freed for one in allocations))


@on_fake_cuda
def test_an_operand_that_two_streams_use_is_kept_for_the_slower():
    operation, (a, b), slow, fast = product(), matrices(), new_stream(), new_stream()
    other = matrices(1)[0]
    shared, only_fast = allocation_of(a), allocation_of(other)
    operation.execute(a, b, stream=slow)
    operation.execute(a, other, stream=fast)
    del a, other
    fast.synchronize()
    assert eventually(lambda: only_fast.freed)
    assert not shared.freed
    operation.synchronize()
    assert shared.freed


@on_fake_cuda
def test_workspace_goes_back_to_the_pool_of_the_stream_that_uses_it():
    operation, (a, b), stream = product(), matrices(), new_stream()
    (launch,) = launches_of(operation.execute, a, b, stream=stream)
    workspace = launch.allocations[-1]
    assert workspace.nbytes == operation.explain().workspace_bytes
    assert cupy.empty((workspace.nbytes,), "uint8").data.ptr != workspace.address
    operation.synchronize()
    assert (workspace.freed, workspace.pool_stream) == (True, stream.ptr)


@on_fake_cuda
def test_a_host_that_runs_far_ahead_waits_instead_of_filling_the_memory():
    shape, stream = (2**15, 2**15), new_stream()
    operation = to.Permutation("ij->ji", *matrices(1, shape), engine="cutensor")
    for _ in range(40):  # The operands add up to twice the device's memory.
        operation.execute(*matrices(1, shape), stream=stream)
    assert machine.launches[0].done
    assert not machine.launches[-1].done
    operation.close()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("where", ["legacy stream", "other stream", "bound call"])
@on_fake_cuda
def test_constants_are_freed_only_after_their_last_use(where):
    operation, (b,), stream = with_constant(), matrices(1), None if where == "legacy stream" else new_stream()
    if where == "bound call":
        bound = operation.bind(b, stream=stream)
        del operation
        launches = launches_of(bound)
        del bound
    else:
        launches = launches_of(operation.execute, b, stream=stream)
        del operation
    (constant,) = driver_memory(launches)
    # On the legacy stream the release can be queued at once, and the fake checks that it follows the launch.
    assert not launches[0].done
    assert stream is None or not constant.freed
    machine.finish()
    assert eventually(lambda: constant.freed)


@on_fake_cuda
def test_constants_are_copied_after_their_producer_and_before_the_constructor_returns():
    with new_stream():
        a, b = matrices()
        filling = a.fill(1)
        (copying,) = launches_of(to.Contraction, "ij,jk->ik", a, b, constants=(0,))
    assert a.data.ptr in copying.pointers
    assert filling.done
    assert copying.done


@on_fake_cuda
def test_the_table_of_a_batch_outlives_its_dropped_operation():
    operands, stream = matrices(8, (4, 4)), new_stream()
    operation = planned(TREE, operands, optimize=TREE_PATH, engine="kernels")
    (table,) = driver_memory(launches_of(operation.execute, *operands, stream=stream))
    del operation
    assert not table.freed
    stream.synchronize()
    assert eventually(lambda: table.freed)


# Waiting


@pytest.mark.parametrize("method", ["synchronize", "close", "synchronize_async", "aclose"])
@on_fake_cuda
def test_waiting_covers_every_stream_and_thread_that_was_used_and_no_other(method):
    operation, (a, b) = product(), matrices()
    *streams, for_thread, for_bound, unrelated = (new_stream() for _ in range(6))
    bound = operation.bind(a, b, stream=for_bound)
    bound()
    for stream in streams:
        operation.execute(a, b, stream=stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(operation.execute, a, b, stream=for_thread).result()
    operation.execute(a, b)
    ours = list(machine.launches)
    with unrelated:
        other = matrices(1)[0].fill(0)
    assert [launch.done for launch in ours] == [False] * 6
    if coroutine := getattr(operation, method)():
        asyncio.run(coroutine)
    assert [launch.done for launch in ours] == [True] * 6
    assert not other.done


@on_fake_cuda
def test_closing_frees_the_constants_and_what_a_bound_call_holds():
    operation = with_constant()
    bound = operation.bind(*matrices(1), stream=(stream := new_stream()))
    (launch,) = launches_of(bound)
    operation.close()
    assert (launch.stream, launch.done) == (stream.ptr, True)
    assert eventually(lambda: all(allocation.freed for allocation in launch.allocations))
    with pytest.raises(to.TensorOpsError, match="closed"):
        bound()


@on_fake_cuda
def test_an_await_follows_the_current_stream_and_leaves_the_loop_free():
    operation, (a, b) = product(), matrices()

    async def main():
        with new_stream():
            filling = a.fill(1)
            with machine.paused():
                task = asyncio.ensure_future(operation.execute_async(a, b))
                assert await asyncio.to_thread(eventually, lambda: len(machine.launches) == 2)
                assert not task.done()
            result = await task
        launch = machine.launches[-1]
        assert launch.follows(filling)
        assert launch.done
        assert result.data.ptr in launch.pointers

    asyncio.run(main())


@on_fake_cuda
def test_a_cancelled_await_keeps_its_arrays_until_the_work_ends():
    operation = product()

    async def main():
        with machine.paused():
            task = asyncio.ensure_future(operation.execute_async(*matrices()))
            assert await asyncio.to_thread(eventually, lambda: machine.launches)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            del task
            (launch,) = machine.launches
            assert not any(allocation.freed for allocation in launch.allocations[:-1])
        await operation.synchronize_async()
        assert launch.done

    asyncio.run(main())


# Bound calls and graphs


@each_engine
@on_fake_cuda
def test_a_bound_call_owns_its_arrays_and_repeats_one_launch(engine):
    operation = product(engine=engine)
    with new_stream():  # Only the bound call keeps this stream alive.
        bound = operation.bind(*matrices())
    assert not machine.launches
    (first,), (second,) = launches_of(bound), launches_of(bound)
    assert (first.pointers, first.stream) == (second.pointers, second.stream)
    assert second.follows(first)
    assert not first.done
    assert not any(allocation.freed for allocation in first.allocations if allocation)


@pytest.mark.parametrize("engine", ["cutensor", "gemm"])
@pytest.mark.parametrize("extent", [64, 1024])
@on_fake_cuda
def test_a_graph_has_an_edge_for_every_read_after_a_write_and_every_reuse(engine, extent):
    operands = matrices(8, (extent, extent))
    operation = planned(TREE, operands, optimize=TREE_PATH, engine=engine)
    bound = operation.bind(*operands)
    before = operands[0].fill(1)
    nodes = launches_of(bound)
    after = operands[0].fill(1)
    assert all(node.in_graph and node.follows(before) and after.follows(node) for node in nodes)
    pairs = list(itertools.combinations(nodes, 2))
    flows = [(early, late) for early, late in pairs if overlap(early.writes, late.reads)]
    reuses = [(early, late) for early, late in pairs if overlap(early.reads + early.writes, late.writes)]
    assert len(flows) >= len(nodes) - 1
    assert reuses or extent == 64  # Small buffers are not reused soon, so that branches stay independent.
    assert all(late.follows(early) for early, late in flows + reuses)
    assert not all(late.follows(early) for early, late in pairs)


@on_fake_cuda
def test_a_few_launches_become_a_graph_of_the_calls_arrays_once_those_recur():
    calls, stream = [matrices(9) for _ in range(8)], new_stream()
    operation = planned(TREE, calls[0][:-1], optimize=TREE_PATH)
    for *operands, out in calls:
        runs = [launches_of(operation.execute, *operands, out=out, stream=stream) for _ in range(20)]
        assert [{node.in_graph for node in nodes} for nodes in (runs[0], runs[-1])] == [{False}, {True}]
        for nodes in runs:
            assert {array.data.ptr for array in operands} <= {pointer for node in nodes for pointer in node.pointers}


@on_fake_cuda
def test_many_launches_are_a_graph_from_the_first_call():
    operands = matrices(30)
    with to.Contraction(*[x for n, a in enumerate(operands) for x in (a, [n, n + 1])], engine="gemm") as operation:
        assert all(node.in_graph for node in launches_of(operation.execute, *operands))


@pytest.mark.parametrize("how", ["execute", "bind"])
@on_fake_cuda
def test_a_network_can_be_captured_in_the_users_graph(how):
    *operands, out = matrices(9)
    operation = planned(TREE, operands, optimize=TREE_PATH)
    with new_stream() as stream:
        call = operation.bind(*operands, out=out) if how == "bind" else lambda: operation.execute(*operands, out=out)
        stream.begin_capture(machine.GLOBAL)
        call()
        graph = stream.end_capture()
        assert not machine.launches
        # CuPy leaves it to the user to keep the memory that was allocated during a capture.
        _workspace = cupy.empty((operation.explain().workspace_bytes,), "uint8")
    nodes = launches_of(graph.launch, stream)
    assert len(nodes) == len(TREE_PATH)
    assert out.data.ptr in nodes[-1].pointers


@on_fake_cuda
def test_a_captured_plan_is_kept_when_its_operation_is_dropped():
    operation, (b, out) = with_constant(workspace=0), matrices()
    with new_stream() as stream:
        stream.begin_capture(machine.GLOBAL)
        operation.execute(b, out=out)
        graph = stream.end_capture()
    del operation
    assert not any(constant.freed for constant in driver_memory(launches_of(graph.launch, stream)))


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("thread", ["capturing", "other"])
@pytest.mark.parametrize("non_blocking", [False, True])
@on_fake_cuda
def test_a_finalizer_does_not_spoil_a_capture(non_blocking, thread, bound):
    operands, stream = matrices(8), cupy.Stream(non_blocking=non_blocking)
    doomed = [planned(TREE, operands, optimize=TREE_PATH, constants=(0,))]
    if bound:
        doomed.append(doomed[0].bind(*operands[1:]))
    constants = driver_memory(launches_of(doomed[0].execute, *operands[1:]))
    with stream, ThreadPoolExecutor(1) as pool:
        stream.begin_capture(machine.GLOBAL)
        operands[0].fill(1)
        if thread == "capturing":
            doomed.clear()
        else:
            pool.submit(doomed.clear).result()
        # A bound call's work is still queued, and the capture of a blocking stream bars the legacy one.
        assert all(one.freed for one in constants) == (non_blocking and not bound)
        graph = stream.end_capture()
    assert [node.name for node in launches_of(graph.launch, stream)] == ["fill"]
    product().close()  # A release that the capture barred is made by a later call.
    machine.finish()
    assert eventually(lambda: all(one.freed for one in constants))


@on_fake_cuda
def test_what_cannot_be_captured_is_refused_and_the_capture_survives():
    operands = matrices()
    unplanned, ready = to.Contraction("ij,jk->ik", *operands), product()
    with new_stream() as stream:
        stream.begin_capture(machine.GLOBAL)
        with pytest.raises(to.TensorOpsError, match="captur"):
            unplanned.execute(*operands)
        with pytest.raises(to.TensorOpsError, match="captur"):
            asyncio.run(ready.execute_async(*operands))
        stream.end_capture()


# Devices


def use_only_the_second_gpu():
    cupy.Device(1).use()
    operands, stream = matrices(8), new_stream()

    def work(engine):
        operation = planned(TREE, operands, optimize=TREE_PATH, constants=(0,), engine=engine)
        operation.execute(*operands[1:])
        operation.bind(*operands[1:], stream=stream)()
        asyncio.run(operation.execute_async(*operands[1:]))
        operation.execute(*operands[1:], stream=stream)
        operation.synchronize()

    for engine in "cutensor", "gemm", "kernels":
        with ThreadPoolExecutor(1) as pool:  # A new thread has no context.
            pool.submit(work, engine).result()
    constants = driver_memory(machine.launches)
    machine.finish()
    assert eventually(lambda: all(one.freed for one in constants))
    return machine.contexts


def test_work_on_a_second_gpu_makes_no_context_on_the_first():
    with Subprocess() as fresh:
        assert fresh.call(use_only_the_second_gpu) == {1}


@on_fake_cuda
def test_a_call_on_another_gpu_leaves_the_current_one_as_it_was():
    cupy.Device(1).use()
    operands = matrices()
    cupy.Device(0).use()
    result = planned("ij,jk->ik", operands).execute(*operands)
    assert (result.data.device_id, machine.thread.device) == (1, 0)


# The fake's own checks, on which the tests above rely


@on_fake_cuda
def test_the_fake_notices_memory_that_is_reused_or_freed_too_early():
    (array,), pointer = matrices(1), cupy.runtime.malloc(64)
    with new_stream() as stream:
        array.fill(1)
    del array
    matrices(1)
    machine.submit(machine.Work("fill", pointers=(pointer,)), stream.ptr)
    cupy.runtime.freeAsync(pointer, 0)
    reused, freed = machine.faults
    assert "is reused while" in reused
    assert "is freed while" in freed
    machine.faults.clear()


@pytest.mark.parametrize("misuse", ["free", "legacy stream"])
@on_fake_cuda
def test_the_fake_spoils_a_capture_as_cuda_does(misuse):
    (array,), pointer, stream = matrices(1), cupy.runtime.malloc(64), cupy.Stream()
    stream.begin_capture(machine.GLOBAL)
    with pytest.raises(machine.CudaError):
        cupy.runtime.free(pointer) if misuse == "free" else array.fill(1)
    with pytest.raises(machine.CudaError, match="INVALIDATED"):
        stream.end_capture()
