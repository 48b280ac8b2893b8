"""Thousands of distinct shapes, of which the caches may keep only so many."""

import gc
import itertools

import numpy as np

import tensorops as to
from bench.load.rig import Rig, require, require_flat, whole_numbers
from tensorops.api.function_cache import CAPACITY
from tensorops.api.runnable import Runnable

_EXTENTS = range(2, 28)


def check(rig: Rig) -> str:
    rng = np.random.default_rng(0)
    shapes = rng.permutation(list(itertools.product(_EXTENTS, repeat=3))).tolist()

    def multiply(some: list[list[int]]) -> None:
        for i, j, k in some:
            a, b = whole_numbers(rng, (i, j), "float64"), whole_numbers(rng, (j, k), "float64")
            rig.compare(to.einsum("ij,jk->ik", *rig.put([a, b])), a @ b, (i, j, k))

    to.clear_cache()
    others = _operations_alive()
    multiply(shapes[: len(shapes) // 2])
    halfway = rig.usage()
    multiply(shapes[len(shapes) // 2 :])
    growth, kept = require_flat(halfway, rig.usage()), _operations_alive() - others
    require(kept <= CAPACITY, f"{kept:,} operations are alive")
    to.clear_cache()
    require(_operations_alive() <= others, "clear_cache left operations alive")
    return f"{len(shapes):,} exact results leave {kept:,} operations cached; over the second half, {growth}"


def _operations_alive() -> int:
    gc.collect()
    return sum(issubclass(type(thing), Runnable) for thing in gc.get_objects())
