"""The decisions that need no planning and no compiling for a new shape, because they take their extents late."""
