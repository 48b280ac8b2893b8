"""`python -m bench blocks` on a GPU: beside cuTENSOR's block-sparse steps and our call on the dense forms."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import cupy

import tensorops as to
from bench import suites
from bench.blocks import EXPRESSION, OUTPUT, ROUNDS, SECONDS_IN_A_TURN, TERMS, TOLERANCE, block_tensors, problem
from bench.programs import common
from tensorops.base.block_structure import BlockStructure
from tensorops.base.dtypes import FLOAT64
from tensorops.base.layout import packed_layout
from tensorops.base.options import Options
from tensorops.engines.cutensor.blocks import BlockSparsePlan
from tensorops.engines.decision import Request
from tensorops.problem.blocks import BlockProblem, BlockTable, LabelledBlocks, reached
from tensorops.runtime.device import get_device

STEPS = ((4, "wcstb"), (1, "ctbxu"), (2, "cbuyv"), (3, OUTPUT))
"""The order by hand: the first operand meets each of these in turn, and leaves these modes."""
CALLS_OF_A_STRUCTURE, MOST_REPEATS = 10, 200


def _seconds(call: Callable, repeats: int = 1) -> float:
    def repeat() -> None:
        for _ in range(repeats):
            call()

    return common.timed(common.synchronizer("cuda"), repeat)[1] / repeats


class CutensorSteps:
    """The blocks are matched, and the results allocated, outside the clock."""

    def __init__(self, tensors: list[to.BlockTensor]) -> None:
        operands = [LabelledBlocks(tuple(map(ord, term)), x.structure) for term, x in zip(TERMS, tensors, strict=True)]
        self._steps, last, self.data = [], operands[0], tensors[0].data
        for number, modes in STEPS:
            factors = last, operands[number]
            last = reached(factors, tuple(map(ord, modes)))
            arrays = self.data, tensors[number].data, cupy.empty((last.structure.size,))
            layouts = [packed_layout(x.shape, FLOAT64, "cuda:0") for x in arrays]
            self._steps.append((BlockProblem.of(BlockTable(factors, (False, False), last), layouts, FLOAT64), arrays))
            self.data = arrays[-1]

    def planned(self) -> Callable[[], object]:
        request = Request(get_device("cuda:0"), Options(), 0)
        plans = [BlockSparsePlan(step, request) for step, _ in self._steps]
        workspace = cupy.empty((max(256, *(plan.workspace_bytes for plan in plans)),), "uint8")
        launches = [
            plan.launcher([x.data.ptr for x in arrays], (1,), workspace.data.ptr, 0)
            for plan, (_, arrays) in zip(plans, self._steps, strict=True)
        ]
        return lambda _kept_alive=workspace: [launch() for launch in launches]


def _with_unused_sections(tensor: to.BlockTensor, count: int) -> to.BlockTensor:
    """The same blocks in a structure that no cache has seen."""
    sections = [(*own, *[1] * count) for own in tensor.sections]
    return to.BlockTensor.from_flat(BlockStructure.of(sections, tensor.structure.coordinates), tensor.data)


def _new_structures(tensors: list[to.BlockTensor], peer: CutensorSteps) -> dict[str, float]:
    """Planning and ten calls."""
    ours, theirs, kept = [], [], []

    def plan_and_call() -> None:
        kept.append(call := peer.planned())
        for _ in range(CALLS_OF_A_STRUCTURE):
            call()

    for count in range(1, 2 + ROUNDS):
        new = [_with_unused_sections(x, count) for x in tensors]
        ours.append(CALLS_OF_A_STRUCTURE * _seconds(partial(to.einsum, EXPRESSION, *new), CALLS_OF_A_STRUCTURE))
        theirs.append(_seconds(plan_and_call))
        kept.clear()
    return {"tensorops": min(ours), "cutensor": min(theirs)}


def _measure(case: dict, autotune: str) -> dict:
    tensors = [x.with_data(cupy.asarray(x.data)) for x in block_tensors(*problem(case))]
    peer, wholes = CutensorSteps(tensors), [x.to_dense() for x in tensors]
    with (
        to.Contraction(EXPRESSION, *tensors) as plain,
        to.Contraction(EXPRESSION, *tensors, autotune=autotune) as tuned,
        to.Contraction(EXPRESSION, *wholes, autotune=autotune) as dense,
    ):
        calls = {"tensorops": plain.bind(*tensors), "tuned": tuned.bind(*tensors), "dense": dense.bind(*wholes)}
        calls["cutensor"] = peer.planned()
        ours, again, whole, _ = (call() for call in calls.values())
        pairs = (ours.data, peer.data), (again.data, peer.data), (ours.to_dense(), whole)
        errors = [common.relative_error(*pair) for pair in pairs]
        repeats = {name: min(MOST_REPEATS, 1 + int(SECONDS_IN_A_TURN / _seconds(call))) for name, call in calls.items()}
        turns = [{name: _seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(ROUNDS)]
        row = {"name": case["name"], "seconds": {name: min(turn[name] for turn in turns) for name in calls}}
        row["plans"] = [str(op.explain()) for op in (plain, tuned)]
    return row | {"new": _new_structures(tensors, peer), **common.verdict(errors, TOLERANCE)}


def run(arguments: Namespace) -> list[dict]:
    print("\nblock-sparse contractions on the GPU, in float64", flush=True)
    rows = []
    for case in suites.load("blocks", arguments.only):
        rows.append(row := _measure(case, arguments.autotune[0]))
        print(
            f"{row['name']:14}{common.columns(row['seconds'], 'us')}  | planning and ten calls: "
            f"{common.columns(row['new'], 'ms')}  ({'WRONG, ' * row['wrong']}error {row['error']:.0e})",
            flush=True,
        )
        to.clear_cache()
        cupy.get_default_memory_pool().free_all_blocks()
    for title, key, peer in [
        ("a bound call", "seconds", "cutensor"),
        ("a bound call", "seconds", "dense"),
        ("planning and ten calls", "new", "cutensor"),
    ]:
        speeds = [row[key][peer] / row[key]["tensorops"] for row in rows]
        print(f"{title} over {peer}: mean {statistics.geometric_mean(speeds):.2f}x, worst {min(speeds):.2f}x")
    return rows
