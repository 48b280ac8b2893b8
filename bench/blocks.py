"""`python -m bench blocks`: DMRG's effective Hamiltonian on block-sparse tensors, beside symmray and TeNPy."""

import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import tensorops as to
from bench import suites
from bench.programs import common

TERMS, OUTPUT = ("awc", "wxsu", "xytv", "byd", "astb"), "cuvd"
EXPRESSION = f"{','.join(TERMS)}->{OUTPUT}"
FLOWS = ((-1, -1, 1), (1, -1, -1, 1), (1, -1, -1, 1), (1, 1, -1), (1, 1, 1, -1))
"""For each operand and mode, whether charge flows in or out."""
ROUNDS, SECONDS_IN_A_TURN, TOLERANCE = 3, 0.2, 1e-12

Sectors = dict[str, list[list[int]]]
"""For each label, each sector's extent and then its charges."""
Blocks = dict[tuple[int, ...], np.ndarray]
Contender = tuple[Callable[[], Any], Callable[[Any], Blocks]]
"""A call, and what reads the blocks of its result."""


def _random_operands(sectors: Sectors, absent: list[list[int]]) -> Iterator[Blocks]:
    rng = np.random.default_rng(0)
    for term, flows, skipped in zip(TERMS, FLOWS, absent, strict=True):
        places = list(itertools.product(*(range(len(sectors[label])) for label in term)))
        rows = np.array([[sectors[label][n] for label, n in zip(term, where, strict=True)] for where in places])
        allowed = np.delete(np.flatnonzero(~(flows @ rows[..., 1:]).any(1)), skipped)
        yield {places[n]: rng.standard_normal(rows[n, :, 0]) for n in allowed}


def problem(case: dict) -> tuple[Sectors, list[Blocks]]:
    sectors = {label: rows for labels, rows in case["sectors"].items() for label in labels}
    return sectors, list(_random_operands(sectors, case["absent"]))


def block_tensors(sectors: Sectors, operands: list[Blocks]) -> list[to.BlockTensor]:
    cuts = [[[row[0] for row in sectors[label]] for label in term] for term in TERMS]
    return list(map(to.BlockTensor, cuts, operands))


def by_hand(tensordot: Callable, left: Any, first: Any, second: Any, right: Any, theta: Any) -> Any:
    """The usual order of the four steps, which leaves the result's modes in order."""
    theta = tensordot(left, theta, ((0,), (0,)))
    theta = tensordot(theta, first, ((0, 2), (0, 2)))
    theta = tensordot(theta, second, ((3, 1), (0, 2)))
    return tensordot(theta, right, ((1, 3), (0, 1)))


def _ours(sectors: Sectors, operands: list[Blocks]) -> Contender:
    tensors = block_tensors(sectors, operands)
    return lambda: to.einsum(EXPRESSION, *tensors), lambda result: result.blocks


def _symmray(sectors: Sectors, operands: list[Blocks], mode: str) -> Contender:
    import symmray

    charges = {label: [tuple(x[1:]) if x[2:] else x[1] for x in rows] for label, rows in sectors.items()}
    kind, arrays = symmray.U1U1Array if sectors["a"][0][2:] else symmray.U1Array, []
    for term, flows, blocks in zip(TERMS, FLOWS, operands, strict=True):
        extents = [{charge: row[0] for charge, row in zip(charges[x], sectors[x], strict=True)} for x in term]
        indices = tuple(symmray.BlockIndex(own, dual=flow < 0) for own, flow in zip(extents, flows, strict=True))
        keyed = {tuple(charges[x][n] for x, n in zip(term, where, strict=True)): one for where, one in blocks.items()}
        arrays.append(kind(indices, blocks=keyed))

    def read(result: Any) -> Blocks:
        return {tuple(map(list.index, map(charges.get, OUTPUT), key)): x for key, x in result.blocks.items()}

    return lambda: by_hand(lambda a, b, axes: symmray.tensordot(a, b, axes, mode=mode), *arrays), read


def _tenpy(sectors: Sectors, operands: list[Blocks]) -> Contender:
    from tenpy.linalg import np_conserved as npc

    info, arrays = npc.ChargeInfo([1] * (len(sectors["a"][0]) - 1)), []
    for term, flows, blocks in zip(TERMS, FLOWS, operands, strict=True):
        tables = [np.array(sectors[label]) for label in term]
        legs = [
            npc.LegCharge.from_qind(info, [0, *rows[:, 0].cumsum()], rows[:, 1:], flow)
            for rows, flow in zip(tables, flows, strict=True)
        ]
        arrays.append(array := npc.zeros(legs))
        for where, block in blocks.items():
            array.get_block(np.array(where), insert=True)[...] = block
    return lambda: by_hand(npc.tensordot, *arrays), lambda result: {tuple(where): x for x, _, _, where in result}


def _error(found: Blocks, expected: Blocks) -> float:
    """A library may store blocks of zeros that another leaves out."""
    places = sorted({*found, *expected})
    pairs = [np.broadcast_arrays(found.get(where, 0.0), expected.get(where, 0.0)) for where in places]
    return common.relative_error(*(np.concatenate([x.ravel() for x in own]) for own in zip(*pairs, strict=True)))


def _best(call: Callable) -> float:
    times: list[float] = []
    while not times or sum(times) < SECONDS_IN_A_TURN:
        times.append(common.timed(common.synchronizer("cpu"), call)[1])
    return min(times)


def _measure(case: dict) -> dict:
    sectors, operands = problem(case)
    contenders = {"tensorops": _ours(sectors, operands)}
    if find_spec("symmray"):
        contenders |= {f"symmray {mode}": _symmray(sectors, operands, mode) for mode in ("fused", "blockwise")}
    if find_spec("tenpy"):
        contenders["tenpy"] = _tenpy(sectors, operands)
    ours, *others = (read(call()) for call, read in contenders.values())
    errors = [_error(ours, other) for other in others]
    del ours, others
    turns = [{name: _best(call) for name, (call, _) in contenders.items()} for _ in range(ROUNDS)]
    seconds = {name: min(turn[name] for turn in turns) for name in contenders}
    to.clear_cache()
    first = common.timed(common.synchronizer("cpu"), contenders["tensorops"][0])[1]
    return {"name": case["name"], "seconds": seconds, "first": first, **common.verdict(errors, TOLERANCE)}


def run(arguments: Namespace) -> list[dict]:
    if arguments.device == "cuda":
        return import_module("bench.blocks_gpu").run(arguments)
    if not (find_spec("symmray") or find_spec("tenpy")):
        raise SystemExit("the blocks suite needs symmray or physics-tenpy, against which it checks the results")
    print("\nblock-sparse contractions on the CPU, in float64", flush=True)
    rows = []
    for case in suites.load("blocks", arguments.only):
        rows.append(row := _measure(case))
        print(
            f"{row['name']:14}{common.columns(row['seconds'], 'ms')}  first call {row['first'] * 1e3:.1f} ms  "
            f"({'WRONG, ' * row['wrong']}error {row['error']:.0e})",
            flush=True,
        )
    for library in ("symmray", "tenpy"):
        best = [min((t for name, t in row["seconds"].items() if name.startswith(library)), default=0) for row in rows]
        if speeds := [
            seconds / row["seconds"]["tensorops"] for seconds, row in zip(best, rows, strict=True) if seconds
        ]:
            print(f"over {library}: mean {statistics.geometric_mean(speeds):.2f}x, worst {min(speeds):.2f}x")
    return rows
