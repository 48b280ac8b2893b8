"""Choosing among candidates: by estimate, by timing, or from a stored decision."""
