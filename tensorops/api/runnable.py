"""What a function needs of its operation: checking a call's scalars, and running it now or on another thread."""

from contextlib import AbstractContextManager
from typing import Any

from tensorops.api.scalars import ScalarChecks
from tensorops.base.layout import Layout
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call
from tensorops.runtime.datasets import holds_hdf5_lock
from tensorops.runtime.device import Device

UNSCALED = (1,)
"""The scalars of a call that gives none. They need no check."""


class Runnable:
    __slots__ = ()

    _device: Device
    _activity: Activity
    _scalar_checks: ScalarChecks
    _result: Layout
    """How to allocate the result of a call without `out`."""

    def _accept(self, call: Call, scalars: tuple[Any, ...]) -> Call:
        call.scalars = scalars if scalars is UNSCALED else self._scalar_checks.checked(scalars)
        call.result_layout = self._result
        return call

    def _run(self, call: Call, stream: Any, blocking: bool = False) -> Any:
        """Run an accepted call, and return its result."""
        raise NotImplementedError

    async def _run_async(self, call: Call, stream: Any) -> Any:
        handed_over = self._activity.call(self._hand_over, call, stream)

        def run_to_completion(_keep_alive: object = (stream, call.storages())) -> Any:
            with handed_over as worker_stream:
                return self._run(call, worker_stream, blocking=True)

        if call.has_files and holds_hdf5_lock():
            return run_to_completion()
        return await self._activity.in_thread(run_to_completion)

    def _hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        self._allocate_result(call)  # Here, so that it belongs to the stream on which it will be used.
        return self._device.hand_over(call, stream)

    def _allocate_result(self, call: Call) -> None:
        with self._device.active():
            call.allocate_result()
