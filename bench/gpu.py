"""Data, peers, ceilings and a stopwatch on the GPU. Everything runs on the default stream."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from weakref import finalize

import cupy
import numpy as np
import nvmath
import torch
from nvmath.bindings import cutensor

import tensorops as to
from bench.suites import Case

ROUNDS = 4

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def environment() -> dict[str, str]:
    versions = {module.__name__: module.__version__ for module in (torch, cupy, nvmath)}
    return {"device": torch.cuda.get_device_name(), "cutensor": str(cutensor.get_version()), **versions}


def operands(case: Case, dtype: str, decades: float = 0) -> list[cupy.ndarray]:
    """Normal random numbers, each times a power of ten from a range of so many decades."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for shape in case.shapes[:-1]]
    for tensor in tensors if decades else ():
        tensor.mul_(10 ** (decades * (torch.rand(tensor.shape, device="cuda") - 0.5)))
    return list(map(cupy.from_dlpack, tensors))


def _tensors(case: Case, arrays: list[cupy.ndarray]) -> list[torch.Tensor]:
    return [torch.from_dlpack(array).view(shape) for array, shape in zip(arrays, case.shapes, strict=False)]


def reference(case: Case, arrays: list[cupy.ndarray]) -> torch.Tensor:
    wide = [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in _tensors(case.fused(), arrays)]
    return torch.einsum(case.fused().expr, *wide).reshape(-1)


def error(result, expected: torch.Tensor) -> float:
    result = torch.from_dlpack(result)
    if not result.is_contiguous() or result.numel() != expected.numel():
        return float("inf")
    return float(torch.linalg.vector_norm(result.view(-1) - expected) / torch.linalg.vector_norm(expected))


def _poisoned_result(case: Case, dtype: np.dtype) -> cupy.ndarray:
    return cupy.from_dlpack(torch.full(case.shapes[-1], torch.nan, dtype=getattr(torch, dtype.name), device="cuda"))


def our_call(operation, arrays: list[cupy.ndarray], case: Case) -> Callable:
    return partial(operation.execute, *arrays, out=_poisoned_result(case, arrays[0].dtype))


_cutensor_handle = cache(cutensor.create)


def _new_workspace(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


class DirectCutensor:
    """cuTENSOR with its default plan, on the expression as written. `launch` is the bare library call."""

    def __init__(self, case: Case, arrays: list[cupy.ndarray], out=None, stream=0, workspace=_new_workspace) -> None:
        dtype, cleanup, handle = arrays[0].dtype, ExitStack(), _cutensor_handle()
        finalize(self, cleanup.close)

        def own(handle: int, destroy: Callable) -> int:
            cleanup.callback(destroy, handle)
            return handle

        self.out = _poisoned_result(case, dtype) if out is None else out
        code = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}[dtype.name]
        tensors = []
        for term, x in zip(case.terms, [*arrays, self.out], strict=True):
            strides = [stride // x.itemsize for stride in x.strides]
            descriptor = cutensor.create_tensor_descriptor(handle, x.ndim, x.shape, strides, code, 256)
            tensors += [
                own(descriptor, cutensor.destroy_tensor_descriptor),
                list(map(ord, term)),
                cutensor.Operator.OP_IDENTITY,
            ]
        double = dtype.name in ("float64", "complex128")
        compute = cutensor.ComputeDesc.COMPUTE_64F() if double else cutensor.ComputeDesc.COMPUTE_32F()
        permutes = len(arrays) == 1 and len(case.terms[0]) == len(case.terms[1])
        if permutes:
            operation = cutensor.create_permutation(handle, *tensors[:-1], compute)
        elif len(arrays) == 1:
            operation = cutensor.create_reduction(handle, *tensors, *tensors[-3:-1], cutensor.Operator.OP_ADD, compute)
        else:
            operation = cutensor.create_contraction(handle, *tensors, *tensors[-3:-1], compute)
        own(operation, cutensor.destroy_operation_descriptor)
        preference = own(
            cutensor.create_plan_preference(handle, cutensor.Algo.DEFAULT, 0), cutensor.destroy_plan_preference
        )
        nbytes = cutensor.estimate_workspace_size(
            handle, operation, preference, cutensor.WorksizePreference.WORKSPACE_DEFAULT
        )
        plan = own(cutensor.create_plan(handle, operation, preference, nbytes), cutensor.destroy_plan)
        self._workspace = workspace(nbytes)
        self._scalars = np.array([1, 0], np.float32 if dtype.itemsize == 2 else dtype)
        alpha, beta, out = self._scalars.ctypes.data, self._scalars[1:].ctypes.data, self.out.data.ptr
        head = (handle, plan, alpha, *(array.data.ptr for array in arrays))
        if permutes:
            self.launch = partial(cutensor.permute, *head, out, stream)
        else:
            execute = cutensor.reduce if len(arrays) == 1 else cutensor.contract
            self.launch = partial(execute, *head, beta, out, out, self._workspace.data_ptr(), nbytes, stream)

    def __call__(self) -> cupy.ndarray:
        self.launch()
        return self.out


def torch_einsum(case: Case, arrays: list[cupy.ndarray]) -> Callable:
    case = case.fused() if len(case.terms[0]) > 25 else case
    tensors = _tensors(case, arrays)
    return lambda: torch.einsum(case.expr, *tensors).contiguous()


def cupy_einsum(case: Case, arrays: list[cupy.ndarray]) -> Callable:
    return lambda: cupy.asarray(cupy.einsum(case.expr, *arrays), order="C")


class PlannedNvmath:
    def __init__(self, case: Case, arrays: list[cupy.ndarray]) -> None:
        out = _poisoned_result(case, arrays[0].dtype)
        self._contraction = nvmath.tensor.BinaryContraction(case.expr, *arrays, out=out)
        finalize(self, self._contraction.free)
        self._contraction.plan()

    def __call__(self) -> cupy.ndarray:
        return self._contraction.execute()


def tuned_cutensor(case: Case, arrays: list[cupy.ndarray]) -> Callable:
    return our_call(to.Contraction(case.expr, *arrays, engine="cutensor", autotune="measure"), arrays, case)


PEERS = {
    "cutensor-tuned": tuned_cutensor,
    "cutensor": DirectCutensor,
    "torch": torch_einsum,
    "cupy": cupy_einsum,
    "nvmath": lambda case, arrays: PlannedNvmath(case, arrays) if len(arrays) == 2 else None,
}


def seconds(call: Callable) -> float:
    """The GPU's time for a call: the mean over a few milliseconds, behind a call that fills the queue."""
    start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    call()
    middle.record()
    middle.synchronize()
    once = start.elapsed_time(middle) / 1e3
    if once > 5e-3:
        return once
    repeats = max(1, min(20, int(3e-3 / once)))
    call()
    middle.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return middle.elapsed_time(end) / 1e3 / repeats


def ceilings(dtype: str) -> tuple[float, float]:
    """Bytes a second in a copy, and multiply-adds a second in a large GEMM.

    Single precision can be split over three float16 products, so its ceiling is a third of the float16 rate.
    """
    source = torch.randn(2**27, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / min(seconds(partial(target.copy_, source)) for _ in range(3))
    split = {"float32": 3, "complex64": 12}.get(dtype)
    square = torch.randn(6144, 6144, dtype=torch.float16 if split else getattr(torch, dtype), device="cuda")
    rate = 6144**3 / min(seconds(lambda: square @ square) for _ in range(3))
    return bandwidth, rate / (split or 1)
