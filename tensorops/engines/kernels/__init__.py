"""The engine that generates a CUDA kernel for each problem."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from tensorops.engines.candidate import Candidate, Request
from tensorops.engines.kernels import compiler, general
from tensorops.engines.kernels.source import Program, c_type
from tensorops.problem.options import Engine
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable

if TYPE_CHECKING:
    from tensorops.runtime.gpu import Gpu

# The general kernel reuses nothing and vectorises nothing.
_SHARE_OF_BANDWIDTH = 1 / 3
_SHARE_OF_FLOPS = 1 / 16


def versions() -> dict[str, str]:
    return {"nvrtc": compiler.version()}


def candidates(problem: Problem, request: Request) -> list[Candidate]:
    gpu = cast("Gpu", request.device)
    for dtype in (problem.dtype, *(access.dtype for access in problem.tensors)):
        c_type(dtype)
    teams = general.Teams.choose(problem, gpu.multiprocessors, 0 if request.frugal else request.workspace_limit)
    seconds = (
        2 * gpu.rates.launch_seconds
        + problem.traffic / (gpu.rates.bytes_per_second * _SHARE_OF_BANDWIDTH)
        + problem.flops / (gpu.rates.plain_flops * _SHARE_OF_FLOPS)
    )
    return [_candidate("general", seconds, problem, gpu, lambda: general.generate(problem, teams))]


def _candidate(name: str, seconds: float, problem: Problem, gpu: "Gpu", generate: Callable[[], Program]) -> Candidate:
    def build() -> Executable:
        from tensorops.engines.kernels.loaded import LoadedProgram

        return LoadedProgram(problem, generate(), gpu)

    return Candidate(Engine.KERNELS, name, seconds, build, compiles=True)
