"""A regular package, so that a stray `tests` that some other project installed cannot shadow it."""
