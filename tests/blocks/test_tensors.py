"""The container of block-sparse tensors."""

import copy
import pickle

import numpy as np
import pytest

import tensorops as to
from tests.blocks.devices import dense, on
from tests.support.block_tensors import DTYPES, pattern, random_blocks

SECTIONS = [[2, 0, 3], [4, 1], [1, 2]]


@pytest.fixture
def tensor(backend):
    return on(backend, random_blocks(np.random.default_rng(1), SECTIONS, np.complex128))[0]


def test_data_holds_copies_of_the_blocks_in_sorted_order(backend):
    late, early = on(backend, np.arange(6.0).reshape(2, 3).T, np.full((2, 4), 7.0))
    tensor = to.BlockTensor([[2, 3], [4, 1, 2]], {(1, 2): late, (0, 0): early})
    late[...] = 0
    assert tensor.data.tolist() == [7] * 8 + [0, 3, 1, 4, 2, 5]
    assert (tensor.shape, tensor.sections, list(tensor.blocks)) == ((5, 7), ((2, 3), (4, 1, 2)), [(0, 0), (1, 2)])
    tensor.blocks[1, 2][0, 0] = 9
    assert tensor.data[8] == 9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sections", [SECTIONS, [[30, 1], [40, 2]], [[1]], [], [[], [2]], [[0], [0]]])
def test_the_dense_form_comes_back(backend, sections, dtype):
    whole = dense(tensor := random_blocks(np.random.default_rng(2), sections, dtype, 0.7))
    np.testing.assert_array_equal(backend.get(on(backend, tensor)[0].to_dense()), whole, strict=True)
    again = to.BlockTensor.from_dense(backend.put(np.array(whole, order="F")), sections)
    np.testing.assert_array_equal(dense(again), whole, strict=True)
    assert list(again.blocks) == [where for where, block in tensor.blocks.items() if block.any()]


def test_arithmetic_unites_blocks(backend, tensor):
    (other,) = on(backend, random_blocks(np.random.default_rng(3), SECTIONS, np.float32))
    result = sum([tensor.conj() * 2, -other / 4]) - np.float64(3) * tensor
    np.testing.assert_array_equal(dense(result), dense(tensor).conj() * 2 - dense(other) / 4 - 3 * dense(tensor))
    np.testing.assert_array_equal(pattern(result), np.maximum(pattern(tensor), pattern(other)))


@pytest.mark.parametrize("axes", [(), (2, 0, 1), ((-1, 1, 0),), ([0, 1, 2],)])
def test_transpose(backend, tensor, axes):
    np.testing.assert_array_equal(dense(moved := tensor.transpose(*axes)), dense(tensor).transpose(*axes))
    assert not backend.xp.may_share_memory(moved.data, tensor.data)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x * 1])
def test_equal_structures_are_one_object(tensor, again):
    other = again(tensor)
    assert other.structure is tensor.structure
    np.testing.assert_array_equal(dense(other.data), dense(tensor.data))


def test_with_data_takes_a_view(backend, tensor):
    flat = backend.put(np.arange(2.0 * tensor.data.size)[::-2])
    other = tensor.with_data(flat)
    assert other.data is flat
    np.testing.assert_array_equal(dense(other.to_dense()), dense(other))


def test_the_dense_form_may_have_any_size():
    sections = [[2, 10**15, 3]] * 3
    tensor = to.BlockTensor(sections, {(0, 2, 0): np.ones((2, 3, 2))})
    assert to.einsum("ijk,ljm->iklm", tensor, tensor.transpose()).data.tolist() == [3] * 16
    with pytest.raises(ValueError, match="the dense form has more than"):
        tensor.to_dense()


@pytest.mark.parametrize(
    ("sections", "blocks", "kind", "message"),
    [
        ([[2], [3]], {(0, 0): np.ones((3, 2))}, ValueError, r"block \(0, 0\) has shape \(3, 2\).*\(2, 3\)"),
        ([[2], [3]], {(0, 1): np.ones((2, 3))}, ValueError, r"block \(0, 1\) is out of range"),
        ([[2], [3]], {(0, -1): np.ones((2, 3))}, ValueError, r"block \(0, -1\) is out of range"),
        ([[2], [3]], {0: np.ones((2, 3))}, ValueError, r"block \(0,\) is out of range"),
        ([[1]], {(0.0,): [1]}, TypeError, "integers"),
        ([[1]], {(0,): ["a"]}, TypeError, r"block \(0,\) holds"),
        ([[1]], {(0,): np.ones(1, np.float16)}, TypeError, "not float16"),
        ([[1]], [np.ones(1)], TypeError, "must map"),
        ([2, 3], {}, TypeError, "each mode's extents"),
        ([[2, -1]], {}, ValueError, "negative"),
    ],
)
def test_bad_blocks(sections, blocks, kind, message):
    with pytest.raises(kind, match=message) as caught:
        to.BlockTensor(sections, blocks)
    assert isinstance(caught.value, to.TensorOpsError)


def test_blocks_of_two_libraries():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"block \(1,\) is a torch array on cpu, but block \(0,\) is a numpy"):
        to.BlockTensor([[1, 1]], {(0,): np.ones(1), (1,): torch.ones(1)})


@pytest.mark.parametrize(
    "fill",
    [np.exp, np.asarray, lambda x: x + 1, lambda x: x * x, lambda x: to.reduce("ijk->i", x, op="max")],
)
def test_nothing_makes_it_dense_unasked(tensor, fill):
    with pytest.raises(TypeError):
        fill(tensor)
