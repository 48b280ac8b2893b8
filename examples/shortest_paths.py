"""Shortest paths and Viterbi decoding, as contractions under a semiring. Pass --gpu to run them on CuPy arrays."""

import sys

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

# Towns on a ring, each one step from its two neighbours.
TOWNS = 100
town = to.Coordinate(TOWNS)


def road(i, j):
    return np.where(i == j, 0, np.where((abs(i - j) == 1) | (abs(i - j) == TOWNS - 1), 1, np.inf))


distances = to.map("i,j->ij", road, town, town, out=xp.empty((TOWNS, TOWNS), "float32"))

# Under (min, +), squaring the matrix doubles the number of roads that a route may take.
with to.Contraction("ij,jk->ik", distances, distances, semiring="min_plus") as square:
    for _ in range(TOWNS.bit_length()):
        distances = square.execute(distances, distances)

apart = abs(np.subtract.outer(range(TOWNS), range(TOWNS)))
assert to.compare.bit_equal(distances, xp.asarray(np.minimum(apart, TOWNS - apart), "float32"))
print("The farthest town from town 0 is town", int(to.reduce("j->", distances[0], op="argmax")))

# A patient is healthy or has a fever, and on three days feels normal, cold and dizzy.
start, change = xp.asarray([0.6, 0.4]), xp.asarray([[0.7, 0.3], [0.4, 0.6]])
normal, cold, dizzy = xp.asarray([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])

# Under (max, *), the network gives the probability of the likeliest history with each state on one day.
likeliest = [
    to.contract(f"a,a,ab,b,bc,c->{day}", start, normal, change, cold, change, dizzy, semiring="max_times")
    for day in "abc"
]
history = [("healthy", "fever")[int(to.reduce("s->", states, op="argmax"))] for states in likeliest]
assert history == ["healthy", "healthy", "fever"]
assert np.isclose(float(likeliest[0].max()), 0.6 * 0.5 * 0.7 * 0.4 * 0.3 * 0.6)
print("The likeliest history is", ", ".join(history))

print("The results agree.")
