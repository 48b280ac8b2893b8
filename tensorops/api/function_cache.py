"""The operations behind the functions, kept for the next call that looks exactly the same."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tensorops.api.defaults import Settings, current_defaults
from tensorops.api.lifecycle import Operation
from tensorops.api.operator_arguments import holds_functions, with_functions_recorded
from tensorops.base import dtypes, limits
from tensorops.base.errors import InvalidValueError
from tensorops.base.layout import Layout
from tensorops.base.options import Autotune
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import Call, LayoutFields

CAPACITY = 1024


class _UnrecordedError(Exception):
    """A keyword holds a function, which must be traced to serve as a key. Only a miss checks, so hits pay nothing."""


def clear_cache() -> None:
    """Drop the plans that the functions keep for their last 1,024 distinct calls.

    Work in flight is unaffected, and so is the store on disk.

    Examples
    --------
    >>> to.clear_cache()
    """
    _operation.cache_clear()


def operation_for(
    kind: type[Operation], expression: str | Subscripts, call: Call, operand_count: int, keywords: Mapping[str, Any]
) -> Operation:
    key: tuple[Any, ...] = (kind, expression, call.layouts, operand_count, call.has_result, current_defaults())
    if keywords:
        if "on_zero" in keywords:
            limits.check_nesting(keywords["on_zero"], "on_zero")
            key += (repr(keywords["on_zero"]),)  # Otherwise -0.0 and 0.0 would share a key.
        try:
            hash(tuple(keywords.values()))
        except TypeError:
            try:
                keywords = {name: _frozen(value) for name, value in keywords.items()}
                hash(tuple(keywords.values()))
            except (TypeError, RecursionError):
                _check_nesting(keywords)
                return _operation.__wrapped__(*key, **with_functions_recorded(keywords))
    try:
        return _operation(*key, **keywords)
    except _UnrecordedError:
        pass
    return _operation(*key, **with_functions_recorded(keywords))


def _check_nesting(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        try:
            limits.check_nesting(value, name)
        except InvalidValueError as error:
            raise error from None  # The context may be a RecursionError, with its thousand frames.


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@lru_cache(maxsize=CAPACITY, typed=True)
def _operation(
    kind: Any,
    expression: str | Subscripts,
    fields: tuple[LayoutFields, ...],
    operand_count: int,
    has_out: bool,
    defaults: Settings,
    /,
    *_distinctions: str,
    **keywords: Any,
) -> Operation:
    _check_nesting(keywords)
    if holds_functions(keywords):
        raise _UnrecordedError
    layouts = [Layout(*layout) for layout in fields]
    if "autotune" not in dict(defaults):
        keywords.setdefault("autotune", Autotune.INCREMENTAL)
    if has_out:
        keywords["out"] = layouts[-1]
    operation: Operation = kind(expression, *layouts[:operand_count], **keywords)
    if len(layouts) > operand_count and not has_out and keywords.get("dtype") is None:
        # Unlike a constructor, a function is given C, so C takes part in promotion.
        types = [operation._spec.typed.result_dtype, dtypes.parse_dtype(layouts[-1].dtype, "the dtype of c")]
        operation = kind(expression, *layouts[:operand_count], **keywords | {"dtype": dtypes.promote(types)})
    return operation
