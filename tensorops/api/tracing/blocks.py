"""Calls on block-sparse tensors in a trace. Each step is one node on the tensors' flat data."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.block_tensor import BlockTensor, checked_dtype, dtype_of
from tensorops.api.contraction import Contraction
from tensorops.api.functions import permute
from tensorops.api.permutation import Permutation
from tensorops.api.tracing.arrays import Symbolic
from tensorops.api.tracing.calls import checked_operation, for_the_operation, record_call
from tensorops.api.tracing.trace import ProgramTrace
from tensorops.api.tracing.tracer import TracedArray, traced_out
from tensorops.base.block_structure import BlockStructure
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, packed_layout
from tensorops.ir.notation import Subscripts, spell
from tensorops.paths.blocks import BlockStep, block_path, block_steps, size_class
from tensorops.paths.optimize import Finder
from tensorops.paths.tree import Path
from tensorops.plans.operation_spec import OperationSpec
from tensorops.problem.blocks import BlockTable, LabelledBlocks, dense_blocks
from tensorops.runtime.recording import traceable_among

Cuts = dict[int, tuple[int, ...]]
"""Each mode's sections."""

_SCALAR = BlockStructure.of((), [()])


class Like(NamedTuple):
    """Stands for an `out` that is no argument of the traced function. A scalar has no structure."""

    structure: BlockStructure | None
    ndim: int
    dtype: DType

    @classmethod
    def of(cls, tensor: Any) -> "Like":
        if isinstance(tensor, BlockTensor):
            return cls(tensor.structure, tensor.ndim, dtype_of(tensor.data))
        if getattr(tensor, "shape", None) != ():
            raise InvalidTypeError(f"out and c must be BlockTensors like the result, not {type(tensor).__name__}s")
        return cls(None, 0, dtype_of(tensor))


def flat(tensor: Any) -> Any:
    return tensor.data if isinstance(tensor, BlockTensor) else tensor


def move_blocks(tensor: BlockTensor, structure: BlockStructure, order: Sequence[int]) -> BlockTensor:
    """Copy the blocks into another structure, whose modes are the tensor's in this order."""
    data, source = tensor.data, LabelledBlocks(tuple(range(tensor.ndim)), tensor.structure)
    table = BlockTable((source,), (False,), LabelledBlocks(tuple(order), structure))
    return BlockTensor.from_flat(structure, data._new(data._trace.block_product(table, [data._array])))


class BlockCall(NamedTuple):
    """The tensors and the scalars of a call. Without C, `beta` is ignored."""

    operands: tuple[Any, ...]
    alpha: Any = 1
    beta: Any = 0
    c: Any = None
    out: Any = None
    """In a trace, a traced tensor or a `Like`."""

    @property
    def is_scaled(self) -> bool:
        return self.c is not None or type(self.alpha) is not int or self.alpha != 1

    def tracer(self) -> Any:
        return traceable_among(*map(flat, (*self.operands, *self[1:])))


class BlockExpression:
    """Records the calls of one expression and its keywords. It is the function that a program traces."""

    paths: BoundedCache[Path] | None = None
    """Those of earlier calls, by size class. An operation has none, as its plan file must not depend on others."""
    specs: BoundedCache[OperationSpec] | None = None
    """The dense operations that checked earlier calls."""

    __signature__ = inspect.signature(lambda operands, *others: None)
    """That of a call. Each trace asks for it, and it is slow to work out."""

    def __init__(self, kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any]) -> None:
        self.__name__, self._kind, self._expression, self._keywords = spell(expression), kind, expression, keywords

    def __call__(self, operands: tuple[Any, ...], *others: Any) -> Any:
        call = BlockCall(operands, *others)
        tracer, out = call.tracer(), call.out
        trace, arrays = tracer._trace, [tracer._as_array(flat(x)) for x in operands]
        addend = None if call.c is None else Like.of(call.c)
        target = out if out is None or isinstance(out, Like) else Like.of(out)
        spec = self._dense_spec(trace, operands, arrays, addend, target)
        steps = self._steps(spec, _labelled(spec.equation, operands, arrays), trace.options.deterministic)
        structure = _structure_of_result(steps[-1].table.result.structure, addend, target)
        total = _total(trace, steps, [_flat_as(trace, x, spec.typed.dtype) for x in arrays], structure)

        dtype = checked_dtype(spec.typed.result_dtype)
        scalars = [tracer._read(x) if isinstance(x, TracedArray) else x for x in (call.alpha, call.beta)]
        if operator := self._operator(total.dtype):
            total = record_call(
                trace, Permutation, "i->i", [total], scalars[:1], None, None, operator | {"dtype": dtype}
            )
        elif call.is_scaled:
            c = addend and _widened(trace, tracer._as_array(flat(call.c)), addend.structure, structure)
            total = record_call(
                trace, Contraction, "i->i", [total], scalars[: 2 if c else 1], c, None, {"dtype": dtype}
            )
        total = trace.astype(total, dtype)

        if out is not None and out is not target:
            traced_out(flat(out))._assigned(trace.reshaped(total, flat(out).shape))
            return out
        if spec.equation.output or (target and target.structure is not None):
            return BlockTensor.from_flat(structure, tracer._new(total))
        return tracer._new(trace.reshaped(total, ()))

    def _dense_spec(
        self, trace: ProgramTrace, operands: Sequence[Any], arrays: Sequence[Symbolic], c: Like | None, out: Like | None
    ) -> OperationSpec:
        """The dense operation checks and types the call. With every extent 1, the dense form may have any size."""
        if self._keywords.get("semiring") is not None:
            raise InvalidTypeError("a semiring does not take a BlockTensor, whose absent blocks are ordinary zeros")
        ranks = [len((x if isinstance(x, BlockTensor) else own).shape) for x, own in zip(operands, arrays, strict=True)]
        layouts = [packed_layout((1,) * rank, own.dtype, HOST) for rank, own in zip(ranks, arrays, strict=True)]
        layouts += [packed_layout((1,) * one.ndim, one.dtype, HOST) for one in (c, out) if one]
        keywords = for_the_operation(trace.options, self._keywords)
        call = tuple(layouts), len(operands), out is not None
        if self.specs is None or (spec := self.specs.get((call, trace.options, trace.sums_ellipsis))) is None:
            spec = checked_operation(trace, self._kind, self._expression, *call, keywords)._spec
            spec = spec if self.specs is None else self.specs.add((call, trace.options, trace.sums_ellipsis), spec)
        checked_dtype(spec.typed.dtype)
        return spec

    def _steps(self, spec: OperationSpec, operands: Sequence[LabelledBlocks], deterministic: bool) -> list[BlockStep]:
        output, key, paths = tuple(spec.equation.output), size_class(operands), None if deterministic else self.paths
        if paths is None or (path := paths.get(key)) is None:
            path = block_path(operands, output, spec.optimize or Finder.AUTO)
            path = path if paths is None else paths.add(key, path)
        conjugated = spec.parameters.get("conj", ()) if spec.typed.dtype.kind == "c" else ()
        return block_steps(operands, [n in conjugated for n in range(len(operands))], output, path)

    def _operator(self, dtype: DType) -> dict[str, Any]:
        """A permutation's operator as a keyword, if it has one."""
        if (operator := self._keywords.get("op_a")) is None:
            return {}
        with np.errstate(all="ignore"):
            if permute("i->i", np.zeros(1, dtype), op_a=operator, device=HOST, engine="cpu")[0] != 0:
                raise InvalidTypeError(f"op_a={operator!r} does not keep zero, so it would fill the absent blocks")
        return {"op_a": operator}


def _flat_as(trace: ProgramTrace, array: Symbolic, dtype: DType) -> Symbolic:
    array = array if array.dtype == dtype else trace.astype(array, dtype)
    return array if len(array.shape) == 1 else trace.reshaped(array, (math.prod(array.shape),))


def _total(
    trace: ProgramTrace, steps: Sequence[BlockStep], arrays: Sequence[Symbolic], structure: BlockStructure
) -> Symbolic:
    """Add the steps' nodes, on these flat `arrays`. The last one writes this `structure`."""
    values, (last, sources) = list(arrays), steps[-1]
    if structure != last.result.structure:
        last = replace(last, result=last.result._replace(structure=structure))
    if not last.points:
        return reduce(partial(trace.elementwise, np.add), [_zeros_from(trace, x, structure.size) for x in values])
    for table, own in (*steps[:-1], (last, sources)):
        values.append(trace.block_product(table, [values[source] for source in own]))
    return values[-1]


def _cuts_of(equation: Equation, operands: Sequence[Any], arrays: Sequence[Symbolic]) -> Cuts:
    """A mode that only dense operands have is one section."""
    cuts, first = Cuts(), dict[int, int]()
    for position, (operand, term) in enumerate(zip(operands, equation.inputs, strict=True)):
        for mode, own in zip(term, operand.sections, strict=True) if isinstance(operand, BlockTensor) else ():
            first.setdefault(mode, position)
            if cuts.setdefault(mode, own) != own:
                raise InvalidValueError(
                    f"label {equation.labels[mode]!r} is cut into {list(cuts[mode])} in operand {first[mode]}, "
                    f"but into {list(own)} in operand {position}"
                )
    for operand, array, term in zip(operands, arrays, equation.inputs, strict=False):
        for mode, extent in () if isinstance(operand, BlockTensor) else zip(term, array.shape, strict=True):
            if mode not in first and cuts.get(mode, (1,)) == (1,):
                cuts[mode] = (extent,)
    return cuts


def _labelled(equation: Equation, operands: Sequence[Any], arrays: Sequence[Symbolic]) -> list[LabelledBlocks]:
    """A dense operand is cut where it lies, and loses the axes along which it broadcasts."""
    cuts, terms = _cuts_of(equation, operands, arrays), list(map(tuple, equation.inputs))
    found = {n: LabelledBlocks(terms[n], x.structure) for n, x in enumerate(operands) if isinstance(x, BlockTensor)}
    sparse = list(found.values())
    for position in sorted(set(range(len(operands))) - set(found)):
        modes = []
        for axis, (mode, extent) in enumerate(zip(terms[position], arrays[position].shape, strict=True)):
            if extent == sum(cuts[mode]):
                modes.append(mode)
            elif extent != 1:
                raise InvalidValueError(
                    f"axis {axis} of operand {position} has extent {extent}, but its sections are {list(cuts[mode])}"
                )
        found[position] = dense_blocks(tuple(modes), cuts, sparse)
    return [found[position] for position in range(len(operands))]


def _structure_of_result(reached: BlockStructure, c: Like | None, out: Like | None) -> BlockStructure:
    """The blocks that the products reach and those of C, or else those of `out`. A scalar always has its one block."""
    given = {name: _SCALAR if x.structure is None else x.structure for name, x in (("c", c), ("out", out)) if x}
    for name, structure in given.items():
        if structure.sections != reached.sections:
            raise InvalidValueError(
                f"{name} has the sections {structure.sections}, but the result has {reached.sections}"
            )
    needed = reached | given.get("c", reached)
    if out is None:
        return needed if needed.sections else _SCALAR
    if len(lacking := needed.coordinates[(given["out"].find(needed.coordinates) < 0) & (needed.sizes > 0)]):
        raise InvalidValueError(f"out lacks block {tuple(lacking[0].tolist())}, which the result has")
    return given["out"]


def _zeros_from(trace: ProgramTrace, array: Symbolic, size: int) -> Symbolic:
    """Zeros that depend on the array, so that it gets a gradient of zero and not none. The two blocks never meet."""
    source, result = (LabelledBlocks((0,), BlockStructure.of([(*array.shape, size)], [(n,)])) for n in (0, 1))
    return trace.block_product(BlockTable((source,), (False,), result), [array])


def _widened(trace: ProgramTrace, array: Symbolic, own: BlockStructure | None, structure: BlockStructure) -> Symbolic:
    if own is None or own == structure:
        return trace.reshaped(array, (structure.size,))
    modes = tuple(range(len(own.sections)))
    return trace.block_product(
        BlockTable((LabelledBlocks(modes, own),), (False,), LabelledBlocks(modes, structure)), [array]
    )
