"""The short cuts that make a new structure cheap to plan, each against what it stands for."""

import inspect
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import tensorops as to
from tensorops.api.tracing.blocks import BlockExpression
from tensorops.api.tracing.structure import Structure, flatten, parts_of
from tensorops.base.block_structure import BlockStructure
from tensorops.base.layout import FULL_ALIGNMENT, HOST
from tensorops.engines.uploads import Uploads
from tensorops.paths.blocks import block_path, block_steps
from tensorops.paths.optimize import Finder
from tensorops.problem.blocks import LabelledBlocks
from tensorops.runtime.arrays import host_view
from tensorops.runtime.device import get_device
from tests.blocks.test_gpu_engines import on_the_fake
from tests.support.block_tensors import random_blocks, random_network
from tests.support.fake_cuda import on_fake_cuda


def test_a_step_is_given_the_products_that_it_would_find():
    rng = np.random.default_rng(0)
    for _ in range(300):
        expression, tensors = random_network(rng, np.float64)
        *terms, output = (tuple(map(ord, term)) for term in expression.replace("->", ",").split(","))
        operands = [LabelledBlocks(term, x.structure) for term, x in zip(terms, tensors, strict=True)]
        for table, _ in block_steps(operands, [False] * len(terms), output, block_path(operands, output, Finder.AUTO)):
            np.testing.assert_array_equal(table.products, replace(table).products, expression)
            assert table.result.structure is BlockStructure.of(*table.result.structure.fields)


def test_a_block_tensor_is_flattened_as_any_dataclass_is():
    tensor, leaves = random_blocks(np.random.default_rng(0), [[2, 3], [1, 2]]), []
    assert tensor.blocks is not None  # Reading them must add no attribute.
    kind, keys, parts = parts_of(tensor)
    assert flatten(tensor, leaves) == Structure(kind, keys, tuple(flatten(part, []) for part in parts))
    assert list(map(id, leaves)) == [id(tensor.data)]


def test_an_expression_states_the_parameters_of_its_call():
    expression = BlockExpression(to.Contraction, "i->i", {})
    stated, real = (inspect.signature(x).parameters.values() for x in (expression, expression.__call__))
    assert [(x.name, x.kind) for x in stated] == [(x.name, x.kind) for x in real]


def test_tables_share_a_block_that_lives_as_long_as_any_of_them():
    tables = [np.arange(3, dtype=np.int32), np.arange(0), np.arange(70), np.arange(5, 9, dtype=np.int32)]
    uploads = Uploads(get_device(HOST))
    places = list(map(uploads.add, tables))
    uploads.send()
    later = uploads.add(tables[0])
    uploads.send()
    for place, table in [(places[n], tables[n]) for n in (0, 2, 3)] + [(later, tables[0])]:
        assert (place.pointer - place.owner.pointer) % FULL_ALIGNMENT == 0
        np.testing.assert_array_equal(host_view(place.pointer, table.shape, table.strides, table.dtype), table)
    assert places[1].pointer == 0
    block = weakref.ref(places[0].owner)
    del places[:-1]
    assert block() is places[0].owner is not later.owner
    places.clear()
    assert block() is None


@on_fake_cuda
@pytest.mark.parametrize("autotune", ["none", "incremental", "measure"])
def test_tables_are_sent_together_and_before_any_launch(autotune):
    from tensorops.engines.kernels.sparse.kernel import _SparseStep

    expression, launcher, tables = "ac,ced,db,ab->e", _SparseStep.launcher, []

    def checked(step, *arguments):
        assert step.table.pointer
        tables.append(step.table)
        return launcher(step, *arguments)

    def launch_each(decisions, build, *_):
        """The fake cannot time anything."""
        for decision in decisions:
            build(decision).launcher([0, 0, 0], (1,), 0, 0)
        return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorops.runtime.cuda.gpu.Gpu.test_bed", nullcontext)
        patch.setattr("tensorops.tuning.timing.time_decisions", launch_each)
        patch.setattr(_SparseStep, "launcher", checked)
        to.einsum(expression, *on_the_fake(expression), autotune=autotune, engine="kernels")
    assert len({table.pointer for table in tables[-3:]}) == 3
    # A candidate that is timed has a block of its own, which is freed if it loses.
    assert (len({table.owner for table in tables}) == 1) == (autotune != "measure")
