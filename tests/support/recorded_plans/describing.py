"""Running a case, and describing what was planned and launched in terms that do not depend on addresses."""

import hashlib
import json
import logging
import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.fake_cuda import cupy, machine, memory
from tests.support.recorded_plans import digest
from tests.support.recorded_plans.cases import CASES

# The default workspace follows from the size of the host's memory, which differs between machines.
_CPU_OPTIONS = {"workspace": "1GiB"}
_LOGGED = re.compile(r"\d+ step\(s\), .* of workspace|step \d+: .*(?=, chosen by)")


def describe(name):
    """A case's fields. Call it in a `Subprocess`, which must have the fake for a case on the GPU."""
    case = CASES[name]
    if case.on_gpu:
        return _on_gpu(case)
    return _backward(case) if case.gradients else _on_cpu(case)


def _build(case, operands, **more):
    function = [case.function] if case.function else []
    return case.kind(case.expression, *function, *operands, deterministic=True, **more | case.options)


def _variables(case, operands):
    return [operand for position, operand in enumerate(operands) if position not in case.options.get("constants", ())]


def _arguments(case, empty):
    """The operands, and the arrays that the call takes by keyword."""
    operands = [empty(shape, dtype) for shape, dtype in case.operands]
    keywords = {name: empty(case.result_shape, case.operands[0][1]) for name in case.keyword_arrays}
    return case.arrange(operands, keywords) if case.arrange else (operands, keywords)


def _plan_of(operation):
    explanation = operation.explain()
    with tempfile.TemporaryDirectory() as folder:
        operation.save_plan(file := Path(folder, "plan.json"))
        steps = json.loads(file.read_text())["steps"]
    return {
        "path": [list(step) for step in explanation.path],
        **{name: getattr(explanation, name) for name in ("slices", "flops", "workspace_bytes", "largest_intermediate")},
        "steps": [f"{step['engine']}: {step['candidate']}" for step in steps],
    }


# The GPU


def _on_gpu(case):
    from tensorops.runtime.cuda.graphs import repeating  # It needs CuPy, or the fake.

    operands, keywords = _arguments(case, np.ones if case.from_host else cupy.empty)
    out = {"out": keywords["out"]} if "out" in keywords else {}
    with _build(case, operands, device="cuda:0", **out) as operation, ThreadPoolExecutor(1) as executor:
        machine.launches.clear()  # The constructor copies constants, and `deterministic` does not govern that.
        operation.plan()
        planning = [work for work in machine.launches if work.name != "upload"]
        machine.launches.clear()
        spread = {"executor": executor} if case.on_executor else {}
        with repeating():  # Otherwise a short plan would show its graph only after many calls.
            result = getattr(operation, case.method)(*_variables(case, operands), **keywords, **case.scalars, **spread)
        call, description = list(machine.launches), _plan_of(operation)
    result = result[0] if isinstance(result, tuple) else result
    names = _PointerNames({f"operand{n}": x for n, x in enumerate(operands)} | keywords | {"result": result})
    launches = [_launch_text(work, names) for work in call]
    description |= {
        "result": f"{result.dtype}{list(result.shape)} strides={list(result.strides)}",
        "kinds": dict(sorted(Counter(work.name for work in call).items())),
        # The order in which an executor is given its slices depends on the timing of threads.
        "launches": sorted(launches) if case.on_executor else launches,
        "launches_in_planning": [_launch_text(work, names) for work in planning],
        "graph_edges": _graph_edges(call),
        "sources": sorted({work.source for work in planning + call if work.source}),
    }
    cupy.get_default_memory_pool().free_all_blocks()
    return {name: value for name, value in description.items() if value != []}


class _PointerNames:
    """Memory that is not an argument is numbered as it appears: `workspace` is a pool's, and `held` the driver's."""

    def __init__(self, arrays):
        self._names, self._counts = {}, Counter()
        for name, array in arrays.items():
            if isinstance(array, cupy.ndarray) and array.data.ptr:
                self._names.setdefault(memory.allocation_at(array.data.ptr), name)

    def of(self, pointer, allocation):
        if not pointer:
            return "null"
        if allocation not in self._names:
            kind = "held" if allocation.pool_stream is None else "workspace"
            content = f"<{hashlib.sha256(allocation.content).hexdigest()[:12]}>" if allocation.content else ""
            self._names[allocation] = f"{kind}{self._counts[kind]}{content if kind == 'held' else ''}"
            self._counts[kind] += 1
        return f"{self._names[allocation]}+{pointer - allocation.address}"


def _launch_text(work, names):
    pointers = " ".join(map(names.of, work.pointers, work.allocations))
    pointers = re.sub(r"(null ){3,}", lambda run: f"null*{run[0].count('null')} ", pointers)
    source = f" source={digest(work.source)}" if work.source else ""
    return f"{work.name}{source} ({pointers}) {work.details}"


def _graph_edges(launches):
    """For each node of a graph, the nodes that it waits for, leaving out those that another edge implies."""
    numbers, edges = {work: number for number, work in enumerate(launches) if work.in_graph}, []
    for work, number in numbers.items():
        implied = machine.ancestors(earlier for direct in work.predecessors for earlier in direct.predecessors)
        edges.append(f"{number} after {sorted(numbers[n] for n in work.predecessors - implied if n in numbers)}")
    return edges


# The CPU


def _on_cpu(case):
    operands, keywords = _arguments(case, np.ones)
    with _build(case, operands, **_CPU_OPTIONS) as operation, _logged_plans() as log:
        getattr(operation, case.method)(*_variables(case, operands), **keywords, **case.scalars)
        return {"log": log, **_plan_of(operation)}


def _backward(case):
    import torch

    operands = [
        torch.ones(shape, dtype=getattr(torch, dtype), requires_grad=position in case.gradients)
        for position, (shape, dtype) in enumerate(case.operands)
    ]
    with _build(case, operands, **_CPU_OPTIONS) as operation:
        result = operation.execute(*_variables(case, operands), **case.scalars)
        with _logged_plans() as log:
            result.backward(torch.ones_like(result))
        workspaces = [line for line in log if line.endswith("workspace")]
        return {**_plan_of(operation), "backward": workspaces, "backward_log": log}


@contextmanager
def _logged_plans():
    """Collect each plan's workspace and each step's candidate from the log, without the timings."""
    lines, logger, handler = [], logging.getLogger("tensorops"), logging.Handler()
    handler.emit = lambda record: lines.extend(_LOGGED.findall(record.getMessage()))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    assert lines, "nothing in the log describes a plan"
