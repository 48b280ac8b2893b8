"""The pass that orders a program's nodes so that few intermediates are alive at once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorops.compiler.programs.nodes import accumulates, is_view
from tensorops.ir.computation import Computation, Node, Value

Size = Callable[[Value], int]
"""The bytes that an intermediate takes in the arena."""


def in_lean_order(computation: Computation, size: Size) -> Computation:
    """Go depth first, and run a node at once if it frees as much memory as it takes."""
    sources = _sources(computation.nodes)
    readers, unread = defaultdict[Value, list[Node]](list), defaultdict[Value, int](int)
    missing, results = {}, {node.result for node in computation.nodes}
    for node in computation.nodes:
        needed = results.intersection(operand.value for operand in node.operands)
        missing[node.result] = len(needed)
        for value in needed:
            readers[value].append(node)
        for value in sources[node.result]:
            unread[value] += 1
    done: dict[Value, Node] = {}
    for first in _depth_first(computation, size):
        pending = [] if first.result in done else [first]
        while pending:
            node = pending.pop()
            done[node.result] = node
            for value in sources[node.result]:
                unread[value] -= 1
            for reader in readers[node.result]:
                missing[reader.result] -= 1
                if not missing[reader.result] and _is_worth_running(reader, sources, unread, size):
                    pending.append(reader)
    return replace(computation, nodes=tuple(done.values()))


def _is_worth_running(
    node: Node, sources: Mapping[Value, Sequence[Value]], unread: Mapping[Value, int], size: Size
) -> bool:
    """A small result is worth having early too, as it brings nearer the end of what it reads."""
    read = sources[node.result]
    freed = sum(size(value) for value in read if unread[value] == 1)
    return is_view(node) or size(node.result) <= max(freed, sum(map(size, read)) // 8)


def _sources(nodes: Sequence[Node]) -> dict[Value, list[Value]]:
    """For each result, the intermediates whose memory its node reads, so with a view's owner in place of the view."""
    owners: dict[Value, Value] = {}
    sources = {}
    for node in nodes:
        read = [owners[operand.value] for operand in node.operands if operand.value in owners]
        sources[node.result] = list(dict.fromkeys(read))
        if read or not is_view(node):
            owners[node.result] = read[0] if is_view(node) else node.result
    return sources


def _depth_first(computation: Computation, size: Size) -> Iterator[Node]:
    """Of a node's operands, the one whose peak most exceeds its own size comes first."""
    writers, peaks, children = {node.result: node for node in computation.nodes}, dict[Value, int](), {}
    for node in computation.nodes:
        own = dict.fromkeys(operand.value for operand in node.operands if operand.value in writers)
        children[node.result] = ordered = sorted(own, key=lambda value: size(value) - peaks[value])
        if accumulates(node) and node.operands[-1].value in own:  # Or every link of a long chain would wait for it.
            ordered.sort(key=node.operands[-1].value.__ne__)
        held = peak = 0
        for value in ordered:
            peak, held = max(peak, held + peaks[value]), held + size(value)
        peaks[node.result] = max(peak, held + size(node.result))
    seen, pending = set[Value](), [(value, False) for value in reversed(computation.outputs) if value in writers]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            yield writers[value]
        elif value not in seen:
            seen.add(value)
            pending += [(value, True), *((child, False) for child in reversed(children[value]))]


def bytes_alive(nodes: Sequence[Node], whole_size: Size, uncounted: Collection[Value]) -> list[int]:
    """The bytes of the intermediates while each node runs. A sum that is accumulated counts once."""

    def size(value: Value) -> int:
        return 0 if value in uncounted else whole_size(value)

    sources, last_reads = _sources(nodes), dict[Value, int]()
    for position, node in enumerate(nodes):
        last_reads |= dict.fromkeys(sources[node.result], position)
    alive, found = 0, []
    for position, node in enumerate(nodes):
        ended = [value for value in sources[node.result] if last_reads[value] == position]
        alive += 0 if is_view(node) else size(node.result)
        addend = node.operands[-1].value if accumulates(node) else None
        found.append(alive - (size(addend) if addend and addend in ended else 0))
        alive -= sum(map(size, ended))
    return found
