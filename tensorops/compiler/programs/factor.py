"""The pass that factors sums and orders products, so that every contraction has at most two operands."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from tensorops.base.dtypes import DType
from tensorops.compiler.programs.factorisation import Choice, Factorisation, GivenChoices, InnerSum
from tensorops.compiler.programs.monomials import Atom, Monomial, Monomials, Term, merged
from tensorops.compiler.programs.networks import FindPath, split_networks
from tensorops.compiler.programs.polynomials import Polynomial, polynomials
from tensorops.compiler.programs.search import search
from tensorops.ir.builder import Conjugable, Rewriter
from tensorops.ir.computation import Computation, Operand, Value
from tensorops.ir.modes import ModeTable
from tensorops.paths.cost_model import PathCostModel


def factor(
    computation: Computation,
    table: ModeTable,
    cost_model_for: Callable[[DType], PathCostModel],
    find_path: FindPath,
    is_strict: bool,
    choices: Sequence[Choice] | None = None,
) -> tuple[Computation, list[Choice]]:
    """Follow the `choices`, or search if there are none, and return them too. Raises StaleChoicesError."""
    given = None if choices is None else GivenChoices(choices)
    computation, paths = split_networks(computation, table, find_path, given)
    sizes = [table.volume(value.dimensions) for value in computation.inputs if value.number in computation.constants]
    monomials_of = cache(lambda dtype: Monomials(cost_model_for(dtype), max(sizes, default=0)))
    parts = [
        part._replace(terms=merged(part.terms)) if isinstance(part, Polynomial) else part
        for part in polynomials(computation, table, monomials_of, not is_strict)
    ]
    sums = [part for part in parts if isinstance(part, Polynomial)]
    shapes = [table.shape_of(part.result.dimensions) for part in sums]
    chooser, factorisation = given or GivenChoices(search(sums, shapes, not is_strict)), Factorisation()
    writer = _EquationWriter(computation, table, factorisation)
    for part in parts:
        if isinstance(part, Polynomial):
            shape = table.shape_of(part.result.dimensions)
            terms = factorisation.add(InnerSum(part.terms), shape, part.monomials, chooser)
            writer.define(part.result, writer.sum_of(terms, part.result.dimensions, part.result.dtype))
        else:
            writer.keep(part)
    return writer.finish(), [*paths, *factorisation.choices]


class _EquationWriter(Rewriter):
    """Turns a factorisation into nodes."""

    def __init__(self, old: Computation, table: ModeTable, factorisation: Factorisation) -> None:
        super().__init__(old, table)
        self._factorisation = factorisation
        self._values = {value.number: value for value in (*old.inputs, *(node.result for node in old.nodes))}
        self._written: dict[Monomial | Atom, tuple[Value, list[int]]] = {}

    def sum_of(self, terms: Sequence[Term], modes: Sequence[int], dtype: DType) -> Operand:
        summands = []
        for coefficient, monomial, axes in terms:
            kept = [modes[axis] for axis in axes]
            operand, conjugated = self._factor(monomial, kept, dtype)
            is_plain = not conjugated and len(operand.modes) == len(kept)
            summands.append((coefficient, operand if is_plain else self.product([(operand, conjugated)], kept, dtype)))
        return self.sum(summands, modes, dtype)

    def _factor(self, monomial: Monomial, modes: Sequence[int], dtype: DType) -> Conjugable:
        if monomial.is_atom:
            return self._atom(monomial, dict(zip(monomial.kept, modes, strict=True)), dtype)
        extents = [monomial.extents[mode] for mode in range(len(monomial.extents))]
        return self._once(monomial, extents, monomial.kept, modes, partial(self._product, monomial, dtype)), False

    def _product(self, monomial: Monomial, dtype: DType, names: Sequence[int]) -> Operand:
        if split := self._factorisation.steps[monomial]:
            factors = [self._factor(side.monomial, [names[mode] for mode in side.modes], dtype) for side in split[:2]]
        else:
            factors = [self._atom(monomial, dict(enumerate(names)), dtype)]
        return self.product(factors, [names[mode] for mode in monomial.kept], dtype)

    def _atom(self, monomial: Monomial, names: dict[int, int], dtype: DType) -> Conjugable:
        (atom, conjugated), own = monomial.factors[0]
        modes = tuple([names[mode] for mode in own])
        if atom not in self._factorisation.sums:
            return self.operand(Operand(self._values[atom.number], modes)), conjugated
        write = partial(self.sum_of, self._factorisation.sums[atom], dtype=dtype)
        return self._once(atom, atom.shape, range(len(modes)), modes, write), conjugated

    def _once(
        self,
        key: Monomial | Atom,
        extents: Sequence[int],
        kept: Sequence[int],
        modes: Sequence[int],
        write: Callable[[Sequence[int]], Operand],
    ) -> Operand:
        """Have `write` add the nodes, given a name for each of the key's own modes. The `kept` ones become `modes`."""
        if key not in self._written:
            names = self.table.for_shape(extents)
            value, its_modes = write(names)
            self._written[key] = value, [kept.index(names.index(mode)) for mode in its_modes]
        value, axes = self._written[key]
        return Operand(value, tuple([modes[axis] for axis in axes]))
