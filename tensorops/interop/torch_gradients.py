"""The gradients of a contraction's inputs, as PyTorch tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import torch

from tensorops.api.backward import BackwardPlans
from tensorops.api.contraction import Contraction
from tensorops.api.copies import copy_all, stored
from tensorops.api.functions import contract
from tensorops.api.generic_operation import GenericOperation
from tensorops.base import dtypes
from tensorops.base.errors import concerning
from tensorops.base.forking import cached_property
from tensorops.compiler.differentiate import shared_modes
from tensorops.interop.pytorch import LIBRARY
from tensorops.ir.computation import Computation, Einsum, Node
from tensorops.ir.interpreter import interpret
from tensorops.runtime.arrays import allocate
from tensorops.runtime.recording import NeedsFrameworkError
from tensorops.scalar.formula import NO_EPILOGUE, Scale, as_product
from tensorops.scalar.operators import UnaryOperator

_UNIT = -1
"""The label of every axis of extent 1. It is in no step's result, so those axes drop out."""


class Backward:
    """The backward pass of a contraction. It holds no reference to the operation, so it can outlive it."""

    def __init__(self, operation: Contraction) -> None:
        _check_is_product(operation)
        self._spec = spec = operation._spec
        self._plans, self._device = BackwardPlans(operation), torch.device(spec.device)
        self._variables, self._conjugated = spec.variables, spec.parameters.get("conj", ())
        self._modes = shared_modes(spec.computation(), spec.equation.extents)
        self._last_recorded: tuple[tuple[int, ...], Computation] | None = None

    def gradients(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[Any], gradient: torch.Tensor, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """For each input of a call, its gradient if that is `wanted`, given the `gradient` of the result."""
        variables = self._variables
        operands = inputs[: len(variables)]
        if scalars[0] == 0:
            found = iter(_zeros_like(list(compress(operands, wanted)), [*operands, gradient]))
        else:
            found = iter(self._operand_gradients(operands, gradient, scalars[0].conjugate(), wanted))
        results = [next(found) if is_wanted else None for is_wanted in wanted[: len(variables)]]
        for c, beta, is_wanted in zip(inputs[len(variables) :], scalars[1:], wanted[len(variables) :], strict=True):
            if not is_wanted:
                results.append(None)
            elif beta == 0:
                results += _zeros_like([c], [gradient])
            else:
                results.append(_cast_like((gradient * beta.conjugate()).sum_to_size(c.shape), c))
        return results

    def _operand_gradients(
        self, operands: Sequence[torch.Tensor], gradient: torch.Tensor, alpha: Any, wanted: Sequence[bool]
    ) -> list[torch.Tensor]:
        positions, results = tuple(compress(self._variables, wanted)), []
        compact = self._compact_gradients(operands, gradient, alpha, positions) if positions else ()
        for found, position, tensor in zip(compact, positions, compress(operands, wanted), strict=True):
            whole = found
            if found.shape != tensor.shape:
                lacks_only_unit_axes = found.numel() == tensor.numel() > 0
                whole = found.reshape(tensor.shape) if lacks_only_unit_axes else self._spread(found, position)
            results.append(_cast_like(whole, tensor, position in self._conjugated))
        return results

    def _compact_gradients(
        self, operands: Sequence[torch.Tensor], gradient: torch.Tensor, alpha: Any, positions: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        """The gradients of the operands at `positions`, each with only its `shared_modes`."""
        tensors = [x if x.device == self._device else x.to(self._device) for x in (*operands, gradient)]
        with concerning(self._spec.expression):
            if not (_is_watched() or 0 in self._spec.equation.extents):
                with suppress(NeedsFrameworkError):
                    return self._plans.run(tensors, alpha, positions, torch._foreach_zero_)
            return self._step_by_step(tensors[:-1], tensors[-1], alpha, positions)

    def _step_by_step(
        self, operands: Sequence[torch.Tensor], gradient: torch.Tensor, alpha: Any, positions: tuple[int, ...]
    ) -> list[torch.Tensor]:
        """Compute the gradients by one `contract` per step. Autograd can record those, for derivatives of any order."""
        known, options = self._last_recorded, vars(self._spec.options)
        if known is None or known[0] != positions:
            self._last_recorded = known = positions, self._plans.computation(positions)

        def run(node: Node, tensors: list[torch.Tensor]) -> Any:
            assert isinstance(node, Einsum)
            product = as_product(Scale(0, (node.body,)))
            assert product is not None
            numbers, arguments = dict[int, int](), list[Any]()  # With labels numbered afresh, equal steps share a plan.
            for (_, modes), (_, operator), tensor in zip(node.operands, product.factors, tensors, strict=True):
                labels = [_UNIT if extent == 1 else mode for mode, extent in zip(modes, tensor.shape, strict=True)]
                arguments.append(tensor.conj() if operator is UnaryOperator.CONJ else tensor)
                arguments.append([numbers.setdefault(label, len(numbers)) for label in labels])
            output, scalar = (
                [numbers[mode] for mode in node.result.dimensions],
                1 if node.epilogue == NO_EPILOGUE else alpha,
            )
            return contract(*arguments, output, alpha=scalar, dtype=node.result.dtype, **options)

        values = self._constants | dict(zip(self._spec.variables, operands, strict=True))
        return interpret(known[1], [*(values[position] for position in range(len(values))), gradient], run)

    @cached_property
    def _constants(self) -> dict[int, torch.Tensor]:
        originals = self._plans.constants.tensors if self._plans.constants else {}
        sources = list(map(stored, originals.values()))
        copies = [allocate(LIBRARY, source.layout, "copy of a constant")[0] for source in sources]
        copy_all(zip(sources, copies, strict=True), self._spec.device)
        return {n: copy.expand(raw.layout.shape) for (n, raw), copy in zip(originals.items(), copies, strict=True)}

    def _spread(self, gradient: torch.Tensor, position: int) -> torch.Tensor:
        """Give an operand's gradient its unit axes, the modes that it alone has, and its diagonals."""
        shape = self._spec.operands[position].shape
        term = self._spec.equation.inputs[position]
        labels = [_UNIT if extent == 1 else mode for mode, extent in zip(term, shape, strict=True)]
        modes = [label for label in dict.fromkeys(labels) if label != _UNIT]
        extents = self._spec.equation.shape_of(modes)
        shared = [extent if mode in self._modes[position] else 1 for mode, extent in zip(modes, extents, strict=True)]
        gradient = gradient.reshape(shared).expand(extents)
        if len(modes) == len(labels) - labels.count(_UNIT):
            return gradient.reshape(shape)
        along = dict(
            zip(
                modes,
                torch.meshgrid([torch.arange(n, device=gradient.device) for n in extents], indexing="ij"),
                strict=True,
            )
        )
        diagonal = tuple(along[label] for label in labels if label != _UNIT)
        return gradient.new_zeros([n for n in shape if n != 1]).index_put(diagonal, gradient).reshape(shape)


class GenericBackward(Backward):
    """The backward pass of a call that took a generic plan. What that cannot do, the exact operation's pass does."""

    def __init__(self, operation: GenericOperation, backward_of: Callable[[Any], Backward]) -> None:
        self._operation, self._backward_of, spec = operation, backward_of, operation.template.spec
        self._variables, self._conjugated = spec.variables, spec.parameters.get("conj", ())

    def _compact_gradients(
        self, operands: Sequence[torch.Tensor], gradient: torch.Tensor, alpha: Any, positions: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        try:
            if not _is_watched() and (found := self._operation.gradients((*operands, gradient), alpha, positions)):
                return found
        except NeedsFrameworkError:
            pass
        return self._backward_of(self._operation.exact())._compact_gradients(operands, gradient, alpha, positions)

    def _spread(self, gradient: torch.Tensor, position: int) -> torch.Tensor:
        return self._backward_of(self._operation.exact())._spread(gradient, position)


def _is_watched() -> bool:
    """Whether autograd or a dispatch mode must see the steps of a backward pass."""
    return torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() > 0


def _zeros_like(tensors: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the zero gradients that a zero scalar gives. A product would not do, as zero times NaN is NaN.

    Under `create_graph` they must still depend on their `sources`. Adding an empty sum of each source creates that
    dependency without reading a value.
    """
    zeros = [x.new_zeros(x.shape) for x in tensors]
    is_recorded = bool(zeros) and torch.is_grad_enabled()
    links = [_cast_like(x[None][:0].sum(), zeros[0]) for x in sources if is_recorded and x.requires_grad]
    if not links:
        return zeros
    link = sum(links)
    return [x + _cast_like(link, x) for x in zeros]


def _cast_like(gradient: torch.Tensor, tensor: torch.Tensor, conjugate: bool = False) -> torch.Tensor:
    """Convert `gradient` to the dtype and device of `tensor`."""
    if conjugate:
        gradient = gradient.conj_physical()
    if gradient.dtype is tensor.dtype and gradient.device == tensor.device:
        return gradient
    return (gradient if tensor.is_complex() else gradient.real).to(tensor.device, tensor.dtype)


def _check_is_product(operation: Contraction) -> None:
    spec = operation._spec
    keeps_kinds = dtypes.is_inexact(spec.typed.dtype) and all(
        dtypes.keeps_kind(x, spec.typed.dtype) for x in spec.dtypes
    )
    if operation._semiring is not None or not keeps_kinds or not dtypes.is_inexact(spec.typed.result_dtype):
        raise NeedsFrameworkError("only the operator has the gradients of semirings and of casts to another kind")
