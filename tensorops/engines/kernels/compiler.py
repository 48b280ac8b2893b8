"""Compiling CUDA C++ to machine code with NVRTC. This needs no GPU."""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from tensorops.base.errors import DeviceError
from tensorops.engines.decision import DeclinedError
from tensorops.runtime.device import missing_library
from tensorops.runtime.files import CacheFolder

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32


@cache
def version() -> str:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise missing_library("NVRTC", error) from error
    return f"{major}.{minor}"


@cache
def architectures() -> list[int]:
    version()
    return list(*_checked(nvrtc.nvrtcGetSupportedArchs()))


def check_architecture(architecture: int) -> None:
    """Raise DeclinedError, with the cause and the remedy, unless the NVRTC that is loaded knows the card."""
    if architecture in architectures():
        return
    refusal = f"NVRTC {version()} cannot compile for sm_{architecture}"
    if architecture < min(architectures()):
        raise DeclinedError(
            f"{refusal}, which needs an older CUDA. In a clone of tensorops, run: pip install '.[cu12]'"
        )
    library = load_nvidia_dynamic_lib("nvrtc")
    if library.was_already_loaded_from_elsewhere:
        raise DeclinedError(
            f"{refusal}. Another package, such as PyTorch, had loaded this older NVRTC from {library.abs_path}: "
            "install a build of that package for a newer CUDA"
        )
    raise DeclinedError(
        f"{refusal}, as {library.abs_path} is older than the card. Install a newer CUDA: in a clone of tensorops, "
        "run pip install --upgrade --upgrade-strategy eager '.[cu13]'. PyTorch pins its own NVRTC, so upgrade it too"
    )


def _entry(source: str, architecture: int) -> Path:
    return CacheFolder.KERNELS.entry(f"{version()} {architecture} {source}")


def cached_binary(source: str, architecture: int) -> bytes | None:
    """Return the binary if the cache folder has it. Each file starts with a checksum that reveals damage."""
    with suppress(OSError):
        content = _entry(source, architecture).read_bytes()
        if content[:_CHECKSUM_BYTES] == hashlib.sha256(content[_CHECKSUM_BYTES:]).digest():
            return content[_CHECKSUM_BYTES:]
    return None


def binary_for(source: str, architecture: int) -> bytes:
    """Return the binary from the cache folder, or compile and store it."""
    entry = _entry(source, architecture)
    if (binary := cached_binary(source, architecture)) is None:
        binary = compile_source(source, architecture)
        CacheFolder.KERNELS.put(entry, hashlib.sha256(binary).digest() + binary)
    return binary


def compile_source(source: str, architecture: int) -> bytes:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tensorops.cu", 0, [], []))
    try:
        target = "90a" if architecture == 90 else architecture  # Only this variant has the warpgroup instructions.
        options = [f"--gpu-architecture=sm_{target}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            logger.error("a generated kernel did not compile for sm_%d:\n%s", architecture, log.decode())
            raise DeclinedError(f"its kernel did not compile for sm_{architecture}")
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
