"""Which tiny steps share a launch. That needs no GPU."""

import numpy as np
import pytest

import tensorops as to
from tensorops.compiler.batches import gather
from tensorops.compiler.schedule import CallSignature
from tensorops.compiler.steps import Step, Temporary, count_reads
from tensorops.engines.kernels.batch import MOST_POINTERS
from tests.support import networks


def steps_of(network, backward):
    operation = to.Contraction(*networks.interleaved(*network), optimize="greedy")
    inputs, result, *_ = operation._spec.signature
    signature = CallSignature(inputs, result, wanted=tuple(range(len(inputs) * backward)))
    return operation._plans.drafter.draft(signature, operation._plans.path).outline.schedule.steps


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
    launches = [[launch] if isinstance(launch, Step) else launch for launch in gather(steps)]
    assert sorted(id(step) for launch in launches for step in launch) == sorted(map(id, steps))
    written, all_reads = set(), count_reads(steps)
    for launch in launches:
        reads, writes = count_reads(launch), {step.output.spot for step in launch}
        inner = {spot for spot in writes if 0 < reads[spot] == all_reads[spot]}
        assert len((reads.keys() | writes) - inner) <= MOST_POINTERS
        for step in launch:
            assert written >= {tensor.spot for tensor in step.inputs if isinstance(tensor.spot, Temporary)}
            written.add(step.output.spot)
    assert len(launches) <= len(steps) / (1 if name == "large bonds" else 4)
