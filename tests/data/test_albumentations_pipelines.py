import numpy as np
import pytest

from fungiclef.config.schema import AugmentConfig
from fungiclef.data.transforms import A, TrainTransform
from fungiclef.errors import UserError

CLASS_KEY = "__class_fullname__"
IMAGE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)


def apply_pipeline(pipeline, seed=0):
    config = AugmentConfig(albumentations=pipeline, flip=0, randaugment_ops=0, erasing=0)
    return TrainTransform(config, 32)(IMAGE, np.random.default_rng(seed))


def test_serialized_pipeline_is_applied_and_seeded():
    pipeline = A.to_dict(A.Compose([A.OneOf([A.GaussNoise(), A.ISONoise()], p=1), A.ToGray(p=1)]))
    image = apply_pipeline(pipeline, seed=0)
    assert image.shape == (32, 32, 3)
    assert not np.ptp(image, axis=2).any()
    assert (image == apply_pipeline(pipeline, seed=0)).all()
    assert (image != apply_pipeline(pipeline, seed=1)).any()


def test_pipeline_with_crop_receives_uncropped_image():
    pipeline = [{CLASS_KEY: "CenterCrop", "height": 32, "width": 32}]
    for seed in range(5):
        assert (apply_pipeline(pipeline, seed) == IMAGE[8:40, 16:48]).all()


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ({CLASS_KEY: "ColourJitter"}, "ColorJitter"),
        ({CLASS_KEY: "OneOf", "transforms": [{CLASS_KEY: "Blur", "blur_limt": 3}]}, "blur_limit"),
        ({CLASS_KEY: "Blur", "p": 7}, r"augment\.albumentations"),
        ({CLASS_KEY: "RandomCrop"}, r"augment\.albumentations"),
        ({CLASS_KEY: "RandomCrop", "height": 99, "width": 99}, "64 x 48"),
        ({CLASS_KEY: "Normalize"}, "Normalize"),
        ({CLASS_KEY: "ToTensorV2"}, "Normalize"),
        ("Blur", CLASS_KEY),
    ],
)
def test_invalid_pipeline_error_names_its_cause(transform, expected):
    with pytest.raises(UserError, match=expected):
        apply_pipeline([transform])
