"""Arrays of any library, as layouts and pointers. No library is imported to recognise its arrays."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections import UserString
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from tensorops.base.dtypes import BYTE, DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError, MissingExtraError, OutOfMemoryError
from tensorops.base.forking import import_module
from tensorops.base.layout import ANYWHERE, FULL_ALIGNMENT, HOST, Layout, span
from tensorops.base.sizes import format_size
from tensorops.base.spec import RawTensor, TensorSpec, spec_layout
from tensorops.runtime import datasets
from tensorops.runtime.executable import Scalars
from tensorops.runtime.recording import NeedsFrameworkError, is_dynamo_tracing, is_tensor

LayoutFields = tuple[Any, ...]
"""A `Layout` as a plain tuple, which compares equal to it and is quicker to build."""

# Array types are matched by the package that defines them; each module here exports `LIBRARY`.
_ADAPTERS = {
    "cupy": "tensorops.runtime.cuda.cupy_arrays",
    "jax": "tensorops.interop.jax_arrays",
    "torch": "tensorops.interop.pytorch",
}
# In older releases of JAX, no base class of an array is defined in `jax` itself.
_PACKAGE_ALIASES = {"jaxlib": "jax"}

_SMALL_MAP_BYTES = 2**16
"""A memory map up to this size is like any other array, unless the result goes to one too."""

_NUMBERS = frozenset({bool, int, float, complex})
_FLAT_SEQUENCES = (str, bytes, range, memoryview, UserString)

# The whole address space as one buffer. It starts at 1 because NumPy reads address 0 as "allocate".
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(1)


def host_view(pointer: int, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> np.ndarray:
    """A NumPy view of host memory that somebody else keeps alive."""
    return np.ndarray(shape, dtype, _MEMORY, pointer - 1, strides)


class Library(ABC):
    """How to read and make the arrays of one library."""

    name: str
    is_special = False
    """True for raw pointers, lists and scalars, which do not determine the library of the result."""
    is_immutable = False
    """Whether a result must be complete when a call returns, and is never written again."""
    sums_ellipsis = False
    """Whether the library's own einsum sums over `...` when the result leaves it out."""
    takes_numpy = False
    """Whether NumPy's arrays are converted to the library's own, where a call has both."""
    has_graph_pools = False
    """Whether memory that is freed during a graph capture stays reserved for that graph."""
    mark_written: Callable[[Any], None] | None = None
    """Tells the library that an array has been written through its pointer."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[LayoutFields, int]:
        """The array's layout, and the address of its first element."""

    def layout(self, array: Any) -> LayoutFields:
        """The layout alone. Planning reads no element, so this accepts an array that its framework transforms."""
        return self.describe(array)[0]

    def follows(self, array: Any) -> bool:
        """Whether the library differentiates, batches or traces what is done with an array."""
        return False

    def functions(self, like: Any) -> Any:
        """The library's own functions for the arrays that it follows, on the device of `like`.

        They have NumPy's names. `converted`, `selected`, `with_added`, `stored` and `packed` cover what is not alike.
        """
        raise InvalidTypeError(f"{self.name} cannot be mixed with arrays that a framework transforms")

    def result_dtype(self, dtype: DType) -> DType:
        """The nearest dtype that the library has."""
        return dtype

    def is_writable(self, array: Any) -> bool:
        return True

    def storage(self, array: Any) -> object:
        """The object that keeps the array's current memory alive."""
        return array

    def empty(self, layout: Layout) -> tuple[Any, int]:
        """A new packed array and its address, from the current stream. Raises MemoryError."""
        raise InvalidTypeError(f"{self.name} cannot be allocated, so pass out=")

    def scratch(self, nbytes: int, device: str) -> tuple[object, int]:
        """New memory that only we use, as its owner and its address. Raises MemoryError."""
        return self.empty(Layout((nbytes,), (1,), BYTE, device))

    def scratch_on(self, stream: int, nbytes: int, device: int) -> tuple[object, int]:
        """Scratch for work on a stream of the current GPU. Unlike `scratch`, it need not check for tracers."""
        with self.using_stream(stream, device):
            return self.scratch(nbytes, f"cuda:{device}")

    def cached_bytes(self, device: int) -> int:
        """The bytes of GPU memory that the library's pool holds but does not use."""
        return 0

    def release_cached(self, device: int) -> None:  # noqa: B027
        """Return the pool's unused memory to the driver."""

    def current_stream(self, device: int) -> int:
        return gpu_library().current_stream(device)

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        return gpu_library().using_stream(stream, device)


class _NumPy(Library):
    """The adapter for NumPy arrays, and for the lists and scalars that are converted to them."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self._device, self.is_special = name, device, device == ANYWHERE

    def describe(self, array: np.ndarray) -> tuple[LayoutFields, int]:
        return self.layout(array), array.ctypes.data

    def layout(self, array: np.ndarray) -> LayoutFields:
        if type(array) is not np.ndarray:
            _refuse_masked(array)
        alignment = FULL_ALIGNMENT if array.flags.aligned else 1  # The CPU engine asks no more than that.
        return array.shape, array.strides, array.dtype, self._device, alignment, ()

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def empty(self, layout: Layout) -> tuple[np.ndarray, int]:
        array = np.ndarray(layout.shape, layout.dtype, strides=layout.strides if layout.nbytes else None)
        return array, array.ctypes.data


class _RawPointers(Library):
    """The adapter for tensors from `TensorSpec.at`."""

    name = "raw pointers"
    is_special = True

    def describe(self, array: RawTensor) -> tuple[LayoutFields, int]:
        return array.layout, array.pointer


class _Specs(Library):
    """The adapter that refuses a `TensorSpec` where data is needed."""

    name = "TensorSpec"

    def describe(self, array: TensorSpec) -> tuple[LayoutFields, int]:
        raise InvalidTypeError("a TensorSpec holds no data: pass an array, or spec.at(pointer)")


class _LiteralArray(np.ndarray):
    """A list or scalar. It belongs to no library or device, and goes where the other operands are."""


NUMPY = _NumPy("NumPy", HOST)
_LITERALS = _NumPy("lists and scalars", ANYWHERE)
_RAW_POINTERS = _RawPointers()
_BY_TYPE: dict[type, Library] = {
    np.ndarray: NUMPY,
    _LiteralArray: _LITERALS,
    RawTensor: _RAW_POINTERS,
    TensorSpec: _Specs(),
}


def gpu_library() -> Library:
    """The library whose allocator and streams serve raw pointers and operands sent from the host."""
    return _adapter("cupy")


def library_named(name: str) -> Library | None:
    package = {"CuPy": "cupy", "JAX": "jax", "PyTorch": "torch"}.get(name)
    return _adapter(package) if package else NUMPY if name == NUMPY.name else None


def loaded_libraries() -> list[Library]:
    """The adapters of the GPU array libraries that the program has already imported."""
    libraries = []
    for package in _ADAPTERS:
        if package in sys.modules:
            with suppress(MissingExtraError):  # A library that is too old must not block work on other arrays.
                libraries.append(_adapter(package))
    return libraries


def _adapter(package: str) -> Library:
    library: Library = import_module(_ADAPTERS[package]).LIBRARY
    return library


def library_of(array: Any) -> Library | None:
    kind = type(array)
    if kind not in _BY_TYPE and hasattr(kind, "__dlpack__"):
        if isinstance(array, np.memmap):  # It stays out of the table, so that every call looks at it.
            return NUMPY
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        packages = {_PACKAGE_ALIASES.get(package, package) for package in packages}
        if isinstance(array, np.ndarray):
            _BY_TYPE[kind] = NUMPY
        elif known := packages & _ADAPTERS.keys():
            _BY_TYPE[kind] = _adapter(known.pop())
    return _BY_TYPE.get(kind)


def is_array(value: Any) -> bool:
    """Whether it belongs to a library, or is a dataset in a file."""
    return library_of(value) is not None or datasets.is_dataset(value)


def described(array: Any) -> tuple[LayoutFields, int]:
    """The layout and the address of what `is_array`. A dataset's address is 0."""
    library = library_of(array)
    return library.describe(array) if library else (datasets.dataset_layout(array), 0)


def symmray_for(operands: Sequence[Any]) -> Any:
    """The symmray module if an operand is one of its arrays, whose charges and fermionic signs only it knows."""
    if "symmray" in sys.modules:
        for operand in operands:
            if type(operand).__module__.startswith("symmray."):
                return sys.modules["symmray"]
    return None


def as_operand(value: Any, position: int) -> Any:
    """Return an array as it is, and turn a list, a scalar, a whole dataset or the like into one."""
    if library_of(value) is not None:
        return value
    if datasets.is_dataset(value):
        return datasets.loaded(value).view(_LiteralArray)
    if any(base.__module__ == "torch.fx.proxy" for base in type(value).__mro__):  # A Proxy has every attribute.
        raise InvalidTypeError(
            f"operand {position} is a torch.fx Proxy, which holds no data; "
            "use torch.compile or torch.export in place of torch.fx.symbolic_trace"
        )
    if hasattr(value, "__cuda_array_interface__"):
        raise InvalidTypeError(
            f"operand {position} is a {type(value).__name__} on the GPU; view it with cupy.asarray first"
        )
    if isinstance(value, Sequence):
        check_items(value)
    try:
        array = np.asanyarray(value)  # An object's `__array__` may give a masked array.
    # A list of tensors that require gradients raises RuntimeError.
    except (TypeError, ValueError, RuntimeError) as error:
        kind = InvalidValueError if isinstance(error, ValueError) else InvalidTypeError
        raise kind(f"operand {position} cannot be read as an array: {error}") from error
    _refuse_masked(array)
    if array.dtype.kind == "O" and not array.ndim and (hasattr(value, "shape") or isinstance(value, Iterable)):
        kind_name = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")
        methods = [f", with its {name}()" for name in ("toarray", "to_dense", "todense") if hasattr(value, name)]
        raise InvalidTypeError(
            f"operand {position} is a {kind_name}, which NumPy cannot read as a dense array; "
            f"convert it first{''.join(methods[:1])}"
        )
    return np.asarray(array).view(_LiteralArray)


def as_tiled_operand(value: Any, position: int) -> Any:
    """The same for a call that can read a dataset in tiles."""
    return value if is_array(value) else as_operand(value, position)


def _refuse_masked(array: np.ndarray) -> None:
    """Refuse masked elements. The engines read only an array's memory, where those have arbitrary values."""
    if "numpy.ma" in sys.modules and not array.dtype.names and np.ma.is_masked(array):
        raise InvalidValueError(
            "a masked array has masked elements, and tensorops cannot honour a mask; "
            "say what they stand for with numpy.ma.filled(array, value), or drop the mask with array.data"
        )


def check_items(items: Sequence[Any]) -> None:
    """Refuse what NumPy would drop in making one array of nested sequences: a mask, a gradient or a tangent."""
    if "numpy.ma" not in sys.modules and "torch" not in sys.modules:
        return
    pending, seen = [items], {id(items): items}  # A list may contain itself.
    while pending:
        sequence = pending.pop()
        if isinstance(sequence, _FLAT_SEQUENCES) or _NUMBERS.issuperset(map(type, sequence)):
            continue
        for item in sequence:
            if isinstance(item, np.ndarray):
                _refuse_masked(item)
            elif isinstance(item, Sequence) and id(item) not in seen:
                seen[id(item)] = item
                pending.append(item)
            elif hasattr(item, "requires_grad") and (library := library_of(item)):
                library.describe(item)


def untracked(scalar: Any) -> Any:
    """Return a scalar as it is, unless reading it as a number would lose its gradient or its mask."""
    if hasattr(scalar, "__dlpack__") and (library := library_of(scalar)):
        library.describe(scalar)
        if library.follows(scalar):
            raise NeedsFrameworkError(f"{library.name} traces a scalar, which it cannot follow through this call")
    return scalar


def is_transformed(array: Any) -> bool:
    """Whether an array's framework differentiates, batches or traces it, so that its memory does not say all."""
    if is_dynamo_tracing():
        return is_tensor(array)
    library = library_of(array) if hasattr(array, "__dlpack__") else None
    return library is not None and library.follows(array)


def still_writable(result: Any) -> Any:
    """Return a newly allocated result in a form that `out=` accepts, even if its library is immutable."""
    library = library_of(result)
    if library is None or not library.is_immutable:
        return result
    fields, pointer = library.describe(result)
    return RawTensor(Layout(*fields), pointer)


def layout_of(operand: Any, position: int) -> Layout:
    """The layout of an array, a spec or a literal."""
    if isinstance(operand, Layout):
        return operand
    if isinstance(operand, TensorSpec):
        return spec_layout(operand)
    library = library_of(operand := as_tiled_operand(operand, position))
    return Layout(*library.layout(operand)) if library else datasets.dataset_layout(operand)


def allocate(library: Library, layout: Layout, purpose: str) -> tuple[Any, int]:
    try:
        return library.empty(layout)
    except MemoryError as error:
        raise _shortage(purpose, layout.nbytes, layout.device) from error


def _shortage(purpose: str, nbytes: int, device: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"the {purpose} needs {format_size(nbytes)}, which {device} does not have free")


def allocate_workspace(library: Library, nbytes: int, device: str) -> tuple[Any, int]:
    if library.is_immutable:  # Its pool would hand the memory on without waiting for our stream.
        library = gpu_library()
    try:
        return library.scratch(nbytes, device) if nbytes else (None, 0)
    except MemoryError as error:
        raise _shortage("workspace", nbytes, device) from error


class Call:
    """The arguments of one call: the inputs and then, once it exists, the result."""

    __slots__ = (
        "_loaded",
        "_pointers",
        "arrays",
        "has_files",
        "has_result",
        "is_plain_numpy",
        "layouts",
        "library",
        "other_libraries",
        "result_layout",
        "scalars",
    )

    scalars: Scalars
    result_layout: Layout
    """How to allocate the result, if `out` was not given."""

    def __init__(self, inputs: Sequence[Any], out: Any = None) -> None:
        self.has_result, self.has_files = out is not None, False
        self.arrays = arrays = [*inputs] if out is None else [*inputs, checked_out(out)]
        self.other_libraries: Sequence[Library] = ()
        kind = type(arrays[0]) if arrays else np.ndarray
        library, layouts, pointers = _BY_TYPE.get(kind), [], []
        for array in arrays:  # Fast path: every array is of one known type.
            if type(array) is not kind or library is None or library.is_special:
                self._describe_mixture()
                return
            if kind is np.ndarray:
                layouts.append(library.layout(array))
            else:
                layout, pointer = library.describe(array)
                layouts.append(layout)
                pointers.append(pointer)
        self.layouts: tuple[LayoutFields, ...] = tuple(layouts)
        self.library: Library = library or NUMPY
        self.is_plain_numpy = kind is np.ndarray
        self._pointers: list[int] | None = None if kind is np.ndarray else pointers

    @property
    def pointers(self) -> list[int]:
        """NumPy is slow to tell an address, and a generic plan needs none. A dataset is read whole to get one."""
        if self._pointers is None and self.has_files:
            inputs = self.arrays[: -1 if self.has_result else None]
            self._loaded = [as_operand(array, position) for position, array in enumerate(inputs)]
            self._pointers = [described(array)[1] for array in (*self._loaded, *self.arrays[len(inputs) :])]
        elif self._pointers is None:
            self._pointers = [array.ctypes.data for array in self.arrays]
        return self._pointers

    @pointers.setter
    def pointers(self, pointers: list[int]) -> None:
        self._pointers = pointers

    @property
    def result_layouts(self) -> Sequence[Layout]:
        """One for each result. A program's call has several."""
        return (self.result_layout,)

    def overlaps_result(self, may_be_result: Container[int]) -> bool:
        """Whether writing the result could spoil an input. Those at the given positions may be the result itself."""
        *inputs, (result, pointer) = zip(self.layouts, self.pointers, strict=True)
        low, high = span(result[0], result[1], result[2].itemsize)
        for position, (layout, address) in enumerate(inputs):
            start, end = span(layout[0], layout[1], layout[2].itemsize)
            is_harmless = position in may_be_result and (layout, address) == (result, pointer)
            if address + start < pointer + high and pointer + low < address + end and not is_harmless:
                return True
        return False

    def _describe_mixture(self) -> None:
        self.is_plain_numpy = False
        self.arrays = arrays = [x if type(x) in _BY_TYPE else as_tiled_operand(x, n) for n, x in enumerate(self.arrays)]
        owners = [_BY_TYPE.get(type(array)) or self._owner_of_file(array) for array in arrays]
        found = [
            owner.describe(array) if type(array) in _BY_TYPE else described(array)
            for owner, array in zip(owners, arrays, strict=True)
        ]
        self.layouts = tuple(layout for layout, _ in found)
        self._pointers = None if self.has_files else [pointer for _, pointer in found]
        libraries = [owner for owner in dict.fromkeys(reversed(owners)) if owner is not _LITERALS]
        if not self.has_result and (len(libraries) > 1 or _RAW_POINTERS in libraries):
            raise InvalidTypeError(
                f"the operands are {' and '.join(library.name for library in reversed(libraries))}, "
                "so the kind of result is unclear: pass out="
            )
        # The library of `out` comes first, because the result will be read on its current stream.
        self.library, *self.other_libraries = libraries or [NUMPY]

    def _owner_of_file(self, array: Any) -> Library:
        if not isinstance(array, np.memmap):
            self.has_files = True
            return _LITERALS
        if datasets.is_mapped(array):
            datasets.check_mapping(array)
            self.has_files |= array.nbytes > _SMALL_MAP_BYTES or (self.has_result and array is self.arrays[-1])
        return NUMPY

    def allocate_result(self) -> None:
        if not self.has_result:
            result, pointer = allocate(self.library, self.result_layout, "result")
            if self._pointers is not None or not self.has_files:
                self.pointers.append(pointer)
            self.arrays.append(result)
            self.layouts += (self.result_layout,)
            self.has_result = True

    def allocate_results(self, layouts: Sequence[Layout]) -> list[Any]:
        """Allocate the results of a call that has several, such as a backward pass."""
        pointers, results = [] if self.has_files else self.pointers, []
        for layout in layouts:
            result, pointer = allocate(self.library, layout, "result")
            results.append(result)
            pointers.append(pointer)
        self.arrays += results
        self.layouts += tuple(layouts)
        self.has_result = True
        return results

    def storages(self) -> list[object]:
        """The objects to hold in order to keep the arrays' memory alive after the call."""
        return [(library_of(array) or NUMPY).storage(array) for array in self.arrays]

    def library_on(self, gpu: str) -> Library:
        """The library whose pool and streams this call uses. Preferring that of its arrays avoids a second pool."""
        if self.library is not NUMPY and self.library is not _RAW_POINTERS:
            for fields in self.layouts:
                if fields[3] == gpu:
                    return self.library
        return gpu_library()


def checked_out(out: Any) -> Any:
    library = library_of(out)
    if library is None and datasets.is_dataset(out):
        if datasets.is_read_only(out):
            raise InvalidValueError("out is read-only")
        return out
    if library is None:
        raise InvalidTypeError(f"out must be an array, not {type(out).__name__}")
    if not library.is_writable(out):
        raise InvalidValueError("out is read-only" + f", as all {library.name} arrays are" * library.is_immutable)
    if library.mark_written:
        library.mark_written(out)
    return out
