"""The public operations: one lifecycle, five thin classes, and their functions."""
