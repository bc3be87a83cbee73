"""The fill rule, the sampling rule, dense rasterization and run-length encoding."""
