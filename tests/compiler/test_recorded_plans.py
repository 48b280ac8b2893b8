"""Paths, decisions, kernel sources and launches equal the recorded ones.

`tests/support/recorded_plans` says how to see a difference in full, and how to record again.
"""

from importlib.util import find_spec

import pytest

from tests.support.fake_cuda import Subprocess
from tests.support.recorded_plans import compact, read_record
from tests.support.recorded_plans.cases import CASES
from tests.support.recorded_plans.describing import describe

RECORDED = read_record()


@pytest.fixture(scope="module")
def gpu_process():
    with Subprocess() as process:
        yield process


@pytest.fixture(scope="module")
def cpu_process():
    with Subprocess(fake_cuda=False) as process:
        yield process


def test_the_record_has_exactly_the_cases():
    assert list(RECORDED) == list(CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_plan_equals_the_recorded_one(name, request):
    if CASES[name].gradients and not find_spec("torch"):
        pytest.skip("a backward pass needs PyTorch")
    process = request.getfixturevalue("gpu_process" if CASES[name].on_gpu else "cpu_process")
    assert compact(process.call(describe, name)) == RECORDED[name]
