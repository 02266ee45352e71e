"""Adapts a `ttach.Compose` pipeline to our views, by duck typing, so that ttach remains optional.

Only ttach's image transforms are used. Its `Merger` sums in the dtype of the outputs, which may be fp16, and its
`gmean` gives NaN on logits, so `TTAPredictor` averages the views itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from fungiclef.errors import UserError

if TYPE_CHECKING:  # The command line imports this module, and must start without torch.
    from torch import Tensor


@runtime_checkable
class TtachPipeline(Protocol):
    """The interface of `ttach.Compose`. Iteration yields one `ttach.base.Transformer` per view."""

    aug_transforms: Sequence[Any]

    def __iter__(self) -> Iterator[Any]: ...


@dataclass(frozen=True)
class TtachTransform:
    """One view of a pipeline: each of its transforms, bound to one parameter value."""

    steps: tuple[partial, ...]
    description: str
    is_builtin: bool
    """False with a user-defined transform, whose code can change while `description` does not."""

    def __call__(self, images: "Tensor", min_size: int) -> "Tensor":
        """Transform normalized images of shape `(batch_size, 3, height, width)`.

        Raises:
            UserError: If a crop exceeds its input, or if the output's height or width is below `min_size`.
        """
        for step in self.steps:
            _validate_crop_size(step, images)
            images = step(images)
        height, width = images.shape[2:]
        if min(height, width) < min_size:
            raise UserError(
                f"The tta view {self.description} is {height} x {width} px, but the model's input is "
                f"{min_size} x {min_size} px. Every view must have at least that size: end with ttach.Resize."
            )
        return images


def list_transforms(pipeline: TtachPipeline) -> list[TtachTransform]:
    """Return one transform per view, in the order of `pipeline`."""
    _validate_pipeline(pipeline)
    is_builtin = all(type(transform).__module__ == "ttach.transforms" for transform in pipeline.aug_transforms)
    transforms = []
    for transformer in pipeline:
        steps = tuple(transformer.image_pipeline.functions)
        descriptions = [
            _describe_transform(transform, step.keywords)
            for transform, step in zip(pipeline.aug_transforms, steps, strict=True)
        ]
        transforms.append(TtachTransform(steps, f"[{', '.join(descriptions)}]", is_builtin))
    if not transforms:
        raise UserError(f"tta={describe_pipeline(pipeline)} has no views. Give each transform at least one value.")
    return transforms


def describe_pipeline(pipeline: TtachPipeline) -> str:
    """Return text such as "ttach.Compose([HorizontalFlip(apply=[False, True])])", equal for equal pipelines."""
    _validate_pipeline(pipeline)
    descriptions = [
        _describe_transform(transform, {transform.pname: transform.params}) for transform in pipeline.aug_transforms
    ]
    return f"ttach.Compose([{', '.join(descriptions)}])"


def _validate_pipeline(pipeline: object) -> None:
    if not isinstance(pipeline, TtachPipeline):
        raise UserError(f"tta must be the name of a TTA level or a ttach.Compose, got {type(pipeline).__name__}.")


def _validate_crop_size(step: partial, images: "Tensor") -> None:
    """Reject a `ttach.FiveCrops` that exceeds its input, for which ttach would silently return a smaller crop."""
    crop_arguments = getattr(step.keywords.get("crop_fn"), "keywords", {})
    crop_height = crop_arguments.get("crop_h", 0)
    crop_width = crop_arguments.get("crop_w", 0)
    height, width = images.shape[2:]
    if crop_height > height or crop_width > width:
        raise UserError(
            f"FiveCrops({crop_height}, {crop_width}) in tta exceeds its input of {height} x {width} px. "
            "Reduce the crop size, or put ttach.Resize before it."
        )


def _describe_transform(transform: object, parameters: Mapping[str, object]) -> str:
    attributes = {name: value for name, value in vars(transform).items() if name not in ("params", "pname")}
    return _describe_call(type(transform).__name__, {**parameters, **attributes})


def _describe_call(function_name: str, keywords: Mapping[str, object]) -> str:
    arguments = ", ".join(f"{name}={_describe_value(value)}" for name, value in keywords.items())
    return f"{function_name}({arguments})"


def _describe_value(value: object) -> str:
    """Return a `repr` without the memory addresses of functions, which differ between processes."""
    if isinstance(value, partial):
        return _describe_call(_describe_value(value.func), value.keywords)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe_value, value))}]"
    return getattr(value, "__name__", None) or repr(value)
