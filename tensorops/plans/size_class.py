"""The second stage of the functions' cache: the calls of one pattern whose tensors are stored alike.

A class keeps a few generic plans, each made for the extents of one call. A new shape borrows the nearest. Planning
again is paid for by the time that this may have lost, so it never takes more than a part of a program's time.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import sub
from typing import Any

from tensorops.base import dtypes
from tensorops.base.layout import ANYWHERE, HOST, Layout
from tensorops.base.options import Autotune, Workspace
from tensorops.base.printing import printable_logger
from tensorops.compiler import pipeline
from tensorops.compiler.generic_plan import GenericPlan, Unplanned
from tensorops.compiler.generic_select import GenericNode, generic_nodes
from tensorops.compiler.target import CallSignature, Target
from tensorops.engines.decision import DeclinedError, Request
from tensorops.ir.computation import Computation
from tensorops.paths import exhaustive
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Given, input_order
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network, Path, Tree
from tensorops.plans.observing import observed_generic
from tensorops.plans.operation_spec import OperationSpec
from tensorops.plans.path_choice import PathChooser
from tensorops.plans.pattern import Pattern
from tensorops.plans.storage import StorageOrder, generic_tensor
from tensorops.problem.generic import GenericTensor, Sizes
from tensorops.runtime.arrays import LayoutFields
from tensorops.runtime.device import get_device
from tensorops.scalar.formula import as_product, find_reduce
from tensorops.scalar.operators import BinaryOperator, UnaryOperator

logger = printable_logger(__name__)

_CLASSES_KEPT, _PLANS_KEPT = 1024, 12
_LETTERS = 26
_NEAR = 0.5
"""A plan is as good as new while no extent differs by more than this power of two."""
_PLANNING_SECONDS_A_NODE = 500e-6
"""The loss that pays for planning one node again. It is about twice what that takes."""


class Template:
    """What follows from a function's keywords and its operands' dtypes, whatever the expression and the shapes."""

    def __init__(self, spec: OperationSpec, layouts: Sequence[LayoutFields], sums_ellipsis: bool) -> None:
        """`spec` is that of any one such call, which has these `layouts`."""
        self.spec, self.count, self.sums_ellipsis = spec, len(spec.operands), sums_ellipsis
        self.device, self.sums = get_device(spec.device), find_reduce(spec.typed.formula) is not None
        self.request = Request(self.device, spec.options, 0)
        self.cost_model = PathCostModel.of(self.device, spec.typed.dtype)
        self.has_addend = len(layouts) > self.count + (spec.out is not None)
        self.blocking = spec.options.blocking
        self.gain_over_blas = 3 if spec.device != HOST and spec.typed.dtype.char in "fF" else 1
        """How much quicker than BLAS an exact plan may be, since it can run single precision on tensor cores."""
        factors = as_product(spec.typed.formula).factors  # type: ignore[union-attr]
        self.may_go_unplanned = (
            spec.device == HOST
            and self.count == 2
            and not self.has_addend
            and all(fields[2] == dtypes.arithmetic(spec.typed.dtype) and not fields[5] for fields in layouts)
            and spec.typed.result_dtype == spec.typed.dtype
            and all(operator is UnaryOperator.IDENTITY for _, operator in factors)
        )
        self.single_step: Sequence[GenericNode] | None = None
        """The nodes for one operand or two, which do not depend on the expression."""

    @staticmethod
    def serves(spec: OperationSpec, layouts: Sequence[LayoutFields]) -> bool:
        """Whether calls like this one may take generic plans: ordinary products that leave the method to us."""
        options, typed, product = spec.options, spec.typed, as_product(spec.typed.formula)
        operands, others = layouts[: len(spec.operands)], layouts[len(spec.operands) :]
        places = {spec.device, ANYWHERE} if spec.device == HOST else {spec.device}
        return (
            (options.autotune, options.workspace) == (Autotune.INCREMENTAL, Workspace.DEFAULT)
            and not (options.deterministic or options.required_engine or spec.memory_limit is not None)
            and not (isinstance(spec.optimize, Given) and spec.optimize.sliced)
            and product is not None
            and (product.reduction, product.multiply) == (BinaryOperator.ADD, None)
            and {operator for _, operator in product.factors} <= {UnaryOperator.IDENTITY, UnaryOperator.CONJ}
            and typed.addend_operator is UnaryOperator.IDENTITY
            and dtypes.kind(typed.dtype) == dtypes.kind(typed.result_dtype)
            and all(fields[3] in places and fields[2].isnative for fields in layouts)
            and all(dtypes.can_cast(fields[2], typed.dtype) and fields[5] in ((), ("conj",)) for fields in operands)
            and all(fields[2] == typed.result_dtype and not fields[5] for fields in others)
        )


@dataclass(eq=False, slots=True)
class Anchor:
    """A generic plan, and the binary logarithms of the extents for which it was made."""

    position: tuple[float, ...]
    plan: GenericPlan | Unplanned | None
    """None if there is no generic plan at these extents."""
    awaited: Sequence[Future[bytes]] = ()
    """The compilations after which to plan again."""
    doubt: float = 0.0
    """The seconds that distant shapes may have lost by borrowing the plan."""
    heat: float = 0.0
    """The seconds that a better plan might have saved the calls so far. It is minus infinity once tuning has begun."""


class SizeClass:
    """`storages` describe a call's arrays. It writes the last or, in a backward pass, the `wanted` gradients."""

    def __init__(
        self, template: Template, pattern: Pattern, storages: Sequence[StorageOrder], wanted: tuple[int, ...]
    ) -> None:
        self.template, self.pattern, self.wanted = template, pattern, wanted
        self.has_addend = template.has_addend and not wanted
        self.terms = pattern.terms + [pattern.result_term] * (len(storages) - template.count)
        self.arguments = list(map(generic_tensor, range(len(storages)), self.terms, storages))
        self.gradients = [self._gradient(position, len(storages) + n) for n, position in enumerate(wanted)]
        self.arguments += self.gradients
        self.terms += [gradient.modes for gradient in self.gradients]
        self.searched_paths: dict[tuple[int, ...], Path] = {}
        """The result of the last search, by its extents. A call that proves too large for a generic plan takes it."""
        self._anchors: list[Anchor] = []
        self._unplanned: Anchor | None = None

    def _gradient(self, position: int, number: int) -> GenericTensor:
        """A gradient has only the modes that its operand shares with another, or with the result."""
        own, others = self.arguments[position].modes, "".join([x.modes for x in self.arguments if x.number != position])
        modes = "".join([mode for mode in dict.fromkeys(self.terms[position]) if mode in own and mode in others])
        return GenericTensor(number, modes, modes, self.template.spec.typed.dtype)

    def anchor_for(self, extents: tuple[int, ...], sizes: Sizes, calls: int) -> Anchor:
        """Return the plan for a shape, which has just had this many more `calls`."""
        if not (anchors := self._anchors):
            return self._before_planning(sizes, calls) or self.plan_anew(extents, sizes)
        position, anchor = tuple(map(math.log2, extents)), anchors[0]
        if len(anchors) > 1:
            distances = [math.dist(position, other.position) for other in anchors]
            anchor = anchors[distances.index(min(distances))]
        if anchor.awaited and all(compiling.done() for compiling in anchor.awaited):
            self._anchors = [other for other in anchors if other is not anchor]
            return self.plan_anew(extents, sizes)
        distance = max(map(abs, map(sub, position, anchor.position)), default=0)
        if distance <= _NEAR:
            return anchor
        if isinstance(anchor.plan, GenericPlan):
            anchor.doubt += calls * anchor.plan.seconds(sizes) * (1 - 0.5**distance)
            if anchor.doubt < _PLANNING_SECONDS_A_NODE * len(anchor.plan.nodes):
                return anchor
            anchor.doubt = 0
        return self.plan_anew(extents, sizes)

    def _before_planning(self, sizes: Sizes, calls: int) -> Anchor | None:
        """Many patterns are met only a few times, on small tensors. Return the stand-in that spares them planning."""
        pattern = self.pattern
        if not (self.template.may_go_unplanned and not self.wanted and len(pattern.modes) <= _LETTERS):
            return None
        anchor = self._unplanned or Anchor((), Unplanned(self.arguments, self.terms, pattern.modes), heat=-math.inf)
        anchor.doubt += calls * anchor.plan.seconds(sizes)  # type: ignore[union-attr]
        if anchor.doubt >= _PLANNING_SECONDS_A_NODE:
            return None
        if self._unplanned is None:
            logger.info("small shapes of %s run as in NumPy until they have paid for a plan", pattern)
            self._unplanned = anchor
        return anchor

    def plan_anew(self, extents: tuple[int, ...], sizes: Sizes) -> Anchor:
        anchor, awaited = Anchor(tuple(map(math.log2, extents)), None), list[Future[bytes]]()

        def make() -> GenericPlan:
            return GenericPlan(self._nodes(extents, sizes), self.arguments, sizes, self.template.request, awaited)

        with suppress(DeclinedError):
            anchor.plan = observed_generic(self.pattern, make)
        anchor.awaited = awaited
        self._anchors = [anchor, *self._anchors[: _PLANS_KEPT - 1]]  # Other threads may be reading the old list.
        return anchor

    def _nodes(self, extents: tuple[int, ...], sizes: Sizes) -> Sequence[GenericNode]:
        """Run the passes up to `lower`."""
        template, is_one_step = self.template, self.template.count <= 2 and not self.wanted
        if is_one_step and template.single_step:
            return template.single_step
        spec, signature = self.exact(extents, sizes.layouts)
        computation = spec.computation(addend=signature.inputs[-1] if self.has_addend else None)
        target = Target(extents, signature, spec.options, template.cost_model, is_generic=True)
        tree = self._tree(spec, computation)
        nodes = generic_nodes(pipeline.rewrite(computation, target, tree, Slicing(tree.network)))
        if is_one_step:
            template.single_step = nodes
        return nodes

    def _tree(self, spec: OperationSpec, computation: Computation) -> Tree:
        network, count = Network.of(computation, spec.equation.extents), self.template.count
        if count <= 2:
            return Tree(network, input_order(count))
        if spec.optimize is Finder.AUTO and count <= exhaustive.MOST_OPERANDS:
            return Tree(network, exhaustive.quickest_path(network, self.template.cost_model))
        with self.template.device.active():
            path = PathChooser(spec, self.template.request).find_path()
        self.searched_paths = {spec.equation.extents: path}
        return Tree(network, path)

    def exact(self, extents: tuple[int, ...], layouts: Sequence[Any]) -> tuple[OperationSpec, CallSignature]:
        """Describe one call of this class as the exact passes take it."""
        *inputs, last = (Layout(*fields) for fields in layouts[: len(self.arguments) - len(self.wanted)])
        operands, out = tuple(inputs[: self.template.count]), None if self.wanted else last
        equation = self.pattern.equation(extents)
        spec = replace(self.template.spec, expression=str(self.pattern), equation=equation, operands=operands, out=out)
        if self.wanted:
            return spec, spec.signature._replace(result=spec.placed(last, "the gradient"), wanted=self.wanted)
        return spec, spec.signature_of(inputs, out) if self.has_addend else spec.signature


_size_class = lru_cache(_CLASSES_KEPT)(SizeClass)
forget_size_classes = _size_class.cache_clear


def size_class_of(
    template: Template, pattern: Pattern, storages: tuple[StorageOrder, ...], wanted: tuple[int, ...] = ()
) -> SizeClass | None:
    """Return None if generic plans cannot address one of the arrays."""
    if any([storage.axes is None for storage in storages]):  # noqa: C419 - a generator takes twice as long.
        return None
    size_class = _size_class(template, pattern, storages, wanted)
    return size_class if size_class.arguments[-1].is_nested else None
