import numpy as np
import pytest
import torch

from fungiclef.data.image_io import decode_image, resize_center_crop
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.inference.views import ResizeSpec, View
from inference_support import create_noise_image, render_views
from support import CPU_RUNTIME

VIEW_COUNTS = {"centre": 1, "flip": 2, "five-crop": 5, "ten-crop": 10, "multi-scale": 30, "crops-and-turns": 11}


@pytest.mark.parametrize("tta", VIEW_COUNTS)
def test_views_are_distinct(tta):
    views = render_views(create_noise_image(150, 170), tta, 96)
    assert len({view.numpy().tobytes() for view in views}) == VIEW_COUNTS[tta]
    assert views.shape == (VIEW_COUNTS[tta], 3, 96, 96)


@pytest.mark.parametrize("tta", VIEW_COUNTS)
def test_logits_are_averaged_over_views(tta, model, test_table):
    images = render_views(decode_image(test_table["path"][0], 38), tta, 32, model.network.normalize)
    metadata = torch.tensor(model.metadata_encoder.encode(test_table[:1])).expand(len(images), -1)
    expected = model.network.predict(images, metadata)[0].mean(0).detach()
    scores = predict_scores([model], test_table[:3], CPU_RUNTIME, PredictOptions(tta))
    np.testing.assert_allclose(scores.logits[0], expected, atol=1e-4)


def test_auto_views_match_the_crops_of_released_models():
    image = create_noise_image(50, 60)
    resized = resize_center_crop(image, 37)
    expected = [resized[2:35, 2:35], resized[:33, :33][:, ::-1], resized[4:, 4:], resized[:33, 4:][:, ::-1]]
    np.testing.assert_array_equal(render_views(image, "auto", 33).permute(0, 2, 3, 1), expected)


def test_stretched_view_includes_the_edges_of_a_wide_image():
    image = np.zeros((60, 120, 3), np.uint8)
    image[:, :20] = 255
    stretched, center = render_views(image, "whole-and-centre", 30)
    assert stretched[:, :, :5].min() == 255
    assert center.max() == 0


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (
            View(ResizeSpec(36), 32),
            "View(square=Square(side=36, whole=False, degrees=0), size=32, position='centre', mirrored=False)",
        ),
        (
            View(ResizeSpec(40, stretch=True, rotation=-15), 32, "top left", hflip=True),
            "View(square=Square(side=40, whole=True, degrees=-15), size=32, position='top left', mirrored=True)",
        ),
    ],
)
def test_cache_key_matches_existing_caches(view, expected):
    assert view.cache_key == expected
