"""The quickest path of a small network, found by trying every way to split every subset of its operands."""

import math

from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Network, Path

MOST_OPERANDS = 7
"""The work triples with each operand, and takes about a millisecond for this many."""


def quickest_path(network: Network, cost_model: PathCostModel) -> Path:
    """Subsets of the operands are bit masks here. Memory is ignored."""
    count, extents = len(network.terms), network.extents
    everything = (1 << count) - 1
    # Modes that the same tensors hold act as one. The result counts as a tensor that is in no subset.
    holders: dict[int, int] = {}
    for position, term in enumerate((*network.terms, network.output)):
        for mode in term:
            holders[mode] = holders.get(mode, 0) | 1 << position
    bundles: dict[int, float] = {}
    for mode, mask in holders.items():
        bundles[mask] = bundles.get(mask, 1.0) * extents[mode]
    sizes, closed = [1.0] * (everything + 1), [1.0] * (everything + 1)
    for mask, extent in bundles.items():
        for subset in range(1, everything + 1):
            if mask & subset:
                (sizes if mask & ~subset else closed)[subset] *= extent

    best, splits = [0.0] * (everything + 1), [0] * (everything + 1)
    for subset in range(3, everything + 1):
        if rest := subset & (subset - 1):  # The lowest operand always goes left, so no split is tried twice.
            best[subset], right = math.inf, rest
            while right:
                left = subset ^ right
                if (seconds := best[left] + best[right]) < best[subset]:
                    points = sizes[subset] * closed[subset] / closed[left] / closed[right]
                    seconds += cost_model.step_work((sizes[left], sizes[right], sizes[subset]), points)
                    if seconds < best[subset]:
                        best[subset], splits[subset] = seconds, right
                right = (right - 1) & rest
            splits[subset] = splits[subset] or rest  # Sizes beyond a float's range compare with nothing.

    pool, path = [1 << position for position in range(count)], list[tuple[int, ...]]()

    def contract(subset: int) -> None:
        if right := splits[subset]:
            contract(subset ^ right)
            contract(right)
            path.append((pool.index(subset ^ right), pool.index(right)))
            pool[:] = [*(other for other in pool if not other & subset), subset]

    contract(everything)
    return tuple(path)
