"""Arrays of any library, as layouts and pointers. No library is imported to recognise its arrays."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections import UserString
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from tensorops.base.dtypes import BYTE, DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError, MissingExtraError, OutOfMemoryError
from tensorops.base.forking import import_module
from tensorops.base.layout import ANYWHERE, FULL_ALIGNMENT, HOST, Layout
from tensorops.base.sizes import format_size
from tensorops.base.spec import RawTensor, TensorSpec, spec_layout
from tensorops.runtime.executable import Scalars
from tensorops.runtime.recording import NeedsGradientError

LayoutFields = tuple[Any, ...]
"""A `Layout` as a plain tuple, which is equal to it and quicker to make."""

# Array types are matched by the package that defines them; each module here exports `LIBRARY`.
_ADAPTERS = {
    "cupy": "tensorops.runtime.cuda.cupy_arrays",
    "jax": "tensorops.interop.jax_arrays",
    "torch": "tensorops.interop.pytorch",
}
# In older releases of JAX, no base class of an array is defined in `jax` itself.
_PACKAGE_ALIASES = {"jaxlib": "jax"}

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
    """Whether its arrays cannot say what kind the result should be."""
    is_immutable = False
    """Whether a result must be complete when a call returns, and is never written again."""
    sums_ellipsis = False
    """Whether its own einsum lets the result lack `...`."""
    mark_written: Callable[[Any], None] | None = None
    """Tells the library that an array has changed behind its back."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[LayoutFields, int]:
        """The array's layout, and the address of its first element."""

    def layout(self, array: Any) -> LayoutFields:
        """For planning, which reads no element and so loses no gradient."""
        return self.describe(array)[0]

    def is_writable(self, array: Any) -> bool:
        return True

    def storage(self, array: Any) -> object:
        """What keeps the array's present memory alive."""
        return array

    def empty(self, layout: Layout) -> tuple[Any, int]:
        """A new packed array and its address, from the current stream. Raises MemoryError."""
        raise InvalidTypeError(f"{self.name} cannot be allocated, so pass out=")

    def cached_bytes(self, device: int) -> int:
        """What its pool holds of a GPU's memory and does not use."""
        return 0

    def release_cached(self, device: int) -> None:  # noqa: B027
        """Return that memory to the driver."""

    def current_stream(self, device: int) -> int:
        return gpu_library().current_stream(device)

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        return gpu_library().using_stream(stream, device)


class _NumPy(Library):
    def __init__(self, name: str, device: str) -> None:
        self.name, self._device, self.is_special = name, device, device == ANYWHERE

    def describe(self, array: np.ndarray) -> tuple[LayoutFields, int]:
        if type(array) is not np.ndarray:
            _refuse_masked(array)
        alignment = FULL_ALIGNMENT if array.flags.aligned else 1  # The CPU engine asks no more than that.
        return (array.shape, array.strides, array.dtype, self._device, alignment, ()), array.ctypes.data

    def is_writable(self, array: np.ndarray) -> bool:
        return array.flags.writeable

    def empty(self, layout: Layout) -> tuple[np.ndarray, int]:
        array = np.ndarray(layout.shape, layout.dtype, strides=layout.strides if layout.nbytes else None)
        return array, array.ctypes.data


class _RawPointers(Library):
    name = "raw pointers"
    is_special = True

    def describe(self, array: RawTensor) -> tuple[LayoutFields, int]:
        return array.layout, array.pointer


class _Specs(Library):
    name = "TensorSpec"

    def describe(self, array: TensorSpec) -> tuple[LayoutFields, int]:
        raise InvalidTypeError("a TensorSpec holds no data: pass an array, or spec.at(pointer)")


class _Literal(np.ndarray):
    """A list or scalar. It belongs to no library or device, and goes where the other operands are."""


NUMPY = _NumPy("NumPy", HOST)
_LITERALS = _NumPy("lists and scalars", ANYWHERE)
_RAW_POINTERS = _RawPointers()
_BY_TYPE: dict[type, Library] = {
    np.ndarray: NUMPY,
    _Literal: _LITERALS,
    RawTensor: _RAW_POINTERS,
    TensorSpec: _Specs(),
}


def gpu_library() -> Library:
    """The library whose allocator and streams serve raw pointers and operands sent from the host."""
    return _adapter("cupy")


def loaded_libraries() -> list[Library]:
    """Those that the program has imported, of the ones that may use a GPU."""
    libraries = []
    for package in _ADAPTERS:
        if package in sys.modules:
            with suppress(MissingExtraError):  # One that is too old must not stop the work on another's arrays.
                libraries.append(_adapter(package))
    return libraries


def _adapter(package: str) -> Library:
    library: Library = import_module(_ADAPTERS[package]).LIBRARY
    return library


def library_of(array: Any) -> Library | None:
    kind = type(array)
    if kind not in _BY_TYPE:
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        packages = {_PACKAGE_ALIASES.get(package, package) for package in packages}
        if isinstance(array, np.ndarray):
            _BY_TYPE[kind] = NUMPY
        elif hasattr(kind, "__dlpack__") and (known := packages & _ADAPTERS.keys()):
            _BY_TYPE[kind] = _adapter(known.pop())
    return _BY_TYPE.get(kind)


def as_operand(value: Any, position: int) -> Any:
    """Return an array as it is, and turn a list, a scalar or the like into one."""
    if library_of(value) is not None:
        return value
    if any(base.__module__ == "torch.fx.proxy" for base in type(value).__mro__):  # It claims to have every attribute.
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
    except (TypeError, ValueError, RuntimeError) as error:  # The last, for a list of tensors that require gradients.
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
    return np.asarray(array).view(_Literal)


def _refuse_masked(array: np.ndarray) -> None:
    """The engines read only an array's memory, where a masked element has some arbitrary value."""
    if "numpy.ma" in sys.modules and not array.dtype.names and np.ma.is_masked(array):
        raise InvalidValueError(
            "a masked array has masked elements, and tensorops cannot honour a mask; "
            "say what they stand for with numpy.ma.filled(array, value), or drop the mask with array.data"
        )


def check_items(items: Sequence[Any]) -> None:
    """Refuse what NumPy would drop in making one array of nested sequences: a mask, or a forward-mode tangent."""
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
                library.layout(item)


def untracked(scalar: Any) -> Any:
    """Return a scalar as it is, unless reading it as a number would lose its gradient or its mask."""
    if hasattr(scalar, "__dlpack__") and (library := library_of(scalar)):
        try:
            library.describe(scalar)
        except NeedsGradientError:
            raise InvalidTypeError(
                "a scalar requires a gradient, which it cannot get; in a contraction, make it a 0-d operand"
            ) from None
    return scalar


def still_writable(result: Any) -> Any:
    """A result that has just been allocated, in a form that `out=` takes."""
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
    operand = as_operand(operand, position)
    return Layout(*_BY_TYPE[type(operand)].layout(operand))


def allocate(library: Library, layout: Layout, purpose: str) -> tuple[Any, int]:
    try:
        return library.empty(layout)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"the {purpose} needs {format_size(layout.nbytes)}, which {layout.device} does not have free"
        ) from error


def allocate_workspace(library: Library, nbytes: int, device: str) -> tuple[Any, int]:
    if library.is_immutable:  # Its pool would hand the memory on without waiting for our stream.
        library = gpu_library()
    return allocate(library, Layout((nbytes,), (1,), BYTE, device), "workspace") if nbytes else (None, 0)


class Call:
    """The arguments of one call: the inputs and then, once it exists, the result."""

    __slots__ = (
        "arrays",
        "has_result",
        "layouts",
        "library",
        "other_libraries",
        "pointers",
        "result_layout",
        "scalars",
    )

    scalars: Scalars
    result_layout: Layout
    """How to allocate the result, if `out` was not given."""

    def __init__(self, inputs: Sequence[Any], out: Any = None) -> None:
        self.has_result = out is not None
        self.arrays = arrays = [*inputs] if out is None else [*inputs, checked_out(out)]
        self.pointers: list[int] = []
        layouts = []
        first = _BY_TYPE.get(type(arrays[0])) if arrays else None
        for array in arrays:  # The usual case, all of one known library, is kept short.
            if first is None or _BY_TYPE.get(type(array)) is not first or first.is_special:
                self._describe_mixture()
                return
            layout, pointer = first.describe(array)
            layouts.append(layout)
            self.pointers.append(pointer)
        self.layouts: tuple[LayoutFields, ...] = tuple(layouts)
        self.library: Library = first or NUMPY
        self.other_libraries: Sequence[Library] = ()

    def _describe_mixture(self) -> None:
        self.arrays = [as_operand(array, position) for position, array in enumerate(self.arrays)]
        owners = [_BY_TYPE[type(array)] for array in self.arrays]
        described = [owner.describe(array) for owner, array in zip(owners, self.arrays, strict=True)]
        self.layouts, self.pointers = tuple(layout for layout, _ in described), [pointer for _, pointer in described]
        libraries = [owner for owner in dict.fromkeys(reversed(owners)) if owner is not _LITERALS]
        if not self.has_result and (len(libraries) > 1 or _RAW_POINTERS in libraries):
            raise InvalidTypeError(
                f"the operands are {' and '.join(library.name for library in reversed(libraries))}, "
                "so the kind of result is unclear: pass out="
            )
        # That of `out` comes first, because the result will be read on its current stream.
        self.library, *self.other_libraries = libraries or [NUMPY]

    def allocate_result(self) -> None:
        if not self.has_result:
            result, pointer = allocate(self.library, self.result_layout, "result")
            self.arrays.append(result)
            self.pointers.append(pointer)
            self.layouts += (self.result_layout,)
            self.has_result = True

    def allocate_results(self, layouts: Sequence[Layout]) -> list[Any]:
        """For a call that has several, as a backward pass does."""
        results, pointers = zip(*(allocate(self.library, layout, "result") for layout in layouts), strict=True)
        self.arrays += results
        self.pointers += pointers
        self.layouts += tuple(layouts)
        self.has_result = True
        return list(results)

    def storages(self) -> list[object]:
        """For holding the memory beyond the call."""
        return [(library_of(array) or NUMPY).storage(array) for array in self.arrays]

    def library_on(self, gpu: str) -> Library:
        """Whose pool and streams serve this call on a GPU: its arrays' own, so that two pools do not compete."""
        if self.library in (NUMPY, _RAW_POINTERS) or all(fields[3] != gpu for fields in self.layouts):
            return gpu_library()
        return self.library


def checked_out(out: Any) -> Any:
    library = library_of(out)
    if library is None:
        raise InvalidTypeError(f"out must be an array, not {type(out).__name__}")
    if not library.is_writable(out):
        raise InvalidValueError("out is read-only" + f", as all {library.name} arrays are" * library.is_immutable)
    if library.mark_written:
        library.mark_written(out)
    return out
