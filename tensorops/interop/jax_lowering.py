"""A recipe as XLA's own operations, along the paths and the factorisation that we would take."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.options import Precision
from tensorops.compiler.constants import Constants
from tensorops.compiler.programs.extremes import compared_values
from tensorops.compiler.programs.nodes import modes_of
from tensorops.interop.jax_operators import applied, converted, rounded
from tensorops.ir.builder import ORDINARY, conjugations, has_positions
from tensorops.ir.computation import (
    BlockProduct,
    Computation,
    Cut,
    Einsum,
    Node,
    Operand,
    Padding,
    Reshape,
    Sum,
    Window,
)
from tensorops.scalar.formula import Apply, Formula, Load, Position, Reduce
from tensorops.scalar.operators import Binary, BinaryOperator
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ArrayType

_STAND_INS_FROM = 101
_MOST_AXES = 8
"""XLA compiles a product with more axes slowly, so neighbours are joined. With few, that could upset their sharding."""
_REDUCTIONS: dict[Any, Any] = {
    BinaryOperator.ADD: lambda x, axes: x.any(axes) if x.dtype == bool else x.sum(axes, x.dtype),
    BinaryOperator.MUL: lambda x, axes: x.all(axes) if x.dtype == bool else x.prod(axes, x.dtype),
    BinaryOperator.MAX: jnp.max,
    BinaryOperator.MIN: jnp.min,
    BinaryOperator.AND: jnp.all,
    BinaryOperator.OR: jnp.any,
    BinaryOperator.LOGADDEXP: jax.nn.logsumexp,
}


def run(recipe: Recipe, types: Sequence[ArrayType], numbers: Sequence[Any], *arrays: Any) -> list[Any]:
    """Under `jax.export`, an extent may be a symbol. The program is then made for a number that stands in for it."""
    extents = dict.fromkeys(extent for one in types for extent in one.shape)
    unused = (n for n in itertools.count(_STAND_INS_FROM) if n not in extents and n not in recipe.source.own_extents)
    stand_ins = {extent: next(unused) for extent in extents if type(extent) is not int}
    symbols = {number: symbol for symbol, number in stand_ins.items()}
    types = [one._replace(shape=tuple([stand_ins.get(n, n) for n in one.shape])) for one in types]
    spec, (computation, table, _) = recipe.spec(types, numbers), recipe.equations(types, numbers)
    if symbols and not all(_serves_any_extents(node, table.extents, symbols) for node in computation.nodes):
        raise InvalidValueError(
            "this needs fixed shapes in an export, as it has coordinates, gives an index, counts in 64 bits, "
            "or is the derivative of a product reduction"
        )
    lowering = _XlaNodes([symbols.get(n, n) for n in table.extents], recipe.source.options().precision, computation)
    scalars = [
        dtypes.scalar_as(x, one.value.dtype) for x, one in zip(recipe.varying(numbers), spec.scalars, strict=True)
    ]
    constants = recipe.source.constants_of(spec)
    given = {one.value.number: x for one, x in zip((*spec.scalars, *spec.arrays), (*scalars, *arrays), strict=True)}
    given |= {number: _values_of(constants, number) for number in constants.layouts} if constants else {}
    values = {x: jnp.reshape(given[x.number], lowering.shape_of(x.dimensions)) for x in computation.inputs}
    for node in computation.nodes:
        values[node.result] = lowering.node(node, [values[operand.value] for operand in node.operands])
    shapes = [[symbols.get(n, n) for n in one.layout.shape] for one in spec.returned]
    return [
        values[one.value].reshape(shape) if one.layout.nbytes else jnp.zeros(shape, one.value.dtype)
        for one, shape in zip(spec.returned, shapes, strict=True)
    ]


def _serves_any_extents(node: Node, extents: Sequence[int], symbols: Container[int]) -> bool:
    if isinstance(node, Window | Padding):
        cuts = [cut for cut in node.cuts if extents[cut.whole] in symbols]
        return all(cut.part is not None and extents[cut.part] == extents[cut.whole] for cut in cuts)
    dtype = node.result.dtype
    is_narrowed = dtype.kind in "iuV" and (dtype.names or jax.dtypes.canonicalize_dtype(dtype) != dtype)
    return not (has_positions(node) or (isinstance(node, Einsum) and node.reduced_modes and is_narrowed))


def _values_of(constants: Constants, number: int) -> np.ndarray:
    shape, strides, dtype, _, _, pending = constants.layouts[number]
    values = np.ndarray(shape, dtype, constants.on_host(number), 0, strides)
    values = values.conj() if "conj" in pending else values
    return -values if "neg" in pending else values


class _XlaNodes:
    def __init__(self, extents: Sequence[Any], precision: Precision, computation: Computation) -> None:
        self._extents = extents
        copies = [
            (node.operands[0], node.result) for node in computation.nodes if node.result in computation.output_set
        ]
        self._orders = {value: [modes.index(mode) for mode in output.dimensions] for (value, modes), output in copies}
        """For a value that is returned, the order of its axes there. JAX then picks the operands' order to suit it."""
        self._rounds = bool(compared_values(computation))
        """A term is computed again to be compared with the maximum, and must come out the same."""
        self._precision = "highest" if precision in (Precision.FULL, Precision.STRICT) else "default"

    def shape_of(self, modes: Sequence[int]) -> list[Any]:
        return [self._extents[mode] for mode in modes]

    def node(self, node: Node, arrays: Sequence[Any]) -> Any:
        kept, arrays = node.result.dimensions, list(map(rounded, arrays)) if self._rounds else arrays
        match node:
            case Window((whole,), cuts):
                index, modes = self._index(cuts, whole.modes, kept)
                return self._aligned(arrays[0][index], modes, kept)
            case Padding((part,), cuts):
                index, modes = self._index(cuts, kept, part.modes)
                zeros = jnp.zeros(self.shape_of(kept), node.result.dtype)
                return zeros.at[index].set(self._aligned(arrays[0], part.modes, modes))
            case BlockProduct():
                raise InvalidTypeError("JAX cannot transform a step on BlockTensors; use PyTorch tensors as their data")
            case Reshape((operand,), order):
                return self._aligned(arrays[0], operand.modes, order).reshape(self.shape_of(kept))
        assert isinstance(node, Einsum | Sum)
        is_product = isinstance(node, Einsum) and node.product and node.product._replace(factors=()) == ORDINARY
        if isinstance(node, Einsum) and is_product and node.reduced_modes and node.dtype.kind != "b":
            result = self._contraction(node, arrays)
        else:
            modes = modes_of(node)
            elements = [
                self._aligned(x, operand.modes, modes) for x, operand in zip(arrays, node.operands, strict=True)
            ]
            result = self._sum(node, elements) if isinstance(node, Sum) else self._formula(node, node.formula, elements)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, self.shape_of(kept)), _stored(result, node.result.dtype))

    def _contraction(self, node: Einsum, arrays: Sequence[Any]) -> Any:
        assert node.product is not None
        numbers, arguments = {mode: n for n, mode in enumerate(modes_of(node))}, list[Any]()
        for x, operand, is_conjugated in zip(arrays, node.operands, conjugations(node.product), strict=True):
            arguments += [_stored(x.conj() if is_conjugated else x, node.dtype), [numbers[m] for m in operand.modes]]
        output = self._orders.get(node.result) or list(range(len(node.result.dimensions)))
        wide = jax.dtypes.canonicalize_dtype(dtypes.arithmetic(node.dtype))
        if len(arrays) == 1 or not _is_matrix_product(node):  # XLA would add up such terms in the operands' own type.
            arguments[::2] = [x.astype(wide) for x in arguments[::2]]
        terms, modes = [*arguments[1::2], output], modes_of(node)
        shape = self.shape_of([modes[n] for n in output])
        if max(map(len, terms)) > _MOST_AXES:
            runs = _runs(terms)
            extents = {n: math.prod(self.shape_of([modes[m] for m in run])) for n, run in runs.items()}
            terms = [[n for n in term if n in runs] for term in terms]
            arguments[::2] = map(jnp.reshape, arguments[::2], [[extents[n] for n in term] for term in terms])
            arguments[1::2] = terms[:-1]
        result = jnp.einsum(*arguments, terms[-1], precision=self._precision, preferred_element_type=wide)
        return result.reshape(shape).transpose([output.index(axis) for axis in range(len(output))])

    def _sum(self, node: Sum, elements: Sequence[Any]) -> Any:
        terms = [
            x
            if term.coefficient == 1
            else -x
            if term.coefficient == -1
            else x * dtypes.scalar_as(term.coefficient, x.dtype)
            for term, x in zip(node.terms, [converted(x, node.dtype) for x in elements], strict=True)
        ]
        return functools.reduce(operator.add, map(rounded, terms) if self._rounds else terms)

    def _formula(self, node: Einsum, formula: Formula, elements: Sequence[Any]) -> Any:
        modes = modes_of(node)
        match formula:
            case Load(index, stated):
                return converted(elements[index], stated or node.dtype)
            case Position(steps, dtype):
                axes = self._indices(modes, dtype)
                return sum((steps[mode] * along for mode, along in zip(modes, axes, strict=True)), jnp.zeros((), dtype))
            case Reduce(action, (term,)):
                terms = self._formula(node, term, elements)
                terms = jax.tree.map(lambda x: jnp.broadcast_to(x, self.shape_of(modes)), terms)
                return _reduced(action, terms, len(node.result.dimensions), len(modes)) if node.reduced_modes else terms
        assert isinstance(formula, Apply)
        arguments = [self._formula(node, argument, elements) for argument in formula.arguments]
        if isinstance(formula.operator, Binary):
            return functools.reduce(functools.partial(applied, formula.operator, rounds=self._rounds), arguments)
        return applied(formula.operator, *arguments, rounds=self._rounds)

    def _aligned(self, array: Any, own: Sequence[int], modes: Sequence[int]) -> Any:
        """With an axis for each of the `modes`, of extent 1 for those that it lacks. A repeat takes a diagonal."""
        if isinstance(array, tuple):
            return tuple([self._aligned(part, own, modes) for part in array])
        present = [mode for mode in modes if mode in own]
        if len(present) < len(own):
            array, own = (
                array[self._index([Cut(n, 0, 1, m) for n, m in enumerate(own)], range(len(own)), present)[0]],
                present,
            )
        ordered = array.transpose([own.index(mode) for mode in present])
        return ordered.reshape([self._extents[mode] if mode in own else 1 for mode in modes])

    def _indices(self, modes: Sequence[int], dtype: Any = int) -> list[Any]:
        return [
            jax.lax.broadcasted_iota(jax.dtypes.canonicalize_dtype(dtype), self.shape_of(modes), axis)
            for axis in range(len(modes))
        ]

    def _index(self, cuts: Sequence[Cut], whole: Sequence[int], part: Sequence[int]) -> tuple[Any, Sequence[int]]:
        """What selects a part from the whole, and the modes of what it selects."""
        ordered = [next(cut for cut in cuts if cut.whole == mode) for mode in whole]
        modes = [cut.part for cut in ordered if cut.part is not None]
        if len(modes) > len(part):
            along = dict(zip(part, self._indices(part), strict=True))
            return tuple(x.start if x.part is None else x.start + x.step * along[x.part] for x in ordered), part
        return tuple(x.start if x.part is None else _slice(x, self._extents[x.part]) for x in ordered), modes


def _runs(terms: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """The longest runs of modes that follow each other in every term that has any of them, by their first modes."""
    uses = Counter(itertools.chain(*terms))
    pairs = Counter(pair for term in terms for pair in itertools.pairwise(term))
    following = {slow: fast for (slow, fast), count in pairs.items() if count == uses[slow] == uses[fast]}
    runs = {mode: [mode] for mode in uses.keys() - following.values()}
    for run in runs.values():
        while run[-1] in following:
            run.append(following[run[-1]])
    return runs


def _slice(cut: Cut, extent: Any) -> slice:
    stop = cut.start + cut.step * extent
    return slice(cut.start, None if cut.step < 0 and stop < 0 else stop, cut.step)


def _stored(x: Any, dtype: Any) -> Any:
    return (
        x
        if isinstance(x, tuple) or x.dtype == dtype
        else converted(x, dtype).astype(jax.dtypes.canonicalize_dtype(dtype))
    )


def _is_matrix_product(node: Einsum) -> bool:
    operands: Sequence[Operand] = node.operands
    is_diagonal = any(len(set(x.modes)) < len(x.modes) for x in operands)
    return not is_diagonal and all(mode in x.modes for mode in node.reduced_modes for x in operands)


def _reduced(action: Any, terms: Any, kept: int, rank: int) -> Any:
    """A function has no value to start from, so it joins one half of the terms with the other until one is left."""
    if action in _REDUCTIONS:
        return _REDUCTIONS[action](terms, tuple(range(kept, rank)))
    terms = jax.tree.map(lambda x: x.reshape(*x.shape[:kept], -1), terms)
    while (count := jax.tree.leaves(terms)[0].shape[-1]) != 1:
        if type(count) is not int:
            raise InvalidValueError("this reduction needs fixed extents in an export")
        half = count // 2
        first, second, last = (
            jax.tree.map(operator.itemgetter((..., slice(*ends))), terms)
            for ends in ((0, half), (half, 2 * half), (2 * half, count))
        )
        terms = jax.tree.map(lambda *x: jnp.concatenate(x, -1), applied(action, first, second), last)
    return jax.tree.map(lambda x: x[..., 0], terms)
