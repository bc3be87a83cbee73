"""Reports of the images in which a limit dropped or truncated detections."""

from collections.abc import Mapping

from cpseg_fast.config import Config

# By setting: the affected `image_count`, and the `value` of a `Config` field.
type LimitReport = dict[str, dict[str, int]]


def make_limit_report(image_counts: Mapping[str, int], config: Config) -> LimitReport:
    """Return the report for `image_counts`, which counts each name in `Prediction.exceeded_limits`."""
    return {
        name: ({} if name == "tile_size" else {"value": getattr(config, name)}) | {"image_count": count}
        for name, count in sorted(image_counts.items())
    }


def format_limit_report(report: LimitReport) -> list[str]:
    """Return one message for each setting in `report`."""
    return [_format_limit(name, entry) for name, entry in report.items()]


def _format_limit(name: str, entry: dict[str, int]) -> str:
    images, option = f"{entry['image_count']:,} images", f"--{name.replace('_', '-')}"
    if name == "tile_size":
        return f"objects larger than a tile were cut in {images}: increase {option}"
    if entry["value"]:
        return (
            f"{name} {entry['value']} dropped detections in {images}, "
            f"so objects may be missing: increase {option}"
        )
    # A small positive value would lower this limit.
    return (
        f"{name} 0 allows as many candidates as an image has locations, which dropped the lowest scores in "
        f"{images}: to keep them, pass {option} 1000000"
    )
