"""Argument validation and output allocation that several ops share."""
