"""Builders of synthetic scores and decisions for the tests of post-processing."""

import numpy as np

from fungiclef.competition.editions import get_edition
from fungiclef.competition.metrics import compute_macro_f1
from fungiclef.decision.decision import Decision
from fungiclef.decision.fitter import fit_policy
from fungiclef.decision.parts.base import FitSettings
from fungiclef.provenance import ModelIdentity
from support import create_noisy_logits, create_scores

NUM_CLASSES = 20
OPEN_EDITION = get_edition("2022")


def sample_labels(seed, count=900, unknown_fraction=0.0):
    rng = np.random.default_rng(seed)
    is_unknown = rng.random(count) < unknown_fraction
    return np.where(is_unknown, -1, rng.integers(NUM_CLASSES, size=count))


def simulate_scores(labels, signal, seed, logit_scale=1, **fields):
    """Return labeled scores with one image per observation. Unknown observations get pure noise."""
    logits = logit_scale * create_noisy_logits(labels, NUM_CLASSES, signal, seed)
    return create_scores(logits, labels=labels, **fields)


def simulate_probe_scores(seed, unknown_fraction, row_count=600, **origin):
    """Return scores whose prototype distance separates the unknown observations far better than the logits do."""
    rng = np.random.default_rng(seed)
    is_unknown = rng.random(row_count) < unknown_fraction
    labels = np.where(is_unknown, -1, rng.integers(NUM_CLASSES, size=row_count))
    top_classes = np.where(is_unknown, rng.integers(NUM_CLASSES, size=row_count), labels)
    return create_scores(
        create_noisy_logits(top_classes, NUM_CLASSES, 3, seed),
        labels=labels,
        closeness=~is_unknown + rng.normal(0, 0.3, row_count),
        origin={"model": ModelIdentity("probe", id="1").to_dict()} | origin,
    )


def fit_without_estimate(validation, test=None, **settings):
    """Fit a decision for one model, and skip the local estimate, which takes three more fits."""
    fitted = fit_policy([validation], FitSettings(**settings), [test] if test else [])
    return Decision(weights=fitted.weights, policy=fitted.policy, notes=fitted.notes)


def predict_class_ids(decision, scores):
    return decision.predict(scores, OPEN_EDITION).predictions[:, 0]


def evaluate_macro_f1(decision, scores):
    return compute_macro_f1(scores.labels, predict_class_ids(decision, scores))
