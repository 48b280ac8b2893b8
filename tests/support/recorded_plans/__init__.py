"""A record of what tensorops plans and launches under `deterministic=True`, which a refactoring must not change.

GPU cases run on the fake H100, so the record says nothing about results or speed. It is made through public names,
plan files and the log alone. From the root of the repository:

    python -m tests.support.recorded_plans                 # Name the cases that differ from the record.
    python -m tests.support.recorded_plans --record        # Record again, after a change that is meant.
    python -m tests.support.recorded_plans --dump DIR      # Write each case in full, to compare two trees with diff.

Each also takes patterns of case names, such as 'network-*'.
"""

import hashlib
import json
from pathlib import Path

RECORD = Path(__file__).with_name("record.json")
_LONGEST_KEPT = 150


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def compact(description):
    """Replace each long field with its length and a digest."""
    texts = {name: json.dumps(value) for name, value in description.items()}
    return {
        name: json.loads(text) if len(text) <= _LONGEST_KEPT else f"{len(description[name])} items, {digest(text)}"
        for name, text in texts.items()
    }


def read_record():
    return json.loads(RECORD.read_text())


def write_record(record):
    lines = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
