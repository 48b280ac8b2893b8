"""The modules behind `--device`. The GPU's are imported only when they are asked for."""

import importlib
from types import ModuleType


def machine_for(device: str) -> ModuleType:
    """Data, peers, ceilings and a stopwatch."""
    return importlib.import_module("bench.gpu" if device == "cuda" else "bench.cpu")


def arrays_for(device: str) -> ModuleType:
    return importlib.import_module("cupy" if device == "cuda" else "numpy")
