from types import SimpleNamespace

import pytest

from cpseg_fast.data.shapes import write_shapes
from cpseg_fast.engine.train import train


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Rings, crescents and two-part objects."""
    directory = tmp_path_factory.mktemp("shapes")
    data = SimpleNamespace(
        images=directory / "images", train=directory / "train.json", val=directory / "val.json"
    )
    options = {"side": 64, "radii": (10, 13), "kinds": ["ring", "crescent", "pair"]}
    write_shapes(data.images, data.train, 100, seed=0, **options)
    write_shapes(data.images, data.val, 16, seed=1, **options)
    return data


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A contour model trained on `shapes`."""
    out = tmp_path_factory.mktemp("trained")
    return train(shapes.images, shapes.train, out, val_annotations=shapes.val, steps=400, device="cpu")


@pytest.fixture
def tiny(shapes):
    """Arguments of `train` for a fast run whose accuracy does not matter."""
    network = {"stage_widths": (4, 8, 8), "width": 8, "map_width": 8, "batch_size": 2, "crop": 32}
    return {"images": shapes.images, "annotations": shapes.val, "device": "cpu", **network}
