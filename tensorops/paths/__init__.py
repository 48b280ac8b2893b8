"""Contraction trees: the search for one, its cost model, and slicing."""
