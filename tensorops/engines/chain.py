"""Several executables run as one, passing data through buffers in the workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.runtime.executable import Executable, Launch, Scalars


class WorkspaceOffset(NamedTuple):
    offset: int


Place = int | WorkspaceOffset
"""A position in the call's pointers, or a buffer."""


class Link(NamedTuple):
    executable: Executable
    places: tuple[Place, ...]
    scalars: Scalars | None = (1,)
    """None for a link that gets the call's own."""
    workspace: WorkspaceOffset | None = None
    """Without a place of its own, it comes after the buffers, and is shared with the other links."""


class Chain:
    def __init__(self, links: Sequence[Link], buffer_bytes: int) -> None:
        self._links = tuple(links)
        self._shared = WorkspaceOffset(round_up(buffer_bytes, FULL_ALIGNMENT))
        sharing = (link.executable.workspace_bytes for link in links if link.workspace is None)
        self.workspace_bytes = self._shared.offset + max(sharing, default=0)

    def part_launcher(
        self, number: int, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> Launch:
        link = self._links[number]
        return link.executable.launcher(
            [
                workspace + place.offset if isinstance(place, WorkspaceOffset) else pointers[place]
                for place in link.places
            ],
            scalars if link.scalars is None else link.scalars,
            workspace + (link.workspace or self._shared).offset,
            stream,
        )

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        launches = [self.part_launcher(n, pointers, scalars, workspace, stream) for n in range(len(self._links))]

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all
