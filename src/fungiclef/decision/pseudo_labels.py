"""Select the most confident test predictions as pseudo-labels, and read them for training."""

from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes
from fungiclef.data.corrections import read_corrections
from fungiclef.decision.engine import DecisionResult
from fungiclef.decision.functional import softmax
from fungiclef.scores import Scores

_MIN_PRECISION = 0.5
_MIN_SOFTMAX_PROBABILITY = 0.2  # the only available criterion without validation scores


def create_pseudo_labels(scores: Scores, result: DecisionResult, fraction: float, balanced: bool) -> pd.DataFrame:
    """Return one row per pseudo-labeled image. Rejected and probably incorrect predictions are excluded.

    Args:
        scores: The test scores.
        result: The decision's predictions for `scores`.
        fraction: The fraction of observations to select, in descending order of confidence.
        balanced: Apply `fraction` within each predicted class, so that head classes do not dominate.
    """
    class_ids = result.predictions[:, 0]
    predictions = pd.DataFrame({"class_id": class_ids, "confidence": result.confidence})
    if result.precision is None:
        is_reliable = _compute_softmax_probabilities(scores, class_ids) >= _MIN_SOFTMAX_PROBABILITY
    else:
        predictions["precision"] = result.precision
        is_reliable = result.precision >= _MIN_PRECISION

    ranked = predictions[class_ids != UNKNOWN].sort_values("confidence", ascending=False, kind="stable")
    if balanced:
        by_class = ranked.groupby("class_id")["confidence"]
        selected = ranked[by_class.cumcount() < fraction * by_class.transform("size")]
    else:
        selected = ranked.head(round(fraction * len(predictions)))
    selected_indices = selected.index[is_reliable[selected.index]]

    observation_indices = scores.observations.observation_indices
    image_indices = np.flatnonzero(np.isin(observation_indices, selected_indices))
    table = predictions.iloc[observation_indices[image_indices]].assign(
        observation_id=scores.observation_ids[image_indices], image_path=scores.image_ids[image_indices]
    )
    if any(scores.species.values()):  # the training data may use other class ids
        table["species"] = table["class_id"].map(scores.species)
    return table


def describe_pseudo_labels(table: pd.DataFrame) -> str:
    """Return the size and the estimated precision of a table from `create_pseudo_labels`."""
    if table.empty:
        return "no pseudo-labels (no prediction is confident enough)"
    observations = table.drop_duplicates("observation_id")
    size = f"{len(observations):,} observations, {len(table):,} images"
    if "precision" not in table:
        return f"{size}; estimating the precision requires validation scores"
    return f"{size}; estimated precision {observations['precision'].mean():.0%}"


def read_pseudo_labels(path: Path, test: pd.DataFrame, classes: Classes) -> pd.DataFrame:
    """Return the rows of the test annotations that `path` labels, with those labels and their original metadata."""
    labels, _ = read_corrections(test, path, classes, table_name="the test table", allow_renumbering=True)
    return test.loc[labels.index].assign(label=labels)


def _compute_softmax_probabilities(scores: Scores, class_ids: np.ndarray) -> np.ndarray:
    """Return the uncalibrated probability of one class per observation."""
    class_indices = scores.class_index.encode_labels(class_ids)
    probabilities = np.empty(len(class_ids))
    for rows, logits in scores.observations.iter_blocks(scores.logits):
        probabilities[rows] = softmax(logits.mean(1))[np.arange(len(rows)), class_indices[rows]]
    return probabilities
