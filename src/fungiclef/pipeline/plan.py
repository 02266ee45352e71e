"""Select a recipe's runs. The selection depends on the data, and never on the machine."""

import glob
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fungiclef.config.loading import parse_overrides
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.models.backbones import fetch_pretrained_weights, validate_backbone
from fungiclef.pipeline.estimate import estimate_minutes
from fungiclef.pipeline.recipe import PlannedRun, Recipe
from fungiclef.runtime import Runtime
from fungiclef.training.initialization import resolve_image_size
from fungiclef.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

RUN_DIGEST_LENGTH = 6
"""The number of hexadecimal digits that follow a run's name in the name of its directory."""


def build_plan(
    recipe: Recipe,
    runs: list[PlannedRun],
    dataset: Dataset,
    runtime: Runtime,
    device_count: int,
    output_directory: Path,
) -> list[PlannedRun]:
    """Return the first-round runs to train, after logging their estimated durations and fetching their weights."""
    image_paths = dataset.train_val_table["path"].tolist()
    labeled_image_count = len(image_paths)
    test_image_count = len(dataset.get_table(dataset.inference_split))
    runs = [run for run in runs if run.entry.accepts_image_count(labeled_image_count)]
    if not runs:
        raise UserError(
            f"The min_photos and max_photos of the recipe's models all exclude {labeled_image_count:,} labeled images."
        )
    for run in runs:
        validate_backbone(run.config.model, run.config.data.image_size)

    def estimate_duration(run: PlannedRun) -> float:
        # A probe's second round reuses the cached embeddings, so it takes almost no time.
        rounds = [run] if run.is_probe else _list_rounds(run, recipe)
        configs = [resolve_image_size(round_run.config, image_paths) for round_run in rounds]
        return sum(
            estimate_minutes(config, labeled_image_count, test_image_count, runtime, device_count) for config in configs
        )

    durations = [estimate_duration(run) for run in runs]
    hardware = f"{device_count} GPU{'s' * (device_count > 1)}" if runtime.is_cuda else f"{runtime.num_cpu_cores} cores"
    logger.info(f"Plan: about {sum(durations):.0f} minutes on {hardware}, plus any download")
    for run, minutes in zip(runs, durations, strict=True):
        image_size = resolve_image_size(run.config, image_paths).data.image_size
        logger.info(f"  {run.name:28} {image_size:4} px {minutes:7.1f} min")
    later_stages = [f"the {recipe.decision} decision", "the export", "the overlap report"]
    if any(plan_second_round(run, recipe) for run in runs):
        later_stages.insert(0, "a second round with pseudo-labels")
    logger.info("  then %s", ", ".join(later_stages))

    _fetch_weights(recipe, runs, output_directory)
    return runs


def plan_second_round(run: PlannedRun, recipe: Recipe) -> PlannedRun | None:
    """Return the second round of `run`, or None if the recipe has none or it would add no training data.

    A probe does not use pseudo-labels, so it needs a second round only if its first excluded the validation split.
    """
    data_config = run.config.data
    if recipe.second_round is None or (run.is_probe and (data_config.train_on_val or data_config.cv)):
        return None
    overrides = {} if data_config.cv else {"data.train_on_val": True, "data.fold": None}
    overrides |= parse_overrides(recipe.second_round.set)
    return replace(run.with_overrides(overrides), name=f"{run.name}-round2")


def _list_rounds(run: PlannedRun, recipe: Recipe) -> list[PlannedRun]:
    second_round = plan_second_round(run, recipe)
    return [run, second_round] if second_round else [run]


def _fetch_weights(recipe: Recipe, runs: list[PlannedRun], output_directory: Path) -> None:
    """Fetch the pretrained weights of all unfinished runs, so that a failed download stops the recipe at its start."""
    for run in runs:
        # A probe's second round starts from the pretrained weights again. Other models continue their first round.
        rounds = _list_rounds(run, recipe) if run.is_probe else [run]
        if not all(_has_finished_run(round_run, output_directory) for round_run in rounds):
            fetch_pretrained_weights(run.config.model)


def _has_finished_run(run: PlannedRun, output_directory: Path) -> bool:
    """Return True if a run of this name and backbone has finished, so that repeating the recipe needs no download."""
    pattern = f"runs/{glob.escape(run.name)}-{'[0-9a-f]' * RUN_DIGEST_LENGTH}"
    for directory in map(RunDirectory, output_directory.glob(pattern)):
        with suppress(OSError, UserError, KeyError):  # the train stage reports a damaged record
            record = directory.read_record()
            has_same_backbone = record["settings"]["model.backbone"] == run.config.model.backbone
            if record["finished"] and has_same_backbone and directory.checkpoint_path.exists():
                return True
    return False
