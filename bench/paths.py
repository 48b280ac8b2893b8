"""Default planning of networks: its time, the cost of the path that it finds, and how it grows with a chain."""

import statistics
import time
from argparse import Namespace

import numpy as np

import tensorops as to
from bench import devices, suites

LARGE = 50
CHAINS = (1000, 3000, 10_000)


def run(arguments: Namespace) -> dict:
    device, rows = arguments.device, []
    square = to.TensorSpec((300, 300), "float32", device=device)
    to.Contraction("ij,jk,kl", square, square, square).plan()  # Loads the libraries.
    print("\ndefault planning")
    for network in suites.load("networks", arguments.only):
        specs, start = network.specs(device), time.perf_counter()
        with to.Contraction(*specs) as operation:
            path, seconds = operation.explain().path, time.perf_counter() - start
        count, ratio = len(network.inputs), network.multiply_adds(path) / network.known_macs
        rows.append({"name": network.name, "operands": count, "seconds": seconds, "over known": ratio})
        print(f"{network.name:26}{count:5} operands {seconds:8.3f} s {ratio:6.2f}x the known path's flops", flush=True)
    if large := [row["over known"] for row in rows if row["operands"] > LARGE]:
        print(f"=> over {LARGE} operands: flops {statistics.geometric_mean(large):.2f}x, worst {max(large):.2f}x")
    for most in (8, 1200):
        longest = max((row["seconds"] for row in rows if row["operands"] <= most), default=0)
        print(f"=> up to {most} operands: longest {longest:.3f} s")
    return {"networks": rows, "chains": [_chain(device, count) for count in CHAINS if arguments.only == ["*"]]}


def _chain(device: str, count: int) -> dict:
    xp = devices.arrays_for(device)
    swap = np.eye(8)[::-1]
    matrices = list(xp.asarray(np.stack([swap] * count)))
    start = time.perf_counter()
    terms = (item for n, matrix in enumerate(matrices) for item in (matrix, [n, n + 1]))
    with to.Contraction(*terms, [0, count], blocking=True) as operation:
        step, planned = operation.bind(*matrices), time.perf_counter()
        result, ran = step(), time.perf_counter()
        np.testing.assert_array_equal(result.tolist(), np.linalg.matrix_power(swap, count))
        row = {
            "count": count,
            "plan": planned - start,
            "run": ran - planned,
            "bytes": operation.explain().workspace_bytes,
        }
    print(f"=> {count:6,} 8 x 8 matrices: plan {row['plan']:.2f} s, run {row['run'] * 1e3:.2f} ms, {row['bytes']:,} B")
    return row
