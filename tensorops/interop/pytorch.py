"""PyTorch's tensors, allocator and current stream."""

from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from tensorops.base.dtypes import DType, native, parse_dtype
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError
from tensorops.base.layout import ANYWHERE, FULL_ALIGNMENT, HOST, Layout, alignment_of, packed_layout
from tensorops.interop import versions
from tensorops.runtime.arrays import LayoutFields, Library
from tensorops.runtime.recording import NeedsFrameworkError

versions.require_version("torch", torch.__version__, versions.TORCH, "PyTorch tensors")

CANNOT_FOLLOW = "which PyTorch cannot follow through this call"
_WITHOUT_MEMORY = FakeTensor, FunctionalTensor
_PENDING = (((), ("neg",)), (("conj",), ("conj", "neg")))


@lru_cache(maxsize=4096)
def _storage(
    strides: tuple[int, ...], dtype: torch.dtype, where: torch.device | int
) -> tuple[tuple[int, ...], DType, str]:
    device = torch.device("cuda", where) if isinstance(where, int) else where
    if device.type not in ("cpu", "cuda"):
        raise InvalidValueError(f"a tensor is on {device}, but only cpu and cuda work")
    converted = parse_dtype(dtype, "a tensor's dtype")
    return tuple(stride * converted.itemsize for stride in strides), converted, str(device)


@lru_cache(maxsize=4096)
def in_torch_terms(
    strides: tuple[int, ...], dtype: DType, device: str
) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    if not isinstance(converted := getattr(torch, np.dtype(dtype).name, None), torch.dtype):
        raise InvalidTypeError(f"the result is {dtype}, which PyTorch does not have")
    return tuple(stride // dtype.itemsize for stride in strides), converted, torch.device(device)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _refuse_tangent(tensor: torch.Tensor) -> None:
    """torch.compile must not trace this, as its fake tensors have no tangents."""
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NeedsFrameworkError(f"a tensor has a forward-mode tangent, {CANNOT_FOLLOW}")


def _refuse_tracers() -> None:
    """Refuse to run under a tracer, which sees only PyTorch's operators and would miss writes through a pointer.

    Dispatch modes that only watch, as FlopCounterMode and activation checkpointing do, are harmless.
    """
    if torch._C._is_tracing():
        raise InvalidTypeError("torch.jit.trace would record an empty result; use torch.compile or torch.export")
    # Tracing before dispatch leaves the stack of dispatch modes empty, but it uses a function mode.
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        keys = torch._C._TorchDispatchModeKey
        modes = [torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE)]
        if any(mode is not None for mode in (*modes, torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY))):
            raise NeedsFrameworkError(f"make_fx or a fake tensor mode is active, {CANNOT_FOLLOW}")


def _why_unreadable(tensor: torch.Tensor, error: Exception) -> Exception:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return InvalidTypeError(f"only dense tensors work, not one of layout {tensor.layout} or a nested one")
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor._is_zerotensor())
    if (
        is_plain
        and isinstance(error, TensorOpsError)
        and not torch._is_functional_tensor(tensor)
        and not torch._C._are_functorch_transforms_active()
    ):
        return error
    return NeedsFrameworkError(
        f"this {type(tensor).__name__} has no memory of its own, as it is meta or fake, a wrapper, or inside "
        f"torch.func's transforms, {CANNOT_FOLLOW}"
    )


def _mark_written(tensor: torch.Tensor) -> None:
    _refuse_tracers()
    torch.autograd.graph.increment_version(tensor)  # Lets autograd notice that a saved tensor has changed.


class _TorchFunctions:
    """See `Library.functions`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def arange(self, extent: int) -> torch.Tensor:
        return torch.arange(extent, device=self._device)

    def nonzero(self, mask: torch.Tensor) -> Any:
        return torch.nonzero(mask, as_tuple=True)

    def iscomplexobj(self, array: torch.Tensor) -> bool:
        return array.is_complex()

    def converted(self, array: Any, dtype: DType) -> torch.Tensor:
        tensor = array if isinstance(array, torch.Tensor) else torch.tensor(np.array(array, native(array.dtype)))
        return tensor.to(self._device, in_torch_terms((), dtype, HOST)[1])

    def selected(self, array: torch.Tensor, key: Any) -> torch.Tensor:
        return array[key]

    def with_added(self, array: torch.Tensor, key: Any, terms: torch.Tensor) -> torch.Tensor:
        return array.index_put(key, terms, accumulate=True)

    def stored(self, result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(result)

    def packed(self, array: torch.Tensor) -> torch.Tensor:
        return array.contiguous()


class _PyTorch(Library):
    """The adapter for PyTorch tensors."""

    name = "PyTorch"
    sums_ellipsis = has_graph_pools = True
    mark_written = staticmethod(_mark_written)

    def describe(self, array: torch.Tensor, is_read: bool = True) -> tuple[LayoutFields, int]:
        if array.requires_grad and is_read and torch.is_grad_enabled():
            raise NeedsFrameworkError(f"a tensor requires a gradient, {CANNOT_FOLLOW}; use torch.no_grad() or detach")
        if forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled():
            _refuse_tangent(array)
        try:
            if type(array) is not torch.Tensor and isinstance(array, _WITHOUT_MEMORY):  # Asking them would warn.
                raise RuntimeError
            pointer, shape = array.data_ptr(), tuple(array.shape)
            if shape and type(shape[0]) is not int:  # torch.jit.trace makes tensors of the extents.
                _refuse_tracers()
            # A GPU's index is quicker to read and to hash than its torch.device.
            where = array.get_device() if array.is_cuda else array.device
            strides, dtype, device = _storage(array.stride(), array.dtype, where)
        except (RuntimeError, TypeError, InvalidValueError) as error:
            raise _why_unreadable(array, error) from None
        if pointer == array.storage_offset() * dtype.itemsize and array.numel():
            raise _why_unreadable(array, InvalidTypeError("a tensor has no memory, as its storage was freed"))
        pending = _PENDING[dtype.kind == "c" and array.is_conj()][array.is_neg()]
        alignment = FULL_ALIGNMENT if device == HOST else alignment_of(pointer)
        return (shape, strides, dtype, device, alignment, pending), pointer

    def layout(self, array: torch.Tensor) -> LayoutFields:
        try:
            return self.describe(array, is_read=False)[0]
        except NeedsFrameworkError:
            device = ANYWHERE if array.is_meta else _storage((), array.dtype, array.device)[2]
            return packed_layout(tuple(map(int, array.shape)), parse_dtype(array.dtype, "a tensor's dtype"), device)

    def follows(self, array: torch.Tensor) -> bool:
        try:
            _refuse_tracers()
            self.describe(array)
        except NeedsFrameworkError:
            return True
        return torch._C._are_functorch_transforms_active()

    def functions(self, like: torch.Tensor) -> Any:
        return _TorchFunctions(like.device)

    def storage(self, array: torch.Tensor) -> object:
        return array.untyped_storage()  # The tensor is not enough, as assigning to `.data` replaces its storage.

    def empty(self, layout: Layout) -> tuple[torch.Tensor, int]:
        _refuse_tracers()
        strides, dtype, device = in_torch_terms(layout.strides, layout.dtype, layout.device)
        try:
            tensor = torch.empty_strided(layout.shape, strides, dtype=dtype, device=device)
        except RuntimeError as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or layout.device == HOST:
                raise MemoryError from error
            raise
        try:
            pointer = tensor.data_ptr()
        except RuntimeError:
            pointer = 0
        if not pointer and layout.nbytes:
            raise NeedsFrameworkError(
                f"new tensors have no memory inside torch.func's transforms or this dispatch mode, {CANNOT_FOLLOW}"
            )
        return tensor, pointer

    def scratch_on(self, stream: int, nbytes: int, device: int) -> tuple[object, int]:
        if stream != self.current_stream(device):
            return super().scratch_on(stream, nbytes, device)
        try:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError from error
        return tensor, tensor.data_ptr()

    def cached_bytes(self, device: int) -> int:
        return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

    def release_cached(self, device: int) -> None:
        torch.cuda.empty_cache()

    def current_stream(self, device: int) -> int:
        # The public call builds a Stream object, which costs half as much as a launch.
        return torch._C._cuda_getCurrentRawStream(device)

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        )


LIBRARY = _PyTorch()
