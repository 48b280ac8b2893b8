"""cuTensorNet's path finder. We call its bindings, as its Python interface copies every operand to the GPU."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorops.base.errors import InvalidPathError
from tensorops.base.forking import import_module
from tensorops.paths.optimize import checked_path
from tensorops.paths.tree import Network, Path
from tensorops.runtime.device import Device

_FLOAT64 = 1
"""The `cudaDataType` code of float64."""
_MEMORY_RANGE = 2**30, 2**50


def find(network: Network, memory: float, on_ready: Callable[[], object] = lambda: None, **settings: int) -> Path:
    """Find a path with cuTensorNet. `settings` are the optimizer's attributes, such as `seed`.

    `on_ready` is called when the setup is done. From then on, the search runs without the GIL.
    """
    library, pairs = _bindings(), np.empty((len(network.terms) - 1, 2), np.int32)
    try:
        with ExitStack() as owned:  # A handle may be used only on the thread that made it.
            owned.callback(library.destroy, handle := library.create())
            owned.callback(library.destroy_network, described := library.create_network(handle))
            _describe(library, handle, described, network)
            config = library.create_contraction_optimizer_config(handle)
            owned.callback(library.destroy_contraction_optimizer_config, config)
            _configure(library, handle, config, settings)
            info = library.create_contraction_optimizer_info(handle, described)
            owned.callback(library.destroy_contraction_optimizer_info, info)
            on_ready()
            library.contraction_optimize(handle, described, config, int(np.clip(memory, *_MEMORY_RANGE)), info)
            path = np.array((len(pairs), pairs.ctypes.data), library.contraction_path_dtype)
            library.contraction_optimizer_info_get_attribute(
                handle, info, library.ContractionOptimizerInfoAttribute.PATH, path.ctypes.data, path.nbytes
            )
    except Exception as error:  # cuTensorNet's errors share no narrower base class.
        raise InvalidPathError(f"cuTensorNet found no path: {error}") from error
    return checked_path(pairs.tolist(), len(network.terms))


def start(network: Network, memory: float, device: Device, seed: int) -> Future[Path]:
    """Start a search of one sample on another thread.

    This returns only after the setup, whose many short calls would each wait for the GIL if the caller were busy.
    """
    _bindings()
    ready = threading.Event()

    def sample() -> Path:
        device.prepare_thread()
        with device.active():
            return find(network, memory, ready.set, hyper_num_samples=1, hyper_num_threads=1, seed=seed)

    answer = ThreadPoolExecutor(1, thread_name_prefix="tensorops-paths").submit(sample)
    answer.add_done_callback(lambda _: ready.set())
    ready.wait()
    return answer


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


def _configure(library: Any, handle: int, config: int, settings: dict[str, int]) -> None:
    for name, setting in settings.items():
        attribute = library.ContractionOptimizerConfigAttribute[name.upper()]
        value = np.array(setting, library.contraction_optimizer_config_get_attribute_dtype(attribute))
        library.contraction_optimizer_config_set_attribute(handle, config, attribute, value.ctypes.data, value.nbytes)
