"""What the layers above ask of a device, be it the host or a GPU."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import DeviceError
from tensorops.base.forking import import_module
from tensorops.base.layout import HOST
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call
from tensorops.runtime.executable import Composite, Executable, Launch, Scalars

_MEASURED_MODELS = re.compile(r"\bH[12]00\b")
"""The cards on which the rates below were measured. Others of their architecture, such as the H20, are far slower."""
_DATA_CENTRE_SHARED_BYTES = 160 * 2**10
"""Shared memory per multiprocessor. Chips with this much have had their generation's largest tensor cores."""


@dataclass(frozen=True)
class Rates:
    """Rough ceilings, for ranking candidates before any is timed."""

    bytes_per_second: float
    matrix_flops: Mapping[DType, float]
    plain_flops: float
    launch_seconds: float


@dataclass(frozen=True, eq=False)
class Chip:
    """What generated kernels need to know about a GPU."""

    architecture: int
    multiprocessors: int
    clock: float
    shared_bytes: int
    """The shared memory of one multiprocessor."""
    double_slowdown: int
    rates: Rates
    rates_are_measured: bool
    """When False, the tensor core rates are optimistic guesses, so a method that relies on them must be timed."""

    @classmethod
    def describe(cls, attributes: Mapping[str, int], architecture: int, model: str = "") -> Self:
        """Estimate a chip's sustained rates from its clocks and from what a multiprocessor issues in a cycle."""
        clock, multiprocessors = 0.88e3 * attributes["ClockRate"], attributes["MultiProcessorCount"]
        slowdown, shared = (
            attributes["SingleToDoublePrecisionPerfRatio"],
            attributes["MaxSharedMemoryPerMultiprocessor"],
        )
        single = 0.88 * clock * multiprocessors * (256 if architecture >= 86 else 128)
        for_data_centres = shared >= _DATA_CENTRE_SHARED_BYTES
        double = 1.15 * single if for_data_centres and slowdown <= 2 else single / slowdown
        half = single * (14 if for_data_centres else 4 if architecture >= 70 else 1)
        rates = Rates(
            bytes_per_second=0.88 * 2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8,
            matrix_flops=dtypes.DTypeTable(
                {
                    dtypes.FLOAT16: half,
                    **dict.fromkeys((dtypes.FLOAT32, dtypes.COMPLEX64), single),
                    **dict.fromkeys((dtypes.FLOAT64, dtypes.COMPLEX128), double),
                },
                bfloat16=half,
            ),
            plain_flops=single,
            launch_seconds=8e-6,
        )
        return cls(architecture, multiprocessors, clock, shared, slowdown, rates, bool(_MEASURED_MODELS.search(model)))


class TestBed(Protocol):
    """Scratch tensors and a stopwatch, so that tuning touches none of the user's arrays or streams."""

    def launcher(self, executable: Executable, scalars: Scalars) -> Launch:
        """Raises OutOfMemoryError if the workspace does not fit."""

    def seconds(self, launch: Launch, repeats: int) -> float:
        """The mean time of `repeats` calls."""


class Binding(NamedTuple):
    """A call whose arguments are fixed, ready to be launched many times."""

    launch: Launch
    """Runs the call. It keeps all the memory that it uses alive."""
    wait: Callable[[], None] = lambda: None
    """Waits for the launches so far, on a device where they are asynchronous."""


@dataclass(eq=False)
class Block:
    """Memory on a device, which is freed with this object."""

    pointer: int
    owner: object = None


Relaunch = Callable[[tuple[int, ...], Scalars], bool]
"""Takes workspace and launches. If it returns False it has done nothing, and the call must go through `Device.run`."""


class Device(ABC):
    """The host or one GPU: its memory, its streams, and how an executable is launched on it."""

    name: str
    model: str
    total_memory: int
    rates: Rates
    has_graphs = False

    @abstractmethod
    def free_memory(self) -> int:
        """The free bytes, including those that the array libraries have cached but do not use."""

    @abstractmethod
    def hold(self, nbytes: int, purpose: str) -> Block:
        """Allocate memory that outlives a call and is ready for use on any stream."""

    @abstractmethod
    def own_stream(self) -> AbstractContextManager[int]:
        """Enter this thread's private stream, for work outside any call. Leaving the block waits for that work."""

    @abstractmethod
    def write(self, pointer: int, array: np.ndarray) -> None:
        """Copy a contiguous host array to `pointer`, and wait."""

    @abstractmethod
    def read(self, pointer: int, array: np.ndarray) -> None:
        """Fill a contiguous host array from `pointer`, after the work on `own_stream`, and wait."""

    @abstractmethod
    def await_inputs(self, call: Call, stream: Any) -> None:
        """Wait for the work that a call's operands come from."""

    def wait_for(self, stream: int) -> None:  # noqa: B027
        """Wait for the work now queued on a stream, unless it is being captured."""

    def replaying(self, parts: Composite, dependencies: Sequence[set[int]]) -> Executable:
        """Wrap `parts` in one graph if the device `has_graphs`. Each part waits only for its `dependencies`."""
        return parts

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Make this the calling thread's device."""

    @abstractmethod
    def is_capturing(self, call: Call | None, stream: Any) -> bool:
        """Whether the stream that a call would use is being captured in a CUDA graph."""

    @abstractmethod
    def run(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> None:
        """Allocate the result if the call has none, take workspace, and launch."""

    @abstractmethod
    def hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        """Ready a call for another thread, which enters the returned context to get the stream to use."""

    @abstractmethod
    def bind(self, executable: Executable, call: Call, stream: Any, blocking: bool, activity: Activity) -> Binding: ...

    @abstractmethod
    def relaunching(self, executable: Executable, call: Call, stream: Any) -> Relaunch | None:
        """What repeats a call on the same stream with other pointers, or None if only `run` can.

        It checks nothing and holds no array, so it suits only a framework's compiled code.
        """

    def stream_for(self, call: Call | None, stream: Any) -> int:
        """The handle of the stream that a call runs on."""
        return 0

    def prepare_thread(self) -> None:  # noqa: B027
        """Set up one of our own threads before it uses the device."""

    def despite_captures(self) -> AbstractContextManager[object]:
        """Inside this, the thread may allocate and wait without spoiling a graph capture."""
        return nullcontext()

    def release_finished(self) -> None:  # noqa: B027
        """Let go of the arrays whose work has ended."""

    @abstractmethod
    def test_bed(self, tensors: Sequence[tuple[DType, tuple[int, int]]]) -> AbstractContextManager[TestBed]:
        """Allocate scratch tensors, each given as (dtype, span). Raises OutOfMemoryError if they do not fit."""


@cache
def get_device(name: str) -> Device:
    if name == HOST:
        device: Device = import_module("tensorops.runtime.host").Host()
    else:
        device = import_gpu_module("tensorops.runtime.cuda.gpu").Gpu(int(name.removeprefix("cuda:")))
    return device


def import_gpu_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise missing_library(error.name or "a CUDA library", error) from error


def missing_library(library: str, cause: Exception) -> DeviceError:
    reason = str(cause).strip().partition("\n")[0]
    return DeviceError(
        f"the GPU needs {library}, which did not load ({reason}). "
        "In a clone of tensorops, run: pip install '.[cu13]' (or '.[cu12]' for a CUDA 12 driver)"
    )
