from cpseg_fast.config import Config
from cpseg_fast.data.intensity import convert_pixels, measure_image


def convert_to_rgb(values):
    """Convert gray, RGB or RGBA `values [C,H,W]` to float32 `[3,H,W]` in [0, 1], by the dtype's range."""
    return convert_pixels(values, measure_image(values, Config())).expand(3, -1, -1)
