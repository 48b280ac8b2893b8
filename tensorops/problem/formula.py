"""Engines written for release 0.2.0 import `Factor` from here."""

from tensorops.scalar.formula import Factor

__all__ = ["Factor"]
