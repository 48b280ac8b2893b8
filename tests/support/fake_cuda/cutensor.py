"""`nvmath.bindings.cutensor`. It accepts every problem, and its workspace sizes are made up."""

from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.fake_cuda import machine
from tests.support.fake_cuda.bindings import read_values, write_values

DTYPES = {
    code: np.dtype(name)
    for code, name in {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}.items()
}
"""By cudaDataType_t."""

_OPERATORS = (
    "IDENTITY SQRT RELU CONJ RCP SIGMOID TANH EXP LOG ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH "
    "CEIL FLOOR MISH SWISH SOFT_PLUS SOFT_SIGN ADD MUL MAX MIN"
)
Operator = IntEnum("Operator", [f"OP_{name}" for name in _OPERATORS.split()])
Algo = IntEnum("Algo", "DEFAULT DEFAULT_PATIENT GETT TGETT TTGT")
JitMode = IntEnum("JitMode", "NONE DEFAULT", start=0)
CacheMode = IntEnum("CacheMode", "NONE PEDANTIC", start=0)
WorksizePreference = IntEnum("WorksizePreference", "WORKSPACE_MIN WORKSPACE_DEFAULT WORKSPACE_MAX")
PlanPreferenceAttribute = IntEnum("PlanPreferenceAttribute", "CACHE_MODE KERNEL_RANK")
OperationDescriptorAttribute = IntEnum("OperationDescriptorAttribute", "SCALAR_TYPE")
PlanAttribute = IntEnum("PlanAttribute", "REQUIRED_WORKSPACE")
ComputeDesc = SimpleNamespace(
    **{f"COMPUTE_{name}": partial(str, name) for name in ("16F", "16BF", "TF32", "3XTF32", "32F", "64F")}
)

_WORKSPACE_BYTES = dict(zip(WorksizePreference, (0, 2**16, 2**18), strict=True))
_SIGNATURES = {
    "contraction": "sppspp",
    "contraction_trinary": "spppspp",
    "reduction": "spspp",
    "permutation": "spp",
    "elementwise_binary": "spspp",
    "elementwise_trinary": "spspspp",
}
"""The order of the scalars (s) and the tensors' pointers (p) in each call that executes a plan."""
_TAKE_WORKSPACE = ("contraction", "contraction_trinary", "reduction")


class cuTENSORError(Exception):  # noqa: N801
    pass


class _Tensor(NamedTuple):
    dtype: np.dtype
    extents: list[int]
    strides: list[int]
    alignment: int

    def __str__(self):
        return f"{self.dtype}{self.extents} strides={self.strides} alignment={self.alignment}"

    def span(self, pointer):
        last = sum((extent - 1) * stride for extent, stride in zip(self.extents, self.strides, strict=True))
        return range(pointer, pointer + (last + 1) * self.dtype.itemsize)


class _Operation(NamedTuple):
    kind: str
    tensors: list[_Tensor]
    scalar_dtype: np.dtype
    text: str


def get_version():
    return 20900


def create():
    machine.current_device()
    return machine.new_handle("cuTENSOR")


def create_tensor_descriptor(_handle, _count, extents, strides, code, alignment):
    return machine.new_handle(_Tensor(DTYPES[code], [*map(int, extents)], [*map(int, strides)], alignment))


def _create_operation(kind, _handle, *arguments):
    """Each tensor's descriptor is followed by its modes. Operators and the compute type stand among them."""
    values = [machine.lookup(value) if type(value) is int else value for value in arguments]
    tensors = [value for value in values if isinstance(value, _Tensor)]
    real = np.float64 if arguments[-1] == "64F" else np.float32
    scalar_dtype = np.result_type(real, np.complex64 if tensors[-1].dtype.kind == "c" else real)
    text = " ".join(value.name if isinstance(value, Operator) else str(value) for value in values)
    return machine.new_handle(_Operation(kind, tensors, scalar_dtype, text))


def operation_descriptor_get_attribute(_handle, operation, _attribute, address, _size):
    code = next(code for code, dtype in DTYPES.items() if dtype == machine.lookup(operation).scalar_dtype)
    write_values(address, np.int32(code))


def create_plan_preference(_handle, algorithm, jit):
    return machine.new_handle({"ALGO": algorithm.name, "JIT": jit.name})


def plan_preference_set_attribute(_handle, preference, attribute, address, size):
    machine.lookup(preference)[attribute.name] = read_values(address, f"i{size}").item()


def estimate_workspace_size(_handle, operation, _preference, worksize):
    return _WORKSPACE_BYTES[worksize] if machine.lookup(operation).kind in _TAKE_WORKSPACE else 0


def create_plan(_handle, operation, preference, workspace_limit):
    return machine.new_handle((machine.lookup(operation), dict(machine.lookup(preference)), workspace_limit))


def plan_get_attribute(_handle, plan, _attribute, address, _size):
    write_values(address, np.uint64(machine.lookup(plan)[2]))


def _execute(_handle, plan, *arguments):
    operation, preference, _ = machine.lookup(plan)
    signature = _SIGNATURES[operation.kind]
    roles, (*scratch, stream) = list(zip(signature, arguments, strict=False)), arguments[len(signature) :]
    scalars = [read_values(address, operation.scalar_dtype).item() for role, address in roles if role == "s"]
    pointers = [pointer for role, pointer in roles if role == "p"]
    *reads, output = map(_Tensor.span, operation.tensors, pointers)
    workspace, nbytes = scratch if scratch and scratch[1] else (0, 0)
    details = f"{operation.text} {preference} workspace={nbytes} scalars={scalars}"
    writes = (output, range(workspace, workspace + nbytes))
    work = machine.Work(f"cutensor {operation.kind}", details, (*pointers, workspace), tuple(reads), writes)
    machine.submit(work, stream)


create_contraction = partial(_create_operation, "contraction")
create_contraction_trinary = partial(_create_operation, "contraction_trinary")
create_reduction = partial(_create_operation, "reduction")
create_permutation = partial(_create_operation, "permutation")
create_elementwise_binary = partial(_create_operation, "elementwise_binary")
create_elementwise_trinary = partial(_create_operation, "elementwise_trinary")
contract = contract_trinary = reduce = permute = elementwise_binary_execute = elementwise_trinary_execute = _execute
destroy_tensor_descriptor = destroy_operation_descriptor = destroy_plan_preference = destroy_plan = machine.destroy
