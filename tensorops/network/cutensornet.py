"""cuTensorNet's path finder, through its bindings: its Python interface would copy every operand to the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorops.network.paths import checked_path
from tensorops.network.tree import Network, Path
from tensorops.problem.errors import InvalidPathError
from tensorops.runtime.handles import release_with

_FLOAT64 = 1
"""As a `cudaDataType`."""
_MEMORY_RANGE = 2**30, 2**50


def bindings() -> Any:
    try:
        import cuquantum.bindings.cutensornet as library
    except ImportError as error:
        raise InvalidPathError(
            f"cuTensorNet did not load ({error}). Run: pip install cuquantum-python-cu13 (or -cu12)"
        ) from error
    return library


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its layers share no narrower type.
        raise InvalidPathError(f"cuTensorNet found no path: {error}") from error


class Query:
    """Making one takes many short calls, and `answer` one long call without the GIL, which suits another thread.

    `settings` are the optimizer's attributes, such as `seed`.
    """

    def __init__(self, network: Network, memory: float, **settings: int) -> None:
        self._library = library = bindings()
        self._count, self._memory = len(network.terms), int(np.clip(memory, *_MEMORY_RANGE))
        output = sorted(network.output & frozenset[int]().union(*network.terms))
        with _explained():
            self._handle = handle = release_with(self, library.destroy, library.create())
            self._network = release_with(self, library.destroy_network, library.create_network(handle))
            for term in map(sorted, network.terms):
                extents = [network.extents[mode] for mode in term]
                library.network_append_tensor(handle, self._network, len(term), extents, term, 0, _FLOAT64)
            library.network_set_output_tensor(handle, self._network, len(output), output, _FLOAT64)
            config = library.create_contraction_optimizer_config(handle)
            self._config = release_with(self, library.destroy_contraction_optimizer_config, config)
            info = library.create_contraction_optimizer_info(handle, self._network)
            self._info = release_with(self, library.destroy_contraction_optimizer_info, info)
            for name, setting in settings.items():
                attribute = library.ContractionOptimizerConfigAttribute[name.upper()]
                value = np.array(setting, library.contraction_optimizer_config_get_attribute_dtype(attribute))
                library.contraction_optimizer_config_set_attribute(
                    handle, config, attribute, value.ctypes.data, value.nbytes
                )

    def answer(self) -> Path:
        library, pairs = self._library, np.empty((self._count - 1, 2), np.int32)
        path = np.array((len(pairs), pairs.ctypes.data), library.contraction_path_dtype)
        with _explained():
            library.contraction_optimize(self._handle, self._network, self._config, self._memory, self._info)
            library.contraction_optimizer_info_get_attribute(
                self._handle, self._info, library.ContractionOptimizerInfoAttribute.PATH, path.ctypes.data, path.nbytes
            )
        return checked_path(pairs.tolist(), self._count)
