"""cuTensorNet's path finder. We call its bindings, as its Python interface copies every operand to the GPU."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorops.base.errors import InvalidPathError
from tensorops.base.forking import import_module
from tensorops.paths.optimize import checked_path
from tensorops.paths.tree import Network, Path

_FLOAT64 = 1
"""The `cudaDataType` code of float64."""
_MEMORY_RANGE = 2**30, 2**50


def find(network: Network, memory: float) -> Path:
    library, pairs = _bindings(), np.empty((len(network.terms) - 1, 2), np.int32)
    try:
        with ExitStack() as owned:
            owned.callback(library.destroy, handle := library.create())
            owned.callback(library.destroy_network, described := library.create_network(handle))
            _describe(library, handle, described, network)
            config = library.create_contraction_optimizer_config(handle)
            owned.callback(library.destroy_contraction_optimizer_config, config)
            info = library.create_contraction_optimizer_info(handle, described)
            owned.callback(library.destroy_contraction_optimizer_info, info)
            library.contraction_optimize(handle, described, config, int(np.clip(memory, *_MEMORY_RANGE)), info)
            path = np.array((len(pairs), pairs.ctypes.data), library.contraction_path_dtype)
            library.contraction_optimizer_info_get_attribute(
                handle, info, library.ContractionOptimizerInfoAttribute.PATH, path.ctypes.data, path.nbytes
            )
    except Exception as error:  # cuTensorNet's errors share no narrower base class.
        raise InvalidPathError(f"cuTensorNet found no path: {error}") from error
    return checked_path(pairs.tolist(), len(network.terms))


def _bindings() -> Any:
    try:
        return import_module("cuquantum.bindings.cutensornet")
    except ImportError as error:
        raise InvalidPathError(
            f"cuTensorNet did not load ({error}). Run: pip install cuquantum-python-cu13 (or -cu12)"
        ) from error


def _describe(library: Any, handle: int, described: int, network: Network) -> None:
    for term in map(sorted, network.terms):
        extents = [network.extents[mode] for mode in term]
        library.network_append_tensor(handle, described, len(term), extents, term, 0, _FLOAT64)
    output = sorted(network.output & frozenset[int]().union(*network.terms))
    library.network_set_output_tensor(handle, described, len(output), output, _FLOAT64)
