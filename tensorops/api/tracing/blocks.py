"""Calls on block-sparse tensors in a trace. Each step is one node on the tensors' flat data."""

import math
from collections.abc import Mapping, Sequence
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
from tensorops.base import limits
from tensorops.base.block_structure import BlockStructure
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, packed_layout
from tensorops.ir.notation import Subscripts
from tensorops.paths.blocks import block_steps, size_class
from tensorops.paths.optimize import Given
from tensorops.paths.tree import Path
from tensorops.problem.blocks import BlockTable, LabelledBlocks
from tensorops.scalar.operators import UnaryOperator

Cuts = dict[int, tuple[int, ...]]
"""Each mode's sections."""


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


def record_move(tensor: BlockTensor, structure: BlockStructure, order: Sequence[int]) -> BlockTensor:
    """Copy the blocks into another structure, whose modes are the tensor's in this order."""
    data, source = tensor.data, LabelledBlocks(tuple(range(tensor.ndim)), tensor.structure)
    table = BlockTable((source,), (False,), LabelledBlocks(tuple(order), structure))
    return BlockTensor.from_flat(structure, data._new(data._trace.block_product(table, [data._array])))


def record_blocks(
    tracer: TracedArray,
    kind: Any,
    expression: str | Subscripts,
    keywords: Mapping[str, Any],
    inputs: Sequence[Any],
    scalars: Sequence[Any],
    out: Any,
    paths: BoundedCache[Path] | None = None,
) -> Any:
    """The last of the `inputs` is C if there are two `scalars`. `out` is a traced tensor, a `Like`, or None.

    `paths` holds those of earlier calls of the same expression, by size class.
    """
    trace, count = tracer._trace, len(inputs) + 1 - len(scalars)
    keywords, arrays = for_the_operation(trace.options, keywords), [tracer._as_array(flat(x)) for x in inputs]
    if keywords.get("semiring") is not None:
        raise InvalidTypeError("a semiring does not take a BlockTensor, whose absent blocks are ordinary zeros")
    addends = list(map(Like.of, inputs[count:]))
    target = out if out is None or isinstance(out, Like) else Like.of(out)
    # The dense operation checks and types the call. With every extent 1, the dense form may have any size.
    kinds = [
        (x.ndim if isinstance(x, BlockTensor) else len(own.shape), own.dtype)
        for x, own in zip(inputs, arrays, strict=True)
    ]
    kinds += [target[1:]] if target else []
    layouts = tuple([packed_layout((1,) * ndim, dtype, HOST) for ndim, dtype in kinds])
    spec = checked_operation(trace, kind, expression, layouts, count, bool(target), keywords)._spec
    equation, dtype = spec.equation, checked_dtype(spec.typed.dtype)

    cuts = _cuts_of(equation, inputs[:count], arrays)
    operands = [
        _operand(x, own, term, cuts, n)
        for n, (x, own, term) in enumerate(zip(inputs, arrays, equation.inputs, strict=False))
    ]
    values = [trace.astype(trace.reshaped(x, (math.prod(x.shape),)), dtype) for x in arrays[:count]]
    conjugated = spec.parameters.get("conj", ()) if dtype.kind == "c" else ()
    path = spec.optimize.path if isinstance(spec.optimize, Given) and count > 1 else None
    paths = None if path or trace.options.deterministic else paths
    path = path if paths is None else paths.get(size_class(operands))
    steps, path = block_steps(operands, [n in conjugated for n in range(count)], tuple(equation.output), path)
    if paths is not None:
        paths.add(size_class(operands), path)
    last = steps[-1].table
    structure = _structure_of_result(last.result.structure, addends, target)
    if structure != last.result.structure:
        steps[-1] = steps[-1]._replace(
            table=BlockTable(last.factors, last.conjugated, last.result._replace(structure=structure))
        )
    if steps[-1].table.points:
        for table, sources in steps:
            values.append(trace.block_product(table, [values[source] for source in sources]))
    else:
        values.append(
            reduce(partial(trace.elementwise, np.add), [_zeros_from(trace, x, structure.size) for x in values])
        )

    addend = _widened(trace, arrays[-1], addends[0].structure, structure) if addends else None
    numbers = [tracer._read(x) if isinstance(x, TracedArray) else x for x in scalars]
    result = _finished(trace, values[-1], numbers, addend, checked_dtype(spec.typed.result_dtype), keywords.get("op_a"))
    if out is not None and not isinstance(out, Like):
        traced_out(flat(out))._assigned(trace.reshaped(result, flat(out).shape))
        return out
    if equation.output or (target and target.structure is not None):
        return BlockTensor.from_flat(structure, tracer._new(result))
    return tracer._new(trace.reshaped(result, ()))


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
    for mode in equation.output:
        if mode not in cuts:
            raise InvalidValueError(f"no operand has the label {equation.labels[mode]!r}, so it has no sections")
    return cuts


def _operand(tensor: Any, array: Symbolic, term: Sequence[int], cuts: Cuts, position: int) -> LabelledBlocks:
    """A dense operand is cut where it lies, and loses the axes along which it broadcasts."""
    if isinstance(tensor, BlockTensor):
        return LabelledBlocks(tuple(term), tensor.structure)
    modes = []
    for axis, (mode, extent) in enumerate(zip(term, array.shape, strict=True)):
        if extent == sum(cuts[mode]):
            modes.append(mode)
        elif extent != 1:
            raise InvalidValueError(
                f"axis {axis} of operand {position} has extent {extent}, but its label is cut into {list(cuts[mode])}"
            )
    limits.BLOCKS.check(math.prod(len(cuts[mode]) for mode in modes), f"operand {position}, cut as the others are,")
    return LabelledBlocks(tuple(modes), BlockStructure.dense(tuple([cuts[mode] for mode in modes])))


def _structure_of_result(reached: BlockStructure, addends: Sequence[Like], out: Like | None) -> BlockStructure:
    """The blocks that the products reach and those of C, or else those of `out`. A scalar always has its one block."""
    whole = BlockStructure.of((), [()])
    own = [whole if one.structure is None else one.structure for one in (*addends, *([out] if out else []))]
    for name, structure in zip(["c"] * len(addends) + ["out"], own, strict=False):
        if structure.sections != reached.sections:
            raise InvalidValueError(
                f"{name} has the sections {structure.sections}, but the result has {reached.sections}"
            )
    needed = reached | own[0] if addends else reached
    if out is None:
        return needed if needed.sections else whole
    if len(lacking := needed.coordinates[(own[-1].find(needed.coordinates) < 0) & (needed.sizes > 0)]):
        raise InvalidValueError(f"out lacks block {tuple(lacking[0].tolist())}, which the result has")
    return own[-1]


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


def _finished(
    trace: ProgramTrace, total: Symbolic, scalars: Sequence[Any], addend: Symbolic | None, dtype: DType, operator: Any
) -> Symbolic:
    """Apply the scalars, and a permutation's operator, to the flat data."""
    if operator not in (None, UnaryOperator.IDENTITY):
        with np.errstate(all="ignore"):
            at_zero = permute("i->i", np.zeros(1, total.dtype), op_a=operator, device=HOST)[0]
        if at_zero != 0:
            raise InvalidTypeError(f"op_a={operator!r} does not keep zero, so it would fill the absent blocks")
        return record_call(trace, Permutation, "i->i", [total], scalars, None, None, {"op_a": operator, "dtype": dtype})
    if addend is None and type(scalars[0]) is int and scalars[0] == 1:
        return trace.astype(total, dtype)
    return record_call(trace, Contraction, "i->i", [total], scalars, addend, None, {"dtype": dtype})
