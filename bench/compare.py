"""Running a problem table: every contender on the same data, checked, and timed in turns."""

import math
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

import tensorops as to
from bench import devices, suites
from bench.suites import Case

PEER_NAMES = {"cuda": ["cutensor", "torch", "cupy", "nvmath", "cutensor-tuned"], "cpu": ["numpy"]}
TUNED = "cutensor-tuned"
"""cuTENSOR's variants timed by our planner. It is reported, but is not among the peers for "best"."""
# Normwise, against float64. TF32 would give 3e-4.
TOLERANCES = {
    "float16": 1e-3,
    "bfloat16": 8e-3,
    **dict.fromkeys(["float32", "complex64"], 2e-5),
    **dict.fromkeys(["float64", "complex128"], 1e-12),
}


def run(arguments: Namespace) -> dict:
    machine = devices.machine_for(arguments.device)
    environment = machine.environment() | {"tensorops": to.__version__}
    print(", ".join(f"{name} {value}" for name, value in environment.items()))
    deadline, tables = time.monotonic() + arguments.time_limit, []
    for dtype in arguments.dtype:
        bandwidth, rate = machine.ceilings(dtype)
        itemsize = to.TensorSpec((), dtype).dtype.itemsize
        for suite in (name for name in arguments.suites if name in suites.NAMES):
            listed, rows = suites.load(suite, arguments.only), []
            print(
                f"\n{suite}, {dtype}: milliseconds. "
                f"Ceilings {bandwidth / 1e9:,.0f} GB/s, {rate / 1e9:,.0f} G multiply-adds/s"
            )
            for full in listed:
                if time.monotonic() > deadline:
                    print(f"stopped at the time limit, after {len(rows)} of {len(listed)} cases")
                    break
                case = full.shrunk(arguments.shrink // itemsize) if arguments.shrink else full
                case = case.odd() if arguments.odd else case
                floor = max(case.elements * itemsize / bandwidth, case.multiply_adds / rate)
                rows.append(_run_case(machine, case, dtype, arguments) | {"floor": floor})
                _print_row(rows[-1], arguments.autotune)
            for ours in arguments.autotune if rows else ():
                planning = statistics.median(row["plans"][ours]["seconds"] for row in rows)
                print(f"=> {ours}: median planning time {planning:.2f} s")
            summary = {ours: _summarise(rows, ours, arguments.autotune) for ours in arguments.autotune}
            _print_summary(summary)
            tables.append({"suite": suite, "dtype": dtype, "listed": len(listed), "summary": summary, "cases": rows})
    return {"environment": environment, "tables": tables}


def _run_case(machine: ModuleType, case: Case, dtype: str, arguments: Namespace) -> dict:
    arrays = machine.operands(case, dtype, arguments.decades)
    expected = machine.reference(case, arrays)
    row: dict = {"name": case.name, "expr": case.expr, "sizes": case.sizes, "plans": {}, "errors": {}, "failed": {}}
    calls: dict[str, Callable] = {}
    with ExitStack() as stack:
        for autotune in arguments.autotune:
            start = time.perf_counter()
            operation = stack.enter_context(
                to.Contraction(case.expr, *arrays, autotune=autotune, engine=arguments.engine)
            )
            operation.plan()
            row["plans"][autotune] = {"seconds": time.perf_counter() - start, "explain": str(operation.explain())}
            calls[autotune] = machine.our_call(operation, arrays, case)
            row["errors"][autotune] = machine.error(calls[autotune](), expected)
        row["wrong"] = [name for name in calls if not row["errors"][name] <= TOLERANCES[dtype]]
        for peer in arguments.peers or machine.PEERS:
            try:
                if call := machine.PEERS[peer](case, arrays):
                    row["errors"][peer] = machine.error(call(), expected)
                    if not row["errors"][peer] <= TOLERANCES[dtype]:
                        raise ArithmeticError(f"its error is {row['errors'][peer]:.1e}")
                    calls[peer] = call
            except Exception as error:  # A peer's failure is a finding, and must not end the run.
                row["failed"][peer] = f"{type(error).__name__}: {error}".partition("\n")[0]
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for turn in range(machine.ROUNDS):
            for name in list(calls)[:: -1 if turn % 2 else 1]:
                samples[name].append(machine.seconds(calls[name]))
    return row | {"seconds": {name: min(times) for name, times in samples.items()}}


def _peers(row: dict, ours: list[str]) -> dict[str, float]:
    return {name: seconds for name, seconds in row["seconds"].items() if name not in ours}


def best_peer(row: dict, ours: list[str]) -> float:
    return min(_peers(row, [*ours, TUNED]).values(), default=math.nan)


def _print_row(row: dict, ours: list[str]) -> None:
    best, own = best_peer(row, ours), row["seconds"][ours[0]]
    times = "  ".join(f"{name} {seconds * 1e3:8.3f}" for name, seconds in row["seconds"].items())
    notes = [f"{name} WRONG ({row['errors'][name]:.1e})" for name in row["wrong"]]
    notes += [f"{name} failed ({reason[:60]})" for name, reason in row["failed"].items()]
    print(
        f"{row['name']:20}{times}  | {best / own:5.2f}x best peer  {own / row['floor']:5.2f}x floor", *notes, flush=True
    )


def _summarise(rows: list[dict], contender: str, ours: list[str]) -> dict:
    """Speed over each peer and over the best, and time over the floor: the geometric mean and the worst case."""
    ratios: dict[str, dict[str, float]] = {}
    for row in rows:
        own, peers = row["seconds"][contender], _peers(row, ours)
        for name, seconds in (peers | ({"best peer": best_peer(row, ours)} if peers.keys() - {TUNED} else {})).items():
            ratios.setdefault(f"speed over {name}", {})[row["name"]] = seconds / own
        ratios.setdefault("time over floor", {})[row["name"]] = own / row["floor"]
    summary = {}
    for title, by_case in ratios.items():
        worst = (max if title == "time over floor" else min)(by_case, key=by_case.__getitem__)
        mean = statistics.geometric_mean(by_case.values())
        summary[title] = {"mean": mean, "worst": by_case[worst], "worst_case": worst, "cases": len(by_case)}
    return summary


def _print_summary(summary: dict) -> None:
    for contender, ratios in summary.items():
        for title, ratio in ratios.items():
            print(
                f"=> {contender}: {title:22}{ratio['mean']:6.3f}x over {ratio['cases']} cases, "
                f"worst {ratio['worst']:.3f}x ({ratio['worst_case']})"
            )
