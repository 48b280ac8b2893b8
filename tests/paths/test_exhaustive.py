"""The search that tries every path of a small network."""

import itertools
import math

import numpy as np
import pytest

from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.exhaustive import quickest_path
from tensorops.paths.tree import Network
from tensorops.runtime.device import get_device

MODEL = PathCostModel.of(get_device("cpu"), np.dtype("float64"))


def every_path(count):
    return itertools.product(*(itertools.combinations(range(left), 2) for left in range(count, 1, -1)))


def work_of(path, terms, output, extents):
    """A mode that only one operand has is summed before any step."""

    def size(modes):
        return math.prod(extents[mode] for mode in modes)

    pool, total = [term & output.union(*terms[:n], *terms[n + 1 :]) for n, term in enumerate(terms)], 0
    for pair in path:
        left, right = (pool[position] for position in pair)
        pool = [term for position, term in enumerate(pool) if position not in pair]
        pool.append((left | right) & output.union(*pool))
        total += MODEL.step_work((size(left), size(right), size(pool[-1])), size(left | right))
    return total


@pytest.mark.parametrize("seed", range(12))
def test_no_path_is_quicker(seed):
    rng = np.random.default_rng(seed)
    extents = tuple(rng.integers(2, 200, 8).tolist())
    terms = [set(rng.choice(8, 3, replace=False).tolist()) for _ in range(3 + seed % 3)]
    output = {mode for mode in set().union(*terms) if rng.random() < 0.3}
    path = quickest_path(Network(tuple(map(tuple, terms)), tuple(output), extents), MODEL)
    least = min(work_of(other, terms, output, extents) for other in every_path(len(terms)))
    assert len(path) == len(terms) - 1
    assert work_of(path, terms, output, extents) == pytest.approx(least)
