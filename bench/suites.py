"""The problem tables. Each file's "about" says where its cases come from."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path

import tensorops as to

NAMES = ["tccg", "irregular", "reduce", "transpose"]
DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@dataclass(frozen=True)
class Case:
    name: str
    expr: str
    sizes: dict[str, int]

    @property
    def terms(self) -> list[str]:
        """The inputs, and then the output."""
        return self.expr.replace("->", ",").split(",")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.sizes[label] for label in term) for term in self.terms]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.sizes.values()) if len(self.terms) == 3 else 0

    def shrunk(self, most_elements: int) -> "Case":
        """Cut the longest extent of the oversized tensors a little at a time, so that short ones keep their length."""
        sizes, output = dict(self.sizes), self.terms[-1]
        while large := [term for term in self.terms if math.prod(sizes[label] for label in term) > most_elements]:
            labels = "".join(large)
            label = max(labels, key=lambda label: (sizes[label], labels.count(label), label in output))
            sizes[label] -= max(1, sizes[label] // 50)
        return replace(self, sizes=sizes)

    def odd(self) -> "Case":
        """Each long even extent less one, which rules out wide accesses and whole tiles."""
        return replace(self, sizes={label: n - (n > 8 and n % 2 == 0) for label, n in self.sizes.items()})

    def fused(self) -> "Case":
        """The same problem with neighbouring modes joined, for libraries that take few axes."""
        for first, second in (pair for term in self.terms for pair in pairwise(term)):
            if self.expr.count(first + second) == self.expr.count(first) == self.expr.count(second):
                sizes = self.sizes | {first: self.sizes[first] * self.sizes[second], second: 1}
                return replace(self, expr=self.expr.replace(second, ""), sizes=sizes).fused()
        return self


@dataclass(frozen=True)
class Network:
    name: str
    about: str
    dtype: str
    inputs: list[list[int]]
    output: list[int]
    sizes: list[int]
    known_path: list[list[int]] = field(default_factory=list)
    known_macs: int = 0
    known_largest: int = 0

    def shape_of(self, modes: list[int]) -> tuple[int, ...]:
        return tuple(self.sizes[mode] for mode in modes)

    def interleaved(self, operands: list) -> list:
        return [*(item for pair in zip(operands, self.inputs, strict=True) for item in pair), self.output]

    def specs(self, device: str) -> list:
        return self.interleaved([to.TensorSpec(self.shape_of(term), self.dtype, device=device) for term in self.inputs])

    def steps(self, path: list) -> Iterator[tuple[list[int], list[int], list[int], list[int]]]:
        """For each step, the positions that it takes, their modes and its result's, in order of appearance."""
        pool, uses = list(self.inputs), Counter(mode for term in (*self.inputs, self.output) for mode in term)
        for positions in map(sorted, path):
            second, first = pool.pop(positions[1]), pool.pop(positions[0])
            uses.subtract(first + second)
            pool.append([mode for mode in dict.fromkeys(first + second) if uses[mode]] if pool else self.output)
            uses.update(pool[-1])
            yield positions, first, second, pool[-1]

    def multiply_adds(self, path: list) -> int:
        return sum(math.prod(self.shape_of({*first, *second})) for _, first, second, _ in self.steps(path))


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def load(name: str, patterns: list[str]) -> list:
    table = json.loads((Path(__file__).parent / "suites" / f"{name}.json").read_text())
    kind = {"networks": Network, "large_networks": Network, "blocks": dict}.get(name, Case)
    return [kind(**case) for case in table["cases"] if matches(case["name"], patterns)]
