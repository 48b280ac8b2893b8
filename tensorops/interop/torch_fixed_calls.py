"""Calls that torch.compile has recorded for fixed shapes. Inductor's code launches them without the dispatcher."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import ref

import torch
from torch._C._dynamo import guards
from torch.autograd import profiler

from tensorops.api.defaults import current_defaults
from tensorops.interop.pytorch import LIBRARY, in_torch_terms
from tensorops.transforms import fixed_shapes
from tensorops.transforms.fixed_shapes import FixedCall
from tensorops.transforms.invocations import source_for
from tensorops.transforms.recipes import BATCH, Recipe, parse_transformations

Tensors = Sequence[torch.Tensor]


def run(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> Tensors | None:
    """Return None if the call is not for fixed shapes."""
    if (fixed := _call_for(recipe, tensors, numbers)) is None:
        return None
    results = []
    for shape, *storage in fixed.results:
        strides, dtype, device = in_torch_terms(*storage[:3])
        results.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    if not _try_launch(fixed, tensors, numbers, results, device.index):
        fixed.run(tensors, numbers, results, None)
    return results


def _call_for(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> FixedCall | None:
    # The extent that `vmap` adds may still vary.
    if not recipe.source.has_fixed_shapes or BATCH in [one.name for one in recipe.transformations]:
        return None
    signature = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    return fixed_shapes.call_for(recipe, signature, tensors, numbers)


def _try_launch(fixed: FixedCall, tensors: Tensors, numbers: Sequence[Any], results: Tensors, gpu: int | None) -> bool:
    pointers = []
    for tensor in tensors:
        pointers.append(pointer := tensor.data_ptr())
        if pointer == tensor.storage_offset() * tensor.element_size():  # Its storage was freed.
            return False
    pointers += map(torch.Tensor.data_ptr, results)
    return fixed.try_launch(pointers, numbers, 0 if gpu is None else LIBRARY.current_stream(gpu))


class _CallSite:
    """Stands for the operator in Inductor's code, where the arguments' layouts never change and autograd is off.

    The dispatcher and its checks would take longer than the launches. A site refers to its plan weakly, so that
    `clear_cache` and eviction still free it.
    """

    def __init__(self) -> None:
        self._known: tuple[Any, ...] | None = None

    def __call__(self, tensors: Tensors, text: str, numbers: Sequence[Any] | None, *more: str) -> Any:
        if self._known and not profiler._is_profiler_enabled:  # A profile names only what the dispatcher sees.
            weak_source, weak_call, defaults, is_forward, allocate, layouts, gpu = self._known
            if (source := weak_source()) and (fixed := weak_call()):
                if is_forward:
                    source.defaults = current_defaults()
                if source.defaults == defaults:
                    results = [allocate(*layout) for layout in layouts]
                    if _try_launch(fixed, tensors, numbers or (), results, gpu):
                        return results if more else results[0]
                    del results
        returned = (torch.ops.tensorops.compute if more else torch.ops.tensorops.contract)(
            tensors, text, numbers, *more
        )
        recipe = Recipe(source_for(text), parse_transformations(more[0]) if more else ())
        self._learn(recipe, tensors, numbers or (), returned if more else [returned])
        return returned

    def _learn(self, recipe: Recipe, tensors: Tensors, numbers: Sequence[Any], results: Tensors) -> None:
        source, gpu, defaults = recipe.source, results[0].device.index, recipe.source.defaults
        # Only the dispatcher resolves a pending conjugation or negation.
        if any(x.is_complex() or x.is_neg() for x in tensors) or not (fixed := _call_for(recipe, tensors, numbers)):
            return
        allocate = guards._empty_strided_cpu if gpu is None else guards._empty_strided_cuda
        layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
        if source.defaults == defaults:  # Another thread may have run it with others meanwhile.
            self._known = ref(source), ref(fixed), defaults, not recipe.transformations, allocate, layouts, gpu


def _write_call(node: Any, write_line: Callable[[Any], None]) -> None:
    """Write Inductor's usual line for an operator, with a site in its place if nothing about the call varies."""
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    _, text, numbers, *more = node.fx_node.args
    layouts = [(x.get_size(), x.get_stride(), x.get_dtype(), x.get_device()) for x in node.inputs]
    is_constant = all(isinstance(x, (int, float, complex)) for x in numbers or ())
    is_static = all(str(n).isdigit() for sizes, strides, *_ in layouts for n in (*sizes, *strides))
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    if is_python and is_constant and is_static and source_for(text).has_fixed_shapes:
        key = hashlib.sha256(repr((layouts, text, numbers, more)).encode()).hexdigest()[:32]
        node.python_kernel_name = f"torch.ops.tensorops.call_sites['{key}']"
    write_line(ExternKernelAllocLine(V.graph.wrapper_code, node))


# Inductor's code imports only PyTorch, and may come from a cache on disk, so it finds its sites there by their content.
torch.ops.tensorops.call_sites = defaultdict(_CallSite)
with suppress(ImportError):  # Older releases have no such registry, and their code calls the operator.
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

    for name in ("compute", "contract"):
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.tensorops.{name}.default"] = CustomCodegen(python=_write_call)
