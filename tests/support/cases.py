"""Seeded random expressions, data and layouts."""

import numpy as np

from tests.support.oracle import ALL_TYPES, BLAS_TYPES

_INPUT_VIEWS = (
    ["packed"] * 4 + ["transposed"] * 3 + ["sliced", "offset", "reversed", "broadcast", "window", "misaligned"]
)
_OUTPUT_VIEWS = ["packed", "transposed", "transposed", "sliced", "offset", "reversed", "misaligned"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    real = rng.standard_normal(shape)
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def view(rng, shape, dtype, kind=None, writable=False):
    """Random values of this shape, in one of the layouts that users have."""
    kind = kind or pick(rng, _OUTPUT_VIEWS if writable else _INPUT_VIEWS)
    shape, dtype, size = tuple(shape), np.dtype(dtype), int(np.prod(shape))
    if kind == "packed" or not size:
        return values(rng, shape, dtype)
    if kind == "offset":
        return values(rng, size + 1, dtype)[1:].reshape(shape)
    if kind == "misaligned":
        array = np.ndarray(shape, dtype, np.zeros(size * dtype.itemsize + 1, np.uint8), 1)
        array[...] = values(rng, shape, dtype)
        return array
    if kind == "window":
        return np.ndarray(shape, dtype, values(rng, sum(shape) + 1, dtype), 0, (dtype.itemsize,) * len(shape))
    if kind == "broadcast":
        return np.broadcast_to(values(rng, [pick(rng, [1, extent]) for extent in shape], dtype), shape)
    if kind == "transposed":
        order = rng.permutation(len(shape))
        return values(rng, [shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    steps = [pick(rng, [1, 2] if kind == "sliced" else [1, -1, -1]) for _ in shape]
    whole = values(rng, [extent * abs(step) + 1 for extent, step in zip(shape, steps, strict=True)], dtype)
    return whole[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]


def operand_dtypes(rng, count):
    """Mostly one BLAS type, because that is where the most candidates are."""
    draw = rng.random()
    if draw < 0.8:
        return [pick(rng, BLAS_TYPES if draw < 0.5 else ALL_TYPES)] * count
    return [pick(rng, ALL_TYPES) for _ in range(count)]


def equation(rng, operand_count, extents=(1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 16), keep_all=False, most_points=40_000):
    """An expression and its shapes, with diagonals, broadcasting and now and then an empty mode."""
    while True:
        sizes = {label: 0 if rng.random() < 0.01 else pick(rng, extents) for label in "abcdefg"[: rng.integers(1, 8)]}
        if np.prod([max(extent, 1) for extent in sizes.values()], dtype=float) <= most_points:
            break
    terms, shapes = [], []
    for _ in range(operand_count):
        term = [str(label) for label in rng.permutation(list(sizes)) if rng.random() < 0.65]
        term += [pick(rng, term)] if term and rng.random() < 0.1 else []
        own = {label: 1 if rng.random() < 0.05 else sizes[label] for label in term}
        terms.append("".join(term))
        shapes.append(tuple(own[label] for label in term))
    used = sorted(set("".join(terms)))
    output = [label for label in used if keep_all or rng.random() < (0.85 if "".join(terms).count(label) == 1 else 0.3)]
    return f"{','.join(terms)}->{''.join(rng.permutation(output)) if output else ''}", shapes


def scalar(rng, dtype):
    choices = {"b": [1], "u": [1, 3], "i": [1, -2], "c": [1, 0.5, 0.5 - 2j]}.get(dtype.kind, [1, -0.75])
    return 0 if rng.random() < 0.05 else pick(rng, choices)
