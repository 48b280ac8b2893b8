"""The public operations: one lifecycle, five thin classes and `Map`, and their functions."""
