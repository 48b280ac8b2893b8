"""Running out of memory in planning and in execution, and carrying on with the same objects."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

import tensorops as to
from bench.load.rig import Rig, limited, require, whole_numbers

_EXTENT = 8192
"""A square of this side takes 512 MiB."""
_RANK = 32
_ROOM = 384 * 2**20


def check(rig: Rig) -> str:
    rng = np.random.default_rng(0)
    x, y, z = (whole_numbers(rng, (_EXTENT,), "float64") for _ in range(3))
    placed, doubled = rig.put([x, y, z]), rig.put([np.stack([x, x], axis=1), np.stack([y, y], axis=1)])
    # Fusing these two products would multiply the work, so the square between them is stored.
    chain = [whole_numbers(rng, shape, "float64") for shape in [(_EXTENT, _RANK), (_RANK, _EXTENT), (_EXTENT, _RANK)]]
    through_a_square = {"optimize": [(0, 1), (0, 1)], "memory_limit": "4GiB"}
    # For each thing that cannot fit: the operation, its operands, the result's factors, and where it may fail.
    cases = {
        "tuning's scratch and the result": (
            to.Contraction("ik,jk->ij", *doubled, autotune="measure", tune_seconds=0.1),
            doubled,
            (2 * x[:, None], y),
            ["execution"],
        ),
        "the result of constants": (
            to.Contraction("i,j,ij->j", *placed[:2], _rows(rig, placed[2]), constants=(0, 1), **through_a_square),
            [_rows(rig, placed[2])],
            (x.sum() * y, z),
            ["planning"],
        ),
        "an intermediate": (
            to.Contraction("ij,jk,kl->il", *rig.put(chain), **through_a_square),
            rig.put(chain),
            (np.linalg.multi_dot(chain), 1),
            ["execution"],
        ),
        "a network's result": (
            to.Contraction("i,j,j->ij", *placed),
            placed,
            (x[:, None], y * z),
            ["planning", "execution"],
        ),
    }
    failures = {}
    with _scarce_memory(rig):
        for name, (operation, operands, _, stages) in cases.items():
            failures[name] = _failing_stage(operation, operands)
            require(failures[name] in stages, f"{name} ran out of memory in {failures[name]}")
    for name, (operation, operands, factors, _) in cases.items():
        with operation:
            rig.compare(operation.execute(*operands), np.multiply(*factors), name)
    return f"each object ran again after {', '.join(f'{name} failed in {stage}' for name, stage in failures.items())}"


def _rows(rig: Rig, row: Any) -> Any:
    return rig.xp.broadcast_to(row, (_EXTENT, _EXTENT))


def _failing_stage(operation: to.Contraction, operands: list[Any]) -> str:
    stage = "planning"
    try:
        operation.plan()
        stage = "execution"
        operation.execute(*operands)
    except to.TensorOpsError as error:
        if not isinstance(error, MemoryError):
            raise
        return stage
    return "neither stage"


@contextmanager
def _scarce_memory(rig: Rig) -> Iterator[None]:
    """Allocations really fail: a GPU is filled up, and on the CPU the address space is limited."""
    if rig.on_gpu:
        runtime = rig.xp.cuda.runtime
        runtime.deviceSynchronize()
        rig.xp.get_default_memory_pool().free_all_blocks()
        ballast = runtime.malloc(runtime.memGetInfo()[0] - _ROOM)
        try:
            yield
        finally:
            runtime.free(ballast)
    else:
        with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + _ROOM):
            yield
