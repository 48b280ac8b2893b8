"""Show the devices and libraries, and how to install what is missing."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from typing import Any

from tensorops.base.errors import DeviceError
from tensorops.base.layout import HOST
from tensorops.base.options import Engine
from tensorops.base.printing import printable
from tensorops.base.sizes import format_size
from tensorops.engines.decision import DeclinedError
from tensorops.engines.offers import engine_module
from tensorops.runtime.device import get_device, import_gpu_module
from tensorops.runtime.files import cache_folder
from tensorops.version import __version__

_PACKAGES = {
    "pip install .": ["numpy", "opt_einsum", "cotengra"],
    "pip install '.[cu13]' (or '.[cu12]' for a CUDA 12 driver)": ["cupy", "nvmath", "cuquantum"],
    "pip install '.[plot]'": ["matplotlib", "networkx", "scipy"],
    "pip install '.[dask]'": ["distributed"],
    "pip install torch": ["torch"],
    "pip install jax": ["jax"],
}
"""The packages to report, keyed by the command that installs them."""


def add_arguments(parser: ArgumentParser) -> None:
    """This command takes no arguments."""


def run(arguments: Namespace) -> None:
    print(f"tensorops {__version__}, Python {platform.python_version()}, {platform.system()}")
    print(f"Cache folder: {printable(str(cache_folder()))}")
    sections = {"Devices": _devices(), "Engines": _engines(), "Packages (run the commands in a clone)": _packages()}
    for title, rows in sections.items():
        print(f"\n{title}")
        for name, state in rows:
            print(f"  {name:12}{state}")


def _devices() -> Iterator[tuple[str, str]]:
    yield _described(HOST)
    try:
        for index, _ in enumerate(import_gpu_module("tensorops.runtime.cuda.gpu").identities()):
            yield _described(f"cuda:{index}")
            yield from _compiler_fault(get_device(f"cuda:{index}"))
    except DeviceError as error:
        yield "cuda", _reason(error)


def _described(name: str) -> tuple[str, str]:
    device = get_device(name)
    return name, f"{device.model}, {format_size(device.total_memory)}"


def _compiler_fault(gpu: Any) -> Iterator[tuple[str, str]]:
    with suppress(Exception):  # A program that uses PyTorch gets the NVRTC that PyTorch loads.
        import_module("torch")
    try:
        import_gpu_module("tensorops.engines.kernels.compiler").check_architecture(gpu.chip.architecture)
    except DeclinedError as reason:
        yield "", f"Integers, semirings and maps cannot run here: {reason}"


def _engines() -> Iterator[tuple[str, str]]:
    for engine in Engine:
        try:
            yield engine, ", ".join(map(" ".join, engine_module(engine).versions().items()))
        except DeviceError as error:
            yield engine, _reason(error)


def _reason(error: DeviceError) -> str:
    """The error's message without its install command, which the list of packages already shows."""
    cause = error.__cause__
    return f"needs {cause.name}" if isinstance(cause, ModuleNotFoundError) else str(error).partition(". In a clone")[0]


def _packages() -> Iterator[tuple[str, str]]:
    installed = metadata.packages_distributions()
    for command, packages in _PACKAGES.items():
        for package in packages:
            versions = [f"{name} {metadata.version(name)}" for name in dict.fromkeys(installed.get(package, ()))]
            yield package, ", ".join(versions).removeprefix(f"{package} ") or f"missing: {command}"
