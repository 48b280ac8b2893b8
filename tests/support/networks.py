"""Networks with known answers, in NumPy's interleaved form."""

from types import SimpleNamespace

import numpy as np
import opt_einsum

from tensorops.paths.optimize import input_order
from tests.support import cases


def interleaved(arrays, terms, output):
    return [*(item for pair in zip(arrays, terms, strict=True) for item in pair), output]


def exact(arrays, terms, output):
    """By opt_einsum, in double precision."""
    wide = [np.asarray(array, complex if array.dtype.kind == "c" else float) for array in arrays]
    return opt_einsum.contract(*interleaved(wide, terms, output), optimize="greedy")


def tangle(rng, count, dtype="float64", longest=5):
    """Any network: hyper-indices, diagonals, scalars, broadcasting, separate parts and odd views."""
    extents = rng.integers(2, longest + 1, count + 2)
    terms = [[int(n + step) % len(extents) for step in rng.integers(0, 4, rng.integers(0, 4))] for n in range(count)]
    used = sorted({mode for term in terms for mode in term})
    output = [int(mode) for mode in rng.permutation(used)[: rng.integers(0, 4)]]
    shapes = [
        [1 if term.count(mode) == 1 and rng.random() < 0.05 else extents[mode] for mode in term] for term in terms
    ]
    return [cases.view(rng, shape, dtype) for shape in shapes], terms, output


def grid(rng, side, bond, dtype="float64", open_legs=0):
    """A square lattice of positive tensors, whose intermediates have about bond ** side elements."""
    bonds, terms = {}, []
    for x, y in np.ndindex(side, side):
        near = [(x + dx, y + dy) for dx, dy in [(-1, 0), (0, -1), (1, 0), (0, 1)]]
        inside = [other for other in near if min(other) >= 0 and max(other) < side]
        terms.append([bonds.setdefault(frozenset([(x, y), other]), len(bonds)) for other in inside])
    output = list(range(len(bonds), len(bonds) + open_legs))
    for mode, term in zip(output, terms[::-3], strict=False):
        term.append(mode)
    return [(rng.random((bond,) * len(term)) * 2 / bond**2).astype(dtype) for term in terms], terms, output


def sliced_tree(inputs, labels):
    """Passes for a cotengra tree that goes from left to right, and cuts these labels into single indices."""
    terms = inputs.split(",")
    return SimpleNamespace(inputs=terms, sliced_inds=labels, get_path=lambda: input_order(len(terms)))


def chain(matrices):
    return matrices, [[n, n + 1] for n in range(len(matrices))], [0, len(matrices)]
