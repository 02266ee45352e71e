"""The stages of a training run, from a config and a dataset to a checkpoint and its validation scores."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.config.schema import Config
from fungiclef.decision.ensemble import concatenate_folds
from fungiclef.errors import Paused, UserError
from fungiclef.evaluation.evaluate import compute_validation_metrics, format_validation_metrics
from fungiclef.inference.reference_fit import fit_reference
from fungiclef.inference.training_images import save_reference_paths
from fungiclef.io import lock_directory
from fungiclef.log import ALL_RANKS
from fungiclef.models.model import Model
from fungiclef.output_paths import TRAINING_RUN, prepare_output_path
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores
from fungiclef.training.batches import create_image_reader
from fungiclef.training.datasets import CheckedDataset, get_trained_hashes
from fungiclef.training.head_init import check_prototype_support, fit_withheld_classes, init_head_from_prototypes
from fungiclef.training.initialization import RunInputs, build_initial_model
from fungiclef.training.metadata_init import init_metadata_layers
from fungiclef.training.metrics_log import Callback, MetricsLogger, compute_epoch_metrics
from fungiclef.training.migrations import check_format_1_run
from fungiclef.training.plugin_check import check_plugins
from fungiclef.training.probe_fit import fit_probe
from fungiclef.training.run_directory import InputDigests, RunDirectory
from fungiclef.training.signals import watch_stop_requests
from fungiclef.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run_training(
    config: Config,
    data: CheckedDataset,
    output_directory: Path,
    runtime: Runtime,
    start_time: float | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    is_fold: bool = False,
) -> None:
    """Fine-tune a model or fit a probe. A paused run is resumed, and a finished run is left unchanged.

    Args:
        config: The run's config. With `data.cv`, one model is trained per fold.
        data: The dataset.
        output_directory: The run directory.
        runtime: The device and the process group. Every rank calls this function.
        start_time: The `time.monotonic()` value that `runtime.max_minutes` counts from. Defaults to the current time.
        callbacks: Receive the metrics of each step and epoch.
        is_fold: Whether the run is one fold of a cross-validated run, which finalizes its folds together.

    Raises:
        Paused: On SIGINT, SIGTERM or the time limit, after the progress has been saved.
    """
    start_time = start_time or time.monotonic()
    config = _resolve_cross_validation(config)
    if config.data.cv:
        _cross_validate(config, data, output_directory, runtime, start_time, callbacks)
        return

    inputs = RunInputs.from_config(config, data)
    splits = inputs.splits
    check_format_1_run(RunDirectory(output_directory), splits.classes)
    # `signal_scope` exits last, so that a signal cannot interrupt the final save.
    with (
        ExitStack() as signal_scope,
        _open_run_directory(output_directory, config, inputs.compute_digests(), runtime) as run_directory,
    ):
        if run_directory is None:
            return
        model = build_initial_model(inputs, run_directory)
        _log_run_summary(model, inputs, runtime)
        should_stop = signal_scope.enter_context(watch_stop_requests(start_time, config.runtime.max_minutes))
        metrics_logger = MetricsLogger(run_directory, runtime, callbacks, fold=config.data.fold if is_fold else None)

        if config.probe.heads:
            validation_scores = fit_probe(model, splits, data.test_table, runtime, should_stop)
            _report_validation_metrics(validation_scores, metrics_logger, epoch=0)
        else:
            _check_model_supports_config(model, runtime)
            if model.config.train.warm_start and not run_directory.resume_path.exists():
                init_metadata_layers(model, splits.train)
                init_head_from_prototypes(model, splits.train, runtime, should_stop)
            trainer = Trainer(model, splits.train, runtime, splits.validation)
            save_epoch = partial(_save_unfinished_checkpoint, inputs, run_directory, runtime)
            with metrics_logger:
                model, validation_scores = trainer.train(run_directory, metrics_logger, should_stop, save_epoch)

        if is_fold:  # the other folds cover the classes that this one withheld
            member = _create_member(model, inputs, splits.train, run_directory)
        else:
            member = _finalize_model(model, validation_scores, inputs, run_directory, runtime)
        if runtime.is_main_process:
            _save_checkpoint(member, validation_scores, data, run_directory)


def compute_input_digests(config: Config, data: CheckedDataset) -> InputDigests:
    """Return the input digests that `run_training` would record, without training or writing anything."""
    config = _resolve_cross_validation(config)
    if config.data.cv:
        config = _create_fold_config(config, 0)
    return RunInputs.from_config(config, data).compute_digests()


@contextmanager
def _open_run_directory(
    path: Path, config: Config, input_digests: InputDigests, runtime: Runtime
) -> Iterator[RunDirectory | None]:
    """Lock and yield the run directory, or None if its run has finished. A normal exit marks the run as finished."""
    run_directory = RunDirectory(path)
    with lock_directory(path) if runtime.is_main_process else nullcontext():
        is_finished = runtime.is_main_process and run_directory.claim(config, input_digests)
        if runtime.all_reduce_max(is_finished)[0]:
            logger.info("%s is already trained.", run_directory.checkpoint_path)
            yield None
            return
        try:
            yield run_directory
        finally:
            if runtime.is_main_process:
                with suppress(OSError):  # a full disk must not mask the error that it caused
                    run_directory.record_elapsed_time()
        if runtime.is_main_process:
            run_directory.mark_finished()
        logger.info("Saved %s", run_directory.checkpoint_path)


def _log_run_summary(model: Model, inputs: RunInputs, runtime: Runtime) -> None:
    splits = inputs.splits
    for note in splits.notes:
        logger.info(note)
    precision = str(runtime.dtype).removeprefix("torch.")
    uses_metadata = model.network.backbone.accepts_metadata or model.network.metadata_head is not None
    metadata_groups = ", ".join(model.metadata_encoder.groups if uses_metadata else ()) or "none"
    logger.info(
        "%s on %s in %s, metadata: %s", inputs.config.model.backbone, runtime.device, precision, metadata_groups
    )
    logger.info(
        f"{len(splits.train):,} training and {len(splits.validation):,} validation images, "
        f"{len(model.classes):,} classes"
    )
    if inputs.config.probe.heads and inputs.config.model.method != "plain" and not inputs.config.model.init:
        logger.warning("A probe fits probe.heads, and ignores model.method=%s.", inputs.config.model.method)
    if num_withheld_classes := splits.withheld["label"].nunique():
        logger.info("Classes withheld as unknowns for validation, and fitted afterwards: %d", num_withheld_classes)


def _check_model_supports_config(model: Model, runtime: Runtime) -> None:
    """Raise a UserError before training for what would fail during or after it, or would silently have no effect."""
    check_prototype_support(model)
    if model.config.train.genus_weight and not any(model.classes.get_taxa("genus")):
        raise UserError("train.genus_weight requires a `genus` column in the training table, or binomial class names.")
    check_plugins(model, runtime)


def _report_validation_metrics(validation_scores: Scores | None, metrics_logger: MetricsLogger, epoch: int) -> None:
    """Write and log the single row of metrics of a probe or a cross-validated run."""
    if metrics := compute_epoch_metrics(validation_scores):
        metrics_logger.log_epoch([{"epoch": epoch} | metrics])
        logger.info(format_validation_metrics(metrics))


def _finalize_model(
    model: Model, validation_scores: Scores | None, inputs: RunInputs, run_directory: RunDirectory, runtime: Runtime
) -> EnsembleMember:
    """Prepare `model` for standalone use: fit the withheld classes, then the calibration and the reference bank."""
    splits = inputs.splits
    fitted_table = pd.concat([splits.train, splits.withheld], ignore_index=True)
    if len(splits.withheld) and not inputs.config.probe.heads:
        fit_withheld_classes(model, splits, runtime)
    model.classes = model.classes.with_counts(fitted_table)
    member = _create_member(model, inputs, fitted_table, run_directory)
    _attach_reference(member, fitted_table, validation_scores, run_directory, runtime)
    return member


def _attach_reference(
    member: EnsembleMember,
    train_table: pd.DataFrame,
    validation_scores: Scores | None,
    run_directory: RunDirectory,
    runtime: Runtime,
) -> None:
    fit_reference(member, train_table, validation_scores, runtime, read_image=create_image_reader(member.config))
    if runtime.is_main_process:
        save_reference_paths(member, train_table, run_directory.path)


def _create_member(
    model: Model, inputs: RunInputs, train_table: pd.DataFrame, run_directory: RunDirectory, is_finished: bool = True
) -> EnsembleMember:
    """Identify `model` by its current weights, and record the images that it and its ancestors were trained on."""
    training_hashes = get_trained_hashes(train_table)
    if inputs.parent_hashes is not None:
        training_hashes = np.union1d(training_hashes, inputs.parent_hashes)
    name = run_directory.path.absolute().name
    ancestors = _get_lineage(inputs.parent) if inputs.parent and inputs.parent.identity.id else ()
    return EnsembleMember.from_models([model], name, training_hashes, ancestors=ancestors, finished=is_finished)


def _get_lineage(member: EnsembleMember) -> tuple[str, ...]:
    """Return the ids of `member` and of its ancestors."""
    identity = member.identity
    return (identity.id, *identity.ancestors) if identity.id else identity.ancestors


def _save_unfinished_checkpoint(
    inputs: RunInputs, run_directory: RunDirectory, runtime: Runtime, model: Model, validation_scores: Scores | None
) -> None:
    if runtime.is_main_process:
        member = _create_member(model, inputs, inputs.splits.train, run_directory, is_finished=False)
        _save_checkpoint(member, validation_scores, inputs.data, run_directory)


def _save_checkpoint(
    member: EnsembleMember, validation_scores: Scores | None, data: CheckedDataset, run_directory: RunDirectory
) -> None:
    Checkpoint([member]).save(run_directory.checkpoint_path)
    if validation_scores is not None:
        provenance = validation_scores.origin | data.dataset.get_provenance_fields("val")
        provenance["model"] = member.identity.to_dict()
        is_trained_on = np.zeros(len(validation_scores.logits), bool)
        validation_scores = replace(validation_scores, origin=provenance, trained_on=is_trained_on)
        validation_scores.save(run_directory.validation_scores_path)
    run_directory.record_elapsed_time()


def _resolve_cross_validation(config: Config) -> Config:
    """Turn `data.cv` into `data.train_on_val` for a probe on a pretrained backbone, which scores itself out of fold."""
    if not config.data.cv:
        return config
    if config.probe.heads and not config.model.init:
        config = config.model_copy(deep=True)
        config.data.cv = False
        config.data.train_on_val = True
    elif config.data.fold is not None:
        raise UserError(f"data.fold={config.data.fold} conflicts with data.cv, which trains every fold. Unset one.")
    return config


def _create_fold_config(config: Config, fold: int) -> Config:
    config = config.model_copy(deep=True)
    config.data.cv = False
    config.data.train_on_val = False
    config.data.fold = fold
    if config.model.init:
        # If the parent is cross-validated, only its matching fold has not seen this fold's validation images.
        parent_fold = RunDirectory(RunDirectory(config.model.init).get_fold_path(fold))
        if parent_fold.checkpoint_path.is_file():
            config.model.init = str(parent_fold.checkpoint_path)
    return config


def _cross_validate(
    config: Config,
    data: CheckedDataset,
    output_directory: Path,
    runtime: Runtime,
    start_time: float,
    callbacks: Sequence[Callback],
) -> None:
    """Train one model per fold, and save them as one ensemble member with out-of-fold scores."""
    # Every labeled row is in the training or the validation split of fold 0, so its inputs identify the whole run.
    inputs = RunInputs.from_config(_create_fold_config(config, 0), data)
    with _open_run_directory(output_directory, config, inputs.compute_digests(), runtime) as run_directory:
        if run_directory is None:
            return
        folds = [
            RunDirectory(prepare_output_path(run_directory.get_fold_path(fold), TRAINING_RUN))
            for fold in range(config.data.folds)
        ]
        _train_folds(config, data, folds, runtime, start_time, callbacks)

        member = _merge_fold_members(config, folds, run_directory)
        score_paths = [fold.validation_scores_path for fold in folds]
        fold_scores = [Scores.load(path) for path in score_paths if path.exists()]
        out_of_fold_scores = concatenate_folds(fold_scores) if fold_scores else None
        _attach_reference(member, inputs.splits.labeled, out_of_fold_scores, run_directory, runtime)
        if out_of_fold_scores is not None:
            out_of_fold_scores.origin["config"] = config.model_dump(exclude={"runtime"})
        if runtime.is_main_process:
            _save_checkpoint(member, out_of_fold_scores, data, run_directory)
            _log_fold_summary(fold_scores)
        metrics_logger = MetricsLogger(run_directory, runtime, callbacks)
        _report_validation_metrics(out_of_fold_scores, metrics_logger, epoch=config.train.epochs)


def _train_folds(
    config: Config,
    data: CheckedDataset,
    folds: list[RunDirectory],
    runtime: Runtime,
    start_time: float,
    callbacks: Sequence[Callback],
) -> None:
    """Assign whole folds to ranks, which needs no communication, then train the remaining folds on all ranks."""

    def train_fold(fold: int, fold_runtime: Runtime) -> None:
        if fold_runtime.is_main_process:
            logger.info("Training fold %d (%d of %d)", fold, fold + 1, len(folds), extra=ALL_RANKS)
        fold_config = _create_fold_config(config, fold)
        run_training(fold_config, data, folds[fold].path, fold_runtime, start_time, callbacks=callbacks, is_fold=True)

    world_size = runtime.world_size
    num_assigned_folds = len(folds) // world_size * world_size if world_size > 1 else 0
    if num_assigned_folds:
        local_pause = None
        try:
            for fold in range(runtime.rank, num_assigned_folds, world_size):
                train_fold(fold, replace(runtime, rank=0, world_size=1))
        except Paused as error:  # if this rank exited, torchrun would kill the others before they have saved
            local_pause = error
        with watch_stop_requests(start_time, max_minutes=None):  # a waiting rank must outlive the others' saves
            pauses = [pause for pause in runtime.all_gather_object(local_pause) if pause is not None]
        if pauses:
            raise pauses[0]
    for fold in range(num_assigned_folds, len(folds)):
        train_fold(fold, runtime)
    runtime.barrier()


def _merge_fold_members(config: Config, folds: list[RunDirectory], run_directory: RunDirectory) -> EnsembleMember:
    members = [Checkpoint.load(fold.path).members[0] for fold in folds]
    ancestors: list[str] = []
    if config.model.init:
        ancestors += _get_lineage(Checkpoint.load(config.model.init).members[0])
    for member in members:
        ancestors += member.identity.ancestors
    fold_hashes = [member.training_hashes for member in members if member.training_hashes is not None]
    return EnsembleMember.from_models(
        [member.models[0] for member in members],
        run_directory.path.absolute().name,
        np.unique(np.concatenate(fold_hashes)),
        ancestors=tuple(dict.fromkeys(ancestors)),
    )


def _log_fold_summary(fold_scores: list[Scores]) -> None:
    values = [metrics["macro_f1"] for metrics in map(compute_validation_metrics, fold_scores) if metrics]
    if not values:
        return
    std = np.std(values, ddof=1) if len(values) > 1 else 0
    formatted_values = ", ".join(f"{value:.4f}" for value in values)
    logger.info("macro_f1 by fold: %s (mean %.4f, std %.4f). Out of fold:", formatted_values, np.mean(values), std)
