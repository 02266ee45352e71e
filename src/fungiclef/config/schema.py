"""The config of a training run. `train.py --settings` prints every field with its default and its docstring."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

METADATA_COLUMNS_KEY = "metadata_columns"
"""The data override that passes `data.metadata_columns` to a `Dataset`, as comma-separated names."""

Fraction = Annotated[float, Field(ge=0, le=1)]
HeadKind = Literal["prototypes", "projection", "neighbours", "linear"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class StrictModel(BaseModel):
    """A pydantic model that rejects unknown keys, NaN and infinity, and uses attribute docstrings as descriptions."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class ModelConfig(StrictModel):
    """The network and its initial weights."""

    backbone: str = "convnext_tiny.fb_in22k_ft_in1k"
    """metaformer_0, _1 or _2; any timm name; or a timm or open_clip model, as hf-hub:OWNER/NAME or local-dir:PATH."""
    pretrained: bool = True
    """Load pretrained weights. false trains from scratch."""
    weights: str | None = None
    """A file or run directory with backbone weights, such as a published MetaFormer, to use instead of a download."""
    mean: list[float] | None = Field(default=None, min_length=3, max_length=3)
    """Per-channel mean for input normalization, on a scale of 0 to 1. By default, the backbone's."""
    std: list[PositiveFloat] | None = Field(default=None, min_length=3, max_length=3)
    """Per-channel standard deviation for input normalization. By default, the backbone's."""
    init: str | None = None
    """A fungiclef run or checkpoint to initialize from, including its head."""
    method: str = "plain"
    """The head, with its auxiliary losses and views: plain, a method from docs/models.md, or a plugin's."""
    method_options: dict[str, JsonValue] = {}
    """The method's hyperparameters, of any JSON type."""
    metadata: bool = True
    """Use date, location, substrate and habitat as model inputs."""
    class_tokens: int = Field(default=1, ge=1)
    """For a ViT: the number of final blocks whose class tokens form the embedding."""
    output_stride: Literal[8, 16, 32] | None = None
    """Stride of the last feature map, for a convolutional backbone that supports changing it."""
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    """Stochastic depth rate of the last block."""


def _format_scalar(value: object) -> object:
    """Return a number or a boolean as text. YAML parses `edition=2023` and `open_set=false`; `--set` does not."""
    return str(value) if isinstance(value, int | float) else value


class DataConfig(StrictModel):
    """The training rows and the validation split."""

    image_size: int = Field(default=384, ge=16)
    """Height and width of the model's input, in pixels."""
    train_on_val: bool = False
    """Train on train + val. Fine-tuning then has no validation; a probe is scored out of fold."""
    pseudo_labels: str | None = None
    """A table from postprocess.py --pseudo-labels to add to the training rows."""
    extra: str | None = None
    """Class directories or a table of external training images. They are matched to classes by species name."""
    corrected: str | None = None
    """A table of label corrections, such as the one that the overlap report exports."""
    cv: bool = False
    """Train one model for each fold, as train.py --cv does."""
    folds: int = Field(default=5, ge=2)
    """Number of folds, grouped by observation."""
    fold: int | None = Field(default=None, ge=0)
    """Validate on this fold of train + val. By default: the val table, or fold 0 without one."""
    unknown_share: float = Field(default=0, ge=0, le=0.5)
    """Exclude whole species from training until this fraction of the validation set is unknown."""
    overrides: dict[str, Annotated[str, BeforeValidator(_format_scalar)]] = {}
    """Column, table and directory names, as --set takes them."""
    metadata_columns: list[str] = []
    """Additional numeric or categorical columns to use as metadata, such as [elevation, landcover]."""

    @model_validator(mode="after")
    def _add_metadata_columns_override(self) -> Self:
        """Copy `metadata_columns` to `overrides`, with which training, inference and decisions open the data."""
        names = self.metadata_columns or self.overrides.get(METADATA_COLUMNS_KEY, "").split(",")
        # Headers are matched without punctuation, which could be read as a list separator or a path here.
        self.metadata_columns = [re.sub(r"\W+", "_", name.strip()) for name in names if name.strip()]
        if self.metadata_columns:
            self.overrides = self.overrides | {METADATA_COLUMNS_KEY: ",".join(self.metadata_columns)}
        return self

    @field_serializer("overrides")
    def _omit_metadata_columns_override(self, overrides: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in overrides.items() if key != METADATA_COLUMNS_KEY}


class AugmentConfig(StrictModel):
    """Data augmentation in fine-tuning."""

    min_crop_area: float = Field(default=0.08, gt=0, le=1)
    """Minimum area of the random resized crop, as a fraction of the image."""
    flip: Fraction = 0.5
    """Probability of a horizontal flip."""
    randaugment_ops: int = Field(default=2, ge=0)
    """Number of RandAugment operations per image. Each is applied with probability 0.5."""
    randaugment_magnitude: float = Field(default=9, ge=0, le=10)
    """RandAugment magnitude, with a jitter of 0.5."""
    erasing: Fraction = 0.25
    """Probability of random erasing."""
    mixup: float = Field(default=0, ge=0)
    """Alpha of mixup's beta distribution; 0 disables it."""
    cutmix: float = Field(default=0, ge=0)
    """Alpha of CutMix's beta distribution; 0 disables it."""
    metadata_drop: Fraction = 0.1
    """Probability of zeroing an image's metadata, so that the model also works without it."""
    metadata_drop_falls: bool = False
    """Decay metadata_drop linearly to 0 during training."""
    albumentations: dict[str, JsonValue] | list[JsonValue] | None = None
    """Additional augmentations: a pipeline from albumentations.to_dict, or the list of its transforms."""

    @field_validator("albumentations", mode="before")
    @classmethod
    def _convert_to_json(cls, pipeline: Any) -> Any:
        """Convert the tuples from `to_dict` to lists, so that the config equals its stored copy."""
        return to_jsonable_python(pipeline, fallback=repr)


class TrainConfig(StrictModel):
    """The optimizer, the schedule and the loss of fine-tuning."""

    epochs: int = Field(default=32, ge=1)
    """Number of epochs."""
    batch_size: int = Field(default=64, ge=1)
    """Images per optimizer step, summed over devices and gradient accumulation."""
    lr: PositiveFloat | Literal["auto"] = 1e-4
    """Peak learning rate, not scaled with the batch size. auto derives it from the magnitude of the weights."""
    head_lr_factor: float = Field(default=10, gt=0)
    """Learning rate multiplier for the newly initialized head and metadata layers."""
    layer_decay: float = Field(default=1, gt=0, le=1)
    """Layer-wise learning rate decay: the ratio of each block's rate to the next block's."""
    freeze: Fraction = 0
    """Fraction of the backbone's blocks to freeze, starting at the input."""
    warm_start: bool = False
    """Initialize the head from whitened class prototypes."""
    prototype_blend: Fraction = 0
    """After training, interpolate the head by this weight toward the prototypes of the fine-tuned embeddings."""
    early_share: float = Field(default=0, ge=0, lt=1)
    """Initial fraction of the steps that run at reduced cost, with early_size or early_patch_drop."""
    early_size: float = Field(default=0.6, gt=0, le=1)
    """A ConvNet's image size in those steps, as a fraction of data.image_size, but at least 128 px."""
    early_patch_drop: float = Field(default=0.5, ge=0, lt=1)
    """A ViT's patch dropout rate in those steps."""
    warmup_epochs: float = Field(default=1, ge=0)
    """Length of the linear warmup; at most half of the run."""
    final_lr_share: Fraction = 0.01
    """Final learning rate of the cosine schedule, as a fraction of the peak."""
    weight_decay: float = Field(default=0.05, ge=0)
    """AdamW's weight decay, applied to weight matrices only."""
    clip: float = Field(default=5, gt=0)
    """Maximum gradient norm."""
    loss: str = "seesaw"
    """The classification loss: seesaw, cross_entropy, focal, or a plugin's."""
    label_smoothing: Fraction = 0
    """Label smoothing: the probability mass that is distributed uniformly over the classes."""
    seesaw_p: float = Field(default=0.8, ge=0)
    """Exponent of the Seesaw loss's mitigation factor."""
    seesaw_q: float = Field(default=2, ge=0)
    """Exponent of the Seesaw loss's compensation factor."""
    focal_gamma: float = Field(default=2, ge=0)
    """Focusing parameter of the focal loss, which down-weights well-classified images."""
    class_balance: Fraction = 0
    """0 samples each image once per epoch, 1 samples each class equally often, and 0.5 is square-root sampling."""
    unknown_weight: float = Field(default=0, ge=0)
    """Weight of the loss that trains images labeled unknown toward a uniform output; 0 excludes them."""
    poison_weight: float = Field(default=0, ge=0)
    """Weight of the 2023 winner's loss for predicting an edible class for a poisonous species."""
    genus_weight: float = Field(default=0, ge=0)
    """Weight of the cross-entropy of the genus, whose probability is the sum over its species."""
    ema: float = Field(default=0, ge=0, lt=1)
    """Decay of an exponential moving average of the weights, which becomes the saved model; 0 disables it."""
    precision: Precision = "auto"
    """Autocast dtype. auto: bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    seed: int = Field(default=0, ge=0)
    """Seed of the initialization, the sampling order and the augmentation. Folds do not depend on it."""


class ProbeConfig(StrictModel):
    """A probe: a classifier on the embeddings of a frozen backbone."""

    heads: list[HeadKind] = []
    """Classifiers to fit on frozen embeddings instead of fine-tuning. Several are blended."""
    features: list[str] = []
    """Candidate features, such as output, class-11, patches-9 or stage-3. By default, a list for the backbone."""
    max_enlargement: float | None = Field(default=None, gt=0)
    """Cap data.image_size at this multiple of the images' typical shorter edge."""
    refine: bool = True
    """Also refine on the unlabeled test images, if that improves the out-of-fold score."""
    projection_hidden: int = Field(default=1024, ge=1)
    """Number of hidden features of the projection head."""
    projection_width: int = Field(default=512, ge=1)
    """Number of output features of the projection head."""
    projection_dropout: float = Field(default=0.4, ge=0, lt=1)
    """Dropout rate on the projection head's input."""
    projection_epochs: int = Field(default=15, ge=1)
    """Number of epochs of the projection head, each with one view per image."""
    projection_max_updates: int = Field(default=2000, ge=1)
    """Maximum number of its optimizer steps, so that its cost does not grow with the data set."""
    projection_batch_size: int = Field(default=256, ge=2)
    """Batch size of the projection head."""
    projection_lr: float = Field(default=1.5e-3, gt=0)
    """Learning rate of the projection head."""
    projection_infonce: float = Field(default=0, ge=0)
    """Weight of a supervised contrastive (InfoNCE) loss on the projections."""


class InferConfig(StrictModel):
    """The defaults of validation and inference."""

    tta: str = "auto"
    """The test-time augmentation that infer.py uses by default."""
    scale: float = Field(default=1 / 0.875, ge=1)
    """Ratio of the resized image's shorter edge to the crop size at evaluation (the inverse of timm's crop_pct)."""


class RuntimeConfig(StrictModel):
    """Resource settings. Unlike the other sections, they may change when a run resumes."""

    micro_batch: int | None = Field(default=None, ge=1)
    """Images per forward pass on one device. By default, as many as fit in memory."""
    workers: int | None = Field(default=None, ge=0)
    """Data loader workers per device. By default, derived from the number of CPU cores."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass to save memory."""
    compile: bool | Literal["auto"] = "auto"
    """Use torch.compile. auto does so on a T4 or newer GPU, if the run is long enough to amortize it."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Save and stop after this many minutes; the same command resumes."""
    save_minutes: float = Field(default=10, ge=0)
    """Minutes between resume checkpoints within an epoch."""


class Config(StrictModel):
    """All settings of a training run."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    probe: ProbeConfig = ProbeConfig()
    infer: InferConfig = InferConfig()
    runtime: RuntimeConfig = RuntimeConfig()
