"""Argument types for paths and scores. This module must not import pandas, which is slow to import."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from fungiclef.errors import UserError
from fungiclef.scores import Scores, ScoresCollection, resolve_test_scores_path, resolve_validation_scores_path

type StrPath = str | PathLike[str]
type ScoresSource = StrPath | Scores
"""A `Scores` object, a scores file or a run directory."""
type ScoresSources = ScoresSource | Sequence[ScoresSource]


def open_test_scores(sources: ScoresSources) -> ScoresCollection:
    """Return `sources` as a collection, in which a run directory stands for its test.npz."""
    return _open_scores(sources, resolve_test_scores_path)


def open_validation_scores(sources: ScoresSources) -> ScoresCollection:
    """Return `sources` as a collection, in which a run directory stands for its val.npz."""
    return _open_scores(sources, resolve_validation_scores_path)


def _open_scores(sources: ScoresSources, resolve_path: Callable[[Path], Path]) -> ScoresCollection:
    source_list = [sources] if isinstance(sources, str | PathLike | Scores) else list(sources)
    if not source_list:
        raise UserError("The list of scores is empty. Pass at least one Scores object, scores file or run directory.")
    return ScoresCollection(
        [source if isinstance(source, Scores) else resolve_path(Path(source)) for source in source_list]
    )
