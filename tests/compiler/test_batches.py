"""Which tiny steps share a launch. That needs no GPU."""

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler.batches import gather
from tensorops.compiler.schedule import Step, Storage, count_reads
from tensorops.engines.kernels.batch import MOST_POINTERS
from tests.support import networks
from tests.support.schedules import schedule_of


def steps_of(network, backward):
    operation = to.Contraction(*networks.interleaved(*network), optimize="greedy")
    return schedule_of(operation, wanted=tuple(range(len(operation._spec.operands) * backward))).steps


NETWORKS = {
    "chain": lambda rng: networks.chain(list(rng.random((400, 3, 3)))),
    "small bonds": lambda rng: networks.grid(rng, 12, 2),
    "large bonds": lambda rng: networks.grid(rng, 6, 5, open_legs=2),
    "tangle": lambda rng: networks.tangle(rng, 300),
}


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_step_runs_once_after_its_inputs_in_few_launches(name, backward):
    steps = steps_of(NETWORKS[name](np.random.default_rng(0)), backward)
    launches = [[launch] if isinstance(launch, Step) else launch.steps for launch in gather(steps)]
    assert sorted(id(step) for launch in launches for step in launch) == sorted(map(id, steps))
    written, all_reads = set(), count_reads(steps)
    for launch in launches:
        reads, writes = count_reads(launch), {step.output.buffer for step in launch}
        inner = {buffer for buffer in writes if 0 < reads[buffer] == all_reads[buffer]}
        assert len((reads.keys() | writes) - inner) <= MOST_POINTERS
        for step in launch:
            assert written >= {view.buffer for view in step.inputs if view.buffer.storage is Storage.TEMPORARY}
            written.add(step.output.buffer)
    assert len(launches) <= len(steps) / (1 if name == "large bonds" else 4)
