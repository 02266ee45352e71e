"""`fungiclef.Run` and `fungiclef.leaderboard`: read runs from disk and rank them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.competition.metrics import is_cost
from fungiclef.errors import UserError
from fungiclef.evaluation.evaluate import VALIDATION_PROTOCOL, ValidationPredictions, align_validation_predictions
from fungiclef.provenance import find_config_differences
from fungiclef.scores import Scores, load_scores, resolve_validation_scores_path
from fungiclef.training.run_directory import RECORD_FILE, RunDirectory

_COLUMN_DTYPES = {
    "score": float,
    "low": float,
    "high": float,
    "observations": int,
    "minutes": float,
    "finished": bool,
    "group": int,
}
# Runs are ranked together if they share this fraction of the largest validation set among them. Withheld classes
# remove about a tenth, and two single folds of different runs share at most a half.
_MIN_COMMON_FRACTION = 0.75
_GROUPS_NOTE = (
    "Runs with different validation sets are ranked in separate groups, the largest set first. "
    "`evaluate.py A B` compares any two runs on the observations that they share."
)


class Run(RunDirectory):
    """The directory of a training run. It can be passed wherever a path is expected.

    Args:
        path: The run directory.

    Example:
        >>> run = fungiclef.Run("runs/a")
        >>> run.metrics["macro_f1"].max()
    """

    @property
    def held_out(self) -> Scores:
        """The validation scores, from val.npz."""
        return load_scores(resolve_validation_scores_path(self.path))

    @property
    def metrics(self) -> pd.DataFrame:
        """The training and validation metrics, with one row per epoch."""
        return self.read_metrics()

    @property
    def config(self) -> dict[str, Any]:
        """The settings by section. Empty for an imported run."""
        return self.read_config()

    @property
    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        return self.read_record()


def leaderboard(folders: StrPath | Sequence[StrPath] = "runs", metric: str | None = None) -> pd.DataFrame:
    """Rank runs by their score on the validation observations that they have in common.

    Args:
        folders: The directories to search for runs, recursively.
        metric: The metric to rank by. Default: macro_f1, or recall_at_5 for the 2025 edition.

    Returns:
        One row per run, best first, with its score, the 95% interval (`low`, `high`) and a column for each setting
        that differs between the runs. Only runs of one `group` have the same observations, so a single fold does not
        shrink the comparison of cross-validated runs. `attrs["note"]` is set if there are several groups.

    Example:
        >>> best_run = fungiclef.leaderboard("runs")["run"][0]
    """
    runs = _find_runs([folders] if isinstance(folders, str | os.PathLike) else folders)
    predictions_by_run = _load_validation_predictions(runs)
    metric = metric or next((predictions.metric for predictions in predictions_by_run.values()), "macro_f1")

    groups = _group_by_validation_set(predictions_by_run)
    group_indices = {run: index for index, group in enumerate(groups) for run in group}
    aligned_predictions: dict[Run, ValidationPredictions] = {}
    for group in groups:
        aligned = align_validation_predictions([predictions_by_run[run] for run in group])
        aligned_predictions |= dict(zip(group, aligned, strict=True))

    config_differences = find_config_differences(run.config for run in runs)
    rows = [
        _build_row(run, aligned_predictions.get(run), metric, group_indices.get(run, len(groups))) | differences
        for run, differences in zip(runs, config_differences, strict=True)
    ]
    table = pd.DataFrame(rows, dtype=object).astype(_COLUMN_DTYPES)
    table = table.sort_values(
        ["finished", "group", "score"], ascending=[False, True, is_cost(metric)], kind="stable", ignore_index=True
    )
    note = _GROUPS_NOTE if len(groups) > 1 else ""
    table.attrs = {"metric": metric, "protocol": VALIDATION_PROTOCOL, "note": note}
    return table


def _find_runs(directories: Sequence[StrPath]) -> list[Run]:
    """Return the runs under `directories`, without the individual folds of a cross-validated run."""
    paths = dict.fromkeys(
        record_path.parent for directory in directories for record_path in sorted(Path(directory).rglob(RECORD_FILE))
    )
    runs = [Run(path) for path in paths if not (path.name.startswith("fold") and path.parent in paths)]
    if not runs:
        raise UserError(f"No runs were found in {', '.join(map(str, directories))}.")
    return runs


def _load_validation_predictions(runs: list[Run]) -> dict[Run, ValidationPredictions]:
    """Return the predictions of the runs that have at least one validation observation."""
    predictions_by_run = {}
    for run in runs:
        if run.validation_scores_path.is_file():
            predictions = ValidationPredictions.from_scores(run.held_out)
            if len(predictions):
                predictions_by_run[run] = predictions
    return predictions_by_run


def _group_by_validation_set(predictions_by_run: dict[Run, ValidationPredictions]) -> list[list[Run]]:
    """Partition the runs into groups with nearly the same validation observations, in descending order of size."""
    groups = []
    remaining_runs = sorted(predictions_by_run, key=lambda run: -len(predictions_by_run[run]))
    while remaining_runs:
        common_ids = pd.Index(predictions_by_run[remaining_runs[0]].observation_ids)
        min_count = _MIN_COMMON_FRACTION * len(common_ids)
        group = []
        for run in remaining_runs:
            shared_ids = common_ids.intersection(predictions_by_run[run].observation_ids)
            if len(shared_ids) >= min_count:
                group.append(run)
                common_ids = shared_ids
        groups.append(group)
        remaining_runs = [run for run in remaining_runs if run not in group]
    return groups


def _build_row(run: Run, predictions: ValidationPredictions | None, metric: str, group: int) -> dict[str, Any]:
    row: dict[str, Any] = {"run": str(run.path), "score": None, "low": None, "high": None, "observations": 0}
    if predictions:
        report = predictions.compute_report(metric)
        low, high = report["interval"]
        row |= {"score": report[metric], "low": low, "high": high, "observations": len(predictions)}
    row["group"] = group
    record = run.record
    return row | {"minutes": record.get("minutes"), "finished": record["finished"], "code": record.get("code")}
