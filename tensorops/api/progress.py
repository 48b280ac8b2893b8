"""The bar that `progress=True` shows."""

import contextvars
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from tensorops.compiler.loops import on_slice
from tensorops.runtime.device import Device


class ProgressBar(tqdm):  # type: ignore[type-arg]  # Only its stubs are generic.
    """The time left follows this run's mean rate, since an executor's results come in bursts."""

    def __init__(self, slices: int, shown: bool = True, done: int = 0, earlier_rate: float | None = None) -> None:
        """Until this run has a rate, a resumed one shows the `earlier_rate`, in slices a second."""
        self._earlier_rate = earlier_rate
        super().__init__(total=slices, initial=done, unit="slice", disable=not shown, smoothing=0, miniters=1)

    @property
    def format_dict(self) -> dict[str, Any]:
        fields = dict(super().format_dict)
        return fields | {"rate": self._earlier_rate} if fields["n"] == fields.get("initial") else fields


def watched(run: Callable[[], Any], device: Device) -> Any:
    """Show the slices or the tiles of an ordinary call, which tells their number only once it runs."""

    def report(slices: int, stream: int) -> None:
        device.wait_for(stream)
        if bar.total != slices:  # Planning is over, and its time says nothing of the time left.
            bar.total, bar.initial = slices, 1
            bar.unpause()
        bar.update()

    with ProgressBar(1) as bar:
        context = contextvars.copy_context()
        context.run(on_slice.set, report)
        result = context.run(run)
        bar.update((bar.total or 0) - bar.n)
    return result
