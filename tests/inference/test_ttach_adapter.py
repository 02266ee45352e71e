import numpy as np
import pytest
import torch

import fungiclef
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.data.image_io import decode_image
from fungiclef.errors import UserError
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.inference.views import create_views, describe_tta
from fungiclef.scores import Scores
from inference_support import FORMAT_2_DIRECTORY, create_noise_image, render_views
from support import CPU_RUNTIME

ttach = pytest.importorskip("ttach")


class Shift(ttach.base.ImageOnlyTransform):
    """A user-defined transform whose output depends on a class attribute, which its description omits."""

    offset = 0.0

    def __init__(self):
        super().__init__("apply", [True])

    def apply_aug_image(self, image, **kwargs):
        return image + self.offset


@pytest.fixture(scope="module")
def probe():
    return Checkpoint.load(FORMAT_2_DIRECTORY).models[0]


def predict_logits(model, table, tta):
    """Return the logits, and the number of images that were decoded."""
    decoded_paths = []

    def read_image(path, min_size):
        decoded_paths.append(path)
        return decode_image(path, min_size)

    scores = predict_scores([model], table, CPU_RUNTIME, PredictOptions(tta, read_image=read_image))
    return scores.logits, len(decoded_paths)


@pytest.mark.parametrize(
    ("transforms", "level"),
    [
        ([], "centre"),
        ([ttach.HorizontalFlip()], "flip"),
        ([ttach.FiveCrops(32, 32)], "five-crop"),
        ([ttach.HorizontalFlip(), ttach.FiveCrops(32, 32)], "ten-crop"),
    ],
)
def test_pipeline_matches_the_equivalent_level(transforms, level, model, test_table):
    actual, _ = predict_logits(model, test_table[:4], ttach.Compose(transforms))
    expected, _ = predict_logits(model, test_table[:4], level)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_pipeline_matches_the_ttach_wrapper(model, test_table):
    pipeline = ttach.Compose([ttach.Rotate90([90]), ttach.Multiply([0.8, 1.2]), ttach.Add([0.1])])
    images = render_views(decode_image(test_table["path"][0], 36), "centre", 32, model.network.normalize)
    metadata = torch.tensor(model.metadata_encoder.encode(test_table[:1]))
    wrapper = ttach.ClassificationTTAWrapper(lambda images: model.network.predict(images, metadata)[0], pipeline)
    logits, _ = predict_logits(model, test_table[:1], pipeline)
    np.testing.assert_allclose(logits, wrapper(images).detach(), atol=1e-4)


def test_enlarged_views_are_center_cropped():
    pipeline = ttach.Compose([ttach.Resize([(48, 64), (72, 72)])])
    views = render_views(create_noise_image(50, 60), pipeline, 32, torch.Tensor.float)
    assert views.shape == (2, 3, 32, 32)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (ttach.FiveCrops(37, 37), r"FiveCrops\(37, 37\).*36 x 36"),
        (ttach.FiveCrops(24, 24), r"24 x 24.*32 x 32"),
        (ttach.Scale([0.5]), r"scale=0\.5.*18 x 18"),
        (ttach.Resize([]), r"Resize\(size=\[\]"),
    ],
)
def test_invalid_view_size_is_rejected(transform, message, model, test_table):
    with pytest.raises(UserError, match=message):
        predict_logits(model, test_table[:1], ttach.Compose([transform]))


@pytest.mark.parametrize("tta", [[ttach.HorizontalFlip()], ttach.HorizontalFlip(), 5])
def test_other_types_are_rejected(tta):
    with pytest.raises(UserError, match=f"tta.*{type(tta).__name__}"):
        create_views(tta, 32, 1.0)


def test_description_depends_only_on_the_parameters():
    def describe_pipelines():
        transforms = [ttach.FiveCrops(32, 32), ttach.FiveCrops(32, 33), ttach.Scale([2]), ttach.Scale([2], "bilinear")]
        return [describe_tta(ttach.Compose([transform])) for transform in transforms]

    descriptions = describe_pipelines()
    assert len(set(descriptions)) == 4
    assert descriptions == describe_pipelines()
    assert "0x" not in "".join(descriptions)


@pytest.mark.usefixtures("cache_directory")
def test_probe_caches_each_view_separately(probe, test_table):
    table = test_table[:4]
    center_logits, _ = predict_logits(probe, table, "centre")
    logits, decode_count = predict_logits(probe, table, ttach.Compose([ttach.Multiply([0.5])]))
    assert decode_count == 4
    assert not np.allclose(logits, center_logits)

    cached_logits, decode_count = predict_logits(probe, table, ttach.Compose([ttach.Multiply([0.5])]))
    assert decode_count == 0
    np.testing.assert_array_equal(cached_logits, logits)

    other_logits, decode_count = predict_logits(probe, table, ttach.Compose([ttach.Multiply([2])]))
    assert decode_count == 4
    assert not np.allclose(other_logits, logits)
    np.testing.assert_array_equal(predict_logits(probe, table, "centre")[0], center_logits)


def test_probe_does_not_cache_user_defined_transforms(probe, test_table, cache_directory, monkeypatch):
    logits, _ = predict_logits(probe, test_table[:4], ttach.Compose([Shift()]))
    monkeypatch.setattr(Shift, "offset", 1.0)
    shifted_logits, _ = predict_logits(probe, test_table[:4], ttach.Compose([Shift()]))
    assert not np.allclose(shifted_logits, logits)
    assert not list(cache_directory.rglob("*.npy"))


def test_provenance_records_the_pipeline(trained_run, data_directory, tmp_path):
    predictor = fungiclef.load(trained_run)
    predictor.submit(data_directory, tmp_path / "a.csv", tta=ttach.Compose([ttach.HorizontalFlip()]))
    provenance = Scores.load(tmp_path / "a.npz").origin
    assert provenance["tta"] == "ttach.Compose([HorizontalFlip(apply=[False, True])])"

    # `inputs` is the key of the inference checkpoint, so an equal pipeline resumes and a different one does not.
    hflip_scores = predictor.score(data_directory, tta=ttach.Compose([ttach.HorizontalFlip()]))
    vflip_scores = predictor.score(data_directory, tta=ttach.Compose([ttach.VerticalFlip()]))
    assert hflip_scores.origin["inputs"] == provenance["inputs"] != vflip_scores.origin["inputs"]


def test_classification_accepts_a_pipeline(trained_run, test_table):
    predictor = fungiclef.load(trained_run, precision="fp32")
    actual = predictor.predict(test_table["path"][0], tta=ttach.Compose([ttach.HorizontalFlip()]))
    expected = predictor.predict(test_table["path"][0], tta="flip")
    assert actual["class_id"][0] == expected["class_id"][0]
    assert actual["probability"][0] == pytest.approx(expected["probability"][0], abs=1e-4)
