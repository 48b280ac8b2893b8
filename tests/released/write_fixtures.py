"""Writes the files in `fixtures/`. It runs only under release 0.2.0, and the tests import its cases.

    mkdir -p build/release && git archive cf6f41c tensorops | tar -x -C build/release
    PYTHONPATH=build/release python tests/released/write_fixtures.py tests/released/fixtures
    PYTHONPATH=build/release python tests/released/write_fixtures.py tests/released/fixtures/gpu --device cuda:0

The release is steered to a poor path and to its second-best candidates, so that a reader which ignored the files
would plan something else.
"""

import argparse
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import tensorops as to

RELEASE_DIGEST = "87a84b41759c8cd0"
"""Of the release's Python sources. Later commits carry the same version number, so that cannot tell."""


class Case(NamedTuple):
    kind: type
    expression: str
    operands: tuple
    keywords: dict
    expected: Any
    """The result, as a function of the operands in NumPy."""
    function: Any = None

    def build(self, operands, **options):
        leading = (self.expression, self.function) if self.function else (self.expression,)
        return self.kind(*leading, *operands, **self.keywords | options)


def integers(*shape, dtype="float64"):
    """Small whole numbers, so that sums are exact in any order."""
    return (np.arange(np.prod(shape)).reshape(shape) * 7 % 11 % 4).astype(dtype)


def with_constants(x, y):
    return np.where(x > 1, x * 2.5 + np.float32(0.25), -y).astype(np.float32) + (y.astype(np.int32) << 1) + True


def with_many_operators(x, y):
    whole = (x.astype(np.int16) & 3 | 8) // 2
    return np.fmax(np.hypot(x, 0), np.exp2(y)) + np.isnan(x) + whole + (x * 1j).imag + np.clip(y, 1, 2) ** 2


def larger(x, y):
    return np.where(x > y, x, y)


def distance(x, y):
    return abs(x - y)


def product_case(expression, operands, **keywords):
    return Case(to.Contraction, expression, operands, keywords, lambda *x: np.einsum(expression, *x, optimize=True))


A, B, SMALL = integers(600, 500), integers(500, 600).T, integers(90, 90)
CHAIN = (integers(700, 8), integers(8, 700), integers(700, 8))
RING = "ab,bc,cd,de,ef,fg,gh,hi,ia->"
LINKS = tuple((integers(n, 20 + (n - 19) % 9) == 0).astype(float) for n in range(20, 29))

CASES = {
    "contraction": product_case("akb,jk->jba", (integers(30, 40, 50), integers(8, 40))),
    "options": product_case("ij,jk->ki", (SMALL, SMALL), precision="strict", workspace="50%"),
    "least_workspace": product_case("ij,kj->ik", (SMALL, SMALL.astype("int32")), workspace="min"),
    "conjugate": Case(
        to.Contraction, "ij,jk->ik", (SMALL * 1j, SMALL), {"conj": [0], "workspace": 2**24}, lambda a, b: a.conj() @ b
    ),
    "permutation": Case(to.Permutation, "ij->ji", (A,), {"op_a": "neg"}, lambda a: -a.T),
    "conversion": Case(to.Permutation, "ij->ji", (A.astype(ml_dtypes.bfloat16),), {"dtype": "f4"}, lambda a: A.T),
    "reduction": Case(to.Reduction, "ij->j", (A,), {"op": "max"}, lambda a: a.max(0)),
    "argmax": Case(to.Reduction, "ij->i", (A,), {"op": "argmax"}, lambda a: a.argmax(1)),
    "binary": Case(to.ElementwiseBinary, "ij,ij->ij", (A, B), {"op_ac": "mul"}, lambda a, b: a * b),
    "on_zero": Case(
        to.ElementwiseBinary,
        "ij,ij->ij",
        (A, 2 * (B > 1)),
        {"op_ac": "safe_div", "on_zero": -1},
        lambda a, b: np.where(b, a / 2, -1),
    ),
    "trinary": Case(
        to.ElementwiseTrinary,
        "ij,ij,j->ij",
        (A, B, A[0]),
        {"op_ab": "min", "op_abc": "sub", "nest": "right"},
        lambda a, b, c: a - np.minimum(b, c),
    ),
    "named_semiring": Case(
        to.Contraction, "ij,jk->ik", (SMALL, SMALL), {"semiring": "max_plus"}, lambda a, b: (a[..., None] + b).max(1)
    ),
    "traced_operators": Case(
        to.ElementwiseBinary,
        "ij,ij->ij",
        (A, B),
        {"op_a": lambda x: x * x - 1, "op_ac": distance},
        lambda a, b: abs(a * a - 1 - b),
    ),
    "traced_reduction": Case(to.Reduction, "ij->i", (A,), {"op": larger}, lambda a: a.max(1)),
    "traced_semiring": Case(
        to.Contraction,
        "ij,jk->ik",
        (SMALL, SMALL),
        {"semiring": (larger, distance, 0.0)},
        lambda a, b: abs(a[..., None] - b).max(1),
    ),
    "mixed_semiring": Case(
        to.Contraction,
        "ij,jk->ik",
        (SMALL, SMALL),
        {"semiring": ("min", distance, np.inf)},
        lambda a, b: abs(a[..., None] - b).min(1),
    ),
    "map": Case(to.Map, "ij,ij->ij", (A, B), {}, with_constants, with_constants),
    "map_of_many_operators": Case(to.Map, "ij,ij->ij", (A, B), {}, with_many_operators, with_many_operators),
    "reducing_map": Case(
        to.Map,
        "ij,j->i",
        (A, to.Coordinate(500), 0.5),
        {"reduce": "add"},
        lambda a, _, scale: a @ np.arange(500) * scale,
        lambda x, n, scale: x * n * scale,
    ),
    "network": product_case("ij,jk,kl->il", CHAIN),
    "sliced_network": product_case("ij,jk,kl->il", CHAIN, memory_limit="2MiB"),
    "long_network": product_case(RING, LINKS),
    "long_network_with_limit": product_case(RING, LINKS, memory_limit="50%"),
}
EXPORT_SHAPES = ((4, 3), (3, 2))


@contextmanager
def on_the_recorded_cpu():
    """The files name their machine and NumPy's version, and the candidates depend on the number of threads."""
    from tensorops.runtime.device import get_device

    host = get_device("cpu")
    pools = [{"user_api": "blas", "num_threads": 2}]
    with (
        mock.patch(f"{type(host).__module__}.threadpool_info", return_value=pools),
        mock.patch("platform.machine", return_value="x86_64"),
    ):
        recorded = type(host)()
    with mock.patch.dict(vars(host), vars(recorded)), mock.patch.object(np, "__version__", "2.4.6"):
        yield


@contextmanager
def choosing_poorly():
    """Only the release itself runs this, so the names are those of its modules."""
    from tensorops.network.paths import input_order

    with (
        mock.patch("tensorops.planning.timing.short_list", lambda candidates: candidates[1:2] or candidates),
        mock.patch("tensorops.planning.timing.race_seconds", return_value=0.0),
        mock.patch("tensorops.operations.drafter.find_path", lambda network, *_: input_order(len(network.terms))),
    ):
        yield


def write_plan(case, operands, file, **options):
    """Say whether the release follows the file, and whether the file differs from the release's own choice."""
    with choosing_poorly(), case.build(operands, autotune="measure", **options) as operation:
        operation.save_plan(file)
    with tempfile.TemporaryDirectory() as folder, case.build(operands, **options) as operation:
        operation.save_plan(own := Path(folder, "plan.json"))
        operation.load_plan(file)
        differs = json.loads(own.read_text()) != json.loads(file.read_text())
        return "note:" not in str(operation.explain()), differs


def write_for_cpu(folder, cache):
    with on_the_recorded_cpu():
        for name, case in CASES.items():
            followed, differs = write_plan(case, case.operands, folder / "plans" / f"{name}.json")
            if not (followed and differs):
                raise SystemExit(f"{name} would prove nothing: {followed=}, {differs=}")
    entries = {file.name: file.read_text() for file in sorted(cache.glob("plans/*"))}
    (folder / "store.json").write_text(json.dumps(entries, indent=0) + "\n")
    write_export(folder / "export.pt2")


def write_export(file):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x, w):
            hidden = to.einsum("bi,ij->bj", x, w, precision="strict")
            return to.contract("bj,ij,ik->bk", hidden, w, w, alpha=0.5, optimize=[(0, 1), (0, 1)])

    exported = torch.export.export(Model(), tuple(map(torch.ones, EXPORT_SHAPES)))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    torch.export.save(exported, file)


def on_gpu(operands, device):
    import cupy

    with cupy.cuda.Device(int(device.partition(":")[2] or 0)):
        return [cupy.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]


def write_for_gpu(folder, device):
    """A file for each case and each engine that takes it. The engine "any" stands for no `engine` option."""
    for name, case in CASES.items():
        for engine in ("any", "cutensor", "gemm", "kernels"):
            file, options = folder / f"{name}.{engine}.json", {} if engine == "any" else {"engine": engine}
            if engine != "any" and name not in ("contraction", "permutation", "reduction", "trinary", "network"):
                continue
            try:
                followed, differs = write_plan(case, on_gpu(case.operands, device), file, **options)
            except (ValueError, TypeError, MemoryError) as error:
                followed, differs = False, error
            print(f"{file.name}: {'written' if followed else 'left out'} (differs from the cost model's: {differs})")
            if not followed:
                file.unlink(missing_ok=True)


def source_digest():
    sources = sorted(Path(to.__file__).parent.rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in sources).encode()).hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if source_digest() != RELEASE_DIGEST:
        parser.error(f"{Path(to.__file__).parent} is not release 0.2.0")
    os.environ["TENSOROPS_CACHE_DIR"] = cache = tempfile.mkdtemp()
    try:
        if arguments.device == "cpu":
            write_for_cpu(arguments.folder, Path(cache))
        else:
            write_for_gpu(arguments.folder, arguments.device)
    finally:
        shutil.rmtree(cache)


if __name__ == "__main__":
    main()
