"""The CPU as a device. Work runs on the calling thread, so it has ended when a call returns."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidValueError, OutOfMemoryError
from tensorops.base.forking import cached_property, delaying_forks, import_module
from tensorops.base.layout import HOST, Layout
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import NUMPY, Call, allocate, allocate_workspace
from tensorops.runtime.device import Binding, Block, Device, Rates, Relaunch
from tensorops.runtime.executable import Executable, Launch, Scalars


class Host(Device):
    """The CPU, with as many threads as the BLAS uses."""

    name = HOST

    def __init__(self) -> None:
        # The BLAS has already read the CPU affinity, OMP_NUM_THREADS and their like.
        with delaying_forks():  # `threadpool_info` holds the dynamic loader's lock.
            blas_threads = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        self.threads: int = min(blas_threads, default=os.cpu_count() or 1)
        self.model = f"{platform.machine()} CPU, {self.threads} threads"
        double = 40e9 * self.threads
        self.rates = Rates(
            bytes_per_second=8e9,
            matrix_flops={dtype: double * 8 / dtypes.real_part(dtype).itemsize for dtype in dtypes.BLAS_TYPES},
            plain_flops=2e9,
            launch_seconds=2e-6,
        )

    @cached_property
    def total_memory(self) -> int:
        """Small calls never ask for this, which spares them the loading of psutil."""
        return import_module("psutil").virtual_memory().total

    def free_memory(self) -> int:
        return import_module("psutil").virtual_memory().available

    def hold(self, nbytes: int, purpose: str) -> Block:
        array, pointer = allocate(NUMPY, Layout((nbytes,), (1,), dtypes.BYTE, HOST), purpose)
        return Block(pointer, array)

    def own_stream(self) -> AbstractContextManager[int]:
        return nullcontext(0)

    def write(self, pointer: int, array: np.ndarray) -> None:
        ctypes.memmove(pointer, array.ctypes.data, array.nbytes)

    def read(self, pointer: int, array: np.ndarray) -> None:
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def await_inputs(self, call: Call, stream: Any) -> None:
        _refuse_stream(stream)

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_capturing(self, call: Call | None, stream: Any) -> bool:
        return False

    def run(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> None:
        launch, _workspace = _prepare(executable, call, stream)
        launch()

    def hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        return nullcontext(stream)

    def bind(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> Binding:
        launch, workspace = _prepare(executable, call, stream)
        return Binding(partial(activity.call, _OwningLaunch(launch, (call.storages(), workspace))))

    def relaunching(self, executable: Executable, call: Call, stream: Any) -> Relaunch:
        def launch(pointers: tuple[int, ...], scalars: Scalars) -> bool:
            try:
                _workspace, address = allocate_workspace(NUMPY, executable.workspace_bytes, HOST)
            except MemoryError:
                return False
            executable.launcher(pointers, scalars, address, 0)()
            return True

        return launch

    @contextmanager
    def test_bed(self, tensors: Sequence[tuple[DType, tuple[int, int]]]) -> Iterator["_HostTestBed"]:
        # Allocation does not fail when memory is overcommitted, so check what is available first.
        if sum(high - low for _, (low, high) in tensors) > self.free_memory() // 2:
            raise OutOfMemoryError("tuning's scratch does not fit")
        try:
            buffers = [np.resize(sample_bytes(dtype, high - low), high - low) for dtype, (low, high) in tensors]
        except MemoryError as error:
            raise OutOfMemoryError("tuning's scratch does not fit") from error
        pointers = [buffer.ctypes.data - low for buffer, (_, (low, _)) in zip(buffers, tensors, strict=True)]
        yield _HostTestBed(pointers, buffers)


def sample_bytes(dtype: DType, nbytes: int) -> np.ndarray:
    """Up to 1 MiB of values for timing. They avoid slow special cases, and zeros, on which a GPU is too fast."""
    values = import_module("numpy.random").default_rng(0).uniform(0.25, 0.75, 1 + min(nbytes, 2**20) // dtype.itemsize)
    return values.astype(dtype).view(np.uint8)


@dataclass
class _OwningLaunch:
    """A launch that keeps its memory alive while it runs."""

    launch: Launch
    memory: object

    def __call__(self) -> None:
        self.launch()


def _refuse_stream(stream: Any) -> None:
    if stream is not None:
        raise InvalidValueError("a stream was given, but the operands are on the CPU; add device='cuda:0'")


def _prepare(executable: Executable, call: Call, stream: Any) -> tuple[Launch, object]:
    """Return the launch, and the workspace that must outlive it."""
    _refuse_stream(stream)
    call.allocate_result()
    workspace, address = allocate_workspace(NUMPY, executable.workspace_bytes, HOST)
    return executable.launcher(call.pointers, call.scalars, address, 0), workspace


@dataclass
class _HostTestBed:
    """Scratch tensors and a timer on the CPU."""

    pointers: list[int]
    memory: object

    def launcher(self, executable: Executable, scalars: Scalars) -> Launch:
        def launch() -> None:  # Allocate the workspace each time, as a real call does.
            _workspace, address = allocate_workspace(NUMPY, executable.workspace_bytes, HOST)
            executable.launcher(self.pointers, scalars, address, 0)()

        return launch

    def seconds(self, launch: Launch, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            launch()
        return (time.perf_counter() - start) / repeats
