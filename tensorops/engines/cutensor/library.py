"""The loaded cuTENSOR library, and its handle on each device."""

import threading
from functools import cache

from nvmath.bindings import cutensor

from tensorops.runtime.device import Device, missing_library


@cache
def version() -> str:
    try:
        number = cutensor.get_version()  # This loads the library, and looks in pip's folders too.
    except Exception as error:  # The bindings and their loader share no narrower type.
        raise missing_library("cuTENSOR", error) from error
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


class Handle:
    """A handle that lives as long as the process. It has a lock, as cuTENSOR's planning may not be thread-safe."""

    def __init__(self) -> None:
        version()
        self.pointer: int = cutensor.create()
        self.planning = threading.Lock()


@cache
def handle_for(device: Device) -> Handle:
    with device.active():
        return Handle()
