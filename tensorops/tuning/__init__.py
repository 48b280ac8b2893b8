"""Choosing a decision for each problem: by estimate, by timing, or from the store."""
