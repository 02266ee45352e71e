"""`fungiclef.ensemble`: combine the scores of several models."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from fungiclef.api.arguments import ScoresSources, StrPath, open_test_scores, open_validation_scores
from fungiclef.decision.ensemble import EnsembleMethod, combine_collection, concatenate_folds, normalize_weights
from fungiclef.errors import UserError, get_registered
from fungiclef.io import lock_for_writing, rotate_file
from fungiclef.log import with_console_logging
from fungiclef.output_paths import ENSEMBLE_SCORES, prepare_output_path
from fungiclef.scores import Scores, ScoresCollection

logger = logging.getLogger(__name__)


@with_console_logging
def ensemble(
    scores: ScoresSources,
    *,
    weights: Sequence[float] | None = None,
    fit: ScoresSources | None = None,
    method: EnsembleMethod = "logits",
    folds: bool = False,
    out: StrPath | None = None,
) -> Scores:
    """Return the weighted mean of several models' scores. See docs/decisions.md.

    `weights`, `fit` and `folds` are mutually exclusive.

    Args:
        scores: `Scores`, scores files, or runs that contain a test.npz.
        weights: One weight per model. Default: equal weights.
        fit: The validation scores to fit the weights on, one per model. A run stands for its val.npz.
        method: What to average: "logits", "probabilities" or "vote".
        folds: Concatenate the validation scores of several folds instead of averaging.
        out: The .npz file to write. An existing file with different scores is renamed, not overwritten.

    Example:
        >>> scores = fungiclef.ensemble(["runs/a", "runs/b"], weights=[2, 1], out="ensemble.npz")
    """
    get_registered(method, dict.fromkeys(get_args(EnsembleMethod)), "method")
    if sum([weights is not None, fit is not None, folds]) > 1:
        raise UserError("weights, fit and folds are mutually exclusive.")
    members = open_validation_scores(scores) if folds else open_test_scores(scores)
    validation = None if fit is None else open_validation_scores(fit)
    if out is not None:
        validation_sources = validation.sources if validation else []
        prepare_output_path(out, ENSEMBLE_SCORES, inputs=[*members.sources, *validation_sources])

    if validation:
        weights = _fit_weights(members, validation, method)
    combined = concatenate_folds(list(members)) if folds else combine_collection(members, weights, method)
    if out is not None:
        _save_ensemble(combined, method, Path(out))
    return combined


def _fit_weights(members: ScoresCollection, validation: ScoresCollection, method: EnsembleMethod) -> list[float]:
    from fungiclef.decision.fitting import fit_ensemble_weights  # SciPy and pandas are slow to import
    from fungiclef.decision.matching import match_validation_scores

    if method != "logits":
        raise UserError(f"--fit requires --method logits, not {method}: the weights are fitted for a mean of logits.")
    fitted_weights = fit_ensemble_weights(match_validation_scores(members, validation))
    weights = normalize_weights(list(fitted_weights), len(members))
    for summary, weight in zip(members.summaries, weights, strict=True):
        logger.info("  %s: %s", summary.get_name(str(summary.identity)), f"weight {weight:.3f}" if weight else "off")
    return weights


def _save_ensemble(combined: Scores, method: EnsembleMethod, output_path: Path) -> None:
    provenance = combined.origin.copy()
    provenance["ensemble"] = method
    provenance.pop("checkpoints", None)  # this key marks the scores that infer.py writes beside a submission
    with lock_for_writing(output_path):
        if output_path.exists():
            previous = Scores.load(output_path)
            has_same_rows = np.array_equal(previous.image_ids, combined.image_ids)
            if not (has_same_rows and np.array_equal(previous.logits, combined.logits)):
                rotate_file(output_path)
        replace(combined, origin=provenance).save(output_path)
    logger.info(f"Wrote {output_path}: {len(combined.logits):,} images, {len(combined.class_ids):,} classes")
