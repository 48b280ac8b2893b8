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
from tensorops.engines.kernels.source import EntryPoint, KernelSource
from tensorops.problem.problem import Problem
from tensorops.runtime.cuda.gpu import Gpu
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.executable import Launch, Scalars, scalar_array

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_POINTERS_BYTES = 16
"""The driver wants an array of pointers to a kernel's parameters, which are `Arguments` and perhaps a `Geometry`."""


class Module(dict[tuple[str, int], int]):
    """The functions of a loaded binary, by name and dynamic shared memory."""

    def __init__(self, binary: bytes, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu.active():
            self.handle = release_with(self, driver.moduleUnload, driver.moduleLoadData(binary))

    def __missing__(self, key: tuple[str, int]) -> int:
        with self._gpu.active():
            self[key] = function = driver.moduleGetFunction(self.handle, key[0])
            driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, key[1])
        return function


@lru_cache(maxsize=256)
def _module(source: str, gpu: Gpu) -> Module:
    """Load a module. Unloading one waits for the whole device, so this cache keeps modules beyond their plans."""
    return Module(binary_for(source, gpu.chip.architecture), gpu)


@lru_cache(maxsize=1024)
def _scalar_bytes(scalars: Scalars, dtype: DType) -> bytes:
    return scalar_array(scalars, dtype).tobytes()


class LoadedSource:
    """The kernels of one source, and the layout of their parameters."""

    def __init__(self, problem: Problem, module: Module, geometry_bytes: int = 0) -> None:
        self.module, self.scalar_dtype = module, problem.scalar_dtype
        scalar_bytes = round_up(problem.scalar_count * problem.scalar_dtype.itemsize, 16)
        self.geometry_offset = _POINTERS_BYTES + scalar_bytes + round_up(8 * (len(problem.tensors) + 1), 16)
        padding = 8 * ((len(problem.tensors) + 1) % 2)
        self.fields = struct.Struct(f"=2Q{scalar_bytes}s{len(problem.tensors) + 1}Q{padding}x{geometry_bytes}s")
        self.buffer_type = ctypes.c_char * self.fields.size


class LoadedKernel:
    """Launches some of a source's kernels in turn."""

    def __init__(self, source: LoadedSource, entries: Sequence[EntryPoint], workspace_bytes: int) -> None:
        self._source, self.workspace_bytes = source, workspace_bytes
        self._entries = [(source.module[entry.name, entry.shared_bytes], entry) for entry in entries]
        self._last: tuple[object, Launch] | None = None

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        # Memory pools hand out the same blocks again, so in a loop the arguments seldom change.
        key, last = (*pointers, scalars, workspace, stream), self._last
        if last is None or last[0] != key:
            source, calls, kept_alive = self._source, [], [self._source]
            packed = _scalar_bytes(scalars, source.scalar_dtype)
            for function, (_, blocks, threads, shared_bytes, splits, geometry) in self._entries:
                kept_alive.append(buffer := source.buffer_type())  # type: ignore[arg-type]
                address = ctypes.addressof(buffer)
                parameters = address + _POINTERS_BYTES, address + source.geometry_offset
                source.fields.pack_into(buffer, 0, *parameters, packed, *pointers, workspace, geometry)
                calls.append((function, blocks, splits, 1, threads, 1, 1, shared_bytes, stream, address, 0))
            self._last = last = (key, partial(_launch, calls, kept_alive))
        return last[1]


def load(problem: Problem, source: KernelSource, gpu: Any) -> LoadedKernel:
    loaded = LoadedSource(problem, _module(source.source, gpu), source.geometry_bytes)
    return LoadedKernel(loaded, source.entries, source.workspace_bytes)


def _launch(calls: Sequence[tuple[int, ...]], _kept_alive: object) -> None:
    try:
        for call in calls:
            driver.launchKernel(*call)
    except driver.CUDADriverError as error:
        raise DeviceError(f"a generated kernel failed to launch: {error}") from error
