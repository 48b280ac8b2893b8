"""What every schedule must satisfy. The test suite checks each one that it compiles."""

import itertools

from tensorops.base.layout import span
from tensorops.compiler.memory import place_jobs
from tensorops.compiler.schedule import LoopStep, Storage
from tensorops.scalar.formula import loaded


def verify_schedule(schedule):
    """Nothing is read before it is written, no input is written, and each view lies within its buffer."""
    outputs = {view.buffer for view in schedule.outputs}
    given = {*schedule.buffers_in(Storage.ARGUMENT), *schedule.buffers_in(Storage.CONSTANT)} - outputs
    kinds = [buffer.storage.value for buffer in schedule.buffers]
    assert kinds == sorted(kinds), "the buffers are not in the order of their pointers"

    def after(stage, written):
        """The buffers that hold a value once the stage has run."""
        written = set(written)
        for step in stage:
            if isinstance(step, LoopStep):
                verify_schedule(step.schedule)
            for view in step.inputs:
                is_stand_in = view == step.output and not loaded(step.problem.formula)
                assert view.buffer in written or is_stand_in, f"{view.buffer} is read before it is written"
            assert step.output.buffer not in given, f"the input {step.output.buffer} is written"
            written.add(step.output.buffer)
            for _, layout, buffer, offset in (*step.inputs, step.output):
                if buffer.storage not in (Storage.ARGUMENT, Storage.CONSTANT):
                    low, high = span(layout.shape, layout.strides, layout.dtype.itemsize)
                    assert 0 <= offset + low <= offset + high <= buffer.nbytes, f"a view overruns {buffer}"
        return {buffer for buffer in written if buffer.storage is not Storage.TEMPORARY}

    folded = after(schedule.folding, schedule.buffers_in(Storage.CONSTANT))
    written, loop = after(schedule.common, given | folded), schedule.loop
    for body in loop.bodies.values() if loop else ():
        in_slice = written if loop.total else written | outputs
        for _, stage in body.nest(len(loop.slicing.lengths)):
            in_slice = after(stage, in_slice)
        summed = after(body.add, after(body.start, in_slice))
        assert loop.total is None or loop.total.buffer in summed, "the total is never written"
        assert not body.finish or outputs <= after(body.finish, summed), "an output is never written"
    for view in () if loop else schedule.outputs:
        assert view.buffer in written or 0 in view.layout.shape, "an output is never written"


def verify_placement(jobs, placed):
    """Buffers that are alive at the same time do not overlap in the arena."""
    last_use = {buffer: position for position, job in enumerate(jobs) for buffer in job.reads + job.writes}
    alive = set()
    for position, job in enumerate(jobs):
        alive |= placed.keys() & {position, *job.reads, *job.writes}
        taken = sorted((placed[key].start, placed[key].stop) for key in alive)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(taken)), "live buffers overlap"
        alive = {key for key in alive if last_use.get(key, position) > position}


def verify_plan(schedule, jobs):
    verify_schedule(schedule)
    for steps, stage in zip(schedule.stages, jobs, strict=True):
        lasting = {step.output.buffer for step in steps if step.output.buffer.storage is not Storage.TEMPORARY}
        assert lasting <= {buffer for job in stage for buffer in job.writes}, "a result is lost within a launch"
        if 1 < len(stage) <= 500:  # The check takes quadratic time.
            verify_placement(stage, place_jobs(stage)[0])
