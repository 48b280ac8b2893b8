"""The public operations: one lifecycle, the classes, and the functions."""
