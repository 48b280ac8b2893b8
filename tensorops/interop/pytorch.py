"""PyTorch's tensors, allocator and current stream."""

from contextlib import AbstractContextManager
from functools import lru_cache

import numpy as np
import torch
from torch.autograd import forward_ad

from tensorops.base.dtypes import DType, parse_dtype
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import FULL_ALIGNMENT, HOST, Layout, alignment_of
from tensorops.interop import versions
from tensorops.runtime.arrays import LayoutFields, Library
from tensorops.runtime.recording import NeedsGradientError

versions.require_version("torch", torch.__version__, versions.TORCH, "PyTorch tensors")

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
def refuse_tangent(tensor: torch.Tensor) -> None:
    """Refuse a forward-mode tangent. torch.compile must not trace this, as its fake tensors have no tangents."""
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise InvalidTypeError("a tensor has a forward-mode tangent, but tensorops differentiates only in reverse")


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
            raise InvalidTypeError(
                "make_fx or a fake tensor mode is active, and would record an empty result; only the contractions "
                "can be traced, by torch.compile or torch.export and without out="
            )


def _mark_written(tensor: torch.Tensor) -> None:
    _refuse_tracers()
    torch.autograd.graph.increment_version(tensor)  # Lets autograd notice that a saved tensor has changed.


class _PyTorch(Library):
    """The adapter for PyTorch tensors."""

    name = "PyTorch"
    sums_ellipsis = has_graph_pools = True
    mark_written = staticmethod(_mark_written)

    def describe(self, array: torch.Tensor) -> tuple[LayoutFields, int]:
        if array.requires_grad and torch.is_grad_enabled():
            raise NeedsGradientError(
                "a tensor requires a gradient, which only programs, and the operands and c of einsum, contract, "
                "tensordot and Contraction.execute get, without an executor; detach it or use torch.no_grad()"
            )
        if forward_ad._current_level >= 0:
            refuse_tangent(array)
        try:
            pointer, shape = array.data_ptr(), tuple(array.shape)
            if shape and type(shape[0]) is not int:  # torch.jit.trace makes tensors of the extents.
                _refuse_tracers()
            # A GPU's index is quicker to read and to hash than its torch.device.
            where = array.get_device() if array.is_cuda else array.device
            strides, dtype, device = _storage(array.stride(), array.dtype, where)
        except RuntimeError as error:
            raise InvalidTypeError(
                f"only dense tensors that hold their own data work, so none inside torch.func's transforms: {error}"
            ) from error
        if pointer == array.storage_offset() * dtype.itemsize and array.numel():
            raise InvalidTypeError(f"this {type(array).__name__} has no memory: it is fake, a wrapper, or was freed")
        pending = _PENDING[dtype.kind == "c" and array.is_conj()][array.is_neg()]
        alignment = FULL_ALIGNMENT if device == HOST else alignment_of(pointer)
        return (shape, strides, dtype, device, alignment, pending), pointer

    def layout(self, array: torch.Tensor) -> LayoutFields:
        with torch.no_grad():
            return self.describe(array)[0]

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
            raise InvalidTypeError(
                "a new tensor has no memory here, as inside torch.func's transforms or a dispatch mode that wraps "
                "tensors; make this call outside them"
            )
        return tensor, pointer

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
