"""A fake CUDA that describes two H100s and defers their work, for tests of ordering, lifetimes and planning.

It computes nothing, compiles nothing and times nothing, so it is no evidence about a GPU. It shows only what
tensorops asks of CUDA, and in which order. It stands in for third-party modules and knows none of tensorops's.

    from tests.support.fake_cuda import cupy, machine, on_fake_cuda

    @on_fake_cuda
    def test_a_call_only_queues_its_work():
        to.permute("ij->ji", cupy.empty((8, 8)))
        assert not machine.launches[-1].done

`machine` models the driver and `memory` its allocations. `cupy`, `bindings`, `cutensor`, `cublas` and `cublaslt`
put each library's interface on them. Importing these changes nothing: only the subprocess of `process` installs them.
"""

from tests.support.fake_cuda.process import Subprocess, on_fake_cuda

__all__ = ["Subprocess", "on_fake_cuda"]
