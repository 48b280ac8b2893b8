"""The operations behind the functions, cached by stage.

A call that looks exactly like an earlier one finds its operation by one look-up. Otherwise an ordinary product reuses
what it shares with earlier calls: a `Prototype` for its keywords and dtypes, a `Pattern` for its expression, and the
plans of its `SizeClass`. Any other call builds its operation from nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from tensorops.api.defaults import Settings, current_defaults
from tensorops.api.generic_operation import Family, GenericOperation, ProfiledOperation, Prototype
from tensorops.api.lifecycle import Operation
from tensorops.api.operator_arguments import holds_functions, with_functions_recorded
from tensorops.api.runnable import Runnable
from tensorops.base import dtypes, limits
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.layout import FULL_ALIGNMENT, HOST, Layout
from tensorops.base.options import Autotune
from tensorops.ir.notation import Subscripts, spell
from tensorops.plans.observing import NvtxRanges
from tensorops.plans.pattern import forget_patterns, pattern_of
from tensorops.plans.size_class import Template, forget_size_classes
from tensorops.plans.storage import StorageOrder, storage_of
from tensorops.runtime.arrays import Call, LayoutFields

CAPACITY, _EXACT_WEIGHT = 8192, 8
"""An operation with plans of its own takes the room of several that share theirs. So does a long network's."""
_TENSORS_A_WEIGHT = 8
_FAMILIES_KEPT, _PROTOTYPES_KEPT = 2048, 256

_operations: BoundedCache[Any] = BoundedCache(CAPACITY)
_families = BoundedCache[Family](_FAMILIES_KEPT)
_prototypes = BoundedCache[tuple[Prototype | None]](_PROTOTYPES_KEPT)
compiled_functions = WeakSet[BoundedCache[Any]]()
"""The cache of each function from `compile`."""


class _Signature(NamedTuple):
    """All that a function's operation depends on. A plain tuple of the same fields finds it in the cache."""

    kind: Any
    expression: str | Subscripts
    layouts: tuple[LayoutFields, ...]
    operand_count: int
    has_out: bool
    defaults: Settings
    keywords: tuple[Any, ...] | None
    """Their names, values and types. None if they cannot be hashed."""


def clear_cache() -> None:
    """Drop the plans that the functions, and compiled functions, keep for their recent calls.

    Work in flight is unaffected, and so is the store on disk.

    Examples
    --------
    >>> to.clear_cache()
    """
    _operations.clear()
    _prototypes.clear()
    _families.clear()
    for programs in list(compiled_functions):
        programs.clear()
    forget_size_classes()
    forget_patterns()


def operation_for(
    kind: type[Operation], expression: str | Subscripts, call: Call, operand_count: int, keywords: Mapping[str, Any]
) -> Runnable:
    settings = hashable_keywords(keywords) if keywords else ()
    key = kind, expression, call.layouts, operand_count, call.has_result, current_defaults(), settings
    return _operations.get(key) or _on_a_miss(_Signature(*key), call, keywords)


def repeated_on_numpy(kind: type[Operation], expression: str | Subscripts, operands: Sequence[Any]) -> Any:
    """Return the result of a known call on NumPy arrays that has no keywords, or None if this is not one.

    Such a call may take a microsecond, so this skips what it does not need: addresses, streams and scalars. NumPy
    itself copes with a misaligned array.
    """
    layouts = []
    for x in operands:
        if type(x) is not np.ndarray:
            return None
        layouts.append((x.shape, x.strides, x.dtype, HOST, FULL_ALIGNMENT, ()))
    operation = _operations.get((kind, expression, tuple(layouts), len(layouts), False, current_defaults(), ()))
    return operation.repeat(operands) if type(operation) is GenericOperation else None


def exact_operation_for(
    kind: type[Operation], expression: str | Subscripts, call: Call, operand_count: int, keywords: Mapping[str, Any]
) -> Any:
    """An operation that has a spec and plans of its own. Unlike a generic one, it seeks no path until it needs one."""
    _check_nesting(keywords)
    keywords = with_functions_recorded(keywords) if holds_functions(keywords) else keywords
    settings = hashable_keywords(keywords)
    signature = _Signature(kind, expression, call.layouts, operand_count, call.has_result, current_defaults(), settings)
    return _built(signature, keywords) if settings is None else _exact(signature, keywords)


def hashable_keywords(keywords: Mapping[str, Any]) -> tuple[Any, ...] | None:
    values = tuple(keywords.values())
    try:
        hash(values)
    except TypeError:
        try:
            hash(values := _frozen(values))
        except (TypeError, RecursionError):
            return None
    if "on_zero" in keywords:
        limits.check_nesting(keywords["on_zero"], "on_zero")
        values += (repr(keywords["on_zero"]),)  # Otherwise -0.0 and 0.0 would share a key.
    return *keywords, *values, *map(type, values)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _on_a_miss(signature: _Signature, call: Call, keywords: Mapping[str, Any]) -> Runnable:
    kind, expression, layouts, count, has_out, defaults, settings = signature
    storages = tuple(map(storage_of, layouts)) if kind._may_be_product else ()
    key = kind, expression, storages, count, has_out, defaults, settings
    if (family := _families.get(key)) is None:
        _check_nesting(keywords)
        if holds_functions(keywords):  # A function may read other values each time, so only its trace is a key.
            return operation_for(kind, expression, call, count, with_functions_recorded(keywords))
        if settings is None:
            return _built(signature, keywords)
        if storages and (family := _new_family(signature, call, keywords, storages)):
            _families.add(key, family)
    if family and (operation := _generic_operation(signature, family, call)):
        return operation
    return _operations.get(signature) or _operations.add(signature, _built(signature, keywords), _EXACT_WEIGHT)


def _generic_operation(signature: _Signature, family: Family, call: Call) -> Runnable | None:
    """Return None if the call's shapes do not agree."""
    prototype = family.prototype
    ranges = NvtxRanges(spell(signature.expression)) if prototype.has_nvtx_ranges else None
    if (generic := ranges.planning(partial(family.bind, call)) if ranges else family.bind(call)) is None:
        return None
    exact, weight = partial(_exact, signature, prototype.keywords), 1 + len(call.layouts) // _TENSORS_A_WEIGHT
    operation: Runnable
    if generic.executable is None:
        operation, weight = exact(), _EXACT_WEIGHT
        operation._plans.start_from(family.size_class.searched_paths.get(generic.extents))
    elif ranges:
        operation = ProfiledOperation(ranges, prototype, generic, exact)
    else:
        operation = GenericOperation(prototype, generic, exact)
    return operation if generic.is_provisional else _operations.add(signature, operation, weight)


def _new_family(
    signature: _Signature, call: Call, keywords: Mapping[str, Any], storages: tuple[StorageOrder, ...]
) -> Family | None:
    if (prototype := _prototype_for(signature, call, keywords)) is None:
        return None
    template = prototype.template
    ranks = tuple([storage.rank for storage in storages[: template.count]])
    pattern = pattern_of(signature.expression, ranks, template.sums, template.sums_ellipsis)
    return Family.of(prototype, pattern, call, storages) if pattern else None


def _check_nesting(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        limits.check_nesting(value, name)


def _prototype_for(signature: _Signature, call: Call, keywords: Mapping[str, Any]) -> Prototype | None:
    """Return None if calls with these keywords and dtypes take no generic plans."""
    kind, _, layouts, count, has_out, defaults, settings = signature
    storage = tuple([(dtype, device, pending) for _, _, dtype, device, _, pending in layouts])
    # `einsum` lets more be cast to an `out` that has no axes.
    key = kind, storage, count, has_out and bool(layouts[-1][0]), has_out, defaults, settings
    if (known := _prototypes.get(key)) is None:
        operation = _built(signature, keywords)
        kept = {name: _frozen(value) for name, value in keywords.items()}
        serves = Template.serves(operation._spec, layouts) and not any(map(_is_used_up, kept.values()))
        known = _prototypes.add(key, (Prototype(operation, call, kept) if serves else None,))
        if not serves:
            _operations.add(signature, operation, _EXACT_WEIGHT)
    return known[0]


def _is_used_up(value: Any) -> bool:
    return any(map(_is_used_up, value)) if isinstance(value, tuple) else isinstance(value, Iterator)


def _exact(signature: _Signature, keywords: Mapping[str, Any]) -> Operation:
    key = signature, "exact"
    return _operations.get(key) or _operations.add(key, _built(signature, keywords), _EXACT_WEIGHT)


def _built(signature: _Signature, given: Mapping[str, Any]) -> Operation:
    kind, expression, fields, count, has_out, defaults, _ = signature
    keywords = given if "autotune" in dict(defaults) else {"autotune": Autotune.INCREMENTAL, **given}
    return new_operation(kind, expression, [Layout(*layout) for layout in fields], count, has_out, keywords)


def new_operation(
    kind: Any, expression: Any, layouts: Sequence[Layout], count: int, has_out: bool, keywords: Mapping[str, Any]
) -> Operation:
    """The operation of a function's call. `layouts` are those of `count` operands, and then of C and `out` if given."""
    keywords = {**keywords, "out": layouts[-1]} if has_out else {**keywords}
    operation: Operation = kind(expression, *layouts[:count], **keywords)
    if len(layouts) > count and not has_out and keywords.get("dtype") is None:
        # Unlike a constructor, a function is given C, so C takes part in promotion.
        types = [operation._spec.typed.result_dtype, dtypes.parse_dtype(layouts[-1].dtype, "the dtype of c")]
        operation = kind(expression, *layouts[:count], **keywords | {"dtype": dtypes.promote(types)})
    return operation
