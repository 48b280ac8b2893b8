"""Tracing a function of arrays into a `Computation`."""
