"""The pass that splits into pairs the products that factoring does not take: long ones, and those of other algebras."""

from collections.abc import Callable

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidPathError
from tensorops.compiler.programs.factorisation import Choice, GivenChoices, StaleChoicesError
from tensorops.compiler.programs.polynomials import MOST_FACTORS, is_linear
from tensorops.ir.builder import Rewriter, conjugations
from tensorops.ir.computation import Computation, Einsum, Node, Operand
from tensorops.ir.modes import ModeTable
from tensorops.paths.optimize import checked_path
from tensorops.paths.tree import Network, Path, Tree

FindPath = Callable[[Network, DType], Path]


def network_of(node: Einsum, table: ModeTable) -> Network:
    terms = tuple(frozenset(operand.modes) for operand in node.operands)
    modes = frozenset[int]().union(*terms)
    return Network(terms, frozenset(node.result.dimensions), tuple(table.extents[: 1 + max(modes, default=-1)]))


def split_networks(
    computation: Computation, table: ModeTable, find_path: FindPath, given: GivenChoices | None
) -> tuple[Computation, list[Choice]]:
    """Also return the steps of the paths, one after another."""
    writer, choices = Rewriter(computation, table), list[Choice]()
    for node in computation.nodes:
        if not (isinstance(node, Einsum) and is_network(node)):
            writer.keep(node)
            continue
        path = _given_path(given, len(node.operands)) if given else find_path(network_of(node, table), node.dtype)
        choices += [(len(path),), *path]
        add_in_pairs(writer, node, path)
    return writer.finish(), choices


def is_network(node: Node) -> bool:
    is_product = isinstance(node, Einsum) and node.product is not None
    return is_product and len(node.operands) > (MOST_FACTORS if is_linear(node) else 2)


def add_in_pairs(writer: Rewriter, node: Einsum, path: Path) -> list[Operand]:
    """Define a product's result by the steps of a path. Return the intermediates."""
    assert node.product is not None
    tree, wide = Tree(network_of(node, writer.table), path), dtypes.arithmetic(node.dtype)
    factors = dict(enumerate(zip(map(writer.operand, node.operands), conjugations(node.product), strict=True)))
    for step in tree.steps:
        children = [factors[child] for child in tree.children[step]]
        stored = node.result.dtype if step == tree.root else wide
        factors[step] = writer.product(children, sorted(tree.modes[step]), wide, node.product, stored), False
    writer.define(node.result, factors[tree.root][0])
    return [factors[step][0] for step in tree.steps if step != tree.root]


def _given_path(given: GivenChoices, count: int) -> Path:
    try:
        return checked_path([given.take() for _ in range(sum(given.take()))], count)
    except InvalidPathError:
        raise StaleChoicesError from None
