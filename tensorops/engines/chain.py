"""Several executables run as one, passing data through buffers in the workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorops.problem.layout import FULL_ALIGNMENT
from tensorops.problem.sizes import round_up
from tensorops.runtime.executable import Executable, Launch, Scalars


class Buffer(NamedTuple):
    offset: int


Place = int | Buffer
"""A position in the call's pointers, or a buffer."""


class Link(NamedTuple):
    executable: Executable
    places: tuple[Place, ...]
    scalars: Scalars | None = (1,)
    """None for the one link that gets the call's own."""


class Chain:
    """The links' own workspace comes after the buffers, and is shared by them all."""

    def __init__(self, links: Sequence[Link], buffer_bytes: int) -> None:
        self._links = tuple(links)
        self._buffer_bytes = round_up(buffer_bytes, FULL_ALIGNMENT)
        self.workspace_bytes = self._buffer_bytes + max((link.executable.workspace_bytes for link in links), default=0)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        launches = [
            link.executable.launcher(
                [workspace + place.offset if isinstance(place, Buffer) else pointers[place] for place in link.places],
                scalars if link.scalars is None else link.scalars,
                workspace + self._buffer_bytes,
                stream,
            )
            for link in self._links
        ]

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all
