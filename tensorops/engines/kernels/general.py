"""The kernel that computes any problem.

A team of threads in one block serves each output element. If that leaves the GPU short of work,
the reduction is also split among blocks, and a second kernel combines their partial results.
"""

from dataclasses import dataclass
from typing import Self

from tensorops.engines.kernels import source
from tensorops.engines.kernels.source import Entry, Indexing, Program, c_type, lines
from tensorops.problem import formula as tree
from tensorops.problem.formula import Reduce
from tensorops.problem.problem import Problem
from tensorops.problem.sizes import ceil_div

_THREADS = 256
_WARP = 32
_MOST_BLOCKS = 2**20
_THREADS_PER_MULTIPROCESSOR = 2048
_LEAST_TERMS_PER_THREAD = 8


@dataclass(frozen=True)
class Teams:
    size: int = 1
    adjacent: bool = False
    """Whether a team's threads are neighbours, which suits an input whose fastest mode is reduced."""
    splits: int = 1

    @classmethod
    def choose(cls, problem: Problem, multiprocessors: int, workspace_limit: int) -> Self:
        reduce = tree.find_reduce(problem.formula)
        if reduce is None:
            return cls()
        outputs, terms = problem.volume(problem.kept_modes), problem.volume(problem.reduced_modes)
        largest = max((problem.inputs[index] for index in tree.loaded(reduce)), key=problem.nbytes)
        fastest = min(largest.modes, key=lambda mode: abs(largest.strides[mode]), default=0)
        adjacent = fastest >= problem.kept
        most = max(1, terms // _LEAST_TERMS_PER_THREAD)
        wanted = min(most, max(_WARP if adjacent else 1, multiprocessors * _THREADS_PER_MULTIPROCESSOR // outputs))
        largest_team = _THREADS if adjacent else _THREADS // _power_of_two(min(outputs, _WARP))
        size = min(_power_of_two(wanted), largest_team)
        affordable = workspace_limit // (outputs * problem.dtype_of(reduce).itemsize)
        return cls(size, adjacent, max(1, min(wanted // size, affordable)))


def _power_of_two(at_most: int) -> int:
    return 1 << (at_most.bit_length() - 1)


def generate(problem: Problem, teams: Teams) -> Program:
    indexing, outputs = Indexing(problem), problem.volume(problem.kept_modes)
    reduce = tree.find_reduce(problem.formula)
    text = source.preamble(problem) + f"using Index = {indexing.index};\n" + _finish(problem, indexing, reduce)
    if reduce is None:
        text += f"""
extern "C" __global__ void __launch_bounds__({_THREADS}) elementwise(const Arguments arguments) {{
    for (Index element = Index(blockIdx.x) * {_THREADS} + threadIdx.x; element < {outputs}; element += gridDim.x * {_THREADS})
        finish(arguments, element);
}}
"""
        return Program(text, (Entry("elementwise", min(ceil_div(outputs, _THREADS), _MOST_BLOCKS), _THREADS),))

    total, terms = c_type(problem.dtype_of(reduce)), problem.volume(problem.reduced_modes)
    text += _term(problem, indexing, reduce)
    emit, combine, workspace_bytes = "finish(arguments, element, total)", [], 0
    if teams.splits > 1:
        partial = f"(({total}*)arguments.workspace)[element * {teams.splits} + {{}}]"
        second = Teams(min(_power_of_two(teams.splits), _WARP), adjacent=True)
        combine = [_reduction("combine", problem, reduce, second, teams.splits, partial.format("position"), emit)]
        emit, workspace_bytes = (
            f"{partial.format('split')} = total",
            outputs * teams.splits * problem.dtype_of(reduce).itemsize,
        )
    kernels = [
        _reduction("reduce", problem, reduce, teams, terms, "term(arguments, element, position)", emit),
        *combine,
    ]
    return Program(text + "".join(code for code, _ in kernels), tuple(entry for _, entry in kernels), workspace_bytes)


def _kept_address(problem: Problem, indexing: Indexing, index: int) -> str:
    offset = indexing.offset_of("element", problem.kept_modes, problem.tensors[index].strides)
    return f"arguments.tensor[{index}] + ({offset})"


def _finish(problem: Problem, indexing: Indexing, reduce: Reduce | None) -> str:
    """Everything outside the reduction, and the store."""
    value = source.expression(
        problem,
        problem.formula,
        lambda index: source.load_from(problem, index, _kept_address(problem, indexing, index)),
    )
    total = "" if reduce is None else f", {c_type(problem.dtype_of(reduce))} total"
    return f"""
INLINE void finish(const Arguments& arguments, Index element{total}) {{
    {source.store_to(problem, _kept_address(problem, indexing, len(problem.inputs)), value)}
}}
"""


def _term(problem: Problem, indexing: Indexing, reduce: Reduce) -> str:
    """One term of the reduction. Once inlined, the part of each address that `element` fixes leaves the loop."""
    addresses = (
        f"const char* address{index} = {_kept_address(problem, indexing, index)}"
        f" + ({indexing.offset_of('position', problem.reduced_modes, problem.inputs[index].strides)});"
        for index in tree.loaded(reduce)
    )
    value = source.expression(problem, reduce.arguments[0], lambda i: source.load_from(problem, i, f"address{i}"))
    return f"""
INLINE auto term(const Arguments& arguments, Index element, Index position) {{
    {lines(addresses)}
    return {value};
}}
"""


def _reduction(
    name: str, problem: Problem, reduce: Reduce, teams: Teams, terms: int, term: str, emit: str
) -> tuple[str, Entry]:
    outputs, dtype = problem.volume(problem.kept_modes), problem.dtype_of(reduce)
    per_block = _THREADS // teams.size
    groups = ceil_div(outputs, per_block)
    member, team, spacing = (
        (f"threadIdx.x % {teams.size}", f"threadIdx.x / {teams.size}", 1)
        if teams.adjacent
        else (f"threadIdx.x / {per_block}", f"threadIdx.x % {per_block}", per_block)
    )
    text = f"""
extern "C" __global__ void __launch_bounds__({_THREADS}) {name}(const Arguments arguments) {{
    __shared__ {c_type(dtype)} totals[{_THREADS}];
    const unsigned member = {member};
    for (Index block = blockIdx.x; block < {groups * teams.splits}; block += gridDim.x) {{
        const Index element = block % {groups} * {per_block} + {team}, split = block / {groups};
        auto total = {source.identity(reduce.operator, dtype)};
        if (element < {outputs}) {{
            #pragma unroll 4
            for (Index position = split * {teams.size} + member; position < {terms}; position += {teams.size * teams.splits})
                total = op_{reduce.operator}(total, {term});
        }}
        for (unsigned half = {teams.size // 2}; half > 0; half /= 2) {{
            totals[threadIdx.x] = total;
            __syncthreads();
            if (member < half) total = op_{reduce.operator}(total, totals[threadIdx.x + half * {spacing}]);
            __syncthreads();
        }}
        if (member == 0 && element < {outputs}) {emit};
    }}
}}
"""
    return text, Entry(name, min(groups * teams.splits, _MOST_BLOCKS), _THREADS)
