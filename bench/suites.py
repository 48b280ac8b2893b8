"""The problem tables. Each file's "about" says where its cases come from."""

import json
import math
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path

NAMES = ["tccg", "irregular", "reduce", "transpose"]
DTYPES = ["float16", "float32", "float64", "complex64", "complex128"]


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


def load(name: str, patterns: list[str]) -> list[Case]:
    table = json.loads((Path(__file__).parent / "suites" / f"{name}.json").read_text())
    return [Case(**case) for case in table["cases"] if any(fnmatch(case["name"], pattern) for pattern in patterns)]
