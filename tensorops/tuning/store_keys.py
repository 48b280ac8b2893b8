"""The keys of the plan store. They are a file format, as `scalar.stored_text` explains."""

from collections.abc import Iterable, Mapping

from tensorops.base.dtypes import DType
from tensorops.base.options import Options, Workspace
from tensorops.base.sizes import Share
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.problem import Access, Problem
from tensorops.scalar.stored_text import digest, dtype_text, formula_text, member_text, tuple_text

_KEY_VERSION = "0.2.0"
"""Every release puts this version in its keys, so that an upgrade keeps the store."""


def problem_text(problem: Problem) -> str:
    if isinstance(problem, BlockProblem):
        return f"{problem.table.text} {tuple_text([*map(_access, problem.tensors)])}"
    inputs, output = tuple_text([*map(_access, problem.inputs)]), _access(problem.output)
    return (
        f"Problem(extents={problem.extents}, kept={problem.kept}, inputs={inputs}, output={output}, "
        f"formula={formula_text(problem.formula)}, dtype={dtype_text(problem.dtype)})"
    )


def problem_digest(problem: Problem) -> str:
    """Return the short name by which a plan file refers to a helper problem."""
    return digest(problem_text(problem))[:16]


def network_text(
    terms: Iterable[Iterable[int]],
    output: Iterable[int],
    extents: Iterable[int],
    constants: Iterable[int],
    dtype: DType,
    memory_limit: Share | int | None,
) -> str:
    modes = f"{[sorted(term) for term in terms]}, {sorted(output)}"
    return f"({modes}, {tuple(extents)}, {sorted(constants)}, {dtype_text(dtype)}, {_size(memory_limit)})"


def store_key(subject: str, options: Options, device_model: str, libraries: Mapping[str, str]) -> str:
    """The key for a `subject`, which is the text of a problem or of a network."""
    engine = member_text("Engine", options.required_engine.value) if options.required_engine else None
    precision, algorithm = (
        member_text("Precision", options.precision.value),
        member_text("Algorithm", options.algorithm.value),
    )
    environment = {"device": device_model, "tensorops": _KEY_VERSION, **libraries}
    return (
        f"({subject}, ({precision}, {engine}, {algorithm}, {options.jit}, {_size(options.workspace)}), {environment})"
    )


def _access(access: Access) -> str:
    return f"Access(dtype={dtype_text(access.dtype)}, strides={access.strides}, alignment={access.alignment})"


def _size(size: Workspace | Share | int | None) -> str:
    if isinstance(size, Workspace):
        return member_text("Workspace", size.value)
    return f"Share(fraction={size.fraction!r})" if isinstance(size, Share) else str(size)
