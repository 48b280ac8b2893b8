"""The backward pass of a contraction, along the tree of its path.

It computes the intermediates again, and then takes each step back with one contraction for each of the step's
operands. That is three times the arithmetic of the forward pass at most, and only the operands are kept in between.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch

from tensorops.interop.pytorch import LIBRARY
from tensorops.network.layouts import choose_orders
from tensorops.network.prices import Prices
from tensorops.network.tree import Network, Tree, volume
from tensorops.operations.contraction import Contraction
from tensorops.operations.copies import copy_all, stored
from tensorops.problem import dtypes
from tensorops.problem.dtypes import DType
from tensorops.problem.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError, concerning
from tensorops.problem.layout import HOST
from tensorops.problem.notation import Subscripts
from tensorops.problem.options import Precision
from tensorops.problem.sizes import Share, format_size
from tensorops.runtime.arrays import allocate

Labels = tuple[int, ...]
RunStep = Callable[[Contraction, Sequence[torch.Tensor], Any], torch.Tensor]

_UNIT = -1
"""The label of every axis of extent 1. It is in no step's result, so those axes drop out."""
_HEAVY_POINTS, _HEAVY_REUSE = 2**27, 16
"""As in the forward pass, only so large a product reads halves, and so runs on tensor cores."""


class _Step(NamedTuple):
    """Its labels are numbered afresh, so that equal steps share one operation."""

    subscripts: Subscripts
    operands: tuple[tuple[torch.Size, torch.dtype], ...]
    conjugated: tuple[int, ...]
    dtype: DType


class Backward:
    """Holds all that it needs of the operation, and no reference to it."""

    def __init__(self, operation: Contraction, run_step: RunStep) -> None:
        self._statement = statement = operation._statement
        self._task, self._run_step = statement.task, run_step
        _check_differentiable(operation)
        self._tree = Tree(Network.of(self._task), operation._book.path)
        self._parents = {child: node for node, children in self._tree.children.items() for child in children}
        self._labels = self._label_nodes(Prices.of(operation._device, self._task.dtype))
        self._uses = self._tree.network.uses()
        self._constants = _constants_as_tensors(operation)
        self._memory_limit = operation._book.drafter.memory_limit
        self._options = vars(statement.options).copy()
        if isinstance(statement.options.workspace, Share):
            self._options["workspace"] = operation._book.request.workspace_limit
        self._operations: dict[_Step, Contraction] = {}
        self._by_edge: dict[tuple[int, bool], Contraction] = {}

    def _label_nodes(self, prices: Prices) -> dict[int, Labels]:
        """An order of modes that suits a step suits the steps back too, as they have the same three tensors."""
        tree, task = self._tree, self._task
        terms = [*zip(task.equation.inputs, task.shapes, strict=True), (task.equation.output, task.result_shape)]
        labels = {
            node: tuple(_UNIT if extent == 1 else mode for mode, extent in zip(modes, shape, strict=True))
            for node, (modes, shape) in zip([*range(len(task.shapes)), tree.root], terms, strict=True)
        }
        fixed = {node: tuple(_distinct(term)) for node, term in labels.items()}
        return choose_orders(tree, [max(extent, 1) for extent in tree.network.extents], fixed, prices) | labels

    def _elements(self, node: int) -> float:
        return volume(self._tree.modes[node], self._tree.network.extents)

    def _dtype_read_by(self, step: int) -> DType:
        tree, options = self._tree, self._statement.options
        least = max(_HEAVY_POINTS, _HEAVY_REUSE * max(map(self._elements, (step, *tree.children[step]))))
        heavy = self._statement.device != HOST and volume(tree.spanned(step), tree.network.extents) >= least
        keeps_half = options.reduced_precision or (heavy and options.precision is not Precision.STRICT)
        return self._task.dtype if keeps_half else dtypes.arithmetic(self._task.dtype)

    def check_memory(self, wanted: Sequence[bool]) -> None:
        """The backward pass is not sliced. It is better refused before the forward pass than after."""
        if len(self._tree.steps) == 1 or self._memory_limit == math.inf:
            return
        followed, read = _route(self._tree, tuple(compress(self._statement.variables, wanted)))
        size = {node: self._elements(node) for node in self._tree.steps[:-1]}
        peak = held = sum(size.get(node, 0) for node in read)
        for node in filter(followed.__contains__, reversed(self._tree.steps)):
            children = self._tree.children[node]
            held += sum(size.get(child, 0) for child in children if child in followed)
            peak = max(peak, held)
            held -= size.get(node, 0) + sum(size.get(child, 0) for child in children if child in read)
        if (nbytes := peak * dtypes.arithmetic(self._task.dtype).itemsize) > self._memory_limit:
            raise OutOfMemoryError(
                f"the backward pass, which is not sliced, holds {format_size(int(nbytes))} of intermediates, "
                f"over the memory limit of {format_size(int(self._memory_limit))}"
            )

    def gradients(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[Any], gradient: torch.Tensor, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """For each input of a call, its gradient if that is `wanted`, given the `gradient` of the result."""
        variables, conjugated = self._statement.variables, self._statement.parameters.get("conj", ())
        operands = self._constants | dict(zip(variables, inputs, strict=False))
        operands |= {position: operands[position].conj() for position in conjugated}
        with concerning(self._statement.expression):
            found = self._descend(operands, scalars[0].conjugate(), gradient, wanted)
        results = [
            _suited(self._spread(found[position], position), tensor, position in conjugated) if is_wanted else None
            for position, tensor, is_wanted in zip(variables, inputs, wanted, strict=False)
        ]
        for c, beta, is_wanted in zip(inputs[len(variables) :], scalars[1:], wanted[len(variables) :], strict=True):
            results.append(_suited((gradient * beta.conjugate()).sum_to_size(c.shape), c) if is_wanted else None)
        return results

    def _descend(
        self, values: dict[int, torch.Tensor], alpha: Any, gradient: torch.Tensor, wanted: Sequence[bool]
    ) -> dict[int, torch.Tensor]:
        tree = self._tree
        followed, read = _route(tree, tuple(compress(self._statement.variables, wanted)))
        for node in filter(read.__contains__, tree.steps):
            operands = [values[child] for child in tree.children[node]]
            values[node] = self._run_step(self._step_to_value(node, operands), operands, 1)
        gradients = {tree.root: gradient}
        for node in filter(followed.__contains__, reversed(tree.steps)):
            above, children = gradients.pop(node), tree.children[node]
            for child in filter(followed.__contains__, children):
                operands = [above, *(values[other] for other in children if other != child)]
                step = self._step_to_gradient(child, operands)
                gradients[child] = self._run_step(step, operands, alpha if node == tree.root else 1)
            for child in children:
                values.pop(child, None)
        return gradients

    def _step_to_value(self, node: int, operands: Sequence[torch.Tensor]) -> Contraction:
        if (node, False) not in self._by_edge:
            sources, dtype = self._tree.children[node], self._dtype_read_by(self._parents[node])
            self._by_edge[node, False] = self._operation(sources, operands, node, (), dtype)
        return self._by_edge[node, False]

    def _step_to_gradient(self, node: int, operands: Sequence[torch.Tensor]) -> Contraction:
        """The parent's gradient times the conjugate of the sibling, which is PyTorch's convention."""
        if (node, True) not in self._by_edge:
            parent = self._parents[node]
            sources = [parent, *(other for other in self._tree.children[parent] if other != node)]
            dtype = self._dtype_read_by(node) if node in self._tree.children else self._task.dtype
            self._by_edge[node, True] = self._operation(sources, operands, node, range(1, len(sources)), dtype)
        return self._by_edge[node, True]

    def _operation(
        self, sources: Sequence[int], operands: Sequence[torch.Tensor], target: int, conj: Sequence[int], dtype: DType
    ) -> Contraction:
        """To those modes of `target` that the sources have, each once."""
        terms = [self._labels[source] for source in sources]
        number = {label: n for n, label in enumerate(dict.fromkeys(label for term in terms for label in term))}
        output = tuple(number[label] for label in _distinct(self._labels[target]) if label in number)
        subscripts = Subscripts(tuple(tuple(map(number.__getitem__, term)) for term in terms), output)
        conjugated = tuple(position for position in conj if operands[position].is_complex())
        step = _Step(subscripts, tuple((x.shape, x.dtype) for x in operands), conjugated, dtype)
        if step not in self._operations:
            self._operations[step] = Contraction(subscripts, *operands, conj=conjugated, dtype=dtype, **self._options)
        return self._operations[step]

    def _spread(self, gradient: torch.Tensor, position: int) -> torch.Tensor:
        """Give an operand's gradient its unit axes, the modes that it alone has, and its diagonals."""
        labels, shape = self._labels[position], self._task.shapes[position]
        if gradient.ndim == len(shape):
            return gradient
        modes, uses = _distinct(labels), self._uses
        extents = self._task.equation.shape_of(modes)
        shared = [extent if uses[mode] > 1 else 1 for mode, extent in zip(modes, extents, strict=True)]
        gradient = gradient.reshape(shared).expand(extents)
        if len(modes) == len(labels) - labels.count(_UNIT):
            return gradient.reshape(shape)
        whole = gradient.new_zeros(shape)
        strides = [sum(s for label, s in zip(labels, whole.stride(), strict=True) if label == mode) for mode in modes]
        whole.as_strided(extents, strides).copy_(gradient)
        return whole


@lru_cache(maxsize=256)
def _route(tree: Tree, operands: tuple[int, ...]) -> tuple[set[int], set[int]]:
    """For the gradients of these operands: the nodes whose gradients are needed, and those whose values are."""
    followed, read = tree.above(operands), set[int]()
    for node in reversed(tree.steps):
        children = tree.children[node]
        read.update(child for child in children if node in read or followed.intersection(children) - {child})
    return followed, read


def _distinct(labels: Labels) -> list[int]:
    return [label for label in dict.fromkeys(labels) if label != _UNIT]


def _suited(gradient: torch.Tensor, tensor: torch.Tensor, conjugate: bool = False) -> torch.Tensor:
    """In the dtype and on the device of the tensor that it belongs to."""
    if gradient.is_complex() and not tensor.is_complex():
        gradient = gradient.real
    return (gradient.conj_physical() if conjugate else gradient).to(tensor.device, tensor.dtype)


def _check_differentiable(operation: Contraction) -> None:
    task = operation._statement.task
    if operation._semiring is not None:
        raise InvalidValueError("a tensor requires a gradient, and a contraction under a semiring has none")
    for position, dtype in enumerate(task.dtypes):
        if not dtypes.keeps_kind(dtype, task.dtype):
            raise InvalidTypeError(
                f"a tensor requires a gradient, and casting operand {position} from {dtype} to {task.dtype} has none"
            )


def _constants_as_tensors(operation: Contraction) -> dict[int, torch.Tensor]:
    """Copies, because the operation frees its own when it is closed."""
    constants = operation._book.drafter.constants
    originals = constants.tensors if constants else {}
    sources = list(map(stored, originals.values()))
    copies = [allocate(LIBRARY, source.layout, "copy of a constant")[0] for source in sources]
    copy_all(zip(sources, copies, strict=True), operation._statement.device)
    return {n: copy.expand(raw.layout.shape) for (n, raw), copy in zip(originals.items(), copies, strict=True)}
