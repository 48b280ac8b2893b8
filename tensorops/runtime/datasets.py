"""Arrays that lie in files: h5py's datasets, Zarr's arrays and NumPy's memory maps."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorops.base.dtypes import native
from tensorops.base.errors import InvalidValueError, TensorOpsError
from tensorops.base.layout import ANYWHERE, Layout, packed_layout

_PACKAGES = {("h5py", "Dataset"), ("zarr", "Array")}
_LARGEST_COPY = 2**22


class ArrayFileError(TensorOpsError, OSError):
    """An array's file, or a temporary one, cannot be read or written."""


def is_dataset(array: Any) -> bool:
    """Whether an array has no address, and is read by indexing."""
    return hasattr(type(array), "chunks") and any(
        (base.__module__.partition(".")[0], base.__name__) in _PACKAGES for base in type(array).__mro__
    )


def is_mapped(array: Any) -> bool:
    """A copy of a memory map keeps the type, but has no file."""
    return isinstance(array, np.memmap) and getattr(array, "_mmap", None) is not None


def _is_hdf5(dataset: Any) -> bool:
    return hasattr(dataset, "read_direct")


@contextmanager
def _failing_to(verb: str, dataset: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each codec and each store has errors of its own.
        raise ArrayFileError(f"cannot {verb} {dataset!r}: {error}") from error


def dataset_layout(dataset: Any) -> Layout:
    """That of a copy in memory. Like a list, a dataset goes to whichever device the other operands are on."""
    if _is_hdf5(dataset) and not dataset.id.valid:
        raise InvalidValueError("an HDF5 dataset's file is closed")
    if dataset.shape is None:
        raise InvalidValueError(f"{dataset!r} has a null dataspace, so it is no array")
    return packed_layout(dataset.shape, native(np.dtype(dataset.dtype)), ANYWHERE)


def is_read_only(dataset: Any) -> bool:
    dataset_layout(dataset)
    return bool(dataset.file.mode == "r" if _is_hdf5(dataset) else dataset.read_only)


def check_mapping(array: Any) -> None:
    """Touching a page that has lost its file would end the process."""
    mapping = array._mmap
    if mapping.closed:
        raise InvalidValueError(f"the memory map of {array.filename} is closed")
    if mapping.size() < array.offset - array.offset % sys.modules["mmap"].ALLOCATIONGRANULARITY + len(mapping):
        raise ArrayFileError(f"{array.filename} has become shorter than its memory map")


def read_into(target: np.ndarray, dataset: Any, selection: tuple[slice, ...]) -> None:
    with _failing_to("read", dataset):
        if _is_hdf5(dataset) and target.flags.c_contiguous and selection:
            dataset.read_direct(target, selection)
        else:
            target[...] = dataset[selection]


def write_from(source: np.ndarray, dataset: Any, selection: tuple[slice, ...]) -> None:
    with _failing_to("write", dataset):
        dataset[selection] = source


def loaded(dataset: Any, memory: Any = None) -> np.ndarray:
    """All of a dataset, as its layout describes it, in new memory or else in the given buffer."""
    layout = dataset_layout(dataset)
    array = np.ndarray(layout.shape, layout.dtype, memory)
    if array.nbytes > _LARGEST_COPY and not _is_hdf5(dataset):  # Zarr makes a copy of all that one read asks for.
        axes = zip(array.shape, dataset.chunks, strict=True)
        for chunk in itertools.product(*([slice(n, n + step) for n in range(0, end, step)] for end, step in axes)):
            read_into(array[chunk], dataset, chunk)
    elif array.size:
        read_into(array, dataset, (slice(None),) * array.ndim)
    return array


def holds_hdf5_lock() -> bool:
    """h5py keeps its lock throughout a loop over a group's items, and another thread's read would wait forever."""
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return bool(lock is not None and getattr(lock, "_is_owned", bool)())


def is_virtual(dataset: Any) -> bool:
    """Whether its elements lie in other datasets or files."""
    return _is_hdf5(dataset) and bool(dataset.is_virtual or dataset.external)


def may_share_a_file(one: Any, other: Any) -> bool:
    """Whether writing one dataset or memory map could change another, in a way that their addresses do not show."""
    if is_virtual(one) or is_virtual(other):
        return True
    if _is_hdf5(one) and _is_hdf5(other):
        return bool(one.id == other.id)
    if is_mapped(one) and is_mapped(other) and one._mmap is other._mmap:
        return False
    if hasattr(one, "store") != hasattr(other, "store"):
        return False
    if hasattr(one, "store") and one.store is other.store:
        return bool(one.path == other.path)
    try:
        return Path(_path_of(one)).samefile(_path_of(other))
    except (AttributeError, OSError, TypeError):  # It has no local name, or has lost it.
        return True


def _path_of(array: Any) -> str | os.PathLike[str]:
    if hasattr(array, "store"):
        return Path(array.store.root, array.path)
    return array.file.filename if _is_hdf5(array) else array.filename
