"""Hides the packages that a GPU image may lack. `make gpu-check ARGS=--rehearse` puts this on the path."""

import sys

for name in (
    "hotcoco",
    "msgspec",
    "pycocotools",
    "shapely",
    "stardist",
    "tyro",
    "ultrafast_pycocotools",
    "ultralytics",
):
    sys.modules[name] = None
