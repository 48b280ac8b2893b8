"""The order in which operands are contracted, as an opt_einsum linear path."""

import operator
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, cast

import opt_einsum

from tensorops.problem.choices import Choice
from tensorops.problem.errors import InvalidPathError, InvalidTypeError
from tensorops.problem.notation import Equation

Path = tuple[tuple[int, ...], ...]
"""Each step takes the operands at some positions out of the list, and appends their contraction."""


class Finder(Choice):
    AUTO = "auto"
    AUTO_HQ = "auto-hq"
    GREEDY = "greedy"
    OPTIMAL = "optimal"
    DP = "dp"
    BRANCH_ALL = "branch-all"
    BRANCH_2 = "branch-2"
    RANDOM_GREEDY = "random-greedy"


Optimize = Finder | Path | Callable[..., Any]


def parse_optimize(optimize: Any, operand_count: int) -> Optimize:
    """Read any form of `optimize` that NumPy or opt_einsum takes."""
    if optimize is None or isinstance(optimize, bool):
        return Finder.AUTO
    if isinstance(optimize, opt_einsum.paths.PathOptimizer):
        return cast(Optimize, optimize)
    if isinstance(optimize, str):
        return Finder.parse(optimize, "optimize")
    if isinstance(optimize, list | tuple) and optimize and isinstance(optimize[0], str):
        if optimize[0] == "einsum_path":
            return checked_path(optimize[1:], operand_count)
        if len(optimize) == 2 and isinstance(optimize[1], Real):
            # NumPy keeps to this size of intermediate by leaving the rest unoptimised, which we never do.
            return Finder.parse(optimize[0], "optimize")
    return checked_path(optimize, operand_count)


def checked_path(steps: Iterable[Iterable[int]], operand_count: int) -> Path:
    try:
        path = tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise InvalidTypeError(f"optimize={steps!r} is not a bool, one of {Finder.listing()}, or a path") from None
    left = operand_count
    for number, step in enumerate(path):
        if not step or len(set(step)) < len(step) or not all(0 <= position < left for position in step):
            raise InvalidPathError(f"step {number} of the path is {step}, but it must pick among {left} operands")
        left -= len(step) - 1
    if left != 1:
        raise InvalidPathError(f"the path leaves {left} of {operand_count} operands, not one")
    return path


def find_path(equation: Equation, optimize: Optimize) -> Path:
    """A path whose steps each take two operands, or one."""
    count = len(equation.inputs)
    if isinstance(optimize, tuple):
        return _pairwise(optimize, count)
    if count <= 2 or 0 in equation.extents:
        return _pairwise((tuple(range(count)),), count)
    finder = opt_einsum.paths.get_path_fn(optimize.value) if isinstance(optimize, Finder) else optimize
    symbol = opt_einsum.get_symbol
    inputs = [frozenset(map(symbol, term)) for term in equation.inputs]
    extents = {symbol(mode): extent for mode, extent in enumerate(equation.extents)}
    try:
        found = finder(inputs, frozenset(map(symbol, equation.output)), extents, None)
    except (ValueError, RuntimeError) as error:
        raise InvalidPathError(f"the path finder failed: {error}") from error
    return _pairwise(checked_path(found, count), count)


def _pairwise(path: Path, count: int) -> Path:
    pairs: list[tuple[int, ...]] = []
    for step in path:
        first, *rest = sorted(step, reverse=True)
        if not rest:
            pairs.append((first,))
        for position in rest:  # Highest first, so that the lower positions stay where they are.
            pairs.append((position, first))
            count -= 1
            first = count - 1
    return tuple(pairs) or ((0,),)
