"""The ray directions of a star-convex polygon, in StarDist's convention."""

from functools import cache

from cpseg_fast import _native


@cache
def get_ray_directions(rays: int) -> tuple[float, ...]:
    """Return the float32 step (dy, dx) of each ray, as a flattened [rays,2].

    The values come from the C library's sine, as in StarDist. A last-bit difference changes where rays end.
    """
    return tuple(_native.cpu.ray_directions(rays).tolist())
