"""Networks that are made afresh from a seed, so that a path search cannot have been fitted to them."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from bench.suites import Network


def _network(name: str, inputs: list[list[int]], extent: int, random: np.random.Generator) -> Network:
    """The operands are shuffled, as their order would give the geometry away."""
    sizes, dtype = [extent] * (1 + max(map(max, inputs))), "complex64" if "circuit" in name else "float32"
    return Network(name, "generated", dtype, [inputs[n] for n in random.permutation(len(inputs))], [], sizes)


def _graph(edges: Iterable[tuple[object, object]]) -> list[list[int]]:
    terms: dict[object, list[int]] = {}
    for mode, ends in enumerate(edges):
        for end in ends:
            terms.setdefault(end, []).append(mode)
    return list(terms.values())


def _amplitude(qubits: int, layers: Iterable[Iterable[tuple[int, int]]]) -> list[list[int]]:
    wires, modes = list(range(qubits)), itertools.count(qubits)
    inputs = [[wire] for wire in wires]
    for a, b in itertools.chain(*layers):
        inputs.append([wires[a], wires[b], next(modes), next(modes)])
        wires[a], wires[b] = inputs[-1][2:]
    return inputs + [[wire] for wire in wires]


def planar_circuit(rows: int, columns: int, depth: int) -> list[list[int]]:
    sites = np.arange(rows * columns).reshape(rows, columns)
    layers = [
        zip(grid[first:-1:2].ravel().tolist(), grid[first + 1 :: 2].ravel().tolist(), strict=True)
        for first, grid in itertools.islice(itertools.cycle(itertools.product((0, 1), (sites, sites.T))), depth)
    ]
    return _amplitude(sites.size, layers)


def lattice(*shape: int) -> list[list[int]]:
    steps = np.eye(len(shape), dtype=int)
    return _graph(
        (site, tuple(site + step)) for site in np.ndindex(shape) for step in steps if all(site + step < shape)
    )


def regular_graph(count: int, degree: int, random: np.random.Generator) -> list[list[int]]:
    return _graph((a, b) for a, b in (random.permutation(count * degree) // degree).reshape(-1, 2).tolist() if a != b)


def surface_code(distance: int) -> list[list[int]]:
    """Each stabiliser is a mode, which its qubits and a weight share."""
    checks = {site: mode for mode, site in enumerate(np.ndindex(distance + 1, distance + 1))}
    qubits = [[checks[r + i, c + j] for i, j in np.ndindex(2, 2)] for r, c in np.ndindex(distance, distance)]
    return qubits + [[mode] for mode in checks.values()]


def generate(seed: int) -> list[Network]:
    random = np.random.default_rng(seed)

    def near(size: int) -> int:
        return int(random.integers(size - math.ceil(size / 16), size + math.ceil(size / 16) + 1))

    qubits = 2 * near(24)
    pairings = (random.permutation(qubits).reshape(-1, 2).tolist() for _ in range(7))
    return [
        _network("planar_circuit", planar_circuit(near(7), near(7), near(18)), 2, random),
        _network("all_to_all_circuit", _amplitude(qubits, pairings), 2, random),
        _network("square_lattice", lattice(near(30), near(30)), 2, random),
        _network("cubic_lattice", lattice(near(6), near(6), near(6)), 2, random),
        _network("regular3", regular_graph(2 * near(110), 3, random), 2, random),
        _network("regular5", regular_graph(2 * near(40), 5, random), 2, random),
        _network("surface_code", surface_code(near(32)), 2, random),
    ]
