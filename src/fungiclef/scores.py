"""Scores files: a model's logits for each image, with ids, classes and provenance. See docs/development.md."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast, overload

import numpy as np

from fungiclef.class_index import Classes, ClassIndex
from fungiclef.errors import UserError, format_items
from fungiclef.io import atomic_write, read_npz
from fungiclef.provenance import ModelIdentity, Provenance

FORMAT_VERSION = 2
VALIDATION_SCORES_FILE = "val.npz"
TEST_SCORES_FILE = "test.npz"

_REQUIRED_ARRAYS = ("logits", "image_ids", "observation_ids", "class_ids")
_PER_IMAGE_ARRAYS = (
    "image_ids",
    "observation_ids",
    "labels",
    "paths",
    "content_keys",
    "trained_on",
    "embeddings",
    "closeness",
    "groups",
    "folds",
)
_PER_CLASS_ARRAYS = ("class_ids", "class_names", "class_counts", "poisonous")
_ALL_ARRAYS = ("logits", "unanswered", *_PER_IMAGE_ARRAYS, *_PER_CLASS_ARRAYS)
_METADATA_PREFIX = "metadata_"
_ARRAY_DTYPES: dict[str, Any] = {
    **dict.fromkeys(("image_ids", "observation_ids", "class_names", "paths", "unanswered"), str),
    **dict.fromkeys(("class_ids", "labels"), np.int64),
    **dict.fromkeys(("poisonous", "trained_on"), bool),
}

_MASKED_LOGIT_MARGIN = 900  # a logit this far below its row's maximum is a mask value
_ONE_HOT_MARGIN = 20  # the margin of a row's only unmasked class
_BLOCK_SIZE = 1 << 18  # the number of values in a block that fits the CPU cache


@dataclass(frozen=True, eq=False)
class Scores:
    """The content of a scores file. The attributes have the names of its arrays, and only the first four are required.

    Attributes:
        logits: (num_images, num_classes), float32.
        image_ids: (num_images,), unique strings.
        observation_ids: (num_images,), strings.
        class_ids: (num_classes,), in logit order.
        labels: (num_images,), the target class ids. -1 is unknown, or a species that the model was not trained on.
        paths: (num_images,), the image files.
        embeddings: (num_images, num_features), float16.
        closeness: (num_images,), a probe's maximum cosine similarity to a class prototype.
        groups: (num_images,), integers. Images of one group are never split across folds or bootstrap samples.
        folds: (num_images,), the fold in which each image was validated.
        class_names: (num_classes,), the species.
        class_counts: (num_classes,), the number of training images.
        poisonous: (num_classes,), booleans.
        unanswered: The ids of the observations without a readable image.
        metadata: A (num_images,) string array for each metadata field.
        origin: The model and the data that produced the scores.
        content_keys: (num_images,), the content hashes of the image files.
        trained_on: (num_images,), whether the model or one of its ancestors was trained on the image.

    Example:
        >>> scores = Scores.load("runs/a/val.npz")
        >>> predictions = scores.class_ids[scores.logits.argmax(1)]
    """

    logits: np.ndarray
    image_ids: np.ndarray
    observation_ids: np.ndarray
    class_ids: np.ndarray
    labels: np.ndarray | None = None
    paths: np.ndarray | None = None
    embeddings: np.ndarray | None = None
    closeness: np.ndarray | None = None
    groups: np.ndarray | None = None
    folds: np.ndarray | None = None
    class_names: np.ndarray | None = None
    class_counts: np.ndarray | None = None
    poisonous: np.ndarray | None = None
    unanswered: np.ndarray | None = None
    metadata: dict[str, np.ndarray] = field(default_factory=dict)
    origin: Provenance = field(default_factory=Provenance)
    content_keys: np.ndarray | None = None
    trained_on: np.ndarray | None = None

    @classmethod
    def load(cls, path: Path | str, logits: bool = True) -> Self:
        """Read and validate a scores file.

        Args:
            path: An .npz file.
            logits: False skips the logits, the embeddings and the validation. `logits` then has shape (num_images, 0).
        """
        arrays = read_npz(Path(path), skip=() if logits else ("logits", "embeddings"))
        version = int(arrays.get("format_version", 0))
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {version}, but this fungiclef reads up to {FORMAT_VERSION}. Upgrade it."
            )
        missing_names = [name for name in _REQUIRED_ARRAYS if name not in arrays]
        if missing_names:
            raise UserError(
                f"{path} is not a scores file: it lacks the arrays {format_items(missing_names)}. "
                "`fungiclef import` converts other predictions."
            )
        if logits:
            return cls.from_arrays(arrays, path)
        arrays.pop("embeddings", None)
        arrays["logits"] = np.empty((arrays["image_ids"].size, 0), np.float32)
        return cls._from_valid_arrays(arrays)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], source: object) -> Self:
        """Validate the arrays of a scores file from any program. `source` names them in error messages."""
        _validate_arrays(arrays, source)
        scores = cls._from_valid_arrays(arrays | {"logits": replace_masked_logits(arrays["logits"], source)})
        if len(set(scores.image_ids.tolist())) < len(scores.image_ids):
            raise UserError(f"{source}: image_ids has duplicates.")
        return scores

    @classmethod
    def _from_valid_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        fields = {name: arrays[name] for name in _ALL_ARRAYS if name in arrays}
        for name in fields.keys() & _ARRAY_DTYPES.keys():
            fields[name] = fields[name].astype(_ARRAY_DTYPES[name], copy=False)
        metadata = {
            name.removeprefix(_METADATA_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(_METADATA_PREFIX)
        }
        # Without a format version the file is from another program, in which `origin` may be free text.
        has_origin = "format_version" in arrays and "origin" in arrays
        origin = _migrate_origin(json.loads(str(arrays["origin"]))) if has_origin else Provenance()
        return cls(**fields, metadata=metadata, origin=origin)

    def save(self, path: Path) -> None:
        """Write the scores to an .npz file, atomically."""
        arrays = self._get_arrays(_ALL_ARRAYS)
        arrays |= {_METADATA_PREFIX + name: values for name, values in self.metadata.items()}
        with atomic_write(Path(path), durable=False) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, origin=json.dumps(self.origin), **arrays)

    @property
    def identity(self) -> ModelIdentity:
        """The model that produced these scores, as far as `origin` records it."""
        return ModelIdentity.from_origin(self.origin)

    @property
    def class_index(self) -> ClassIndex:
        return ClassIndex.from_ids(self.class_ids, self.class_names, self.poisonous)

    @property
    def classes(self) -> Classes:
        ids = self.class_ids.tolist()
        names = [""] * len(ids) if self.class_names is None else self.class_names.tolist()
        counts = [] if self.class_counts is None else self.class_counts.astype(int).tolist()
        poisonous = None if self.poisonous is None else self.poisonous.tolist()
        return Classes(ids, names, counts, poisonous)

    @property
    def species(self) -> dict[int, str]:
        """The class names by id, for the classes that have one."""
        return self.class_index.names_by_id

    @property
    def is_absent(self) -> np.ndarray:
        """A (num_classes,) mask of the classes that the scored data set lacks."""
        return np.isin(self.class_ids, self.origin.get("absent_classes", []))

    @cached_property
    def observations(self) -> "ObservationGroups":
        return ObservationGroups(self.observation_ids)

    def get_name(self, default: str = "the scores file") -> str:
        """Return the path that `load_scores` recorded, or `default`, for use in messages."""
        return self.origin.get("file", default)

    def take(self, rows: np.ndarray) -> Self:
        """Return the scores of the images that `rows`, an index array or a mask, selects."""
        per_image_arrays = self._get_arrays(("logits", *_PER_IMAGE_ARRAYS))
        changes = {name: array[rows] for name, array in per_image_arrays.items()}
        metadata = {name: values[rows] for name, values in self.metadata.items()}
        return replace(self, **changes, metadata=metadata)

    def align_to(self, reference: "Scores", name: object) -> Self:
        """Return these scores in the image and class order of `reference`.

        Raises:
            UserError: If the images, observations or classes differ. The message calls these scores `name`.
        """
        aligned = self
        if not np.array_equal(self.image_ids, reference.image_ids):
            aligned = self.take(_find_image_permutation(self.image_ids, reference.image_ids, name))
        aligned = aligned.align_classes(reference.class_index.merge(self.class_index, name))
        if not np.array_equal(aligned.observation_ids, reference.observation_ids):
            raise UserError(f"The observation_ids of {name} differ from the first file's for the same images.")
        return aligned

    def align_classes(self, target: ClassIndex) -> Self:
        """Return these scores in the class order and numbering of `target`, with its poison list if it has one.

        A label that is none of the classes becomes UNKNOWN.

        Raises:
            UserError: If `target` has other classes.
        """
        source = self.class_index
        indices = target.find_permutation(source, self.get_name())
        changes = {name: array[indices] for name, array in self._get_arrays(_PER_CLASS_ARRAYS).items()}
        changes["class_ids"] = np.array(target.ids)
        if any(target.names):
            changes["class_names"] = np.array(target.merge(source, self.get_name()).names)
        if target.poisonous is not None:
            changes["poisonous"] = np.array(target.poisonous)
        if not np.array_equal(indices, np.arange(len(indices))):  # indexing would copy the logits
            changes["logits"] = self.logits.take(indices, axis=1)
        if self.labels is not None:
            changes["labels"] = target.translate_labels(self.labels, source)
        if "absent_classes" in self.origin:
            absent_ids = changes["class_ids"][self.is_absent[indices]]
            changes["origin"] = self.origin | {"absent_classes": absent_ids.tolist()}
        return replace(self, **changes)

    def _get_arrays(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class ObservationGroups:
    """Images grouped by observation. The observations are in order of first appearance.

    Attributes:
        ids: (num_observations,), the observation ids.
        sizes: (num_observations,), the number of images.
        first_image_indices: (num_observations,), the index of each observation's first image.
        observation_indices: (num_images,), the index of each image's observation.
    """

    def __init__(self, observation_ids: np.ndarray) -> None:
        index_by_id: dict[Any, int] = {}
        indices = [index_by_id.setdefault(key, len(index_by_id)) for key in observation_ids.tolist()]
        self.observation_indices = np.array(indices, int)
        self.sizes = np.bincount(self.observation_indices)
        self._sorted_image_indices = np.argsort(self.observation_indices, kind="stable")
        self._offsets = np.cumsum(self.sizes) - self.sizes
        self.first_image_indices = self._sorted_image_indices[self._offsets]
        self.ids = observation_ids[self.first_image_indices]

    def __len__(self) -> int:
        return len(self.sizes)

    def iter_blocks(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterate over cache-sized blocks of observations that have the same number of images.

        Args:
            values: (num_images, num_values).

        Yields:
            The observation indices, (block_size,), and a copy of their values, (block_size, size, num_values).
        """
        for size in np.unique(self.sizes):
            same_size_indices = np.flatnonzero(self.sizes == size)
            for rows in iter_row_blocks(len(same_size_indices), size * values.shape[1]):
                block_indices = same_size_indices[rows]
                image_indices = self._sorted_image_indices[self._offsets[block_indices, None] + np.arange(size)]
                yield block_indices, values[image_indices]

    def mean_pool(self, values: np.ndarray) -> np.ndarray:
        """Average (num_images, num_values) to (num_observations, num_values), as float32."""
        pooled = np.empty((len(self), values.shape[1]), np.float32)
        for block_indices, block in self.iter_blocks(values):
            pooled[block_indices] = block.mean(1)
        return pooled


class ScoresCollection(Sequence[Scores]):
    """Several models' scores, all in the class order and numbering of `class_index` and with its poison list.

    A file is read on each access and is not cached, so that only one model's logits need to be in memory.

    Args:
        sources: Scores files, or scores that are already loaded.
        transform: Applied to each item after its classes are aligned.
        class_index: By default the first source's classes, with the names and poison flags of all sources.
    """

    def __init__(
        self,
        sources: Sequence[Path | Scores],
        transform: Callable[[Scores], Scores] | None = None,
        class_index: ClassIndex | None = None,
    ) -> None:
        self.sources = sources
        self._transform = transform or (lambda scores: scores)
        self._class_index = class_index

    def __len__(self) -> int:
        return len(self.sources)

    @overload
    def __getitem__(self, index: int) -> Scores: ...

    @overload
    def __getitem__(self, index: slice) -> "ScoresCollection": ...

    def __getitem__(self, index: int | slice) -> "Scores | ScoresCollection":
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        source = self.sources[index]
        scores = source if isinstance(source, Scores) else load_scores(source)
        return self._transform(scores.align_classes(self.class_index))

    def __iter__(self) -> Iterator[Scores]:
        return (self[index] for index in range(len(self)))  # unlike Sequence's, keeps no reference to the last item

    @cached_property
    def summaries(self) -> list[Scores]:
        """Each source as stored, neither aligned nor transformed. The logits of files are not read."""
        return [source if isinstance(source, Scores) else load_scores(source, logits=False) for source in self.sources]

    @property
    def identities(self) -> list[ModelIdentity]:
        return [summary.identity for summary in self.summaries]

    @property
    def names(self) -> list[str]:
        """Each source's path, or "model N", for use in messages."""
        return [summary.get_name(f"model {number}") for number, summary in enumerate(self.summaries, 1)]

    @cached_property
    def class_index(self) -> ClassIndex:
        return self._class_index or self._merge_classes(self.summaries[0].class_index)

    def align_classes(self, target: ClassIndex) -> "ScoresCollection":
        """Return this collection in the class order and numbering of `target`, with its poison list if it has one."""
        merged = self._merge_classes(target)
        class_index = replace(merged, poisonous=target.poisonous or merged.poisonous)
        return ScoresCollection(self.sources, self._transform, class_index)

    def override_poison_list(self, is_poisonous: Iterable[bool]) -> "ScoresCollection":
        """Replace the stored poison lists with the user's, which has a flag for each class of `class_index`."""

        def mark_overridden(scores: Scores) -> Scores:
            return replace(scores, origin=scores.origin | {"overrides_poison_lists": True})

        target = ClassIndex.from_ids(self.class_index.ids, self.class_index.names, is_poisonous)
        return self.align_classes(target).map(mark_overridden)

    def select(self, indices: Iterable[int]) -> "ScoresCollection":
        """Return the sources at `indices`, with the same classes and transform."""
        return ScoresCollection([self.sources[index] for index in indices], self._transform, self.class_index)

    def map(self, transform: Callable[[Scores], Scores]) -> "ScoresCollection":
        """Return a collection that also applies `transform` to each item when it is accessed."""
        return ScoresCollection(self.sources, lambda scores: transform(self._transform(scores)), self.class_index)

    def _merge_classes(self, class_index: ClassIndex) -> ClassIndex:
        for summary, name in zip(self.summaries, self.names, strict=True):
            class_index = class_index.merge(summary.class_index, name)
        return class_index


def load_scores(path: Path, logits: bool = True) -> Scores:
    """Call `Scores.load`, and record `path` in the origin, so that later messages can name the file."""
    scores = Scores.load(path, logits)
    scores.origin["file"] = str(path)
    return scores


def resolve_test_scores_path(location: Path | str) -> Path:
    """Return the test scores of a run directory. Any other path is returned unchanged."""
    path = Path(location)
    if not path.is_dir():
        return path
    if not (path / TEST_SCORES_FILE).is_file():
        raise UserError(
            f"{path} has no {TEST_SCORES_FILE}. Create it: infer.py --ckpt {path} --data DATA --out {path}/test.csv"
        )
    return path / TEST_SCORES_FILE


def resolve_validation_scores_path(location: Path | str) -> Path:
    """Return the validation scores of a run directory. Any other path is returned unchanged."""
    path = Path(location)
    if not path.is_dir():
        return path
    if not (path / VALIDATION_SCORES_FILE).is_file():
        raise UserError(f"{path} has no {VALIDATION_SCORES_FILE}: it is not a run, or was trained without validation.")
    return path / VALIDATION_SCORES_FILE


def iter_row_blocks(row_count: int, row_size: int) -> Iterator[slice]:
    """Return slices that divide a (row_count, row_size) matrix into blocks that fit the CPU cache."""
    step = max(1, _BLOCK_SIZE // int(row_size))
    return (slice(start, start + step) for start in range(0, row_count, step))


def replace_masked_logits(logits: np.ndarray, source: object) -> np.ndarray:
    """Replace each mask value with the lowest unmasked logit of its row. Float32 input is modified in place.

    Other programs exclude a class with -inf or a huge negative number, which would dominate any mean of logits.

    Args:
        logits: (num_images, num_classes).
        source: The name of the logits in error messages.
    """
    with np.errstate(over="ignore"):
        logits = logits.astype(np.float32, copy=False)
    for rows in iter_row_blocks(*logits.shape):
        block = logits[rows]
        if block.min() > block.max() - _MASKED_LOGIT_MARGIN:  # also false for NaN and infinities
            continue
        row_max = block.max(1, keepdims=True)
        if not np.isfinite(row_max).all():
            raise UserError(f"{source} has logits that are NaN or infinite.")
        is_unmasked = block > row_max - _MASKED_LOGIT_MARGIN
        row_min = block.min(1, keepdims=True, where=is_unmasked, initial=np.inf)
        # If only the top class is unmasked, the others must still rank below it.
        fill_values = np.where(row_min < row_max, row_min, row_max - _ONE_HOT_MARGIN)
        logits[rows] = np.where(is_unmasked, block, fill_values)
    return logits


def _validate_arrays(arrays: dict[str, np.ndarray], source: object) -> None:
    logits = arrays["logits"]
    if logits.ndim != 2 or logits.dtype.kind not in "fiu" or not logits.size:
        raise UserError(
            f"{source}: logits must be numeric with shape (num_images, num_classes), "
            f"but has dtype {logits.dtype} and shape {logits.shape}."
        )
    for name, array in arrays.items():
        is_per_image = name in _PER_IMAGE_ARRAYS or name.startswith(_METADATA_PREFIX)
        expected_shape = logits.shape[:1] if is_per_image else logits.shape[1:]
        shape = array.shape[:1] if name == "embeddings" else array.shape
        if (is_per_image or name in _PER_CLASS_ARRAYS) and shape != expected_shape:
            raise UserError(f"{source}: {name} has shape {array.shape}, but logits has shape {logits.shape}.")
        if name in ("class_ids", "labels") and array.dtype.kind not in "iu":
            raise UserError(f"{source}: {name} must be integers, but has dtype {array.dtype}.")
        if name in ("image_ids", "observation_ids") and array.dtype.kind == "f":
            raise UserError(f"{source}: {name} must be strings, but has dtype {array.dtype}, which loses digits.")
    if len(np.unique(arrays["class_ids"])) < logits.shape[1]:
        raise UserError(f"{source}: class_ids has duplicates.")
    for name in arrays.keys() & {"poisonous", "trained_on"}:
        if not np.isin(arrays[name], (0, 1)).all():
            raise UserError(f"{source}: {name} must contain only true and false, or 1 and 0.")


def _find_image_permutation(image_ids: np.ndarray, reference_ids: np.ndarray, name: object) -> np.ndarray:
    """Return the index in `image_ids` of each reference id."""
    index_by_id = {image_id: index for index, image_id in enumerate(image_ids.tolist())}
    mismatched_ids = index_by_id.keys() ^ set(reference_ids.tolist())
    if mismatched_ids:
        raise UserError(
            f"The image_ids of {name} differ from the first file's: {len(mismatched_ids)} are in only one of them "
            f"({format_items(sorted(mismatched_ids))})."
        )
    return np.array([index_by_id[image_id] for image_id in reference_ids.tolist()])


def _migrate_origin(origin: dict[str, Any]) -> Provenance:
    """Convert the `origin` of a format 1 file. A current one is returned unchanged."""
    if "overrides" in origin and "remembered" not in origin:
        # Format 1 does not distinguish the user's --set values from those inherited from the model.
        origin = origin | {"overrides": {}, "remembered": origin["overrides"]}
    # Format 1 stores an ensemble as its members' origins. infer.py omitted the weights, so its ensembles are anonymous.
    if "model" not in origin and "members" in origin and "weights" in origin:
        members = [ModelIdentity.from_origin(_migrate_origin(member)) for member in origin["members"]]
        identity = ModelIdentity.from_members(members, origin["weights"], origin["ensemble"])
        origin = origin | {"model": identity.to_dict()}
    return cast(Provenance, origin)
