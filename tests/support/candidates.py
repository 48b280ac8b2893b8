"""Running a piece of user code once for each candidate, winners and losers alike."""

import itertools
from unittest import mock

from tensorops.engines.offers import Offers
from tensorops.tuning import planner


def each_candidate():
    """Within turn n of this loop, the planner prefers the nth candidate of every problem."""
    counts = [1]
    for turn in itertools.count():
        if turn >= max(counts):
            return

        class Rotated(Offers):
            def __init__(self, problem, request, hurried=False, only=None, turn=turn):
                super().__init__(problem, request)
                counts.append(len(self.candidates))
                first = turn % max(len(self.candidates), 1)
                self.candidates = self.candidates[first:] + self.candidates[:first]

        with mock.patch.object(planner, "Offers", Rotated):
            yield turn
