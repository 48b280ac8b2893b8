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
UNTIMED_SHAPES, TIMED_SHAPES = 3, 90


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
    for bonds in _distinct_bonds(device, rng):
        arrays = [xp.asarray(x) for x in operands(expression, bonds, rng)]
        spellings = {"new shape": expression, "same shape": expression}
        if device == "cpu":
            letters = "".join(rng.permutation(list(string.ascii_lowercase)))
            spellings["new labels"] = expression.translate(str.maketrans(string.ascii_lowercase, letters))
        # The first to meet a shape finds cold caches and may have to allocate, so they take turns at being first.
        contenders.append(contenders.pop(0))
        results = {}
        for name, contender in contenders:
            for title, spelling in spellings.items():
                results[title, name], seconds = contender.timed(synchronize, spelling, *arrays)
                samples[title][name].append(seconds)
        expected = common.on_host(results["new shape", PEERS[device][0]])
        errors += [common.relative_error(result, expected) for result in results.values()]
    seconds = {
        title: {name: statistics.median(each[name][UNTIMED_SHAPES:]) for name in ["tensorops", *PEERS[device]]}
        for title, each in samples.items()
    }
    report = expression + common.table(seconds, "us")
    return {"report": report, "expression": expression, "seconds": seconds, **common.verdict(errors, 1e-12)}


def _distinct_bonds(device: str, rng: np.random.Generator) -> list[list[int]]:
    """The first three bonds never repeat together, since one of the expressions has no fourth."""
    (low, high), found = BONDS[device], {}
    while len(found) < UNTIMED_SHAPES + TIMED_SHAPES:
        bonds = rng.integers(low, high, 4, endpoint=True).tolist()
        found[tuple(bonds[:3])] = bonds
    return list(found.values())
