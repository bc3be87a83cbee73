"""Kernels that decode a dense detector's outputs for a whole batch, in padded arrays with device-side counts.

A `location_index` addresses the flattened [B * L] locations of a batch, and is -1 in padding rows.
"""
