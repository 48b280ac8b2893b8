import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

from tests.support import recorded_plans
from tests.support.fake_cuda import Subprocess
from tests.support.recorded_plans import RECORD, compact, read_record, write_record
from tests.support.recorded_plans.cases import CASES
from tests.support.recorded_plans.describing import describe


def full_text(description):
    lines = []
    for name, value in description.items():
        lines += [f"{name}:", *(f"  {item}" for item in value)] if isinstance(value, list) else [f"{name}: {value}"]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=recorded_plans.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases to run; by default, all")
    parser.add_argument("--record", action="store_true", help="write the record")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write each case's full text and kernel sources")
    arguments = parser.parse_args()
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in arguments.patterns)]
    if not names:
        parser.error("no case has such a name")
    record, differing = read_record() if RECORD.exists() else {}, 0
    with Subprocess() as gpu, Subprocess(fake_cuda=False) as cpu:
        for name in names:
            description = (gpu if CASES[name].on_gpu else cpu).call(describe, name)
            old, record[name] = record.get(name, {}), compact(description)
            if changed := [field for field in old | record[name] if old.get(field) != record[name].get(field)]:
                differing += 1
                print(f"{name}: {', '.join(changed) if old else 'new'}")
            if arguments.dump:
                arguments.dump.mkdir(parents=True, exist_ok=True)
                (arguments.dump / f"{name}.txt").write_text(full_text(description))
    print(f"{differing} of {len(names)} cases differed from the record")
    if arguments.record:
        write_record({name: record[name] for name in CASES if name in record})
    return bool(differing) and not arguments.record


if __name__ == "__main__":
    sys.exit(main())
