"""Reading `optimize`, and turning what a path finder returns into a path of pairs."""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple, cast

from tensorops.base import limits
from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidPathError, InvalidTypeError, InvalidValueError
from tensorops.base.forking import import_module
from tensorops.paths.tree import Network, Path


class Finder(NamedChoice):
    """The path finders that `optimize` can name."""

    AUTO = "auto"
    AUTO_HQ = "auto-hq"
    GREEDY = "greedy"
    EAGER = "eager"
    OPPORTUNISTIC = "opportunistic"
    OPTIMAL = "optimal"
    DP = "dp"
    DYNAMIC_PROGRAMMING = "dynamic-programming"
    BRANCH_ALL = "branch-all"
    BRANCH_2 = "branch-2"
    BRANCH_1 = "branch-1"
    RANDOM_GREEDY = "random-greedy"
    RANDOM_GREEDY_128 = "random-greedy-128"
    INPUT_ORDER = "input-order"
    COTENGRA = "cotengra"
    CUTENSORNET = "cutensornet"


class Given(NamedTuple):
    """A path that the user supplied."""

    path: Path
    sliced: tuple[tuple[int, int], ...] = ()
    """Modes that must be sliced, each as an operand and its axis."""


Optimize = Finder | Given | Callable[..., Any]


def parse_optimize(optimize: Any, shapes: Sequence[tuple[int, ...]]) -> Optimize:
    """Read any form of `optimize` that NumPy, opt_einsum or cotengra takes."""
    if isinstance(optimize, Given):
        return optimize._replace(path=checked_path(optimize.path, len(shapes)))
    if hasattr(optimize, "sliced_inds"):
        return _from_tree(optimize, shapes)
    if optimize is None or isinstance(optimize, bool):
        return Finder.AUTO
    if "opt_einsum" in sys.modules and isinstance(optimize, import_module("opt_einsum").paths.PathOptimizer):
        return cast(Optimize, optimize)
    if isinstance(optimize, str):
        return _named(optimize)
    limits.check_nesting(optimize, "optimize")
    if isinstance(optimize, list | tuple) and optimize and isinstance(optimize[0], str):
        if optimize[0] == "einsum_path":
            return Given(checked_path(optimize[1:], len(shapes)))
        if len(optimize) == 2 and isinstance(optimize[1], Real):
            # Ignore the size limit. NumPy meets it by leaving the rest unoptimised, which we never do.
            return _named(optimize[0])
    return Given(checked_path(optimize, len(shapes)))


def _named(name: str) -> Optimize:
    """One of our finders, or a function that is registered with opt_einsum."""
    with suppress(ValueError):
        return Finder(name.lower())
    opt_einsum = import_module("opt_einsum")
    with suppress(KeyError):  # A registered name wins over a loose spelling of one of ours.
        return cast(Optimize, opt_einsum.paths.get_path_fn(name))
    with suppress(InvalidValueError):
        return Finder.parse(name, "optimize")
    import_module("cotengra")  # Importing cotengra registers its presets, whether or not a search has run.
    with suppress(KeyError):
        return cast(Optimize, opt_einsum.paths.get_path_fn(name))
    raise InvalidValueError(
        f"optimize={name!r} is not one of {Finder.listing()}, nor a name that is registered with opt_einsum"
    )


def _from_tree(tree: Any, shapes: Sequence[tuple[int, ...]]) -> Given:
    if list(map(len, tree.inputs)) != list(map(len, shapes)):
        raise InvalidPathError(
            f"the cotengra tree is for {len(tree.inputs)} operands with {sum(map(len, tree.inputs))} axes, "
            f"but these are {len(shapes)} with {sum(map(len, shapes))}"
        )
    axes = {label: (operand, axis) for operand, term in enumerate(tree.inputs) for axis, label in enumerate(term)}
    return Given(checked_path(tree.get_path(), len(shapes)), tuple(axes[label] for label in tree.sliced_inds))


def checked_path(steps: Iterable[Iterable[int]], operand_count: int) -> Path:
    try:
        path = tuple(tuple(map(operator.index, step)) for step in steps)
    except TypeError:
        raise InvalidTypeError(
            f"optimize={steps!r} is not a bool, one of {Finder.listing()}, a path, an optimizer or a tree"
        ) from None
    left = operand_count
    for number, step in enumerate(path):
        if not step or len(set(step)) < len(step) or not all(0 <= position < left for position in step):
            raise InvalidPathError(f"step {number} of the path is {step}, but it must pick among {left} operands")
        left -= len(step) - 1
    if left != 1:
        raise InvalidPathError(f"the path leaves {left} of {operand_count} operands, not one")
    return _pairwise(path, operand_count)


def input_order(count: int) -> Path:
    return ((0,),) if count == 1 else ((0, 1), *((0, left - 1) for left in range(count - 1, 1, -1)))


def input_order_from_both_ends(count: int) -> Path:
    """Contract from both ends towards the middle, so that the two halves can run side by side.

    The first half has an even number of operands, because bras and kets come in pairs.
    """
    first = count // 4 * 2
    forwards = ((0, 1), *((0, count - done) for done in range(2, first)))
    left = count - first
    backwards = ((left - 2, left - 1), *((n - 3, n - 1) for n in range(left, 2, -1)))
    return (*forwards, *backwards, (0, 1))


def ask(finder: Callable[..., Any], network: Network) -> Path:
    """The path that an opt_einsum optimizer finds."""
    symbol = import_module("opt_einsum").get_symbol
    inputs = [frozenset(map(symbol, term)) for term in network.terms]
    extents = {symbol(mode): network.extents[mode] for mode in network.uses()}
    try:
        no_limit = [] if hasattr(finder, "search") else [None]  # Some cotengra optimizers take no memory limit.
        found = finder(inputs, frozenset(map(symbol, network.output)), extents, *no_limit)
    except (ValueError, RuntimeError) as error:
        raise InvalidPathError(f"the path finder failed: {error}") from error
    return checked_path(found, len(inputs))


def _pairwise(path: Path, count: int) -> Path:
    """The same path in steps that each take two operands, or one."""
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
