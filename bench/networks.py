"""The network suite on the GPU: bound calls beside cuQuantum, opt_einsum on PyTorch, and a graph of cuTENSOR steps."""

import math
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import cupy
import torch

import tensorops as to
from bench import gpu, suites, torch_networks
from bench.suites import Case, Network

AUTOTUNE_ITERATIONS = 3
SLICED, FRACTIONS, MOST_SLICES = ["ao2mo_4index", "rqc_*", "ising_*", "peps_*"], (8, 64), 2**11


def operands(network: Network) -> list[cupy.ndarray]:
    return list(map(cupy.from_dlpack, torch_networks.tensors(network, "cuda")))


class CutensorGraph:
    """cuTENSOR's default plan for each step of the known path, captured in one graph. Buffers are reused."""

    def __init__(self, network: Network, arrays: list[cupy.ndarray]) -> None:
        stream, dtype = cupy.cuda.Stream(non_blocking=True), arrays[0].dtype
        self._steps, self._workspaces, pool, spare = [], [torch.empty(0)], list(arrays), defaultdict(list)
        given = set(map(id, arrays))
        for positions, *terms in network.steps(network.known_path):
            pair = [pool.pop(position) for position in positions[::-1]][::-1]
            shape = network.shape_of(terms[-1])
            free = spare[math.prod(shape)]
            pool.append((free.pop() if free else cupy.empty(shape, dtype)).reshape(shape))
            expr = "{},{}->{}".format(*("".join(chr(256 + mode) for mode in term) for term in terms))
            self._steps.append(gpu.DirectCutensor(Case("", expr, {}), pair, pool[-1], stream.ptr, self._workspace))
            for array in pair:
                if id(array) not in given:
                    spare[array.size].append(array)
        stream.begin_capture()
        for step in self._steps:
            step.launch()
        self._graph, self._arrays = stream.end_capture(), arrays

    def _workspace(self, nbytes: int) -> torch.Tensor:
        if nbytes > self._workspaces[-1].numel():
            self._workspaces.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
        return self._workspaces[-1]

    def __call__(self) -> cupy.ndarray:
        self._graph.launch()
        return self._steps[-1].out


def cuquantum(network: Network, arrays: list[cupy.ndarray], stack: ExitStack, known: bool, **options: int) -> Callable:
    from cuquantum import tensornet

    theirs = stack.enter_context(
        tensornet.Network(*network.interleaved(arrays), options={"blocking": "auto"} | options)
    )
    _, info = theirs.contract_path(optimize={"path": list(map(tuple, network.known_path))} if known else None)
    if info.num_slices > MOST_SLICES:
        raise OverflowError(f"it takes {info.num_slices} slices")
    theirs.autotune(iterations=AUTOTUNE_ITERATIONS)
    return lambda: cupy.asarray(theirs.contract(), order="C")


def opt_einsum_on_torch(network: Network, arrays: list[cupy.ndarray], _stack: ExitStack) -> Callable:
    expression, tensors = torch_networks.on_known_path(network), list(map(torch.from_dlpack, arrays))
    return lambda: expression(*tensors).contiguous()


PEERS = {
    "cuquantum": partial(cuquantum, known=False),
    "cuquantum-known": partial(cuquantum, known=True),
    "torch": opt_einsum_on_torch,
    "graph": lambda network, arrays, _: CutensorGraph(network, arrays),
}


def reference(network: Network, arrays: list[cupy.ndarray]) -> torch.Tensor:
    wide = torch.complex128 if "complex" in network.dtype else torch.float64
    graph = CutensorGraph(network, [cupy.from_dlpack(torch.from_dlpack(x).to(wide)) for x in arrays])
    return torch.from_dlpack(graph()).reshape(-1).clone()


def _release() -> None:
    torch.cuda.synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def _time(call: Callable, expected: torch.Tensor) -> tuple[float, float]:
    error = gpu.error(call(), expected)
    once = gpu.seconds(call)
    return min([once, *(gpu.seconds(call) for _ in range(gpu.ROUNDS - 1 if once < 0.05 else 1))]), error


def _run_network(network: Network, arguments: Namespace) -> dict:
    """One contender after another, as they would not all fit in memory."""
    arrays, row = operands(network), {"name": network.name, "seconds": {}, "errors": {}, "plans": {}, "failed": {}}
    expected = reference(network, arrays)
    for autotune in arguments.autotune:
        _release()
        start = time.perf_counter()
        with to.Contraction(*network.interleaved(arrays), autotune=autotune, engine=arguments.engine) as operation:
            step = operation.bind(*arrays)
            row["plans"][autotune] = {"seconds": time.perf_counter() - start, "explain": str(operation.explain())}
            row["seconds"][autotune], row["errors"][autotune] = _time(step, expected)
    row["wrong"] = [name for name, error in row["errors"].items() if not error <= torch_networks.tolerance(network)]
    for peer in (name for name in arguments.peers or PEERS if name in PEERS):
        _release()
        try:
            with ExitStack() as stack:
                seconds, row["errors"][peer] = _time(PEERS[peer](network, arrays, stack), expected)
            if not row["errors"][peer] <= torch_networks.tolerance(network):
                raise ArithmeticError(f"its error is {row['errors'][peer]:.1e}")
            row["seconds"][peer] = seconds
        except Exception as error:  # A peer's failure is a finding, and must not end the run.
            row["failed"][peer] = f"{type(error).__name__}: {error}".partition("\n")[0]
    return row


def run(arguments: Namespace) -> list[dict]:
    print(f"\nnetworks: milliseconds. {gpu.environment()}")
    deadline, rows = time.monotonic() + arguments.time_limit, []
    for network in suites.load("networks", arguments.only):
        if time.monotonic() > deadline:
            print(f"stopped at the time limit, after {len(rows)} networks")
            break
        rows.append(row := _run_network(network, arguments))
        notes = [f"{name} WRONG ({row['errors'][name]:.1e})" for name in row["wrong"]]
        notes += [f"{name} failed ({reason[:60]})" for name, reason in row["failed"].items()]
        times = "  ".join(f"{name} {seconds * 1e3:8.3f}" for name, seconds in row["seconds"].items())
        print(f"{network.name:26}{times}", *notes, flush=True)
    for ours in arguments.autotune:
        summarise(rows, ours)
    return rows


def summarise(rows: list[dict], ours: str) -> None:
    for title, peers in [("cuquantum", ["cuquantum"]), ("best peer", list(PEERS)[:3]), ("graph", ["graph"])]:
        ratios = {
            row["name"]: min(theirs) / row["seconds"][ours]
            for row in rows
            if (theirs := [row["seconds"][peer] for peer in peers if peer in row["seconds"]])
        }
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            print(
                f"=> {ours}: speed over {title:10}{mean:6.2f}x over {len(ratios)}, worst {ratios[worst]:.2f}x ({worst})"
            )


def _run_sliced(network: Network, arrays: list[cupy.ndarray], expected: torch.Tensor, limit: int) -> dict:
    """The peak is what a call takes from the driver."""
    out, row = cupy.empty(network.shape_of(network.output), network.dtype), {"seconds": {}, "wrong": False}
    try:
        with to.Contraction(*network.interleaved(arrays), memory_limit=limit) as operation:
            if (slices := operation.explain().slices) > MOST_SLICES:
                raise OverflowError(f"it takes {slices} slices")
            operation.execute(*arrays, out=out)
            _release()
            free = cupy.cuda.runtime.memGetInfo()[0]
            pool = cupy.cuda.MemoryPool()  # An empty one, which keeps all that it is asked for.
            with cupy.cuda.using_allocator(pool.malloc):
                operation.execute(*arrays, out=out)
            peak = max(pool.total_bytes(), free - cupy.cuda.runtime.memGetInfo()[0])
            row["seconds"]["ours"], error = _time(operation.bind(*arrays, out=out), expected)
        row |= {"slices": slices, "peak": peak, "wrong": not error <= torch_networks.tolerance(network)}
    except (MemoryError, OverflowError) as error:
        row["ours failed"] = str(error)[-100:]
    try:
        with ExitStack() as stack:
            seconds, error = _time(cuquantum(network, arrays, stack, known=False, memory_limit=limit), expected)
        if not error <= torch_networks.tolerance(network):
            raise ArithmeticError(f"its error is {error:.1e}")
        row["seconds"]["cuquantum"] = seconds
    except Exception as error:  # A peer's failure is a finding, and must not end the run.
        row["cuquantum failed"] = f"{type(error).__name__}: {error}".partition("\n")[0]
    return row


def run_sliced(arguments: Namespace) -> list[dict]:
    """With fractions of the memory that each network would take, beside cuQuantum under the same limit."""
    print("\nsliced networks")
    deadline, rows = time.monotonic() + arguments.time_limit, []
    for network in suites.load("networks", SLICED if arguments.only == ["*"] else arguments.only):
        if time.monotonic() > deadline:
            break
        expected = reference(network, arrays := operands(network))
        with to.Contraction(*network.interleaved(arrays)) as operation:
            whole, nbytes = _time(operation.bind(*arrays), expected)[0], operation.explain().workspace_bytes
        for fraction in FRACTIONS:
            row = {"limit": nbytes // fraction} | _run_sliced(network, arrays, expected, nbytes // fraction)
            print(f"=> {network.name:20} 1/{fraction}, {whole:.2e} s unsliced: {row}", flush=True)
            rows.append(row | {"name": f"{network.name} / {fraction}", "unsliced": whole})
    summarise([row for row in rows if "ours" in row["seconds"]], "ours")
    return rows
