"""Polygon geometry, label assignment and soft outlines."""
