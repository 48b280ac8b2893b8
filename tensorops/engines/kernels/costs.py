"""How NVIDIA's multiprocessors behave, as far as the kernels' cost models need to know."""

from collections.abc import Sequence
from functools import lru_cache

from tensorops.base import dtypes
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip

SECTOR, LINE = 32, 128
THREADS_PER_MULTIPROCESSOR = 2048
REGISTERS_PER_MULTIPROCESSOR = 65536
ISSUE_PER_CYCLE = 3.0
FIRST_LEVEL_BYTES = 2**16
SECOND_LEVEL_BYTES = 2**26
SECOND_LEVEL_BYTES_PER_CYCLE = 26
MEMORY_LATENCY_CYCLES = 1000
LAUNCH_SECONDS = 2.5e-6


def overlapped(*seconds: float) -> float:
    """Combine the times of units that work side by side. The result is the longest, or more if others come close."""
    return sum(part**4 for part in seconds) ** 0.25


def streams_result(problem: Problem) -> bool:
    """Whether the result is too large for the second-level cache, where it would only push out the operands."""
    return problem.nbytes(problem.output) > SECOND_LEVEL_BYTES


def resident_blocks(threads: int, registers: float) -> int:
    return max(
        1, min(32, THREADS_PER_MULTIPROCESSOR // threads, int(REGISTERS_PER_MULTIPROCESSOR / threads / registers))
    )


def lines_touched(addresses: Sequence[int], width: int) -> float:
    """The cycles that the first-level cache spends on one warp's access."""
    return max(len({address // LINE for address in addresses}), len(set(addresses)) * width / LINE, width / 8)


@lru_cache(maxsize=4096)
def bank_cycles(addresses: tuple[int, ...], width: int) -> int:
    """The cycles that shared memory spends on one warp's access. It serves 128 bytes' worth of lanes at a time."""
    width = max(width, 4)
    lanes, cycles = LINE // width, 0
    for start in range(0, len(addresses), lanes):
        banks = [word % lanes for word in {address // width for address in addresses[start : start + lanes]}]
        cycles += max(map(banks.count, banks))
    return cycles


def multiply_add_slots(problem: Problem, chip: Chip) -> float:
    """Return the issue slots that one term takes outside the tensor cores, be it a multiply-add or other operators."""
    operations = max(1, len(problem.product.factors) - 1 if problem.product else problem.operations)
    return operations * arithmetic_slots(problem.dtype, chip)


def arithmetic_slots(dtype: dtypes.DType, chip: Chip) -> int:
    """Return the issue slots of one multiply-add."""
    real = dtypes.real_part(dtypes.arithmetic(dtype))
    slowdown = chip.double_slowdown if real == dtypes.FLOAT64 else 2 if real.kind != "f" else 1
    return slowdown * (5 if dtype.kind == "c" else 1)
