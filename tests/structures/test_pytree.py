"""torchvision's v2 transforms never move an image and leave its `Polygons` or `RLE` behind."""

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map

from cpseg_fast import Polygons, rasterize_rle

v2 = pytest.importorskip("torchvision.transforms.v2")

POLYGONS = Polygons.from_coco([[[1, 1, 1, 5, 6, 5]]])
parametrize_structures = pytest.mark.parametrize(
    "structure", [POLYGONS, rasterize_rle(POLYGONS, (8, 8))], ids=["Polygons", "RLE"]
)


@parametrize_structures
@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomHorizontalFlip(1.0),
        v2.RandomVerticalFlip(1.0),
        v2.Resize(4),
        v2.ScaleJitter((8, 8)),
        v2.Pad(2),
        v2.RandomZoomOut(p=1.0),
        v2.RandomAffine(10),
        v2.RandomRotation(10),
        v2.RandomPerspective(p=1.0),
        v2.ElasticTransform(sigma=0.5),
        v2.RandomCrop(4),
        v2.CenterCrop(4),
        v2.RandomResizedCrop(4),
        v2.FiveCrop(4),
        v2.TenCrop(4),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_geometric_transform_raises(structure, transform):
    with pytest.raises(TypeError, match=r"do not support cpseg_fast\.Polygons"):
        transform(torch.rand(3, 8, 8), {"shapes": structure})


@parametrize_structures
def test_photometric_transforms_change_only_image(structure):
    """The first plain tensor is taken for the image, so the structure comes first."""
    steps = [v2.RandomInvert(1.0), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    actual, image = v2.Compose(steps)(structure, torch.zeros(3, 8, 8, dtype=torch.uint8))
    assert torch.equal(image, torch.ones(3, 8, 8))
    assert actual.to_coco() == structure.to_coco()


@parametrize_structures
def test_tree_map_visits_tensors(structure):
    moved = tree_map(lambda tensor: tensor.to("meta"), structure)
    assert moved.device.type == "meta"
    assert {type(value) for value in vars(moved).values()} <= {torch.Tensor, tuple}
    for (key,), leaf in tree_flatten_with_path(structure)[0]:
        assert torch.equal(key.get(structure), leaf)
    with pytest.raises(TypeError, match="must be torch"):
        tree_map(lambda tensor: tensor.half(), structure)


def test_polygons_are_argument_of_function_transform():
    def compute_area(scale, polygons):
        return polygons.transform(scale * torch.eye(2, 3)).areas().sum()

    assert torch.func.grad(compute_area)(torch.tensor(3.0), POLYGONS) == 2 * 3 * POLYGONS.areas()
