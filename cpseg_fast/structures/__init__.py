"""The data structures that ops accept and return."""

from cpseg_fast.structures.extremes import ExtremeTargets
from cpseg_fast.structures.polygons import Polygons
from cpseg_fast.structures.pyramid import PolarTargets, locations
from cpseg_fast.structures.pytree import register_structure
from cpseg_fast.structures.rle import RLE

__all__ = ["RLE", "ExtremeTargets", "PolarTargets", "Polygons", "locations"]

register_structure(Polygons, 4)
register_structure(RLE, 2)
