"""Adapters for other frameworks. Each is loaded when its framework's first array arrives."""
