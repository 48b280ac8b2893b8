"""Random block-sparse tensors and networks."""

import itertools

import numpy as np

import tensorops as to

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


def values(rng, shape, dtype=np.float64):
    """Small integers, whose sums are exact in any order."""
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def random_blocks(rng, sections, dtype=np.float64, share=0.5):
    places = [where for where in itertools.product(*(range(len(own)) for own in sections)) if rng.random() < share]
    shapes = [[own[n] for own, n in zip(sections, where, strict=True)] for where in places]
    return to.BlockTensor(
        sections, {x: values(rng, shape, dtype) for x, shape in zip(places, shapes, strict=True)}, dtype
    )


def dense(tensor):
    """The dense form, found without the product's own copying."""
    if not isinstance(tensor, to.BlockTensor):
        return np.asarray(tensor)
    whole, edges = (
        np.zeros(tensor.shape, np.asarray(tensor.data).dtype),
        [np.cumsum([0, *own]) for own in tensor.sections],
    )
    for where, block in tensor.blocks.items():
        whole[tuple(slice(*own[n : n + 2]) for own, n in zip(edges, where, strict=True))] = block
    return whole


def pattern(tensor):
    """One element for each place of a block, which is 1 if the block is stored."""
    marks = np.zeros([len(own) for own in tensor.sections])
    for where in tensor.blocks:
        marks[where] = 1
    return marks


def random_network(rng, dtype, longest=4):
    """An expression, which may have diagonals, batch modes and lone sums, and its operands."""
    cuts = {label: rng.integers(0, longest, rng.integers(1, 4)).tolist() for label in "abcde"}
    terms = ["".join(rng.choice(list(cuts), rng.integers(0, 4))) for _ in range(rng.integers(1, 5))]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, 4)])
    operands = [random_blocks(rng, [cuts[x] for x in term], dtype, rng.choice([0.4, 0.8, 1])) for term in terms]
    return f"{','.join(terms)}->{output}", operands
