"""The network's input under the intensity rule and the channel rules, with settings fitted to a data set."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpseg_fast.config import Config
from cpseg_fast.data import arrays
from cpseg_fast.data.display import convert_to_display
from cpseg_fast.data.images import convert_and_resize, decode_image, resize_image
from cpseg_fast.data.intensity import convert_for_export, convert_pixels, convert_to_compact, measure_image
from cpseg_fast.engine.inference.batching import build_network_input
from cpseg_fast.engine.training.normalization import compute_normalization

CPU = torch.device("cpu")
# The factor from 8-bit values, and the dtype.
DEPTHS = {
    8: (1, "u1"),
    10: (4, "u2"),
    12: (16, "u2"),
    14: (64, "u2"),
    16: (257, "u2"),
    "unit": (1 / 255, "f4"),
}


def make_scene(seed, object_count=9):
    """Return 8-bit values as float64: bright squares on a noisy background."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(5, 25, (96, 96)).astype(float)
    for cell in range(object_count):
        y, x = 32 * np.array(divmod(cell, 3)) + rng.integers(1, 13, 2)
        pixels[y : y + 15, x : x + 15] += rng.integers(90, 150)
    return pixels


def convert_depth(pixels, depth):
    factor, dtype = DEPTHS[depth]
    return (pixels * factor).astype(dtype)


def fit_config(images, **overrides):
    dataset = SimpleNamespace(
        paths=[f"{i}.tif" for i in range(len(images))],
        image_index=None,
        channel_counts=np.zeros(len(images)),
        load_image=True,
        sample_image_indices=lambda *_: list(range(len(images))),
        decode_image=lambda index: decode_image(images[index]),
    )
    config = Config(recipe="small", backbone="small", pretrained=False, **overrides)
    return replace(config, **compute_normalization(config, dataset) | overrides)


def convert_image(image, config):
    values = decode_image(image)
    return convert_pixels(values, measure_image(values, config))


CONFIGS = {depth: fit_config([convert_depth(make_scene(i), depth) for i in range(4)]) for depth in DEPTHS}


@pytest.mark.parametrize("run_depth", DEPTHS)
@pytest.mark.parametrize("depth", DEPTHS)
def test_other_bit_depth_gives_same_input(run_depth, depth):
    scene = make_scene(50)
    pixels = convert_image(convert_depth(scene, depth), CONFIGS[run_depth])
    np.testing.assert_allclose(pixels[0], scene / 255, rtol=0.005)


@pytest.mark.parametrize("run_depth", DEPTHS)
@pytest.mark.parametrize("depth", DEPTHS)
def test_empty_image_is_not_amplified(run_depth, depth):
    image, config = convert_depth(make_scene(50, 0), depth), CONFIGS[run_depth]
    white = config.intensity_range[1]
    # Values within the run's range are never attenuated, so two more bits than the run's are not detected.
    expected = image.max() / white if 0.1 * white < image.max() < white else 24 / 255
    assert convert_image(image, config).max() <= 1.005 * expected


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("mean", [0, 0.1, 0.5, 3])
@pytest.mark.parametrize("run_depth", [8, 12, "unit"])
def test_dark_frame_is_not_amplified(run_depth, mean, dtype):
    frame = np.random.default_rng(0).poisson(mean, (96, 96)).astype(dtype)
    assert convert_image(frame, CONFIGS[run_depth]).max() < 0.2


@settings(max_examples=20)
@given(
    st.integers(0, 99),
    st.integers(0, 9),
    st.floats(0.1, 1.4),
    st.sampled_from([1, 16]),
    st.sampled_from([8, 12]),
)
def test_equal_values_give_equal_input(seed, object_count, gain, factor, run_depth):
    values = (make_scene(seed, object_count) * gain).round() * factor
    dtypes = ["u2", "i2", "i4", "u4", "i8", "u8", "f4", "f8", *["u1"] * (factor == 1)]
    first, *others = (convert_image(values.astype(dtype), CONFIGS[run_depth]) for dtype in dtypes)
    assert all(torch.equal(first, other) for other in others)
    exported = convert_for_export(torch.from_numpy(values).float()[None], CONFIGS[run_depth])
    torch.testing.assert_close(exported, first)


@pytest.mark.parametrize("value", [1000, 60_000, 1e30, -9999, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("region", [np.s_[0, 0], np.s_[::9, ::7], np.s_[:, 40], np.s_[:20, :20]], ids=str)
@pytest.mark.parametrize("depth", [8, 12, "unit"])
def test_outliers_change_nothing_elsewhere(depth, region, value):
    clean = convert_depth(make_scene(50), depth).astype(np.float32)
    damaged, is_clean = clean.copy(), np.ones(clean.shape, bool)
    damaged[region], is_clean[region] = value, False
    pixels, expected = (convert_image(image, CONFIGS[8])[0] for image in (damaged, clean))
    assert torch.equal(pixels[is_clean], expected[is_clean])
    assert 0 <= pixels.min() <= pixels.max() <= 1


def test_outliers_in_training_images_do_not_change_range():
    images = [make_scene(i).astype(np.float32) for i in range(4)]
    for image in images:
        image[4, 4], image[8, 8:30] = 60_000, np.nan
    config = fit_config(images)
    assert config.intensity_range == (0, 255)
    assert config.pixel_std == pytest.approx(CONFIGS[8].pixel_std, rel=0.05)


@pytest.mark.parametrize("depths", [(8, 12), (8, 16, "unit"), (12, 16), (10, 14)], ids=str)
def test_mixed_bit_depths_share_one_scale(depths):
    config = fit_config([convert_depth(make_scene(i), depth) for i in range(3) for depth in depths])
    for depth in depths:
        pixels = convert_image(convert_depth(make_scene(50), depth), config)
        np.testing.assert_allclose(pixels[0], make_scene(50) / 255, rtol=0.005)


@pytest.mark.parametrize(("factor", "offset"), [(1e-7, 0), (1e6, 0), (10, -1000), (0.02, -1)])
def test_other_units_are_normalized_without_clipping(factor, offset):
    config = fit_config([make_scene(i) * factor + offset for i in range(4)])
    scene = make_scene(50)
    pixels = build_network_input([decode_image(scene * factor + offset)], (96, 96), config, CPU)[0, 0]
    np.testing.assert_allclose(pixels, (scene - scene.mean()) / scene.std(), atol=0.3)


def test_small_object_on_black_is_measured():
    image = np.zeros((1280, 1280), np.float32)
    image[3:8, 3:8] = 0.5
    assert convert_image(image, CONFIGS[8]).max() == pytest.approx(0.5, abs=0.01)


def test_white_level_includes_small_objects():
    image = np.full((1280, 1280), 100, np.uint16)
    image[3:6, 3:6] = 3000
    config = fit_config([image])
    assert convert_image(image, config).max() == pytest.approx(3000 / 4095)


def test_format_1_rule_ignores_hot_pixel():
    image = convert_depth(make_scene(50), "unit")
    expected = torch.from_numpy(image.copy())
    image[0, 0], expected[0, 0] = 60_000, 1
    assert torch.equal(convert_image(image, Config())[0], expected)


def test_format_1_statistics_keep_16_bit_range():
    images = [convert_depth(make_scene(i), 12) for i in range(4)]
    assert fit_config(images, pixel_mean=(0.01,) * 3, pixel_std=(0.012,) * 3).intensity_range == (0, 65535)
    assert fit_config(images, pixel_mean=(0.16,) * 3, pixel_std=(0.2,) * 3).intensity_range == (0, 4095)


@pytest.mark.parametrize("depth", [8, 12, "unit"])
def test_strips_give_result_of_whole_image(monkeypatch, depth):
    values = decode_image(convert_depth(make_scene(50), depth))
    mapping = measure_image(values, CONFIGS[depth])
    expected = convert_pixels(values, mapping)
    monkeypatch.setattr(arrays, "STRIP_PIXELS", 1000)
    torch.testing.assert_close(
        convert_and_resize(values, mapping, (30, 41)), resize_image(expected, (30, 41))
    )
    compact = convert_to_compact(values, mapping)
    full_scale = 1 if compact.is_floating_point() else torch.iinfo(compact.dtype).max
    torch.testing.assert_close(compact.float() / full_scale, expected)


def stack_scenes(gains, seed=0):
    return np.dstack([make_scene(seed) * gain for gain in gains]).astype(np.uint16)


def test_network_takes_channel_count_of_data():
    image = stack_scenes([1, 0, 2, 0, 30])
    config = fit_config([image])
    pixels = build_network_input([decode_image(image)], (96, 96), config, CPU)[0]
    assert pixels.std((1, 2)).tolist() == pytest.approx([0.25, 0, 0.25, 0, 1], abs=0.05)
    assert fit_config([image], channels=(4,)).channel_count == 3
    config = fit_config([image], channels=(4, 0))
    np.testing.assert_allclose(convert_image(image, config), image.transpose(2, 0, 1)[[4, 0]] / 16383, 1e-6)


def test_fourth_channel_is_alpha_only_if_opaque():
    rgb = stack_scenes([1, 1, 1]).astype(np.uint8)
    alpha = np.full((96, 96), 255, np.uint8)
    alpha[0] = 0
    config = fit_config([rgb[..., 0], rgb, np.dstack([rgb, alpha])])
    pixels = convert_image(np.dstack([rgb, alpha]), config)
    assert (pixels[:, 0] == 1).all() and torch.equal(pixels[:, 1:], convert_image(rgb, config)[:, 1:])
    assert fit_config([np.dstack([rgb, alpha])]).channel_count == 3
    for gain in (0, 1):
        assert fit_config([np.dstack([rgb, gain * rgb[..., 0]])]).channel_count == 4


@pytest.mark.parametrize(
    ("count", "overrides", "message"),
    [
        (2, {}, "has 2 channels, but the model takes gray or RGB"),
        (4, {}, "has 4 channels, the last of which is not alpha"),
        (1, {"channel_count": 5}, "has 1 channel, but the model takes 5"),
        (3, {"channels": (3,)}, "has 3 channels, but channels is 3"),
        (5, {"channels": (0, 1)}, "selects 2 channels, but the model takes 3"),
    ],
)
def test_channel_mismatch_raises(count, overrides, message):
    with pytest.raises(ValueError, match=message):
        convert_image(stack_scenes([1] * count), Config(**overrides))


def test_training_images_with_different_channel_counts_are_refused():
    with pytest.raises(ValueError, match=r"have \[2, 5\] channels. 0.tif: the image has 2"):
        fit_config([stack_scenes([1] * 2), stack_scenes([1] * 5)])


@pytest.mark.parametrize("gains", [[16], [1, 1, 1], [0, 16], [0, 0, 0, 1], [0, 0, 0, 0, 200]], ids=str)
def test_display_shows_objects_despite_hot_pixel(gains):
    image = stack_scenes(gains)
    image[0, 0] = 65535
    brightness = convert_to_display(decode_image(image)).amax(0)
    is_object = torch.from_numpy(make_scene(0) > 50)
    assert brightness[is_object].float().mean() > 60 > 2 * brightness[~is_object].float().mean()
