"""Packing copies and other helper problems go through the planner. The fake GPU's times here are made up."""

import json
import os
import re
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

import tensorops as to
from tensorops.runtime.device import get_device
from tensorops.tuning import candidate_list, planner
from tests.support.fake_cuda import cupy, machine, on_fake_cuda

AMPLE = 10_000
"""A budget that no test uses up, however busy the machine."""


class KernelsWin:
    """A test bed on which a generated kernel is faster than anything else."""

    def launcher(self, executable, scalars):
        return type(executable).__name__

    def seconds(self, launch, repeats):
        return 0.1 if launch == "LoadedKernel" else 0.2


@contextmanager
def timing_in_an_empty_store():
    """Yield a folder, and the mock that is called once for each problem that is timed."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TENSOROPS_CACHE_DIR=folder),
        mock.patch.object(get_device("cuda:0"), "test_bed", return_value=nullcontext(KernelsWin())) as test_bed,
    ):
        yield Path(folder), test_bed


def mixed_operands():
    """cuTENSOR and cuBLASLt must both convert the second."""
    return cupy.empty((2048, 2048), "float64"), cupy.empty((2048, 2048), "float32")


def mixed_product(**options):
    return to.Contraction("ik,kj->ij", *mixed_operands(), **{"engine": "cutensor", "tune_seconds": AMPLE} | options)


def helpers_of(operation):
    """Return the purpose, engine and basis of each helper that `explain` shows."""
    return re.findall(r"^    ([a-z ]+), .*?: (\w+) \(.*\), chosen by (\D+?)(?: \d.*)?$", str(operation.explain()), re.M)


def launches_of(operation):
    operation.plan()
    machine.launches.clear()
    operation.execute(*mixed_operands())
    return [launch.source or launch.name for launch in machine.launches]


@on_fake_cuda
def test_explain_shows_each_kind_of_helper_under_its_step():
    assert helpers_of(mixed_product()) == [("packing copy", "cutensor", "the cost model")]
    a, b = cupy.empty((651, 333), "float16"), cupy.empty((333, 471), "float16")
    with mock.patch("tensorops.engines.gemm._packed", return_value=[]):
        purposes = [helper[0] for helper in helpers_of(to.Contraction("ik,kj", a, b, engine="gemm"))]
    assert purposes == ["packing copy", "packing copy", "zero padding", "unpacking copy"]
    long = cupy.empty((64, 2**18), "float32")
    split = to.Contraction("ik,jk", long, long, engine="kernels")
    assert helpers_of(split) == [("sum of the splits", "kernels", "the cost model")]


@on_fake_cuda
def test_the_kernel_for_a_zero_scalar_is_planned_by_the_first_call_that_needs_it():
    a = cupy.empty((64, 64), "float64")
    operation = to.Contraction("ik,kj", a, a, engine="gemm")
    operation.execute(a, a)
    assert helpers_of(operation) == []
    for _ in range(2):
        operation.execute(a, a, alpha=0)
    assert helpers_of(operation) == [("kernel for a zero scalar", "kernels", "the cost model")]


@on_fake_cuda
def test_a_copy_that_many_candidates_need_is_planned_once():
    with (
        timing_in_an_empty_store(),
        mock.patch.object(planner.Planner, "_time_helpers"),
        mock.patch.object(candidate_list, "build_decision", wraps=candidate_list.build_decision) as build,
    ):
        mixed_product(autotune="measure").plan()
    families = [call.args[1].family for call in build.call_args_list]
    assert families.count("packed contraction") > 1
    assert families.count("permutation") == 1


@on_fake_cuda
def test_only_the_helpers_of_the_winner_are_timed_and_the_store_recalls_them():
    with timing_in_an_empty_store() as (_, test_bed):
        tuned = mixed_product(autotune="measure", engine="gemm", precision="strict")
        assert helpers_of(tuned) == [("packing copy", "kernels", "timing")]
        assert test_bed.call_count == 2
        recalled = mixed_product(autotune="incremental", engine="gemm", precision="strict")
        assert helpers_of(recalled) == [("packing copy", "kernels", "the plan store")]
        assert launches_of(recalled) == launches_of(tuned) != launches_of(mixed_product(engine="gemm"))
        fixed = mixed_product(autotune="measure", engine="gemm", precision="strict", deterministic=True)
        assert helpers_of(fixed) == [("packing copy", "cutensor", "the cost model")]
        assert test_bed.call_count == 2


@on_fake_cuda
def test_helpers_are_not_timed_once_their_step_has_spent_the_budget():
    with timing_in_an_empty_store() as (_, test_bed), mock.patch.object(planner, "time") as clock:
        clock.monotonic.side_effect = lambda: test_bed.call_count * AMPLE
        assert helpers_of(mixed_product(autotune="measure")) == [("packing copy", "cutensor", "the cost model")]
        assert test_bed.call_count == 1


@on_fake_cuda
def test_a_plan_file_holds_the_timed_helpers_in_format_2():
    with timing_in_an_empty_store() as (folder, _):
        tuned, loaded, file = mixed_product(autotune="measure"), mixed_product(), folder / "plan.json"
        loaded.save_plan(file)
        assert json.loads(file.read_text())["format"] == 1
        tuned.save_plan(file)
        fields = json.loads(file.read_text())
        assert fields["format"] == 2
        loaded.load_plan(file)
        assert helpers_of(loaded) == [("packing copy", "kernels", "an earlier decision")]
        assert launches_of(loaded) == launches_of(tuned)
        loaded.save_plan(file)
        assert json.loads(file.read_text()) == fields

        (helper,) = fields["steps"][0]["helpers"]
        helper["candidate"] = "withdrawn"
        file.write_text(json.dumps(fields))
        loaded.load_plan(file)
        assert helpers_of(loaded) == [("packing copy", "cutensor", "the cost model")]
        del helper["problem"]
        file.write_text(json.dumps(fields))
        with pytest.raises(ValueError, match=re.escape("steps[0].helpers[0] has no 'problem'")):
            loaded.load_plan(file)
