"""The canonical form that engines see: one iteration space, and how each tensor steps through it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.forking import cached_property
from tensorops.base.layout import FULL_ALIGNMENT, Layout, is_nested, packed_strides, slowest_first, span
from tensorops.base.sizes import ceil_div
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Constant, Factor, Formula, Load, Parameter, Position, Product, Reduce, Scale
from tensorops.scalar.function import constituents
from tensorops.scalar.operators import BinaryOperator, Operator, UnaryOperator


class Access(NamedTuple):
    """How one tensor is stored: a stride in bytes for every mode of the problem, 0 for those it lacks."""

    dtype: DType
    strides: tuple[int, ...]
    alignment: int = FULL_ALIGNMENT

    @property
    def modes(self) -> list[int]:
        return [mode for mode, stride in enumerate(self.strides) if stride]

    @property
    def fastest_first(self) -> list[int]:
        return [mode for mode in reversed(slowest_first(self.strides)) if self.strides[mode]]

    @property
    def is_regular(self) -> bool:
        """Whether every element lies at a multiple of its size."""
        return math.gcd(self.alignment, *self.strides) % self.dtype.itemsize == 0

    @property
    def element_strides(self) -> tuple[int, ...]:
        return tuple(stride // self.dtype.itemsize for stride in self.strides)


@dataclass(frozen=True)
class Problem:
    """output[kept modes] = epilogue(body), where the body maps the operands and folds over the remaining modes.

    Every extent is at least 2. Kept modes come first, from the output's slowest to its fastest, and modes
    that every tensor steps through as one are fused. Operands are converted to `dtype` as they are read.
    The output overlaps no input, except that the last input of several may be the output itself,
    and so may any input of a map that reduces nothing.
    """

    extents: tuple[int, ...]
    kept: int
    inputs: tuple[Access, ...]
    output: Access
    body: Formula
    """A `Reduce`, unless there is nothing to reduce."""
    epilogue: Formula
    """A formula in the body's `Total`. However the reduction is split, this is applied once, to all of it."""
    dtype: DType

    @cached_property
    def formula(self) -> Formula:
        """The body and the epilogue as one tree, for the engines that compute both together."""
        return tree.with_epilogue(self.body, self.epilogue)

    def with_formula(self, formula: Formula) -> "Problem":
        body, epilogue = tree.split_epilogue(formula)
        return replace(self, body=body, epilogue=epilogue)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Planning looks a problem up many times, and hashing its formula is slow."""
        return hash((self.extents, self.kept, self.inputs, self.output, self.body, self.epilogue, self.dtype))

    @property
    def tensors(self) -> tuple[Access, ...]:
        return (*self.inputs, self.output)

    @property
    def kept_modes(self) -> range:
        return range(self.kept)

    @property
    def reduced_modes(self) -> range:
        return range(self.kept, len(self.extents))

    def volume(self, modes: Iterable[int]) -> int:
        return math.prod(self.extents[mode] for mode in modes)

    def nbytes(self, access: Access) -> int:
        return self.volume(access.modes) * access.dtype.itemsize

    def span(self, access: Access) -> tuple[int, int]:
        return span(self.extents, access.strides, access.dtype.itemsize)

    def is_nested(self, access: Access) -> bool:
        """Whether a tensor surely does not overlap itself, broadcasting aside."""
        strides = [access.strides[mode] for mode in access.modes]
        return is_nested([self.extents[mode] for mode in access.modes], strides, access.dtype.itemsize)

    def packed(self, access: Access, dtype: DType) -> Access:
        """The same modes in the same order, without gaps."""
        return Access(dtype, packed_strides(self.extents, dtype.itemsize, access.fastest_first[::-1]))

    @cached_property
    def product(self) -> Product | None:
        """The formula as a product in ordinary arithmetic. Engines that know no other decline when it is None."""
        product = tree.as_product(self.formula)
        return product if product and product.multiply is None else None

    @cached_property
    def summed_factors(self) -> tuple[Factor, ...]:
        """If the body is a sum of products in ordinary arithmetic, its factors. The epilogue may be anything."""
        product = self.product or tree.as_product(Scale(0, (self.body,)))
        if product and product.multiply is None and product.reduction is BinaryOperator.ADD and self.reduced_modes:
            return product.factors
        return ()

    @cached_property
    def positions(self) -> list[Position]:
        return tree.positions(self.formula)

    @cached_property
    def scalar_count(self) -> int:
        def needed(node: Formula) -> int:
            if isinstance(node, Parameter):
                return node.word + ceil_div(node.dtype.itemsize, tree.WORD_BYTES)
            return node.scalar + 1 if isinstance(node, Scale) else 1

        return max(map(needed, tree.walk(self.formula)))

    @cached_property
    def scalar_dtype(self) -> DType:
        return tree.scalar_dtype(self.formula, self.dtype, self.output.dtype)

    def dtype_of(self, node: Formula) -> DType:
        return tree.node_dtype(node, self.dtype, self.scalar_dtype)

    @cached_property
    def traffic(self) -> int:
        """The fewest bytes that any method moves."""
        return sum(map(self.nbytes, self.tensors))

    @cached_property
    def flops(self) -> int:
        """Real operations: 2 for each multiply-add, 8 for a complex one. Scaling is not counted."""
        return self.operations * math.prod(self.extents) * (4 if self.dtype.kind == "c" else 1)

    @cached_property
    def operations(self) -> int:
        """The operators applied at each point of the iteration space."""
        reduce = tree.find_reduce(self.formula)
        if self.product and len(self.product.factors) == 2:
            return 2 if reduce else 1
        nodes = [node for node in tree.walk(reduce or self.formula) if isinstance(node, Apply | Reduce)]
        return sum(isinstance(action, Operator) for node in nodes for action in constituents(node.operator))


def make_problem(
    extents: Mapping[int, int],
    inputs: Sequence[tuple[Sequence[int], Layout]],
    output: tuple[Sequence[int], Layout],
    formula: Formula,
    dtype: DType,
) -> Problem:
    """Build the problem for tensors given as (modes, layout). The output must not be empty."""
    unspanned = dict(reduce.extents) if (reduce := tree.find_reduce(formula)) else {}
    modes = list(dict.fromkeys([*output[0], *(mode for term, _ in inputs for mode in term), *unspanned]))

    def access(term: Sequence[int], layout: Layout) -> Access:
        strides = dict.fromkeys(modes, 0)
        for mode, extent, stride in zip(term, layout.shape, layout.strides, strict=True):
            strides[mode] += stride if extent > 1 else 0  # Repeats add up to a diagonal; extent 1 broadcasts.
        return Access(layout.dtype, tuple(strides.values()), layout.alignment)

    def for_layouts(node: Formula) -> Formula:
        match node:
            case Load(index):
                for name in inputs[index][1].pending:
                    node = Apply(UnaryOperator.parse(name, "operator"), (node,))
            case Apply(UnaryOperator.CONJ, (Apply(UnaryOperator.CONJ, (argument,)),)):
                return argument
            case Apply(UnaryOperator.CONJ, (argument,)) if tree.stated_dtype(argument, dtype).kind != "c":
                return argument
            case Position(steps):
                return replace(node, steps=tuple(steps[mode] for mode in modes))
            case Reduce():
                return replace(node, extents=())
        return node

    return canonical(
        extents=tuple(unspanned[mode] if mode in unspanned else extents[mode] for mode in modes),
        kept=len(output[0]),
        inputs=tuple(access(*tensor) for tensor in inputs),
        output=access(*output),
        formula=tree.rewrite(formula, for_layouts),
        dtype=dtype,
    )


def copy_problem(
    extents: Sequence[int],
    source: Access,
    target: Access,
    dtype: DType,
    operator: UnaryOperator = UnaryOperator.IDENTITY,
) -> Problem:
    """The problem of copying one tensor to another, through `dtype`, over the modes of the target."""
    modes = target.modes
    source, target = (a._replace(strides=tuple(a.strides[mode] for mode in modes)) for a in (source, target))
    formula = Product((Factor(0, operator),)).node
    return canonical(tuple(extents[mode] for mode in modes), len(modes), (source,), target, formula, dtype)


def canonical(
    extents: tuple[int, ...], kept: int, inputs: Sequence[Access], output: Access, formula: Formula, dtype: DType
) -> Problem:
    """Drop unit extents, sort and fuse the modes, and remove a reduction over one element or none."""
    given = Problem(extents, kept, tuple(inputs), output, formula, tree.NO_EPILOGUE, dtype)
    nothing_to_reduce, by_size = 0 in extents, sorted(inputs, key=given.nbytes, reverse=True)
    kept_modes = sorted(given.kept_modes, key=lambda mode: -abs(output.strides[mode]))
    reduced_modes = sorted(given.reduced_modes, key=lambda mode: [-abs(access.strides[mode]) for access in by_size])
    strides = [access.strides for access in given.tensors] + [node.steps for node in given.positions]
    kept_runs = fusable_runs(kept_modes, extents, strides)
    reduced_runs = [] if nothing_to_reduce else fusable_runs(reduced_modes, extents, strides)
    runs = kept_runs + reduced_runs

    def over_runs(node: Formula) -> Formula:
        if isinstance(node, Position):
            return replace(node, steps=tuple(node.steps[run[-1]] for run in runs))
        if not isinstance(node, Reduce) or reduced_runs:
            return node
        return Constant(node.identity or 0, given.dtype_of(node)) if nothing_to_reduce else node.arguments[0]

    formula = tree.rewrite(formula, over_runs)
    used = [*tree.loaded(formula), len(inputs)]
    *inputs, output = (
        access._replace(strides=tuple(access.strides[run[-1]] if index in used else 0 for run in runs))
        for index, access in enumerate(given.tensors)
    )
    body, epilogue = tree.split_epilogue(formula)
    return Problem(tuple(map(given.volume, runs)), len(kept_runs), tuple(inputs), output, body, epilogue, dtype)


def fusable_runs(modes: Iterable[int], extents: Sequence[int], strides: Sequence[Sequence[int]]) -> list[list[int]]:
    """Group modes, given slowest first, into runs that each of `strides` steps through as one mode."""
    runs: list[list[int]] = []
    for mode in modes:
        if extents[mode] == 1:
            continue
        if runs and all(tensor[runs[-1][-1]] == tensor[mode] * extents[mode] for tensor in strides):
            runs[-1].append(mode)
        else:
            runs.append([mode])
    return runs
