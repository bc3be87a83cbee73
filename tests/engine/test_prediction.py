"""The methods of `Prediction`."""

import numpy as np
import pytest
import torch

from cpseg_fast import encode_rle
from cpseg_fast.engine.predict import Prediction


def make_prediction(dense):
    masks = encode_rle(dense)
    scores, labels = torch.linspace(0.9, 0.5, len(masks)), torch.arange(len(masks))
    return Prediction(masks, scores, labels, masks.boxes(), ("max_detections",))


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (-1, [3]),
        (np.int64(1), [1]),
        (torch.tensor(2), [2]),
        (slice(None, None, -2), [3, 1]),
        ([], []),
        ([2, 0, 2], [2, 0, 2]),
        (torch.tensor([True, False, False, True]), [0, 3]),
        (np.array([False, True, False, False]), [1]),
    ],
)
def test_indexing_selects_every_field(index, expected):
    dense = torch.rand(4, 5, 6) > 0.5
    prediction = make_prediction(dense)
    selected = prediction[index]
    assert (selected.labels.tolist(), selected.exceeded_limits) == (expected, ("max_detections",))
    assert torch.equal(selected.masks.decode(), dense[expected])
    assert torch.equal(selected.scores, prediction.scores[expected])
    assert torch.equal(selected.boxes, prediction.boxes[expected])


def test_iteration_ends_after_last_object():
    assert [item.labels.item() for item in make_prediction(torch.rand(3, 5, 6) > 0.5)] == [0, 1, 2]


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int64", "float16", "float32", "float64"]
)
def test_measurements_match_scikit_image(dtype):
    measure = pytest.importorskip("skimage.measure")
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype if "int" in dtype else "int16")
    image = rng.uniform(limits.min / 2, limits.max * 0.9, (17, 23, 2)).astype(dtype)
    dense = torch.rand(3, 17, 23) > torch.tensor([0.0, 0.5, 0.9]).view(3, 1, 1)
    planar = torch.from_numpy(image.transpose(2, 0, 1).copy())
    for source in (image, planar):
        actual = make_prediction(dense).measure_objects(source)
        for n, mask in enumerate(dense):
            (region,) = measure.regionprops(mask.byte().numpy(), image.astype(float))
            centroid = [actual["centroid_y"][n] - 0.5, actual["centroid_x"][n] - 0.5]
            assert actual["area"][n] == region.area
            np.testing.assert_allclose(centroid, region.centroid)
            np.testing.assert_allclose(actual["mean_intensity"][n], region.intensity_mean)


def test_mean_intensity_omits_missing_values():
    prediction = make_prediction(torch.tensor([[[True, True, True]], [[False, False, True]]]))
    means = prediction.measure_objects(torch.tensor([[2.0, 4.0, torch.nan]]))["mean_intensity"]
    torch.testing.assert_close(means, torch.tensor([[3.0], [torch.nan]]).double(), equal_nan=True)


def test_empty_prediction_has_empty_measurements():
    prediction = make_prediction(torch.zeros(0, 5, 6, dtype=torch.bool))
    shapes = {name: values.shape for name, values in prediction.measure_objects(torch.zeros(2, 5, 6)).items()}
    assert shapes == {"area": (0,), "centroid_x": (0,), "centroid_y": (0,), "mean_intensity": (0, 2)}
    assert torch.equal(prediction.to_label_image(), torch.zeros(5, 6, dtype=torch.int32))
    with pytest.raises(ValueError, match=r"masks' size \(5, 6\), not \(6, 5\)"):
        prediction.measure_objects(torch.zeros(6, 5))
