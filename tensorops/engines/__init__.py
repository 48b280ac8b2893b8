"""Engines list the ways in which they can run a problem, and build the one that the planner chooses.

An engine is a package here that is named in `Engine`. It exports three functions:

- `candidates(problem, request) -> list[Decision]` builds nothing. It raises `DeclinedError` if it has nothing to list.
- `build(problem, decision, request) -> Executable` does the costly work, such as compiling.
- `versions() -> dict[str, str]` gives the versions of the libraries that the engine uses.
"""
