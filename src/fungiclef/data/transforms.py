"""Training augmentation of uint8 RGB arrays. This is the only module that imports albumentations."""

import inspect
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np

from fungiclef.config.schema import AugmentConfig
from fungiclef.errors import UserError, find_closest_match

with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):  # otherwise the import makes a network request
    import albumentations as A
    from albumentations.core.serialization import SERIALIZABLE_REGISTRY

_CLASS_NAME_KEY = "__class_fullname__"
_CONFIG_KEY = "augment.albumentations"

_PIXEL_VALUES = np.arange(256, dtype=np.float32)
_FILL_COLOR = (124, 116, 104)  # ImageNet's mean
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13


class TrainTransform:
    """Random resized crop, horizontal flip, the user's albumentations pipeline, RandAugment and random erasing.

    Args:
        config: The `augment` section of a run's config.
        image_size: Output height and width.

    Raises:
        UserError: If `config.albumentations` is invalid.
    """

    def __init__(self, config: AugmentConfig, image_size: int) -> None:
        self._config = config
        self._image_size = image_size
        self._custom_pipeline = _build_custom_pipeline(config.albumentations) if config.albumentations else None
        transforms = [A.HorizontalFlip(p=config.flip)]
        # A custom pipeline that crops receives the uncropped image.
        if not (self._custom_pipeline and _contains_crop(self._custom_pipeline)):
            transforms.insert(0, A.RandomResizedCrop((image_size, image_size), scale=(config.min_crop_area, 1)))
        self._crop_and_flip = A.Compose(transforms, strict=True)
        self._random_erasing = A.Compose([A.Erasing(scale=(0.02, 1 / 3), fill="random", p=1)], strict=True)

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an `(image_size, image_size, 3)` array. It depends only on the arguments, not on the worker."""
        image = _apply_seeded(self._crop_and_flip, image, rng)
        if self._custom_pipeline:
            image = self._apply_custom_pipeline(image, rng)
        image = apply_randaugment(image, self._config.randaugment_ops, self._config.randaugment_magnitude, rng)
        if rng.random() < self._config.erasing:
            image = _apply_seeded(self._random_erasing, image, rng)
        return image

    def _apply_custom_pipeline(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        try:
            output = _apply_seeded(self._custom_pipeline, image, rng)
        except Exception as error:  # albumentations' errors have no common base class
            height, width = image.shape[:2]
            raise UserError(f"{_CONFIG_KEY} failed on an image of {width} x {height} px: {error}") from None
        if output.dtype != np.uint8 or output.shape[2:] != (3,):
            raise UserError(
                f"{_CONFIG_KEY} must return an 8-bit RGB image, but returned {output.dtype} of shape {output.shape}. "
                "Remove transforms such as Normalize, ToFloat and ToTensorV2: the model normalizes its input."
            )
        return cv2.resize(output, (self._image_size, self._image_size), interpolation=cv2.INTER_AREA)


def _apply_seeded(pipeline: A.Compose, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pipeline.set_random_seed(int(rng.integers(2**31)))
    return np.ascontiguousarray(pipeline(image=image)["image"])


def _build_custom_pipeline(serialized: dict[str, Any] | list[Any]) -> A.Compose:
    """Build a pipeline from a list of serialized transforms, one transform, or the output of `A.to_dict`."""
    transforms = serialized if isinstance(serialized, list) else [serialized.get("transform", serialized)]
    pipeline_spec = _validate_transform_spec({_CLASS_NAME_KEY: "Compose", "transforms": transforms})
    try:
        return A.from_dict({"transform": pipeline_spec})
    except (TypeError, ValueError) as error:
        raise UserError(f"{_CONFIG_KEY} has an invalid argument: {error}") from None


def _validate_transform_spec(spec: Any) -> dict[str, Any]:
    """Check the names in a serialized transform recursively, and return it with each default `p` filled in.

    albumentations only warns about an unknown argument, and reads a missing `p` as 0.5 for every transform.
    """
    if not isinstance(spec, dict) or _CLASS_NAME_KEY not in spec:
        raise UserError(f"{_CONFIG_KEY}: expected a transform like {{{_CLASS_NAME_KEY}: Blur, p: 0.1}}, got {spec}.")
    name = str(spec[_CLASS_NAME_KEY]).rpartition(".")[2]
    if name not in SERIALIZABLE_REGISTRY:
        suggestion = find_closest_match(name, SERIALIZABLE_REGISTRY)
        raise UserError(f"{_CONFIG_KEY}: unknown transform {name}. Did you mean {suggestion}?")
    parameters = inspect.signature(SERIALIZABLE_REGISTRY[name].__init__).parameters
    unknown_arguments = [key for key in spec if key != _CLASS_NAME_KEY and key not in parameters]
    if unknown_arguments:
        suggestion = find_closest_match(unknown_arguments[0], parameters)
        raise UserError(f"{_CONFIG_KEY}: {name} has no argument {unknown_arguments[0]}. Did you mean {suggestion}?")

    default_probability = parameters["p"].default if "p" in parameters else 1
    validated_spec = {"p": default_probability} | spec
    if "transforms" in spec:
        validated_spec["transforms"] = [_validate_transform_spec(child) for child in spec["transforms"] or []]
    return validated_spec


def _contains_crop(transform: Any) -> bool:
    return "Crop" in type(transform).__name__ or any(map(_contains_crop, getattr(transform, "transforms", [])))


def apply_randaugment(image: np.ndarray, num_ops: int, magnitude: float, rng: np.random.Generator) -> np.ndarray:
    """Apply RandAugment (Cubuk et al., 2020), with the 15 operations whose strength increases with the magnitude.

    Args:
        image: A uint8 RGB array. It is not modified.
        num_ops: Number of operations to sample. Each is applied with probability 0.5.
        magnitude: Mean magnitude, from 0 to 10. Each operation adds Gaussian noise with a standard deviation of 0.5.
        rng: The source of all randomness.
    """
    for op_index in rng.integers(len(RANDAUGMENT_OPS), size=num_ops):
        if rng.random() < 0.5:
            strength = min(max(rng.normal(magnitude, 0.5), 0), 10) / 10
            signed_strength = strength if rng.random() < 0.5 else -strength
            image = RANDAUGMENT_OPS[op_index](image, signed_strength)
    return image


def _apply_lookup_table(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _warp_affine(image: np.ndarray, matrix: np.ndarray | list[list[float]]) -> np.ndarray:
    height, width = image.shape[:2]
    return cv2.warpAffine(image, np.array(matrix, float), (width, height), borderValue=_FILL_COLOR)


def _to_enhancement_factor(strength: float) -> float:
    return 1 + 0.9 * strength


def _apply_autocontrast(image: np.ndarray, _strength: float) -> np.ndarray:
    channels = []
    for channel in cv2.split(image):
        low, high, _, _ = cv2.minMaxLoc(channel)
        if high > low:
            channel = _apply_lookup_table(channel, (_PIXEL_VALUES - low) * 255 / (high - low))
        channels.append(channel)
    return cv2.merge(channels)


def _adjust_contrast(image: np.ndarray, strength: float) -> np.ndarray:
    mean_luma = _LUMA_WEIGHTS @ cv2.mean(image)[:3]
    return _apply_lookup_table(image, mean_luma + (_PIXEL_VALUES - mean_luma) * _to_enhancement_factor(strength))


def _adjust_saturation(image: np.ndarray, strength: float) -> np.ndarray:
    factor = _to_enhancement_factor(strength)
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA_WEIGHTS)


def _adjust_sharpness(image: np.ndarray, strength: float) -> np.ndarray:
    factor = _to_enhancement_factor(strength)
    kernel = (1 - factor) * _SMOOTHING_KERNEL
    kernel[1, 1] += factor
    return cv2.filter2D(image, -1, kernel)


def _adjust_brightness(image: np.ndarray, strength: float) -> np.ndarray:
    return _apply_lookup_table(image, _PIXEL_VALUES * _to_enhancement_factor(strength))


def _posterize_image(image: np.ndarray, strength: float) -> np.ndarray:
    step = 2 ** min(4 + int(4 * abs(strength)), 7)
    return _apply_lookup_table(image, _PIXEL_VALUES // step * step)


def _equalize_histogram(image: np.ndarray, _strength: float) -> np.ndarray:
    return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)])


def _invert_image(image: np.ndarray, _strength: float) -> np.ndarray:
    return cv2.bitwise_not(image)


def _solarize_image(image: np.ndarray, strength: float) -> np.ndarray:
    threshold = 256 * (1 - abs(strength))
    return _apply_lookup_table(image, np.where(threshold > _PIXEL_VALUES, _PIXEL_VALUES, 255 - _PIXEL_VALUES))


def _apply_solarize_add(image: np.ndarray, strength: float) -> np.ndarray:
    return _apply_lookup_table(image, _PIXEL_VALUES + 110 * abs(strength) * (_PIXEL_VALUES < 128))


def _rotate_image(image: np.ndarray, strength: float) -> np.ndarray:
    height, width = image.shape[:2]
    return _warp_affine(image, cv2.getRotationMatrix2D((width / 2, height / 2), 30 * strength, 1))


def _shear_x(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0.3 * strength, 0], [0, 1, 0]])


def _shear_y(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0], [0.3 * strength, 1, 0]])


def _translate_x(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0.45 * strength * image.shape[1]], [0, 1, 0]])


def _translate_y(image: np.ndarray, strength: float) -> np.ndarray:
    return _warp_affine(image, [[1, 0, 0], [0, 1, 0.45 * strength * image.shape[0]]])


# Each takes an image and a strength in [-1, 1]. Reordering them changes the results of every seed.
RANDAUGMENT_OPS: list[Callable[[np.ndarray, float], np.ndarray]] = [
    _apply_autocontrast,
    _adjust_contrast,
    _adjust_saturation,
    _adjust_sharpness,
    _posterize_image,
    _rotate_image,
    _equalize_histogram,
    _invert_image,
    _adjust_brightness,
    _solarize_image,
    _apply_solarize_add,
    _shear_x,
    _shear_y,
    _translate_x,
    _translate_y,
]
