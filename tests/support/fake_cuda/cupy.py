"""The parts of CuPy that tensorops uses, and enough of its arrays and streams to write tests with."""

import ctypes
import math
import re
import struct
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from tests.support.fake_cuda import bindings, machine, memory

MODEL = "NVIDIA H100 80GB HBM3"
ATTRIBUTES = {
    "ClockRate": 1980000,
    "MultiProcessorCount": 132,
    "SingleToDoublePrecisionPerfRatio": 2,
    "MemoryClockRate": 2619000,
    "GlobalMemoryBusWidth": 5120,
    "MaxSharedMemoryPerMultiprocessor": 233472,
    "MemoryPoolsSupported": 1,
}
_NON_BLOCKING = 1
_pool = memory.Pool()


# Arrays


class _PooledMemory:
    def __init__(self, nbytes):
        self.device_id, self.ptr = machine.current_device(), 0
        if nbytes:
            try:
                allocation = _pool.take(nbytes, get_current_stream().ptr)
            except machine.CudaError as error:
                raise MemoryError(f"out of memory allocating {nbytes:,} bytes") from error
            self.ptr = allocation.address
            weakref.finalize(self, _pool.give_back, allocation).atexit = False


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def alloc(nbytes):
    return MemoryPointer(_PooledMemory(nbytes), 0)


class ndarray:  # noqa: N801
    __module__ = "cupy"  # Arrays are recognised by the package that defines their type.

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.ndim, self.nbytes = len(shape), math.prod(shape) * self.dtype.itemsize
        packed = (math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(self.ndim))
        self.strides = tuple(packed if strides is None else strides)
        self.data = memptr or alloc(self.nbytes)

    def __dlpack__(self, **_):
        raise BufferError("a fake array has no memory to export")

    @property
    def T(self):  # noqa: N802
        return ndarray(self.shape[::-1], self.dtype, self.data, self.strides[::-1])

    def __getitem__(self, slices):
        """A view, for a tuple with a slice for each axis."""
        ranges = [range(extent)[part] for extent, part in zip(self.shape, slices, strict=True)]
        offset = sum(along.start * stride for along, stride in zip(ranges, self.strides, strict=True))
        strides = [along.step * stride for along, stride in zip(ranges, self.strides, strict=True)]
        data = MemoryPointer(self.data.mem, self.data.ptr - self.data.mem.ptr + offset)
        return ndarray([*map(len, ranges)], self.dtype, data, strides)

    def fill(self, _value):
        """Queue a launch on the current stream, to stand for the user's own work. It is returned, unlike in CuPy."""
        return machine.submit(machine.Work("fill", pointers=(self.data.ptr,)), get_current_stream().ptr)


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def get_default_memory_pool():
    return _pool


# Devices, streams and events


class Device:
    compute_capability = "90"
    attributes = ATTRIBUTES

    def __init__(self, device):
        self.id = device

    def use(self):
        machine.set_device(self.id)


class _CurrentStreams(threading.local):
    def __init__(self):
        self.stacks = [[] for _ in range(machine.DEVICE_COUNT)]


_current = _CurrentStreams()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = machine.create_stream(blocking=not non_blocking)
        weakref.finalize(self, machine.destroy, self.ptr).atexit = False

    @classmethod
    def from_external(cls, stream):
        return cls._borrowing(stream.__cuda_stream__()[1])

    @classmethod
    def _borrowing(cls, handle):
        stream = object.__new__(cls)
        stream.ptr = handle
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        _current.stacks[machine.thread.device or 0].append(self)
        return self

    def __exit__(self, *_):
        _current.stacks[machine.thread.device or 0].pop()

    def synchronize(self):
        machine.synchronize_stream(self.ptr)

    def begin_capture(self, mode=machine.RELAXED):
        machine.begin_capture(self.ptr, mode)

    def end_capture(self):
        nodes = machine.end_capture(self.ptr)
        return SimpleNamespace(launch=lambda stream: machine.launch_graph(nodes, stream.ptr))


Stream.null, Stream.ptds = Stream._borrowing(0), Stream._borrowing(machine.PER_THREAD)


def get_current_stream(device_id=-1):
    stack = _current.stacks[machine.thread.device or 0 if device_id == -1 else device_id]
    return stack[-1] if stack else Stream.null


def _create_event(_flags):
    machine.current_device()
    return machine.new_handle(machine.Event())


# Kernels and graphs

_ARGUMENTS = re.compile(r"struct Arguments \{\s*alignas\(16\) (.+) scalar\[(\d+)\];\s*.* tensor\[(\d+)\];")
_SCALAR_TYPES = {
    "bool": "?", "signed char": "i1", "short": "i2", "int": "i4", "long long": "i8",
    "unsigned char": "u1", "unsigned short": "u2", "unsigned": "u4", "unsigned long long": "u8",
    "float": "f4", "double": "f8", "Complex<float>": "c8", "Complex<double>": "c16",
}  # fmt: skip


def _load_module(binary):
    machine.current_device()
    return machine.new_handle(bindings.sources[bytes(binary)])


def _unload_module(module):
    machine.check_allowed_during_capture()
    machine.destroy(module)
    machine.finish()


def _launch_kernel(function, *configuration):
    """A kernel takes one struct, whose layout is read from its source: scalars, tensors and then the workspace."""
    *dimensions, shared_bytes, stream, parameters, _extra = configuration
    module, name = machine.lookup(function)
    source = machine.lookup(module)
    scalar_type, scalar_count, tensor_count = _ARGUMENTS.search(source).groups()
    address = ctypes.c_void_p.from_address(parameters).value
    scalars = bindings.read_values(address, _SCALAR_TYPES[scalar_type], int(scalar_count))
    fields = struct.Struct(f"={-(-scalars.nbytes // 16) * 16}x{int(tensor_count) + 1}Q")
    pointers = fields.unpack(ctypes.string_at(address, fields.size))
    if not re.search(r"arguments\.workspace|WORKSPACE_SLOT", source):
        pointers = (*pointers[:-1], 0)  # The kernel never reads it, so any value would do.
    details = f"grid={dimensions[:3]} block={dimensions[3:]} shared={shared_bytes} scalars={scalars.tolist()}"
    machine.submit(machine.Work(f"kernel {name}", details, pointers, source=source), stream)


def _destroy_graph_instance(instance):
    machine.check_allowed_during_capture()
    machine.destroy(instance)


runtime = SimpleNamespace(
    CUDARuntimeError=machine.CudaError,
    getDeviceCount=lambda: machine.DEVICE_COUNT,
    getDeviceProperties=lambda _device: {"name": MODEL.encode()},
    deviceGetPCIBusId=lambda device: f"0000:0{device}:00.0",
    deviceSynchronize=machine.finish,
    memGetInfo=lambda: (memory.free_bytes(), memory.TOTAL_BYTES),
    malloc=lambda nbytes: memory.allocate(nbytes).address,
    mallocAsync=lambda nbytes, _stream: memory.allocate(nbytes).address,
    free=memory.free,
    freeAsync=memory.free,
    memcpyAsync=memory.copy,
    memcpyHostToDevice=memory.HOST_TO_DEVICE,
    memcpyDeviceToHost=memory.DEVICE_TO_HOST,
    memcpyDeviceToDevice=memory.DEVICE_TO_DEVICE,
    streamNonBlocking=_NON_BLOCKING,
    streamCreateWithPriority=lambda flags, _priority: machine.create_stream(blocking=not flags & _NON_BLOCKING),
    streamDestroy=machine.destroy,
    streamGetFlags=lambda stream: 0 if machine.stream_of(stream).blocking else _NON_BLOCKING,
    streamSynchronize=machine.synchronize_stream,
    streamWaitEvent=lambda stream, event: machine.wait_event(stream, machine.lookup(event)),
    eventBlockingSync=1,
    eventDisableTiming=2,
    eventCreateWithFlags=_create_event,
    eventDestroy=machine.destroy,
    eventRecord=lambda event, stream: machine.record_event(machine.lookup(event), stream),
    eventSynchronize=lambda event: (machine.current_device(), machine.synchronize_event(machine.lookup(event))),
    streamCaptureModeGlobal=machine.GLOBAL,
    streamCaptureModeRelaxed=machine.RELAXED,
    streamBeginCapture=machine.begin_capture,
    streamEndCapture=lambda stream: machine.new_handle(machine.end_capture(stream)),
    streamIsCapturing=lambda stream: machine.stream_of(stream).capture is not None,
    graphInstantiate=lambda graph: machine.new_handle(machine.lookup(graph)),
    graphLaunch=lambda instance, stream: machine.launch_graph(machine.lookup(instance), stream),
    graphDestroy=machine.destroy,
    graphExecDestroy=_destroy_graph_instance,
)
driver = SimpleNamespace(
    CUDADriverError=machine.CudaError,
    ctxGetCurrent=bindings.current_context,
    ctxSetCurrent=bindings.driver.cuCtxSetCurrent,
    moduleLoadData=_load_module,
    moduleUnload=_unload_module,
    moduleGetFunction=lambda module, name: machine.new_handle((module, name)),
    funcSetAttribute=lambda function, _attribute, _value: machine.lookup(function),
    launchKernel=_launch_kernel,
)
cuda = SimpleNamespace(
    runtime=runtime,
    driver=driver,
    alloc=alloc,
    alloc_pinned_memory=memory.allocate_pinned,
    get_current_stream=get_current_stream,
    Device=Device,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
)
