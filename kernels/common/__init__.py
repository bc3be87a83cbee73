"""Kernel launch and device functions that several ops share."""
