"""Planning and running a contraction's backward pass, as one network with a result for each gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorops.network.gradients import GradientSchedule
from tensorops.network.plan import Plan
from tensorops.operations.lifecycle import Operation
from tensorops.operations.plan_book import Page, PlanBook
from tensorops.problem.errors import InvalidValueError, OutOfMemoryError
from tensorops.problem.layout import Layout
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call

_SELECTIONS_KEPT = 16

Zero = Callable[[list[Any]], object]
"""Fills arrays with zeros on their library's current stream."""


class BackwardPlans:
    """It outlives the operation, whose path and constants it shares."""

    def __init__(self, operation: Operation) -> None:
        self._statement, self._device = operation._statement, operation._device
        self._activity = operation._activity.backward = operation._activity.backward or Activity()
        self.path, self.constants = operation._book.path, operation._book.drafter.constants
        self._path_is_hurried = operation._book.path_is_hurried
        self._books: dict[tuple[int, ...], PlanBook] = {}

    def run(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...], zero: Zero) -> list[Any]:
        """The gradients of the `wanted` operands. `tensors` are those of the call, and then the result's gradient."""
        return self._activity.call(self._run, tensors, alpha, wanted, zero)

    def _run(self, tensors: Sequence[Any], alpha: Any, wanted: tuple[int, ...], zero: Zero) -> list[Any]:
        book, call = self._books.get(wanted) or self._open_book(wanted), Call(tensors)
        page = book.shortcuts.get(call.layouts)
        if page is None or page.calls_until_tuning < 0:
            page = self._page_for(book, call, wanted)
        page.calls_until_tuning -= 1
        try:
            return self._launch(page.plan, call, alpha, zero)
        except OutOfMemoryError:
            if not (call.has_result and book.economise(page)):
                raise
        call = Call(tensors)  # It lets go of the first attempt's gradients.
        return self._launch(page.plan, call, alpha, zero)

    def _open_book(self, wanted: tuple[int, ...]) -> PlanBook:
        if len(self._books) >= _SELECTIONS_KEPT:
            self._books.clear()
        book = PlanBook(self._statement, self._device, self._activity, self.path)
        book.drafter.constants, book.path_is_hurried = self.constants, self._path_is_hurried
        return self._books.setdefault(wanted, book)

    def _page_for(self, book: PlanBook, call: Call, wanted: tuple[int, ...]) -> Page:
        """Autograd does not notice a tensor whose `data` has been swapped for another shape."""
        statement, (*inputs, gradient) = self._statement, (Layout(*fields) for fields in call.layouts)
        if gradient.shape != (shape := statement.task.result_shape):
            raise InvalidValueError(f"the gradient has shape {gradient.shape}, but the result has shape {shape}")
        checked = statement.signature_of(inputs, None)
        signature = checked._replace(result=statement.placed(gradient, "the gradient"), wanted=wanted)
        return book.page_for(signature, self._device.is_capturing(call, None), call.layouts)

    def _launch(self, plan: Plan, call: Call, alpha: Any, zero: Zero) -> list[Any]:
        schedule = plan.schedule
        assert isinstance(schedule, GradientSchedule)
        call.scalars = (alpha,)
        gradients = call.allocate_results([tensor.layout for tensor in schedule.gradients.values()])
        if schedule.in_parts:
            zero(gradients)
        self._device.run(plan.executable, call, None, self._statement.options.blocking, self._activity)
        return gradients
