"""Running a piece of user code once for each candidate, winners and losers alike."""

import itertools
from unittest import mock

from tensorops.tuning import planner
from tensorops.tuning.candidate_list import CandidateList


def each_candidate():
    """Within turn n of this loop, the planner prefers the nth candidate of every problem but the helper problems."""
    counts = [1]
    for turn in itertools.count():
        if turn >= max(counts):
            return

        def rotated(problem, request, select_helper, avoid_compiling=False, only=None, turn=turn):
            if avoid_compiling and request.options.workspace == 0:  # This is how the planner asks for a helper.
                return CandidateList(problem, request, select_helper, avoid_compiling)
            candidates = CandidateList(problem, request, select_helper)
            counts.append(len(candidates.decisions))
            first = turn % max(len(candidates.decisions), 1)
            candidates.decisions = candidates.decisions[first:] + candidates.decisions[:first]
            return candidates

        with mock.patch.object(planner, "CandidateList", rotated):
            yield turn
