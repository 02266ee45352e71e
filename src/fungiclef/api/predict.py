"""`fungiclef.load` and `fungiclef.Predictor`: classify, embed and score images, and write submissions."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.api.decide import create_rule_decision, log_decision_notes, log_rules_fallback, read_prior_annotations
from fungiclef.api.decide_options import DecideOptions
from fungiclef.checkpoints.anonymize import get_trusted_overrides
from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember, resolve_checkpoint_path
from fungiclef.config.loading import validate_config
from fungiclef.config.schema import METADATA_COLUMNS_KEY
from fungiclef.data.annotations import add_content_hashes, compute_rows_digest
from fungiclef.data.class_mapping import create_class_mapper
from fungiclef.data.dataset import Dataset
from fungiclef.data.image_io import MISSING_REASON, check_unreadable_limit
from fungiclef.decision.decision import Decision
from fungiclef.decision.ensemble import normalize_weights
from fungiclef.decision.fitting import FitSettings, fit_decision
from fungiclef.decision.matching import bind_decision, find_validation_file
from fungiclef.decision.sampling import combine_validation_scores
from fungiclef.errors import UserError, format_items
from fungiclef.evaluation.answers import Answers
from fungiclef.inference.cache import InferenceCheckpoint
from fungiclef.inference.classify import ClassificationResult, classify_images
from fungiclef.inference.embed import extract_embeddings
from fungiclef.inference.export import export_checkpoint
from fungiclef.inference.image_table import ImageSource, create_image_table
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.inference.reference import anonymize_scores, has_validation_sample, hash_ids, load_validation_sample
from fungiclef.inference.reference_fit import fit_validation_tensors
from fungiclef.inference.views import describe_tta
from fungiclef.io import MISSING_CONTENT_HASH, compute_digest
from fungiclef.log import with_console_logging
from fungiclef.output_paths import SUBMISSION_WITH_SCORES, prepare_output_path
from fungiclef.runtime import Runtime, malloc_trim_disabled
from fungiclef.scores import Scores, ScoresCollection, load_scores

logger = logging.getLogger(__name__)


@with_console_logging
def load(
    *checkpoints: StrPath,
    decision: StrPath | Decision | None = None,
    weights: Sequence[float] | None = None,
    precision: str = "auto",
    unfinished: bool = False,
) -> "Predictor":
    """Load one or more trained models for inference. See docs/inference.md.

    Args:
        *checkpoints: Runs, cross-validated runs, exports or .safetensors files. Several form an ensemble.
        decision: A `Decision` or a .decision.json file. Its models are matched by identity, in any order.
        weights: One ensemble weight per checkpoint, which replace those of the decision.
        precision: "auto", "fp32", "bf16" or "fp16".
        unfinished: Accept a model whose training has not finished.

    Example:
        >>> model = fungiclef.load("runs/a", "runs/b", decision="submissions/ab.decision.json")
    """
    if not checkpoints:
        raise UserError("load() requires at least one run or checkpoint.")
    decision_path = None
    if decision is not None and not isinstance(decision, Decision):
        decision_path = Path(decision)
        decision = Decision.load(decision_path)
    checkpoint_paths = [resolve_checkpoint_path(Path(location)) for location in checkpoints]
    checkpoint = Checkpoint.load_ensemble(checkpoint_paths, decision, weights, unfinished)
    return Predictor(checkpoint, checkpoint_paths, precision, decision_path)


class Predictor:
    """A model or an ensemble, ready for inference. Create it with `fungiclef.load`.

    The `**options` of its methods are the fields of `PredictOptions`, such as `batch_size` and `tta`. `tta` is the
    name of a level or a `ttach.Compose`.

    Args:
        checkpoint: The models and their decision.
        checkpoint_paths: The files that `checkpoint` was loaded from. Their directories are searched for val.npz.
        precision: "auto", "fp32", "bf16" or "fp16".
        decision_path: The file that the decision was loaded from, which no output may overwrite.

    Example:
        >>> model = fungiclef.load("runs/a")
        >>> model.predict(["a.jpg", "b.jpg"])
        >>> model.submit("DATA", "submissions/a.csv", tta="five-crop")
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        checkpoint_paths: Sequence[Path],
        precision: str = "auto",
        decision_path: Path | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self._checkpoint_paths = checkpoint_paths
        self._input_paths = [*checkpoint_paths, decision_path] if decision_path else checkpoint_paths
        self._precision = precision
        for model in checkpoint.models:
            model.optimized_networks = {}  # enables the cache: optimizing a network takes longer than one prediction

    def __repr__(self) -> str:
        return f"Predictor({format_items(member.identity for member in self.checkpoint.members)})"

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime.initialize(self._precision)

    @property
    def classes(self) -> pd.DataFrame:
        """One row per class: class_id, species, genus, family, training_photos and, with a poison list, poisonous."""
        return self.checkpoint.members[0].classes.to_table()

    @property
    def metadata_columns(self) -> list[str]:
        """The `data.metadata_columns` of all members."""
        names = (name for member in self.checkpoint.members for name in member.config.data.metadata_columns)
        return list(dict.fromkeys(names))

    def predict(
        self,
        source: ImageSource,
        *,
        top: int = 5,
        metadata: Mapping[str, object] | None = None,
        one_observation: bool = False,
        per_folder: bool = False,
        **options: Any,
    ) -> pd.DataFrame:
        """Classify images, and return one row per observation with its top classes and their probabilities.

        The column `taxon` names the genus or the family where the species is uncertain.

        Args:
            source: An image file, a directory, a list of those, or a table of image paths and metadata.
            top: The number of classes to list per observation.
            metadata: Values for all images, such as {"habitat": "bog"}.
            one_observation: Treat all images as one observation.
            per_folder: Treat each directory as one observation.
            **options: The fields of `PredictOptions`.

        Example:
            >>> model.predict("new/", top=3)[["species", "probability", "unknown_probability"]]
        """
        table = create_image_table(
            source,
            metadata=metadata,
            one_observation=one_observation,
            per_directory=per_folder,
            metadata_columns=self.metadata_columns,
        )
        result = self.classify(table, top, **options)
        for note in result.notes:
            warnings.warn(note, stacklevel=2)
        return result.table

    @malloc_trim_disabled()
    def classify(self, table: pd.DataFrame, top_k: int = 5, **options: Any) -> ClassificationResult:
        """Classify the rows of an annotation table. `predict` and infer.py format the result."""
        self._fit_missing_calibrations()
        return classify_images(self.checkpoint, table, self.runtime, PredictOptions(**options), top_k=top_k)

    @malloc_trim_disabled()
    def embed(self, source: ImageSource, batch_size: int | None = None) -> np.ndarray:
        """Return float32 embeddings of shape (num_images, num_features), in the order of `source`.

        The features of an ensemble's members are concatenated. A cross-validated run uses its first fold's model.

        Args:
            source: An image file, a directory, a list of those, or a table of image paths.
            batch_size: Default: chosen for the device and the image size.

        Raises:
            UserError: If an image is listed twice or cannot be read, because the rows would not match `source`.

        Example:
            >>> embeddings = model.embed(["a.jpg", "b.jpg"])
        """
        table = create_image_table(source, metadata_columns=self.metadata_columns)
        if isinstance(source, list | tuple | pd.DataFrame) and len(table) < len(source):
            raise UserError("source lists an image twice. Remove the duplicates, so that each image has one row.")
        member_embeddings = []
        for member in self.checkpoint.members:
            readable_rows, embeddings = extract_embeddings(member.models[0], table, self.runtime, batch_size=batch_size)
            if len(readable_rows) < len(table):
                unreadable_paths = table["path"][~table["path"].isin(readable_rows["path"])]
                raise UserError(f"source contains images that cannot be read: {format_items(unreadable_paths)}.")
            member_embeddings.append(embeddings)
        return np.hstack(member_embeddings, dtype=np.float32)

    @malloc_trim_disabled()
    def score(self, data: DataSource, split: str | None = None, minutes: float | None = None, **options: Any) -> Scores:
        """Return the logits of every image in a split. Repeating an interrupted call resumes it.

        Args:
            data: A data directory, a CSV file or a DataFrame.
            split: "train", "val" or "test". Default: test, or else the last split that exists.
            minutes: A time budget, which limits the number of test-time views.
            **options: The fields of `PredictOptions`.

        Example:
            >>> scores = model.score("DATA", tta="five-crop")
            >>> scores.logits.shape
        """
        scores, inference_checkpoint = self._score_split(self.open_dataset(data), split, minutes, options)
        if self.runtime.is_main_process:
            inference_checkpoint.delete()
        return scores

    @malloc_trim_disabled()
    def submit(
        self,
        data: DataSource,
        out: StrPath,
        split: str | None = None,
        minutes: float | None = None,
        command: str = "",
        rules: str | None = None,
        **options: Any,
    ) -> Answers:
        """Score a split, and write its submission with the scores beside it.

        The checkpoint's decision applies if it has one. Otherwise a decision is fitted on the models' validation
        scores. Without those, the 2022 winner's rules apply.

        Args:
            data: A data directory, a CSV file or a DataFrame.
            out: The submission file.
            split: "train", "val" or "test". Default: test, or else the last split that exists.
            minutes: A time budget, which limits the number of test-time views.
            command: The command line to store in the submission's record.
            rules: "winner" or "entropy", to use those rules instead of a stored or fitted decision.
            **options: The fields of `PredictOptions`.

        Example:
            >>> answers = model.submit("DATA", "submissions/a.csv")
        """
        dataset = self.open_dataset(data)
        decide_options = validate_config(DecideOptions, {"rules": rules}, "Invalid options")
        output_path = prepare_output_path(out, SUBMISSION_WITH_SCORES, inputs=self._input_paths, dataset=dataset)
        scores, inference_checkpoint = self._score_split(dataset, split, minutes, options)

        decision = self.checkpoint.decision
        if rules or decision is None or decision.has_weights_only:
            fitted_decision = None if rules else self._fit_decision(scores, dataset)
            decision = fitted_decision or create_rule_decision(scores, None, dataset.edition, decide_options)
            decision = bind_decision(decision, [scores.identity], scores)
        answers = Answers.from_scores(scores, decision, dataset.edition)
        if self.runtime.is_main_process:
            answers.save(output_path, command, with_scores=True)
            inference_checkpoint.delete()
        return answers

    def export(self, out: StrPath, edition: str | None = None) -> Path:
        """Write the models and their decision as one file, and return its path.

        Args:
            out: A directory or a .safetensors file.
            edition: "2024" also writes the script and the packages of that edition's code submission.

        Example:
            >>> fungiclef.load("runs/a", decision=answers.decision).export("bundle")
        """
        self._fit_missing_calibrations()
        return export_checkpoint(self.checkpoint, Path(out), self._input_paths, edition)

    def open_dataset(self, data: DataSource, overrides: Mapping[str, str] | None = None) -> Dataset:
        """Open `data` with `overrides`, and with the `--set` values of the training run where they match it."""
        training_overrides = self.checkpoint.members[0].config.data.overrides
        inherited_overrides = get_trusted_overrides(training_overrides, self._checkpoint_paths[0])
        if self.metadata_columns:  # an ensemble's members may use different ones
            inherited_overrides = inherited_overrides | {METADATA_COLUMNS_KEY: ",".join(self.metadata_columns)}
        return open_dataset(data, overrides, inherited_overrides)

    def _score_split(
        self, dataset: Dataset, split: str | None, minutes: float | None, options: dict[str, Any]
    ) -> tuple[Scores, InferenceCheckpoint]:
        """Return the scores and their inference checkpoint, which the caller deletes once the scores are safe."""
        predict_options = PredictOptions(**options)
        if minutes:
            predict_options = replace(predict_options, deadline=time.monotonic() + 60 * minutes)
        split = split or dataset.inference_split
        if predict_options.progress:
            logger.info("%s", dataset.describe_split(split))
        table = add_content_hashes(dataset.get_table(split))
        missing_paths = table["path"][table["content_hash"] == MISSING_CONTENT_HASH]
        check_unreadable_limit(dict.fromkeys(missing_paths, MISSING_REASON), len(table))

        members = self.checkpoint.members
        classes = members[0].classes
        map_classes = create_class_mapper(dataset, table, classes)  # may raise, so it precedes the inference
        untrained_count = np.count_nonzero(np.equal(classes.counts, 0))
        if untrained_count:
            logger.warning(
                "%s has no training images of %d classes, and cannot predict them.",
                members[0].identity,
                untrained_count,
            )

        weights = self.checkpoint.decision.weights if self.checkpoint.decision else None
        input_digest = self._compute_input_digest(table, weights, predict_options)
        inference_checkpoint = InferenceCheckpoint(input_digest)
        predict_options = replace(predict_options, inference_checkpoint=inference_checkpoint)
        scores = predict_scores(members, table, self.runtime, predict_options, weights)

        provenance = scores.origin | dataset.get_provenance_fields(split)
        provenance["checkpoints"] = list(map(str, self._checkpoint_paths))
        provenance["inputs"] = input_digest
        return map_classes(replace(scores, origin=provenance)), inference_checkpoint

    def _compute_input_digest(
        self, table: pd.DataFrame, weights: Sequence[float] | None, options: PredictOptions
    ) -> str:
        """Return a digest of everything that determines the scores."""
        members = self.checkpoint.members
        model_ids = [(member.identity.id, member.identity.settings) for member in members]
        view_options = (describe_tta(options.tta), options.embeddings, bool(options.deadline))
        class_ids = members[0].classes.ids
        return compute_digest(
            model_ids, class_ids, weights, compute_rows_digest(table), view_options, self.runtime.dtype
        )

    def _fit_decision(self, scores: Scores, dataset: Dataset) -> Decision | None:
        """Fit a decision for the ensemble that produced `scores`. Return None if there is nothing to fit on."""
        members = self.checkpoint.members
        stored_decision = self.checkpoint.decision
        weights = normalize_weights(stored_decision.weights if stored_decision else None, len(members))
        try:
            member_scores = ScoresCollection([self._load_validation_scores(member) for member in members])
            validation = combine_validation_scores(member_scores.align_classes(members[0].classes.index), weights)
        except UserError as error:  # the scores were expensive to compute, and the rules need no validation scores
            log_rules_fallback(error)
            return None
        validation = validation.align_classes(scores.class_index)
        annotations = _read_anonymized_annotations(dataset, validation)
        settings = FitSettings(dataset.edition.metric, annotations=annotations, edition=dataset.edition)
        decision = fit_decision([validation], settings, [scores])
        log_decision_notes(decision)
        return decision if decision.policy else None

    def _find_validation_file(self, member: EnsembleMember) -> Path | None:
        return find_validation_file(member.identity, [path.parent for path in self._checkpoint_paths])

    def _load_validation_scores(self, member: EnsembleMember) -> Scores:
        """Return the run's val.npz, or else the checkpoint's sample of it, with hashed ids so that the two match."""
        path = self._find_validation_file(member)
        if path:
            return anonymize_scores(load_scores(path))
        if has_validation_sample(member):
            return load_validation_sample(member)
        raise UserError(f"{member.identity} has no validation scores.")

    def _fit_missing_calibrations(self) -> None:
        """Fit the calibration of each member whose checkpoint has no validation sample on its run's val.npz."""
        for member in self.checkpoint.members:
            path = None if has_validation_sample(member) else self._find_validation_file(member)
            if path:
                member.models[0].reference |= fit_validation_tensors(load_scores(path))


def _read_anonymized_annotations(dataset: Dataset, validation: Scores) -> pd.DataFrame | None:
    """Return the annotations for the metadata priors with hashed observation ids, if they match `validation`."""
    if not validation.metadata or "train" not in dataset.splits:
        return None
    with suppress(UserError):  # inference does not require the training images
        table = read_prior_annotations(dataset, validation.class_index)
        table["observation"] = hash_ids(table["observation"].to_numpy())
        if table["observation"].isin(validation.observation_ids).any():
            return table
    return None
