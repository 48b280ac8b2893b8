"""Seeded random programs give what they give eagerly, after each pass and on each device."""

import math
from functools import partial

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler.programs.accumulate import accumulate
from tensorops.compiler.programs.epilogues import fuse_epilogues
from tensorops.compiler.programs.inline import ElementCosts, inline
from tensorops.compiler.programs.sequence import in_lean_order
from tensorops.compiler.programs.views import without_views_of_large_values
from tensorops.ir.interpreter import interpret, run_with_numpy
from tests.support.random_programs import RandomProgram


def on_device(backend, arguments):
    return [backend.put(x) if isinstance(x, np.ndarray) else x for x in arguments]


def run_and_check(backend, program, constants, **options):
    arguments = on_device(backend, program.arguments)
    with to.Program(program, *arguments, constants=constants, **options) as op:
        program.check(op.execute(*[x for n, x in enumerate(arguments) if n not in constants]), backend.get)
        explanation = op.explain()
        assert "equations" in str(explanation)
        return explanation


@pytest.mark.parametrize("seed", range(70))
def test_a_small_program(backend, seed):
    autotune = "none" if seed % 4 else "incremental"
    run_and_check(backend, RandomProgram(seed), (0, 2) * (seed % 3 == 0), autotune=autotune)


@pytest.mark.parametrize("seed", range(24))
def test_a_larger_program_with_and_without_a_memory_limit(backend, seed):
    program = RandomProgram(seed, extents=(5, 12, 16, 23), most_elements=60_000, length=9)
    constants = (0, 2) * (seed % 3 == 0)
    limit = max(2**16, run_and_check(backend, program, constants).workspace_bytes // 2)
    assert run_and_check(backend, program, constants, memory_limit=limit).workspace_bytes <= limit


@pytest.mark.parametrize("seed", range(100, 130))
def test_each_pass_keeps_the_values(seed):
    program = RandomProgram(seed, extents=(1, 2, 3), most_elements=30, smooth=True, dtypes=["float64", "complex128"])
    op = to.Program(program, *program.arguments)
    *arrays, weak, typed = program.arguments
    inputs = [np.array(weak), np.array(typed), *map(np.squeeze, arrays)]
    computation, table, _ = op._plans.paths.equations(None)

    def check(computation):
        results = interpret(computation, inputs, partial(run_with_numpy, table.extents, ()))
        program.check([results[n].reshape(op._spec.results[n].layout.shape) for n in op._spec.positions])
        return computation

    check(op._spec.traced)
    computation = check(without_views_of_large_values(check(computation), table, 0))
    computation = check(accumulate(computation, table, 0))
    computation = check(inline(computation, table, ElementCosts.of(op._device.rates, on_host=seed % 2)))
    computation = check(fuse_epilogues(computation, table, on_host=True))
    check(in_lean_order(computation, lambda value: math.prod(table.shape_of(value.dimensions))))
