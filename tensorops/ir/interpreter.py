"""The meaning of a `Computation`, as plainly as NumPy can give it. Every pass must keep this meaning."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.ir.computation import BlockProduct, Computation, Cut, Einsum, Node, Padding, Reshape, Sum, Window
from tensorops.problem.blocks import BlockTable
from tensorops.scalar import formula as tree
from tensorops.scalar.evaluation import allocating_form
from tensorops.scalar.formula import Apply, Constant, Formula, Load, Parameter, Position, Reduce, Scale
from tensorops.scalar.operators import Binary


def interpret(computation: Computation, inputs: Sequence[Any], run: Callable[[Node, list[Any]], Any]) -> list[Any]:
    """The outputs, if `run(node, operands)` gives each node's result. The arrays may be of any library."""
    arrays = {value.number: array for value, array in zip(computation.inputs, inputs, strict=True)}
    for node in computation.nodes:
        arrays[node.result.number] = run(node, [arrays[operand.value.number] for operand in node.operands])
    return [arrays[value.number] for value in computation.outputs]


def run_with_numpy(extents: Sequence[int], scalars: Sequence[Any], node: Node, arrays: Sequence[Any]) -> np.ndarray:
    """One node. It holds an element for every point of the node's modes, so it suits only small computations."""
    shape = [extents[mode] for mode in node.result.dimensions]
    match node:
        case Einsum() | Sum():
            return _run_formula(extents, getattr(node, "scalars", ()) or scalars, node, arrays)
        case Window((whole,), cuts):
            return np.asarray(arrays[0][_part(cuts, whole.modes, node.result.dimensions, extents)])
        case Padding((part,), cuts):
            padded = np.zeros(shape, node.result.dtype)
            padded[_part(cuts, node.result.dimensions, part.modes, extents)] = arrays[0]
            return padded
        case Reshape((operand,), order):
            return arrays[0].transpose([operand.modes.index(mode) for mode in order]).reshape(shape)
        case BlockProduct(_, table):
            return _run_blocks(table, arrays).reshape(shape)
    return interpret(node.body, arrays, functools.partial(run_with_numpy, extents, scalars))[0]


def _run_blocks(table: BlockTable, arrays: Sequence[Any]) -> np.ndarray:
    result = np.zeros(table.result.structure.size, arrays[0].dtype)
    for extents, *blocks in zip(table.extents, *table.products, strict=True):
        points = np.indices(extents).reshape(len(extents), extents.prod())
        *places, target = (
            tensor.structure.starts[block] + tensor.strides(table.modes)[block] @ points
            for tensor, block in zip(table.tensors, blocks, strict=True)
        )
        factors = zip(arrays, places, table.conjugated, strict=True)
        np.add.at(result, target, np.prod([np.ravel(x.conj() if conj else x)[own] for x, own, conj in factors], 0))
    return result


def _part(cuts: Sequence[Cut], whole: Sequence[int], part: Sequence[int], extents: Sequence[int]) -> tuple[Any, ...]:
    """The index of each element of a part, along each axis of the whole."""
    along = dict(zip(part, np.indices([extents[mode] for mode in part], sparse=True), strict=True))
    indices = {cut.whole: cut.start + (0 if cut.part is None else cut.step * along[cut.part]) for cut in cuts}
    return tuple(indices[mode] for mode in whole)


def _run_formula(
    extents: Sequence[int], scalars: Sequence[Any], node: Einsum | Sum, arrays: Sequence[Any]
) -> np.ndarray:
    output, reduce = node.result.dimensions, tree.find_reduce(node.formula)
    lengths = {mode: extents[mode] for mode in output} | dict(reduce.extents if reduce else ())
    for operand, array in zip(node.operands, arrays, strict=True):
        lengths |= {mode: n for mode, n in zip(operand.modes, array.shape, strict=True) if lengths.get(mode, 1) == 1}
    coordinates = dict(zip(lengths, np.indices(tuple(lengths.values()), sparse=True), strict=True))
    elements = [
        array[tuple(coordinates[mode] * (n != 1) for mode, n in zip(operand.modes, array.shape, strict=True))]
        for operand, array in zip(node.operands, arrays, strict=True)
    ]
    result = evaluate(node.formula, elements, node.dtype, scalars, coordinates, kept=len(output))
    shape = [lengths[mode] for mode in output]
    result = np.broadcast_to(result, shape + [1] * (len(lengths) - len(output))).reshape(shape)
    return (result if node.result.dtype.kind in "cb" else result.real).astype(node.result.dtype)


@np.errstate(all="ignore")
def evaluate(
    formula: Formula,
    elements: Sequence[np.ndarray],
    dtype: DType,
    scalars: Sequence[Any],
    coordinates: dict[int, np.ndarray] | None = None,
    kept: int = 0,
) -> np.ndarray:
    """A formula on arrays that broadcast against each other. A `Reduce` folds the `coordinates` after the `kept`."""
    axes = coordinates or {}

    def value(node: Formula) -> np.ndarray:
        held = tree.node_dtype(node, dtype, dtypes.arithmetic(dtype))
        match node:
            case Load(index, stated):
                return np.asarray(elements[index]).astype(stated or dtype, copy=False).astype(held, copy=False)
            case Constant(number):
                return dtypes.number_as(number, held)
            case Parameter(word, stated):
                return np.array(scalars[word:], np.uint64).view(stated)[0].astype(held)
            case Position(steps):
                return np.asarray(sum(steps[mode] * along for mode, along in axes.items()), held)
            case Scale(position, (argument,), zero):
                if (scalar := scalars[position]) == 0:
                    return dtypes.number_as(zero, held)
                return value(argument) if scalar == 1 else np.asarray(value(argument) * np.array(scalar).astype(held))
            case Reduce(operator, (argument,)):
                shape = tuple(along.size for along in axes.values())
                terms = np.broadcast_to(value(argument), shape)
                parts = [terms[(..., *index)] for index in np.ndindex(shape[kept:])]
                total = functools.reduce(
                    allocating_form(operator, held), parts or [value(Constant(node.identity or 0))]
                )
                return np.asarray(total)[(..., *[None] * (len(shape) - kept))]
        assert isinstance(node, Apply)
        arguments, apply = list(map(value, node.arguments)), allocating_form(node.operator, held)
        wanted = node.operator.signature([argument.dtype for argument in arguments]).arguments
        if len(arguments) > 2 and (isinstance(node.operator, Binary) or len(wanted) == 2):
            return functools.reduce(apply, arguments)
        return apply(
            *(
                argument.astype(dtypes.arithmetic(own), copy=False)
                for argument, own in zip(arguments, wanted, strict=True)
            )
        )

    return value(formula)
