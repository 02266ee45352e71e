"""`fungiclef.run_recipe`: train, infer, decide, export and report, in that order."""

import logging
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fungiclef.api.arguments import StrPath
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.api.decide import decide
from fungiclef.api.decide_options import FitOptions
from fungiclef.api.ensemble import ensemble
from fungiclef.api.predict import load
from fungiclef.api.train import train
from fungiclef.checkpoints.checkpoint import CHECKPOINT_FILENAME
from fungiclef.config.loading import Overrides, format_overrides
from fungiclef.config.plugins import are_plugins_importable
from fungiclef.data.annotations import add_content_hashes, compute_rows_digest
from fungiclef.decision.decision import Decision
from fungiclef.decision.local_score import LocalScore
from fungiclef.errors import UserError
from fungiclef.io import compute_digest, lock_directory
from fungiclef.log import with_console_logging
from fungiclef.output_paths import DECISION_SUFFIX, RECIPE_OUTPUT, prepare_output_path
from fungiclef.pipeline.plan import RUN_DIGEST_LENGTH, build_plan, plan_second_round
from fungiclef.pipeline.recipe import PlannedRun, Recipe, load_recipe
from fungiclef.pipeline.stages import Stage, StageExecutor
from fungiclef.provenance import compute_config_digest
from fungiclef.reports.overlap_report import write_overlap_report
from fungiclef.runtime import Runtime, count_usable_gpus, malloc_trim_disabled
from fungiclef.training.datasets import CheckedDataset
from fungiclef.training.run import compute_input_digests
from fungiclef.training.run_directory import RunDirectory, get_run_settings

logger = logging.getLogger(__name__)

# These enter a run directory's name only when enabled, so that the runs of releases without them are reused.
_OPT_IN_SETTINGS = ("train.genus_weight", "data.metadata_columns")

type TrainedRuns = dict[RunDirectory, PlannedRun]
"""Run directories in ensemble order, each with the planned run that produced it."""


@dataclass(frozen=True)
class RecipeResult:
    """The outputs of a recipe. `report` and `local_estimate` are None without enough validation data."""

    submission: Path
    export: Path
    report: Path | None
    local_estimate: LocalScore | None


def get_default_recipe() -> str:
    return "best" if count_usable_gpus() else "best-cpu"


@with_console_logging
@malloc_trim_disabled()
def run_recipe(
    recipe: StrPath | None = None,
    *,
    data: DataSource,
    out: StrPath,
    overrides: Overrides = (),
    truth: StrPath | None = None,
    max_minutes: float | None = None,
) -> RecipeResult:
    """Run a recipe, from the data to a submission, an export and an overlap report. See docs/recipes.md.

    Repeating the call runs only the stages that are unfinished or whose inputs have changed.

    Args:
        recipe: A YAML file, or the name of a built-in recipe. Default: "best" with a GPU, else "best-cpu".
        data: A data directory, a CSV file, or a DataFrame of image paths and labels.
        out: The output directory.
        overrides: Settings for every model, such as "train.seed=1", and for the recipe, such as "recipe.cv=true".
        truth: Test labels for the overlap report, used only if no run has validation scores.
        max_minutes: A time limit for this call.

    Raises:
        UserError: If the recipe or the data is invalid, or if called under torchrun.
        Paused: After `max_minutes`, or on SIGINT or SIGTERM.

    Example:
        >>> result = fungiclef.run_recipe("best", data="DATA", out="runs/best")
        >>> result.submission, result.local_estimate
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("Start a recipe without torchrun. It launches one process per GPU itself.")
    deadline = max_minutes and time.monotonic() + 60 * max_minutes
    loaded_recipe, planned_runs = load_recipe(Path(recipe or get_default_recipe()), overrides)
    dataset = open_dataset(data, planned_runs[0].config.data.overrides)
    prepare_output_path(out, RECIPE_OUTPUT, dataset=dataset)
    checked_dataset = CheckedDataset(dataset, splits=("train", "val", "test"))
    with lock_directory(Path(out)):
        runner = RecipeRunner(loaded_recipe, checked_dataset, Path(out), deadline)
        return runner.run(planned_runs, Path(truth) if truth else None)


class RecipeRunner:
    """Build a recipe's stages and run them in order."""

    def __init__(self, recipe: Recipe, data: CheckedDataset, output_directory: Path, deadline: float | None) -> None:
        self.recipe = recipe
        self.data = data
        self.dataset = data.dataset
        self.output_directory = output_directory
        # Neither a DataFrame nor a notebook's method can be passed to torchrun's processes.
        can_use_torchrun = not self.dataset.is_dataframe and are_plugins_importable()
        self.device_count = max(1, count_usable_gpus()) if can_use_torchrun else 1
        self.executor = StageExecutor(output_directory, self.device_count, deadline)
        self.data_options = {"data": self.dataset.location, "set": self.dataset.overrides}
        self.rules = None if recipe.decision == "fitted" else recipe.decision

        # The properties of the data that enter the stages' fingerprints.
        split = self.dataset.inference_split
        test_table = add_content_hashes(self.dataset.get_table(split)) if data.test_table is None else data.test_table
        self.test_rows_digest = compute_rows_digest(test_table)
        provenance = self.dataset.get_provenance_fields(split)
        self.submission_format = {
            key: value for key, value in provenance.items() if key in ("edition", "open_set", "form")
        }
        self.is_poisonous = self.dataset.classes.poisonous

    def run(self, planned_runs: list[PlannedRun], ground_truth_path: Path | None) -> RecipeResult:
        planned_runs = build_plan(
            self.recipe, planned_runs, self.dataset, Runtime.initialize(), self.device_count, self.output_directory
        )
        first_round = {self._train_and_infer(planned): planned for planned in planned_runs}
        final_runs = self._run_second_round(first_round)
        if not self._can_fit_decision(first_round):
            final_runs = first_round | final_runs  # rule-based decisions average both rounds, as the 2022 winner did

        submission_path = self.output_directory / "submission.csv"
        export_path = self.output_directory / CHECKPOINT_FILENAME
        decision = self._run_postprocess(final_runs, first_round, submission_path)
        self._run_export(final_runs, submission_path.with_suffix(DECISION_SUFFIX), export_path)
        report_path = self._run_overlap_report(first_round, ground_truth_path)
        return RecipeResult(submission_path, export_path, report_path, decision.local)

    def _train_and_infer(self, planned: PlannedRun) -> RunDirectory:
        # The directory name includes a digest of the settings and inputs, so a changed run gets a new directory.
        input_digests = compute_input_digests(planned.config, self.data)
        settings = get_run_settings(planned.config)
        settings = {key: value for key, value in settings.items() if value or key not in _OPT_IN_SETTINGS}
        digest = compute_config_digest([settings, input_digests])[:RUN_DIGEST_LENGTH]
        run = RunDirectory(self.output_directory / "runs" / f"{planned.name}-{digest}")
        self._run_train(planned, run)
        self._run_infer(planned, run)
        return run

    def _run_train(self, planned: PlannedRun, run: RunDirectory) -> None:
        data_overrides = {f"data.overrides.{key}": value for key, value in self.dataset.overrides.items()}
        overrides = planned.overrides | data_overrides
        remaining_minutes = self.executor.remaining_minutes
        if remaining_minutes:
            overrides["runtime.max_minutes"] = float(f"{remaining_minutes:.4g}")
        stage = Stage(
            command="train",
            subject=planned.name,
            action=partial(train, planned.config_file, data=self.data, out=run.path, overrides=overrides),
            arguments=format_overrides(overrides),
            options={"config": planned.config_file, "data": self.dataset.location, "out": run.path},
            is_distributed=True,
        )
        self.executor.run_stage(stage)

    def _run_infer(self, planned: PlannedRun, run: RunDirectory) -> None:
        submission_path = run.test_scores_path.with_suffix(".csv")

        def write_submission() -> None:
            load(run).submit(
                self.dataset, submission_path, rules=self.rules, should_stop=self.executor.is_past_deadline
            )

        stage = Stage(
            command="infer",
            subject=planned.name,
            action=write_submission,
            options={"ckpt": run.path, **self.data_options, "rules": self.rules, "out": submission_path},
            inputs=[run.checkpoint_path, self.test_rows_digest, self.submission_format],
            outputs=[run.test_scores_path],
            is_distributed=True,
        )
        self.executor.run_stage(stage)

    def _run_second_round(self, first_round: TrainedRuns) -> TrainedRuns:
        """Return `first_round` with each run replaced by its second round, unless it has none or has weight 0."""
        settings = self.recipe.second_round
        successors = [plan_second_round(planned, self.recipe) for planned in first_round.values()]
        if settings is None or not any(successors):
            return first_round

        round_directory = self.output_directory / "round1"
        pseudo_labels_path = round_directory / "pseudo-labels.csv"
        options: dict[str, Any] = {}
        if settings.pseudo_share and self.data.test_table is not None:
            options = {
                "pseudo_labels": pseudo_labels_path,
                "pseudo_share": settings.pseudo_share,
                "pseudo_balanced": settings.balanced,
            }
        decision = self._run_postprocess(first_round, first_round, round_directory / "submission.csv", **options)
        run_count = len(first_round)
        weights = decision.get_weights(run_count) if self._can_fit_decision(first_round) else [1.0] * run_count
        has_pseudo_labels = bool(options) and len(pseudo_labels_path.read_bytes().splitlines()) > 1
        pseudo_label_overrides = {"data.pseudo_labels": pseudo_labels_path} if has_pseudo_labels else {}

        final_runs = {}
        for (run, planned), successor, weight in zip(first_round.items(), successors, weights, strict=True):
            if successor is None or not weight:
                final_runs[run] = planned
                continue
            if not planned.is_probe:  # a probe is refitted from scratch, on all labeled images
                successor = successor.with_overrides({"model.init": run.path} | pseudo_label_overrides)
            final_runs[self._train_and_infer(successor)] = successor
        return final_runs

    def _run_postprocess(
        self, runs: TrainedRuns, first_round: TrainedRuns, submission_path: Path, **extra_options: Any
    ) -> Decision:
        """Write the submission of `runs`, with a decision based on the validation scores of `first_round`."""
        scores_paths = [run.test_scores_path for run in runs]
        options = self.recipe.postprocess.model_dump(exclude_defaults=True) | extra_options
        is_first_round = runs == first_round
        file_options: dict[str, Any] = {}
        if self._can_fit_decision(first_round):
            file_options["fit"] = [run.validation_scores_path for run in first_round]
            if not is_first_round:
                file_options["via"] = [run.test_scores_path for run in first_round]
        else:
            options = {key: value for key, value in options.items() if key not in FitOptions.model_fields}
            options["rules"] = "entropy" if self.rules == "entropy" else options.get("rules", "winner")
            scores_paths = [self._run_ensemble(scores_paths, runs, submission_path.with_name("ensemble.npz"))]
            if is_first_round and _have_same_validation_set(runs):
                validation_paths = [run.validation_scores_path for run in runs]
                ensemble_path = submission_path.with_name("ensemble-val.npz")
                file_options["val"] = self._run_ensemble(validation_paths, runs, ensemble_path)

        input_paths = [
            *scores_paths,
            *file_options.get("fit", []),
            *file_options.get("via", []),
            file_options.get("val"),
            options.get("poison"),
        ]
        # Path options are left out of the fingerprint, so that the directories may move.
        value_options = {key: value for key, value in options.items() if not isinstance(value, Path)}
        decision_path = submission_path.with_suffix(DECISION_SUFFIX)
        outputs = [submission_path, decision_path]
        if options.get("pseudo_labels"):
            outputs.append(options["pseudo_labels"])
        stage = Stage(
            command="postprocess",
            subject=self._format_output_path(submission_path),
            action=partial(decide, scores_paths, **file_options, data=self.dataset, out=submission_path, **options),
            arguments=scores_paths,
            options=file_options | self.data_options | {"out": submission_path} | options,
            inputs=[*input_paths, value_options, self.is_poisonous, compute_rows_digest(self.data.labeled_table)],
            outputs=outputs,
        )
        self.executor.run_stage(stage)
        return Decision.load(decision_path)

    def _run_ensemble(self, scores_paths: list[Path], runs: TrainedRuns, output_path: Path) -> Path:
        weights = [planned.entry.weight for planned in runs.values()]
        stage = Stage(
            command="ensemble",
            subject=self._format_output_path(output_path),
            action=partial(ensemble, scores_paths, weights=weights, out=output_path),
            arguments=scores_paths,
            options={"weights": weights, "out": output_path},
            inputs=[*scores_paths, weights],
            outputs=[output_path],
        )
        self.executor.run_stage(stage)
        return output_path

    def _run_export(self, runs: TrainedRuns, decision_path: Path, output_path: Path) -> None:
        stage = Stage(
            command="export",
            subject=self._format_output_path(output_path),
            action=lambda: load(*runs, decision=decision_path).export(output_path),
            options={"ckpt": list(runs), "decision": decision_path, "out": output_path},
            inputs=[decision_path],  # it contains the digests of its models' weights
            outputs=[output_path],
        )
        self.executor.run_stage(stage)

    def _run_overlap_report(self, runs: TrainedRuns, ground_truth_path: Path | None) -> Path | None:
        """Write the overlap report. It guides model selection, so it prefers validation scores to test labels."""
        scores_paths = [run.validation_scores_path for run in runs if run.validation_scores_path.exists()]
        if scores_paths:
            ground_truth_path = None
        elif ground_truth_path:
            scores_paths = [run.test_scores_path for run in runs]
        else:
            return None
        page_path = self.output_directory / "overlap" / "index.html"

        def write_report() -> None:
            summary = write_overlap_report(
                scores_paths,
                page_path.parent,
                truth=ground_truth_path,
                data=None if self.dataset.is_dataframe else self.dataset.location,
                overrides=self.dataset.overrides,
            )
            logger.info("%s", summary["advice"]["verdict"])

        stage = Stage(
            command="analyze-overlap",
            subject=self._format_output_path(page_path),
            action=write_report,
            arguments=scores_paths,
            options={"truth": ground_truth_path, **self.data_options, "out": page_path.parent},
            inputs=[*scores_paths, ground_truth_path, self.is_poisonous],
            outputs=[page_path],
        )
        try:
            self.executor.run_stage(stage)
        except UserError as error:  # the submission is complete, so the recipe must not fail
            logger.warning("The overlap report was skipped: %s", error)
            return None
        return page_path

    def _can_fit_decision(self, runs: TrainedRuns) -> bool:
        return self.recipe.decision == "fitted" and _have_validation_scores(runs)

    def _format_output_path(self, path: Path) -> str:
        return path.relative_to(self.output_directory).as_posix()


def _have_validation_scores(runs: TrainedRuns) -> bool:
    return all(run.validation_scores_path.exists() for run in runs)


def _have_same_validation_set(runs: TrainedRuns) -> bool:
    data_digests = {compute_digest(planned.config.data.model_dump(exclude={"image_size"})) for planned in runs.values()}
    return len(data_digests) == 1 and _have_validation_scores(runs)
