"""Several executables run as one, passing data through buffers in the workspace."""

from collections.abc import Sequence
from functools import partial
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
        shared = round_up(buffer_bytes, FULL_ALIGNMENT)
        self.workspace_bytes, self._links = shared, []
        for executable, places, scalars, workspace in links:
            self._links.append((executable, places, scalars, shared if workspace is None else workspace.offset))
            if workspace is None and executable.workspace_bytes:
                self.workspace_bytes = max(self.workspace_bytes, shared + executable.workspace_bytes)

    def part_launcher(
        self, number: int, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int
    ) -> Launch:
        executable, places, own_scalars, offset = self._links[number]
        own = []
        for place in places:
            own.append(pointers[place] if type(place) is int else workspace + place[0])  # type: ignore[index]
        return executable.launcher(own, scalars if own_scalars is None else own_scalars, workspace + offset, stream)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        launches = [self.part_launcher(n, pointers, scalars, workspace, stream) for n in range(len(self._links))]
        return partial(launch_all, launches)


def launch_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()
