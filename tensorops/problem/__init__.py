"""The canonical form of one launch: map, reduce, epilogue."""
