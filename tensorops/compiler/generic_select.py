"""Lowering and selecting for a generic plan, whose extents are bound late.

They are one pass here, since the order of an intermediate's modes and the packing copies depend on the decisions. It
takes the nodes in turn, and looks one node ahead. For each, it stops searching once what is left to gain is less than
the search would cost.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.engines.decision import DeclinedError
from tensorops.engines.generic.offers import GenericEngine, Offer
from tensorops.ir.computation import Computation, Einsum
from tensorops.problem.generic import GenericProblem, GenericTensor, Sizes, spelled
from tensorops.runtime.device import Rates
from tensorops.scalar.formula import Scale, as_product
from tensorops.scalar.operators import UnaryOperator

_SMALLEST_GAIN_SECONDS = 8e-6
"""Weighing one more option takes a few times this long, and a plan is expected to serve several calls."""
_ENCLOSED_SUM_PENALTY = 0.15
"""If the next step's summed modes lie between others, it is a batch of smaller products. This is in copies."""
_PACKINGS = sorted(itertools.product((False, True), repeat=3), key=sum)[1:]


class GenericNode(NamedTuple):
    """A node of a computation, in the terms of `GenericProblem`. Arguments are numbered by their place in a call."""

    factors: tuple[tuple[int, bool], ...]
    """Each as a number, and whether it is conjugated."""
    addend: int | None
    result: int
    modes: str
    result_dtype: DType
    dtype: DType
    takes_scalars: bool
    rounds_products: bool


def generic_nodes(computation: Computation) -> list[GenericNode]:
    """Every node must be an ordinary product of one or two factors."""
    places = {value.number: place for place, value in enumerate(computation.arguments)}
    nodes = []
    for node in computation.nodes:
        assert isinstance(node, Einsum)
        scaled = as_product(node.formula)
        product = scaled or as_product(Scale(0, (node.formula,)))
        assert product is not None
        read, result = [places[operand.value.number] for operand in node.operands], node.result
        factors = tuple((read[operand], operator is UnaryOperator.CONJ) for operand, operator in product.factors)
        addend, place = product.addend and read[product.addend.operand], places.setdefault(result.number, len(places))
        flags = bool(scaled), computation.rounds_products
        nodes.append(GenericNode(factors, addend, place, spelled(result.dimensions), result.dtype, node.dtype, *flags))
    return nodes


class _Option(NamedTuple):
    seconds: float
    offers: list[Offer]


def select_generic(
    nodes: Sequence[GenericNode],
    arguments: Sequence[GenericTensor],
    sizes: Sizes,
    engine: GenericEngine,
    rates: Rates,
    ranks: Mapping[int, int] | None = None,
) -> list[Offer]:
    """Return the steps, chosen for these `sizes`, or raise DeclinedError.

    With `ranks`, every option is weighed, and a node whose position is listed takes the option of that rank.
    """
    return _GenericSelector(nodes, arguments, sizes, engine, rates, ranks).select()


class _GenericSelector:
    def __init__(
        self,
        nodes: Sequence[GenericNode],
        arguments: Sequence[GenericTensor],
        sizes: Sizes,
        engine: GenericEngine,
        rates: Rates,
        ranks: Mapping[int, int] | None,
    ) -> None:
        self._nodes, self._sizes, self._engine, self._rates, self._ranks = nodes, sizes, engine, rates, ranks
        self._tensors = dict(enumerate(arguments))
        self._numbers = itertools.count(len(arguments) + len(nodes))
        self._readers: dict[int, list[GenericNode]] = {}
        self._modes = {node.result: node.modes for node in nodes} | {x.number: x.modes for x in arguments}
        for node in nodes[1:]:
            for number, _ in node.factors:
                self._readers.setdefault(number, []).append(node)

    def select(self) -> list[Offer]:
        offers: list[Offer] = []
        for position, node in enumerate(self._nodes):
            factors, dtype = [self._factor(*factor) for factor in node.factors], node.dtype
            for side, factor in enumerate(factors if len(factors) > 1 else ()):
                needed = self._modes[node.result] + factors[1 - side].modes
                if (modes := _among(factor.modes, needed)) != factor.modes:  # These are summed in a step of their own.
                    dtype = dtypes.arithmetic(dtype)
                    factors[side] = self._temporary(modes, dtype)
                    offers += self._choose([(GenericProblem((factor,), factors[side], dtype), 0)], 0)
            addend = None if node.addend is None else self._tensors[node.addend]
            problems = [
                (GenericProblem(tuple(factors), output, dtype, node.takes_scalars, addend), penalty)
                for output, penalty in self._outputs(node, factors)
            ]
            offers += self._choose(problems, self._ranks.get(position, 0) if self._ranks else 0)
            self._tensors[node.result] = offers[-1].problem.output
        return offers

    def _factor(self, number: int, conjugates: bool) -> GenericTensor:
        tensor = self._tensors[number]
        return tensor._replace(conjugated=not tensor.conjugated) if conjugates and tensor.dtype.kind == "c" else tensor

    def _temporary(self, modes: str, dtype: DType) -> GenericTensor:
        return GenericTensor(next(self._numbers), modes, modes, dtype)

    def _copy_seconds(self, modes: str, dtype: DType) -> float:
        return self._engine.call_seconds + 2 * self._sizes[modes] * dtype.itemsize / self._rates.bytes_per_second

    # The order of an intermediate's modes

    def _outputs(self, node: GenericNode, factors: Sequence[GenericTensor]) -> list[tuple[GenericTensor, float]]:
        """The layouts that the node's result may take, each with what it costs the nodes that read it."""
        if node.result in self._tensors:
            return [(self._tensors[node.result], 0.0)]
        readers, copy = self._readers[node.result], self._copy_seconds(node.modes, node.result_dtype)
        summed = [_without(node.modes, self._modes[reader.result]) for reader in readers]
        shared = [self._modes[n] for reader in readers for n, _ in reader.factors if n != node.result]
        batch = _without(_among(node.modes, "".join(shared)), "".join(summed))

        def penalty(order: str) -> float:
            copies = float(order[-1:] in batch and bool(order))
            for modes in summed:
                run = _among(order, modes)
                is_enclosed = not (order.startswith(run) or order.endswith(run))
                copies += 1 if run not in order else _ENCLOSED_SUM_PENALTY * is_enclosed
            return copies * copy

        large, *small = sorted([factor.modes for factor in factors], key=self._sizes.__getitem__, reverse=True)
        penalties = {order: penalty(order) for order in _orders(node.modes, large, "".join(small), summed[0])}
        ranked = sorted(penalties, key=penalties.__getitem__)
        return [(GenericTensor(node.result, order, order, node.result_dtype), penalties[order]) for order in ranked]

    # Decisions, and the copies around them

    def _choose(self, problems: Sequence[tuple[GenericProblem, float]], rank: int) -> list[Offer]:
        """Choose among forms of one problem that differ in their output, each with a penalty."""
        options: list[_Option] = []
        floor = self._engine.call_seconds + floor_seconds(problems[0][0], self._sizes, self._rates)
        threshold = math.inf
        """An option is weighed only if what it must pay beyond the floor is less than this."""

        def weigh(problem: GenericProblem, before: list[Offer], after: list[Offer], penalty: float) -> None:
            nonlocal threshold
            for offer in self._engine.offers(problem, self._sizes):
                offers = [*before, offer, *after]
                seconds = penalty + sum([one.seconds + one.overhead for one in offers])
                options.append(_Option(seconds, offers))
                if self._ranks is None:
                    threshold = min(threshold, seconds - floor - _SMALLEST_GAIN_SECONDS)

        for problem, penalty in problems:
            if penalty < threshold:
                weigh(problem, [], [], penalty)
        for problem, penalty in problems:
            if penalty + self._engine.call_seconds < threshold:
                for seconds, packs in self._packings(problem):
                    if penalty + seconds < threshold and (packed := self._packed(problem, packs)):
                        weigh(*packed, penalty)
        if len(options) <= rank:
            raise DeclinedError("no generic decision serves one of its steps")
        options.sort(key=lambda option: option.seconds)
        return options[rank].offers

    def _packings(self, problem: GenericProblem) -> list[tuple[float, tuple[bool, ...]]]:
        """Each choice of whether to copy the two factors and the output, cheapest first."""
        first, *second, output = (self._copy_seconds(x.modes, x.dtype) for x in (*problem.factors, problem.output))
        costs = first, second[0] if second else math.inf, output
        return sorted([(sum(itertools.compress(costs, packs)), packs) for packs in _PACKINGS])

    def _packed(
        self, problem: GenericProblem, packs: Sequence[bool]
    ) -> tuple[GenericProblem, list[Offer], list[Offer]] | None:
        """The problem on copies of some tensors, and the steps that copy before it and after it."""
        factors, output, working = list(problem.factors), problem.output, self._engine.working_dtype(problem.dtype)
        before, after = list[Offer](), list[Offer]()
        orders = _matrix_orders(factors, output, packs, self._sizes) if len(factors) > 1 else None
        for side, factor in enumerate(problem.factors):
            if packs[side]:
                factors[side] = self._temporary(orders[side] if orders else factor.modes, working)
                if factors[side][1:] == factor[1:]:
                    return None
                before += self._best(GenericProblem((factor,), factors[side], problem.dtype))
        inner = problem._replace(factors=tuple(factors))
        if packs[2]:
            # The scalars and the addend wait for the copy, so that the product is rounded only once.
            total = self._temporary(orders[2] if orders else output.modes, dtypes.arithmetic(problem.dtype))
            if total[1:] == output[1:] and not problem.addend:
                return None
            inner = GenericProblem(inner.factors, total, problem.dtype)
            after += self._best(problem._replace(factors=(total,), dtype=total.dtype))
        return (inner, before, after) if len(before) + len(after) == sum(packs) else None

    def _best(self, copy: GenericProblem) -> list[Offer]:
        """The best offer for a copy, if there is any."""
        return sorted(self._engine.offers(copy, self._sizes), key=lambda offer: offer.seconds)[:1]


def floor_seconds(problem: GenericProblem, sizes: Sizes, rates: Rates) -> float:
    """The time of a problem's arithmetic or of its memory traffic, whichever is longer."""
    traffic = sum([sizes[tensor.modes] * tensor.dtype.itemsize for tensor in problem.tensors])
    flops = sizes[spanned(problem)] * (8 if problem.dtype.kind == "c" else 2) * (len(problem.factors) - 1)
    return max(traffic / rates.bytes_per_second, flops / rates.matrix_flops.get(problem.dtype, rates.plain_flops))


def spanned(problem: GenericProblem) -> str:
    return problem.output.modes + _without(problem.factors[0].modes, problem.output.modes)


def _among(modes: str, others: str) -> str:
    return "".join([mode for mode in modes if mode in others])


def _without(modes: str, others: str) -> str:
    return "".join([mode for mode in modes if mode not in others])


def _orders(kept: str, large: str, small: str, summed_next: str) -> Iterator[str]:
    """Orders for the result of two factors. Most keep the `large` one's order, so that it can be read in place."""
    old, new = _among(large, kept), _among(_without(small, large), kept)
    batch, own = _among(old, small), _without(old, small)
    place = next((n for n, mode in enumerate(large) if mode not in kept), 0)
    yield old[:place] + new + old[place:]
    yield from (batch + own + new, batch + new + own)
    if places := [n for n, mode in enumerate(old) if mode in summed_next]:
        # These put the new modes that the next step sums beside the old ones that it sums.
        soon, later = _among(new, summed_next), _without(new, summed_next)
        yield old[: places[0]] + later + soon + old[places[0] :]
        yield old[: places[-1] + 1] + soon + later + old[places[-1] + 1 :]
        yield _among(old, summed_next) + soon + later + _without(old, summed_next)


def _matrix_orders(
    factors: Sequence[GenericTensor], output: GenericTensor, packs: Sequence[bool], sizes: Sizes
) -> tuple[str, str, str]:
    """Orders for copies of both factors and of the output, which agree with the tensors that are not copied."""
    tensors = [factors[0].modes, factors[1].modes, output.modes]
    leaders = sorted(range(3), key=lambda n: (packs[n], -sizes[tensors[n]]))

    def common(one: int, other: int) -> str:
        leader = one if leaders.index(one) < leaders.index(other) else other
        return _without(_among(tensors[leader], tensors[one + other - leader]), tensors[3 - one - other])

    inner, rows, columns = common(0, 1), common(0, 2), common(1, 2)
    batch = _without(tensors[leaders[0]], inner + rows + columns)

    def matrices(modes: str, down: str, across: str) -> str:
        """A copy is quickest if it keeps the fastest mode."""
        return batch + (across + down if _without(modes, batch)[-1:] in down else down + across)

    return matrices(tensors[0], rows, inner), matrices(tensors[1], inner, columns), matrices(tensors[2], rows, columns)
