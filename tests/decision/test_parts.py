from dataclasses import replace
from typing import Literal

import numpy as np
import pytest

from decision_support import NUM_CLASSES, evaluate_macro_f1, fit_without_estimate, sample_labels, simulate_scores
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.metadata import get_prior_fields
from fungiclef.decision import fitter
from fungiclef.decision.decision import Decision
from fungiclef.decision.parts.base import FitResult, LogitAdjustment, Proposal
from fungiclef.decision.parts.companions import SameDaySmoothing
from fungiclef.decision.parts.expected import ExpectedF1
from fungiclef.decision.parts.pooling import Pooling
from fungiclef.decision.parts.priors import MetadataPrior, fit_metadata_priors
from fungiclef.decision.parts.tail import TailAdjustment
from support import create_noisy_logits, create_scores

SITE_FIELDS = ("location", "elevation")
LONG_TAILED_COUNTS = np.geomspace(1000, 2, NUM_CLASSES).astype(int)


def create_head_biased_scores(class_counts):
    """Return calibrated logits plus the log of `class_counts`, for uniformly distributed labels."""
    labels = sample_labels(0)
    logits = 2 * create_noisy_logits(labels, NUM_CLASSES, signal=2, seed=1) + np.log(class_counts)
    return create_scores(logits, labels=labels, class_counts=class_counts)


def create_metadata(labels, seed):
    """Return a habitat that depends on the label, and a random substrate."""
    return {"habitat": (labels % 4).astype(str), "substrate": (sample_labels(seed, len(labels)) % 3).astype(str)}


def test_pooling_selects_mean_probabilities_for_confident_outlier_images():
    labels = np.repeat(sample_labels(0, 400), 3)
    is_outlier = np.arange(1200) % 3 == 0
    image_labels = np.where(is_outlier, sample_labels(1, 1200), labels)
    logits = create_noisy_logits(image_labels, NUM_CLASSES, signal=6, seed=2) * np.where(is_outlier, 4, 1)[:, None]
    scores = create_scores(logits, np.arange(1200) // 3, labels=labels)
    assert fit_without_estimate(scores).policy.get_part(Pooling).method == "mean probabilities"


def test_companions_is_never_fitted():
    labels = np.repeat(sample_labels(0, 300), 3)
    scores = simulate_scores(labels, signal=2, seed=1, metadata={"date": (np.arange(900) // 6).astype(str)})
    policy = fit_without_estimate(scores).policy
    assert policy.get_part(SameDaySmoothing) is None
    assert fit_without_estimate(scores, disabled_parts=["companions"]).policy == policy


def test_tail_adjustment_removes_head_class_bias():
    policy = fit_without_estimate(create_head_biased_scores(LONG_TAILED_COUNTS)).policy
    assert policy.get_part(TailAdjustment).weight == pytest.approx(-1, abs=0.15)


def test_tail_adjustment_is_disabled_for_unbiased_logits():
    scores = simulate_scores(sample_labels(0), signal=2, seed=1, class_counts=LONG_TAILED_COUNTS)
    assert fit_without_estimate(scores).policy.get_part(TailAdjustment) is None


def test_tail_adjustment_uses_class_counts_of_test_scores():
    validation = create_head_biased_scores(LONG_TAILED_COUNTS)
    test = create_head_biased_scores(LONG_TAILED_COUNTS[::-1])
    decision = fit_without_estimate(validation)
    assert evaluate_macro_f1(decision, test) == pytest.approx(evaluate_macro_f1(decision, validation), abs=0.03)


def test_only_informative_metadata_prior_is_enabled():
    train_labels = sample_labels(1, 2000)
    annotations = create_annotation_table([f"train-{index}" for index in range(2000)])
    annotations = annotations.assign(label=train_labels, **create_metadata(train_labels, seed=2))
    labels = sample_labels(0)
    validation = simulate_scores(labels, signal=1.5, seed=3, metadata=create_metadata(labels, seed=4))

    decision = fit_without_estimate(validation, annotations=annotations)

    assert [part.field for part in decision.policy.parts if isinstance(part, MetadataPrior)] == ["habitat"]
    assert any(note.startswith("priors: substrate off") for note in decision.notes)
    baseline_f1 = evaluate_macro_f1(fit_without_estimate(validation), validation)
    assert evaluate_macro_f1(decision, validation) > baseline_f1 + 0.15


def create_site_table(labels, informative_field, seed):
    """Return annotations inside Denmark in which only `informative_field` identifies the label."""
    rng = np.random.default_rng(seed)
    sites, heights = (labels if field == informative_field else rng.permutation(labels) for field in SITE_FIELDS)
    return create_annotation_table([f"{seed}-{index}" for index in range(len(labels))]).assign(
        label=labels,
        latitude=55 + 0.4 * (sites % 5) + rng.normal(0, 0.03, len(labels)),
        longitude=9 + 0.7 * (sites // 5) + rng.normal(0, 0.05, len(labels)),
        metadata_elevation=(10 * heights).astype(str),
    )


@pytest.mark.parametrize("field", SITE_FIELDS)
def test_kernel_prior_identifies_the_class(field):
    labels = sample_labels(0, 300)
    metadata = get_prior_fields(create_site_table(labels, field, seed=1))
    validation = simulate_scores(labels, signal=0.5, seed=3, metadata=metadata)

    decision = fit_without_estimate(validation, annotations=create_site_table(sample_labels(1, 400), field, seed=2))

    assert field in [part.field for part in decision.policy.parts if isinstance(part, MetadataPrior)]
    assert evaluate_macro_f1(Decision.model_validate_json(decision.model_dump_json()), validation) > 0.97


def test_location_prior_is_neutral_for_missing_and_distant_locations():
    prior = fit_metadata_priors(create_site_table(sample_labels(0), "location", seed=1), np.arange(NUM_CLASSES))
    log_ratios = prior["location"].compute_log_ratios(np.array(["", "-300 1500", "invalid"]), NUM_CLASSES)
    np.testing.assert_allclose(log_ratios, 0, atol=1e-3)


def test_location_prior_of_worldwide_data_has_bounded_size():
    latitudes, longitudes = np.random.default_rng(0).uniform(-80, 80, (2, 3000))
    table = create_annotation_table(list(map(str, range(3000))))
    table = table.assign(label=(latitudes > 0).astype(int), latitude=latitudes, longitude=longitudes)
    prior = fit_metadata_priors(table, np.arange(2))["location"]
    assert len(prior.bins) <= 1024
    assert prior.compute_log_ratios(np.array(["-500 0", "500 0"]), 2).argmax(1).tolist() == [0, 1]


def test_expected_f1_is_disabled_without_gain():
    scores = simulate_scores(sample_labels(0, 300), signal=12, seed=1)
    assert fit_without_estimate(scores).policy.get_part(ExpectedF1) is None


def test_unknown_scores_are_not_used_in_reverse_direction():
    scores = simulate_scores(sample_labels(0, 300), signal=3, seed=1)
    scores = replace(scores, labels=np.where(scores.logits.max(1) > 4, -1, scores.labels))
    assert fit_without_estimate(scores).policy.open_set_calibrator is None


def test_custom_logit_adjustment_is_weighted_and_applied(monkeypatch):
    bias = np.linspace(-3, 3, NUM_CLASSES, dtype=np.float32)

    class BiasCorrection(LogitAdjustment):
        name: Literal["bias"] = "bias"

        @classmethod
        def fit(cls, context):
            return FitResult(proposals=[Proposal(cls())])

        def evidence(self, state):
            return np.broadcast_to(-bias, state.logits.shape)

    monkeypatch.setattr(fitter, "PARTS", (Pooling, BiasCorrection))
    unbiased = simulate_scores(sample_labels(0), signal=2, seed=1, logit_scale=2)
    biased = replace(unbiased, logits=unbiased.logits + bias)

    policy = fit_without_estimate(biased).policy

    assert policy.get_part(BiasCorrection).weight == pytest.approx(1, abs=0.15)
    assert np.mean(policy.predict_proba(biased).argmax(1) == unbiased.logits.argmax(1)) > 0.95
