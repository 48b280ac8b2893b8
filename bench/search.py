"""The default search on hard networks, beside cotengra and cuTensorNet with the same time. Nothing is contracted.

The peers are at their best with `kahypar`, `cotengrust` and `cmaes` installed. Their counts are their own.
"""

import itertools
import math
import multiprocessing
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

import tensorops as to
from bench import generated_networks, suites
from bench.suites import Network

LIMITS = {"unsliced": 2**62, "1 GiB": 2**30}
GRACE = 2
"""A peer that has no path when its time is up gets this many times as long."""


def cotengra(network: Network, limit: int, seconds: float) -> Iterator[float]:
    import cotengra

    # Two tensors of the largest size would fill the limit.
    slicing = {"target_size": limit // np.dtype(network.dtype).itemsize // 2}
    options = {"slicing_reconf_opts": slicing} if limit < LIMITS["unsliced"] else {"reconf_opts": {}}
    search = cotengra.HyperOptimizer(max_repeats=1, max_time=seconds, parallel=False, minimize="flops", **options)
    inputs = [[*map(cotengra.get_symbol, term)] for term in network.inputs]
    sizes = {cotengra.get_symbol(mode): extent for mode, extent in enumerate(network.sizes)}
    yield math.inf
    while True:
        yield search.search(inputs, [], sizes).contraction_cost()


def cutensornet(network: Network, limit: int, _seconds: float) -> Iterator[float]:
    from cuquantum.bindings import cutensornet as library

    def configure(name: str, setting: int) -> None:
        attribute = library.ContractionOptimizerConfigAttribute[name]
        value = np.array(setting, library.contraction_optimizer_config_get_attribute_dtype(attribute))
        library.contraction_optimizer_config_set_attribute(handle, config, attribute, value.ctypes.data, value.nbytes)

    handle, flops = library.create(), np.zeros(())
    code = {"float32": 0, "complex64": 4}[network.dtype]
    described, config = library.create_network(handle), library.create_contraction_optimizer_config(handle)
    for term in network.inputs:
        library.network_append_tensor(handle, described, len(term), network.shape_of(term), term, 0, code)
    library.network_set_output_tensor(handle, described, 0, [], code)
    for name, setting in [("HYPER_NUM_SAMPLES", 1), ("HYPER_NUM_THREADS", 1), ("COST_FUNCTION_OBJECTIVE", 0)]:
        configure(name, setting)
    configure("SLICER_DISABLE_SLICING", limit == LIMITS["unsliced"])
    yield math.inf
    for seed in itertools.count(time.time_ns() % 2**20):
        configure("SEED", seed)
        info = library.create_contraction_optimizer_info(handle, described)
        with suppress(library.cuTensorNetError):
            library.contraction_optimize(handle, described, config, limit, info)
            attribute = library.ContractionOptimizerInfoAttribute.FLOP_COUNT
            library.contraction_optimizer_info_get_attribute(handle, info, attribute, flops.ctypes.data, flops.nbytes)
            yield float(flops) / 2  # It counts a complex product as a real one.


PEERS = {"cotengra": cotengra, "cutensornet": cutensornet}


def _send_costs(peer: str, arguments: tuple, pipe: Connection) -> None:
    for cost in PEERS[peer](*arguments):
        pipe.send(cost)


def _peer_cost(peer: str, network: Network, limit: int, seconds: float) -> float:
    """Neither library stops on time, so each runs in a process that is ended. Its clock starts once it has loaded."""
    answers, pipe = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(
        target=_send_costs, args=(peer, (network, limit, seconds), pipe)
    )
    process.start()
    pipe.close()
    best = math.inf
    with suppress(EOFError):
        best, start = answers.recv(), time.monotonic()
        while answers.poll(max(0, start + seconds * (GRACE if best == math.inf else 1) - time.monotonic())):
            best = min(best, answers.recv())
    process.kill()
    return best


def _ours(network: Network, limit: int, device: str) -> tuple[float, float]:
    start = time.monotonic()
    with to.Contraction(*network.specs(device), memory_limit=limit) as operation:
        return operation.explain().flops / (8 if "complex" in network.dtype else 2), time.monotonic() - start


def run(arguments: Namespace) -> list[dict]:
    seed, rows = int(time.time()), []
    print(f"\nsearch: log10 of the multiply-adds, as medians of {arguments.runs} runs; generated from seed {seed}")
    networks = [*suites.load("large_networks", ["*"]), *generated_networks.generate(seed)]
    for network, (title, limit) in itertools.product(networks, LIMITS.items()):
        if suites.matches(network.name, arguments.only):
            costs, times = zip(*(_ours(network, limit, arguments.device) for _ in range(arguments.runs)), strict=True)
            found = {"ours": statistics.median(costs)} | {
                peer: statistics.median(_peer_cost(peer, network, limit, seconds) for seconds in times)
                for peer in PEERS
            }
            rows.append({"name": network.name, "limit": title, "seconds": statistics.median(times), **found})
            figures = "  ".join(f"{name} {math.log10(cost):5.2f}" for name, cost in found.items())
            print(
                f"{network.name:19}{len(network.inputs):5} {title:9}{rows[-1]['seconds']:5.1f} s  {figures}", flush=True
            )
    worst = max((row["ours"] / min(map(row.get, PEERS)) for row in rows), default=0)
    print(f"=> at worst {worst:.2f}x the multiply-adds of the better peer")
    return rows
