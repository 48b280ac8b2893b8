"""cuTENSOR's block-sparse contraction."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from nvmath.bindings import cutensor

from tensorops.base import dtypes
from tensorops.base.errors import DeviceError
from tensorops.base.options import Engine
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.cutensor.library import handle_for
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.problem.blocks import BlockProblem, LabelledBlocks
from tensorops.runtime.cuda.handles import when_dropped
from tensorops.runtime.executable import Executable, HostAddress, Launch, Scalars, scalar_addresses

_MOST_MODES = 32
_SLOWDOWN, _LAUNCH_SECONDS = 2.5, 60e-6


def decision(problem: BlockProblem, request: Request) -> Decision:
    table, rates = problem.table, request.device.rates
    if len(table.factors) != 2 or any(table.conjugated):
        raise DeclinedError("its block-sparse contraction takes two factors, and conjugates neither")
    if set.intersection(*(set(tensor.modes) for tensor in table.tensors)):
        raise DeclinedError("its block-sparse contraction takes no batch mode")
    for (modes, structure), access in zip(table.tensors, problem.tensors, strict=True):
        if not 0 < len(modes) <= _MOST_MODES or not structure.size or 0 in chain(*structure.sections):
            raise DeclinedError(f"its block-sparse tensors have 1 to {_MOST_MODES} modes, and no empty section")
        is_packed = structure.size == 1 or sum(access.strides) == access.dtype.itemsize
        if structure.is_dense or not is_packed or not access.is_regular:
            raise DeclinedError("its blocks must be contiguous and aligned")
    floor = max(problem.traffic / rates.bytes_per_second, problem.flops / rates.matrix_flops[problem.dtype])
    return Decision(
        Engine.CUTENSOR, "blocks", (), "block-sparse", _LAUNCH_SECONDS + _SLOWDOWN * floor, needs_timing=True
    )


def build(problem: BlockProblem, request: Request) -> Executable:
    try:
        plan = BlockSparsePlan(problem, request)
    except cutensor.cuTENSORError as error:
        raise DeclinedError(str(error)) from error
    return _OutsideGraphs(plan, request.plan_helper(problem, "kernel for graphs", Engine.KERNELS), plan.workspace_bytes)


class BlockSparsePlan:
    """Owns a plan and all that it was made from, since cuTENSOR does not say that such a plan keeps copies."""

    def __init__(self, problem: BlockProblem, request: Request) -> None:
        library, self._dtype = handle_for(request.device), problem.dtype
        self._handle = handle = library.pointer
        self._offsets = [tensor.structure.starts * problem.dtype.itemsize for tensor in problem.table.tensors]
        self._executing, self._arrays, cleanup = threading.Lock(), list[np.ndarray](), ExitStack()
        when_dropped(self, cleanup.close)

        def owned(made: int, destroy: Callable[[int], None]) -> int:
            cleanup.callback(destroy, made)
            return made

        def describe(tensor: LabelledBlocks) -> tuple[int, int]:
            """Without strides cuTENSOR takes a block's first mode as its fastest, so the modes are reversed."""
            structure, sections = tensor.structure, tensor.structure.sections[::-1]
            descriptor = cutensor.create_block_sparse_tensor_descriptor(
                handle,
                len(sections),
                len(structure),
                self._address([*map(len, sections)], np.uint32),
                self._address([*chain(*sections)], np.int64),
                self._address(structure.coordinates[:, ::-1], np.int32),
                0,
                TYPE_CODES[problem.dtype],
            )
            modes = self._address([1 + problem.table.modes.index(mode) for mode in tensor.modes[::-1]], np.int32)
            return owned(descriptor, cutensor.destroy_block_sparse_tensor_descriptor), modes

        with library.planning:
            (a, b, d), same = map(describe, problem.table.tensors), cutensor.Operator.OP_IDENTITY
            compute = getattr(cutensor.ComputeDesc, f"COMPUTE_{8 * dtypes.real_part(problem.dtype).itemsize}F")()
            operation = cutensor.create_block_sparse_contraction(handle, *a, same, *b, same, *d, same, *d, compute)
            owned(operation, cutensor.destroy_operation_descriptor)
            if request.options.deterministic:
                attribute = cutensor.OperationDescriptorAttribute.BLOCKSPARSE_REPRODUCIBLE
                cutensor.operation_descriptor_set_attribute(handle, operation, attribute, self._address(1, np.int32), 4)
            preference = cutensor.create_plan_preference(handle, cutensor.Algo.DEFAULT, cutensor.JitMode.NONE)
            owned(preference, cutensor.destroy_plan_preference)
            worksize = cutensor.WorksizePreference.WORKSPACE_DEFAULT
            self.workspace_bytes: int = cutensor.estimate_workspace_size(handle, operation, preference, worksize)
            plan = cutensor.create_plan(handle, operation, preference, self.workspace_bytes)
            self._plan = owned(plan, cutensor.destroy_plan)

    def _address(self, values: Any, dtype: type) -> int:
        self._arrays.append(np.array(values, dtype, order="C"))
        return self._arrays[-1].ctypes.data

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        lists = [HostAddress.of(offsets + pointer) for offsets, pointer in zip(self._offsets, pointers, strict=True)]
        one, zero = scalar_addresses((1, 0), self._dtype)

        def launch() -> None:
            a, b, d = map(int, lists)
            try:
                with self._executing:
                    cutensor.block_sparse_contract(
                        self._handle, self._plan, one, a, b, zero, d, d, workspace, self.workspace_bytes, stream
                    )
            except cutensor.cuTENSORError as error:
                raise DeviceError(f"cuTENSOR failed to launch: {error}") from error

        return launch


@dataclass(frozen=True)
class _OutsideGraphs:
    """cuTENSOR reads its lists of blocks on the host, and does not promise that a graph can replay that."""

    library: Executable
    kernel: Executable
    workspace_bytes: int
    avoids_graphs = True

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        from tensorops.runtime.cuda.streams import is_capturing  # Only launching needs CuPy.

        plain, captured = (one.launcher(pointers, scalars, workspace, stream) for one in (self.library, self.kernel))
        return lambda: captured() if is_capturing(stream) else plain()
