"""Errors, limits, options, dtypes and layouts, which every other layer uses."""
