"""Writing any formula as a sequence of ufunc calls."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.engines.cpu import folds
from tensorops.engines.cpu.script import PRIVATE, Script, View, loop_seconds
from tensorops.engines.cpu_costs import LONGEST_PLAIN_SUM
from tensorops.scalar.evaluation import numpy_form
from tensorops.scalar.formula import Apply, Constant, Formula, Load, Parameter, Position, Reduce, Scale
from tensorops.scalar.function import Action
from tensorops.scalar.operators import BinaryOperator, Structural, UnnamedBinary


def evaluate(
    script: Script, node: Formula, into: View | None = None, known: Mapping[Formula, View] | None = None
) -> View:
    """Add the instructions that compute `node`, and return the view that will hold it.

    That may be `into`, if it has the right type. `known` holds the nodes that are already computed.
    """
    if known and node in known:
        return known[node]
    dtype = script.problem.dtype_of(node)
    into = into if into is not None and into.dtype == dtype else None
    match node:
        case Load(index, stated):
            return converted(script, script.tensor(index), working=stated)
        case Constant(value):
            return script.constant(value, dtype)
        case Parameter(word, stated):
            return converted(script, script.scalar(word)._replace(dtype=stated), working=stated)
        case Position(steps):
            counted = script.buffer([mode for mode, step in enumerate(steps) if step], dtype)
            script.emit(partial(_count, steps), [script.origin(node), counted], loop_seconds([counted], -1))
            return counted
        case Reduce(UnnamedBinary.ARGMAX | UnnamedBinary.ARGMIN, (Apply(Structural.PAIR, (term, Position() as at)),)):
            return _located(script, node.operator, evaluate(script, term), at, dtype)
        case Reduce(operator, (argument,)):
            return reduced(script, operator, evaluate(script, argument), script.problem.reduced_modes, into)
        case Scale(scalar, (argument,)):
            views = [script.scalar(scalar), evaluate(script, argument, known=known)]
            return _applied(script, BinaryOperator.MUL, views, dtype, into)
    assert isinstance(node, Apply)
    views = [evaluate(script, argument, known=known) for argument in node.arguments]
    return _applied(script, node.operator, views, dtype, into)


def _count(steps: Sequence[int], origin: np.ndarray, target: np.ndarray) -> None:
    coordinates: Sequence[np.ndarray] = np.indices(target.shape, sparse=True)
    target[...] = sum((coordinate * step for coordinate, step in zip(coordinates, steps, strict=True)), origin)


def _applied(script: Script, operator: Action, views: Sequence[View], dtype: DType, into: View | None) -> View:
    if into is None and not views:
        into = script.buffer((), dtype)
    if into is None:
        largest = max(views, key=lambda view: (view.size, view.slot == PRIVATE and view.dtype == dtype))
        modes = [*dict.fromkeys(mode for view in views for mode in view.modes if mode not in largest.modes)]
        in_place = len(views) == 2 and not modes and largest.slot == PRIVATE and largest.dtype == dtype
        into = largest if in_place else script.buffer(modes + largest.modes, dtype)
    script.apply(numpy_form(operator), views, into)
    return into


def converted(script: Script, view: View, order: Sequence[int] | None = None, working: DType | None = None) -> View:
    """Return an operand in the type of the arithmetic. Given an `order` of modes, always copy it into that order."""
    working = working or script.problem.dtype
    dtype = dtypes.arithmetic(working)
    if working != dtype and view.slot >= 0 and not dtypes.can_cast(view.dtype, working):
        view = _copied(script, view, view.modes, working)
    if order is None and view.dtype == dtype:
        return view
    return _copied(script, view, view.modes if order is None else order, dtype)


def _copied(script: Script, view: View, order: Sequence[int], dtype: DType) -> View:
    copy = script.buffer(order, dtype, source=view)
    script.copy(view, copy)
    return copy


def _located(script: Script, operator: Action, view: View, position: Position, dtype: DType) -> View:
    """Find the best value of the tile and its position, without making a pair of every element."""
    modes = script.problem.reduced_modes
    best, view = script.buffer([mode for mode in view.modes if mode not in modes], dtype), script.spread(view, modes)
    find = np.argmax if operator is UnnamedBinary.ARGMAX else np.argmin
    locate = partial(folds.locate, find, {mode: position.steps[mode] for mode in modes})
    script.emit(locate, [view, script.origin(position), best], loop_seconds([view], -1))
    return best


def reduced(script: Script, operator: Action, view: View, modes: Sequence[int], into: View | None) -> View:
    """Fold `view` over `modes`, counting each repeat of a broadcast element."""
    rest = [mode for mode in view.modes if mode not in modes]
    if into is None or into.size != view.grouped([rest]).size:
        into = script.buffer(rest, view.dtype)
    view = script.spread(view, modes)
    fastest = next((mode for mode in reversed(view.modes) if view.strides[mode]), modes[-1])
    # Along its fastest axis NumPy adds pairwise. Along others it adds one by one, which needs a wider total.
    in_turn = view.grouped([[mode for mode in modes if mode != fastest]]).size
    rounds = operator not in (BinaryOperator.MAX, BinaryOperator.MIN)
    single = view.dtype in (dtypes.FLOAT32, dtypes.COMPLEX64)
    dtype = accumulator_dtype(view.dtype) if single and rounds and in_turn > LONGEST_PLAIN_SUM else view.dtype
    script.emit(partial(folds.fold_for(operator), tuple(modes), dtype), [view, into], loop_seconds([view], fastest))
    return into


def accumulator_dtype(dtype: DType) -> DType:
    """Return a type with more digits, for the total of a long sum."""
    if not dtypes.is_inexact(dtype):
        return dtype
    return dtypes.promote(
        [dtype, dtypes.FLOAT64 if dtypes.real_part(dtype) == dtypes.FLOAT32 else np.dtype(np.longdouble)]
    )
