"""A regular package, so that a stray `benchmarks` that some other project installed cannot shadow it."""
