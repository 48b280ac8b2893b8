"""Several executables run as one, passing data through buffers in the workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.runtime.executable import Executable, Launch, Scalars


class WorkspaceOffset(NamedTuple):
    offset: int


Place = int | WorkspaceOffset
"""Where a tensor is: at a position among the call's pointers, or in the workspace."""


class Link(NamedTuple):
    """One executable of a chain, with the place of each of its tensors."""

    executable: Executable
    places: tuple[Place, ...]
    scalars: Scalars | None = (1,)
    """None means that the executable gets the scalars of the call."""
    workspace: WorkspaceOffset | None = None
    """Where the executable's own workspace starts. With None, it shares one that follows the buffers."""


class Chain:
    """Runs its links in turn. The first `buffer_bytes` of its workspace hold the data that they pass on."""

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
