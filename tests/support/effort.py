"""Making small problems meet the code that large ones do."""

from tensorops.engines import cpu
from tensorops.runtime.device import get_device


def treat_small_problems_as_large(backend, monkeypatch, seed):
    """On the CPU they are cut into tiles and shared among threads. On a GPU, `seed` picks one direct kernel."""
    if backend.device == "cpu":
        monkeypatch.setattr(cpu, "_LOOP_POINTS", 2 ** (5 + seed % 6))
        monkeypatch.setattr(get_device("cpu"), "threads", 3)
    else:
        from tensorops.engines import kernels

        monkeypatch.setattr(kernels.direct_search, "SMALL_PROBLEM_POINTS", 0)
        monkeypatch.setattr(kernels, "diverse_short_list", lambda found, _: found[seed % max(len(found), 1) :][:1])
