"""Several models' scores files, restricted to the images on which the models can be compared without bias."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes
from fungiclef.data.annotations import IMAGE_FIELD, find_field_columns
from fungiclef.data.class_mapping import resolve_poison_flags
from fungiclef.data.corrections import read_corrections
from fungiclef.data.dataset import Dataset
from fungiclef.data.sample_submission import read_submission_header
from fungiclef.decision.ensemble import merge_optional_arrays
from fungiclef.errors import UserError, format_items
from fungiclef.evaluation.submission import read_ground_truth
from fungiclef.provenance import Provenance
from fungiclef.reports.html import format_count
from fungiclef.scores import Scores, ScoresCollection, load_scores


class ModelComparison:
    """The compared images, their labels, and each model's scores on them.

    An image is compared if all files contain it, no model was trained on it, and its species is known either to all
    models or to none.

    Args:
        paths: One scores file per model.
        ground_truth_path: Labels that replace those stored in the files.
        corrections_path: Label corrections. They change `reference.labels` only where the files disagree.
        data_location: The dataset. None uses the location that the files record.
        overrides: The dataset's `--set` overrides.

    Attributes:
        reference: The ids, labels and class arrays of the compared images. Its logits are zeros.
        members: Each model's scores, aligned to `reference`. The logits of many models do not fit in memory
            together, so each access reads the file.
        image_table: One row for each image of any file: `image_id`, `observation`, `path` and the dataset's `label`.
        classes: The class ids, names and training image counts.
        is_trained_class: Shape (num_classes,). Whether any model has training images of the class.
        corrections: The corrected class ids by image id.
        notes: How many images were excluded, and why.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        ground_truth_path: Path | None = None,
        corrections_path: Path | None = None,
        data_location: Path | None = None,
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self.paths = paths
        self.notes: list[str] = []
        # ScoresCollection.summaries would be faster, but only a full load validates a file's arrays.
        summaries = [_drop_logits(load_scores(path)) for path in paths]
        self.provenances = [summary.origin for summary in summaries]
        self.identities = [summary.identity for summary in summaries]
        self.uses_stored_labels = ground_truth_path is None and all(summary.labels is not None for summary in summaries)
        self.dataset = _open_dataset(self.provenances, data_location, overrides)
        self.image_table = _build_image_table(summaries, self.dataset)

        summaries = self._align_on_common_images(summaries)
        self.reference = reduce(merge_optional_arrays, summaries)
        self.classes = _resolve_classes(self.reference, summaries, self._training_dataset)
        self.is_trained_class = np.any([_get_trained_class_mask(summary) for summary in summaries], 0)

        self.corrections = pd.Series()
        self.correction_row_count = 0
        if corrections_path:
            self.corrections, self.correction_row_count = self._read_corrections(corrections_path)

        labels, is_partly_known = self._resolve_labels(summaries, ground_truth_path)
        is_compared = self._select_unbiased_images(summaries, is_partly_known)
        self.reference = _drop_logits(replace(self.reference, labels=labels), self.reference.image_ids[is_compared])
        if self.dataset and self.is_data_overridden:  # postprocess.py also takes the poison list from its --data
            is_poisonous = resolve_poison_flags(self.dataset, self.reference.class_index)
            if is_poisonous is not None:
                self.reference = replace(self.reference, poisonous=is_poisonous)
        self.members = ScoresCollection(paths, self._align_to_reference, self.reference.class_index)

    @property
    def is_test_split(self) -> bool:
        return any(provenance.get("split") == "test" for provenance in self.provenances)

    @property
    def train_val_table(self) -> pd.DataFrame | None:
        """The dataset's train and val rows, or None if they are not available."""
        return self._training_dataset.train_val_table if self._training_dataset else None

    @cached_property
    def prior_table(self) -> pd.DataFrame | None:
        """`train_val_table` with the models' class ids, or None if it contains none of the compared observations."""
        table = self.train_val_table
        if table is None or not table["observation"].isin(self.reference.observation_ids).any():
            return None
        return table.assign(label=self.translate_dataset_labels(table["label"].to_numpy()))

    @property
    def is_data_overridden(self) -> bool:
        """Whether `dataset` is the training data, but postprocess.py needs --data to find it."""
        if self.dataset is None:
            return False
        is_recorded = all(
            provenance.get("data") == str(self.dataset.location)
            and provenance.get("overrides") == self.dataset.overrides
            for provenance in self.provenances
        )
        return not is_recorded and self.prior_table is not None

    def translate_dataset_labels(self, labels: np.ndarray) -> np.ndarray:
        """Map the dataset's class ids to the models', which may number the same species differently."""
        if self._training_dataset is None:
            return labels
        return self.classes.index.translate_labels(labels, self._training_dataset.classes.index)

    @property
    def _training_dataset(self) -> Dataset | None:
        return self.dataset if self.dataset and "train" in self.dataset.splits else None

    def _align_to_reference(self, scores: Scores) -> Scores:
        scores = _select_images(scores, self.reference.image_ids).align_to(self.reference, scores.get_name())
        return replace(scores, labels=self.reference.labels, poisonous=self.reference.poisonous, embeddings=None)

    def _align_on_common_images(self, summaries: Sequence[Scores]) -> list[Scores]:
        """Restrict `summaries` to the images that all of them contain, in the image and class order of the first."""
        common_ids = pd.Index(summaries[0].image_ids)
        for summary in summaries:
            common_ids = common_ids[common_ids.isin(summary.image_ids)]
            if common_ids.empty:
                raise UserError(
                    f"{summary.get_name()} has no image in common with the preceding scores files. Pass scores of the "
                    "same table, from runs that use the same validation fold or cross-validation."
                )
        excluded_count = len(self.image_table) - len(common_ids)
        if excluded_count:
            smallest = min(summaries, key=lambda summary: len(summary.image_ids))
            self.notes.append(
                f"The files contain different images: comparing the {len(common_ids):,} that are in all files, and "
                f"excluding {excluded_count:,}. Omit {smallest.get_name()} to compare the other models on more images."
            )
        image_ids = common_ids.to_numpy(str)
        restricted = [_drop_logits(summary, image_ids) for summary in summaries]
        return [summary.align_to(restricted[0], summary.get_name()) for summary in restricted]

    def _read_corrections(self, path: Path) -> tuple[pd.Series, int]:
        # The file may also correct images of the dataset that no model scored.
        table = pd.concat([self.image_table, self.train_val_table]).drop_duplicates("image_id")
        return read_corrections(table.set_index(table["image_id"].to_numpy()), path, self.classes)

    def _resolve_labels(
        self, summaries: Sequence[Scores], ground_truth_path: Path | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's class id, and whether its species is known to some models but unknown to others."""
        image_ids = self.reference.image_ids
        all_false = np.zeros(len(image_ids), bool)
        if ground_truth_path:
            return _read_ground_truth_labels(ground_truth_path, self.reference, self.classes), all_false

        # (num_labeled_files, num_images)
        stored_labels = np.array([summary.labels for summary in summaries if summary.labels is not None])
        if not len(stored_labels):
            dataset_labels = self.image_table.set_index("image_id")["label"][image_ids]
            if dataset_labels.isna().any():
                raise UserError(
                    f"{self.paths[0]} contains no labels. Pass them as --truth (for --second files, --second-truth)."
                )
            return self.translate_dataset_labels(dataset_labels.to_numpy(int)), all_false

        labels = stored_labels.max(0)  # UNKNOWN is below every class id
        has_conflict = ((stored_labels != labels) & (stored_labels != UNKNOWN)).any(0)
        corrected_labels = self.corrections.reindex(image_ids[has_conflict])
        if corrected_labels.isna().any():
            raise UserError(
                f"The scores files have conflicting labels for {format_count(has_conflict.sum(), 'image')}: "
                f"{format_items(image_ids[has_conflict])}. Pass --truth, or, if a run was trained with "
                "data.corrected, pass that file as --corrected."
            )
        labels[has_conflict] = corrected_labels
        is_partly_known = (stored_labels == UNKNOWN).any(0) & (labels != UNKNOWN)
        return labels, is_partly_known

    def _select_unbiased_images(self, summaries: Sequence[Scores], is_partly_known: np.ndarray) -> np.ndarray:
        """Return a mask of the images that favor no model, and add a note for each reason of exclusion."""
        is_leaked = np.zeros(len(is_partly_known), bool)
        for summary in summaries:
            if summary.trained_on is not None:
                is_leaked |= summary.trained_on
        exclusions = {
            "that a model was trained on, which would inflate its accuracy": is_leaked,
            "of species that are unknown to a subset of the models": is_partly_known & ~is_leaked,
        }
        for reason, is_excluded in exclusions.items():
            if is_excluded.any():
                self.notes.append(f"Excluded {format_count(is_excluded.sum(), 'image')} {reason}.")

        is_compared = ~is_leaked & ~is_partly_known
        if not is_compared.any():
            advice = "No images remain. Pass validation scores, such as a run's val.npz."
            raise UserError(" ".join([*self.notes, advice]))
        return is_compared


def _open_dataset(
    provenances: Sequence[Provenance], data_location: Path | None, overrides: Mapping[str, str] | None
) -> Dataset | None:
    """Open `data_location`, or else the first recorded dataset that exists. The recorded overrides apply to both."""
    if data_location is not None:
        inherited_overrides = provenances[0].get("remembered", {}) | provenances[0].get("overrides", {})
        return Dataset(data_location, overrides, inherited_overrides)
    dataset = next(filter(None, map(Dataset.from_provenance, provenances)), None)
    if not overrides:
        return dataset
    if dataset is None:
        raise UserError("--set requires --data, because the dataset that the scores files record was not found.")
    return Dataset(dataset.location, dataset.overrides | dict(overrides), dataset.inherited_overrides)


def _get_trained_class_mask(scores: Scores) -> np.ndarray:
    return np.ones(len(scores.class_ids), bool) if scores.class_counts is None else scores.class_counts > 0


def _select_images(scores: Scores, image_ids: np.ndarray) -> Scores:
    if np.array_equal(scores.image_ids, image_ids):
        return scores
    return scores.take(pd.Index(scores.image_ids).get_indexer(image_ids))


def _drop_logits(scores: Scores, image_ids: np.ndarray | None = None) -> Scores:
    """Replace the logits with a broadcast zero, which takes no memory. With `image_ids`, keep only those images."""
    summary = replace(scores, logits=scores.logits[:, :0], embeddings=None)
    if image_ids is not None:
        summary = _select_images(summary, image_ids)
    shape = (len(summary.image_ids), len(scores.class_ids))
    return replace(summary, logits=np.broadcast_to(np.float32(0), shape))


def _build_image_table(summaries: Sequence[Scores], dataset: Dataset | None) -> pd.DataFrame:
    file_tables = [
        pd.DataFrame({"image_id": summary.image_ids, "observation": summary.observation_ids, "path": summary.paths})
        for summary in summaries
    ]
    table = pd.concat(file_tables).groupby("image_id", sort=False).first()
    if dataset:
        dataset_table = _find_scored_table(summaries[0], dataset).set_index("image_id")
        # The dataset may have moved since it was scored, so its paths take precedence.
        table = dataset_table.reindex(index=table.index, columns=["path", "label"]).combine_first(table)
    return table.reindex(columns=["observation", "path", "label"]).fillna({"path": ""}).reset_index()


def _find_scored_table(scores: Scores, dataset: Dataset) -> pd.DataFrame:
    """Return the dataset's table with the largest number of the scored images."""
    tables = {split: dataset.get_table(split) for split in dataset.splits}
    if "train" in tables:
        tables = {"train and val": dataset.train_val_table} | tables
    # Splits may use the same file names, so the expected split breaks a tie.
    expected_split = scores.origin.get("split") or ("test" if scores.labels is None else "val")

    def get_sort_key(split: str) -> tuple[int, bool]:
        return tables[split]["image_id"].isin(scores.image_ids).sum(), split == expected_split

    return tables[max(tables, key=get_sort_key)]


def _resolve_classes(reference: Scores, summaries: Sequence[Scores], training_dataset: Dataset | None) -> Classes:
    """Take names and training image counts from the scores, or else the dataset. Without either, `counts` is empty."""
    names = reference.class_names
    stored_counts = [summary.class_counts for summary in summaries if summary.class_counts is not None]
    counts = np.max(stored_counts, 0) if stored_counts else None
    if training_dataset:
        # A class that the dataset lacks has the index -1, which selects the appended default.
        indices = reference.class_index.find_indices(training_dataset.classes.index)
        if names is None:
            names = np.array([*training_dataset.classes.names, ""])[indices]
        if counts is None:
            counts = np.array([*training_dataset.classes.counts, 0])[indices]
    return Classes(
        reference.class_ids.tolist(),
        [""] * len(reference.class_ids) if names is None else names.astype(str).tolist(),
        [] if counts is None else counts.astype(int).tolist(),
    )


def _read_ground_truth_labels(path: Path, scores: Scores, classes: Classes) -> np.ndarray:
    """Return each image's class id from a file keyed by image or observation. Names take precedence over ids."""
    class_names = dict(zip(classes.ids, classes.names, strict=True))
    ground_truth = read_ground_truth(path).remap_class_ids(class_names, unmatched_as_unknown=True)
    if not ground_truth.has_class_ids:
        raise UserError(f"{path} contains species names, but the scores have only class ids. Pass labels as class ids.")
    row_indices = _match_ground_truth_rows(path, pd.Index(ground_truth.observation_ids), scores)
    missing_ids = scores.image_ids[row_indices < 0]
    if len(missing_ids):
        raise UserError(
            f"{path} has no label for {format_count(len(missing_ids), 'image')}: {format_items(missing_ids)}."
        )
    return ground_truth.predictions[row_indices, 0]


def _match_ground_truth_rows(path: Path, row_keys: pd.Index, scores: Scores) -> np.ndarray:
    """Return each image's index in `row_keys`, or -1.

    Numeric image and observation ids can coincide, so the header decides which of them the keys are, if it can.
    """
    by_observation = row_keys.get_indexer(scores.observation_ids)
    by_image = row_keys.get_indexer(scores.image_ids)
    if path.is_dir():
        return by_observation
    field_columns = find_field_columns(read_submission_header(path))
    if "observation" in field_columns:
        return by_observation
    if field_columns.get(IMAGE_FIELD, "id").casefold() != "id":
        return by_image
    if (by_observation >= 0).all() and (by_image >= 0).all() and (by_observation != by_image).any():
        raise UserError(
            f"The ids in {path} match both images and observations. Name their column image_id or observation_id."
        )
    return max(by_observation, by_image, key=lambda row_indices: (row_indices >= 0).sum())
