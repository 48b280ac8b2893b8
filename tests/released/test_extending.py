"""The Python blocks of docs/extending.md in release 0.2.0 still run. Their text must not be edited."""

ENGINE = """\
import ctypes
from dataclasses import dataclass
from functools import partial

from tensorops.engines.candidate import Candidate, DeclinedError
from tensorops.problem.formula import Factor
from tensorops.problem.options import Engine
from tensorops.runtime.arrays import host_view


def versions():
    return {"ctypes": ctypes.__version__}


def candidates(problem, request):
    product, packed = problem.product, (problem.dtype, (problem.dtype.itemsize,))
    if not product or product.factors != (Factor(0),) or product.addend:
        raise DeclinedError("it only copies")
    if any((tensor.dtype, tensor.strides) != packed for tensor in problem.tensors):
        raise DeclinedError("it takes only packed tensors of one type")
    seconds = problem.traffic / request.device.rates.bytes_per_second
    return [Candidate(Engine.CPU, "memmove", seconds, partial(Copy, problem))]  # Use your own member of Engine.


@dataclass
class Copy:
    problem: object
    workspace_bytes = 0

    def launcher(self, pointers, scalars, workspace, stream):
        (source, target), (alpha,), output = pointers, scalars, self.problem.output
        result = host_view(target, self.problem.extents, output.strides, output.dtype)

        def launch():
            ctypes.memmove(target, source, result.nbytes)
            if alpha != 1:
                result[...] = alpha * result if alpha else 0

        return launch
"""

TRIAL = """\
from unittest import mock

import numpy as np
import tensorops as to

a = np.arange(12.0).reshape(3, 4)
with mock.patch("tensorops.engines.cpu.candidates", candidates), to.Permutation("ij->ij", a) as copy:
    assert np.array_equal(copy.execute(a, alpha=2), 2 * a)
    assert "memmove" in str(copy.explain())
"""


def test_the_example_engine_runs_unchanged():
    names = {"__name__": __name__}
    for block in ENGINE, TRIAL:
        exec(block, names)
    to, a = names["to"], names["a"]
    with names["mock"].patch("tensorops.engines.cpu.candidates", names["candidates"]):
        assert "cpu (memmove)" in str(to.Permutation("ij->ij", a).explain())
