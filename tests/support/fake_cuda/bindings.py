"""`cuda.bindings`: the driver's calls, which return their status first, and an NVRTC that compiles nothing."""

import ctypes
import hashlib
from types import SimpleNamespace

import numpy as np

from tests.support.fake_cuda import machine
from tests.support.fake_cuda.machine import Status

_OK = Status.CUDA_SUCCESS
_FIRST_CONTEXT = 0x100

sources: dict[bytes, str] = {}
"""Every source that NVRTC was given, by the token that stands for its binary."""


def read_values(address, dtype, count=1):
    return np.frombuffer(ctypes.string_at(address, count * np.dtype(dtype).itemsize), dtype)


def write_values(address, values):
    ctypes.memmove(address, values.tobytes(), values.nbytes)


def current_context():
    return 0 if machine.thread.device is None else _FIRST_CONTEXT + machine.thread.device


def _retain_context(device):
    machine.contexts.add(device)
    return _OK, _FIRST_CONTEXT + device


def _set_context(context):
    machine.thread.device = context - _FIRST_CONTEXT if context else None
    return (_OK,)


def _exchange_capture_mode(mode):
    former, machine.thread.capture_mode = machine.thread.capture_mode, mode
    return _OK, former


def _is_capturing(stream):
    """Asking about the legacy stream while a capture bars it gives an error, but does not spoil the capture."""
    if stream <= machine.LEGACY and machine.captures_barring_legacy_stream():
        return Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, None
    return _OK, int(machine.stream_of(stream).capture is not None)


def _query_event(event):
    try:
        machine.check_allowed_during_capture()
    except machine.CudaError as error:
        return (error.status,)
    return (_OK if machine.is_reached(machine.lookup(event)) else Status.CUDA_ERROR_NOT_READY,)


def _destroy(handle):
    machine.destroy(handle)
    return (_OK,)


def _update_graph_instance(instance, graph):
    machine.lookup(instance)
    machine.objects[instance] = machine.lookup(graph)
    return _OK, None


def _create_program(source, *_):
    sources[token := hashlib.sha256(source).digest()] = source.decode()
    return _OK, machine.new_handle(token)


def _get_binary(program, buffer):
    buffer[:] = machine.lookup(program)
    return (_OK,)


driver = SimpleNamespace(
    CUresult=Status,
    CUstreamCaptureMode=machine.CaptureMode,
    cuDevicePrimaryCtxRetain=_retain_context,
    cuCtxGetCurrent=lambda: (_OK, current_context()),
    cuCtxSetCurrent=_set_context,
    cuThreadExchangeStreamCaptureMode=_exchange_capture_mode,
    cuStreamIsCapturing=_is_capturing,
    cuEventQuery=_query_event,
    cuEventDestroy=_destroy,
    cuGraphExecUpdate=_update_graph_instance,
)
nvrtc = SimpleNamespace(
    nvrtcVersion=lambda: (_OK, 13, 0),
    nvrtcGetSupportedArchs=lambda: (_OK, [75, 80, 86, 89, 90, 100, 120]),
    nvrtcCreateProgram=_create_program,
    nvrtcCompileProgram=lambda *_: (_OK,),
    nvrtcGetCUBINSize=lambda program: (_OK, len(machine.lookup(program))),
    nvrtcGetCUBIN=_get_binary,
    nvrtcDestroyProgram=_destroy,
)
pathfinder = SimpleNamespace(
    load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=name, was_already_loaded_from_elsewhere=False)
)
