"""A generated kernel, loaded on a GPU."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from cupy.cuda import driver

from tensorops.base.dtypes import DType
from tensorops.base.errors import DeviceError
from tensorops.base.sizes import round_up
from tensorops.engines.kernels.compiler import binary_for
from tensorops.engines.kernels.source import KernelSource
from tensorops.problem.problem import Problem
from tensorops.runtime.cuda.gpu import Gpu
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.executable import Launch, Scalars, scalar_array

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class _Module:
    def __init__(self, binary: bytes) -> None:
        self.handle = release_with(self, driver.moduleUnload, driver.moduleLoadData(binary))


@lru_cache(maxsize=256)
def _module(source: str, gpu: Gpu) -> _Module:
    """Load a module. Unloading one waits for the whole device, so this cache keeps modules beyond their plans."""
    return _Module(binary_for(source, gpu.chip.architecture))


@lru_cache(maxsize=1024)
def _scalar_bytes(scalars: Scalars, dtype: DType) -> bytes:
    return scalar_array(scalars, dtype).tobytes()


class LoadedKernel:
    def __init__(self, problem: Problem, program: KernelSource, gpu: Any) -> None:
        self.workspace_bytes = program.workspace_bytes
        self._module = _module(program.source, gpu)
        self._launches = []
        for entry in program.entries:
            function = driver.moduleGetFunction(self._module.handle, entry.name)
            driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes)
            self._launches.append((function, entry.blocks, 1, 1, entry.threads, 1, 1, entry.shared_bytes))
        self._scalar_dtype = problem.scalar_dtype
        # The driver wants an array of pointers to the parameters. The buffer holds that array, and then `Arguments`.
        scalar_bytes = round_up(problem.scalar_count * problem.scalar_dtype.itemsize, 16)
        self._fields = struct.Struct(f"=Q{scalar_bytes}s{len(problem.tensors) + 1}Q8x")
        self._parameters = ctypes.c_char * self._fields.size
        self._last: tuple[object, Launch] | None = None

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        # Memory pools hand out the same blocks again, so in a loop the arguments seldom change.
        key, last = (*pointers, scalars, workspace, stream), self._last
        if last is None or last[0] != key:
            parameters = self._parameters()
            address, packed = ctypes.addressof(parameters), _scalar_bytes(scalars, self._scalar_dtype)
            self._fields.pack_into(parameters, 0, address + 8, packed, *pointers, workspace)
            calls = [(*configuration, stream, address, 0) for configuration in self._launches]
            self._last = last = (key, partial(_launch, calls, (parameters, self._module)))
        return last[1]


def _launch(calls: Sequence[tuple[int, ...]], _keep_alive: object) -> None:
    try:
        for call in calls:
            driver.launchKernel(*call)
    except driver.CUDADriverError as error:
        raise DeviceError(f"a generated kernel failed to launch: {error}") from error
