"""Seeded random programs of arrays. Each is a list of steps, and each step appends to a list of values."""

import operator
from string import ascii_lowercase

import numpy as np

import tensorops as to
from tests.support import cases
from tests.support.cases import pick

VIEWS = ["packed", "packed", "transposed", "sliced", "reversed", "broadcast"]
MIXED = ["float64"] * 4 + ["float32", "complex128", "complex64", "int32", "bool"]


class RandomProgram:
    """Calling it on `arguments` runs it eagerly. It keeps magnitudes near 1, so that one tolerance fits all results."""

    def __init__(self, seed, extents=(1, 2, 3, 3, 4), dtypes=None, smooth=False, most_elements=3000, length=14):
        """A `smooth` program has no empty array and no NaN, and only inexact values."""
        self.rng = rng = np.random.default_rng(seed)
        self.smooth, self.most_elements = smooth, most_elements
        self.extents = [pick(rng, extents) for _ in range(2)] + [0] * (not smooth and seed % 7 == 3)
        self.dtypes = dtypes or (MIXED if seed % 2 else [pick(rng, ["float64", "float64", "float32", "complex128"])])
        arrays = [self._new_array() for _ in range(4)]
        if not smooth and seed % 5 == 2 and arrays[0].size and arrays[0].dtype.kind in "fc":
            arrays[0] = arrays[0].copy()
            arrays[0].flat[0] = np.nan
        self.arguments = [*arrays, pick(rng, [arrays[0], arrays[1].T]), 0.75, np.float64(-1.5)]
        self.steps, self.values = [], list(self.arguments)
        while len(self.steps) < length:
            self._try(pick(rng, self._KINDS)(self))
        count = len(self.values)
        self.returned = [count - 1, count - 2, *(int(rng.integers(count - length - 4, count)) for _ in range(2))]
        self.returned = [place for place in self.returned if not isinstance(self.values[place], float | complex)] or [0]
        singles = {np.dtype("float32"), np.dtype("complex64")} & {np.asarray(x).dtype for x in self.values}
        self.tolerance = 3e-4 if singles else 1e-11

    def __call__(self, *arguments):
        values = list(arguments)
        with np.errstate(all="ignore"):
            for step in self.steps:
                values.append(step(values))
        return tuple(values[place] for place in self.returned)

    def check(self, results, get=np.asarray):
        for result, expected in zip(results, self(*self.arguments), strict=True):
            actual = get(result)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "fc":
                np.testing.assert_allclose(actual, expected, self.tolerance, self.tolerance)
            else:
                np.testing.assert_array_equal(actual, expected)

    def _new_array(self):
        rng, shape = self.rng, [self.most_elements + 1]
        while np.prod(shape) > self.most_elements:
            shape = [pick(rng, self.extents) for _ in range(pick(rng, [1, 2, 2, 3, 3, 4]))]
        dtype = np.dtype(pick(rng, self.dtypes))
        return (
            rng.integers(-3, 4, shape, dtype) if dtype.kind == "i" else cases.view(rng, shape, dtype, pick(rng, VIEWS))
        )

    def _try(self, step):
        """Keep the step if NumPy takes it, and scale its result down if that is large."""
        try:
            with np.errstate(all="ignore"):
                value = step(self.values) if step else None
        except (TypeError, ValueError, IndexError):
            return
        if value is None or np.size(value) > self.most_elements or np.asarray(value).dtype == np.float16:
            return
        self.steps.append(step)
        self.values.append(value)
        if (largest := np.fmax.reduce(np.abs(value), None, initial=0)) > 8:
            place, divisor = len(self.values) - 1, float(2 ** np.ceil(np.log2(largest)))
            self.steps[-1] = lambda v: step(v) / divisor
            self.values[place] = value / divisor

    def _place(self):
        """Recent values are the likeliest."""
        count = len(self.values)
        return int(self.rng.integers(count) if self.rng.random() < 0.5 else self.rng.integers(count - 3, count))

    def _array(self):
        return next(place for place in iter(self._place, None) if isinstance(self.values[place], np.ndarray))

    def _term(self, place, labels):
        """Label a value's axes, with those in `labels` where their extents agree."""
        term = ""
        for extent in np.shape(self.values[place]):
            known = [
                label for label, n in labels.items() if n == extent and (label not in term or self.rng.random() < 0.1)
            ]
            if not known or self.rng.random() < 0.2:
                known = [ascii_lowercase[len(labels)]]
                labels[known[0]] = extent
            term += pick(self.rng, known)
        return term

    def _product(self):
        rng, labels = self.rng, {}
        places = [self._array() for _ in range(pick(rng, [1, 2, 2, 2, 3, 4]))]
        terms = [self._term(place, labels) for place in places]
        output = "".join(rng.permutation([label for label in labels if rng.random() < 0.5]))
        is_small = np.prod([max(n, 1) for n in labels.values()], dtype=float) <= 100 * self.most_elements
        return (places, terms, output, labels) if is_small else None

    def _einsum(self):
        if found := self._product():
            places, terms, output, _ = found
            einsum = pick(self.rng, [to.einsum, np.einsum, to.contract])
            return lambda v: einsum(f"{','.join(terms)}->{output}", *[v[place] for place in places])
        return None

    def _sum_of_products(self):
        """The terms share factors, and some are each other's mirror images."""
        if not (found := self._product()):
            return None
        rng, (places, terms, output, labels), summands = self.rng, found, []
        for _ in range(rng.integers(2, 7)):
            own, spelled, changed = list(places), list(terms), rng.integers(len(places))
            shape = self.values[own[changed]].shape
            own[changed] = pick(rng, [n for n, x in enumerate(self.values) if np.shape(x) == shape])
            if rng.random() < 0.4:
                spelled[changed] = spelled[changed][::-1] if shape == shape[::-1] else spelled[changed]
            summands.append((pick(rng, [1, 1, -1, 2, -0.5]), f"{','.join(spelled)}->{output}", own))
        if len(output) > 1 and labels[output[0]] == labels[output[1]] and rng.random() < 0.7:
            sign, image = pick(rng, [1, -1]), output[1] + output[0] + output[2:]
            summands += [(sign * c, f"{e.partition('>')[0]}>{image}", own) for c, e, own in summands[1:]]
        return lambda v: sum(c * to.einsum(expression, *[v[n] for n in own]) for c, expression, own in summands)

    def _binary(self):
        rng, first, second = self.rng, self._place(), self._place()
        function = pick(rng, [operator.add, operator.sub, operator.mul, operator.matmul, lambda x, y: x / (2 + abs(y))])
        order = rng.permutation(np.ndim(self.values[second]))
        return lambda v: function(v[first], np.transpose(v[second], order) if len(order) else v[second])

    def _outer(self):
        first, second, function = self._array(), self._array(), pick(self.rng, [operator.add, operator.mul])
        index = (..., *[None] * self.values[second].ndim)
        is_small = self.values[first].size * self.values[second].size <= self.most_elements
        return (lambda v: function(v[first][index], v[second])) if is_small else None

    def _unary(self):
        functions = [operator.neg, np.sin, lambda x: x.conj(), lambda x: x.real, lambda x: 3 * x, lambda x: x * x + 1]
        functions += [
            lambda x: x.astype(np.result_type(x.dtype, "f8")),
            lambda x: x - x,
            lambda x: np.exp(-(abs(x) ** 2)),
        ]
        functions += (
            [] if self.smooth else [abs, lambda x: x.imag, lambda x: 0 * x, np.isnan, lambda x: x.real.astype("f4")]
        )
        place, function = self._array(), pick(self.rng, functions)
        return lambda v: function(v[place])

    def _choice(self):
        """Only an argument is compared, as rounding could change any other answer."""
        given, first, second = int(self.rng.integers(4)), self._place(), self._place()
        return lambda v: np.where(v[given].real > 0, v[first], v[second])

    def _reduction(self):
        rng, place = self.rng, self._array()
        value = self.values[place]
        name = pick(rng, ["sum", "sum", "mean", *["max", "min"] * (value.dtype.kind != "c" and not self.smooth)])
        axis = pick(rng, [None, tuple(axis for axis in range(value.ndim) if rng.random() < 0.5)])
        keepdims = rng.random() < 0.3
        return (lambda v: getattr(v[place], name)(axis, keepdims=keepdims)) if value.size or name == "sum" else None

    def _view(self):
        rng, place = self.rng, self._array()
        parts = [slice(None)] * 3 + [0, -1, None, slice(1, None), slice(None, None, -1), slice(None, None, 2)]
        index = (*[pick(rng, parts) for _ in range(self.values[place].ndim)], ...)
        if self.smooth and not self.values[place][index].size:
            return None
        shape = [*rng.permutation(self.values[place].shape)[1:-1], -1]
        function = pick(
            rng, [lambda x: x[index], lambda x: x[index], lambda x: x.reshape(shape), lambda x: x.T.reshape(shape)]
        )
        return lambda v: function(v[place])

    def _update(self):
        first, second = self._array(), self._place()

        def step(v):
            total = name = v[first].copy()
            total += v[second]
            total *= 2
            return name

        return step

    def _operation(self):
        rng, first, second = self.rng, self._array(), self._array()
        labels = {}
        one, other = self._term(first, labels), self._term(second, labels)
        both, kept = "".join(labels), "".join(label for label in labels if rng.random() < 0.5)
        if np.prod([max(n, 1) for n in labels.values()], dtype=float) > 10 * self.most_elements:
            return None
        return pick(
            rng,
            [
                lambda v: to.map(
                    f"{one},{other}->{kept}", lambda x, y, s: x * y - s, v[first], v[second], v[5], reduce="add"
                ),
                lambda v: to.elementwise_binary(f"{one},{other}->{both}", v[first], v[second], alpha=v[5], op_a="sin"),
                lambda v: to.contract(f"{one},{other}->{one}", v[first], v[second], alpha=-2, beta=v[5], c=v[first]),
            ],
        )

    _KINDS = (
        *[_einsum, _sum_of_products, _binary] * 3,
        *[_unary, _view] * 2,
        *[_outer, _choice, _reduction, _update, _operation],
    )
