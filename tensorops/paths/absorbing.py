"""Absorbing small tensors into their neighbours, which leaves fewer to search."""

import itertools
from collections import deque
from typing import NamedTuple

from tensorops.paths.tree import Network, Path, linear_path, volume

_MOST_NEIGHBOURS_A_MODE = 32


class Rest(NamedTuple):
    """What is left of a network after the first steps of a path."""

    first_steps: Path
    network: Network
    operands: frozenset[int]
    """The tensors that are still the caller's. One with a mode of its own is not, as that mode is summed first."""

    @classmethod
    def whole(cls, network: Network) -> "Rest":
        shared = network.holders().keys()
        return cls((), network, frozenset(n for n, term in enumerate(network.terms) if term <= shared))


def absorbed(network: Network, most_points: float) -> Rest:
    """Take the steps of at most `most_points` multiply-adds that make no tensor larger than their larger factor."""
    count, extents, pairs = len(network.terms), network.extents, list[tuple[int, int]]()
    holders = {mode: dict.fromkeys(own) for mode, own in network.holders().items()}
    terms = {position: frozenset(holders.keys() & term) for position, term in enumerate(network.terms)}
    waiting = deque(terms)  # Taking turns keeps the trees shallow.
    while waiting and len(terms) > 2:
        if (own := terms.get(tensor := waiting.popleft())) is None:
            continue
        near = (itertools.islice(holders[mode], _MOST_NEIGHBOURS_A_MODE) for mode in sorted(own))
        for other in dict.fromkeys(itertools.chain(*near) if own else itertools.islice(terms, 2)):
            if other == tensor or volume(spanned := own | terms[other], extents) > most_points:
                continue
            result = spanned - {mode for mode in (own & terms[other]) - network.output if len(holders[mode]) == 2}
            if volume(result, extents) <= max(volume(own, extents), volume(terms[other], extents)):
                pairs.append((tensor, other))
                for factor in pairs[-1]:
                    for mode in terms.pop(factor):
                        del holders[mode][factor]
                waiting.append(count + len(pairs) - 1)
                terms[waiting[-1]] = result
                for mode in result:
                    holders[mode][waiting[-1]] = None
                break
    rest = Network(tuple(terms.values()), network.output, extents)
    given = Rest.whole(network).operands
    return Rest(linear_path(pairs, count), rest, frozenset(n for n, tensor in enumerate(terms) if tensor in given))
