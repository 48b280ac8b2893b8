"""Buffers that are alive together never share bytes, and launches that touch the same bytes are ordered."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from tensorops.compiler.arena import Need, place
from tensorops.compiler.link import link_stage
from tensorops.compiler.memory import Job
from tensorops.compiler.schedule import Buffer, Storage


def random_jobs(rng):
    jobs, unread = [], []
    for number in range(60):
        reads = [unread.pop(rng.integers(len(unread))) for _ in range(min(len(unread), rng.integers(4)))]
        writes = [
            Buffer(Storage.TEMPORARY, 10 * number + n, int(2 ** rng.uniform(4, 24))) for n in range(rng.integers(1, 4))
        ]
        workspace = int(rng.choice([0, 2 ** rng.uniform(4, 24)]))
        jobs.append(Job(SimpleNamespace(workspace_bytes=workspace), tuple(reads), tuple(writes)))
        unread += writes
    return jobs


@pytest.mark.parametrize("limit", [0, np.inf], ids=["tight", "roomy"])
@pytest.mark.parametrize("seed", range(10))
def test_every_conflict_is_ordered_and_nothing_alive_is_overwritten(seed, limit):
    jobs = random_jobs(np.random.default_rng(seed))
    device = SimpleNamespace(has_graphs=True, replaying=lambda *parts: parts)
    chain, dependencies = link_stage(jobs, {}, device, limit, as_graph=True)
    before, touched, written = [], [], []
    for job, (_, places, _, offset), earlier in zip(jobs, chain._links, dependencies, strict=True):
        before.append(earlier.union(*(before[other] for other in earlier)))
        buffers = zip(job.reads + job.writes, places, strict=True)
        ranges = {buffer: range(place.offset, place.offset + buffer.nbytes) for buffer, place in buffers}
        scratch = range(offset, offset + job.executable.workspace_bytes)
        touched.append(ranges | {"scratch": scratch})
        written.append([scratch, *(ranges[buffer] for buffer in job.writes)])
        assert max(taken.stop for taken in touched[-1].values()) <= chain.workspace_bytes

    def clash(these, those):
        return any(max(a.start, b.start) < min(a.stop, b.stop) for a in these for b in those)

    for first, second in itertools.combinations(range(len(jobs)), 2):
        if clash(written[first], touched[second].values()) or clash(touched[first].values(), written[second]):
            assert first in before[second]
        for buffer in set(jobs[first].writes) & set(jobs[second].reads):
            assert not any(
                clash([touched[first][buffer]], written[between]) for between in range(first + 1, second + 1)
            )


def test_long_lives_that_are_placed_together_overlap_nothing_and_waste_little():
    rng = np.random.default_rng(0)
    lives = [range(n, 1000 - n) for n in range(500)] + [
        range(n, n + int(rng.integers(1, 300))) for n in range(0, 900, 5)
    ]
    needs = {n: Need(int(rng.integers(1, 5)) * 2**17, life) for n, life in enumerate(lives)}
    placed, nbytes = place(needs)
    for time in range(0, 1200, 7):
        taken = sorted((placed[n].start, placed[n].stop) for n, life in enumerate(lives) if time in life)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(taken))
    assert nbytes <= 1.1 * sum(need.nbytes for need in needs.values() if 500 in need.life)
