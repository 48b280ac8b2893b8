"""Running a network's slices on an executor's workers, and adding up their results."""
