"""The cost of one call whose pattern is known and whose shape, or spelling, is new."""

import statistics
import string
from collections import defaultdict

import numpy as np

from bench import devices
from bench.programs import common

EXPRESSIONS = ["asb,btc->astc", "awc,asb,wvus,cud->bvd"]
FIXED_EXTENTS = {"s": 2, "t": 2, "u": 2, "w": 5, "v": 5}
BONDS = {"cpu": (8, 60), "cuda": (50, 330)}
PEERS = {"cpu": ["numpy"], "cuda": ["torch", "cupy"]}
UNTIMED_SHAPES, TIMED_SHAPES, SHAPES_IN_A_TURN = 3, 90, 31


def operands(expression: str, bonds: list[int], rng: np.random.Generator) -> list[np.ndarray]:
    extents = FIXED_EXTENTS | dict(zip("abcd", bonds, strict=True))
    return [
        rng.random([extents[label] for label in term]) - 0.5
        for term in expression.split("->", maxsplit=1)[0].split(",")
    ]


def run(device: str) -> list[dict]:
    return [_measure(expression, device) for expression in EXPRESSIONS]


def _measure(expression: str, device: str) -> dict:
    xp, synchronize, rng = devices.arrays_for(device), common.synchronizer(device), np.random.default_rng(0)
    contenders = [(name, common.contender(name, device)) for name in ["tensorops", *PEERS[device]]]
    samples, errors = defaultdict(lambda: defaultdict(list)), []
    all_bonds, reference = _distinct_bonds(device, rng), common.contender("numpy", "cpu")
    for start in range(0, len(all_bonds), SHAPES_IN_A_TURN):
        turn = [[xp.asarray(x) for x in operands(expression, b, rng)] for b in all_bonds[start:][:SHAPES_IN_A_TURN]]
        spellings = [_spellings(expression, device, rng) for _ in turn]
        expected = [reference(expression, *map(common.on_host, arrays)) for arrays in turn]
        # A program calls one library, so each contender runs several shapes in a row, with its own code in the caches.
        for name, contender in contenders:
            for arrays, its_spellings in zip(turn, spellings, strict=True):
                for title, spelling in its_spellings.items():
                    samples[title][name].append(contender.timed(synchronize, spelling, *arrays)[1])
            errors += [common.relative_error(contender(expression, *x), y) for x, y in zip(turn, expected, strict=True)]
    seconds = {
        title: {name: statistics.median(each[name][UNTIMED_SHAPES:]) for name in ["tensorops", *PEERS[device]]}
        for title, each in samples.items()
    }
    report = expression + common.table(seconds, "us")
    return {"report": report, "expression": expression, "seconds": seconds, **common.verdict(errors, 1e-12)}


def _spellings(expression: str, device: str, rng: np.random.Generator) -> dict[str, str]:
    spellings = {"new shape": expression, "same shape": expression}
    if device == "cpu":
        letters = "".join(rng.permutation(list(string.ascii_lowercase)))
        spellings["new labels"] = expression.translate(str.maketrans(string.ascii_lowercase, letters))
    return spellings


def _distinct_bonds(device: str, rng: np.random.Generator) -> list[list[int]]:
    """The first three bonds never repeat together, since one of the expressions has no fourth."""
    (low, high), found = BONDS[device], {}
    while len(found) < UNTIMED_SHAPES + TIMED_SHAPES:
        bonds = rng.integers(low, high, 4, endpoint=True).tolist()
        found[tuple(bonds[:3])] = bonds
    return list(found.values())
