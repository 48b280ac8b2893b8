"""cuTENSOR's descriptors, preferences and plans."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from nvmath.bindings import cutensor

from tensorops.base.errors import DeviceError
from tensorops.base.options import Algorithm, Workspace
from tensorops.base.sizes import format_size
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.cutensor.library import handle_for
from tensorops.engines.cutensor.lowering import Kind, Lowered
from tensorops.engines.decision import DeclinedError, Request
from tensorops.problem.problem import Access
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.executable import Executable, Launch, Scalars, scalar_addresses
from tensorops.scalar.function import Action

_EXECUTE = {
    Kind.CONTRACTION: cutensor.contract,
    Kind.TRINARY_CONTRACTION: cutensor.contract_trinary,
    Kind.REDUCTION: cutensor.reduce,
    Kind.PERMUTATION: cutensor.permute,
    Kind.BINARY: cutensor.elementwise_binary_execute,
    Kind.TRINARY: cutensor.elementwise_trinary_execute,
}
_Attribute = cutensor.PlanPreferenceAttribute
_Worksize = cutensor.WorksizePreference


@dataclass(frozen=True)
class Variant:
    """One setting of the plan preference."""

    algorithm: Algorithm = Algorithm.DEFAULT
    rank: int | None = None
    patient: bool = False
    full_workspace: bool = False
    """Whether it is offered all the workspace that the limit allows, instead of cuTENSOR's moderate default."""

    @property
    def name(self) -> str:
        if self.rank is not None:
            return f"{self.algorithm} rank {self.rank}"
        return "patient" if self.patient else "roomy" if self.full_workspace else "default"


def build_plan(lowered: Lowered, variant: Variant, request: Request) -> Executable:
    try:
        plan = _CutensorPlan(lowered, variant, request)
        real = lowered.for_real_alpha
        return _ComplexCopy(plan, _CutensorPlan(real, variant, request)) if real else plan
    except cutensor.cuTENSORError as error:
        raise DeclinedError(f"{error}, with up to {format_size(request.workspace_limit)} of workspace") from error


class _CutensorPlan:
    """Owns one cuTENSOR plan. The descriptors are needed only to make it."""

    def __init__(self, lowered: Lowered, variant: Variant, request: Request) -> None:
        library = handle_for(request.device)
        self._handle = handle = library.pointer
        with library.planning, ExitStack() as cleanup:
            operation = _describe_operation(handle, lowered, cleanup)
            preference = _describe_preference(handle, variant, request, cleanup)
            wanted = cutensor.estimate_workspace_size(handle, operation, preference, _worksize(variant, request))
            plan = cutensor.create_plan(handle, operation, preference, min(wanted, request.workspace_limit))
            self._plan = release_with(self, cutensor.destroy_plan, plan)
            scalar_type = cutensor.OperationDescriptorAttribute.SCALAR_TYPE
            code = _read(cutensor.operation_descriptor_get_attribute, handle, operation, scalar_type, np.int32)
        required = cutensor.PlanAttribute.REQUIRED_WORKSPACE
        self.workspace_bytes = _read(cutensor.plan_get_attribute, handle, plan, required, np.uint64)
        self._scalar_dtype = next(dtype for dtype in TYPE_CODES if TYPE_CODES[dtype] == code)
        self._execute = _EXECUTE[lowered.kind]
        self._takes_workspace = lowered.kind in (Kind.CONTRACTION, Kind.TRINARY_CONTRACTION, Kind.REDUCTION)
        self._arrange = itemgetter(*_argument_order(lowered))
        self._executing = threading.Lock()  # cuTENSOR does not promise that two threads can run one plan.

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        addresses = (*pointers, *scalar_addresses((*scalars[::-1], 0), self._scalar_dtype))
        last = (workspace, self.workspace_bytes, stream) if self._takes_workspace else (stream,)
        arguments = (self._handle, self._plan, *self._arrange(addresses), pointers[-1], *last)

        def launch() -> None:
            try:
                with self._executing:
                    self._execute(*arguments)
            except cutensor.cuTENSORError as error:
                raise DeviceError(f"cuTENSOR failed to launch: {error}") from error

        return launch


class _ComplexCopy:
    """A complex copy. If alpha is real, it runs a second plan that copies the parts as real numbers."""

    def __init__(self, general: _CutensorPlan, real: _CutensorPlan) -> None:
        self._general, self._real = general, real
        self.workspace_bytes = max(general.workspace_bytes, real.workspace_bytes)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        if scalars[0].imag:
            return self._general.launcher(pointers, scalars, workspace, stream)
        return self._real.launcher(pointers, (scalars[0].real,), workspace, stream)


def _argument_order(lowered: Lowered) -> list[int]:
    """Return an index for each argument before D, into the tuple (*pointers, *reversed(scalars), zero)."""
    order = []
    for position, operand in enumerate(lowered.operands):
        if operand.scalar is not None:
            order.append(-2 - operand.scalar)
        elif position == len(lowered.operands) - 1:
            order.append(-1)
        order.append(operand.pointer)
    return order


def _describe_operation(handle: int, lowered: Lowered, cleanup: ExitStack) -> int:
    def describe(access: Access) -> tuple[int, list[int]]:
        modes = sorted(access.modes, key=lambda mode: access.strides[mode])
        extents = [lowered.extents[mode] for mode in modes]
        strides = [access.element_strides[mode] for mode in modes]
        code = TYPE_CODES[access.dtype]
        descriptor = cutensor.create_tensor_descriptor(handle, len(modes), extents, strides, code, access.alignment)
        cleanup.callback(cutensor.destroy_tensor_descriptor, descriptor)
        return descriptor, [mode + 1 for mode in modes]

    output = describe(lowered.output)
    arguments: list[Any] = []
    for operand in lowered.operands:
        is_c = lowered.kind is not Kind.PERMUTATION and operand is lowered.operands[-1]
        arguments += [*(output if is_c else describe(operand.access)), _operator(operand.operator)]
    compute = getattr(cutensor.ComputeDesc, f"COMPUTE_{lowered.compute}")()
    create = getattr(cutensor, f"create_{lowered.kind.value}")
    operation: int = create(handle, *arguments, *output, *map(_operator, lowered.operators), compute)
    cleanup.callback(cutensor.destroy_operation_descriptor, operation)
    return operation


def _describe_preference(handle: int, variant: Variant, request: Request, cleanup: ExitStack) -> int:
    algorithm = cutensor.Algo["DEFAULT_PATIENT" if variant.patient else variant.algorithm.name]
    jit = cutensor.JitMode.DEFAULT if request.options.jit else cutensor.JitMode.NONE
    preference: int = cutensor.create_plan_preference(handle, algorithm, jit)
    cleanup.callback(cutensor.destroy_plan_preference, preference)
    # With cuTENSOR's plan cache on, one variant could be handed the kernel of another.
    settings = {_Attribute.CACHE_MODE: cutensor.CacheMode.NONE, _Attribute.KERNEL_RANK: variant.rank}
    for attribute, setting in settings.items():
        if setting is not None:
            value = np.array(setting, np.int32)
            cutensor.plan_preference_set_attribute(handle, preference, attribute, value.ctypes.data, value.nbytes)
    return preference


def _worksize(variant: Variant, request: Request) -> int:
    if request.minimizes_workspace:
        return _Worksize.WORKSPACE_MIN
    moderate = request.options.workspace is Workspace.DEFAULT and not variant.full_workspace
    return _Worksize.WORKSPACE_DEFAULT if moderate else _Worksize.WORKSPACE_MAX


def _operator(operator: Action) -> int:
    return cutensor.Operator[f"OP_{operator.name}"]


def _read(getter: Callable[..., None], handle: int, owner: int, attribute: int, dtype: type) -> int:
    value: np.ndarray = np.zeros((), dtype)
    getter(handle, owner, attribute, value.ctypes.data, value.nbytes)
    return int(value)
