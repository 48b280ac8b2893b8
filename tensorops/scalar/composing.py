"""Joining typed functions into one straight-line `Function`."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.scalar.function import Action, Conversion, Function, FunctionStep, Literal
from tensorops.scalar.stored_text import function_name


class _Argument(NamedTuple):
    key: Hashable
    dtype: DType
    arguments: tuple[()] = ()


class Composer:
    """Collects arguments and steps. Each method returns the place of a value, and equal steps share one."""

    def __init__(self) -> None:
        self._places: dict[_Argument | FunctionStep, int] = {}
        self._values: list[_Argument | FunctionStep] = []

    def _add(self, value: _Argument | FunctionStep) -> int:
        if value not in self._places:
            self._places[value] = len(self._values)
            self._values.append(value)
        return self._places[value]

    def argument(self, key: Hashable, dtype: DType) -> int:
        return self._add(_Argument(key, dtype))

    def literal(self, number: complex, dtype: DType) -> int:
        return self._add(FunctionStep(Literal(dtypes.scalar_as(number, dtype).tobytes(), dtype), (), dtype))

    def converted(self, place: int, dtype: DType) -> int:
        same = self._values[place].dtype == dtype
        return place if same else self._add(FunctionStep(Conversion(dtype), (place,), dtype))

    def apply(self, action: Action, *places: int) -> int:
        """Convert the arguments as the action needs. A function's steps are copied, and not nested."""
        signature = action.signature([self._values[place].dtype for place in places])
        values = list(map(self.converted, places, signature.arguments))
        if not isinstance(action, Function):
            return self._add(FunctionStep(action, tuple(values), signature.result))
        for inner, arguments, dtype in action.steps:
            own = tuple([values[place] for place in arguments])
            values.append(
                self.apply(inner, *own) if isinstance(inner, Function) else self._add(FunctionStep(inner, own, dtype))
            )
        return values[action.result]

    def function(self, result: int) -> tuple[Function, list[Hashable]]:
        """The function of one value, with only the steps that it needs, and the keys of its arguments."""
        needed = {result}
        for place in reversed(range(result + 1)):
            if place in needed:
                needed.update(self._values[place].arguments)
        in_order = sorted(needed, key=lambda place: (isinstance(self._values[place], FunctionStep), place))
        numbers, values = {place: n for n, place in enumerate(in_order)}, [self._values[place] for place in in_order]
        arguments = [value for value in values if isinstance(value, _Argument)]
        steps = tuple(
            step._replace(arguments=tuple(numbers[place] for place in step.arguments))
            for step in values
            if isinstance(step, FunctionStep)
        )
        fields = tuple(argument.dtype for argument in arguments), steps, numbers[result], None
        return Function(*fields, function_name(*fields)), [argument.key for argument in arguments]


def flattened(function: Function) -> tuple[Function, Sequence[int]]:
    """The same without nested functions or dead steps, and the positions of the arguments that it reads."""
    composer = Composer()
    result = composer.apply(function, *map(composer.argument, range(len(function.parameters)), function.parameters))
    return composer.function(result)  # type: ignore[return-value]
