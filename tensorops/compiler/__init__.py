"""From a `Computation` through a `Schedule` to a `Plan`, with a module for each pass. `pipeline` runs them in order."""
