"""PyTorch's tensors, allocator and current stream."""

from contextlib import AbstractContextManager
from functools import lru_cache

import numpy as np
import torch
from torch.autograd import forward_ad

from tensorops.problem.dtypes import DType, parse_dtype
from tensorops.problem.errors import InvalidTypeError, InvalidValueError
from tensorops.problem.layout import FULL_ALIGNMENT, HOST, Layout, alignment_of
from tensorops.runtime.arrays import LayoutFields, Library
from tensorops.runtime.recording import NeedsGradientError

_PENDING = (((), ("neg",)), (("conj",), ("conj", "neg")))


@lru_cache(maxsize=4096)
def _storage(strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[tuple[int, ...], DType, str]:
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


class _PyTorch(Library):
    name = "PyTorch"
    sums_ellipsis = True
    mark_written = staticmethod(torch.autograd.graph.increment_version)  # Else autograd trusts a saved tensor.

    def describe(self, array: torch.Tensor) -> tuple[LayoutFields, int]:
        if array.requires_grad and torch.is_grad_enabled():
            raise NeedsGradientError(
                "a tensor requires a gradient, which only the operands and c of einsum, contract, tensordot and "
                "Contraction.execute get, without an executor; detach it or use torch.no_grad()"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise InvalidTypeError("a tensor has a forward-mode tangent, but tensorops differentiates only in reverse")
        try:
            pointer = array.data_ptr()
            strides, dtype, device = _storage(array.stride(), array.dtype, array.device)
        except RuntimeError as error:
            raise InvalidTypeError(
                f"only dense tensors that hold their own data work, so none inside torch.func's transforms: {error}"
            ) from error
        if pointer == array.storage_offset() * dtype.itemsize and array.numel():
            raise InvalidTypeError(f"this {type(array).__name__} has no memory: it is fake, a wrapper, or was freed")
        pending = _PENDING[array.is_conj()][array.is_neg()]
        alignment = FULL_ALIGNMENT if device == HOST else alignment_of(pointer)
        return (tuple(array.shape), strides, dtype, device, alignment, pending), pointer

    def layout(self, array: torch.Tensor) -> LayoutFields:
        with torch.no_grad():
            return self.describe(array)[0]

    def storage(self, array: torch.Tensor) -> object:
        return array.untyped_storage()  # Assigning to `.data` takes it away from the tensor.

    def empty(self, layout: Layout) -> tuple[torch.Tensor, int]:
        if torch._C._is_tracing():
            raise InvalidTypeError("torch.jit.trace would record an empty result; use torch.compile or torch.export")
        strides, dtype, device = in_torch_terms(layout.strides, layout.dtype, layout.device)
        try:
            tensor = torch.empty_strided(layout.shape, strides, dtype=dtype, device=device)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or layout.device == HOST:
                raise MemoryError from error
            raise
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
