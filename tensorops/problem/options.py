"""Engines written for release 0.2.0 import `Engine` from here."""

from tensorops.base.options import Engine

__all__ = ["Engine"]
