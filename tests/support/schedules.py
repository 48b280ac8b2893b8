"""The compiler's stages for an operation, without asking any engine."""

from tensorops.compiler import pipeline


def schedule_of(operation, **changes):
    """`changes` are fields of the call's signature."""
    plans = operation._plans
    computation, target = plans.computation_for(operation._spec.signature._replace(**changes))
    return pipeline.fitted_schedule(computation, target, plans.path, plans.paths.memory_limit, plans.paths.sliced)


def problem_of(operation):
    (step,) = schedule_of(operation).steps
    return step.problem
