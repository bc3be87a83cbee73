"""Metrics, overlays, curves and result files."""
