"""Test-time augmentation (TTA): the views of an image that a model evaluates, as named levels or a ttach pipeline."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from fungiclef.errors import get_registered
from fungiclef.inference.ttach_adapter import TtachPipeline, TtachTransform, describe_pipeline, list_transforms

if TYPE_CHECKING:  # The command line lists the levels, and must start without torch.
    from torch import Tensor

type TTA = str | TtachPipeline
"""A key of `TTA_LEVELS`, or a `ttach.Compose`."""

_CORNERS = ("top left", "bottom left", "bottom right", "top right")
_MIN_CORNER_SCALE = 1 / 0.875
_EXTRA_SCALES = (1.1, 1.2)


@dataclass(frozen=True)
class ResizeSpec:
    """How to resize a decoded image to a square. Several views can be cropped from one resized image."""

    size: int
    stretch: bool = False
    """Resize the entire image and ignore its aspect ratio. Otherwise, resize its central square."""
    rotation: int = 0
    """Counterclockwise rotation about the center, in degrees."""


@dataclass(frozen=True)
class View:
    """One input of the model: a crop of a resized image."""

    resize: ResizeSpec
    crop_size: int
    position: str = "center"
    hflip: bool = False
    transform: TtachTransform | None = None
    """Applied to the normalized image, before the crop."""

    def apply(self, images: "Tensor", normalize: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """Return this view of a batch as the model's input.

        Args:
            images: uint8, `(batch_size, 3, resize.size, resize.size)`.
            normalize: The model's conversion from uint8 to normalized floats.

        Returns:
            float32, `(batch_size, 3, crop_size, crop_size)`.
        """
        if self.transform is None:
            return normalize(self.crop(images))
        return self.crop(self.transform(normalize(images), min_size=self.crop_size))

    def crop(self, images: "Tensor") -> "Tensor":
        """Crop a batch to `(batch_size, 3, crop_size, crop_size)`, and flip it if `hflip` is set."""
        height, width = images.shape[2:]
        if self.position == "center":
            top = height // 2 - self.crop_size // 2
            left = width // 2 - self.crop_size // 2
        else:
            top = height - self.crop_size if "bottom" in self.position else 0
            left = width - self.crop_size if "right" in self.position else 0
        cropped = images[:, :, top : top + self.crop_size, left : left + self.crop_size]
        return cropped.flip(3) if self.hflip else cropped

    def with_hflip(self) -> Self:
        return replace(self, hflip=True)

    @property
    def is_cacheable(self) -> bool:
        """Whether `cache_key` determines the pixels of this view."""
        return self.transform is None or self.transform.is_builtin

    @property
    def cache_key(self) -> str:
        """The text that is hashed into the embedding cache's keys. Any change to it invalidates existing caches."""
        resize = self.resize
        position = "centre" if self.position == "center" else self.position
        key = (
            f"View(square=Square(side={resize.size}, whole={resize.stretch}, degrees={resize.rotation}), "
            f"size={self.crop_size}, position={position!r}, mirrored={self.hflip})"
        )
        return key if self.transform is None else f"{key} {self.transform.description}"


def _create_center_view(image_size: int, scale: float) -> list[View]:
    return [View(ResizeSpec(int(image_size * scale)), image_size)]


def _create_corner_views(image_size: int, scale: float) -> list[View]:
    return [View(ResizeSpec(int(image_size * scale)), image_size, corner) for corner in _CORNERS]


def _add_hflips(views: list[View]) -> list[View]:
    return [variant for view in views for variant in (view, view.with_hflip())]


def _create_flip_views(image_size: int, scale: float) -> list[View]:
    return _add_hflips(_create_center_view(image_size, scale))


def _create_five_crop_views(image_size: int, scale: float) -> list[View]:
    return _create_center_view(image_size, scale) + _create_corner_views(image_size, max(scale, _MIN_CORNER_SCALE))


def _create_auto_views(image_size: int, scale: float) -> list[View]:
    """Return four views. `TTAPredictor` evaluates the last three only for low-margin observations."""
    center, top_left, _, bottom_right, top_right = _create_five_crop_views(image_size, scale)
    return [center, top_left.with_hflip(), bottom_right, top_right.with_hflip()]


def _create_ten_crop_views(image_size: int, scale: float) -> list[View]:
    return _add_hflips(_create_five_crop_views(image_size, scale))


def _create_multi_scale_views(image_size: int, scale: float) -> list[View]:
    """Return the 2022 winner's 30 views."""
    views = _create_five_crop_views(image_size, scale)
    for extra_scale in _EXTRA_SCALES:
        views += _create_center_view(image_size, extra_scale) + _create_corner_views(image_size, extra_scale)
    return _add_hflips(views)


def _create_stretched_view(image_size: int, scale: float) -> list[View]:
    return [View(ResizeSpec(image_size, stretch=True), image_size)]


def _create_stretched_and_center_views(image_size: int, scale: float) -> list[View]:
    (center,) = _create_center_view(image_size, scale)
    return [*_create_stretched_view(image_size, scale), center.with_hflip()]


def _create_crop_and_rotation_views(image_size: int, scale: float) -> list[View]:
    """Return the 2025 winner's 11 views."""
    (stretched,) = _create_stretched_view(image_size, scale)
    enlarged = ResizeSpec(round(image_size / 0.8), stretch=True)
    crops = [View(enlarged, image_size, position) for position in ("center", *_CORNERS)]
    rotations = [View(ResizeSpec(image_size, stretch=True, rotation=angle), image_size) for angle in (90, 270, 15, -15)]
    return [stretched, *crops, stretched.with_hflip(), *rotations]


# Each level lists its most useful view first, because a time limit drops views from the end.
TTA_LEVELS: dict[str, Callable[[int, float], list[View]]] = {
    "auto": _create_auto_views,
    "centre": _create_center_view,
    "flip": _create_flip_views,
    "five-crop": _create_five_crop_views,
    "ten-crop": _create_ten_crop_views,
    "multi-scale": _create_multi_scale_views,
    "whole": _create_stretched_view,
    "whole-and-centre": _create_stretched_and_center_views,
    "crops-and-turns": _create_crop_and_rotation_views,
}


def create_views(tta: TTA, image_size: int, scale: float) -> list[View]:
    """Return the views of a TTA level or a ttach pipeline.

    A pipeline receives the image's normalized central square, resized to `int(image_size * scale)`. Each of its
    outputs is then center-cropped to `image_size`.

    Args:
        tta: A key of `TTA_LEVELS`, or a `ttach.Compose`.
        image_size: The height and width of the model's input.
        scale: The size of the resized image, relative to `image_size`.

    Raises:
        UserError: If `tta` is neither a known level nor a pipeline with at least one view.
    """
    if isinstance(tta, str):
        return get_registered(tta, TTA_LEVELS, "TTA level")(image_size, scale)
    (center,) = _create_center_view(image_size, scale)
    return [replace(center, transform=transform) for transform in list_transforms(tta)]


def describe_tta(tta: TTA | None) -> str | None:
    """Return `tta` as a value that can be stored and hashed: a level's name, or a pipeline's description."""
    return tta if tta is None or isinstance(tta, str) else describe_pipeline(tta)
