"""Engines offer candidates for a problem, or decline it with a reason.

An engine is a package here, named in `Engine`, that exports
`candidates(problem, request) -> list[Candidate]` and `versions() -> dict[str, str]`.
"""
