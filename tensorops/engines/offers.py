"""Finding the engines for a request, and calling them."""

from functools import cache
from types import ModuleType

from tensorops.base.forking import import_module
from tensorops.base.options import Autotune, Engine
from tensorops.engines.candidate import ADAPTED_FAMILY, Candidate
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.problem import Problem
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable


@cache
def engine_module(engine: Engine) -> ModuleType:
    name = f"tensorops.engines.{engine}"
    return import_module(name) if engine is Engine.CPU else import_gpu_module(name)


def engines_for(request: Request) -> list[Engine]:
    required = request.options.required_engine
    return [engine for engine in Engine if engine.serves(request.device.name) and required in (None, engine)]


def list_decisions(engine: Engine, problem: Problem, request: Request) -> list[Decision]:
    """Return what the engine offers for the problem, or raise DeclinedError."""
    if isinstance(problem, BlockProblem):
        _check_takes_blocks(engine, request)
    offered = engine_module(engine).candidates(problem, request)
    return [one.as_decision() if isinstance(one, Candidate) else one for one in offered]


def _check_takes_blocks(engine: Engine, request: Request) -> None:
    """This comes before the engine's import, so that an untimed plan loads no library that it cannot choose."""
    options = request.options
    if engine is Engine.GEMM:
        raise DeclinedError("it takes no BlockTensors")
    may_time = options.autotune in (Autotune.MEASURE, Autotune.INCREMENTAL) and not options.deterministic
    if (
        engine is Engine.CUTENSOR
        and (request.hurried or not may_time)
        and not (options.required_engine or request.wanted)
    ):
        raise DeclinedError("its block-sparse contraction runs only if it is named, or wins a timing")


def build_decision(problem: Problem, decision: Decision, request: Request) -> Executable:
    """Have the decision's engine build it, or raise DeclinedError."""
    with request.device.active():
        if decision.family == ADAPTED_FAMILY:
            return decision.configuration()
        return engine_module(decision.engine).build(problem, decision, request)
