"""CUDA C++ to machine code, through NVRTC. This needs no GPU."""

from functools import cache, lru_cache
from typing import Any

from cuda.bindings import nvrtc

from tensorops.problem.errors import DeviceError
from tensorops.runtime.device import missing_library


@cache
def version() -> str:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise missing_library("NVRTC", error) from error
    return f"{major}.{minor}"


@lru_cache(maxsize=256)
def compile_source(source: str, architecture: int) -> bytes:
    version()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tensorops.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise DeviceError(f"a generated kernel did not compile for sm_{architecture}:\n{log.decode()}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise DeviceError(f"NVRTC failed with {returned[0]!r}")
    return returned[1:]
